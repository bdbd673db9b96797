import type { LogStore, SegmentInfo } from "../../log/log-store.js";
import type { Needs } from "../parts.js";
import type { Snapshots } from "../snapshots.js";

/** Deletes the segments whose removal is logged. It writes no record, so every replica of a shard can run it. */
export class Sweeper {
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
    const bases = new Set(store.segments().flatMap(({ base }) => (state.segments.removed.has(base) ? [base] : [])));
    if (bases.size === 0 || !mayRemove()) return;
    await journal.committed();
    const left = (): SegmentInfo[] => store.segments().filter(({ base }) => bases.has(base));
    // A segment can be deleted only after two snapshots past it. A quiet shard would never take them by itself.
    if (left().some(({ removable }) => !removable)) await snapshots.take();
    for (const { base, removable } of left()) if (removable && mayRemove()) await store.removeSegment(base);
  }
}
