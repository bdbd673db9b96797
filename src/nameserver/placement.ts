import type { ShardRecord } from "../../gen/gantry/store/v1/metadata_pb.js";
import { Routing, type Topic } from "../../gen/gantry/v1/topic_pb.js";
import { GantryError, quote } from "../model/errors.js";

/** The shards that may hold a topic's queues, by rising id. */
function candidates(settings: Topic, shards: Iterable<ShardRecord>): number[] {
  const single = settings.routing === Routing.SINGLE;
  const ids = [...shards]
    .filter(
      ({ replicas }: ShardRecord): boolean => !single || (replicas.length === 1 && replicas[0] === settings.broker),
    )
    .map(({ id }: ShardRecord): number => id);
  if (ids.length > 0) return ids.sort((a: number, b: number): number => a - b);
  throw new GantryError("BROKER_NOT_FOUND", `There is no broker ${quote(settings.broker)} to hold the topic.`, {
    hint: "Name a broker of this cluster, or leave the name out if there is only one.",
  });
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
  const ids = candidates(settings, shards);
  const last = placed.at(-1);
  const start = last === undefined ? turn : ids.indexOf(last) + 1;
  const shardAt = (_: unknown, index: number): number =>
    settings.routing === Routing.SINGLE ? (last ?? ids[turn % ids.length]!) : ids[(start + index) % ids.length]!;
  return placed.concat(Array.from({ length: settings.queues! - placed.length }, shardAt));
}
