/**
 * Plans `gantry cluster force-leader`, which gives up messages. It is allowed only when no in-sync replica can lead.
 */
import { type CopyReport, Fitness } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { BrokerRecord, ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { epochPastLost } from "../../../engine/shard/accepted-loss.js";
import type { Catalog } from "../store/catalog.js";
import { changeShard, without } from "./shard-records.js";

export interface ForceOrder {
  readonly shard: number;
  /** Empty for the broker with the newest replica. */
  readonly broker: string;
  readonly reports: readonly CopyReport[];
  readonly nowMs: number;
}

/** What forcing a leader would do. */
export interface Forcing {
  readonly before: ShardRecord;
  readonly after: ShardRecord;
  /** When the newest message that the new leader has was stored, or 0. */
  readonly newestKeptAtMs: number;
}

/**
 * Every in-sync replica is down, has lost its log, or awaits a repair that may never come. `reports` are those of this
 * shard.
 */
export function isOrphaned(
  { inSync, epoch }: ShardRecord,
  isLive: (broker: string) => boolean,
  reports: readonly CopyReport[],
): boolean {
  const cannotLead = ({ incomplete, damaged, fitness }: CopyReport): boolean =>
    (incomplete && epoch > 0) || (damaged && fitness === Fitness.UNSPECIFIED);
  return inSync.every(
    (name: string): boolean => !isLive(name) || reports.some((report) => report.broker === name && cannotLead(report)),
  );
}

/** Throws unless the shard has lost every in-sync replica. */
export function planForcing(catalog: Catalog, { shard: id, broker: asked, reports: all, nowMs }: ForceOrder): Forcing {
  const before = catalog.shards.get(id);
  if (!before) {
    throw new GantryError("INVALID_ARGUMENT", `This cluster has no shard ${id}.`, {
      hint: "See its shards with: gantry cluster status",
    });
  }
  const isLive = (name: string): boolean => catalog.brokers.get(name)?.live ?? false;
  const reports = all.filter(({ shard }: CopyReport): boolean => shard === id);
  if (!isOrphaned(before, isLive, reports)) {
    const holders = before.inSync.filter(isLive).map(quote).join(" and ");
    throw new GantryError("CLUSTER_CONFLICT", `Shard ${id} still has an in-sync replica, on broker ${holders}.`, {
      hint: "Nothing has to be given up. If it waits for a broker that is gone for good, add another, or use: gantry cluster remove",
    });
  }
  const reportOf = (name: string): CopyReport | undefined => reports.find(({ broker }) => broker === name);
  const [leader] = [...catalog.brokers.values()]
    .filter(({ name, live, removed }) => live && !removed && !before.former.includes(name))
    .filter(({ name }: BrokerRecord): boolean => asked === "" || name === asked)
    .map(({ name, draining }) => ({
      name,
      draining,
      epoch: -1,
      synced: 0,
      newestMs: 0,
      leaving: false,
      ...reportOf(name),
    }))
    .sort(
      (a, b) =>
        b.epoch - a.epoch ||
        b.synced - a.synced ||
        Number(a.leaving) - Number(b.leaving) ||
        Number(a.draining) - Number(b.draining),
    );
  if (!leader) {
    const who = asked === "" ? "No broker is" : `Broker ${quote(asked)} is not`;
    throw new GantryError("CLUSTER_CONFLICT", `${who} there to lead shard ${id}.`, {
      hint: "Start a broker, or name a live one; see them with: gantry cluster status",
    });
  }
  // The lost in-sync replicas leave the shard without being told to delete their files, which may hold the only trace
  // of the lost messages.
  const kept = without(before.replicas, leader.name).filter((name) => isLive(name) || !before.inSync.includes(name));
  const epoch = epochPastLost(before.epoch, nowMs);
  const after = changeShard(before, {
    leader: leader.name,
    replicas: [leader.name, ...kept],
    inSync: [leader.name],
    epoch,
    forcedAtEpoch: epoch,
  });
  return { before, after, newestKeptAtMs: leader.newestMs };
}
