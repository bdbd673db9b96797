/** Compares index files with the records that they cover, in constant memory. */
import { FileCache } from "../disk/file-cache.js";
import type { Indexer, RecordRef, TermSink } from "../log-store.js";
import type { RangeSet } from "../../../common/util/range-set.js";
import { firstEndingAfter, overlap, type Range } from "../../../common/util/ranges.js";
import type { ShardDirectory } from "../shard-directory.js";
import { BlockCache } from "./block-cache.js";
import { ENTRY_WORDS, positionAt, putEntry } from "./entries.js";
import { type IndexFileHeader, indexFilePath } from "./index-file-format.js";
import { IndexFile, IndexFileUnreadable } from "./index-file.js";

interface Expectation {
  /** The sum of its entries' hashes, which does not depend on their order. */
  sum: number;
  /** Some of its records are damaged, so their entries cannot be known. */
  hasDamage: boolean;
}

function hashEntry(words: Uint32Array, at: number): number {
  let hash = 1;
  for (let word = 0; word < ENTRY_WORDS; word++) {
    hash = Math.imul(hash ^ words[at + word]!, 0x9e3779b1);
    hash ^= hash >>> 15;
  }
  return hash;
}

export class IndexAudit implements TermSink {
  private readonly expectations: Expectation[];
  private readonly entry: Uint32Array = new Uint32Array(ENTRY_WORDS);
  private current: Expectation | undefined;
  private ref: RecordRef = { position: 0, byteLength: 0 };

  constructor(
    private readonly directory: ShardDirectory,
    private readonly headers: readonly IndexFileHeader[],
    private readonly removed: RangeSet,
    private readonly indexer: Indexer,
  ) {
    this.expectations = headers.map((): Expectation => ({ sum: 0, hasDamage: false }));
  }

  /** Starts on a segment's records. Returns whether an index file covers the segment. */
  enter(segment: Range): boolean {
    const at = firstEndingAfter(this.headers, segment.start);
    const header = this.headers[at];
    this.current = header && overlap(header, segment) ? this.expectations[at] : undefined;
    return this.current !== undefined;
  }

  expect(record: Buffer, ref: RecordRef): void {
    this.ref = ref;
    if (this.current) this.indexer(record, this);
  }

  add(high: number, low: number, major: number, minor: number): void {
    putEntry(this.entry, 0, high, low, major, minor, this.ref);
    this.current!.sum = (this.current!.sum + hashEntry(this.entry, 0)) | 0;
  }

  noteDamage(): void {
    if (this.current) this.current.hasDamage = true;
  }

  /** The paths of the index files that fail a checksum, or differ from their records. */
  async findWrongFiles(): Promise<string[]> {
    const files = new FileCache(this.directory.disk);
    const wrong: string[] = [];
    try {
      for (const [at, header] of this.headers.entries()) {
        const file = new IndexFile(indexFilePath(this.directory, header), header, 0, 0, new BlockCache(), files);
        const { sum, hasDamage } = this.expectations[at]!;
        const found = await this.sumOf(file);
        if (found === undefined || (found !== sum && !hasDamage)) wrong.push(file.path);
      }
    } finally {
      await files.close();
    }
    return wrong;
  }

  private async sumOf(file: IndexFile): Promise<number | undefined> {
    let sum = 0;
    try {
      for (const cursor = await file.stream(); cursor.at < cursor.end; await cursor.refill()) {
        for (; cursor.at < cursor.end; cursor.at += ENTRY_WORDS) {
          if (!this.removed.has(positionAt(cursor.words, cursor.at)))
            sum = (sum + hashEntry(cursor.words, cursor.at)) | 0;
        }
      }
    } catch (caught) {
      if (caught instanceof IndexFileUnreadable) return undefined;
      throw caught;
    }
    return sum;
  }
}
