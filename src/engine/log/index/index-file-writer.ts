/**
 * Writes sorted entries as a new index file, in short slices so that the event loop is never held for long. The file
 * appears complete or not at all.
 */
import { TEMPORARY_SUFFIX } from "../disk/checked-file.js";
import { type DiskFile, withFile } from "../disk/disk.js";
import type { RangeSet } from "../../../common/util/range-set.js";
import type { ShardDirectory } from "../shard-directory.js";
import { type Cursor, MergedCursors } from "./cursor.js";
import { copyEntry, ENTRY_WORDS, positionAt } from "./entries.js";
import {
  INDEX_BLOCK_BYTES,
  BLOCK_ENTRIES,
  BLOCK_WORDS,
  bytesOf,
  encodeIndexFileHeader,
  entriesPerBlock,
  finishBlock,
  type IndexFileHeader,
  type IndexFileName,
  indexFilePath,
  LEAF_PARENT_LEVEL,
} from "./index-file-format.js";
import { addTerm } from "./term-filter.js";

/** The work between two turns of the event loop: about two milliseconds. With less, merges fall behind. */
const SLICE_BLOCKS = 256;
/** Filling one leaf can fill a block on every level above it. */
const LEVELS_MAX = 8;
/** A sync of much more would hold up the log's own. */
const UNSYNCED_BLOCKS_MAX = 2048;

export type IndexFilePlan = Omit<IndexFileHeader, "entryCount" | "blockCount" | "liveBytes">;

/** Called between slices. It may wait, to let other work go first, or reject, to abandon the file. */
export type AfterSlice = (() => Promise<void>) | undefined;

interface OpenBlock {
  readonly words: Uint32Array;
  count: number;
}

function openBlock(): OpenBlock {
  return { words: new Uint32Array(BLOCK_WORDS), count: 0 };
}

/** Turns sorted entries into blocks. */
class TreeBuilder {
  blockCount: number = 0;
  entryCount: number = 0;
  pendingBlockCount: number = 0;

  private readonly pending: Uint32Array = new Uint32Array((SLICE_BLOCKS + 2 * LEVELS_MAX) * BLOCK_WORDS);
  private readonly levels: OpenBlock[] = [openBlock(), openBlock()];

  constructor(private readonly name: IndexFileName) {}

  add(words: Uint32Array, at: number): void {
    const leaf = this.levels[0]!;
    copyEntry(words, at, leaf.words, leaf.count * ENTRY_WORDS);
    addTerm(this.levels[LEAF_PARENT_LEVEL]!.words, words, at);
    this.entryCount++;
    if (++leaf.count === BLOCK_ENTRIES) this.emit(0);
  }

  finish(): void {
    for (const [level, { count }] of this.levels.entries()) {
      const onlyNamesTheRoot = level > 0 && level === this.levels.length - 1 && count === 1;
      if (count > 0 && !onlyNamesTheRoot) this.emit(level);
    }
  }

  async writePending(file: DiskFile): Promise<void> {
    const count = this.pendingBlockCount;
    this.pendingBlockCount = 0;
    const bytes = bytesOf(this.pending.subarray(0, count * BLOCK_WORDS));
    await file.write([bytes], (1 + this.blockCount - count) * INDEX_BLOCK_BYTES);
  }

  private emit(level: number): void {
    const block = this.levels[level]!;
    finishBlock(block.words, this.name, ++this.blockCount, level, block.count);
    this.pending.set(block.words, this.pendingBlockCount++ * BLOCK_WORDS);
    const parent = (this.levels[level + 1] ??= openBlock());
    copyEntry(block.words, 0, parent.words, parent.count * ENTRY_WORDS);
    parent.words[parent.count * ENTRY_WORDS + 7] = this.blockCount;
    block.words.fill(0);
    block.count = 0;
    if (++parent.count === entriesPerBlock(level + 1)) this.emit(level + 1);
  }
}

/** Moves entries until a slice is full or they run out. Returns a promise if it must wait for the disk first. */
function fillSlice(merged: MergedCursors, tree: TreeBuilder, removed: RangeSet | undefined): Promise<void> | undefined {
  for (let cursor = merged.first; cursor && tree.pendingBlockCount < SLICE_BLOCKS; cursor = merged.first) {
    if (!removed?.has(positionAt(cursor.words, cursor.at))) tree.add(cursor.words, cursor.at);
    const waiting = merged.advance();
    if (waiting) return waiting;
  }
  return undefined;
}

/**
 * Writes the cursors' entries to a new index file, leaving out those of removed segments. The file appears complete or
 * not at all. Its name is durable only once the directory is synced.
 */
export async function writeIndexFile(
  directory: ShardDirectory,
  plan: IndexFilePlan,
  cursors: readonly Cursor[],
  removed: RangeSet,
  afterSlice: AfterSlice,
): Promise<IndexFileHeader> {
  const { disk } = directory;
  const path = indexFilePath(directory, plan);
  const temporary = path + TEMPORARY_SUFFIX;
  const liveBytes = removed.countOutside(plan);
  const filter = liveBytes < plan.end - plan.start ? removed : undefined;
  const merged = new MergedCursors(cursors);
  const tree = new TreeBuilder(plan);
  try {
    const header = await withFile(disk, temporary, "replace", async (file: DiskFile): Promise<IndexFileHeader> => {
      for (let syncedBlockCount = 0; merged.first;) {
        await fillSlice(merged, tree, filter);
        if (tree.pendingBlockCount < SLICE_BLOCKS) continue;
        await tree.writePending(file);
        await afterSlice?.();
        if (tree.blockCount - syncedBlockCount < UNSYNCED_BLOCKS_MAX) continue;
        await file.sync();
        syncedBlockCount = tree.blockCount;
      }
      tree.finish();
      await tree.writePending(file);
      const complete = { ...plan, entryCount: tree.entryCount, blockCount: tree.blockCount, liveBytes };
      await file.write([encodeIndexFileHeader(complete)], 0);
      await file.sync();
      return complete;
    });
    await disk.rename(temporary, path);
    return header;
  } catch (caught) {
    await disk.remove(temporary).catch((): void => undefined);
    throw caught;
  }
}
