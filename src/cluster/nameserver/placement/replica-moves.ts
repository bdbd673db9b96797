/**
 * Where copies and leaders should be. A move is a copy added, a handover if need be, and then a copy dropped. Each step
 * follows from the shard's record alone, so any name server can take the next.
 */
import { Fitness } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { changeShard, without } from "./shard-records.js";
import type { Host, ClusterSnapshot } from "./cluster-snapshot.js";

function inZone(hosts: readonly Host[], zone: string): number {
  return hosts.filter((host: Host): boolean => host.zone === zone).length;
}

function holders({ replicas }: ShardRecord, survey: ClusterSnapshot): Host[] {
  return replicas.map((name: string): Host => survey.host(name));
}

/** One that has yet to delete an earlier copy is not given another. */
function bestTaker(shard: ShardRecord, takers: readonly Host[], beside: readonly Host[]): Host | undefined {
  return takers
    .filter(({ name }: Host): boolean => !shard.replicas.includes(name) && !shard.former.includes(name))
    .sort(
      (a: Host, b: Host): number =>
        Number(a.full) - Number(b.full) || inZone(beside, a.zone) - inZone(beside, b.zone) || a.copies - b.copies,
    )[0];
}

/** The copy starts as a learner. Its leader adds it to the in-sync set. */
function addCopy(shard: ShardRecord, { name }: Host): ShardRecord {
  return changeShard(shard, { replicas: [...shard.replicas, name] });
}

function dropCopy(shard: ShardRecord, { name }: Host): ShardRecord {
  const { replicas, inSync, former } = shard;
  return changeShard(shard, {
    replicas: without(replicas, name),
    inSync: without(inSync, name),
    former: [...former, name],
  });
}

/** The copy that the shard can best do without. */
function spareCopy(shard: ShardRecord, survey: ClusterSnapshot): Host {
  const hosts = holders(shard, survey);
  const rank = (host: Host): number[] => [
    Number(host.unwanted),
    Number(!host.live),
    inZone(hosts, host.zone),
    shard.single ? 0 : host.copies,
    Number(host.name !== shard.leader),
  ];
  const byRank = (a: number[], b: number[]): number => b.map((value, at) => value - a[at]!).find(Boolean) ?? 0;
  return hosts.toSorted((a: Host, b: Host): number => byRank(rank(a), rank(b)))[0]!;
}

/** The followers that could take over, the best first. */
function eligibleFollowers(shard: ShardRecord, survey: ClusterSnapshot): Host[] {
  const isHurt = ({ name }: Host): number => Number(survey.seen.report(name, shard.id)?.fitness === Fitness.HURT);
  const leaderHurt = isHurt(survey.host(shard.leader));
  return holders(shard, survey)
    .filter((host) => host.name !== shard.leader && !host.unwanted && survey.isSound(shard, host.name))
    .filter((host) => isHurt(host) <= leaderHurt)
    .sort((a: Host, b: Host): number => isHurt(a) - isHurt(b) || Number(a.full) - Number(b.full) || a.leads - b.leads);
}

/** A copy is dropped only once enough others are in sync, so a move never lessens what the shard survives. */
function shed(shard: ShardRecord, survey: ClusterSnapshot): ShardRecord | undefined {
  const hosts = holders(shard, survey);
  const followers = hosts.filter(({ name }: Host): boolean => name !== shard.leader);
  // It is no use to the shard, and no other is about to become so.
  const useless = followers.find(({ name, draining, live }) => draining && !live && !shard.inSync.includes(name));
  if (useless && survey.serves(shard)) return dropCopy(shard, useless);
  if (hosts.length <= survey.wanted(shard)) return undefined;
  const spare = spareCopy(shard, survey);
  const sound = hosts.filter((host) => host !== spare && !host.unwanted && survey.isSound(shard, host.name));
  if (sound.length < survey.wanted(shard)) return undefined;
  if (spare.name !== shard.leader) return survey.serves(shard) || !spare.live ? dropCopy(shard, spare) : undefined;
  const [heir] = shard.successor === "" ? eligibleFollowers(shard, survey) : [];
  return heir && changeShard(shard, { successor: heir.name });
}

function reviewLeader(shard: ShardRecord, survey: ClusterSnapshot): ShardRecord | undefined {
  const leader = survey.host(shard.leader);
  const candidates = eligibleFollowers(shard, survey);
  if (shard.successor !== "") {
    const stands = candidates.some(({ name }: Host): boolean => name === shard.successor);
    return stands ? undefined : changeShard(shard, { successor: "" });
  }
  if (!survey.serves(shard)) return undefined;
  const mayBalance = !shard.single && shard.replicas.length <= survey.wanted(shard);
  const heir = candidates.find(
    ({ settled, full, leads }: Host): boolean =>
      leader.draining || (mayBalance && settled && !full && leads + 2 <= leader.leads),
  );
  return heir && changeShard(shard, { successor: heir.name });
}

/** The next step that a shard with a live leader needs, if any. */
export function nextMove(shard: ShardRecord, survey: ClusterSnapshot): ShardRecord | undefined {
  const staying = holders(shard, survey).filter(({ unwanted }: Host): boolean => !unwanted);
  const taker = staying.length < survey.wanted(shard) ? bestTaker(shard, survey.takers, staying) : undefined;
  return taker ? addCopy(shard, taker) : (reviewLeader(shard, survey) ?? shed(shard, survey));
}

/** Begins one move that spreads a shard over more zones, or copies more evenly. It waits for any move under way. */
export function nextSpread(shards: readonly ShardRecord[], survey: ClusterSnapshot): ShardRecord | undefined {
  const isMoving = (shard: ShardRecord): boolean =>
    survey.serves(shard) && shard.replicas.length > survey.wanted(shard);
  if (shards.some(isMoving)) return undefined;
  const takers = survey.takers.filter(({ settled, full }: Host): boolean => settled && !full);
  for (const shard of shards) {
    const isWell = survey.serves(shard) && shard.replicas.every((name: string) => survey.isSound(shard, name));
    if (shard.single || !isWell || shard.replicas.length !== survey.wanted(shard)) continue;
    const spare = spareCopy(shard, survey);
    const others = holders(shard, survey).filter((host: Host): boolean => host !== spare);
    const taker = bestTaker(shard, takers, others);
    const gain = taker && (inZone(others, spare.zone) - inZone(others, taker.zone) || spare.copies - taker.copies - 1);
    if (taker && gain! > 0) return addCopy(shard, taker);
  }
  return undefined;
}
