/**
 * Joins the payloads of a record's fragments. The caller checks each fragment and adds it, then takes the record in
 * one of three ways, which differ only in where the bytes end up. Taking a record leaves the joiner empty.
 */
import { copyBytes } from "../../../common/model/encoding/wire.js";
import type { RecordRef } from "../log-store.js";
import {
  FRAGMENT_HEADER_BYTES,
  fragmentFlags,
  fragmentLength,
  isFragment,
  RECORD,
  RECORD_END,
  RECORD_START,
  unitRoom,
} from "./fragments.js";

const EMPTY: Buffer = Buffer.alloc(0);

export class RecordJoiner {
  /** The buffer and the index of each fragment's header. The arrays are reused, so only `count` entries are in use. */
  private readonly sources: Buffer[] = [];
  private readonly starts: number[] = [];
  private count: number = 0;
  private byteLength: number = 0;

  get isEmpty(): boolean {
    return this.count === 0;
  }

  /** Adds the fragment whose header is at `bytes[at]`. */
  add(bytes: Buffer, at: number): void {
    this.sources[this.count] = bytes;
    this.starts[this.count++] = at;
    this.byteLength += fragmentLength(bytes, at);
  }

  clear(): void {
    while (this.count > 0) this.sources[--this.count] = EMPTY;
    this.byteLength = 0;
  }

  /** Leaves the fragments unchanged: a record of one fragment is a view of it, and a longer record is a copy. */
  take(): Buffer {
    return this.count === 1 ? this.takeInPlace() : this.takeInto(Buffer.allocUnsafe(this.byteLength), 0);
  }

  /** Moves the later payloads up to the first, over their headers. All the fragments must be in one buffer. */
  takeInPlace(): Buffer {
    return this.takeInto(this.sources[0]!, this.starts[0]! + FRAGMENT_HEADER_BYTES);
  }

  takeInto(target: Buffer, start: number): Buffer {
    let end = start;
    for (let index = 0; index < this.count; index++) {
      const source = this.sources[index]!;
      const length = fragmentLength(source, this.starts[index]!);
      const from = this.starts[index]! + FRAGMENT_HEADER_BYTES;
      if (source !== target) copyBytes(source, from, from + length, target, end);
      else if (from !== end) target.copyWithin(end, from, from + length);
      end += length;
    }
    this.clear();
    return end - start === target.length ? target : target.subarray(start, end);
  }
}

const joiner: RecordJoiner = new RecordJoiner();

/**
 * Checks the fragments of the record whose first header is at `bytes[at]`, and joins them at `target[start]`: by
 * default, in place. Returns undefined if the record is damaged.
 */
export function unframe(
  bytes: Buffer,
  at: number,
  { position, byteLength }: RecordRef,
  shard: number,
  target: Buffer = bytes,
  start: number = at + FRAGMENT_HEADER_BYTES,
): Buffer | undefined {
  let done = 0;
  do {
    const length = Math.min(byteLength - done, unitRoom(position) - FRAGMENT_HEADER_BYTES);
    const flags = RECORD | (done === 0 ? RECORD_START : 0) | (done + length === byteLength ? RECORD_END : 0);
    if (
      !isFragment(bytes, at, position, shard) ||
      fragmentLength(bytes, at) !== length ||
      (fragmentFlags(bytes, at) & (RECORD | RECORD_START | RECORD_END)) !== flags
    ) {
      joiner.clear();
      return undefined;
    }
    joiner.add(bytes, at);
    done += length;
    at += FRAGMENT_HEADER_BYTES + length;
    position += FRAGMENT_HEADER_BYTES + length;
  } while (done < byteLength);
  return joiner.takeInto(target, start);
}
