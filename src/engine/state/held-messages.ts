/**
 * A failed message, and those parked behind a key, may wait for longer than the retention. A trim then goes past them,
 * and they are *held*: they lie below their queue's earliest offset, and exist only because a group's progress names them.
 *
 * Nothing else is stored about them. Below the earliest offset no message ever becomes held again, so any copy of a run
 * that was made earlier has all that is held now.
 */
import { orderKeyOf } from "./records/message-fields.js";
import { denseRuns, messagesOf, type Run, runEnd, type StoredMessage } from "./records/run.js";
import type { QueueProgress } from "./groups/queue-progress.js";
import type { ShardState } from "./shard-state.js";
import type { TopicState } from "./topics.js";

/** The progress of each subscription that may hold messages in the queue. */
export function holdersOf({ groups }: ShardState, topic: TopicState, queue: number): Readonly<QueueProgress>[] {
  const all = groups.subscriptionsOf(topic.id).map((subscription) => subscription.queue(queue));
  return all.filter(({ holdsAny }) => holdsAny);
}

function isHeld(holders: readonly Readonly<QueueProgress>[], message: StoredMessage): boolean {
  const key = orderKeyOf(message);
  return holders.some((progress) => progress.holds(key, message.offset));
}

/** The run's messages that are held. */
export function heldIn(state: ShardState, topic: TopicState, run: Run): StoredMessage[] {
  const { heldFrom, earliest } = topic.queue(run.queue);
  if (runEnd(run) <= heldFrom) return [];
  const holders = holdersOf(state, topic, run.queue);
  const messages = denseRuns(run).flatMap((part) => messagesOf(part, heldFrom, earliest));
  return messages.filter((message) => isHeld(holders, message));
}

/** Whether retention has left this message. */
export function isRetained(state: ShardState, topic: TopicState, message: StoredMessage): boolean {
  const { queue, offset } = message;
  return offset >= topic.queue(queue).earliest || isHeld(holdersOf(state, topic, queue), message);
}
