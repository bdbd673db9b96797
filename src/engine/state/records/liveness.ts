import { LIMITS } from "../../../common/model/limits.js";
import { endOf } from "../groups/history.js";
import { timerAt } from "./delayed.js";
import { decodeEvent, isIndexedEvent, isRun } from "./records.js";
import { heldIn } from "../held-messages.js";
import { readRun, runEnd, sparseCopy } from "./run.js";
import type { ShardState } from "../shard-state.js";

/**
 * What anyone may still read of this record, other than to replay it: all of it, the held messages of an expired run,
 * or nothing. No later record revives what is dead.
 */
export function livePart(state: ShardState, record: Buffer, nowMs: number): Buffer | undefined {
  if (!isRun(record)) return isLiveEvent(state, record, nowMs) ? record : undefined;
  const run = readRun(record);
  const topic = state.topics.byId.get(run.topicId);
  if (!topic) return undefined;
  if (runEnd(run) > topic.queue(run.queue).earliest) return record;
  const held = heldIn(state, topic, run);
  if (held.length === 0) return undefined;
  return held.length === run.count ? record : sparseCopy(run, held);
}

function isLiveEvent(state: ShardState, record: Buffer, nowMs: number): boolean {
  const topics = state.topics.byId;
  if (!isIndexedEvent(record)) return false;
  const { case: kind, value } = decodeEvent(record);
  switch (kind) {
    case "batchStored":
      return state.producers.awaits(value, nowMs);
    case "idempotencyKeys":
      return nowMs - value.timeMs < Number(topics.get(value.topicId)?.definition.settings!.idempotencyWindowMs ?? 0);
    case "deadLetter": {
      const group = state.groups.byId.get(value.groupId);
      if (group?.deadLetters.has(value.number)) return true;
      const progress = group?.subscriptions.get(value.member)?.queue(value.held!.queue);
      if (!progress) return false;
      return (
        progress.failures.get(value.offset)?.deadLetter === value.number || progress.spilled.isRedriven(value.offset)
      );
    }
    case "failurePage": {
      const subscription = state.groups.byId.get(value.groupId)?.subscriptions.get(value.member);
      return subscription?.queue(value.queue).spilled.get(value.position) !== undefined;
    }
    case "history": {
      const group = state.groups.byId.get(value.groupId);
      const topic = group && topics.get(group.topicId);
      if (!topic || !(value.kind.case === "replacedFilter" || group.subscriptions.has(value.member))) return false;
      return endOf(value) > topic.queue(value.queue).heldFrom;
    }
    case "delayed":
      return topics.has(value.held!.topicId) && state.timers.isAhead(timerAt(value, value.following.length).slot!);
    case "delayCancelled":
      return (
        topics.has(value.topicId) && (state.timers.isAhead(value.slot!) || nowMs - value.timeMs < LIMITS.outcomeMs)
      );
    case "reply": {
      const queue = topics.get(value.held!.topicId)?.queue(value.held!.queue);
      return queue !== undefined && (value.offset >= queue.earliest || nowMs < value.keepUntilMs);
    }
    case "half":
      return state.transactions.get(value.held!.id!) !== undefined;
    case "outboxBatch":
      return state.outbox.has(value);
    case "transactionStep":
      return topics.has(value.topicId) && nowMs - value.timeMs < LIMITS.outcomeMs;
    default:
      return false;
  }
}
