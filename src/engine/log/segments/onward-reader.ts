import { FragmentCursor } from "../transfer/fragment-cursor.js";
import type { SegmentFiles } from "../transfer/segment-files.js";
import { FRAGMENT_HEADER_BYTES, RECORD_END, SEAL } from "./fragments.js";
import type { Onward } from "../log-store.js";
import type { TailBuffer } from "./tail-buffer.js";

/** See `LogStore.readOnward`. Damage is left for a read by reference to find and report. */
export async function readOnward(files: SegmentFiles, tail: TailBuffer, start: number, limit: number): Promise<Onward> {
  if (files.table.removed.has(start)) return { records: [], next: start };
  const segment = files.segmentAt(start);
  const recent = tail.holds(start);
  const end = Math.min(limit, segment.end);
  const bytes = recent ? Buffer.concat(tail.slices(start, end)) : await files.read(segment.start, { start, end });
  const from = { shard: files.directory.shard, start, base: segment.start, epoch: 0 };
  const cursor = new FragmentCursor(bytes, from, recent ? "memory" : "disk");
  const records: Buffer[] = [];
  let next = start;
  /** The payloads of a record's fragments are joined in place. */
  let [recordAt, filled] = [-1, 0];
  while (cursor.next()) {
    const { flags } = cursor;
    const payloadStart = cursor.position + FRAGMENT_HEADER_BYTES;
    const payloadEnd = cursor.end - start;
    if (flags !== SEAL) {
      if (recordAt < 0) recordAt = filled = payloadStart - start;
      else bytes.copyWithin(filled, payloadStart - start, payloadEnd);
      filled += cursor.end - payloadStart;
      if (!(flags & RECORD_END)) continue;
      records.push(bytes.subarray(recordAt, filled));
      recordAt = -1;
    }
    next = cursor.end;
  }
  return { records, next };
}
