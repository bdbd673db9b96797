/**
 * An index file holds the sorted entries of one or more neighbouring segments, as a B-tree that is written once. Block
 * 0 is the header. A block follows all its children, so leaves are in order and the root is last. An inner block holds
 * the first entry of each child, with the child's block number in place of the record's size. A leaf parent has few
 * children, and fills the rest of its block with a Bloom filter of their terms.
 */
import { crc32 } from "../../../common/util/crc32.js";
import { decodeChecked, encodeChecked, type FileFormat } from "../disk/checked-file.js";
import { checksumSeed } from "../segments/fragments.js";
import { decodeFields, encodeFields } from "../disk/numbers.js";
import type { ShardDirectory } from "../shard-directory.js";
import { ENTRY_WORDS } from "./entries.js";

export const INDEX_BLOCK_BYTES = 4096;
export const BLOCK_WORDS: number = INDEX_BLOCK_BYTES / 4;
export const BLOCK_ENTRIES = 127;
export const LEAF_PARENT_LEVEL = 1;
export const LEAF_PARENT_ENTRIES = 25;
export const CONTENT_WORDS: number = BLOCK_WORDS - 3;
const LEVEL_WORD = CONTENT_WORDS;
const COUNT_WORD = BLOCK_WORDS - 2;
const CHECKSUM_WORD = BLOCK_WORDS - 1;

const FORMAT: FileFormat = { kind: "index", version: 1 };
const FIELDS = [
  "shard",
  "indexerVersion",
  "start",
  "end",
  "generation",
  "entryCount",
  "blockCount",
  "liveBytes",
  "partial",
] as const;

/**
 * `start` and `end` are the positions covered, and `liveBytes` how many of them were not yet removed. `generation`
 * rises with every file written. `partial` is 1 if damage kept some records from being indexed.
 */
export type IndexFileHeader = Readonly<Record<(typeof FIELDS)[number], number>>;

export type IndexFileName = Pick<IndexFileHeader, "shard" | "start" | "end" | "generation">;

export function indexFilePath(directory: ShardDirectory, { start, end, generation }: IndexFileName): string {
  return directory.pathOf("index", start, end, generation);
}

export function encodeIndexFileHeader(header: IndexFileHeader): Buffer {
  const block = Buffer.alloc(INDEX_BLOCK_BYTES);
  encodeChecked(FORMAT, encodeFields(FIELDS, header)).copy(block);
  return block;
}

export function decodeIndexFileHeader(block: Buffer, path: string): IndexFileHeader | undefined {
  return decodeFields(FIELDS, decodeChecked(block, FORMAT, path));
}

export function bytesOf(words: Uint32Array): Uint8Array {
  return new Uint8Array(words.buffer, words.byteOffset, words.byteLength);
}

/** 0 for a leaf. */
export function blockLevel(block: Uint32Array): number {
  return block[LEVEL_WORD]!;
}

/** The word after the block's last entry. */
export function blockEnd(block: Uint32Array): number {
  return block[COUNT_WORD]! * ENTRY_WORDS;
}

export function entriesPerBlock(level: number): number {
  return level === LEAF_PARENT_LEVEL ? LEAF_PARENT_ENTRIES : BLOCK_ENTRIES;
}

/** Completes a block whose content is in place. */
export function finishBlock(
  block: Uint32Array,
  file: IndexFileName,
  number: number,
  level: number,
  count: number,
): void {
  block[LEVEL_WORD] = level;
  block[COUNT_WORD] = count;
  block[CHECKSUM_WORD] = blockChecksum(block, file, number);
}

export function isBlockIntact(block: Uint32Array, file: IndexFileName, number: number): boolean {
  const count = block[COUNT_WORD]!;
  const fits = count > 0 && count <= entriesPerBlock(blockLevel(block));
  return fits && block[CHECKSUM_WORD] === blockChecksum(block, file, number);
}

function blockChecksum(block: Uint32Array, file: IndexFileName, number: number): number {
  const seed = checksumSeed(file.shard, file.start + number) ^ Math.imul(file.generation, 0xc2b2ae35);
  return crc32(bytesOf(block), 0, CHECKSUM_WORD * 4, seed >>> 0);
}
