/**
 * Rising offsets as varints. Each range is twice its distance from the end of the last, plus 1 if its length follows; if
 * not, the length is 1. So scattered offsets take about a byte each, and neighbours next to nothing.
 */
import { asBuffer, WireReader, writeVarint } from "../../../common/model/encoding/wire.js";

const VARINT_BYTES_MAX = 8;

export function packOffsets(offsets: ArrayLike<number>): Uint8Array {
  const target = Buffer.allocUnsafe(offsets.length * VARINT_BYTES_MAX);
  let at = 0;
  for (let index = 0, end = 0; index < offsets.length;) {
    const start = offsets[index]!;
    let length = 1;
    while (offsets[index + length] === start + length) length++;
    at = writeVarint(target, at, 2 * (start - end) + Number(length > 1));
    if (length > 1) at = writeVarint(target, at, length);
    index += length;
    end = start + length;
  }
  // A copy, so that it does not keep the larger buffer alive.
  return new Uint8Array(target.subarray(0, at));
}

export function unpackOffsets(packed: Uint8Array): number[] {
  const offsets: number[] = [];
  let offset = 0;
  for (const reader = new WireReader(asBuffer(packed)); reader.at < reader.end;) {
    const head = reader.varint();
    offset += Math.floor(head / 2);
    for (const end = offset + (head % 2 === 1 ? reader.varint() : 1); offset < end;) offsets.push(offset++);
  }
  return offsets;
}
