import { create, type DescMessage, type MessageShape } from "@bufbuild/protobuf";
import {
  BlockerSchema,
  type GroupStatus,
  GroupStatusSchema,
  type Member,
  MemberSchema,
  type QueueBacklog,
  QueueBacklogSchema,
} from "../../gen/gantry/v1/group_pb.js";
import { type TopicStatus, TopicStatusSchema } from "../../gen/gantry/v1/topic_pb.js";
import { itemBytes, PAGE_BYTES_MAX } from "./merge-pages.js";

const BLOCKER_BYTES_MAX = 1024 * 1024;
const MEMBER_BYTES_MAX = 512 * 1024;
/** With this, a row for each of the most queues that a topic can have fits beside the blockers and members. */
const SHORT_STALLED_CHARACTERS = 60;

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
  return [...members.values()];
}

/** One row for each queue, with the counts of a broadcast group's members added up. */
function foldMembers(rows: readonly QueueBacklog[]): QueueBacklog[] {
  const folded = new Map<number, QueueBacklog>();
  for (const row of rows) {
    const stalled = row.stalled.slice(0, SHORT_STALLED_CHARACTERS);
    const total = folded.get(row.queue);
    if (!total) {
      folded.set(row.queue, { ...row, member: "", stalled });
      continue;
    }
    for (const count of ["ready", "inFlight", "retrying", "dead", "missed", "skipped"] as const)
      total[count] += row[count];
    if (row.offset < total.offset) total.offset = row.offset;
    if (row.oldestStoredAtMs > 0n && (total.oldestStoredAtMs === 0n || row.oldestStoredAtMs < total.oldestStoredAtMs)) {
      total.oldestStoredAtMs = row.oldestStoredAtMs;
    }
    total.stalled ||= stalled;
  }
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
  const roomBytes = PAGE_BYTES_MAX - otherBytes - blockers.bytes - members.bytes;
  return create(GroupStatusSchema, {
    queues: take(QueueBacklogSchema, rows, roomBytes).items.length === rows.length ? rows : foldMembers(rows),
    members: members.items,
    blockers: blockers.items,
    blockerCount: sum(parts, (part: GroupStatus): bigint => part.blockerCount),
  });
}
