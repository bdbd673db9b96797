/**
 * Searches and streams one index file. Every block is checked when it is read from disk, so damage throws
 * IndexFileUnreadable and never gives a wrong entry.
 */
import { errorCode, isAbsent } from "../disk/disk.js";
import type { FileCache } from "../disk/file-cache.js";
import type { Range } from "../../../common/util/ranges.js";
import type { BlockCache } from "./block-cache.js";
import { Cursor, type EntrySource } from "./cursor.js";
import { ENTRY_WORDS, lowerBound } from "./entries.js";
import {
  BLOCK_WORDS,
  blockEnd,
  blockLevel,
  bytesOf,
  isBlockIntact,
  type IndexFileHeader,
  LEAF_PARENT_LEVEL,
} from "./index-file-format.js";
import { mayHaveTerm } from "./term-filter.js";

const READ_AHEAD_BLOCKS = 64;
/** On a busy broker each read takes a turn of the event loop, so a long scan must get more than one leaf from it. */
const SCAN_AHEAD_BLOCKS = 16;
const NO_WORDS: Uint32Array = new Uint32Array(0);
const NO_ENTRIES: Cursor = new Cursor(NO_WORDS, 0, 0);

/** An index file is gone or fails its checks. */
export class IndexFileUnreadable extends Error {
  constructor(readonly file: IndexFile) {
    super(`The index file ${file.path} cannot be read.`);
  }
}

/** An index file, open for searching. */
export class IndexFile implements EntrySource, Range {
  readonly start: number;
  readonly end: number;
  /** It is no longer part of the Index, and its file may be gone. */
  retired: boolean = false;
  merging: boolean = false;

  constructor(
    readonly path: string,
    readonly header: IndexFileHeader,
    readonly serial: number,
    /** A block's key in the cache is this plus the block's number. */
    private readonly cacheKey: number,
    private readonly cache: BlockCache,
    private readonly files: FileCache,
  ) {
    this.start = header.start;
    this.end = header.end;
  }

  seek(key: Uint32Array): Cursor | Promise<Cursor> {
    const root = this.header.blockCount;
    return root === 0 ? NO_ENTRIES : this.descend(root, key);
  }

  /** A cursor over every entry, which reads ahead and leaves the cache alone. With `key`, it starts at or before that. */
  async stream(key?: Uint32Array): Promise<Cursor> {
    const cursor = new StreamCursor(this, key && this.header.blockCount > 0 ? await this.leafOf(key) : 1);
    await cursor.refill();
    return cursor;
  }

  /** One block. If it is not cached, `count` blocks from `number` on are read and cached. */
  block(number: number, count: number = 1): Uint32Array | Promise<Uint32Array> {
    return (
      this.cache.get(this.cacheKey + number) ?? this.load(number, Math.min(count, this.header.blockCount + 1 - number))
    );
  }

  /** Fills `into` with checked blocks, from number `first` on. */
  async readBlocks(first: number, into: Uint32Array): Promise<void> {
    const bytes = bytesOf(into);
    const read = this.retired ? Promise.resolve(0) : this.files.read(this.path, bytes, first * BLOCK_WORDS * 4);
    const filled = await read.catch((caught: unknown): number => {
      if (isAbsent(caught) || errorCode(caught) === "EIO") return 0;
      throw caught;
    });
    if (filled < bytes.length) throw new IndexFileUnreadable(this);
    for (let at = 0, number = first; at < into.length; at += BLOCK_WORDS, number++) {
      if (!isBlockIntact(into.subarray(at, at + BLOCK_WORDS), this.header, number)) throw new IndexFileUnreadable(this);
    }
  }

  private async load(number: number, count: number): Promise<Uint32Array> {
    const blocks = new Uint32Array(count * BLOCK_WORDS);
    await this.readBlocks(number, blocks);
    let block = blocks;
    for (let index = count - 1; index >= 0; index--) {
      // A copy, since a view would keep all of them in memory.
      if (count > 1) block = blocks.slice(index * BLOCK_WORDS, (index + 1) * BLOCK_WORDS);
      this.cache.set(this.cacheKey + number + index, block);
    }
    return block;
  }

  private async leafOf(key: Uint32Array): Promise<number> {
    for (let number = this.header.blockCount; ;) {
      const block = await this.block(number);
      if (blockLevel(block) === 0) return number;
      number = this.childOf(block, number, lowerBound(block, 0, blockEnd(block), key));
    }
  }

  /** The child of an inner block to search, if the key's lower bound in it is `at`. */
  private childOf(block: Uint32Array, number: number, at: number): number {
    const child = block[Math.max(0, at - ENTRY_WORDS) + 7]!;
    if (child < 1 || child >= number) throw new IndexFileUnreadable(this);
    return child;
  }

  private descend(number: number, key: Uint32Array): Cursor | Promise<Cursor> {
    const block = this.block(number);
    if (block instanceof Uint32Array) return this.search(block, number, key);
    return block.then((loaded: Uint32Array): Cursor | Promise<Cursor> => this.search(loaded, number, key));
  }

  private search(block: Uint32Array, number: number, key: Uint32Array): Cursor | Promise<Cursor> {
    const end = blockEnd(block);
    const at = lowerBound(block, 0, end, key);
    // Past a leaf parent's last entry, the key may be under the next leaf parent, which this filter does not cover.
    if (blockLevel(block) === LEAF_PARENT_LEVEL && at < end && !mayHaveTerm(block, key)) return NO_ENTRIES;
    if (blockLevel(block) > 0) return this.descend(this.childOf(block, number, at), key);
    const cursor = new LeafCursor(this, number, block, at);
    return (at < end ? undefined : cursor.refill())?.then((): Cursor => cursor) ?? cursor;
  }
}

class LeafCursor extends Cursor {
  constructor(
    private readonly file: IndexFile,
    private number: number,
    leaf: Uint32Array,
    at: number,
  ) {
    super(leaf, at, blockEnd(leaf));
  }

  override refill(): Promise<void> | undefined {
    if (this.number >= this.file.header.blockCount) return undefined;
    const block = this.file.block(++this.number, SCAN_AHEAD_BLOCKS);
    if (block instanceof Uint32Array) return this.enter(block);
    return block.then((loaded: Uint32Array): Promise<void> | undefined => this.enter(loaded));
  }

  private enter(block: Uint32Array): Promise<void> | undefined {
    if (blockLevel(block) > 0) return this.refill();
    this.words = block;
    this.at = 0;
    this.end = blockEnd(block);
    return undefined;
  }
}

/** Reads into one buffer while the other is used, so that a merge seldom waits for a turn of a busy event loop. */
class StreamCursor extends Cursor {
  private readonly buffers: Uint32Array[] = [];
  private unread: Uint32Array = NO_WORDS;
  private ahead: Promise<Uint32Array> | undefined;

  constructor(
    private readonly file: IndexFile,
    private nextNumber: number,
  ) {
    super(NO_WORDS, 0, 0);
    this.readAhead();
  }

  override refill(): Promise<void> | undefined {
    while (this.unread.length > 0) {
      const block = this.unread.subarray(0, BLOCK_WORDS);
      this.unread = this.unread.subarray(BLOCK_WORDS);
      if (blockLevel(block) > 0) continue;
      this.words = block;
      this.at = 0;
      this.end = blockEnd(block);
      return undefined;
    }
    return this.ahead?.then((blocks: Uint32Array): Promise<void> | undefined => {
      this.unread = blocks;
      this.readAhead();
      return this.refill();
    });
  }

  private readAhead(): void {
    const count = Math.min(READ_AHEAD_BLOCKS, this.file.header.blockCount + 1 - this.nextNumber);
    this.ahead = undefined;
    if (count === 0) return;
    const buffer = this.buffers.length < 2 ? new Uint32Array(count * BLOCK_WORDS) : this.buffers.shift()!;
    this.buffers.push(buffer);
    const blocks = buffer.subarray(0, count * BLOCK_WORDS);
    this.ahead = this.file.readBlocks(this.nextNumber, blocks).then((): Uint32Array => blocks);
    this.ahead.catch((): void => undefined); // `refill` reports it, unless the merge is given up first.
    this.nextNumber += count;
  }
}
