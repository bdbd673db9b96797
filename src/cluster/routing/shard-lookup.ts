/**
 * Finds shards, and calls several at once. A write to several shards counts as refused only if every shard refused it.
 */
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { GantryError, quote } from "../../common/model/errors.js";
import type { SendOutcome } from "../../common/model/encoding/send-results.js";
import type { SendBatch, ShardApi } from "../../common/model/shard-api.js";
import { awaitAll } from "../../common/util/await-all.js";

/** Finds the leader of a shard, wherever it runs. */
export interface ShardLookup {
  /** Every shard of the cluster, by rising id. */
  shardIds(): readonly number[];
  /** Undefined if there is no such shard. Throws a retryable error while it is down. */
  shard(id: number): ShardApi | undefined;
  /** In a worker: for each of these shards that a sibling leads, another of them that this process leads, if any. */
  standIns?(ids: readonly number[]): ReadonlyMap<number, number> | undefined;
  /** An in-sync replica in this process. Undefined means that the leader has to be asked. */
  replicaReader?(id: number, topic: TopicDefinition): Pick<ShardApi, "read"> | undefined;
  /** Sends in the order of the calls, and waits a few seconds for a shard that is changing its leader. */
  sendWithRetries?(id: number, batch: SendBatch): Promise<SendOutcome[]>;
  /** Repeats a call that is safe to repeat, for a few seconds, while the shard is new or changing its leader. */
  retry?<T>(id: number, call: (shard: ShardApi) => Promise<T>, untilMs?: number): Promise<T>;
}

export function requireShard(lookup: ShardLookup, id: number): ShardApi {
  const shard = lookup.shard(id);
  if (shard) return shard;
  throw new GantryError("INVALID_ARGUMENT", `This cluster has no shard ${id}.`, {
    hint: "Use a lease, id or shard number that this cluster gave out.",
  });
}

const topicShards = new WeakMap<TopicDefinition, readonly number[]>();

function distinct(ids: readonly number[]): number[] {
  return [...new Set(ids)].sort((a: number, b: number): number => a - b);
}

/** The shards that hold these queues of a topic, or any of its queues if none is named. By rising id. */
export function shardsOf(topic: TopicDefinition, queues: readonly number[] = []): readonly number[] {
  if (queues.length > 0) return distinct(queues.map((queue: number): number => topic.queueShards[queue]!));
  let ids = topicShards.get(topic);
  if (!ids) topicShards.set(topic, (ids = distinct(topic.queueShards)));
  return ids;
}

/** A route goes out of date when its topic is deleted and created again. */
export function staleRoute(reason: string): GantryError {
  return new GantryError("NOT_LEADER", reason, {
    hint: "Get the topic's route again with NameServer.GetRoute, and go by it.",
    retryable: true,
  });
}

export function checkShardOf(topic: TopicDefinition, shard: number): void {
  if (shardsOf(topic).includes(shard)) return;
  throw staleRoute(`Topic ${quote(topic.settings!.name)} has no queue on shard ${shard}.`);
}

/** Calls every shard that is up, at once. Waits for all of them, then throws the first failure if there was one. */
export function askEach<T>(
  lookup: ShardLookup,
  ids: readonly number[],
  ask: (shard: ShardApi) => Promise<T>,
): Promise<T[]> {
  return awaitAll(ids.map(async (id) => ask(requireShard(lookup, id))));
}

/** One shard's failure in a write that other shards may have done. The outcome is unknown, so it is not a refusal. */
export function partlyDone(caught: unknown): GantryError {
  const error = GantryError.from(caught);
  if (error.outcomeUnknown) return error;
  const { code, reason, hint, retryable } = error;
  const text = `${reason} Other shards may have done their part.`;
  return new GantryError(code, text, { hint, retryable, outcomeUnknown: true, cause: error });
}

/** `askEach` for a write. It counts as refused only if every shard refused it. */
export async function writeEach<T>(
  lookup: ShardLookup,
  ids: readonly number[],
  write: (shard: ShardApi) => Promise<T>,
): Promise<T[]> {
  const answers = ids.map(async (id: number): Promise<T> => write(requireShard(lookup, id)));
  const isRefusal = (result: PromiseSettledResult<T>): boolean =>
    result.status === "rejected" && !GantryError.from(result.reason).outcomeUnknown;
  const allRefused = (await Promise.allSettled(answers)).every(isRefusal);
  return Promise.all(answers).catch((caught: unknown): never => {
    throw allRefused ? caught : partlyDone(caught);
  });
}

/** For a call that is safe to repeat. With `untilMs`, a monotonic time, it is repeated until then. */
export async function callWithRetries<T>(
  lookup: ShardLookup,
  id: number,
  call: (shard: ShardApi) => Promise<T>,
  untilMs?: number,
): Promise<T> {
  return lookup.retry?.(id, call, untilMs) ?? call(requireShard(lookup, id));
}

/** `askEach` for definitions, which wait for a shard that is about to serve. */
export async function tellEach(
  lookup: ShardLookup,
  ids: readonly number[],
  tell: (shard: ShardApi) => Promise<unknown>,
): Promise<void> {
  await awaitAll(ids.map((id) => callWithRetries(lookup, id, tell)));
}
