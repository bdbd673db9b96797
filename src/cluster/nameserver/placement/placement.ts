import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { Routing, type Topic } from "../../../../gen/gantry/v1/topic_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { Catalog } from "../store/catalog.js";
import { newShard, nextShardId } from "./shard-records.js";

function holds(settings: Topic, { single, leader, replicas }: ShardRecord): boolean {
  // A shard that is being moved may not stay with its leader.
  return settings.routing === Routing.SINGLE ? single && leader === settings.broker && replicas.length === 1 : !single;
}

/** The shards that may hold a topic's queues, by rising id. */
function candidates(settings: Topic, shards: Iterable<ShardRecord>): number[] {
  const ids = [...shards].filter((shard: ShardRecord) => holds(settings, shard)).map(({ id }: ShardRecord) => id);
  if (ids.length > 0) return ids.sort((a: number, b: number): number => a - b);
  throw new GantryError("UNAVAILABLE", "The cluster has no broker to hold the topic yet.", {
    hint: "Start one with: gantry broker",
    retryable: true,
  });
}

/** A broker gets its shard for single topics with the first of them. */
export function missingSingleShard(catalog: Catalog, settings: Topic): ShardRecord[] {
  if (settings.routing !== Routing.SINGLE) return [];
  const broker = catalog.brokers.get(settings.broker);
  if (!broker || broker.draining) {
    const names = [...catalog.brokers.values()].flatMap(({ name, draining }) => (draining ? [] : [name]));
    const reason =
      broker && !broker.removed
        ? `Broker ${quote(broker.name)} is draining, and takes no new topic.`
        : `There is no broker ${quote(settings.broker)} to hold the topic.`;
    throw new GantryError("BROKER_NOT_FOUND", reason, {
      hint: `Name one with --broker: ${names.sort().slice(0, 20).join(", ")}`,
    });
  }
  if ([...catalog.shards.values()].some((shard: ShardRecord): boolean => holds(settings, shard))) return [];
  return [newShard(nextShardId(catalog), settings.broker, true)];
}

/**
 * The shard of each of a topic's queues. Those in `placed` stay, and the rest go round the shards from where they left
 * off. A new topic starts at `turn`, so that small topics do not all land on the first shard.
 */
export function placeQueues(
  settings: Topic,
  placed: readonly number[],
  shards: Iterable<ShardRecord>,
  turn: number,
): number[] {
  if (placed.length >= settings.queues!) return [...placed];
  const last = placed.at(-1);
  const ids =
    settings.routing === Routing.SINGLE ? [last ?? candidates(settings, shards)[0]!] : candidates(settings, shards);
  const start = last === undefined ? turn : ids.indexOf(last) + 1;
  const shardAt = (_: unknown, index: number): number => ids[(start + index) % ids.length]!;
  return placed.concat(Array.from({ length: settings.queues! - placed.length }, shardAt));
}
