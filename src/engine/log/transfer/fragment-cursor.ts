/** Steps through a gapless range of the log, across seals. Its fields describe the last fragment passed. */
import {
  APPEND_END,
  encodeSegmentHeader,
  FRAGMENT_HEADER_BYTES,
  fragmentEpoch,
  fragmentFlags,
  fragmentLength,
  fragmentStart,
  isFragment,
  RECORD_END,
  RECORD_START,
  SEAL,
  SEGMENT_HEADER_BYTES,
  UNIT_BYTES,
} from "../segments/fragments.js";

/** A place in a log where an append or a seal ended. */
export interface Resumption {
  readonly shard: number;
  readonly start: number;
  /** The base of the segment in which the log continues. */
  readonly base: number;
  /** No fragment from here on has a lower epoch. */
  readonly epoch: number;
}

export interface FragmentHead {
  readonly flags: number;
  readonly epoch: number;
}

/** Whether a log may end after a fragment with these flags. */
export function endsAppend(flags: number): boolean {
  return (flags & (APPEND_END | SEAL)) !== 0;
}

/** Whether a writer could have put a fragment with `flags` and `epoch` straight after `last`. */
export function mayFollow(last: FragmentHead, flags: number, epoch: number): boolean {
  if (flags & APPEND_END && !(flags & RECORD_END)) return false;
  if (endsAppend(last.flags)) return (flags & (RECORD_START | SEAL)) !== 0 && epoch >= last.epoch;
  return flags !== SEAL && epoch === last.epoch && !(flags & RECORD_START) === !(last.flags & RECORD_END);
}

/**
 * How far bytes are trusted.
 * - `network`: not at all.
 * - `disk`: fragments are checked. Padding and segment headers are known, so they are rewritten in place.
 * - `memory`: this store framed or checked them. Only the first fragment is checked, which tests the start.
 */
export type Origin = "network" | "disk" | "memory";

export class FragmentCursor implements FragmentHead {
  flags: number = APPEND_END;
  epoch: number;
  position: number;
  end: number;
  /** The base of the segment in which the log continues at `end`. */
  base: number;
  /** The cursor stopped at a bad byte, and not because the bytes ran out. */
  bad: boolean = false;

  constructor(
    private readonly bytes: Buffer,
    private readonly from: Resumption,
    private readonly origin: Origin,
  ) {
    this.epoch = from.epoch;
    this.position = this.end = from.start;
    this.base = from.base;
  }

  next(): boolean {
    const { bytes, end, origin } = this;
    const { shard, start } = this.from;
    const position = end === this.base ? end + SEGMENT_HEADER_BYTES : fragmentStart(end);
    const at = position - start;
    if (at + FRAGMENT_HEADER_BYTES > bytes.length) return false;
    const size = FRAGMENT_HEADER_BYTES + fragmentLength(bytes, at);
    if (at + size > bytes.length) return false;
    const flags = fragmentFlags(bytes, at);
    const epoch = fragmentEpoch(bytes, at);
    this.bad =
      ((origin !== "memory" || end === start) && !isFragment(bytes, at, position, shard)) ||
      !mayFollow(this, flags, epoch) ||
      (flags === SEAL && (position + size) % UNIT_BYTES !== 0) ||
      (position > end && !this.passFiller(bytes.subarray(end - start, at)));
    if (this.bad) return false;
    this.flags = flags;
    this.epoch = epoch;
    this.position = position;
    this.end = position + size;
    if (flags === SEAL) this.base = this.end;
    return true;
  }

  private passFiller(found: Buffer): boolean {
    const right = this.end === this.base ? encodeSegmentHeader(this.from.shard, this.base) : Buffer.alloc(found.length);
    if (this.origin === "network") return found.equals(right);
    found.set(right);
    return true;
  }
}
