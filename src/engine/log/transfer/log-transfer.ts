import type { Range } from "../../../common/util/ranges.js";
import type { RangeSet } from "../../../common/util/range-set.js";
import type { EpochStart } from "../segments/epochs.js";
import type { Damage, LogStore, RecordRef } from "../log-store.js";

/** Why bytes of the log cannot be had. */
export type Unreadable = "removed" | "damaged";

export interface ReplicatedRecord {
  /** Valid until the next call. */
  readonly record: Buffer;
  readonly ref: RecordRef;
  readonly segment: number;
}

/** Receives another replica's snapshot transfer. The old log is untouched until `install`. */
export interface SnapshotTarget {
  /** Where the transferred log ends, as far as the chunks so far tell. */
  readonly endPosition: number;
  write(chunk: Buffer): Promise<void>;
  /**
   * Call this after the last chunk, with the old log closed. It takes from that log what the transfer lacks or left out.
   * The two logs must be the same below `sharedEnd`.
   */
  salvage(sharedEnd: number): Promise<void>;
  /** Replaces the log of the closed directory. After a crash it opens as the old log or the new one. */
  install(): Promise<void>;
  abandon(): Promise<void>;
}

/** What replication needs of a store, beside what a lone shard does. Replicas hold the same bytes at the same positions. */
export interface LogTransfer extends LogStore {
  /**
   * Where each epoch's first byte lies, counting padding, seals and segment headers. Two logs that share an epoch are
   * identical up to the nearer of their two ends of it, and can be cut there.
   */
  epochStarts(): readonly EpochStart[];
  /** The positions whose segments have been deleted, in order. */
  removedRanges(): Range[];

  /**
   * The log's bytes from `start`, synced or not, checked. They end where a follower's log may end: after an append or a
   * seal. `start` is such a place too, below `endPosition`. It passes `bytesMax` only to finish its first append.
   */
  readRaw(start: number, bytesMax: number): Promise<Buffer | Unreadable>;

  /**
   * Adds bytes from another replica's `readRaw` at `endPosition`, like `append`. If they fail their checks it throws
   * DATA_DAMAGED and nothing has changed. If the disk has no room for messages among them, it adds only the appends
   * before those, or throws DISK_FULL if there are none.
   */
  appendRaw(bytes: Buffer): ReplicatedRecord[];

  /** `listener` runs when new damage is met, before the read that met it returns. */
  onDamage(listener: (damage: Damage) => void): void;

  /** Bytes `[start, end)` of the synced log, at most 1 MiB, if every fragment that they touch is intact. */
  readForRepair(start: number, end: number): Promise<Buffer | Unreadable>;

  /**
   * Repairs one damaged range, or a missing or short file, with what `fetch` gets from other replicas' `readForRepair`.
   * False if `fetch` gave undefined, or the result does not pass its checks. Intact bytes are never at risk. Close and
   * reopen the store afterwards, so that its state and index are complete.
   */
  repair(damage: Damage, fetch: (start: number, end: number) => Promise<Buffer | undefined>): Promise<boolean>;

  /**
   * The newest snapshot, the segments up to its position, and which were removed, in chunks of at most 1 MiB for a
   * `SnapshotTarget`. The transfer ends at or after that position and within what is committed; without a snapshot it
   * is empty. Damage is copied as it is. It fails, retryably, if a segment that it needs is removed meanwhile.
   * It leaves out the sealed segments that lie within the positions `held`.
   */
  snapshotTransfer(held?: RangeSet): AsyncIterable<Buffer>;
}
