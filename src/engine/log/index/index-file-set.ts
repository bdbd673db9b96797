/** The index files in use, from their writing to their deletion. */
import type { Logger } from "../../../common/util/logger.js";
import type { FileCache } from "../disk/file-cache.js";
import type { RangeSet } from "../../../common/util/range-set.js";
import { byStart, firstEndingAfter, overlap, type Range } from "../../../common/util/ranges.js";
import type { ShardDirectory } from "../shard-directory.js";
import { BlockCache } from "./block-cache.js";
import type { Cursor } from "./cursor.js";
import { type IndexFileHeader, indexFilePath } from "./index-file-format.js";
import { type AfterSlice, writeIndexFile } from "./index-file-writer.js";
import { IndexFile } from "./index-file.js";

export interface IndexFileSetParts {
  readonly directory: ShardDirectory;
  readonly files: FileCache;
  readonly removed: RangeSet;
  readonly logger: Logger;
  readonly indexerVersion: number;
  readonly lastGeneration: number;
}

export class IndexFileSet {
  /** In order, and disjoint. */
  all: readonly IndexFile[] = [];

  private readonly cache: BlockCache = new BlockCache();
  private nextCacheKey: number = 0;
  private lastGeneration: number;

  constructor(private readonly parts: IndexFileSetParts) {
    this.lastGeneration = parts.lastGeneration;
  }

  covers(segment: Range): boolean {
    const file = this.all[firstEndingAfter(this.all, segment.start)];
    return file !== undefined && overlap(file, segment);
  }

  /** Writes a file, which is not in use until it is added. */
  write(range: Range, partial: boolean, cursors: readonly Cursor[], afterSlice?: AfterSlice): Promise<IndexFileHeader> {
    const { directory, indexerVersion, removed } = this.parts;
    const { start, end } = range;
    const generation = ++this.lastGeneration;
    const plan = { shard: directory.shard, indexerVersion, start, end, generation, partial: Number(partial) };
    return writeIndexFile(directory, plan, cursors, removed, afterSlice);
  }

  add(header: IndexFileHeader, serial: number): void {
    const { directory, files } = this.parts;
    const file = new IndexFile(indexFilePath(directory, header), header, serial, this.nextCacheKey, this.cache, files);
    this.nextCacheKey += header.blockCount;
    this.all = [...this.all, file].sort(byStart);
  }

  /** Takes files out of use at once, then deletes their files. Never rejects. */
  async retire(files: readonly IndexFile[]): Promise<void> {
    for (const file of files) {
      file.retired = true;
      this.parts.files.evict(file.path);
    }
    this.all = this.all.filter((file: IndexFile): boolean => !file.retired);
    for (const file of files) await this.delete(file.header);
  }

  /** Never rejects: the next start deletes what is left over. */
  async delete(header: IndexFileHeader): Promise<void> {
    const { directory, logger } = this.parts;
    const path = indexFilePath(directory, header);
    await directory.disk.remove(path).catch((err: unknown): void => {
      logger.warn({ err, file: path }, "could not delete an old index file");
    });
  }
}
