/** Works out a lost store's content from what the brokers remember, and from what their logs hold. */
import { create } from "@bufbuild/protobuf";
import { type CopyReport, Fitness, type Knowledge } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import {
  type BrokerRecord,
  ClusterRecordSchema,
  type ShardRecord,
  ShardRecordSchema,
} from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { Routing } from "../../../../gen/gantry/v1/topic_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import { epochPastLost } from "../../../engine/shard/accepted-loss.js";
import { Catalog, type Item } from "../store/catalog.js";
import { type Decision, Metadata } from "../metadata/metadata.js";
import { restoreDefinitions } from "./restore.js";
import type { StoreChange } from "../store/store.js";

/** Puts the rebuilt numbers past any revision or version that a client, or a node that was not asked, may remember. */
const REVISION_JUMP = 2 ** 20;

/** What one broker has reported. */
export interface BrokerFindings extends Pick<Knowledge, "entries" | "revision" | "copies" | "topics" | "groups"> {
  readonly broker: BrokerRecord;
  /** Empty for a new or wiped directory. */
  readonly clusterId: string;
}

export interface RebuildInput {
  readonly reports: readonly BrokerFindings[];
  /** What the store still has. */
  readonly stored: Catalog;
  /** Brokers that the operator has given up. */
  readonly without: readonly string[];
  readonly nowMs: number;
}

/** Metadata that is only in memory. */
class Draft extends Metadata {
  change<Result>(decide: (catalog: Catalog) => Decision<Result>): Promise<Result> {
    return this.decideUntilSwapped(decide, ({ writes }: StoreChange): Promise<boolean> => {
      this.apply(writes, this.catalog.revision);
      return Promise.resolve(true);
    });
  }

  put(item: Item): Promise<void> {
    return this.change((): Decision<void> => ({ result: undefined, put: [item] }));
  }
}

function refusal(reason: string, hint: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", reason, { hint: `Nothing was changed. ${hint}` });
}

/** A broker that has been restarted since the loss has no mirror of the metadata, and leads nothing. */
function hasMirror({ entries }: BrokerFindings): boolean {
  return entries.length > 0;
}

/** The newest metadata that anyone has. */
function chooseBase({ reports, stored, without }: RebuildInput): { base: Catalog; clusterId: string } {
  const ids = new Set(reports.map(({ clusterId }: BrokerFindings): string => clusterId).filter(Boolean));
  const [clusterId] = ids;
  if (!clusterId || ids.size > 1)
    throw refusal(`These brokers belong to ${clusterId ? "different clusters" : "no cluster"}.`, "Check --brokers.");
  const isOurs = stored.cluster?.id === clusterId;
  if (!isOurs && stored.topics.size > 0)
    throw refusal("The store holds another cluster.", "Check --data, or --etcd and --etcd-prefix.");
  const [newest] = reports.filter(hasMirror).sort((a: BrokerFindings, b: BrokerFindings) => b.revision - a.revision);
  let base = isOurs ? stored : new Catalog([]);
  if (newest && newest.revision >= base.revision) base = new Catalog(newest.entries, newest.revision);
  const named = new Set([...without, ...reports.map(({ broker }: BrokerFindings): string => broker.name)]);
  const unnamed = [...base.brokers.values()].filter(({ name, removed }) => !removed && !named.has(name));
  if (unnamed.length === 0) return { base, clusterId };
  throw refusal(
    `The cluster also has broker ${unnamed.map(({ name }: BrokerRecord): string => quote(name)).join(", ")}.`,
    "Add each to --brokers, or to --without if it is gone for good.",
  );
}

/** A replica whose repair is pending has lost nothing that the others cannot restore, and counts as damaged. */
function fitnessOf({ fitness, damaged, incomplete }: CopyReport): Fitness {
  return damaged && !incomplete ? Fitness.HURT : fitness;
}

function isComplete(replica: CopyReport): boolean {
  return fitnessOf(replica) !== Fitness.UNSPECIFIED;
}

function byLength(a: CopyReport, b: CopyReport): number {
  return b.epoch - a.epoch || b.synced - a.synced;
}

/**
 * Puts the best leader first. The newest log has every committed record: each leader began with all of them, and wrote
 * all that came after.
 */
function byPreference(a: CopyReport, b: CopyReport): number {
  return Number(isComplete(b)) - Number(isComplete(a)) || byLength(a, b) || fitnessOf(a) - fitnessOf(b);
}

/**
 * The replicas that are missing or incomplete may have been the entire in-sync set, while the best remaining one had
 * fallen behind.
 */
function mayBeBehind(best: CopyReport, replicaReports: CopyReport[], replicas: string[], known?: ShardRecord): boolean {
  const isUnusable = (name: string): boolean =>
    !replicaReports.some((replica) => replica.broker === name && isComplete(replica));
  if (replicaReports.some((replica: CopyReport): boolean => byLength(replica, best) < 0)) return true;
  return replicas.filter(isUnusable).length >= 2 || (known?.inSync.every(isUnusable) ?? false);
}

function rebuildShard(replicaReports: CopyReport[], known: ShardRecord | undefined, input: RebuildInput): ShardRecord {
  const { reports, without, nowMs } = input;
  const epoch = Math.max(...replicaReports.map((replica: CopyReport): number => replica.epoch));
  const leader = reports.find(({ broker }: BrokerFindings): boolean => broker.name === known?.leader);
  // Only a leader changes the in-sync set, so one that has run throughout knows it. Its logs may be growing even now.
  if (known && known.epoch >= epoch && leader && hasMirror(leader)) return known;

  const best = replicaReports.sort(byPreference)[0]!;
  const holders = replicaReports
    .map(({ broker }: CopyReport): string => broker)
    .filter((one) => !known?.former.includes(one));
  const replicas = [...new Set([...(known?.replicas ?? []), best.broker, ...holders])];
  const wiped = reports.filter(({ clusterId }: BrokerFindings) => clusterId === "").map(({ broker }) => broker.name);
  const mayHaveLost =
    !isComplete(best) ||
    mayBeBehind(best, replicaReports, replicas, known) ||
    [...without, ...wiped].some((one) => !known || replicas.includes(one));
  const lastEpoch = Math.max(epoch, known?.epoch ?? 0);
  return {
    ...(known ?? create(ShardRecordSchema, { id: best.shard })),
    ...{ leader: best.broker, replicas, successor: "", handedOver: false, hadCopies: true },
    former: known?.former.filter((one: string): boolean => one !== best.broker) ?? [],
    inSync: replicaReports
      .filter((replica: CopyReport) => byPreference(replica, best) === 0)
      .map(({ broker }) => broker),
    version: (known?.version ?? 0) + REVISION_JUMP,
    epoch: mayHaveLost ? epochPastLost(lastEpoch, nowMs) : lastEpoch,
    forcedAtEpoch: mayHaveLost ? epochPastLost(lastEpoch, nowMs) : (known?.forcedAtEpoch ?? 0),
    earlierForcedAtEpoch: (mayHaveLost ? known?.forcedAtEpoch : known?.earlierForcedAtEpoch) ?? 0,
  };
}

export async function rebuildCatalog(input: RebuildInput, logger: Logger): Promise<Catalog> {
  const { reports } = input;
  const { base, clusterId } = chooseBase(input);
  const draft = new Draft();
  const catalog = (draft.catalog = new Catalog(base.entries(), base.revision + REVISION_JUMP));
  if (!base.cluster) await draft.put(create(ClusterRecordSchema, { id: clusterId }));
  for (const { broker } of reports) {
    const { draining = false, removed = false } = base.brokers.get(broker.name) ?? {};
    await draft.put({ ...broker, draining, removed, live: true });
  }

  const replicaReports = reports.flatMap((one: BrokerFindings): CopyReport[] => one.copies);
  for (const id of new Set(replicaReports.map(({ shard }: CopyReport): number => shard))) {
    const own = replicaReports.filter(({ shard }: CopyReport): boolean => shard === id);
    await draft.put(rebuildShard(own, base.shards.get(id), input));
  }

  // A replica that is behind may hold definitions that have been deleted since, so only the leaders' definitions count.
  const leaderOf = (shard: number): string | undefined => catalog.shards.get(shard)?.leader;
  const held = <Kind extends { shard: number }>(pick: (one: BrokerFindings) => Kind[]): Kind[] =>
    reports.flatMap((one: BrokerFindings) => pick(one).filter(({ shard }) => leaderOf(shard) === one.broker.name));
  const topics = held((one) => one.topics).map(({ topic }) => topic!);
  const groups = held((one) => one.groups).map(({ group }) => group!);
  for (const topic of reports.some(hasMirror) ? base.topics.values() : []) {
    topics.push(topic);
    for (const group of base.groupsOf(topic.id)) groups.push(group);
  }
  await restoreDefinitions(draft, { topics, groups }, logger);

  for (const { settings, queueShards } of catalog.topics.values()) {
    for (const id of new Set(queueShards)) {
      const shard = catalog.shards.get(id);
      if (!shard) {
        const reason = `None of these brokers has a replica of shard ${id}, which topic ${quote(settings!.name)} is on.`;
        throw refusal(reason, "Add its brokers to --brokers, or restore one from a backup.");
      }
      if (settings!.routing === Routing.SINGLE && !shard.single) await draft.put({ ...shard, single: true });
    }
  }
  return catalog;
}
