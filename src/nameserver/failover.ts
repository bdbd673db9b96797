/** What the name server does about brokers that come and go. It only names leaders: a copy checks for itself that it may lead. */
import { type CopyReport, Fitness } from "../../gen/gantry/peer/v1/registry_pb.js";
import type { BrokerRecord, ShardRecord } from "../../gen/gantry/store/v1/metadata_pb.js";
import { SILENCE_TICKS } from "../model/cluster-timing.js";
import type { Catalog } from "./catalog.js";
import { changeShard } from "./shard-records.js";

/** Long enough for a leader to open its shard again, or to mend it. */
const UNFIT_TICKS = 10;

/** What the name server has seen lately. */
export interface Sightings {
  isLive(broker: string): boolean;
  report(broker: string, shard: number): CopyReport | undefined;
  /** How long the shard's leader has been connected without serving it. */
  idleTicks(shard: number): number;
  /** Its record has been compared with what its copies know. */
  isChecked(shard: number): boolean;
}

function countBy(names: Iterable<string>): (name: string) => number {
  const counts = new Map<string, number>();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  return (name: string): number => counts.get(name) ?? 0;
}

function replaceLeader(
  shard: ShardRecord,
  seen: Sightings,
  leads: (broker: string) => number,
): ShardRecord | undefined {
  const { id, leader } = shard;
  const fitness = seen.report(leader, id)?.fitness ?? Fitness.UNSPECIFIED;
  const cannotLead = !seen.isLive(leader) || (fitness === Fitness.UNSPECIFIED && seen.idleTicks(id) >= UNFIT_TICKS);
  // A fit leader that does not serve is cut off from its followers, which may still reach each other.
  if (!cannotLead && fitness !== Fitness.HURT && seen.idleTicks(id) < SILENCE_TICKS) return undefined;
  const others = shard.inSync.flatMap((broker) => (broker !== leader && seen.report(broker, id)) || []);
  const fit = others.filter((report) => report.fitness === Fitness.FIT);
  const candidates = fit.length > 0 || !cannotLead ? fit : others.filter((report) => report.fitness === Fitness.HURT);
  // Any of them has all that is committed. With the longest log, the others need not cut theirs.
  const [best] = candidates.sort(
    (a, b) => b.epoch - a.epoch || b.synced - a.synced || leads(a.broker) - leads(b.broker),
  );
  if (!best) return undefined;
  const inSync = fit.length >= 2 ? shard.inSync.filter((broker) => broker !== leader) : shard.inSync;
  return changeShard(shard, { leader: best.broker, inSync });
}

/** The copy starts as a learner. Its leader adds it to the in-sync set. */
function addCopy(
  shard: ShardRecord,
  live: readonly BrokerRecord[],
  copies: (broker: string) => number,
): ShardRecord | undefined {
  const zones = countBy(live.filter(({ name }) => shard.replicas.includes(name)).map(({ zone }) => zone));
  const [best] = live
    .filter(({ name }) => !shard.replicas.includes(name))
    .sort((a, b) => (a.zone && b.zone ? zones(a.zone) - zones(b.zone) : 0) || copies(a.name) - copies(b.name));
  return best && changeShard(shard, { replicas: [...shard.replicas, best.name] });
}

/** The records that should change now. */
export function nextChanges(catalog: Catalog, seen: Sightings, replicas: number): (BrokerRecord | ShardRecord)[] {
  const brokers = [...catalog.brokers.values()];
  const shards = [...catalog.shards.values()].filter(({ single }) => !single);
  const live = brokers.filter(({ name }) => seen.isLive(name));
  const leads = countBy(shards.map(({ leader }) => leader));
  const copies = countBy(shards.flatMap((shard) => shard.replicas));
  const wantsCopy = (shard: ShardRecord): boolean => shard.replicas.length < Math.min(replicas, brokers.length);
  return [
    ...shards
      .filter(({ id }) => seen.isChecked(id))
      .flatMap(
        (shard) =>
          replaceLeader(shard, seen, leads) ?? (wantsCopy(shard) ? addCopy(shard, live, copies) : undefined) ?? [],
      ),
    ...brokers
      .filter(({ name, live }) => live !== seen.isLive(name))
      .map((broker) => ({ ...broker, live: !broker.live })),
  ];
}
