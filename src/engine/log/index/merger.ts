/**
 * Merges index files in the background, to keep them few and to drop the entries of removed segments. No merge spans a
 * live part of the log that has no file yet, and the inputs are deleted only once their replacement is durable.
 */
import type { RangeSet } from "../../../common/util/range-set.js";
import type { Range } from "../../../common/util/ranges.js";
import type { SpaceWatch } from "../disk/space-watch.js";
import { storeClosed } from "../disk/storage-errors.js";
import type { Cursor } from "./cursor.js";
import { ENTRY_BYTES } from "./entries.js";
import { type Candidate, chooseMerge } from "./merge-policy.js";
import type { IndexFileSet } from "./index-file-set.js";
import type { IndexFile } from "./index-file.js";

const MERGES_AT_ONCE = 3;
/** A merge starts beside others only if it is this much smaller, so small files do not pile up behind a long one. */
const OVERTAKING_RATIO = 5;
/** With more files than this, merging is the best thing to do for searches. */
const BACKLOG_FILES = 24;

export interface MergerParts {
  readonly indexFiles: IndexFileSet;
  readonly removed: RangeSet;
  committedPosition(): number;
  /** Live parts of the log that are in no index file. No merge may span one. */
  unwritten(): readonly Range[];
  readonly space: Pick<SpaceWatch, "freeBytes" | "spareBytes">;
  syncDirectory(): Promise<void>;
  /** Runs a job in the background, and calls `plan` again after it. */
  spawn(job: () => Promise<void>): void;
  lastSearch(): Promise<unknown>;
  cancelled(): boolean;
}

export class Merger {
  private readonly runningWeights: number[] = [];

  constructor(private readonly parts: MergerParts) {}

  /** Starts whatever is worth doing now. */
  plan(): void {
    const { indexFiles, removed, space } = this.parts;
    const dead = indexFiles.all.filter((file: IndexFile): boolean => !file.merging && removed.countOutside(file) === 0);
    if (dead.length > 0) this.parts.spawn((): Promise<void> => indexFiles.retire(dead));
    for (const group of this.mergeableGroups()) {
      if (this.runningWeights.length >= MERGES_AT_ONCE) return;
      const choice = chooseMerge(
        group.map((file: IndexFile): Candidate => ({
          entryCount: file.header.entryCount,
          liveShare: removed.countOutside(file) / file.header.liveBytes,
        })),
      );
      if (!choice || choice.weight * OVERTAKING_RATIO > Math.min(...this.runningWeights)) continue;
      const inputs = group.slice(choice.first, choice.first + choice.count);
      // Rewriting one file gives space back, so it may use some of the headroom.
      if (choice.weight * ENTRY_BYTES > (inputs.length > 1 ? space.spareBytes : space.freeBytes / 2)) continue;
      this.parts.spawn((): Promise<void> => this.merge(inputs, choice.weight));
    }
  }

  private mergeableGroups(): IndexFile[][] {
    const unwritten = this.parts.unwritten();
    const committed = this.parts.committedPosition();
    const groups: IndexFile[][] = [];
    let previous: IndexFile | undefined;
    for (const file of this.parts.indexFiles.all) {
      if (file.merging || file.header.partial || file.end > committed) {
        previous = undefined;
        continue;
      }
      const after = previous?.end;
      const follows =
        after !== undefined &&
        !unwritten.some((range: Range): boolean => range.end > after && range.start < file.start);
      if (follows) groups.at(-1)!.push(file);
      else groups.push([file]);
      previous = file;
    }
    return groups;
  }

  private async merge(inputs: readonly IndexFile[], weight: number): Promise<void> {
    const { indexFiles } = this.parts;
    const abandoned = (): boolean => this.parts.cancelled() || inputs.some((file: IndexFile): boolean => file.retired);
    const afterSlice = async (): Promise<void> => {
      // A search needs several turns of the event loop, and would otherwise wait for a slice in each.
      if (indexFiles.all.length <= BACKLOG_FILES) await this.parts.lastSearch().catch((): void => undefined);
      if (abandoned()) throw storeClosed();
    };
    this.runningWeights.push(weight);
    for (const file of inputs) file.merging = true;
    try {
      const cursors: Cursor[] = [];
      for (const file of inputs) cursors.push(await file.stream());
      const header = await indexFiles.write(
        { start: inputs[0]!.start, end: inputs.at(-1)!.end },
        false,
        cursors,
        afterSlice,
      );
      try {
        // Without this sync, a crash could keep the deletion of the inputs and lose their replacement.
        await this.parts.syncDirectory();
      } catch (caught) {
        await indexFiles.delete(header);
        throw caught;
      }
      if (abandoned()) return await indexFiles.delete(header);
      indexFiles.add(header, Math.max(...inputs.map((file: IndexFile): number => file.serial)));
      await indexFiles.retire(inputs);
    } finally {
      for (const file of inputs) file.merging = false;
      this.runningWeights.splice(this.runningWeights.indexOf(weight), 1);
    }
  }
}
