/** What the name server does about brokers that come and go. It only names leaders: a copy checks for itself that it may lead. */
import { Fitness } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { BrokerRecord, ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { SILENCE_TICKS } from "../../../common/model/cluster-timing.js";
import type { Catalog } from "../store/catalog.js";
import { nextMove, nextSpread } from "./replica-moves.js";
import { changeShard } from "./shard-records.js";
import { type BrokerLiveness, ClusterSnapshot } from "./cluster-snapshot.js";

/** Long enough for a leader to open its shard again, or to mend it. */
const UNFIT_TICKS = 10;

function replaceLeader(shard: ShardRecord, survey: ClusterSnapshot): ShardRecord | undefined {
  const { seen } = survey;
  const leads = (broker: string): number => survey.host(broker).leads;
  const { id, leader } = shard;
  const fitness = seen.report(leader, id)?.fitness ?? Fitness.UNSPECIFIED;
  const cannotLead = !seen.isLive(leader) || (fitness === Fitness.UNSPECIFIED && seen.idleTicks(id) >= UNFIT_TICKS);
  // A fit leader that does not serve is cut off from its followers, which may still reach each other.
  if (!cannotLead && fitness !== Fitness.HURT && seen.idleTicks(id) < SILENCE_TICKS) return undefined;
  const others = shard.inSync.flatMap((broker) => (broker !== leader && seen.report(broker, id)) || []);
  const fit = others.filter((report) => report.fitness === Fitness.FIT);
  const candidates = fit.length > 0 || !cannotLead ? fit : others.filter((report) => report.fitness === Fitness.HURT);
  // Any of them has all that is committed. A full disk would take no sends. With the longest log, the others need not cut theirs.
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
export function nextChanges(catalog: Catalog, seen: BrokerLiveness, replicas: number): (BrokerRecord | ShardRecord)[] {
  const survey = new ClusterSnapshot(catalog, seen, replicas);
  const shards = [...catalog.shards.values()].filter(({ id }: ShardRecord): boolean => seen.isChecked(id));
  const failovers: ShardRecord[] = [];
  const moves: ShardRecord[] = [];
  for (const shard of shards) {
    const failover = replaceLeader(shard, survey);
    const changed = failover ?? (seen.isLive(shard.leader) ? nextMove(shard, survey) : undefined);
    if (!changed) continue;
    survey.decided(shard, changed);
    (failover ? failovers : moves).push(changed);
  }
  const brokers = [...catalog.brokers.values()]
    .filter(({ name, live }) => live !== seen.isLive(name))
    .map((broker) => ({ ...broker, live: !broker.live }));
  // The most urgent first, since one change of the store holds only so many.
  const changes = [...failovers, ...brokers, ...moves];
  const spread = changes.length === 0 ? nextSpread(shards, survey) : undefined;
  return spread ? [spread] : changes;
}
