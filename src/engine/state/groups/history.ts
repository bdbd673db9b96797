/**
 * Progress records only say that a message is settled. A group's history says how, unless it was by an acknowledgement,
 * so acknowledging writes no history. This file builds the entries, and message-outcome.ts interprets them.
 */
import type { MessageInitShape } from "@bufbuild/protobuf";
import type { GroupDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import {
  CheckpointCause,
  type HistoryEntry,
  type HistoryEntrySchema,
} from "../../../../gen/gantry/store/v1/history_pb.js";
import { FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { DeliveryState } from "../../../../gen/gantry/v1/group_pb.js";
import { sameFilter } from "../filter/compile-filter.js";
import type { GroupState, OffsetsByQueue, Subscription } from "./groups.js";
import { unpackOffsets } from "./packed-offsets.js";
import type { EventInit } from "../records/records.js";
import type { QueueState, TopicState } from "../topics.js";

export type HistoryKind = NonNullable<MessageInitShape<typeof HistoryEntrySchema>["kind"]>;

/** Past either count a checkpoint is abridged, which keeps it to a few mebibytes. */
const CHECKPOINT_EDGES_MAX = 200_000;
const CHECKPOINT_KEYS_MAX = 12_000;

/** The journal fills in the entry's position. */
export function historyEntry(groupId: string, member: string, queue: number, kind: HistoryKind): EventInit {
  return { case: "history", value: { groupId, member, queue, kind } };
}

/** The entry concerns only offsets below the result. */
export function endOf({ kind }: HistoryEntry): number {
  if (kind.case === "verdict") return Math.max(kind.value.offset, ...kind.value.moreOffsets) + 1;
  if (kind.case === "checkpoint") return kind.value.next;
  return kind.case === "missed" ? kind.value.end : Infinity;
}

/** Empty queues need no history, because only a message that still exists can be looked up. */
function queuesWithMessages(topic: TopicState): QueueState[] {
  return [...topic.queues.values()].filter(({ heldFrom, next }) => heldFrom < next);
}

function checkpoint(
  subscription: Subscription,
  { number, next }: QueueState,
  change: { cause: CheckpointCause; to?: number; scanned?: number },
): EventInit {
  const { group, member } = subscription;
  const progress = subscription.queue(number);
  const passed = progress.passed.toPairs();
  const failed = [...progress.failures.values()].flatMap(({ offset, state }) =>
    state === FailureState.DEAD ? [] : offset,
  );
  const parked = [...progress.parked.values()].map(({ key, from, through }) => ({ key, from, through }));
  const pages = progress.spilled.all();
  const lowest = [...failed, ...pages.map(({ first }) => first)].reduce((a, b) => Math.min(a, b), progress.floor);
  const unsettled =
    passed.length + failed.length + progress.spilled.count() > CHECKPOINT_EDGES_MAX ||
    parked.length > CHECKPOINT_KEYS_MAX
      ? { abridged: true, passed: [0, lowest] }
      : { passed, failed: failed.concat(pages.flatMap(({ offsets }) => unpackOffsets(offsets))), parked };
  const value = { ...change, ...unsettled, next, lastDeadLetter: group.lastDeadLetter };
  return historyEntry(group.id, member, number, { case: "checkpoint", value });
}

/**
 * The entries for a subscription that is about to begin at `starts`. They override those of an earlier one with its
 * name.
 */
export function startEntries(
  topic: TopicState,
  { id, lastDeadLetter }: Pick<GroupState, "id" | "lastDeadLetter">,
  member: string,
  starts: OffsetsByQueue,
): EventInit[] {
  return queuesWithMessages(topic).map(({ number, next }) => {
    const value = { cause: CheckpointCause.START, to: starts[number] ?? 0, next, lastDeadLetter };
    return historyEntry(id, member, number, { case: "checkpoint", value });
  });
}

/** The entries for a group that is about to take a new definition, and to move to `starts`. */
export function changeEntries(
  topic: TopicState,
  group: GroupState,
  { settings }: GroupDefinition,
  starts: OffsetsByQueue,
  scannedTo: (subscription: Subscription, queue: number) => number,
): EventInit[] {
  const refilters = !sameFilter(settings!.filter, group.settings.filter);
  const entries: EventInit[] = [];
  if (refilters)
    entries.push(historyEntry(group.id, "", 0, { case: "replacedFilter", value: group.settings.filter ?? {} }));
  for (const queue of queuesWithMessages(topic)) {
    const to = starts[queue.number];
    if (to === undefined && !refilters) continue;
    for (const subscription of group.subscriptions.values()) {
      if (to === undefined) {
        const scanned = scannedTo(subscription, queue.number);
        entries.push(checkpoint(subscription, queue, { cause: CheckpointCause.FILTER, scanned }));
        continue;
      }
      for (const { offset, state, attempts, error } of subscription.queue(queue.number).failures.values()) {
        if (offset >= to || state === FailureState.DEAD) continue;
        const value = { offset, state: DeliveryState.PASSED_BY_SEEK, attempts, error };
        entries.push(historyEntry(group.id, subscription.member, queue.number, { case: "verdict", value }));
      }
      entries.push(checkpoint(subscription, queue, { cause: CheckpointCause.SEEK, to }));
    }
  }
  return entries;
}

/** The entries for a subscription that misses its unscanned messages below `earliest`, where other groups hold some. */
export function missedEntries(subscription: Subscription, queue: number, earliest: number): EventInit[] {
  const { group, member } = subscription;
  const { passed } = subscription.queue(queue);
  const entries: EventInit[] = [];
  for (let start = passed.nextAbsent(0); start < earliest;) {
    const end = Math.min(passed.nextPresent(start), earliest);
    entries.push(historyEntry(group.id, member, queue, { case: "missed", value: { start, end } }));
    start = passed.nextAbsent(end);
  }
  return entries;
}

/** Entries which say that it is unknown how the group settled its messages so far. */
export function gapEntries(topic: TopicState, group: GroupState): EventInit[] {
  const queues = queuesWithMessages(topic);
  return [...group.subscriptions.values()].flatMap((subscription) =>
    queues.map((queue) => checkpoint(subscription, queue, { cause: CheckpointCause.GAP })),
  );
}
