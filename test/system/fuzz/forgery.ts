// Changes what a file holds and puts its checksums right, so that the parsers behind them are reached.
import { basename } from "node:path";
import { crc32 } from "../../../src/common/util/crc32.js";
import { encodeChecked } from "../../../src/engine/log/disk/checked-file.js";
import {
  checksumSeed,
  fragmentLength,
  fragmentStart,
  isFragment,
  SEGMENT_HEADER_BYTES,
  unitRoom,
} from "../../../src/engine/log/segments/fragments.js";
import {
  INDEX_BLOCK_BYTES,
  blockEnd,
  blockLevel,
  bytesOf,
  decodeIndexFileHeader,
  finishBlock,
} from "../../../src/engine/log/index/index-file-format.js";
import { type Dice, mutate, scramble } from "./fuzz.js";

/** Forges one of the envelopes in `bytes`. One that ends the file may change its size. */
export function forgeEnvelope(dice: Dice, bytes: Buffer): Buffer {
  const starts = [...bytes.toString("latin1").matchAll(/GNTY/g)].map(({ index }) => index);
  const at = dice.pick(starts);
  const start = at + 16 + bytes.readUInt16LE(at + 10);
  const end = start + bytes.readUInt32LE(at + 12);
  let payload: Buffer = Buffer.from(bytes.subarray(start, end));
  if (end === bytes.length) payload = mutate(dice, payload);
  else scramble(dice, payload);
  const format = { kind: bytes.toString("latin1", at + 16, start), version: bytes.readUInt16LE(at + 8) };
  return Buffer.concat([bytes.subarray(0, at), encodeChecked(format, payload), bytes.subarray(end)]);
}

/** Forges a fragment's header, or the part of a record that it carries. */
export function forgeFragment(dice: Dice, bytes: Buffer, path: string, shard: number): Buffer {
  const base = parseInt(basename(path), 10);
  const starts = [];
  for (
    let at = SEGMENT_HEADER_BYTES;
    isFragment(bytes, at, base + at, shard);
    at = fragmentStart(at + 16 + fragmentLength(bytes, at))
  )
    starts.push(at);
  const at = dice.pick(starts);
  scramble(
    dice,
    dice.below(4) === 0
      ? bytes.subarray(at + 4, at + 16)
      : bytes.subarray(at + 16, at + 16 + fragmentLength(bytes, at)),
  );
  const end = Math.min(bytes.length, at + Math.min(unitRoom(at), 16 + fragmentLength(bytes, at)));
  bytes.writeUInt32LE(crc32(bytes, at + 4, end, checksumSeed(shard, base + at)), at);
  return bytes;
}

export function forgeIndexBlock(dice: Dice, bytes: Buffer, path: string): Buffer {
  const header = decodeIndexFileHeader(bytes, path)!;
  const number = 1 + dice.below(header.blockCount);
  const block = new Uint32Array(
    Uint8Array.from(bytes.subarray(number * INDEX_BLOCK_BYTES, (number + 1) * INDEX_BLOCK_BYTES)).buffer,
  );
  const shape = [blockLevel(block), blockEnd(block) / 8];
  if (dice.below(4) === 0) shape[dice.below(2)] = dice.pick([0, 1, 2, 127, 2 ** 32 - 1]);
  else scramble(dice, bytesOf(dice.below(4) === 0 ? block : block.subarray(0, blockEnd(block))));
  finishBlock(block, header, number, shape[0], shape[1]);
  bytes.set(bytesOf(block), number * INDEX_BLOCK_BYTES);
  return bytes;
}
