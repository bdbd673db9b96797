/**
 * Adds up the shards' reports on a topic or a group. A group's lists are cut where needed, so that the result fits one
 * response.
 */
import { create, type DescMessage, type MessageShape } from "@bufbuild/protobuf";
import {
  AbandonedSchema,
  BlockerSchema,
  type GroupStatus,
  GroupStatusSchema,
  type Member,
  MemberSchema,
  type QueueBacklog,
  QueueBacklogSchema,
} from "../../../gen/gantry/v1/group_pb.js";
import { type TopicStatus, TopicStatusSchema } from "../../../gen/gantry/v1/topic_pb.js";
import { addBacklog } from "../../common/model/reports/backlog-rows.js";
import { mergeAbandoned } from "../../common/model/reports/digests.js";
import { LIMITS } from "../../common/model/limits.js";
import { itemBytes, PAGE_BYTES_MAX } from "./merge-pages.js";

const BLOCKER_BYTES_MAX = 1024 * 1024;
const MEMBER_BYTES_MAX = 512 * 1024;

export function byQueue(a: { queue: number }, b: { queue: number }): number {
  return a.queue - b.queue;
}

function sum<Part>(parts: readonly Part[], of: (part: Part) => bigint): bigint {
  return parts.reduce((total: bigint, part: Part): bigint => total + of(part), 0n);
}

/** The leading items that fit, and their size. */
function take<Schema extends DescMessage>(
  schema: Schema,
  all: MessageShape<Schema>[],
  bytesMax: number,
): { items: MessageShape<Schema>[]; bytes: number } {
  let bytes = 0;
  for (const [index, item] of all.entries()) {
    const next = bytes + itemBytes(schema, item);
    if (next > bytesMax) return { items: all.slice(0, index), bytes };
    bytes = next;
  }
  return { items: all, bytes };
}

export function mergeTopicStatus(parts: readonly TopicStatus[]): TopicStatus {
  return create(TopicStatusSchema, {
    queues: parts.flatMap((part: TopicStatus) => part.queues).sort(byQueue),
    delayed: sum(parts, (part: TopicStatus): bigint => part.delayed),
    undecided: sum(parts, (part: TopicStatus): bigint => part.undecided),
  });
}

/** A consumer is a member of every shard, under one id. */
function mergeMembers(all: readonly Member[]): Member[] {
  const members = new Map<string, Member>();
  for (const member of all) {
    const key = member.id || member.name;
    const seen = members.get(key);
    const shown = seen?.connected ? seen : member;
    members.set(key, { ...shown, inFlight: member.inFlight + (seen?.inFlight ?? 0n) });
  }
  // The list may be cut short, and those that are away matter least.
  return [...members.values()].sort((a, b) => Number(b.connected) - Number(a.connected));
}

/** One row for each queue, with the counts of a broadcast group's members added up. */
function foldMembers(rows: readonly QueueBacklog[]): QueueBacklog[] {
  const folded = new Map<number, QueueBacklog>();
  for (const row of rows) addBacklog(folded, row);
  return [...folded.values()];
}

/** Fits one response, together with `otherBytes` of other fields. */
export function mergeGroupStatus(parts: readonly GroupStatus[], otherBytes: number): GroupStatus {
  const blockers = take(
    BlockerSchema,
    parts.flatMap((part: GroupStatus) => part.blockers),
    BLOCKER_BYTES_MAX,
  );
  const members = take(
    MemberSchema,
    mergeMembers(parts.flatMap((part: GroupStatus) => part.members)),
    MEMBER_BYTES_MAX,
  );
  const rows = parts.flatMap((part: GroupStatus) => part.queues).sort(byQueue);
  const abandoned = take(
    AbandonedSchema,
    mergeAbandoned(
      parts.flatMap((part) => part.abandoned),
      LIMITS.abandonedListed,
    ),
    Infinity,
  );
  const roomBytes = PAGE_BYTES_MAX - otherBytes - blockers.bytes - members.bytes - abandoned.bytes;
  return create(GroupStatusSchema, {
    queues: take(QueueBacklogSchema, rows, roomBytes).items.length === rows.length ? rows : foldMembers(rows),
    members: members.items,
    abandoned: abandoned.items,
    blockers: blockers.items,
    emitted: sum(parts, (part: GroupStatus): bigint => part.emitted),
    outbox: sum(parts, (part: GroupStatus): bigint => part.outbox),
    blockerCount: sum(parts, (part: GroupStatus): bigint => part.blockerCount),
    limitReached: parts.find((part: GroupStatus) => part.limitReached)?.limitReached,
  });
}
