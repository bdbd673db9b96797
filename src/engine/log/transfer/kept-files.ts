/** Finds the files of a replica's old log that stand in for what a snapshot transfer left out. */
import { RangeSet } from "../../../common/util/range-set.js";
import type { Range } from "../../../common/util/ranges.js";
import type { ShardDirectory } from "../shard-directory.js";

export interface KeptFiles {
  /** Segments and index files, which stay where they are. */
  readonly paths: string[];
  /** The parts of `kept` that this replica has removed. Their removal is committed, so the new log will reach it. */
  readonly removed: Range[];
}

/**
 * `kept` are the positions that were left out, and `gone` those that the sender has removed. Undefined if the old log
 * lacks some of `kept`.
 */
export async function findKeptFiles(
  directory: ShardDirectory,
  kept: RangeSet,
  gone: RangeSet,
): Promise<KeptFiles | undefined> {
  const names = await directory.disk.list(directory.path);
  const lacking = new RangeSet();
  lacking.addPairs(kept.toPairs());
  const removed = new RangeSet();
  for (const { numbers } of directory.select(names, "removed")) {
    const [start, end] = numbers as [number, number];
    for (const range of kept.touching({ start, end }))
      removed.add(Math.max(start, range.start), Math.min(end, range.end));
  }
  lacking.removePairs(removed.toPairs());
  const paths: string[] = [];
  for (const { path, numbers } of directory.select(names, "log")) {
    const base = numbers[0]!;
    if (!kept.has(base) || removed.has(base)) continue;
    lacking.remove(base, base + (await directory.disk.size(path)));
    paths.push(path);
  }
  if (!lacking.isEmpty) return undefined;
  // An index file stays unless it covers a segment that was sent. Entries of removed segments are never returned.
  for (const { path, numbers } of directory.select(names, "index")) {
    const range = { start: numbers[0]!, end: numbers[1]! };
    const keptBytes = range.end - range.start - kept.countOutside(range);
    if (keptBytes > 0 && keptBytes === gone.countOutside(range)) paths.push(path);
  }
  return { paths, removed: removed.toRanges() };
}
