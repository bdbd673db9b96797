/** Where a topic's queues are after a rebalance. */
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { Routing } from "../../../../gen/gantry/v1/topic_pb.js";
import { LIMITS } from "../../../common/model/limits.js";
import { keyedQueueCount } from "../../../common/model/messages/key-steps.js";

/** The shards that the topic could use. */
function usableShards({ settings, queueShards }: TopicDefinition, shards: readonly ShardRecord[]): number[] {
  if (settings!.routing === Routing.SINGLE) return [queueShards[0]!];
  return shards.filter(({ single }) => !single).map(({ id }) => id);
}

/**
 * The shard of each queue, with each new one on the shard that has the fewest. Without a number of `queues`, a topic
 * gets more only if some shard has none, and then until every shard has as many as the fullest.
 */
export function spreadQueues(topic: TopicDefinition, shards: readonly ShardRecord[], queues?: number): number[] {
  const placed = [...topic.queueShards];
  const counts = new Map(usableShards(topic, shards).map((id) => [id, placed.filter((one) => one === id).length]));
  const even = Math.min(Math.max(...counts.values()) * counts.size, LIMITS.queuesPerTopic);
  const wanted = queues ?? (Math.min(...counts.values()) === 0 ? even : placed.length);
  while (placed.length < wanted) {
    const [id, count] = [...counts].reduce((least, other) => (other[1] < least[1] ? other : least));
    counts.set(id, count + 1);
    placed.push(id);
  }
  return placed;
}

/** How many shards the topic's keys use, and how many it has queues enough for. */
export function keySpread(topic: TopicDefinition, shards: readonly ShardRecord[]): { used: number; possible: number } {
  const used = new Set(topic.queueShards.slice(0, keyedQueueCount(topic))).size;
  return { used, possible: Math.min(usableShards(topic, shards).length, topic.queueShards.length) };
}
