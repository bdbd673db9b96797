/**
 * Gives each message of a batch its queue, and sends it to that queue's shard. Messages with one order key always get
 * the same queue. A numbered batch is never split, because its shard detects a resend by the number.
 */
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { assignQueue } from "../../common/model/messages/key-hash.js";
import type { IncomingMessage } from "../../common/model/encoding/message-scan.js";
import type { SendOutcome } from "../../common/model/encoding/send-results.js";
import type { SendBatch } from "../../common/model/shard-api.js";
import { sendVia } from "./relay-send.js";
import { checkShardOf, type ShardLookup, shardsOf, staleRoute } from "./shard-lookup.js";

type Entry = IncomingMessage | GantryError;

function assignQueues({ keyQueues }: TopicDefinition, messages: readonly Entry[]): void {
  for (const message of messages) if (!(message instanceof GantryError)) assignQueue(message, keyQueues);
}

/**
 * Gives the messages of a numbered batch their queues, and refuses those of another shard. The shard numbers whole
 * batches, so it must see this one even if it can store none of it.
 */
export function confine(topic: TopicDefinition, messages: readonly Entry[], shard: number): readonly Entry[] {
  assignQueues(topic, messages);
  checkShardOf(topic, shard);
  if (shardsOf(topic).length === 1) return messages;
  let refusal: GantryError | undefined;
  return messages.map((message: Entry): Entry => {
    if (message instanceof GantryError || message.queue < 0 || topic.queueShards[message.queue] === shard)
      return message;
    return (refusal ??= staleRoute(`The message's queue is not on shard ${shard}, which its batch names.`));
  });
}

/** For each topic, the queue whose shard takes the next unkeyed message. */
const turns = new WeakMap<TopicDefinition, number>();

async function sendSplit(lookup: ShardLookup, batch: SendBatch): Promise<SendOutcome[]> {
  const { topic, messages } = batch;
  const outcomes = new Array<SendOutcome>(messages.length);
  const parts = new Map<number, { messages: IncomingMessage[]; places: number[] }>();
  let turn = turns.get(topic) ?? 0;
  // Any shard will do for an unkeyed message, and the trip to a sibling costs more than storing it.
  const standIns = lookup.standIns?.(shardsOf(topic));
  const nextInTurn = (): number => {
    const shard = topic.queueShards[turn++ % topic.queueShards.length]!;
    return standIns?.get(shard) ?? shard;
  };
  messages.forEach((message: Entry, place: number): void => {
    if (message instanceof GantryError) return void (outcomes[place] = message);
    const shard = message.queue < 0 ? nextInTurn() : topic.queueShards[message.queue]!;
    let part = parts.get(shard);
    if (!part) parts.set(shard, (part = { messages: [], places: [] }));
    part.messages.push(message);
    part.places.push(place);
  });
  turns.set(topic, turn % topic.queueShards.length);

  await Promise.all(
    [...parts].map(
      async ([shard, part]: [number, { messages: IncomingMessage[]; places: number[] }]): Promise<void> => {
        try {
          const stored = await sendVia(lookup, shard, { ...batch, messages: part.messages });
          part.places.forEach((place: number, index: number): void => void (outcomes[place] = stored[index]!));
        } catch (caught) {
          const error = GantryError.from(caught);
          for (const place of part.places) outcomes[place] = error;
        }
      },
    ),
  );
  return outcomes;
}

/**
 * One outcome for each message. Shards get their parts before this returns, so batches keep the order of the calls.
 * Where a batch is split, a shard's failure is the outcome of its own messages only.
 */
export function routeSend(lookup: ShardLookup, batch: SendBatch): Promise<SendOutcome[]> {
  const { topic, sequence } = batch;
  if (sequence) {
    const confined = confine(topic, batch.messages, sequence.shard);
    return sendVia(lookup, sequence.shard, { ...batch, messages: confined });
  }
  assignQueues(topic, batch.messages);
  const shards = shardsOf(topic);
  return shards.length === 1 ? sendVia(lookup, shards[0]!, batch) : sendSplit(lookup, batch);
}
