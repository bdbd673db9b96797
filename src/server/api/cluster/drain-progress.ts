import { create } from "@bufbuild/protobuf";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { type Drain, DrainSchema } from "../../../../gen/gantry/v1/name_server_pb.js";
import { type ClusterView, listed } from "./cluster-view.js";

function obstacleOf(shard: ShardRecord, view: ClusterView): string | undefined {
  const { id, replicas } = shard;
  if (view.isOrphaned(shard)) {
    return `Shard ${id} has no in-sync replica to copy from. Bring broker ${listed(shard.inSync)} back with its data, or give its messages up with: gantry cluster force-leader ${id}`;
  }
  const staying = [...view.brokers.values()].filter(({ draining }) => !draining);
  const down = staying.filter(({ live }) => !live).map(({ name }) => name);
  const holders = down.filter((name: string): boolean => replicas.includes(name));
  const hasFree = staying.some(({ name, live }) => live && !replicas.includes(name));
  const isFilling = staying.some(({ name, live }) => live && replicas.includes(name) && !shard.inSync.includes(name));
  const awaited = holders.length > 0 || hasFree || isFilling ? holders : down;
  if (awaited.length === 0) return undefined;
  return `Shard ${id} waits for broker ${listed(awaited)}, which is down. Bring it back, or remove it too.`;
}

/** A drain does not wait for a broker that is down to delete its files. */
export function drainProgress(broker: string, view: ClusterView): Drain {
  const held = view.shards.filter(({ replicas }: ShardRecord): boolean => replicas.includes(broker));
  const undeleted = view.isLive(broker) ? view.shards.filter(({ former }) => former.includes(broker)) : [];
  let bytes = 0;
  for (const shard of held) {
    const report = view.leaderReport(shard);
    const learners = shard.replicas.filter((name: string): boolean => name !== broker && !shard.inSync.includes(name));
    for (const name of learners) bytes += Math.max(0, report?.lag[name] ?? report?.synced ?? 0);
  }
  return create(DrainSchema, {
    leaders: held.filter(({ leader }: ShardRecord): boolean => leader === broker).length,
    copies: held.length + undeleted.length,
    bytes: BigInt(bytes),
    obstacle: held.map((shard: ShardRecord) => obstacleOf(shard, view)).find(Boolean) ?? "",
  });
}
