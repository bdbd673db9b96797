/**
 * Reads one segment file in order, and changes nothing. It yields only records whose fragments all pass their
 * checksums, and reports the rest of a synced range as damage. An absent file reads as an empty one.
 */
import { type DiskFile, isAbsent, readRange } from "../disk/disk.js";
import type { EpochList } from "./epochs.js";
import {
  APPEND_END,
  checkSegmentHeader,
  FRAGMENT_HEADER_BYTES,
  fragmentEpoch,
  fragmentFlags,
  fragmentLength,
  fragmentWriteStart,
  fragmentStart,
  isFragment,
  RECORD_END,
  RECORD_START,
  SEAL,
  SEGMENT_HEADER_BYTES,
  UNIT_BYTES,
  unitRoom,
} from "./fragments.js";
import type { Damage, RecordRef } from "../log-store.js";
import type { Range } from "../../../common/util/ranges.js";
import { RecordJoiner } from "./record-joiner.js";
import type { ShardDirectory } from "../shard-directory.js";

/** One window is scanned in each turn of the event loop. Compaction must scan more in a turn than producers add. */
const WINDOW_BYTES = 256 * UNIT_BYTES;

export interface ScannedRecord {
  readonly record: Buffer;
  readonly ref: RecordRef;
}

export interface Window {
  readonly bytes: Buffer;
  readonly position: number;
}

export class SegmentScanner {
  readonly path: string;

  constructor(
    private readonly directory: ShardDirectory,
    private readonly base: number,
    private readonly windowBytes: number = WINDOW_BYTES,
  ) {
    this.path = directory.pathOf("log", base);
  }

  /** The bytes that the file holds of `range`, in new buffers that are split at unit boundaries. */
  async *windows({ start, end }: Range): AsyncGenerator<Window> {
    if (start >= end) return;
    let file: DiskFile;
    try {
      file = await this.directory.disk.open(this.path, "read");
    } catch (caught) {
      if (isAbsent(caught)) return;
      throw caught;
    }
    try {
      for (let position = start; position < end;) {
        const wanted = Math.min(end - position, this.windowBytes - (position % UNIT_BYTES));
        const bytes = await readRange(file, position - this.base, wanted);
        if (bytes.length > 0) yield { bytes, position };
        if (bytes.length < wanted) return;
        position += wanted;
      }
    } finally {
      await file.close();
    }
  }

  /** Throws if the header is of another format version or shard. */
  async hasIntactHeader(): Promise<boolean> {
    for await (const { bytes } of this.windows({ start: this.base, end: this.base + UNIT_BYTES })) {
      return checkSegmentHeader(bytes, this.directory, this.base);
    }
    return false;
  }

  /** The records of a synced range, which starts and ends between appends. Whatever else lies there is damage. */
  async *records(range: Range, epochs?: EpochList): AsyncGenerator<(ScannedRecord | Damage)[]> {
    const start = this.pastHeader(range.start);
    let intactEnd = start;
    let recordStart = 0;
    const joiner = new RecordJoiner();
    let expected = fragmentStart(start);
    for await (const window of this.windows({ start, end: range.end })) {
      const { bytes } = window;
      const batch: (ScannedRecord | Damage)[] = [];
      this.walk(window, false, (at: number, position: number, size: number): void => {
        const flags = fragmentFlags(bytes, at);
        epochs?.note(fragmentEpoch(bytes, at), flags & (APPEND_END | SEAL) ? position + size : undefined);
        const follows = position === expected && !joiner.isEmpty;
        expected = fragmentStart(position + size);
        if (flags & (RECORD_START | SEAL)) {
          recordStart = position;
          joiner.clear();
        } else if (!follows) {
          joiner.clear();
          return;
        }
        joiner.add(bytes, at);
        if (!(flags & (RECORD_END | SEAL))) return;
        if (recordStart !== fragmentStart(intactEnd)) batch.push(this.damage(intactEnd, recordStart));
        intactEnd = position + size;
        if (flags !== SEAL) {
          const record = joiner.take();
          const ref = { position: recordStart, byteLength: record.length };
          batch.push({ record, ref });
        }
        joiner.clear();
      });
      if (batch.length > 0) yield batch;
    }
    if (intactEnd < range.end) yield [this.damage(intactEnd, range.end)];
  }

  /** The highest position that any intact fragment in `range` says was synced. */
  async highestWriteStart(range: Range): Promise<number> {
    let highest = 0;
    for await (const window of this.windows({ start: this.pastHeader(range.start), end: range.end })) {
      this.walk(window, true, (at: number, position: number): void => {
        highest = Math.max(highest, fragmentWriteStart(window.bytes, at, position));
      });
    }
    return highest;
  }

  /** Follows complete appends from the start of `range` up to the first bad byte, or to the seal. */
  async followAppends(range: Range): Promise<{ end: number; sealed: boolean }> {
    const found = { end: range.start, sealed: false };
    if (range.start === this.base && !(await this.hasIntactHeader())) return found;
    const start = this.pastHeader(range.start);
    let expected = fragmentStart(start);
    let lastEpoch = 0;
    for await (const window of this.windows({ start, end: range.end })) {
      this.walk(window, false, (at: number, position: number, size: number): void => {
        const epoch = fragmentEpoch(window.bytes, at);
        if (position !== expected || epoch < lastEpoch || found.sealed) return;
        const flags = fragmentFlags(window.bytes, at);
        lastEpoch = epoch;
        expected = fragmentStart(position + size);
        if (flags & (APPEND_END | SEAL)) found.end = position + size;
        found.sealed = flags === SEAL;
      });
    }
    return found;
  }

  async isSealedAt(end: number): Promise<boolean> {
    if (end % UNIT_BYTES !== 0 || end <= this.base) return false;
    let sealed = false;
    for await (const window of this.windows({ start: this.pastHeader(end - UNIT_BYTES), end })) {
      this.walk(window, false, (at: number): void => {
        sealed = fragmentFlags(window.bytes, at) === SEAL;
      });
    }
    return sealed;
  }

  private damage(start: number, end: number): Damage {
    return { start, end, file: this.path };
  }

  private pastHeader(position: number): number {
    return Math.max(position, this.base + SEGMENT_HEADER_BYTES);
  }

  /**
   * Visits a window's intact fragments. After a damaged fragment it continues at that fragment's end, if the end is
   * known, or else at the next unit. With `everyByte` it tries every position. That could mistake a user's payload for
   * a fragment, so it is only used to find write starts.
   */
  walk(window: Window, everyByte: boolean, visit: (at: number, position: number, size: number) => void): void {
    const { bytes } = window;
    for (let position = fragmentStart(window.position); position < window.position + bytes.length;) {
      const at = position - window.position;
      let size: number;
      if (isFragment(bytes, at, position, this.directory.shard)) {
        size = FRAGMENT_HEADER_BYTES + fragmentLength(bytes, at);
        visit(at, position, size);
      } else size = everyByte ? 1 : this.sizeOfBadFragment(bytes.subarray(at, at + unitRoom(position)), position);
      position = fragmentStart(position + size);
    }
  }

  private sizeOfBadFragment(restOfUnit: Buffer, position: number): number {
    if (restOfUnit.length <= FRAGMENT_HEADER_BYTES || (fragmentLength(restOfUnit, 0) === 0 && restOfUnit[6] === 0)) {
      return unitRoom(position);
    }
    const { shard } = this.directory;
    const stated = fragmentLength(restOfUnit, 0);
    const copy = Buffer.from(restOfUnit);
    for (let bit = 0; bit < 16; bit++) {
      copy.writeUInt16LE(stated ^ (1 << bit), 4);
      if (isFragment(copy, 0, position, shard)) return FRAGMENT_HEADER_BYTES + (stated ^ (1 << bit));
    }
    const size = FRAGMENT_HEADER_BYTES + stated;
    return isFragment(restOfUnit, size, position + size, shard) ? size : unitRoom(position);
  }
}
