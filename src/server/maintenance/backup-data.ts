// Copies a data directory, whether or not a server is running on it. It only reads the original.
import fs from "node:fs/promises";
import { basename, dirname, join, resolve, sep } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { JumpCause } from "../../../gen/gantry/v1/topic_pb.js";
import { readMetadataFile } from "../../cluster/nameserver/store/file-store.js";
import { markLoss } from "../../engine/shard/accepted-loss.js";
import { changesTooFast, ShardBackup } from "../../engine/offline/backup-shard.js";
import { consistentCut, type LogTail } from "../../engine/offline/consistent-cut.js";
import { isDirectoryLocked } from "../../engine/log/disk/directory-lock.js";
import { isAbsent, isDiskFull, readWholeFile, writeWholeFile } from "../../engine/log/disk/disk.js";
import { nodeDisk as disk } from "../../engine/log/disk/node-disk.js";
import { explainDiskError } from "../../engine/log/disk/storage-errors.js";
import {
  identityPath,
  listShardIds,
  metadataPath,
  noData,
  readIdentity,
  shardDirectory,
  UNFINISHED_BACKUP,
} from "../data/data-directory.js";
import { refuseNewerData } from "../data/format-check.js";
import { backupRefusal, shardIn } from "./backup-folder.js";

/** Files that are copied separately, or belong to the running server alone. */
const NOT_COPIED = /^(metadata|lock.*|reserve|.*\.tmp|.*\.damaged)$/;
const METADATA_READS_MAX = 20;
const METADATA_PAUSE_MS = 50;
const CUTS_MAX = 50;

async function realPath(path: string): Promise<string> {
  return fs.realpath(path).catch(async () => join(await realPath(dirname(path)), basename(path)));
}

async function checkTarget(data: string, target: string): Promise<void> {
  if (((await realPath(target)) + sep).startsWith((await realPath(data)) + sep))
    throw backupRefusal(target, "it lies in the data directory");
  const names = await disk.list(target).catch((caught: unknown): string[] => {
    if (isAbsent(caught)) return [];
    throw backupRefusal(target, "it is not a folder that this user may read");
  });
  if (names.some((name: string): boolean => name !== "lost+found")) throw backupRefusal(target, "it is not empty");
}

/**
 * Reads again if a running server was in the middle of a write. Lasting damage is copied as it is, so that the check of
 * the backup reports it.
 */
async function readMetadataBytes(data: string, isLive: boolean): Promise<Uint8Array | undefined> {
  for (let reads = 1; ; reads++) {
    const file = await readMetadataFile(disk, metadataPath(data));
    if (!file || file.intact || !isLive || reads === METADATA_READS_MAX) return file?.bytes;
    await sleep(METADATA_PAUSE_MS);
  }
}

async function readTails(backups: readonly ShardBackup[]): Promise<LogTail[] | undefined> {
  const tails: LogTail[] = [];
  for (const backup of backups) {
    const tail = await backup.readTail();
    if (!tail) return undefined;
    tails.push(tail);
  }
  return tails;
}

/** Holds the files of a running server's shards. Returns an end for each log, such that no atomic step is cut in two. */
async function holdAtOneCut(data: string, backups: readonly ShardBackup[]): Promise<number[]> {
  for (let tries = 0; tries < CUTS_MAX; tries++) {
    for (const backup of backups) await backup.hold();
    const wanted = await readTails(backups);
    const later = wanted && (await readTails(backups));
    if (later) return consistentCut(wanted, later);
    for (const backup of backups) await backup.release();
  }
  throw changesTooFast(data);
}

async function copyShards(data: string, target: string): Promise<void> {
  const isLive = await isDirectoryLocked(data);
  const backups = new Map<number, ShardBackup>();
  const approachNew = async (): Promise<void> => {
    for (const id of await listShardIds(disk, data)) {
      if (backups.has(id)) continue;
      backups.set(id, new ShardBackup(shardIn(data, id), shardIn(target, id)));
      await backups.get(id)!.approach();
    }
  };
  try {
    await approachNew();
    // Read the metadata before the shards' end positions are fixed. The shards can restore older metadata, but newer
    // metadata may name a shard that the backup lacks.
    const metadata = await readMetadataBytes(data, isLive);
    await approachNew();
    const all = [...backups.values()];
    if (!isLive) for (const backup of all) await backup.hold();
    const ends = isLive ? await holdAtOneCut(data, all) : [];
    for (const [at, backup] of all.entries()) await backup.finish(ends[at]);
    if (metadata) await writeWholeFile(disk, metadataPath(target), metadata);
  } finally {
    for (const backup of backups.values()) await backup.release();
  }
  // A backup lacks what was acknowledged later, so no replica in it is marked as complete. Once restored, a replica
  // either catches up from a leader, or leads and skips offsets.
  for (const id of backups.keys()) await markLoss(disk, shardDirectory(target, id), JumpCause.RESTORE);
}

/** Makes `to` a data directory with everything that was acknowledged before the call. Returns its absolute path. */
export async function backUpData(from: string, to: string): Promise<string> {
  const [data, target] = [resolve(from), resolve(to)];
  await refuseNewerData(disk, data);
  if (!(await readIdentity(disk, data))) throw noData(data);
  await checkTarget(data, target);
  try {
    await disk.makeDirectory(target);
    // Of two backups to one folder, this lets only one go on.
    await fs.writeFile(join(target, UNFINISHED_BACKUP), "", { flag: "wx", mode: 0o600 });
    await disk.syncDirectory(target);
  } catch (caught) {
    throw explainDiskError(caught, target);
  }
  try {
    await copyShards(data, target);
    for (const entry of await fs.readdir(data, { withFileTypes: true })) {
      const bytes =
        entry.isFile() && !NOT_COPIED.test(entry.name) && (await readWholeFile(disk, join(data, entry.name)));
      if (bytes) await writeWholeFile(disk, join(target, entry.name), bytes);
    }
    await disk.syncDirectory(target);
    await disk.remove(join(target, UNFINISHED_BACKUP));
    await disk.syncDirectory(target);
    return target;
  } catch (caught) {
    for (const path of [
      identityPath(target),
      metadataPath(target),
      join(target, "shards"),
      join(target, UNFINISHED_BACKUP),
    ])
      await fs.rm(path, { recursive: true, force: true }).catch((): void => undefined);
    throw isDiskFull(caught)
      ? backupRefusal(target, "its disk is full", "Free some space, or choose another disk.")
      : explainDiskError(caught, target);
  }
}
