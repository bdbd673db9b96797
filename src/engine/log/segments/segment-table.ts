import { invariant } from "../../../common/model/errors.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import { withFile } from "../disk/disk.js";
import type { FileCache } from "../disk/file-cache.js";
import type { RangeSet } from "../../../common/util/range-set.js";
import { firstEndingAfter, type Range } from "../../../common/util/ranges.js";
import type { ShardDirectory } from "../shard-directory.js";

/**
 * The sealed segments, and the positions removed on purpose. Together they cover the log up to the open segment.
 * A removal is recorded in the name of an empty file, which needs no free space and has no content to be damaged.
 */
export class SegmentTable {
  private readonly removals: Semaphore = new Semaphore(1);

  constructor(
    private readonly directory: ShardDirectory,
    private readonly files: FileCache,
    /** In order. Includes those whose file is missing. */
    readonly sealed: Range[],
    readonly removed: RangeSet,
  ) {}

  /** The sealed segment that holds `position`. */
  find(position: number): Range | undefined {
    const segment = this.sealed[firstEndingAfter(this.sealed, position)];
    return segment && segment.start <= position ? segment : undefined;
  }

  /** The sealed segments whose bases lie in `bases`. */
  startingIn({ start, end }: Range): Range[] {
    const countBelow = (position: number): number => {
      const index = firstEndingAfter(this.sealed, position);
      return (this.sealed[index]?.start ?? Infinity) < position ? index + 1 : index;
    };
    return this.sealed.slice(countBelow(start), countBelow(end));
  }

  remove(segment: Range): Promise<void> {
    const { directory } = this;
    const { disk } = directory;
    return this.removals.run(async (): Promise<void> => {
      if (this.removed.has(segment.start)) return;
      invariant(this.sealed.includes(segment), "only a sealed segment can be removed", { ...segment });
      const superseded = this.removed.touching(segment);
      const { start, end } = this.removed.joined(segment);
      await withFile(disk, directory.pathOf("removed", start, end), "replace", (): Promise<void> => Promise.resolve());
      await directory.sync();
      // From here on a restart finishes the job.
      this.removed.add(segment.start, segment.end);
      this.sealed.splice(this.sealed.indexOf(segment), 1);
      const path = directory.pathOf("log", segment.start);
      this.files.evict(path);
      await disk.remove(path);
      for (const range of superseded) await disk.remove(directory.pathOf("removed", range.start, range.end));
    });
  }

  /** Resolves when no removal is under way. */
  idle(): Promise<void> {
    return this.removals.idle();
  }
}
