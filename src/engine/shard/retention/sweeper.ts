import type { LogStore, SegmentInfo } from "../../log/log-store.js";
import type { Needs } from "../parts.js";
import type { Snapshots } from "../snapshots.js";

/** Deletes the segments whose removal is logged. It writes no record, so every replica of a shard can run it. */
export class Sweeper {
  /** The state's count of removals when no file was last left to delete. */
  private sweptCount: number | undefined;

  constructor(
    private readonly deps: Needs<"state" | "journal"> & {
      store: Pick<LogStore, "segments" | "removeSegment">;
      snapshots: Pick<Snapshots, "take">;
      /** False while the files must stay, whatever the log says. */
      mayRemove: () => boolean;
    },
  ) {}

  async round(): Promise<void> {
    const { state, journal, store, snapshots, mayRemove } = this.deps;
    const { removed, removalCount } = state.segments;
    if (removalCount === this.sweptCount) return;
    const due = removed.toRanges().flatMap((range) => store.segments(range));
    if (due.length === 0) this.sweptCount = removalCount;
    if (due.length === 0 || !mayRemove()) return;
    await journal.committed();
    const left = (): SegmentInfo[] => due.flatMap(({ base, end }) => store.segments({ start: base, end }));
    // A segment can be deleted only after two snapshots past it. A quiet shard would never take them by itself.
    if (left().some(({ removable }) => !removable)) await snapshots.take();
    for (const { base, removable } of left()) if (removable && mayRemove()) await store.removeSegment(base);
  }
}
