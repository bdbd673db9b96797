import { join } from "node:path";
import { refuseNewerState } from "../../engine/state/shard-state.js";
import { GantryError } from "../../common/model/errors.js";
import { refuseNewerFile } from "../../engine/log/disk/checked-file.js";
import { type Disk, isAbsent } from "../../engine/log/disk/disk.js";
import { ShardDirectory } from "../../engine/log/shard-directory.js";
import { readSnapshot } from "../../engine/log/snapshots/snapshot-file.js";
import { explainDiskError, quotePath } from "../../engine/log/disk/storage-errors.js";
import { listShardIds, shardDirectory, UNFINISHED_BACKUP, UNFINISHED_RESTORE } from "./data-directory.js";

const FILES_AT_ONCE = 16;
/** What a later release wrote lies at the end of a log, so a long one is not opened file by file. */
const LAST_SEGMENTS = 64;

async function checkFolder(disk: Disk, folder: string): Promise<string[]> {
  const names = await disk.list(folder);
  const segments = names.filter((name) => name.endsWith(".log"));
  const others = names.filter((name) => !name.endsWith(".log") && !name.endsWith(".removed"));
  const checked = [...others, ...segments.slice(-LAST_SEGMENTS)];
  for (let at = 0; at < checked.length; at += FILES_AT_ONCE)
    await Promise.all(checked.slice(at, at + FILES_AT_ONCE).map((name) => refuseNewerFile(disk, join(folder, name))));
  return names;
}

/** Throws if a later release wrote any file, or a backup or a restore stopped halfway. Call it before anything is changed. */
export async function refuseNewerData(disk: Disk, data: string): Promise<void> {
  const shardIds = await listShardIds(disk, data);
  try {
    const names = await checkFolder(disk, data);
    if (names.includes(UNFINISHED_RESTORE)) {
      throw new GantryError("DIRECTORY_UNUSABLE", `The restore to ${quotePath(data)} was not finished.`, {
        hint: "Run gantry restore again.",
      });
    }
    if (names.includes(UNFINISHED_BACKUP)) {
      throw new GantryError("DIRECTORY_UNUSABLE", `${quotePath(data)} is a backup that was not finished.`, {
        hint: "Delete it, and use another.",
      });
    }
    for (const id of shardIds) {
      const directory = new ShardDirectory(disk, shardDirectory(data, id), id);
      for (const { path } of directory.select(await checkFolder(disk, directory.path), "snapshot")) {
        const snapshot = await readSnapshot(directory, path);
        if (snapshot) refuseNewerState(snapshot.sections);
      }
    }
  } catch (caught) {
    if (!isAbsent(caught)) throw explainDiskError(caught, data);
  }
}
