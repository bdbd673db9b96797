/**
 * A folder of cluster backups. Each is a folder with the layout of a data directory, named by its number and its time. It
 * gets that name only when it is complete, and is never changed afterwards.
 */
import { resolve } from "node:path";
import { Catalog } from "../../cluster/nameserver/store/catalog.js";
import { openFileStore, readMetadataFile } from "../../cluster/nameserver/store/file-store.js";
import { GantryError } from "../../common/model/errors.js";
import { silentLogger } from "../../common/util/logger.js";
import { isAbsent, isDiskFull } from "../../engine/log/disk/disk.js";
import { nodeDisk as disk } from "../../engine/log/disk/node-disk.js";
import { explainDiskError, fileDamaged, quotePath } from "../../engine/log/disk/storage-errors.js";
import { ShardDirectory } from "../../engine/log/shard-directory.js";
import { metadataPath, shardDirectory } from "../data/data-directory.js";
import { refuseNewerData } from "../data/format-check.js";

const BACKUP_NAME = /^\d{6,}-\d{4}-\d\d-\d\dT[\d-]+Z$/;

export function isBackupName(name: string): boolean {
  return BACKUP_NAME.test(name);
}

export function backupRefusal(
  target: string,
  why: string,
  hint: string = "Choose a new or empty folder with --to.",
): GantryError {
  return new GantryError("DIRECTORY_UNUSABLE", `Cannot back up to ${quotePath(target)}: ${why}.`, { hint });
}

/** Unlike a server, a command does not wait for room on the disk that it writes to. */
export function explainWriteError(caught: unknown, folder: string, remedy: string = "choose another disk"): unknown {
  if (!isDiskFull(caught)) return explainDiskError(caught, folder);
  return new GantryError("DISK_FULL", `The disk that holds ${quotePath(folder)} is full.`, {
    hint: `Free some space or ${remedy}, and run the command again.`,
    retryable: false,
  });
}

export async function namesIn(folder: string): Promise<string[]> {
  return disk.list(folder).catch((caught: unknown): string[] => {
    if (isAbsent(caught)) return [];
    throw explainDiskError(caught, folder);
  });
}

/** The names of the complete backups, newest first. */
export async function listBackups(folder: string): Promise<string[]> {
  return (await namesIn(folder)).filter(isBackupName).sort((a, b) => parseInt(b) - parseInt(a));
}

export function nextBackupName(newest: string | undefined): string {
  const number = String(parseInt(newest ?? "0") + 1).padStart(6, "0");
  return `${number}-${new Date().toISOString().replace(/\.\d+/, "").replaceAll(":", "-")}`;
}

/** `from` is one backup, or a folder of them, of which the newest is meant. */
export async function findBackup(from: string): Promise<string> {
  const [newest = ""] = await listBackups(from);
  const backup = resolve(from, newest);
  await refuseNewerData(disk, backup);
  if ((await namesIn(backup)).includes("identity")) return backup;
  throw new GantryError("DIRECTORY_UNUSABLE", `There is no complete backup in ${quotePath(backup)}.`, {
    hint: "Give --from the folder that gantry backup wrote to.",
  });
}

export function shardIn(root: string, id: number): ShardDirectory {
  return new ShardDirectory(disk, shardDirectory(root, id), id);
}

/** Undefined for the backup of a broker's directory, which has no metadata. */
export async function readCatalog(backup: string): Promise<Catalog | undefined> {
  const file = await readMetadataFile(disk, metadataPath(backup));
  if (file && !file.intact) throw fileDamaged(metadataPath(backup), "it fails its check");
  return file && new Catalog([...file.entries.values()], file.revision);
}

export async function writeCatalog(data: string, catalog: Catalog): Promise<void> {
  const store = await openFileStore(disk, metadataPath(data), silentLogger);
  await store.replace(new Map(catalog.entries().map(({ key, value }) => [key, value])), catalog.revision);
  await store.close();
}
