import { create, type MessageInitShape } from "@bufbuild/protobuf";
import { KeyMoves, MoveKeysRequestSchema } from "../../../../gen/gantry/peer/v1/key_moves_pb.js";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { RebalanceTopicRequest, RebalanceTopicResponseSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import type { QueueStatus } from "../../../../gen/gantry/v1/topic_pb.js";
import { spreadQueues } from "../../../cluster/nameserver/placement/spread-queues.js";
import { askEach, partlyDone, shardsOf, tellEach } from "../../../cluster/routing/shard-lookup.js";
import { atLimit } from "../../../common/model/at-limit.js";
import { GantryError } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { keyedQueueCount } from "../../../common/model/messages/key-steps.js";
import { fieldName, words } from "../../../common/model/wording.js";
import { checkFormat, checkRange, invalidField } from "../checks.js";
import type { ApiContext } from "../context.js";
import { publishTopic } from "../publish.js";

type Response = MessageInitShape<typeof RebalanceTopicResponseSchema>;

/** Each step can add a shard to the way that a send takes. */
const STEPS_MAX = 8;
/** The most delayed and half messages on one shard. A rebalance reads them all, while the topic's sends wait. */
const HELD_MESSAGES_MAX = 50_000;

function countOn(shard: number, queueShards: readonly number[]): number {
  return queueShards.filter((one) => one === shard).length;
}

function describePlan(before: TopicDefinition, queueShards: readonly number[]): Response {
  const keyed = before.queueShards.slice(0, keyedQueueCount(before));
  const shards = [...new Set(queueShards)]
    .sort((a, b) => a - b)
    .map((shard) => ({ shard, queuesBefore: countOn(shard, keyed), queues: countOn(shard, queueShards) }));
  return { queuesBefore: keyed.length, queues: queueShards.length, shards };
}

/** Each shard keeps to its queues' share of `max_bytes`, so added queues can make one remove messages at once. */
function checkKeepsMessages(
  topic: TopicDefinition,
  queueShards: readonly number[],
  held: readonly QueueStatus[],
): void {
  const maxBytes = Number(topic.settings!.maxBytes ?? 0n);
  const shareOf = (shard: number, all: readonly number[]): number => countOn(shard, all) / all.length;
  for (const shard of maxBytes > 0 ? shardsOf(topic) : []) {
    const bytes = held.reduce((sum, queue) => sum + (queue.shard === shard ? Number(queue.bytes) : 0), 0);
    const share = shareOf(shard, queueShards);
    if (share >= shareOf(shard, topic.queueShards) || bytes <= maxBytes * share) continue;
    const reason = words`Shard ${String(shard)} would be over its share of the topic's ${fieldName("max_bytes")}, and remove messages even if unread.`;
    throw new GantryError("LIMIT_EXCEEDED", reason, {
      hint: `First run: gantry topic update ${topic.settings!.name} --max-bytes ${Math.ceil((1.1 * bytes) / share / 2 ** 20)}MiB`,
    });
  }
}

async function checkMayMove({ shards }: ApiContext, topic: TopicDefinition, queueShards: number[]): Promise<void> {
  if (topic.keySteps.length >= STEPS_MAX) throw atLimit("rebalances of a topic", STEPS_MAX, "Create another topic.");
  const statuses = await askEach(shards, shardsOf(topic), (shard) => shard.describeTopic(topic));
  checkKeepsMessages(
    topic,
    queueShards,
    statuses.flatMap(({ queues }) => queues),
  );
  if (statuses.every(({ delayed, undecided }) => delayed + undecided <= HELD_MESSAGES_MAX)) return;
  const what = "delayed and half messages on one shard that a rebalance can work around";
  throw atLimit(what, HELD_MESSAGES_MAX, "Try again when there are fewer.");
}

/** A shard that is never told moves its keys at its next send, so nothing is left half done if this fails. */
async function moveKeys(context: ApiContext, topic: TopicDefinition, gained: readonly number[]): Promise<Response> {
  const response = { stayingKeys: 0, unmovedShards: [] as number[] };
  await publishTopic(context, topic, gained);
  await tellEach(context.shards, shardsOf(topic), async (shard): Promise<void> => {
    const moved = await shard.administer(KeyMoves.method.moveKeys, { topic }, create(MoveKeysRequestSchema));
    response.stayingKeys += moved.stayingKeys;
    if (moved.allStay) response.unmovedShards.push(shard.id);
  }).catch((caught: unknown): never => {
    throw partlyDone(caught);
  });
  return response;
}

export async function rebalanceTopic(context: ApiContext, request: RebalanceTopicRequest): Promise<Response> {
  const { resolver, directory, logger } = context;
  checkRange("queues", request.queues, 1, LIMITS.queuesPerTopic);
  checkFormat(directory, "Rebalancing a topic");
  for (;;) {
    const seen = resolver.topic(request.topic);
    const { length } = seen.queueShards;
    if ((request.queues ?? length) < length)
      throw invalidField("queues", `the topic has ${length} already`, "For fewer queues, create another topic.");
    const queueShards = spreadQueues(seen, directory.shards(), request.queues);
    const plan = describePlan(seen, queueShards);
    const hasStep = queueShards.length > keyedQueueCount(seen);
    if (hasStep) await checkMayMove(context, seen, queueShards);
    if (request.dryRun || (!hasStep && seen.keySteps.length === 0)) return plan;
    const topic = hasStep ? await directory.rebalanceTopic(seen, queueShards) : seen;
    if (!topic) continue;
    if (hasStep) logger.info({ topic: request.topic, queues: queueShards.length }, "Rebalanced a topic");
    // An earlier call may have ended before the shards that it added had met the groups' members.
    const gained = shardsOf(topic).filter(
      (id) => !topic.queueShards.slice(0, topic.keySteps.at(-1)!.from).includes(id),
    );
    return { ...plan, ...(await moveKeys(context, topic, gained)) } as Response;
  }
}
