/** Prepares a transaction of several messages. The first is stored as a half message, and carries the others. */
import type { MessageInitShape } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { BatchSequence, PrepareAllResponseSchema } from "../../../../gen/gantry/v1/producer_pb.js";
import type { TransactionOptions } from "../../../../gen/gantry/v1/transaction_pb.js";
import { routeSend } from "../../../cluster/routing/route-send.js";
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import { GantryError } from "../../../common/model/errors.js";
import { formatMessageId } from "../../../common/model/ids.js";
import { assignQueue } from "../../../common/model/messages/key-hash.js";
import { MESSAGE_LIMITS } from "../../../common/model/messages/message-rules.js";
import { crc32 } from "../../../common/util/crc32.js";
import { ANY_TOPIC, type Principal } from "../access/access.js";
import { ownerOf, ownSequence } from "../access/ownership.js";
import { invalidField } from "../checks.js";
import type { ApiContext } from "../context.js";
import { checkSequence, checkTransaction, noMessages } from "./send-checks.js";
import { checkSpread, checkStep, findTargets, refusalOf, type ScannedMessages, type Targets } from "./topic-batches.js";

/** A PrepareAllRequest whose messages have been scanned. */
export interface PrepareAll {
  readonly topics: readonly ScannedMessages[];
  readonly transaction?: TransactionOptions | undefined;
  readonly sequence?: BatchSequence | undefined;
}

interface Batch {
  readonly topic: TopicDefinition;
  readonly messages: IncomingMessage[];
}

/** Returns one batch for each topic, starting with the first message's topic. Throws if any message is refused. */
function batchesOf(lists: PrepareAll["topics"], targets: Targets, nowMs: number): Batch[] {
  const batches = new Map<string, Batch>();
  for (const { topic: name, messages } of lists) {
    const topic = targets.get(name)!;
    for (const message of messages) {
      const refusal = refusalOf(message, topic, nowMs);
      if (refusal) throw refusal;
      if (!batches.has(name)) batches.set(name, { topic: topic as TopicDefinition, messages: [] });
      batches.get(name)!.messages.push(message as IncomingMessage);
    }
  }
  return [...batches.values()];
}

/**
 * A resend must reach the same shard as the first try, since no other shard would recognize it. So the choice depends
 * only on the request, and on the queues that the topic was created with.
 */
function shardFor(
  { queueShards, keyQueues }: TopicDefinition,
  first: IncomingMessage,
  sequence: BatchSequence,
): number {
  assignQueue(first, keyQueues);
  return queueShards[
    first.queue >= 0 ? first.queue : (crc32(sequence.producer) + Number(sequence.number)) % keyQueues
  ]!;
}

export async function prepareAll(
  context: ApiContext,
  principal: Principal,
  { topics, transaction: options, sequence: given }: PrepareAll,
): Promise<MessageInitShape<typeof PrepareAllResponseSchema>> {
  const { access, shards, clock } = context;
  access.check(principal, "send", ANY_TOPIC);
  if (!options) throw invalidField("transaction", "it is missing", "Name the transaction group.");
  const transaction = checkTransaction(options);
  if (given) checkSequence(given);
  if (given && given.firstPending !== given.number)
    throw invalidField(
      "sequence.first_pending",
      "it is not the batch's number",
      "Give each call in flight a producer id of its own.",
    );
  const size = checkStep(context, "A transaction of several messages", topics, MESSAGE_LIMITS.transactionMessages);
  if (size.messages === 0) throw noMessages();
  const batches = batchesOf(topics, await findTargets(context, principal, topics), clock.wallMs());
  checkSpread(batches);
  const { topic } = batches[0]!;
  const first = batches[0]!.messages.shift()!;
  const others = batches.filter(({ messages }) => messages.length > 0);
  const owner = ownerOf(access, principal);
  const sequence = given && { ...ownSequence(owner, given), shard: shardFor(topic, first, given) };
  const outcome = (await routeSend(shards, { topic, messages: [first], others, transaction, owner, sequence }))[0]!;
  if (outcome instanceof GantryError) throw outcome;
  const { queue, offset, duplicate } = outcome;
  return { id: formatMessageId(outcome), queue, duplicate, ...(offset >= 0 && { offset: BigInt(offset) }) };
}
