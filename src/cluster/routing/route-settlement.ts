import { type LeaseSpan, shardOfMemberHandle } from "../../common/model/ids.js";
import type { Settlement, ShardApi } from "../../common/model/shard-api.js";
import { requireShard, type ShardLookup, writeEach } from "./shard-lookup.js";

/** Hands each shard its own leases, before this returns. Handles must be well formed. Returns the stale leases. */
export async function routeSettlement(
  lookup: ShardLookup,
  leases: readonly LeaseSpan[],
  settlement: Settlement,
  owner?: string,
): Promise<LeaseSpan[]> {
  const member = leases[0]?.member;
  if (member && settlement.kind !== "release" && leases.every((span) => span.member === member))
    return requireShard(lookup, shardOfMemberHandle(member)!).settle(leases, settlement, owner);

  const parts = new Map<number, { leases: LeaseSpan[]; leaving: string[] }>();
  const partOf = (member: string): { leases: LeaseSpan[]; leaving: string[] } => {
    const shard = shardOfMemberHandle(member)!;
    if (!parts.has(shard)) parts.set(shard, { leases: [], leaving: [] });
    return parts.get(shard)!;
  };
  for (const span of leases) partOf(span.member).leases.push(span);
  if (settlement.kind === "release")
    for (const member of settlement.leavingMembers) partOf(member).leaving.push(member);

  const stale = await writeEach(lookup, [...parts.keys()], (shard: ShardApi): Promise<LeaseSpan[]> => {
    const part = parts.get(shard.id)!;
    return shard.settle(
      part.leases,
      settlement.kind === "release" ? { ...settlement, leavingMembers: part.leaving } : settlement,
      owner,
    );
  });
  return stale.flat();
}
