/**
 * One shard's CommitLog, Index and snapshots, in one directory. These always hold:
 * - snapshot position <= committed position <= end position, and synced position <= end position;
 * - epochs never fall along the log;
 * - a record is indexed by the time its append returns;
 * - a segment is deleted only when both snapshots lie past it.
 */
import type { Timer } from "../../common/util/clock.js";
import { type GantryError, invariant } from "../../common/model/errors.js";
import { parseReplicated } from "./transfer/replicated-bytes.js";
import { RawReader } from "./transfer/raw-reader.js";
import { type Fetch, Repairer } from "./transfer/repairer.js";
import { snapshotChunks } from "./transfer/snapshot-source.js";
import { SegmentFiles } from "./transfer/segment-files.js";
import { DamageList } from "./segments/damage-list.js";
import { EPOCH_MAX, EpochList, type EpochStart } from "./segments/epochs.js";
import { FileCache } from "./disk/file-cache.js";
import { UNIT_BYTES } from "./segments/fragments.js";
import { LogIndex } from "./index/log-index.js";
import type { ReplicatedRecord, LogTransfer, Unreadable } from "./transfer/log-transfer.js";
import { LogReader, type ReadOutcome } from "./segments/log-reader.js";
import {
  type Damage,
  type IndexEntry,
  type LogStoreOptions,
  type Onward,
  type Rank,
  RANK_MAX,
  type RecordRef,
  type SegmentInfo,
  type SnapshotSections,
  type ReadAhead,
  type RecordSelector,
  type StoreListener,
  type Term,
} from "./log-store.js";
import { LogWriter } from "./segments/log-writer.js";
import { type Mark, MarkWriter } from "./segments/mark-file.js";
import { readOnward } from "./segments/onward-reader.js";
import type { RangeSet } from "../../common/util/range-set.js";
import type { Range } from "../../common/util/ranges.js";
import { replayLog } from "./replay.js";
import { type ScannedRecord, SegmentScanner } from "./segments/segment-scanner.js";
import { SegmentTable } from "./segments/segment-table.js";
import type { ShardDirectory } from "./shard-directory.js";
import type { Snapshot } from "./snapshots/snapshot-file.js";
import { SnapshotStore } from "./snapshots/snapshot-store.js";
import { RoomAllowance } from "./transfer/room-allowance.js";
import { SpaceWatch } from "./disk/space-watch.js";
import { diskFull, explainDiskError, storeClosed } from "./disk/storage-errors.js";
import type { DirectoryContents } from "./inspect-directory.js";

/** How often free space is measured, and writes that found none are tried again. */
const UPKEEP_INTERVAL_MS = 500;
/** Checking more segments than this takes minutes or hours. If they are small, opening them keeps an idle server busy. */
const LONG_LOG_SEGMENTS = 1024;
/** In a long log, checking a segment counts as at least this many bytes. */
const LONG_LOG_SEGMENT_COST_BYTES = 2 * 1024 * 1024;

export class FileLogStore implements LogTransfer {
  private readonly files: FileCache;
  private readonly table: SegmentTable;
  private readonly writer: LogWriter;
  private readonly reader: LogReader;
  private readonly index: LogIndex;
  private readonly snapshots: SnapshotStore;
  private readonly epochs: EpochList;
  private readonly damageList: DamageList;
  private readonly mark: MarkWriter;
  private readonly space: SpaceWatch;
  private readonly allowance: RoomAllowance;
  private readonly segmentFiles: SegmentFiles;
  private readonly rawReader: RawReader;
  private readonly repairer: Repairer;
  private readonly listeners: StoreListener[] = [];
  private committedPosition: number;
  /**
   * Where the bytes received from the leader end. Their write starts are the leader's, and hold here only once synced.
   */
  private replicatedEnd: number = 0;
  private following: boolean = false;
  private releaseReserve: (() => void) | undefined;
  private upkeep: Timer | undefined;
  private closing: Promise<void> | undefined;

  /** `open` is the last segment, whose tail has been recovered. Call `start` next. */
  constructor(
    private readonly options: LogStoreOptions,
    private readonly directory: ShardDirectory,
    contents: DirectoryContents,
    open: Range,
  ) {
    const { logger, clock, indexer, indexerVersion } = options;
    // No closure below may name `contents`. It would keep every file's name and the whole snapshot in memory.
    const { removed, removedEnd } = contents;
    const segmentBytes = options.segmentBytes - (options.segmentBytes % UNIT_BYTES);
    this.committedPosition = contents.snapshots.newest?.position ?? 0;
    this.epochs = new EpochList(contents.snapshots.newest?.epochs ?? [], this.committedPosition);
    this.damageList = new DamageList(logger);
    for (const damage of contents.damage) this.damageList.add(damage);
    this.files = new FileCache(directory.disk);
    this.table = new SegmentTable(directory, this.files, contents.sealed, removed);
    this.writer = new LogWriter(directory, segmentBytes, open, {
      beforeWrite: (): Promise<void> | undefined =>
        this.syncedPosition < this.replicatedEnd ? this.mark.storeCopying() : undefined,
      sealed: (segment: Range): void => {
        this.table.sealed.push(segment);
        this.index.seal(segment);
      },
      synced: (position: number): void => this.synced(position),
      stalled: (): void => this.spaceChanged(),
      failed: (error: GantryError): void => this.failed(error),
    });
    this.reader = new LogReader(directory, this.files, this.table, this.writer, this.damageList);
    this.segmentFiles = new SegmentFiles(directory, this.files, this.table, this.writer, this.damageList);
    this.rawReader = new RawReader(this.segmentFiles, this.writer);
    this.repairer = new Repairer(this.segmentFiles, this.epochs);
    this.allowance = new RoomAllowance(options);
    this.space = new SpaceWatch(directory, segmentBytes, logger, {
      endPosition: (): number => this.endPosition,
      syncedPosition: (): number => this.syncedPosition,
      storedBytes: (): number => removed.countOutside({ start: 0, end: this.syncedPosition }),
      stalled: (): boolean => this.writer.stalled,
      changed: (): void => this.spaceChanged(),
    });
    this.index = new LogIndex(
      {
        directory,
        files: this.files,
        segments: this.table,
        logger,
        indexer,
        indexerVersion,
        readSegment: (segment: Range): AsyncIterable<(ScannedRecord | Damage)[]> => this.readSegment(segment.start),
        space: this.space,
      },
      contents.indexFiles,
    );
    this.snapshots = new SnapshotStore(
      directory,
      contents.snapshots,
      (position: number): Promise<void> => this.writer.whenSynced(position),
      (): void => this.mark.touch(),
    );
    const epochAtStart = contents.mark?.lastEpoch ?? 0;
    this.mark = new MarkWriter(directory, clock, logger, contents.mark?.sequence ?? 0, (): Mark => ({
      syncedPosition: this.syncedPosition,
      syncedBase: this.writer.syncedBase,
      lastEpoch: Math.max(epochAtStart, this.epochs.below(this.syncedPosition).at(-1)?.epoch ?? 0),
      removedEnd: Math.max(removedEnd, removed.end),
      newestSnapshot: this.snapshots.kept[0]?.sequence ?? 0,
      olderSnapshot: this.snapshots.kept[1]?.sequence ?? 0,
      copying: Number(this.following || this.syncedPosition < this.replicatedEnd),
    }));
  }

  get endPosition(): number {
    return this.writer.tail.end;
  }

  get syncedPosition(): number {
    return this.writer.syncedPosition;
  }

  get lastEpoch(): number {
    return this.epochs.last;
  }

  get openSegment(): number {
    return this.writer.openBase;
  }

  get snapshotPosition(): number {
    return this.snapshots.kept[0]?.position ?? 0;
  }

  get damage(): readonly Damage[] {
    return this.damageList.all;
  }

  get hasUnindexedDamage(): boolean {
    return this.damage.length > 0 && this.index.isPartial;
  }

  get freeBytes(): number {
    return this.space.freeBytes;
  }

  get spaceShortage(): GantryError | undefined {
    return this.space.shortage;
  }

  get isStalled(): boolean {
    return this.writer.stalled;
  }

  /** Rebuilds the owner's state and the Index. `markedEpoch`, from the synced mark, may belong to damaged records. */
  async start(snapshot: Snapshot | undefined, markedEpoch: number): Promise<void> {
    const { directory, index, epochs, damageList: damage } = this;
    const { replayer } = this.options;
    const open = { start: this.openSegment, end: this.endPosition };
    await this.space.measure();
    if (snapshot) replayer.restore(snapshot.sections);
    index.advance(open.end, this.committedPosition);
    await replayLog(
      { directory, index, epochs, damage, replayer, from: this.snapshotPosition },
      this.table.sealed,
      open,
    );
    epochs.note(markedEpoch, open.end);
    if (damage.all.some((range: Damage): boolean => range.end > open.start)) this.writer.sealBeforeNextAppend();
    await this.mark.writeAllSlots();
    await directory.sync();
    // A segment can be deleted only after two new snapshots, so that is the room that it takes to free a full disk.
    this.releaseReserve = directory.disk.reserveRoom?.(
      (): number => 2 * Math.max(this.snapshots.lastBytes, replayer.estimateSnapshotBytes?.() ?? 0),
    );
    this.scheduleUpkeep();
  }

  listen(listener: StoreListener): void {
    this.listeners.push(listener);
  }

  append(records: readonly Buffer[], epoch: number): RecordRef[] {
    if (this.closing) throw storeClosed();
    invariant(epoch >= this.epochs.last && epoch <= EPOCH_MAX, "an append's epoch is out of order");
    if (records.length === 0) return [];
    if (this.endPosition - this.openSegment > this.space.segmentBytesMax) this.writer.sealBeforeNextAppend();
    const refs = this.writer.append(records, epoch);
    for (let at = 0; at < records.length; at++) this.addToIndex(records[at]!, refs[at]!);
    if (this.holdsMessages(records)) this.writer.noteMessages();
    this.following = false;
    this.epochs.note(epoch, this.endPosition);
    this.space.appended(this.endPosition);
    return refs;
  }

  appendRaw(bytes: Buffer): ReplicatedRecord[] {
    if (this.closing) throw storeClosed();
    if (this.writer.failure) throw this.writer.failure;
    const { endPosition: start, openSegment: base, lastEpoch: epoch } = this;
    const { records, spans, appendEnds } = parseReplicated(bytes, { shard: this.directory.shard, start, base, epoch });
    const fits = bytes.length <= this.freeBytes;
    const refused = fits ? undefined : this.allowance.take(records);
    if (refused) {
      const end = appendEnds.findLast((position) => position <= refused.ref.position);
      if (end === undefined) throw diskFull(this.directory.path);
      return this.appendRaw(bytes.subarray(0, end - start));
    }
    let indexedCount = 0;
    for (const { end, epoch, sealed } of spans) {
      for (let next; (next = records[indexedCount]) && next.ref.position < end; indexedCount++) {
        this.addToIndex(next.record, next.ref);
      }
      this.writer.appendFramed(bytes.subarray(this.endPosition - start, end - start), sealed);
      this.epochs.note(epoch, end);
      this.replicatedEnd = end;
      this.following = true;
    }
    if (fits && this.holdsMessages(records.map(({ record }) => record))) this.writer.noteMessages();
    this.space.appended(this.endPosition);
    return records;
  }

  epochStarts(): readonly EpochStart[] {
    return this.epochs.below(Infinity);
  }

  removedRanges(): Range[] {
    return this.table.removed.toRanges();
  }

  readRaw(start: number, bytesMax: number): Promise<Buffer | Unreadable> {
    return this.closing ? Promise.reject(storeClosed()) : this.rawReader.read(start, bytesMax);
  }

  onDamage(listener: (damage: Damage) => void): void {
    this.damageList.listeners.push(listener);
  }

  readForRepair(start: number, end: number): Promise<Buffer | Unreadable> {
    return this.closing ? Promise.reject(storeClosed()) : this.repairer.read({ start, end });
  }

  repair(damage: Damage, fetch: Fetch): Promise<boolean> {
    return this.closing ? Promise.reject(storeClosed()) : this.repairer.repair(damage, fetch);
  }

  snapshotTransfer(held?: RangeSet): AsyncIterable<Buffer> {
    return snapshotChunks(this.segmentFiles, this.snapshots, held);
  }

  markCommitted(position: number): void {
    if (position <= this.committedPosition) return;
    invariant(position <= this.endPosition, "committed past the end of the log");
    this.committedPosition = position;
    this.index.advance(this.syncedPosition, position);
  }

  read(refs: readonly RecordRef[]): Promise<ReadOutcome[]> {
    return this.closing ? Promise.reject(storeClosed()) : this.reader.read(refs);
  }

  readOnward(start: number, limit: number, select: RecordSelector, ahead?: ReadAhead): Promise<Onward> {
    return this.closing
      ? Promise.reject(storeClosed())
      : readOnward(this.segmentFiles, this.writer.tail, start, limit, select, ahead);
  }

  scan(term: Term, from: Rank, limit: number, throughMajor: number = RANK_MAX): Promise<IndexEntry[]> {
    return this.index.scan(term, from, limit, throughMajor);
  }

  mayHave(term: Term, fromMajor: number): boolean {
    return this.index.mayHave(term, fromMajor);
  }

  async saveSnapshot(position: number, sections: SnapshotSections): Promise<void> {
    if (this.closing) throw storeClosed();
    this.markCommitted(position);
    await this.explained(this.snapshots.save({ position, epochs: this.epochs.below(position), sections }));
  }

  segments(bases: Range = { start: 0, end: Infinity }): SegmentInfo[] {
    const { coveredEnd } = this.snapshots;
    const found = this.table
      .startingIn(bases)
      .map(({ start, end }: Range): SegmentInfo => ({ base: start, end, removable: end <= coveredEnd }));
    const base = this.openSegment;
    if (bases.start <= base && base < bases.end) found.push({ base, end: this.endPosition, removable: false });
    return found;
  }

  async *readSegment(base: number): AsyncGenerator<(ScannedRecord | Damage)[]> {
    if (this.table.removed.has(base)) return;
    const segment = this.table.find(base);
    invariant(segment?.start === base, "no sealed segment starts here", { base });
    try {
      await this.writer.whenSynced(segment.end);
      for await (const batch of new SegmentScanner(this.directory, base).records(segment)) {
        if (this.closing) throw storeClosed();
        if (this.table.removed.has(base)) return;
        for (const item of batch) if (!("record" in item)) this.damageList.add(item);
        yield batch;
      }
    } catch (caught) {
      throw explainDiskError(caught, this.directory.pathOf("log", base));
    }
  }

  async *check(): AsyncGenerator<number> {
    const open = this.segmentFiles.segmentAt(this.openSegment);
    const segments = [...this.table.sealed.filter(({ end }: Range): boolean => end <= this.syncedPosition), open];
    const costBytesMin = segments.length > LONG_LOG_SEGMENTS ? LONG_LOG_SEGMENT_COST_BYTES : 0;
    for (const segment of segments) {
      yield* this.segmentFiles.check(segment, costBytesMin);
      if (this.damage.some(({ end }: Damage): boolean => end > this.openSegment)) this.writer.sealBeforeNextAppend();
    }
    yield* this.index.check();
  }

  async dropDamagedSnapshots(): Promise<number> {
    const files = await this.snapshots.dropDamaged();
    for (const file of files) this.options.logger.warn({ file }, "a snapshot is damaged or missing: taking another");
    return files.length;
  }

  async removeSegment(base: number): Promise<void> {
    if (this.closing) throw storeClosed();
    if (this.table.removed.has(base)) return;
    const segment = this.table.find(base);
    invariant(segment?.start === base && segment.end <= this.snapshots.coveredEnd, "not removable", { base });
    await this.explained(this.table.remove(segment));
    this.damageList.forget(segment);
    this.allowance.segmentRemoved();
    this.mark.touch();
    await this.space.measure();
    this.index.tidy();
  }

  /** Resolves when no index file is being written, merged or rebuilt. */
  idle(): Promise<void> {
    return this.index.idle();
  }

  close(): Promise<void> {
    return (this.closing ??= this.explained(this.shutDown()));
  }

  private async shutDown(): Promise<void> {
    this.upkeep?.cancel();
    this.releaseReserve?.();
    try {
      await this.writer.close();
    } finally {
      await Promise.all([this.index.close(), this.snapshots.idle(), this.table.idle(), this.segmentFiles.close()]);
      await Promise.all([this.mark.close(), this.files.close()]);
    }
  }

  private holdsMessages(records: readonly Buffer[]): boolean {
    const { holdsMessages } = this.options;
    return holdsMessages !== undefined && records.some(holdsMessages);
  }

  private spaceChanged(): void {
    for (const listener of this.listeners) listener.spaceChanged?.();
  }

  private addToIndex(record: Buffer, ref: RecordRef): void {
    try {
      this.index.add(record, ref);
    } catch (caught) {
      // A record that cannot be indexed must not reach the disk, or no later start could index it either.
      this.writer.fail(caught);
      throw caught;
    }
  }

  private synced(position: number): void {
    for (const listener of this.listeners) listener.synced(position);
    this.index.advance(position, this.committedPosition);
    this.mark.touch();
  }

  private failed(error: GantryError): void {
    this.options.logger.error({ err: error, directory: this.directory.path }, "the log could not be written");
    for (const listener of this.listeners) listener.failed(error);
  }

  private scheduleUpkeep(): void {
    this.index.retry();
    this.upkeep = this.options.clock.after(UPKEEP_INTERVAL_MS, (): void => {
      this.writer.resume();
      void this.space.measure();
      this.snapshots.retry().catch((err: unknown): void => this.options.logger.debug({ err }, "no snapshot yet"));
      this.scheduleUpkeep();
    });
  }

  private async explained(work: Promise<void>): Promise<void> {
    try {
      await work;
    } catch (caught) {
      throw explainDiskError(caught, this.directory.path);
    }
  }
}
