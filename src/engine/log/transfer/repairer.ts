/**
 * Repairs one replica's segment files with bytes from another's: `read` serves them, and `repair` applies them. Fetched
 * bytes are written only if they pass their checksums and join up with the intact fragments around them.
 */
import { invariant } from "../../../common/model/errors.js";
import type { EpochList } from "../segments/epochs.js";
import {
  APPEND_END,
  encodeSegmentHeader,
  fragmentEpoch,
  fragmentFlags,
  fragmentStart,
  SEAL,
  SEGMENT_HEADER_BYTES,
  UNIT_BYTES,
} from "../segments/fragments.js";
import type { Unreadable } from "./log-transfer.js";
import { overlap, type Range } from "../../../common/util/ranges.js";
import { SegmentScanner, type Window } from "../segments/segment-scanner.js";
import type { ShardDirectory } from "../shard-directory.js";
import { endsAppend, type FragmentHead, mayFollow } from "./fragment-cursor.js";
import type { SegmentFiles, SyncedSegment } from "./segment-files.js";

const WINDOW_BYTES = 1024 * 1024;

export type Fetch = (start: number, end: number) => Promise<Buffer | undefined>;

export interface Fragment extends Range, FragmentHead {}

/** The intact fragments of a window that starts at the edge of a unit, up to a seal. */
export function intactFragments(directory: ShardDirectory, base: number, { bytes, position }: Window): Fragment[] {
  const skipped = position === base ? SEGMENT_HEADER_BYTES : 0;
  const body = { bytes: bytes.subarray(skipped), position: position + skipped };
  const fragments: Fragment[] = [];
  new SegmentScanner(directory, base).walk(body, false, (at: number, start: number, size: number): void => {
    if (fragments.at(-1)?.flags === SEAL) return;
    fragments.push({
      start,
      end: start + size,
      flags: fragmentFlags(body.bytes, at),
      epoch: fragmentEpoch(body.bytes, at),
    });
  });
  return fragments;
}

export class Repairer {
  constructor(
    private readonly files: SegmentFiles,
    private readonly epochs: EpochList,
  ) {}

  async read({ start, end }: Range): Promise<Buffer | Unreadable> {
    const { files } = this;
    const { removed } = files.table;
    const isRange = Number.isInteger(start) && Number.isInteger(end) && 0 <= start && start <= end;
    invariant(isRange && end - start <= WINDOW_BYTES, "not a range to repair from", { start, end });
    if (end > files.syncedPosition) return "damaged";
    const parts: Buffer[] = [];
    for (let next = start; next < end;) {
      if (removed.has(next)) return "removed";
      const segment = files.segmentAt(next);
      const wanted = { start: next, end: Math.min(end, segment.end) };
      const units = { start: unitStart(next), end: Math.min(unitStart(wanted.end - 1) + UNIT_BYTES, segment.end) };
      const window = { bytes: await files.read(segment.start, units), position: units.start };
      const gaps = this.findGaps(segment.start, window, units.end).gaps;
      const gap = gaps.find((found: Range): boolean => overlap(found, wanted));
      if (gap) {
        await files.confirmDamage(segment, gap);
        return removed.has(next) ? "removed" : "damaged";
      }
      if (units.start + window.bytes.length < wanted.end) return "damaged";
      parts.push(window.bytes.subarray(next - units.start, wanted.end - units.start));
      next = wanted.end;
    }
    return parts.length === 1 ? parts[0]! : Buffer.concat(parts);
  }

  async repair(damage: Range, fetch: Fetch): Promise<boolean> {
    const { files } = this;
    const end = Math.min(damage.end, files.syncedPosition);
    for (let position = damage.start; position < end;) {
      if (files.table.removed.has(position)) {
        position = files.table.removed.joined({ start: position, end: position }).end;
        continue;
      }
      const segment = files.segmentAt(position);
      for (position = segment.start; position < Math.min(end, segment.end);) {
        const repairedEnd = await this.repairFile({ ...segment, start: position }, damage, fetch);
        if (repairedEnd === undefined) return false;
        position = repairedEnd;
      }
    }
    return true;
  }

  /**
   * Repairs the file that starts `segment`, and returns where it ends. Nothing is written until every check has passed.
   */
  private async repairFile(segment: SyncedSegment, damage: Range, fetch: Fetch): Promise<number | undefined> {
    const { files } = this;
    const base = segment.start;
    // A short file may be left from a repair that a crash cut off, with holes that no start would look for.
    const isShort = (await files.read(base, { start: segment.end - 1, end: segment.end })).length === 0;
    const wanted = isShort && damage.end >= segment.end ? segment : damage;
    const isWanted = (gap: Range): boolean => overlap(gap, wanted);
    const patches: Window[] = [];
    let last: Fragment = { start: base, end: base + SEGMENT_HEADER_BYTES, flags: APPEND_END, epoch: 0 };
    for (let position = base; position < segment.end && last.flags !== SEAL; position += WINDOW_BYTES) {
      const end = Math.min(position + WINDOW_BYTES, segment.end);
      const stored = await files.read(base, { start: position, end });
      const bytes = Buffer.concat([stored], end - position);
      const holes = this.findGaps(base, { bytes: Buffer.from(stored), position }, end).gaps.filter(isWanted);
      for (const hole of holes) if (!(await fetchInto({ bytes, position }, hole, fetch))) return undefined;
      const { gaps, fragments } = this.findGaps(base, { bytes, position }, end);
      if (gaps.some(isWanted)) return undefined;
      for (const fragment of fragments) {
        if (fragment.start === fragmentStart(last.end) && !mayFollow(last, fragment.flags, fragment.epoch))
          return undefined;
        if (holes.some((hole: Range): boolean => overlap(hole, fragment)) && this.isTooNew(fragment)) return undefined;
        last = fragment;
      }
      const knownEnd = Math.max(position + stored.length, holes.at(-1)?.end ?? 0);
      const fileEnd = Math.min(knownEnd, last.flags === SEAL ? last.end : end);
      patches.push(...differences(stored, { bytes: bytes.subarray(0, fileEnd - position), position }));
    }
    const endsWell = last.end === segment.end && !segment.sealed && endsAppend(last.flags);
    if (last.flags !== SEAL && !endsWell && wanted.end >= segment.end) return undefined;
    await files.patch(base, patches);
    return last.flags === SEAL ? last.end : segment.end;
  }

  /** Bytes of a later leader can pass every other check, if this replica has a tail that the others never had. */
  private isTooNew({ end, epoch }: Fragment): boolean {
    return epoch > (this.epochs.below(end).at(-1)?.epoch ?? Infinity);
  }

  /**
   * The ranges that a window lacks, up to `end` or its seal. The header and padding are known, so they are rewritten in
   * place.
   */
  private findGaps(base: number, window: Window, end: number): { gaps: Range[]; fragments: Fragment[] } {
    const { directory } = this.files;
    const { bytes, position } = window;
    const fragments = intactFragments(directory, base, window);
    const gaps: Range[] = [];
    let next = position;
    if (position === base && bytes.length >= SEGMENT_HEADER_BYTES) {
      next += encodeSegmentHeader(directory.shard, base).copy(bytes);
    }
    for (const fragment of fragments) {
      if (fragment.start > next) gaps.push({ start: next, end: fragment.start });
      next = Math.min(fragmentStart(fragment.end), position + bytes.length);
      bytes.fill(0, fragment.end - position, next - position);
    }
    if (next < end && fragments.at(-1)?.flags !== SEAL) gaps.push({ start: next, end });
    return { gaps, fragments };
  }
}

function unitStart(position: number): number {
  return position - (position % UNIT_BYTES);
}

/** If no single replica has the range intact, it is fetched in halves, down to single units. */
async function fetchInto(window: Window, { start, end }: Range, fetch: Fetch): Promise<boolean> {
  const bytes = await fetch(start, end);
  if (bytes?.length === end - start) {
    window.bytes.set(bytes, start - window.position);
    return true;
  }
  const middle = Math.max(unitStart((start + end) / 2), unitStart(start) + UNIT_BYTES);
  if (bytes || middle >= end) return false;
  return (await fetchInto(window, { start, end: middle }, fetch)) && fetchInto(window, { start: middle, end }, fetch);
}

/**
 * The writes that turn `stored` into the window. A file's new last byte is written last, so a full size means a full
 * repair.
 */
function differences(stored: Buffer, { bytes, position }: Window): Window[] {
  const writes: Window[] = [];
  const add = (start: number, end: number): void => {
    if (start < end) writes.push({ bytes: bytes.subarray(start, end), position: position + start });
  };
  const shared = Math.min(stored.length, bytes.length);
  for (let unit = 0; unit < shared; unit += UNIT_BYTES) {
    let [start, end] = [unit, Math.min(unit + UNIT_BYTES, shared)];
    if (stored.compare(bytes, start, end, start, end) === 0) continue;
    while (stored[start] === bytes[start]) start++;
    while (stored[end - 1] === bytes[end - 1]) end--;
    add(start, end);
  }
  add(shared, bytes.length - 1);
  add(Math.max(shared, bytes.length - 1), bytes.length);
  return writes;
}
