/** Backs up a running cluster over the network. Each backup starts as links to the last one's files, and is then caught up. */
import fs from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { GantryError, quote } from "../../common/model/errors.js";
import { lockDirectory } from "../../engine/log/disk/directory-lock.js";
import { nodeDisk as disk } from "../../engine/log/disk/node-disk.js";
import { cloneShard, linkFile } from "../../engine/offline/clone-shard.js";
import { type ShardFinding, verifyShard } from "../../engine/offline/verify-shard.js";
import { listShardIds, readIdentity, UNFINISHED_BACKUP, writeIdentity } from "../data/data-directory.js";
import { refuseNewerData } from "../data/format-check.js";
import {
  backupRefusal,
  explainWriteError,
  isBackupName,
  listBackups,
  namesIn,
  nextBackupName,
  shardIn,
  writeCatalog,
} from "./backup-folder.js";
import { catchUp, type LeaderLog } from "./backup-log.js";
import { BackupReader } from "./backup-reader.js";
import { isTransient, type RemoteCluster } from "./remote-cluster.js";

const RESUMES_MAX = 3;
const CUTS_MAX = 5;
const INCONSISTENT_CUT =
  "The shards could not be copied up to one moment. After a restore, what was emitted or committed from one shard to another during the backup may be missing or repeated. Back up again.";
const WORK_FOLDER = "unfinished";
const OTHER_NAMES = /^(unfinished|lock.*|lost\+found|\..*)$/;

export interface ClusterBackup {
  /** The new backup's folder. */
  readonly data: string;
  /** The backup that it was built on. */
  readonly base: string | undefined;
  /** What crossed the network, the metadata aside. */
  readonly copiedBytes: number;
  readonly shards: { id: number; segments: number; records: number; bytes: number }[];
  readonly findings: ShardFinding[];
}

type Contents = Pick<ClusterBackup, "shards" | "findings">;

/** The newest backup of this cluster. A restored cluster has the directory id of its backup as its own id. */
async function findBase(folder: string, clusterId: string): Promise<string | undefined> {
  const names = await listBackups(folder);
  for (const name of names) {
    const identity = await readIdentity(disk, join(folder, name));
    if (identity?.clusterId === clusterId || identity?.directoryId === clusterId) return join(folder, name);
  }
  if (names.length > 0) throw backupRefusal(folder, "it holds the backups of another cluster");
  return undefined;
}

async function fill(work: string, base: string | undefined, source: BackupReader): Promise<Contents> {
  const { remote } = source;
  /** True if the copy ends where `known` does. */
  const copy = async (id: number, known?: LeaderLog, resumes: number = 0): Promise<boolean> => {
    const { copiedBytes } = source;
    const latest = (): Promise<LeaderLog> => source.logOf(id);
    return remote
      .retrying(async (failingMs): Promise<boolean> => {
        if (failingMs > 0) await source.refresh();
        const leader = (failingMs === 0 && known) || (await latest());
        const isAtEnd = await catchUp(shardIn(work, id), leader, latest).catch((caught: unknown): never => {
          throw explainWriteError(caught, dirname(work));
        });
        return isAtEnd && leader === known;
      })
      .catch((caught: unknown): Promise<boolean> => {
        // A long copy may meet several failovers, far apart.
        if (!isTransient(caught) || source.copiedBytes === copiedBytes || resumes === RESUMES_MAX) throw caught;
        return copy(id, undefined, resumes + 1);
      });
  };
  /** If the last backup has been damaged since, the shard is copied afresh. */
  const copyAfresh = async (id: number): Promise<boolean> => {
    await fs.rm(shardIn(work, id).path, { recursive: true, force: true });
    inBase.delete(id);
    return copy(id);
  };
  const inBase = new Set(base === undefined ? [] : await listShardIds(disk, base));
  for (const id of source.catalog.shards.keys()) {
    if (inBase.has(id)) await cloneShard(shardIn(base!, id), shardIn(work, id), linkFile);
    await copy(id).catch((caught: unknown): Promise<boolean> => {
      if (inBase.has(id) && GantryError.from(caught).code === "DATA_DAMAGED") return copyAfresh(id);
      throw caught;
    });
  }
  /** Little is left to copy, so the shards can be brought to one cut. Undefined if that must be tried again. */
  const finish = async (isLastTry: boolean): Promise<Contents | undefined> => {
    catalog = await remote.retrying(() => source.refresh());
    const ids = [...catalog.shards.keys()].sort((a, b) => a - b);
    const cut = await source.cut(ids);
    let { isConsistent } = cut;
    for (const [at, id] of ids.entries()) isConsistent = (await copy(id, cut.ends[at])) && isConsistent;
    // A restored name server would never learn of a topic, queue or group that only the shards have. Shards do catch up
    // with newer metadata, so that is kept if the changes never pause, unless it names a shard that was not copied.
    const later = await remote.retrying(() => source.refresh());
    if (later.revision !== catalog.revision && !isLastTry) return undefined;
    if ([...later.shards.keys()].every((id) => ids.includes(id))) catalog = later;
    else isConsistent = false;
    const isFinal = (): boolean => isConsistent || ids.length === 1 || isLastTry;
    const contents: Contents = { shards: [], findings: [] };
    for (const id of ids) {
      if (!isFinal()) break;
      const verify = (): ReturnType<typeof verifyShard> => verifyShard({ disk, directory: shardIn(work, id).path, id });
      let report = await verify();
      if (inBase.has(id) && report.findings.some(({ severity }) => severity === "damage")) {
        isConsistent = await copyAfresh(id);
        report = await verify();
      }
      contents.shards.push({ id, segments: report.segments, records: report.records, bytes: report.bytes });
      contents.findings.push(...report.findings);
    }
    if (!isFinal()) return undefined;
    if (!isConsistent && ids.length > 1)
      contents.findings.push({ severity: "notice", file: work, text: INCONSISTENT_CUT });
    return contents;
  };
  let { catalog } = source;
  let result: Contents | undefined;
  for (let tries = 1; !result; tries++) result = await finish(tries === CUTS_MAX);
  await disk.makeDirectory(join(work, "shards"));
  await disk.syncDirectory(join(work, "shards"));
  await writeCatalog(work, catalog);
  await writeIdentity(disk, work, { clusterId: catalog.cluster!.id, formatVersion: catalog.formatVersion });
  return result;
}

async function addBackup(folder: string, source: BackupReader): Promise<ClusterBackup> {
  const work = join(folder, WORK_FOLDER);
  const base = await findBase(folder, source.catalog.cluster!.id);
  if (base) await refuseNewerData(disk, base);
  await fs.rm(work, { recursive: true, force: true });
  try {
    await disk.makeDirectory(work);
    await fs.writeFile(join(work, UNFINISHED_BACKUP), "", { mode: 0o600 });
    const { shards, findings } = await fill(work, base, source);
    await disk.remove(join(work, UNFINISHED_BACKUP));
    await disk.syncDirectory(work);
    const data = join(folder, nextBackupName((await listBackups(folder))[0]));
    await fs.rename(work, data);
    await disk.syncDirectory(folder);
    const moved = findings.map((finding) => ({ ...finding, file: finding.file.replace(work, () => data) }));
    return { data, base, copiedBytes: source.copiedBytes, shards, findings: moved };
  } finally {
    await fs.rm(work, { recursive: true, force: true });
  }
}

/** Adds a backup to the folder `to`, with everything that was committed before the call. */
export async function backUpCluster(remote: RemoteCluster, to: string): Promise<ClusterBackup> {
  const folder = resolve(to);
  const foreign = (await namesIn(folder)).find((name) => !isBackupName(name) && !OTHER_NAMES.test(name));
  if (foreign !== undefined) throw backupRefusal(folder, `it holds other files, such as ${quote(foreign)}`);
  const source = new BackupReader(remote);
  await remote.retrying(() => source.refresh());
  try {
    await disk.makeDirectory(folder);
    const lock = await lockDirectory(folder).catch((caught: unknown): never => {
      if (GantryError.from(caught).code !== "DIRECTORY_LOCKED") throw caught;
      throw backupRefusal(folder, "another backup is writing to it", "Wait until that has ended.");
    });
    return await addBackup(folder, source).finally(() => lock.release());
  } catch (caught) {
    throw explainWriteError(caught, folder);
  }
}
