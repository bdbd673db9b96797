/**
 * Where replicas and leaders should be. A move adds a replica, hands the shard over if need be, and drops a replica. Each
 * step follows from the shard's record alone, so any name server can take the next.
 */
import { Fitness } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { changeShard, without } from "./shard-records.js";
import type { Host, ClusterSnapshot } from "./cluster-snapshot.js";

function inZone(hosts: readonly Host[], zone: string): number {
  return hosts.filter((host: Host): boolean => host.zone === zone).length;
}

function holders({ replicas }: ShardRecord, cluster: ClusterSnapshot): Host[] {
  return replicas.map((name: string): Host => cluster.host(name));
}

/** The best broker for a new replica. A broker that has not yet deleted an earlier replica of the shard is left out. */
function bestTarget(shard: ShardRecord, candidates: readonly Host[], beside: readonly Host[]): Host | undefined {
  return candidates
    .filter(({ name }: Host): boolean => !shard.replicas.includes(name) && !shard.former.includes(name))
    .sort(
      (a: Host, b: Host): number =>
        Number(a.full) - Number(b.full) || inZone(beside, a.zone) - inZone(beside, b.zone) || a.replicas - b.replicas,
    )[0];
}

/** The replica starts as a learner. Its leader adds it to the in-sync set. */
function addReplica(shard: ShardRecord, { name }: Host): ShardRecord {
  return changeShard(shard, { replicas: [...shard.replicas, name] });
}

function dropReplica(shard: ShardRecord, { name }: Host): ShardRecord {
  const { replicas, inSync, former } = shard;
  return changeShard(shard, {
    replicas: without(replicas, name),
    inSync: without(inSync, name),
    former: [...former, name],
  });
}

/** The replica that the shard can best do without. */
function spareReplica(shard: ShardRecord, cluster: ClusterSnapshot): Host {
  const hosts = holders(shard, cluster);
  const rank = (host: Host): number[] => [
    Number(host.unwanted),
    Number(!host.live),
    inZone(hosts, host.zone),
    shard.single ? 0 : host.replicas,
    Number(host.name !== shard.leader),
  ];
  const byRank = (a: number[], b: number[]): number => b.map((value, at) => value - a[at]!).find(Boolean) ?? 0;
  return hosts.toSorted((a: Host, b: Host): number => byRank(rank(a), rank(b)))[0]!;
}

/** The followers that could take over, the best first. */
function eligibleFollowers(shard: ShardRecord, cluster: ClusterSnapshot): Host[] {
  const isDamaged = ({ name }: Host): number =>
    Number(cluster.liveness.report(name, shard.id)?.fitness === Fitness.HURT);
  const leaderDamaged = isDamaged(cluster.host(shard.leader));
  return holders(shard, cluster)
    .filter((host) => host.name !== shard.leader && !host.unwanted && cluster.isHealthy(shard, host.name))
    .filter((host) => isDamaged(host) <= leaderDamaged)
    .sort(
      (a: Host, b: Host): number => isDamaged(a) - isDamaged(b) || Number(a.full) - Number(b.full) || a.leads - b.leads,
    );
}

/** A replica is dropped only once enough others are in sync, so a move never reduces the shard's redundancy. */
function dropSurplus(shard: ShardRecord, cluster: ClusterSnapshot): ShardRecord | undefined {
  const hosts = holders(shard, cluster);
  const followers = hosts.filter(({ name }: Host): boolean => name !== shard.leader);
  // A follower that is draining, down and out of sync will never be of use, so it is dropped at once.
  const useless = followers.find(({ name, draining, live }) => draining && !live && !shard.inSync.includes(name));
  if (useless && cluster.serves(shard)) return dropReplica(shard, useless);
  if (hosts.length <= cluster.wanted(shard)) return undefined;
  const spare = spareReplica(shard, cluster);
  const healthy = hosts.filter((host) => host !== spare && !host.unwanted && cluster.isHealthy(shard, host.name));
  if (healthy.length < cluster.wanted(shard)) return undefined;
  if (spare.name !== shard.leader) return cluster.serves(shard) || !spare.live ? dropReplica(shard, spare) : undefined;
  const [successor] = shard.successor === "" ? eligibleFollowers(shard, cluster) : [];
  return successor && changeShard(shard, { successor: successor.name });
}

function reviewLeader(shard: ShardRecord, cluster: ClusterSnapshot): ShardRecord | undefined {
  const leader = cluster.host(shard.leader);
  const candidates = eligibleFollowers(shard, cluster);
  if (shard.successor !== "") {
    const isEligible = candidates.some(({ name }: Host): boolean => name === shard.successor);
    return isEligible ? undefined : changeShard(shard, { successor: "" });
  }
  if (!cluster.serves(shard)) return undefined;
  const mayBalance = !shard.single && shard.replicas.length <= cluster.wanted(shard);
  const successor = candidates.find(
    ({ stable, full, leads }: Host): boolean =>
      leader.draining || (mayBalance && stable && !full && leads + 2 <= leader.leads),
  );
  return successor && changeShard(shard, { successor: successor.name });
}

/** The next step that a shard with a live leader needs, if any. */
export function nextMove(shard: ShardRecord, cluster: ClusterSnapshot): ShardRecord | undefined {
  const staying = holders(shard, cluster).filter(({ unwanted }: Host): boolean => !unwanted);
  const target = staying.length < cluster.wanted(shard) ? bestTarget(shard, cluster.candidates, staying) : undefined;
  return target ? addReplica(shard, target) : (reviewLeader(shard, cluster) ?? dropSurplus(shard, cluster));
}

/** Begins one move that spreads a shard over more zones, or replicas more evenly. It waits for any move under way. */
export function nextRebalance(shards: readonly ShardRecord[], cluster: ClusterSnapshot): ShardRecord | undefined {
  const isMoving = (shard: ShardRecord): boolean =>
    cluster.serves(shard) && shard.replicas.length > cluster.wanted(shard);
  if (shards.some(isMoving)) return undefined;
  const candidates = cluster.candidates.filter(({ stable, full }: Host): boolean => stable && !full);
  for (const shard of shards) {
    const allHealthy = cluster.serves(shard) && shard.replicas.every((name: string) => cluster.isHealthy(shard, name));
    if (shard.single || !allHealthy || shard.replicas.length !== cluster.wanted(shard)) continue;
    const spare = spareReplica(shard, cluster);
    const others = holders(shard, cluster).filter((host: Host): boolean => host !== spare);
    const target = bestTarget(shard, candidates, others);
    const gain =
      target && (inZone(others, spare.zone) - inZone(others, target.zone) || spare.replicas - target.replicas - 1);
    if (target && gain! > 0) return addReplica(shard, target);
  }
  return undefined;
}
