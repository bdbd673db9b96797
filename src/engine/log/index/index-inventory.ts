import { type DiskFile, readRange, withFile } from "../disk/disk.js";
import { byStart, firstEndingAfter, overlap } from "../../../common/util/ranges.js";
import type { NumberedFile, ShardDirectory } from "../shard-directory.js";
import { INDEX_BLOCK_BYTES, decodeIndexFileHeader, type IndexFileHeader, indexFilePath } from "./index-file-format.js";

export interface IndexInventory {
  /** In order, and disjoint. */
  readonly usable: readonly IndexFileHeader[];
  /** Files whose header or size is wrong. */
  readonly damaged: readonly string[];
  /** Files that a merge has replaced, that another indexer made, or that were made from a damaged segment. */
  readonly obsolete: readonly string[];
  readonly lastGeneration: number;
}

/** Reads the header of each index file. Changes nothing. */
export async function inspectIndexFiles(
  directory: ShardDirectory,
  names: readonly string[],
  indexerVersion: number,
): Promise<IndexInventory> {
  const { disk } = directory;
  const files = directory.select(names, "index");
  files.sort((a: NumberedFile, b: NumberedFile): number => b.numbers[2]! - a.numbers[2]!);
  const usable: IndexFileHeader[] = [];
  const damaged: string[] = [];
  const obsolete: string[] = [];
  for (const { path } of files) {
    const block = await withFile(disk, path, "read", (file: DiskFile): Promise<Buffer> =>
      readRange(file, 0, INDEX_BLOCK_BYTES),
    );
    const header = decodeIndexFileHeader(block, path);
    if (
      header?.shard !== directory.shard ||
      indexFilePath(directory, header) !== path ||
      (await disk.size(path)) !== (1 + header.blockCount) * INDEX_BLOCK_BYTES
    ) {
      damaged.push(path);
      continue;
    }
    const neighbour = usable[firstEndingAfter(usable, header.start)];
    // A partial index file is built again at each start, in case its segment has been restored.
    if (header.indexerVersion !== indexerVersion || header.partial || (neighbour && overlap(neighbour, header))) {
      obsolete.push(path);
    } else {
      usable.push(header);
      usable.sort(byStart);
    }
  }
  return { usable, damaged, obsolete, lastGeneration: files[0]?.numbers[2] ?? 0 };
}
