/**
 * A snapshot transfer copies the sender's damage as it is, and the log that it replaces may hold the last intact copy
 * of those bytes. So the received segments are first filled in from that log.
 */
import { overlap, type Range } from "../../../common/util/ranges.js";
import { type DiskFile, readRange, withFile } from "../disk/disk.js";
import { encodeSegmentHeader, fragmentStart, SEAL } from "../segments/fragments.js";
import { SegmentScanner, type Window } from "../segments/segment-scanner.js";
import type { ShardDirectory } from "../shard-directory.js";
import { type Fragment, intactFragments } from "./repairer.js";

/**
 * Writes to the file at `receivedPath` the intact fragments of the directory's own segment that it lacks. The two logs
 * must be the same below `shared.end`. `shared.start` is the segment's base.
 */
export function salvageSegment(directory: ShardDirectory, shared: Range, receivedPath: string): Promise<void> {
  const base = shared.start;
  return withFile(directory.disk, receivedPath, "durable", async (file: DiskFile): Promise<void> => {
    for await (const own of new SegmentScanner(directory, base).windows(shared)) {
      const received = await readRange(file, own.position - base, own.bytes.length);
      const filled = received.equals(own.bytes) ? undefined : fillIn(directory, base, received, own);
      if (filled) await file.write([filled], own.position - base);
    }
  });
}

/** Undefined if `own` has nothing to add. */
function fillIn(directory: ShardDirectory, base: number, received: Buffer, own: Window): Buffer | undefined {
  const { position } = own;
  const intact = intactFragments(directory, base, { bytes: received, position });
  let next = 0;
  const lacking = intactFragments(directory, base, own).filter((fragment: Fragment): boolean => {
    while (next < intact.length && intact[next]!.end <= fragment.start) next++;
    return next === intact.length || !overlap(intact[next]!, fragment);
  });
  if (lacking.length === 0) return undefined;
  const paddedEnd = ({ end, flags }: Fragment): number =>
    Math.min((flags === SEAL ? end : fragmentStart(end)) - position, own.bytes.length);
  const bytes = Buffer.concat([received], Math.max(received.length, paddedEnd(lacking.at(-1)!)));
  if (position === base) encodeSegmentHeader(directory.shard, base).copy(bytes);
  for (const fragment of lacking) {
    const [start, end] = [fragment.start - position, fragment.end - position];
    own.bytes.copy(bytes, start, start, end);
    bytes.fill(0, end, paddedEnd(fragment));
  }
  return bytes;
}
