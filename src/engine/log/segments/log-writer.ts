/**
 * Appends to a CommitLog. One durable write is in flight at a time, and it carries everything that arrived during the
 * previous one. So everything below the start of a write is synced, and a segment's file exists only once the one
 * before it is complete. Recovery relies on both.
 *
 * A full disk must keep its reserve for the records that free space, and those cannot overtake earlier records. So if
 * the disk is full while messages are unsynced, the log fails. That drops those messages, none of which was
 * acknowledged.
 */
import { type GantryError, invariant } from "../../../common/model/errors.js";
import { isDiskFull } from "../disk/disk.js";
import { encodeSegmentHeader, fragmentStart, recordEnd, UNIT_BYTES } from "./fragments.js";
import type { RecordRef } from "../log-store.js";
import type { Range } from "../../../common/util/ranges.js";
import { SegmentFile } from "./segment-file.js";
import type { ShardDirectory } from "../shard-directory.js";
import { diskFull, storageFailed, storeClosed } from "../disk/storage-errors.js";
import { TailBuffer } from "./tail-buffer.js";

/** How much of the synced log stays in memory for readers that keep up. */
const TAIL_BYTES_KEPT = 8 * 1024 * 1024;

export interface WriterEvents {
  /** The next write waits for this, if there is one, and shares its failure. */
  beforeWrite(): Promise<void> | undefined;
  sealed(segment: Range): void;
  synced(position: number): void;
  /** A write has found the disk full, and waits for `resume`. */
  stalled(): void;
  failed(error: GantryError): void;
}

interface Waiter {
  readonly position: number;
  resolve(): void;
  reject(error: GantryError): void;
}

export class LogWriter {
  readonly tail: TailBuffer;
  syncedPosition: number;
  /** The base of the segment that takes appends. */
  openBase: number;
  failure: GantryError | undefined;
  /** A write found the disk full. It stays in memory until `resume` gets it through. */
  stalled: boolean = false;

  private file: SegmentFile;
  /** The ends of segments that are sealed in memory but not yet on disk. */
  private readonly sealEnds: number[] = [];
  /** Where the next new write will start. */
  private issuedEnd: number;
  /** Where the last append that holds messages ends. */
  private messagesEnd: number = 0;
  private busy: boolean = false;
  private mustSeal: boolean = false;
  private waiters: Waiter[] = [];
  private inFlight: Promise<unknown> = Promise.resolve();
  private fileClosed: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly directory: ShardDirectory,
    private readonly segmentBytes: number,
    open: Range,
    private readonly events: WriterEvents,
  ) {
    this.tail = new TailBuffer(directory.shard, open.end);
    this.syncedPosition = this.issuedEnd = open.end;
    this.openBase = open.start;
    this.file = new SegmentFile(directory, open.start, segmentBytes);
  }

  /** The base of the segment in which the synced part of the log goes on. */
  get syncedBase(): number {
    return this.file.base;
  }

  /** Nothing reaches the disk before the next microtask, so a `fail` straight after this undoes it. */
  append(records: readonly Buffer[], epoch: number): RecordRef[] {
    if (this.failure) throw this.failure;
    const { tail } = this;
    if (tail.end > this.openBase && (this.mustSeal || !this.fits(records))) this.seal(epoch);
    if (tail.end === this.openBase) tail.putRaw(encodeSegmentHeader(this.directory.shard, this.openBase));
    const writeStart = Math.max(this.issuedEnd, this.openBase);
    const refs: RecordRef[] = [];
    for (let index = 0; index < records.length; index++) {
      const record = records[index]!;
      const position = tail.putRecord(record, index === records.length - 1, epoch, writeStart);
      refs.push({ position, byteLength: record.length });
    }
    this.writeSoon();
    return refs;
  }

  /** Like `append`, for checked bytes of one segment that another replica framed. */
  appendFramed(bytes: Uint8Array, endsWithSeal: boolean): void {
    if (this.failure) throw this.failure;
    this.tail.putRaw(bytes);
    if (endsWithSeal) this.startSegment();
    this.writeSoon();
  }

  /** What was appended in this tick holds messages. */
  noteMessages(): void {
    this.messagesEnd = this.tail.end;
  }

  /** For a damaged segment: records added to it could be lost with the rest of a bad unit. */
  sealBeforeNextAppend(): void {
    this.mustSeal = true;
  }

  /** Tries a stalled write again. */
  resume(): void {
    if (!this.busy) this.writeNext();
  }

  /** Rejects if the log fails first, or finds the disk full. */
  whenSynced(position: number): Promise<void> {
    invariant(position <= this.tail.end, "waiting for a position past the end", { position });
    if (position <= this.syncedPosition) return Promise.resolve();
    if (this.failure) return Promise.reject(this.failure);
    return new Promise((resolve: () => void, reject: (error: GantryError) => void): void => {
      this.waiters.push({ position, resolve, reject });
      this.resume();
    });
  }

  fail(cause: unknown): void {
    if (this.failure) return;
    this.failure = isDiskFull(cause) ? diskFull(this.directory.path) : storageFailed(cause, this.file.path, true);
    this.rejectWaiters(this.failure);
    this.events.failed(this.failure);
  }

  /** Syncs what is left, unless the log has failed already. */
  async close(): Promise<void> {
    try {
      if (this.failure) return;
      await this.whenSynced(this.tail.end);
      await this.file.trim(this.syncedPosition);
    } finally {
      this.failure ??= storeClosed();
      await this.inFlight;
      await Promise.allSettled([this.fileClosed, this.file.close()]);
    }
  }

  /** Leaves room for the seal. */
  private fits(records: readonly Buffer[]): boolean {
    let end = fragmentStart(this.tail.end);
    for (const record of records) end = fragmentStart(recordEnd(end, record.length));
    return end < this.openBase + this.segmentBytes;
  }

  private seal(epoch: number): void {
    this.tail.putSeal(epoch, Math.max(this.issuedEnd, this.openBase));
    this.startSegment();
  }

  private startSegment(): void {
    const start = this.openBase;
    this.openBase = this.tail.end;
    invariant(this.openBase > start && this.openBase % UNIT_BYTES === 0, "a segment must end at a unit boundary", {
      start,
      end: this.openBase,
    });
    this.mustSeal = false;
    this.sealEnds.push(this.openBase);
    this.events.sealed({ start, end: this.openBase });
  }

  private writeSoon(): void {
    if (this.busy || this.stalled) return;
    this.busy = true;
    void Promise.resolve().then((): void => this.writeNext());
  }

  private writeNext(): void {
    const start = this.syncedPosition;
    this.busy = !this.failure && start < this.tail.end;
    if (!this.busy) return;
    // A repeated write keeps its end, which later fragments already name as their write start.
    if (this.issuedEnd === start) this.issuedEnd = this.sealEnds[0] ?? this.tail.end;
    const end = this.issuedEnd;
    invariant(start < end && end <= (this.sealEnds[0] ?? this.tail.end), "a write must lie in one segment", {
      start,
      end,
    });
    const urgency = this.messagesEnd > start ? "deferrable" : "essential";
    const write = (): Promise<void> =>
      this.file.write(this.tail.slices(start, end), start, end, end === this.sealEnds[0], urgency);
    this.inFlight = (this.events.beforeWrite()?.then(write) ?? write()).then(
      (): void => this.written(end),
      (caught: unknown) => this.refused(caught),
    );
  }

  private written(end: number): void {
    if (this.failure) return;
    invariant(end === this.issuedEnd && end > this.syncedPosition, "writes must complete in order", { end });
    this.syncedPosition = end;
    this.stalled = false;
    if (end === this.sealEnds[0]) {
      this.sealEnds.shift();
      this.fileClosed = Promise.allSettled([this.fileClosed, this.file.close()]).then((): void => undefined);
      this.file = new SegmentFile(this.directory, end, this.segmentBytes);
    }
    this.tail.release(end - TAIL_BYTES_KEPT);
    // The disk gets its next write before the listener gets to spend any time.
    this.writeNext();
    if (this.waiters.length > 0) {
      for (const waiter of this.waiters) if (waiter.position <= end) waiter.resolve();
      this.waiters = this.waiters.filter((waiter: Waiter): boolean => waiter.position > end);
    }
    this.events.synced(end);
  }

  private async refused(caught: unknown): Promise<void> {
    if (!isDiskFull(caught)) return this.fail(caught);
    if (this.messagesEnd > this.syncedPosition) {
      // Should the cut fail, recovery treats what is left as a torn tail.
      await this.file.cut(this.syncedPosition).catch((): void => undefined);
      return this.fail(caught);
    }
    this.busy = false;
    this.stalled = true;
    this.rejectWaiters(diskFull(this.directory.path));
    this.events.stalled();
  }

  private rejectWaiters(error: GantryError): void {
    for (const waiter of this.waiters.splice(0)) waiter.reject(error);
  }
}
