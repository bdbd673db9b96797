/**
 * Makes the data directories of a cluster from its backup. They form a new cluster with an id of its own, so that a trial
 * restore, or a broker that has survived, cannot mix the two. The id is the same on every machine that restores one backup.
 */
import fs from "node:fs/promises";
import { join, resolve } from "node:path";
import type { Identity, ShardRecord } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { JumpCause } from "../../../gen/gantry/v1/topic_pb.js";
import { type Catalog, encodeItem, type Item, keyOf } from "../../cluster/nameserver/store/catalog.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { suggestName } from "../../common/model/suggest.js";
import { nodeDisk as disk } from "../../engine/log/disk/node-disk.js";
import { quotePath } from "../../engine/log/disk/storage-errors.js";
import { cloneShard, copyFile } from "../../engine/offline/clone-shard.js";
import { verifyShard } from "../../engine/offline/verify-shard.js";
import { epochPastLost, markLoss } from "../../engine/shard/accepted-loss.js";
import { listShardIds, readIdentity, UNFINISHED_RESTORE, writeIdentity } from "../data/data-directory.js";
import { explainWriteError, findBackup, namesIn, readCatalog, shardIn, writeCatalog } from "./backup-folder.js";

/** Until a broker has started. Its old address may still lead to the original cluster. */
const NO_ADDRESS = "127.0.0.1:0";

export interface RestoredNode {
  /** The command that runs it. */
  readonly role: "serve" | "nameserver" | "broker";
  /** Empty for the name server. */
  readonly name: string;
  readonly data: string;
}

export interface ClusterRestore {
  readonly backup: string;
  readonly nodes: readonly RestoredNode[];
  /** Damage in what was restored. */
  readonly damage: readonly string[];
}

/** With one of these, `to` is that node's data directory. */
export interface OneNode {
  readonly broker?: string | undefined;
  readonly nameserver?: boolean | undefined;
}

/** The leader starts as the only in-sync replica, so no other can lead before it has the leader's jump of offsets. */
function restoredShard(shard: ShardRecord): ShardRecord {
  const leader = shard.leader || shard.replicas[0]!;
  const epoch = epochPastLost(shard.epoch, Date.now());
  return {
    ...shard,
    leader,
    inSync: [leader],
    epoch,
    version: shard.version + 1,
    successor: "",
    former: [],
    handedOver: false,
  };
}

function becomeNewCluster(catalog: Catalog, id: string): void {
  const items: Item[] = [
    { ...catalog.cluster!, id },
    ...[...catalog.shards.values()].map(restoredShard),
    ...[...catalog.brokers.values()].map((broker) => ({ ...broker, live: false, address: NO_ADDRESS })),
  ];
  catalog.apply(new Map(items.map((item) => [keyOf(item), encodeItem(item)])), catalog.revision + 1);
}

function chooseNodes(catalog: Catalog, to: string, { broker, nameserver }: OneNode): RestoredNode[] {
  const names = [...catalog.brokers.values()].flatMap(({ name, removed }) => (removed ? [] : name)).sort();
  if (nameserver) return [{ role: "nameserver", name: "", data: to }];
  if (broker !== undefined) {
    if (names.includes(broker)) return [{ role: "broker", name: broker, data: to }];
    throw new GantryError("INVALID_ARGUMENT", `The backup has no broker ${quote(broker)}.`, {
      hint: suggestName(broker, names),
    });
  }
  if (names.length === 1) return [{ role: "serve", name: names[0]!, data: to }];
  return [
    { role: "nameserver", name: "", data: join(to, "nameserver") },
    ...names.map((name): RestoredNode => ({ role: "broker", name, data: join(to, `broker-${name}`) })),
  ];
}

async function mark(folder: string): Promise<void> {
  await disk.makeDirectory(folder);
  await fs.writeFile(join(folder, UNFINISHED_RESTORE), "", { mode: 0o600 });
  await disk.syncDirectory(folder);
}

/** What an interrupted restore has left is deleted. Anything else is refused. */
async function prepareTarget(to: string): Promise<void> {
  const names = (await namesIn(to)).filter((name) => name !== "lost+found");
  if (names.length > 0 && !names.includes(UNFINISHED_RESTORE)) {
    throw new GantryError("DIRECTORY_UNUSABLE", `Cannot restore to ${quotePath(to)}: it is not empty.`, {
      hint: "Move it aside, or choose a new folder with --to.",
    });
  }
  for (const name of names) if (name !== UNFINISHED_RESTORE) await fs.rm(join(to, name), { recursive: true });
  await mark(to);
}

/** Returns the damage that it found. */
async function writeNode(backup: string, catalog: Catalog, { role, name, data }: RestoredNode): Promise<string[]> {
  const damage: string[] = [];
  await mark(data);
  for (const { id, replicas } of catalog.shards.values()) {
    if (!replicas.includes(name)) continue;
    const shard = shardIn(data, id);
    await cloneShard(shardIn(backup, id), shard, copyFile);
    await markLoss(disk, shard.path, JumpCause.RESTORE);
    const { findings } = await verifyShard({ disk, directory: shard.path, id });
    damage.push(...findings.flatMap(({ severity, file, text }) => (severity === "damage" ? `${file}: ${text}` : [])));
  }
  if (role !== "broker") await writeCatalog(data, catalog);
  const directory = role === "nameserver" ? {} : { directoryId: catalog.brokers.get(name)!.directoryId };
  const { cluster, formatVersion } = catalog;
  await writeIdentity(disk, data, {
    clusterId: cluster!.id,
    broker: name,
    joined: role === "broker",
    formatVersion,
    ...directory,
  });
  return damage;
}

async function checkWhole(backup: string, catalog: Catalog | undefined, identity: Identity): Promise<Catalog> {
  const present = new Set(await listShardIds(disk, backup));
  if (catalog && identity.broker === "" && [...catalog.shards.keys()].every((id) => present.has(id))) return catalog;
  throw new GantryError("DIRECTORY_UNUSABLE", `${quotePath(backup)} is not the backup of a whole cluster.`, {
    hint: "A backup that was made with --data is a data directory: copy it with cp -a, and start the server on the copy.",
  });
}

export async function restoreCluster(from: string, to: string, only: OneNode): Promise<ClusterRestore> {
  const [backup, target] = [await findBackup(from), resolve(to)];
  const identity = (await readIdentity(disk, backup))!;
  const catalog = await checkWhole(backup, await readCatalog(backup), identity);
  becomeNewCluster(catalog, identity.directoryId);
  const nodes = chooseNodes(catalog, target, only);
  try {
    await prepareTarget(target);
    const damage: string[] = [];
    for (const node of nodes) damage.push(...(await writeNode(backup, catalog, node)));
    // The outer mark goes first: once a node may have been started, running this again must not delete it.
    for (const folder of new Set([target, ...nodes.map(({ data }) => data)])) {
      await disk.remove(join(folder, UNFINISHED_RESTORE));
      await disk.syncDirectory(folder);
    }
    return { backup, nodes, damage };
  } catch (caught) {
    throw explainWriteError(caught, target);
  }
}
