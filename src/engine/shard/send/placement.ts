/** Where a message goes on its shard: into the timers if it is delayed, and into which queue if any will do. */
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import { GantryError } from "../../../common/model/errors.js";
import type { SendBatch } from "../../../common/model/shard-api.js";
import type { TopicState } from "../../state/topics.js";

/** One batch's unkeyed messages go to at most this many queues, so that its cost does not grow with the topic's. */
const SPREAD_QUEUES_MAX = 8;
/** A batch of several topics has few messages of each. Spread out, each would be a run to store, index and read. */
const MIXED_MESSAGES_PER_QUEUE = 64;

/** By topic, the place among its queues where the next unkeyed message goes. */
const rotations: WeakMap<TopicState, number> = new WeakMap();

/** When a message that arrives at `wallMs` is due, or 0 if it has neither a delay nor a delivery time. */
export function dueTime({ delayMs, deliverAtMs }: IncomingMessage, wallMs: number): number {
  return delayMs > 0 ? wallMs + delayMs : deliverAtMs;
}

/**
 * Spreads a topic's unkeyed messages, those in `[start, end)` of the batch, evenly over a few queues. It starts after
 * the queues that the last batch used.
 */
export function spreader(
  { messages, parts = [] }: Pick<SendBatch, "messages" | "parts">,
  { topic, start, end }: { readonly topic: TopicState; readonly start: number; readonly end: number },
): () => number {
  let count = 0;
  for (let index = start; index < end; index++) {
    const message = messages[index]!;
    if (!(message instanceof GantryError) && message.queue < 0) count++;
  }
  const queues = topic.ownQueues;
  const shares = parts.length > 1 ? Math.ceil(count / MIXED_MESSAGES_PER_QUEUE) : count;
  const width = Math.min(shares, queues.length, SPREAD_QUEUES_MAX);
  const first = rotations.get(topic) ?? 0;
  if (count > 0) rotations.set(topic, (first + width) % queues.length);
  let dealt = 0;
  return (): number => queues[(first + Math.floor((dealt++ * width) / count)) % queues.length]!;
}
