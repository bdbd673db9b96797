import { join } from "node:path";
import { withFile } from "../disk/disk.js";
import type { FileKind, ShardDirectory } from "../shard-directory.js";

/** While this empty file exists, the log beside it may be a mix of two, and counts as empty. */
export const INSTALLING_NAME = "installing";

const LOG_KINDS: readonly FileKind[] = ["log", "removed", "index", "snapshot"];

/** Deletes the log and has `build` make another. After a crash the directory opens as the old, none or the new. */
export async function replaceLog(directory: ShardDirectory, build: () => Promise<void>): Promise<void> {
  const { disk } = directory;
  const flag = join(directory.path, INSTALLING_NAME);
  await withFile(disk, flag, "replace", (): Promise<void> => Promise.resolve());
  await directory.sync();
  const names = await disk.list(directory.path);
  for (const kind of LOG_KINDS) for (const { path } of directory.select(names, kind)) await disk.remove(path);
  await disk.remove(directory.markPath);
  await build();
  await directory.sync();
  await disk.remove(flag);
  await directory.sync();
}

export async function discardHalfInstalled(directory: ShardDirectory): Promise<void> {
  const names = await directory.disk.list(directory.path);
  if (names.includes(INSTALLING_NAME)) await replaceLog(directory, (): Promise<void> => Promise.resolve());
}
