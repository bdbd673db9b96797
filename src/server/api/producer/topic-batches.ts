/** Checks the messages of an atomic step, which are for several topics, and finds those topics. */
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { shardsOf } from "../../../cluster/routing/shard-lookup.js";
import { tooLarge } from "../../../common/model/at-limit.js";
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import { GantryError } from "../../../common/model/errors.js";
import {
  checkLimit,
  type FieldLimit,
  MESSAGE_LIMITS,
  overLimit,
} from "../../../common/model/messages/message-rules.js";
import { noSuchQueue } from "../../../common/model/names.js";
import type { TopicBatch } from "../../../common/model/shard-api.js";
import type { Principal } from "../access/access.js";
import { checkFormat } from "../checks.js";
import type { ApiContext } from "../context.js";

/** Each shard that a topic's messages go to takes a copy of its definition, and all must fit one append. */
const DEFINITION_BYTES_MAX = 4 * 1024 * 1024;

/** A topic's messages after `scanMessage`. One that failed it keeps its place as the error. */
export interface ScannedMessages {
  readonly topic: string;
  readonly messages: readonly (IncomingMessage | GantryError)[];
  /** As in gantry.v1.Emission. */
  readonly sources: readonly number[];
}

/** By name: each topic, or why the caller cannot send to it. */
export type Targets = ReadonlyMap<string, TopicDefinition | GantryError>;

/** Throws if the step cannot be taken at all. Returns the size of its messages. */
export function checkStep(
  { directory }: ApiContext,
  what: string,
  lists: readonly ScannedMessages[],
  countLimit: FieldLimit,
): { messages: number; bytes: number } {
  checkFormat(directory, what);
  const size = { messages: 0, bytes: 0 };
  for (const { messages } of lists) {
    size.messages += messages.length;
    for (const message of messages) if (!(message instanceof GantryError)) size.bytes += message.end - message.start;
  }
  checkLimit(countLimit, size.messages);
  checkLimit(MESSAGE_LIMITS.atomicBytes, size.bytes);
  checkLimit(MESSAGE_LIMITS.atomicTopics, new Set(lists.map(({ topic }) => topic)).size);
  return size;
}

/** A final error refuses only the topic's messages. A retryable one is thrown again, and fails the whole step. */
function asRefusal(caught: unknown): GantryError {
  if (caught instanceof GantryError && !caught.retryable) return caught;
  throw caught;
}

/** Looks up the topics of the lists. Returns a promise only if one must be created first, or a look-up failed. */
export function findTargets(
  { access, resolver }: ApiContext,
  principal: Principal,
  lists: readonly ScannedMessages[],
): Targets | Promise<Targets> {
  const targets = new Map<string, TopicDefinition | GantryError>();
  const creations: Promise<unknown>[] = [];
  for (const topic of new Set(lists.map((list) => list.topic))) {
    try {
      access.check(principal, "send", { topic });
      const found = resolver.topicForUse(principal, topic);
      if (!(found instanceof Promise)) targets.set(topic, found);
      else creations.push(found.catch(asRefusal).then((created) => targets.set(topic, created)));
    } catch (caught) {
      if (caught instanceof GantryError && !caught.retryable) targets.set(topic, caught);
      else creations.push(Promise.reject(GantryError.from(caught)));
    }
  }
  return creations.length === 0 ? targets : Promise.all(creations).then(() => targets);
}

/** Why the message cannot be sent to its topic, if it cannot. */
export function refusalOf(
  message: IncomingMessage | GantryError,
  topic: TopicDefinition | GantryError,
  nowMs: number,
): GantryError | undefined {
  if (topic instanceof GantryError) return topic;
  if (message instanceof GantryError) return message;
  const queues = topic.queueShards.length;
  if (message.queue >= queues) return noSuchQueue(topic.settings!.name, message.queue, queues, "queue");
  const aheadMs = message.deliverAtMs - nowMs;
  return aheadMs > MESSAGE_LIMITS.deliverAt.max ? overLimit(MESSAGE_LIMITS.deliverAt, aheadMs) : undefined;
}

/** Only dozens of topics that each have thousands of queues, on dozens of shards, come near this limit. */
export function checkSpread(batches: readonly TopicBatch[]): void {
  let bytes = 0;
  for (const { topic, messages } of batches)
    bytes += Math.min(messages.length, shardsOf(topic).length) * (512 + 3 * topic.queueShards.length);
  if (bytes <= DEFINITION_BYTES_MAX) return;
  throw tooLarge("topics", bytes, DEFINITION_BYTES_MAX, "bytes of routes", "Send to fewer topics in one step.");
}
