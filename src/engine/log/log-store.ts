/** The contract of a shard's storage: the CommitLog, the Index and snapshots. file-log-store.ts implements it. */
import type { Clock } from "../../common/util/clock.js";
import type { GantryError } from "../../common/model/errors.js";
import type { Range } from "../../common/util/ranges.js";
import type { Logger } from "../../common/util/logger.js";
import type { Disk } from "./disk/disk.js";

/** Where a record starts, and its size without framing. The units to read follow from the two. */
export interface RecordRef {
  readonly position: number;
  readonly byteLength: number;
}

/** What the Index is searched by: 64 bits, as two unsigned halves. Storage gives them no meaning. */
export interface Term {
  readonly high: number;
  readonly low: number;
}

/** Orders the entries of one term: by `major`, then `minor`. Both are integers from 0 to `RANK_MAX`. */
export interface Rank {
  readonly major: number;
  readonly minor: number;
}

export const RANK_MAX: number = 2 ** 48 - 1;

export interface IndexEntry extends RecordRef, Rank {}

export interface TermSink {
  add(high: number, low: number, major: number, minor: number): void;
}

/** Names the terms of one record. A pure function of its bytes, so that any index can be rebuilt. */
export type Indexer = (record: Buffer, terms: TermSink) => void;

/** Bytes `[start, end)` that were once synced and no longer pass their checks. */
export interface Damage {
  readonly start: number;
  readonly end: number;
  readonly file: string;
}

/** A snapshot's content, by section name. */
export type SnapshotSections = ReadonlyMap<string, Uint8Array>;

/** Rebuilds the owner's state while a store opens. */
export interface Replayer {
  /** Called first, and only if there is a snapshot. */
  restore(sections: SnapshotSections): void;
  /** Each record after the snapshot, in order. `record` is valid only during the call. */
  replay(record: Buffer, ref: RecordRef, segment: number): void;
  /** Damage between two replayed records, or after the last. */
  skip(damage: Damage): void;
  /** About how large a snapshot of the state would be now. Called for as long as the store is open. */
  estimateSnapshotBytes?(): number;
}

export interface SegmentInfo {
  /** Its first position, which also names it. */
  readonly base: number;
  readonly end: number;
  /** Sealed, committed, and wholly below the older of two verified snapshots. */
  readonly removable: boolean;
}

export interface LogStoreOptions {
  disk: Disk;
  clock: Clock;
  logger: Logger;
  directory: string;
  shard: number;
  segmentBytes: number;
  indexer: Indexer;
  /** Changes whenever `indexer` does. Index files of another version are rebuilt. */
  indexerVersion: number;
  /** Whether a record brings messages into the log. Such records get no room from the disk's reserve. */
  holdsMessages?: (record: Buffer) => boolean;
  /** Whether a record is a copy that was made to free a segment. See `RoomAllowance`. */
  isCarried?: (record: Buffer) => boolean;
  replayer: Replayer;
}

/** How much of a record a `RecordSelector` sees, unless the record is shorter. */
export const HEAD_BYTES = 64;

/** Decides by a record's head, at `bytes[at]`. The head has not been checked yet, and is valid only during the call. */
export type RecordSelector = (bytes: Buffer, at: number, byteLength: number) => boolean;

/** Bytes that are being read for the next `readOnward`. Only the store looks inside. */
export interface Prefetched {
  readonly start: number;
}

/** Lets the disk work on a scan's next step while the caller works on this one. */
export interface ReadAhead {
  /** From the last step. It can be passed only once. */
  readonly prefetched?: Prefetched | undefined;
  /** Nothing is prefetched from here on. */
  readonly limit: number;
}

export interface Onward {
  readonly prefetched?: Prefetched | undefined;
  /** Views of one buffer. */
  readonly records: readonly Buffer[];
  /** That buffer, if it is from the pool. The caller is its only user. It may be a little larger than the records. */
  readonly buffer?: Buffer | undefined;
  /** Where the record after them starts. */
  readonly next: number;
}

export interface StoreListener {
  /** `syncedPosition` has advanced: to the end of an append, or of a sealed segment. */
  synced(position: number): void;
  /** `spaceShortage` has begun or ended, or `isStalled` has begun. */
  spaceChanged?(): void;
  /** A write or sync of the log failed. The store takes no more appends: close it and open it again. */
  failed(error: GantryError): void;
}

/** The room that there is for messages. */
export type Space = Pick<LogStore, "spaceShortage" | "freeBytes">;

/** One shard's CommitLog, with its Index and snapshots. */
export interface LogStore {
  /** The position after the last appended record. */
  readonly endPosition: number;
  readonly syncedPosition: number;
  /** The highest epoch in the log, or 0. */
  readonly lastEpoch: number;
  /** The base of the segment that took the last append. */
  readonly openSegment: number;
  /** The position of the newest snapshot, or 0. */
  readonly snapshotPosition: number;
  /** Damage met so far, by recovery and by reads, in segments that are still there. */
  readonly damage: readonly Damage[];
  /** Part of the Index was built from a damaged segment, so a search can miss a damaged record altogether. */
  readonly hasUnindexedDamage: boolean;
  /** About how many more bytes fit on the disk. */
  readonly freeBytes: number;

  listen(listener: StoreListener): void;

  /**
   * Appends the records as one write: after a crash all of them are there, or none. They are copied, indexed and
   * readable when this returns, and land in one segment. The write and its sync start by themselves.
   */
  append(records: readonly Buffer[], epoch: number): RecordRef[];

  /**
   * Set while the disk is too full for new messages. Small records, such as acknowledgements, still fit. If even they
   * do not, the store stalls. Messages that find no room fail it instead, with DISK_FULL.
   */
  readonly spaceShortage: GantryError | undefined;
  /** Records wait in memory for room, and `syncedPosition` moves on when there is some. */
  readonly isStalled: boolean;

  /** Says that nothing below `position` will ever be cut. Index files wait for this, while memory allows. */
  markCommitted(position: number): void;

  /**
   * Reads and checks records, in few disk reads where they lie close. The buffers are never reused or changed.
   * "removed" means that the segment has gone: search the Index again, as the record may have been carried forward.
   */
  read(refs: readonly RecordRef[]): Promise<(Buffer | "damaged" | "removed")[]>;

  /**
   * Reads and checks the selected records among the synced ones that lie wholly in `[start, limit)`. `start` is a
   * record's position, or an earlier `next`. It stops early after about 1 MiB, at a segment's end, and before a removed
   * segment or a selected record that is damaged.
   */
  readOnward(start: number, limit: number, select: RecordSelector, ahead?: ReadAhead): Promise<Onward>;

  /**
   * The first `limit` entries of a term with a rank from `from` up to and including major `throughMajor`, ordered by
   * rank and then position. Covers every record appended before the call, and no removed segment. A full page is
   * extended to the end of its last rank, so that the next page can start at `minor + 1`.
   */
  scan(term: Term, from: Rank, limit: number, throughMajor?: number): Promise<IndexEntry[]>;

  /**
   * False only if a `scan` of the term from this major on would find nothing. It answers from memory, for one kind of
   * term: those with the same top four bits as the first that it is asked for.
   */
  mayHave(term: Term, fromMajor: number): boolean;

  /**
   * Stores the state as of `position`: the end of an append, at or below the committed position. A rejection is not
   * fatal. After DISK_FULL the store tries again by itself.
   */
  saveSnapshot(position: number, sections: SnapshotSections): Promise<void>;

  /** In order: all of them, or those whose bases lie in `bases`. */
  segments(bases?: Range): SegmentInfo[];

  /** Every intact record of a sealed segment, in order, a bounded batch at a time. Damage is yielded in its place. */
  readSegment(base: number): AsyncIterable<({ record: Buffer; ref: RecordRef } | Damage)[]>;

  /**
   * Reads the synced log and the Index. Damage is reported or rebuilt as if a read had met it. Yields the cost of each
   * step, counted in bytes read.
   */
  check(): AsyncGenerator<number>;

  /** Reads the kept snapshots back, forgets those that fail, and returns their number. */
  dropDamagedSnapshots(): Promise<number>;

  /** Deletes a removable segment and its index. Doing it twice is harmless. */
  removeSegment(base: number): Promise<void>;

  /** Syncs what was appended, records the stop as clean, and closes every file. */
  close(): Promise<void>;
}
