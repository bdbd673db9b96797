import { GantryError } from "../../common/model/errors.js";
import type { LogStore, SnapshotSections } from "../log/log-store.js";
import type { Encoding } from "../state/groups/groups-section.js";
import type { Needs } from "./parts.js";

/** Start-up replays at most about this many segments, or this many records. */
const INTERVAL_SEGMENTS = 2;
const INTERVAL_RECORDS = 50_000;
/** A large state is saved less often, so that snapshots stay a small share of what is written. */
const LOG_BYTES_PER_SNAPSHOT_BYTE = 16;

type Deps = Needs<"state" | "journal" | "background" | "logger"> & {
  readonly store: Pick<LogStore, "saveSnapshot" | "endPosition" | "snapshotPosition">;
  readonly segmentBytes: number;
};

/** Never fails: the log still has everything, and the next snapshot makes up for this one. */
export async function saveSnapshot(
  { state, store, logger }: Pick<Deps, "state" | "store" | "logger">,
  position: number,
  sections: Parameters<LogStore["saveSnapshot"]>[1],
): Promise<void> {
  try {
    if (position >= store.snapshotPosition) await store.saveSnapshot(position, sections);
  } catch (caught) {
    logger.warn({ shard: state.shard, error: GantryError.from(caught).message }, "Could not save a snapshot");
  }
}

async function encodeInSlices(
  encoding: Encoding<SnapshotSections>,
  endSlice: () => Promise<void>,
): Promise<SnapshotSections> {
  for (;;) {
    await endSlice();
    const { done, value } = encoding.next();
    if (done) return value;
  }
}

/** Saves the state from time to time. It is captured at once, and encoded and written when its position is committed. */
export class Snapshots {
  private position: number;
  private recordCount: number = 0;
  private bytes: number = 0;
  private saving: Promise<void> | undefined;

  constructor(private readonly deps: Deps) {
    this.position = deps.store.snapshotPosition;
  }

  takeIfDue(): void {
    const { store, journal, segmentBytes, background } = this.deps;
    const logBytes = store.endPosition - this.position;
    if (this.saving || logBytes < this.bytes * LOG_BYTES_PER_SNAPSHOT_BYTE) return;
    if (logBytes >= segmentBytes * INTERVAL_SEGMENTS || journal.recordCount - this.recordCount >= INTERVAL_RECORDS) {
      background.run(() => this.take());
    }
  }

  /** Takes a snapshot, unless one is being taken. A second at the same position is stored too, as a spare. */
  take(): Promise<void> {
    return (this.saving ??= this.save().finally(() => (this.saving = undefined)));
  }

  /** For a clean stop, after the last write: the next start then has nothing to replay. */
  async takeLast(): Promise<void> {
    const { store } = this.deps;
    if (store.endPosition > store.snapshotPosition) await this.save();
  }

  private async save(): Promise<void> {
    const { state, journal, store, background } = this.deps;
    const position = (this.position = store.endPosition);
    const endSlice = background.slicer();
    const encoding = state.capture();
    this.recordCount = journal.recordCount;
    if (journal.committedPosition < position) await journal.committed();
    const sections = await encodeInSlices(encoding, endSlice);
    this.bytes = [...sections.values()].reduce((sum, section) => sum + section.length, 0);
    await saveSnapshot(this.deps, position, sections);
  }
}
