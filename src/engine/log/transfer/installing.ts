/** Replaces or deletes a closed log. Either job is written down first, so that a start after a crash can finish it. */
import { basename, join } from "node:path";
import { decodeChecked, type FileFormat, TEMPORARY_SUFFIX, writeCheckedFile } from "../disk/checked-file.js";
import { type Disk, readWholeFile, withFile } from "../disk/disk.js";
import { type Mark, writeMark } from "../segments/mark-file.js";
import type { FileKind, ShardDirectory } from "../shard-directory.js";

/** While this file exists, the log beside it may be a mix of two. It holds a plan, or is empty if the log is to go. */
export const INSTALLING_NAME = "installing";
/** A store that opens deletes these with its own temporary files. */
export const STAGED_SUFFIX: string = `.seed${TEMPORARY_SUFFIX}`;

const FORMAT: FileFormat = { kind: "install-plan", version: 1 };
const LOG_KINDS: readonly FileKind[] = ["log", "removed", "index", "snapshot"];

export interface InstallPlan {
  /** The files of the new log. Each is staged, or else already in place. */
  readonly names: readonly string[];
  readonly mark?: Mark;
}

const EMPTY_LOG: InstallPlan = { names: [] };

/** After a crash the directory opens as the old log or the new one. The staged files must be synced. */
export async function installLog(directory: ShardDirectory, plan: InstallPlan): Promise<void> {
  await directory.sync();
  await writeCheckedFile(directory.disk, planPath(directory), FORMAT, Buffer.from(JSON.stringify(plan)));
  await carryOut(directory, plan);
}

/** After a crash the directory opens as the old log or an empty one. It needs no free space. */
export async function emptyLog(directory: ShardDirectory): Promise<void> {
  await withFile(directory.disk, planPath(directory), "replace", (): Promise<void> => Promise.resolve());
  await directory.sync();
  await carryOut(directory, EMPTY_LOG);
}

/** Whether a job is under way, or a crash has interrupted one. The log's files tell nothing until it is finished. */
export async function isInstalling(disk: Disk, path: string): Promise<boolean> {
  return (await disk.list(path)).includes(INSTALLING_NAME);
}

/** Finishes the job that a crash has interrupted, if any. Without an intact plan, no file is known to belong. */
export async function finishInstalling(directory: ShardDirectory): Promise<void> {
  const path = planPath(directory);
  await directory.disk.remove(path + TEMPORARY_SUFFIX);
  const bytes = await readWholeFile(directory.disk, path);
  if (!bytes) return;
  const payload = decodeChecked(bytes, FORMAT, path);
  // A killed process may have left the plan's name unsynced.
  await directory.sync();
  await carryOut(directory, payload ? (JSON.parse(payload.toString()) as InstallPlan) : EMPTY_LOG);
}

function planPath(directory: ShardDirectory): string {
  return join(directory.path, INSTALLING_NAME);
}

/** Every step can be repeated. */
async function carryOut(directory: ShardDirectory, { names, mark }: InstallPlan): Promise<void> {
  const { disk } = directory;
  const wanted = new Set(names);
  const present = await disk.list(directory.path);
  for (const kind of LOG_KINDS) {
    for (const { path } of directory.select(present, kind)) if (!wanted.has(basename(path))) await disk.remove(path);
  }
  for (const staged of present.filter((name: string): boolean => name.endsWith(STAGED_SUFFIX))) {
    const name = staged.slice(0, -STAGED_SUFFIX.length);
    if (wanted.has(name)) await disk.rename(join(directory.path, staged), join(directory.path, name));
  }
  if (mark) await writeMark(directory, 0, mark);
  else await disk.remove(directory.markPath);
  await directory.sync();
  await disk.remove(planPath(directory));
  await directory.sync();
}
