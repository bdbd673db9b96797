import { invariant } from "../../../common/model/errors.js";
import { type Indexer, RANK_MAX, type RecordRef, type TermSink } from "../log-store.js";
import { Cursor, type EntrySource } from "./cursor.js";
import { copyEntry, ENTRY_WORDS, hasTerm, lowerBound, majorAt, precedes, putEntry, sortEntries } from "./entries.js";
import type { PresenceFilter } from "./presence-filter.js";

/** Sorting this many takes under a millisecond. */
const BATCH_ENTRIES = 8192;
const BUCKET_BITS = 13;
/** A search that finds this many in the unsorted batch sorts it for good. */
const MATCHES_MAX = 512;

export class SortedChunk implements EntrySource {
  constructor(
    readonly words: Uint32Array,
    readonly serial: number,
  ) {}

  seek(key: Uint32Array): Cursor {
    const { words } = this;
    return new Cursor(words, lowerBound(words, 0, words.length, key), words.length);
  }
}

function bucketOf(high: number, low: number): number {
  return Math.imul(high ^ Math.imul(low, 0x85ebca6b), 0x9e3779b1) >>> (32 - BUCKET_BITS);
}

function isRankPart(value: number): boolean {
  return value >= 0 && value <= RANK_MAX && Math.floor(value) === value;
}

/**
 * The entries of one segment, in memory. The newest lie unsorted, chained by the hash of their term. Each full batch is
 * sorted into a chunk, so the cost of sorting is spread over the appends and sealing has only to merge.
 */
export class MemoryTable implements TermSink {
  chunks: SortedChunk[] = [];

  private readonly batch: Uint32Array = new Uint32Array(BATCH_ENTRIES * ENTRY_WORDS);
  /** These two hold an entry's number plus one, or 0 for none. */
  private readonly newestInBucket: Uint16Array = new Uint16Array(2 ** BUCKET_BITS);
  private readonly previousInBucket: Uint16Array = new Uint16Array(BATCH_ENTRIES);
  /** The highest major of an entry and those before it in its bucket. A search for recent entries stops early by it. */
  private readonly highestSoFar: Float64Array = new Float64Array(BATCH_ENTRIES);
  private count: number = 0;
  private ref: RecordRef = { position: 0, byteLength: 0 };

  constructor(
    private readonly indexer: Indexer,
    private readonly nextSerial: () => number,
    private readonly filter?: Pick<PresenceFilter, "add">,
  ) {}

  index(record: Buffer, ref: RecordRef): void {
    this.ref = ref;
    this.indexer(record, this);
  }

  add(high: number, low: number, major: number, minor: number): void {
    if (!isRankPart(major) || !isRankPart(minor)) invariant(false, "a rank out of range", { major, minor });
    putEntry(this.batch, this.count * ENTRY_WORDS, high, low, major, minor, this.ref);
    this.filter?.add(high, low, major);
    const bucket = bucketOf(high, low);
    const previous = (this.previousInBucket[this.count] = this.newestInBucket[bucket]!);
    this.highestSoFar[this.count] = previous > 0 ? Math.max(major, this.highestSoFar[previous - 1]!) : major;
    this.newestInBucket[bucket] = ++this.count;
    if (this.count === BATCH_ENTRIES) this.sortBatch();
  }

  /** A cursor over those entries of the term, from `key` on, that are in no chunk. Read `chunks` after this. */
  seekUnsorted(key: Uint32Array): Cursor | undefined {
    const { batch } = this;
    const matches: number[] = [];
    const fromMajor = majorAt(key, 0);
    for (
      let link = this.newestInBucket[bucketOf(key[0]!, key[1]!)]!;
      link > 0 && this.highestSoFar[link - 1]! >= fromMajor;
      link = this.previousInBucket[link - 1]!
    ) {
      const at = (link - 1) * ENTRY_WORDS;
      if (hasTerm(batch, at, key) && !precedes(batch, at, key, 0) && matches.push(at) > MATCHES_MAX) {
        this.sortBatch();
        return undefined;
      }
    }
    if (matches.length === 0) return undefined;
    matches.reverse();
    // A queue's entries are added in order, and its readers search for them all the time.
    const isSorted = matches.every((at, index) => index === 0 || !precedes(batch, at, batch, matches[index - 1]!));
    const sorted = isSorted
      ? new Uint32Array(matches.length * ENTRY_WORDS)
      : sortEntries(batch, Int32Array.from(matches));
    if (isSorted) for (const [index, at] of matches.entries()) copyEntry(batch, at, sorted, index * ENTRY_WORDS);
    return new Cursor(sorted, 0, sorted.length);
  }

  /** Every entry so far. */
  sorted(): SortedChunk[] {
    if (this.count > 0) this.sortBatch();
    return [...this.chunks];
  }

  /** Hands over every entry, and starts afresh. */
  take(): SortedChunk[] {
    const chunks = this.sorted();
    this.chunks = [];
    return chunks;
  }

  private sortBatch(): void {
    const order = new Int32Array(this.count);
    for (let index = 0; index < order.length; index++) order[index] = index * ENTRY_WORDS;
    this.chunks.push(new SortedChunk(sortEntries(this.batch, order), this.nextSerial()));
    this.count = 0;
    this.newestInBucket.fill(0);
  }
}
