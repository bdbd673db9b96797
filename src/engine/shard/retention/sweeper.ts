import type { LogStore, SegmentInfo } from "../../log/log-store.js";
import type { Needs } from "../parts.js";
import type { Snapshots } from "../snapshots.js";

/** Deletes the segments whose removal is logged. It writes no record, so every copy of a shard can run it. */
export class Sweeper {
  private readonly deps: Needs<"state" | "journal"> & {
    store: Pick<LogStore, "segments" | "removeSegment">;
    snapshots: Pick<Snapshots, "take">;
    /** False while the files must stay, whatever the log says. */
    mayRemove: () => boolean;
  };

  constructor(deps: Sweeper["deps"]) {
    this.deps = deps;
  }

  async round(): Promise<void> {
    const { state, journal, store, snapshots, mayRemove } = this.deps;
    const bases = new Set(store.segments().flatMap(({ base }) => (state.segments.removed.has(base) ? [base] : [])));
    if (bases.size === 0 || !mayRemove()) return;
    await journal.committed();
    const left = (): SegmentInfo[] => store.segments().filter(({ base }) => bases.has(base));
    // It takes two snapshots past a segment, and a quiet shard would never get to them.
    if (left().some(({ removable }) => !removable)) await snapshots.take();
    for (const { base, removable } of left()) if (removable && mayRemove()) await store.removeSegment(base);
  }
}
