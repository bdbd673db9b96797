/**
 * Knows from memory that the Index has no entry of a term, for one kind of term: those with the same top four bits. It
 * is a Bloom filter that is built from the Index when it is first asked, and again each time it has filled, which also
 * drops the entries that nobody asks for any more. Until it is built, every term may be present.
 */
import type { Term } from "../log-store.js";
import type { Cursor } from "./cursor.js";
import { ENTRY_WORDS, kindOf, majorAt } from "./entries.js";
import { rehash } from "./term-filter.js";

/** For all the filters of a process. A filter that is short of room only lets more absent terms through. */
const BUDGET_BYTES = 48 * 1024 * 1024;
const FILTER_BYTES_MIN = 64 * 1024;
/** When it is full. About one absent term in 5,000 then gets through. */
const BYTES_PER_TERM = 3;
const GROWTH = 3;
/** A term sets one bit in each word of one block, so it costs one cache miss. */
const BLOCK_WORDS = 8;

interface Share {
  bytes: number;
}

/** Not the filters themselves, which would keep in memory every log that a simulated crash has left open. */
const shares: Set<Share> = new Set();

export type EntryVisitor = (high: number, low: number, major: number) => void;

/** Visits at least every entry of the kind that the Index has, unless `PresenceFilter.add` gets it after this call. */
export type VisitKind = (kind: number, visit: EntryVisitor) => Promise<void>;

/** Visits the cursor's entries of one kind. */
export async function visitEntries(cursor: Cursor, kind: number, visit: EntryVisitor): Promise<void> {
  while (cursor.at < cursor.end) {
    const { words, end } = cursor;
    for (let { at } = cursor; at < end; at += ENTRY_WORDS) {
      const own = kindOf(words[at]!);
      if (own > kind) return;
      if (own === kind) visit(words[at]!, words[at + 1]!, majorAt(words, at));
    }
    cursor.at = end;
    await cursor.refill();
  }
}

/** The terms of the entries from one major on. */
class Bloom {
  readonly words: Int32Array;
  count: number = 0;
  private readonly blocks: number;

  constructor(
    bytes: number,
    readonly fromMajor: number,
  ) {
    this.blocks = Math.floor(bytes / (4 * BLOCK_WORDS));
    this.words = new Int32Array(this.blocks * BLOCK_WORDS);
  }

  add(high: number, low: number, major: number): void {
    if (major < this.fromMajor) return;
    this.count++;
    const first = ((low >>> 1) % this.blocks) * BLOCK_WORDS;
    for (let word = 0, hash = high | 0; word < BLOCK_WORDS; word++) {
      this.words[first + word]! |= 1 << ((hash = rehash(hash)) >>> 27);
    }
  }

  mayHave({ high, low }: Term): boolean {
    const first = ((low >>> 1) % this.blocks) * BLOCK_WORDS;
    for (let word = 0, hash = high | 0; word < BLOCK_WORDS; word++) {
      if ((this.words[first + word]! & (1 << ((hash = rehash(hash)) >>> 27))) === 0) return false;
    }
    return true;
  }
}

export class PresenceFilter {
  private readonly share: Share = { bytes: 0 };
  private kind: number = -1;
  private ready: Bloom | undefined;
  private filling: Bloom | undefined;
  private isBuilding: boolean = false;
  private rebuildAtCount: number = 0;
  /** The lowest major that was asked for since the last build began. */
  private lowestMajor: number = Infinity;

  /** `spawn` runs a build in the background, and reports its failure. */
  constructor(
    private readonly visitKind: VisitKind,
    private readonly spawn: (build: () => Promise<void>) => void,
  ) {}

  /** Call this for each entry that goes into the Index. */
  add(high: number, low: number, major: number): void {
    if (kindOf(high) !== this.kind) return;
    this.ready?.add(high, low, major);
    this.filling?.add(high, low, major);
  }

  /** False only if the term has no entry at or above this major. The first term that is asked for sets the kind. */
  mayHave(term: Term, fromMajor: number): boolean {
    if (this.kind < 0) this.kind = kindOf(term.high);
    if (kindOf(term.high) !== this.kind) return true;
    if (fromMajor < this.lowestMajor) this.lowestMajor = fromMajor;
    const { ready } = this;
    const covers = ready !== undefined && fromMajor >= ready.fromMajor;
    if (!this.isBuilding && (!covers || ready.count > this.rebuildAtCount)) this.spawn(() => this.build());
    return !covers || ready.mayHave(term);
  }

  /** Gives its memory back. No build may be under way. */
  close(): void {
    shares.delete(this.share);
    this.ready = undefined;
  }

  private async build(): Promise<void> {
    const fromMajor = this.lowestMajor;
    this.lowestMajor = Infinity;
    this.isBuilding = true;
    shares.add(this.share);
    try {
      let count = 0;
      await this.visitKind(this.kind, (_high, _low, major) => void (count += major >= fromMajor ? 1 : 0));
      const filling = (this.filling = new Bloom(this.roomFor(count * GROWTH * BYTES_PER_TERM), fromMajor));
      this.share.bytes = filling.words.byteLength;
      await this.visitKind(this.kind, (high, low, major) => filling.add(high, low, major));
      this.ready = filling;
      this.rebuildAtCount = Math.max(filling.words.byteLength / BYTES_PER_TERM, 2 * filling.count);
    } finally {
      this.filling = undefined;
      this.share.bytes = this.ready?.words.byteLength ?? 0;
      this.isBuilding = false;
    }
  }

  /** At most an equal share of the budget, and what the other filters leave of it. */
  private roomFor(wantedBytes: number): number {
    let freeBytes = BUDGET_BYTES;
    for (const other of shares) if (other !== this.share) freeBytes -= other.bytes;
    return Math.max(FILTER_BYTES_MIN, Math.min(wantedBytes, freeBytes, BUDGET_BYTES / shares.size));
  }
}
