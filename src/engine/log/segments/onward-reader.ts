import { FragmentCursor } from "../transfer/fragment-cursor.js";
import type { SegmentFiles } from "../transfer/segment-files.js";
import { RECORD_END, SEAL } from "./fragments.js";
import type { Onward } from "../log-store.js";
import { RecordJoiner } from "./record-joiner.js";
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
  const joiner = new RecordJoiner();
  while (cursor.next()) {
    if (cursor.flags !== SEAL) {
      joiner.add(bytes, cursor.position - start);
      if (!(cursor.flags & RECORD_END)) continue;
      records.push(joiner.takeInPlace());
    }
    next = cursor.end;
  }
  return { records, next };
}
