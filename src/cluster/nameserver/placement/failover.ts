/**
 * What the name server does about brokers that come and go. It picks a new leader only from the in-sync set, and never
 * a broker that is stopping. It only names leaders: a replica checks for itself that it may lead.
 */
import { Fitness } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { BrokerRecord, ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { SILENCE_TICKS } from "../../../common/model/cluster/cluster-timing.js";
import type { Catalog } from "../store/catalog.js";
import { nextMove, nextRebalance } from "./replica-moves.js";
import { changeShard } from "./shard-records.js";
import { type BrokerLiveness, ClusterSnapshot } from "./cluster-snapshot.js";

/** Long enough for a leader to open its shard again, or to repair it. */
const UNFIT_TICKS = 10;

function replaceLeader(shard: ShardRecord, cluster: ClusterSnapshot): ShardRecord | undefined {
  const { liveness } = cluster;
  const leads = (broker: string): number => cluster.host(broker).leads;
  const { id, leader } = shard;
  const fitness = liveness.report(leader, id)?.fitness ?? Fitness.UNSPECIFIED;
  const cannotLead =
    !liveness.isLive(leader) || (fitness === Fitness.UNSPECIFIED && liveness.idleTicks(id) >= UNFIT_TICKS);
  // A fit leader that does not serve is cut off from its followers, which may still reach each other.
  if (!cannotLead && fitness !== Fitness.HURT && liveness.idleTicks(id) < SILENCE_TICKS) return undefined;
  const others = shard.inSync
    .flatMap((broker) => (broker !== leader && liveness.report(broker, id)) || [])
    .filter(({ leaving }) => !leaving);
  const fit = others.filter((report) => report.fitness === Fitness.FIT);
  const candidates = fit.length > 0 || !cannotLead ? fit : others.filter((report) => report.fitness === Fitness.HURT);
  // Every candidate has all committed records. Prefer one whose disk has room, then the longest log, so that the others
  // need not truncate theirs.
  const [best] = candidates.sort(
    (a, b) =>
      Number(a.diskFull) - Number(b.diskFull) ||
      b.epoch - a.epoch ||
      b.synced - a.synced ||
      leads(a.broker) - leads(b.broker),
  );
  if (!best) return undefined;
  const inSync = fit.length >= 2 ? shard.inSync.filter((broker) => broker !== leader) : shard.inSync;
  return changeShard(shard, { leader: best.broker, inSync });
}

/** The records that should change now. */
export function nextChanges(
  catalog: Catalog,
  liveness: BrokerLiveness,
  replicas: number,
): (BrokerRecord | ShardRecord)[] {
  const cluster = new ClusterSnapshot(catalog, liveness, replicas);
  const shards = [...catalog.shards.values()].filter(({ id }: ShardRecord): boolean => liveness.isChecked(id));
  const failovers: ShardRecord[] = [];
  const moves: ShardRecord[] = [];
  for (const shard of shards) {
    const failover = replaceLeader(shard, cluster);
    const changed = failover ?? (liveness.isLive(shard.leader) ? nextMove(shard, cluster) : undefined);
    if (!changed) continue;
    cluster.decided(shard, changed);
    (failover ? failovers : moves).push(changed);
  }
  const brokers = [...catalog.brokers.values()]
    .filter(({ name, live }) => live !== liveness.isLive(name))
    .map((broker) => ({ ...broker, live: !broker.live }));
  // The most urgent first, since one change of the store holds only so many.
  const changes = [...failovers, ...brokers, ...moves];
  const rebalance = changes.length === 0 ? nextRebalance(shards, cluster) : undefined;
  return rebalance ? [rebalance] : changes;
}
