/** Backs up a running cluster over the network. Each backup starts as links to the last one's files, and is then caught up. */
import { randomUUID } from "node:crypto";
import fs from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { Backup } from "../../../gen/gantry/peer/v1/backup_pb.js";
import { Catalog } from "../../cluster/nameserver/store/catalog.js";
import type { StoreEntry } from "../../cluster/nameserver/store/store.js";
import { lastEpochOf } from "../../cluster/replica/history.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { lockDirectory } from "../../engine/log/disk/directory-lock.js";
import { nodeDisk as disk } from "../../engine/log/disk/node-disk.js";
import { cloneShard, linkFile } from "../../engine/offline/clone-shard.js";
import { type ShardFinding, verifyShard } from "../../engine/offline/verify-shard.js";
import { listShardIds, readIdentity, UNFINISHED_BACKUP, writeIdentity } from "../data/data-directory.js";
import { refuseNewerData } from "../data/format-check.js";
import { backupRefusal } from "./backup-data.js";
import {
  explainWriteError,
  isBackupName,
  listBackups,
  namesIn,
  nextBackupName,
  shardIn,
  writeCatalog,
} from "./backup-folder.js";
import { catchUp, type LeaderLog } from "./backup-log.js";
import { isPassing, type RemoteCluster } from "./remote-cluster.js";

const RESUMES_MAX = 3;
const CUTS_MAX = 5;
const UNEVEN_CUT =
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

/** Finds the shards' leaders, and reads from them. */
class Source {
  catalog!: Catalog;
  copiedBytes: number = 0;
  /** The address that was dialled reaches this broker, also where the one that it has registered does not. */
  private answering: { broker: string; address: string } = { broker: "", address: "" };

  constructor(readonly remote: RemoteCluster) {}

  async refresh(): Promise<Catalog> {
    const { address } = this.remote;
    const entries: StoreEntry[] = [];
    let revision = 0;
    for await (const { part, broker } of this.remote.stream(address, Backup.method.readMetadata, {})) {
      revision = Number(part!.revision);
      for (const { key, value } of part!.puts) entries.push({ key, value, revision });
      this.answering = { broker, address };
    }
    return (this.catalog = new Catalog(entries, revision));
  }

  /** The logs' ends, taken while no outbox moves. So each message between shards is on one side of the cut in both. */
  async cut(ids: readonly number[]): Promise<{ ends: (LeaderLog | undefined)[]; isEven: boolean }> {
    const token = randomUUID();
    const each = <Result>(call: (shard: number) => Promise<Result>): Promise<(Result | undefined)[]> =>
      Promise.all(ids.map((id) => call(id).catch((): undefined => undefined)));
    const hold = (release: boolean): Promise<({ wasUnbroken: boolean } | undefined)[]> =>
      each(async (shard) => {
        const request = { clusterId: this.catalog.cluster!.id, shard, token, release };
        return this.remote.channel(this.addressOf(shard)).unary(Backup.method.holdOutbox, request);
      });
    const held = await hold(false);
    const ends = await each((shard) => this.logOf(shard));
    const released = await hold(true);
    return { ends, isEven: held.every(Boolean) && released.every((answer) => answer?.wasUnbroken) };
  }

  async logOf(shard: number): Promise<LeaderLog> {
    const { remote, catalog } = this;
    const address = this.addressOf(shard);
    const named = { clusterId: catalog.cluster!.id, shard };
    const { epochs, committed: end } = await remote.channel(address).unary(Backup.method.describeLog, named);
    const epoch = lastEpochOf({ epochs, end });
    return {
      epochs,
      end,
      read: (what) => this.joined(remote.stream(address, Backup.method.readLog, { ...named, epoch, what })),
    };
  }

  private addressOf(shard: number): string {
    const { catalog, answering } = this;
    const leader = catalog.brokers.get(catalog.shards.get(shard)!.leader);
    if (leader?.live) return leader.name === answering.broker ? answering.address : leader.address;
    throw new GantryError("UNAVAILABLE", `Shard ${shard} is down, so the backup would lack it.`, {
      hint: "Earlier backups are untouched. See why with: gantry cluster status",
    });
  }

  private async *joined(responses: AsyncIterable<{ bytes: Uint8Array; more: boolean }>): AsyncGenerator<Buffer> {
    const parts: Uint8Array[] = [];
    for await (const { bytes, more } of responses) {
      this.copiedBytes += bytes.length;
      parts.push(bytes);
      if (!more) yield Buffer.concat(parts.splice(0));
    }
  }
}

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

async function fill(work: string, base: string | undefined, source: Source): Promise<Contents> {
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
        if (!isPassing(caught) || source.copiedBytes === copiedBytes || resumes === RESUMES_MAX) throw caught;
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
  /** Little is left to copy, so the shards can be brought to one cut. Undefined if that is to be tried again. */
  const finish = async (isLastTry: boolean): Promise<Contents | undefined> => {
    // The metadata comes first, because newer metadata may name a topic that the shards lack.
    const ids = [...(await remote.retrying(() => source.refresh())).shards.keys()].sort((a, b) => a - b);
    catalog = source.catalog;
    const cut = await source.cut(ids);
    let { isEven } = cut;
    for (const [at, id] of ids.entries()) isEven = (await copy(id, cut.ends[at])) && isEven;
    const isFinal = (): boolean => isEven || ids.length === 1 || isLastTry;
    const contents: Contents = { shards: [], findings: [] };
    for (const id of ids) {
      if (!isFinal()) break;
      const verify = (): ReturnType<typeof verifyShard> => verifyShard({ disk, directory: shardIn(work, id).path, id });
      let report = await verify();
      if (inBase.has(id) && report.findings.some(({ severity }) => severity === "damage")) {
        isEven = await copyAfresh(id);
        report = await verify();
      }
      contents.shards.push({ id, segments: report.segments, records: report.records, bytes: report.bytes });
      contents.findings.push(...report.findings);
    }
    if (!isFinal()) return undefined;
    if (!isEven && ids.length > 1) contents.findings.push({ severity: "notice", file: work, text: UNEVEN_CUT });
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

async function addBackup(folder: string, source: Source): Promise<ClusterBackup> {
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
  const source = new Source(remote);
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
