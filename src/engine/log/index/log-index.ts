/**
 * The Index, a log-structured merge tree. Each live segment's entries are in exactly one place: the open table, a
 * waiting table, an index file, or a gap that is being rebuilt. All of it can be rebuilt from the log.
 */
import { endianness } from "node:os";
import { invariant } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import { errorCode } from "../disk/disk.js";
import type { FileCache } from "../disk/file-cache.js";
import type { Damage, IndexEntry, Indexer, Rank, RecordRef, Term } from "../log-store.js";
import { firstEndingAfter, type Range } from "../../../common/util/ranges.js";
import type { ScannedRecord } from "../segments/segment-scanner.js";
import type { SegmentTable } from "../segments/segment-table.js";
import type { ShardDirectory } from "../shard-directory.js";
import type { SpaceWatch } from "../disk/space-watch.js";
import { explainDiskError, fileDamaged, storeClosed } from "../disk/storage-errors.js";
import { Cursor, type EntrySource } from "./cursor.js";
import { MemoryTable, type SortedChunk } from "./memory-table.js";
import { Merger } from "./merger.js";
import { BLOCK_WORDS } from "./index-file-format.js";
import type { IndexInventory } from "./index-inventory.js";
import { IndexFileSet } from "./index-file-set.js";
import { type IndexFile, IndexFileUnreadable } from "./index-file.js";
import { type EntryVisitor, PresenceFilter, visitEntries } from "./presence-filter.js";
import { Searcher, searchKey } from "./searcher.js";

/** Past this, sealed segments' entries are written out without waiting for the commit point. */
const WAITING_BYTES_MAX = 16 * 1024 * 1024;
/** How often one search may find a newly written file damaged before the disk is to blame. */
const REBUILDS_PER_SEARCH_MAX = 3;

export interface IndexParts {
  readonly directory: ShardDirectory;
  readonly files: FileCache;
  readonly segments: Pick<SegmentTable, "sealed" | "removed">;
  readonly logger: Logger;
  readonly indexer: Indexer;
  readonly indexerVersion: number;
  readSegment(segment: Range): AsyncIterable<(ScannedRecord | Damage)[]>;
  readonly space: Pick<SpaceWatch, "freeBytes" | "spareBytes">;
}

/** The entries of a sealed segment, until its index file is written. */
interface WaitingTable extends Range {
  readonly chunks: readonly SortedChunk[];
  readonly byteLength: number;
  readonly partial: boolean;
}

export class LogIndex {
  private readonly filter: PresenceFilter = new PresenceFilter(
    (kind, visit) => this.visitKind(kind, visit),
    (build) => void (this.closed || this.paused.has("merge") || this.spawn("merge", build())),
  );
  private readonly open: MemoryTable;
  private openIsPartial: boolean = false;
  private waiting: WaitingTable[] = [];
  private readonly indexFiles: IndexFileSet;
  /** The ranges that damaged index files covered. Searches wait until they are indexed again. */
  private readonly gaps: Range[] = [];
  private readonly searcher: Searcher;
  private readonly merger: Merger;
  private readonly jobs: Set<Promise<void>> = new Set();
  private flushing: Promise<void> | undefined;
  private rebuilding: Promise<void> | undefined;
  private lastSearch: Promise<unknown> = Promise.resolve();
  private lastSerial: number = 0;
  private syncedPosition: number = 0;
  private committedPosition: number = 0;
  /** Work that waits for `retry`: after a failure, and at the start, when a merge could span an unindexed segment. */
  private readonly paused: Set<"flush" | "merge"> = new Set(["merge"]);
  /** Retries fail quietly until a file gets written again. */
  private warned: boolean = false;
  private closed: boolean = false;

  constructor(
    private readonly parts: IndexParts,
    inventory: IndexInventory,
  ) {
    invariant(endianness() === "LE", "index files are little-endian, and are used as they lie");
    const { removed } = parts.segments;
    this.open = this.newTable();
    this.searcher = new Searcher(removed);
    this.indexFiles = new IndexFileSet({ ...parts, removed, lastGeneration: inventory.lastGeneration });
    for (const header of inventory.usable) this.indexFiles.add(header, ++this.lastSerial);
    this.merger = new Merger({
      indexFiles: this.indexFiles,
      removed,
      committedPosition: (): number => this.committedPosition,
      unwritten: (): Range[] => [...this.waiting, ...this.gaps],
      space: parts.space,
      syncDirectory: (): Promise<void> => parts.directory.sync(),
      spawn: (job: () => Promise<void>): void => void this.spawn("merge", job()),
      lastSearch: (): Promise<unknown> => this.lastSearch,
      cancelled: (): boolean => this.closed,
    });
  }

  /** Damage kept some records from being indexed. */
  get isPartial(): boolean {
    return (
      this.openIsPartial ||
      this.waiting.some(({ partial }) => partial) ||
      this.indexFiles.all.some(({ header }) => header.partial)
    );
  }

  /** Reads every block of every file, and has a damaged file rebuilt. Yields how many bytes each step has read. */
  async *check(): AsyncGenerator<number> {
    const words = new Uint32Array(64 * BLOCK_WORDS);
    for (const file of [...this.indexFiles.all]) {
      try {
        for (let first = 1; first <= file.header.blockCount; first += 64) {
          await file.readBlocks(first, words.subarray(0, (file.header.blockCount - first + 1) * BLOCK_WORDS));
          yield words.byteLength;
        }
      } catch (caught) {
        if (!(caught instanceof IndexFileUnreadable)) throw caught;
        this.discard(file);
      }
    }
  }

  hasFileFor(segment: Range): boolean {
    return this.indexFiles.covers(segment);
  }

  add(record: Buffer, ref: RecordRef): void {
    this.open.index(record, ref);
  }

  /** Some records of the segment being indexed could not be read. */
  notePartial(): void {
    this.openIsPartial = true;
  }

  /** What was added since the last call is the whole of `segment`. */
  seal(segment: Range): void {
    this.enqueue(segment, this.open.take(), this.openIsPartial);
    this.openIsPartial = false;
  }

  advance(syncedPosition: number, committedPosition: number): void {
    const before = this.committedPosition;
    this.syncedPosition = syncedPosition;
    this.committedPosition = Math.min(committedPosition, syncedPosition);
    if (this.waiting.length > 0) void this.flush();
    const newest = this.indexFiles.all.at(-1);
    if (newest && before < newest.end && newest.end <= this.committedPosition) this.tidy();
  }

  /** Writes the waiting tables that may be written. Never rejects. */
  flush(): Promise<void> {
    if (!this.flushing && !this.closed && !this.paused.has("flush") && this.nextToFlush()) {
      const done = (): void => (this.flushing = undefined);
      this.flushing = this.spawn("flush", this.writeWaiting()).then(done);
    }
    return this.flushing ?? Promise.resolve();
  }

  /** Starts the merges and deletions that are due. */
  tidy(): void {
    if (!this.closed && !this.paused.has("merge")) this.merger.plan();
  }

  retry(): void {
    this.paused.clear();
    void this.flush();
    this.tidy();
  }

  async scan(term: Term, from: Rank, limit: number, throughMajor: number): Promise<IndexEntry[]> {
    const key = searchKey(term, from);
    if (!key || limit <= 0) return [];
    const firstFreshSerial = this.lastSerial + 1;
    for (let rebuildCount = 0; ;) {
      try {
        while (this.gaps.length > 0) await this.rebuild();
        if (this.closed) throw storeClosed();
        const { removed } = this.parts.segments;
        const removals = removed.size;
        const unsorted = this.open.seekUnsorted(key);
        const search = this.searcher.search({ key, limit, throughMajor }, this.sources(), unsorted, this.lastSerial);
        this.lastSearch = search;
        const entries = await search;
        // If a segment was removed meanwhile, the search may have missed both copies of a carried record.
        if (removed.size === removals) return entries;
      } catch (caught) {
        if (!(caught instanceof IndexFileUnreadable)) throw explainDiskError(caught, this.parts.directory.path);
        const { file } = caught;
        if (!file.retired && file.serial >= firstFreshSerial && ++rebuildCount > REBUILDS_PER_SEARCH_MAX) {
          throw fileDamaged(file.path, "it fails its checks each time it is rebuilt");
        }
        this.discard(file);
      }
    }
  }

  mayHave(term: Term, fromMajor: number): boolean {
    return this.filter.mayHave(term, fromMajor) || this.gaps.length > 0;
  }

  /** Resolves when no background work is under way. */
  async idle(): Promise<void> {
    while (this.jobs.size > 0 || this.flushing) await Promise.all([...this.jobs, this.flushing ?? Promise.resolve()]);
  }

  /** Gives up merges, and finishes the files that spare the next start some work. */
  async close(): Promise<void> {
    this.closed = true;
    await this.idle();
    this.filter.close();
  }

  /** Files come and go meanwhile, so it walks the log's positions. A file that is rebuilt passes through a table again. */
  private async visitKind(kind: number, visit: EntryVisitor): Promise<void> {
    while (this.gaps.length > 0) await this.rebuild();
    const key = searchKey({ high: kind * 2 ** 28, low: 0 }, { major: 0, minor: 0 })!;
    const end = this.indexFiles.all.at(-1)?.end ?? 0;
    const chunks = [...this.open.sorted(), ...this.waiting.flatMap((table: WaitingTable) => table.chunks)];
    for (const chunk of chunks) await visitEntries(chunk.seek(key), kind, visit);
    for (let position = 0; ;) {
      if (this.closed) throw storeClosed();
      const file = this.indexFiles.all[firstEndingAfter(this.indexFiles.all, position)];
      if (!file || file.start >= end) return;
      try {
        await visitEntries(await file.stream(key), kind, (high, low, major) => {
          if (this.closed) throw storeClosed();
          visit(high, low, major);
        });
        position = file.end;
      } catch (caught) {
        if (!(caught instanceof IndexFileUnreadable && file.retired)) throw caught;
      }
    }
  }

  private sources(): EntrySource[] {
    const sources: EntrySource[] = [...this.indexFiles.all, ...this.open.chunks];
    for (const table of this.waiting) sources.push(...table.chunks);
    return sources;
  }

  private newTable(): MemoryTable {
    return new MemoryTable(this.parts.indexer, (): number => ++this.lastSerial, this.filter);
  }

  private enqueue({ start, end }: Range, chunks: SortedChunk[], partial: boolean): void {
    const byteLength = chunks.reduce((sum: number, chunk: SortedChunk): number => sum + chunk.words.byteLength, 0);
    this.waiting.push({ start, end, chunks, byteLength, partial });
  }

  private nextToFlush(): WaitingTable | undefined {
    const waitingBytes = this.waiting.reduce((sum: number, table: WaitingTable): number => sum + table.byteLength, 0);
    const limit = waitingBytes > WAITING_BYTES_MAX ? this.syncedPosition : this.committedPosition;
    const next = this.waiting.find((table: WaitingTable): boolean => table.end <= limit);
    // A write that cannot fit would only take the log's last room while it tried.
    return next && next.byteLength < this.parts.space.freeBytes ? next : undefined;
  }

  private async writeWaiting(): Promise<void> {
    for (let table = this.nextToFlush(); table; table = this.nextToFlush()) {
      if (!this.parts.segments.removed.has(table.start)) {
        const cursors = table.chunks.map(({ words }: SortedChunk): Cursor => new Cursor(words, 0, words.length));
        const header = await this.indexFiles.write(table, table.partial, cursors);
        this.indexFiles.add(header, table.chunks.at(-1)?.serial ?? 0);
        this.warned = false;
      }
      this.waiting = this.waiting.filter((other: WaitingTable): boolean => other !== table);
      this.tidy();
    }
  }

  private spawn(kind: "flush" | "merge", work: Promise<void>): Promise<void> {
    const job = work
      .catch((err: unknown): void => {
        if (err instanceof IndexFileUnreadable) return this.discard(err.file);
        if (errorCode(err) === "CLOSED") return;
        this.paused.add(kind);
        const level = this.warned ? "debug" : "warn";
        this.warned = true;
        this.parts.logger[level]({ err, directory: this.parts.directory.path }, "could not write an index file yet");
      })
      .then((): void => {
        this.jobs.delete(job);
        this.tidy();
      });
    this.jobs.add(job);
    return job;
  }

  /** Replaces a damaged index file by indexing its segments again, unless a merge has just replaced it. */
  private discard(file: IndexFile): void {
    if (file.retired || this.closed) return;
    this.parts.logger.warn({ file: file.path }, "an index file is damaged or missing: rebuilding it from the log");
    this.gaps.push({ start: file.start, end: file.end });
    void this.spawn("merge", this.indexFiles.retire([file]));
    void this.spawn("merge", this.rebuild());
  }

  private rebuild(): Promise<void> {
    return (this.rebuilding ??= this.fillGaps().finally((): void => (this.rebuilding = undefined)));
  }

  private async fillGaps(): Promise<void> {
    const { sealed } = this.parts.segments;
    for (let gap = this.gaps[0]; gap; gap = this.gaps[0]) {
      const segment = sealed[firstEndingAfter(sealed, gap.start)];
      if (!segment || segment.start >= gap.end) {
        this.gaps.shift();
        continue;
      }
      const table = this.newTable();
      let partial = false;
      for await (const batch of this.parts.readSegment(segment)) {
        if (this.closed) throw storeClosed();
        for (const item of batch) {
          if ("record" in item) table.index(item.record, item.ref);
          else partial = true;
        }
      }
      const range = { start: Math.max(segment.start, gap.start), end: Math.min(segment.end, gap.end) };
      this.enqueue(range, table.take(), partial);
      if (range.end < gap.end) this.gaps[0] = { start: range.end, end: gap.end };
      else this.gaps.shift();
      await this.flush();
    }
  }
}
