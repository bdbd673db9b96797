/** Makes a second directory with the log of a closed shard. */
import fs from "node:fs/promises";
import { basename, join } from "node:path";
import { withFile } from "../log/disk/disk.js";
import type { ShardDirectory } from "../log/shard-directory.js";

export type Place = (from: string, to: string) => Promise<void>;

export const copyFile: Place = (from, to) => fs.copyFile(from, to, fs.constants.COPYFILE_FICLONE);

/** Not every file system has hard links. */
export const linkFile: Place = (from, to) => fs.link(from, to).catch(() => copyFile(from, to));

/** Sealed segments and index files never change, so `share` may link them. The rest is copied. */
export async function cloneShard(from: ShardDirectory, to: ShardDirectory, share: Place): Promise<void> {
  const { disk } = to;
  const names = await disk.list(from.path);
  const segments = from.select(names, "log");
  const sealed = [...segments.slice(0, -1), ...from.select(names, "index")];
  const others = [...segments.slice(-1), ...from.select(names, "snapshot"), ...from.select(names, "removed")];
  if (names.includes(basename(from.markPath))) others.push({ path: from.markPath, numbers: [] });
  await disk.makeDirectory(to.path);
  for (const [files, place] of [
    [sealed, share],
    [others, copyFile],
  ] as const) {
    for (const { path } of files) {
      const target = join(to.path, basename(path));
      await place(path, target);
      // A copy has the mode of its original, which may have been made read-only.
      if (place === copyFile) await fs.chmod(target, 0o600);
      await withFile(disk, target, "read", (file) => file.sync());
    }
  }
  await to.sync();
}
