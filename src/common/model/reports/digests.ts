/** Reduces a shard's report on a group to what a diagnosis needs, and adds up several shards' digests. */
import { create } from "@bufbuild/protobuf";
import { type GroupDigest, GroupDigestSchema } from "../../../../gen/gantry/peer/v1/survey_pb.js";
import type { Abandoned, Blocker, GroupStatus } from "../../../../gen/gantry/v1/group_pb.js";

/** How many blockers, stalled queues and absent members a digest names. */
const NAMED_MAX = 3;
/** More than a finding quotes. */
const ERROR_CHARACTERS_MAX = 160;
const STATES = ["ready", "blocked", "inFlight", "retrying", "deferred", "dead", "missed", "expired"] as const;

export function worstBlockers(blockers: readonly Blocker[]): Blocker[] {
  const isStuck = ({ dead, damaged }: Blocker): number => Number(dead || damaged);
  return blockers
    .toSorted(
      (a, b) =>
        isStuck(b) - isStuck(a) ||
        Number(a.deferred) - Number(b.deferred) ||
        b.attempts - a.attempts ||
        Number(b.waiting - a.waiting),
    )
    .slice(0, NAMED_MAX);
}

/** Adds up what several shards say of each. Those that hold the most messages come first. */
export function mergeAbandoned(all: readonly Abandoned[], countMax: number): Abandoned[] {
  const merged = new Map<string, Abandoned>();
  for (const one of all) {
    const key = `${one.topic}/${one.group}/${one.member}`;
    merged.set(key, { ...one, messages: one.messages + (merged.get(key)?.messages ?? 0n) });
  }
  return [...merged.values()].sort((a, b) => Number(b.messages - a.messages)).slice(0, countMax);
}

export function backlogOf({ ready, blocked, inFlight, retrying, deferred }: GroupDigest): number {
  return ready + blocked + inFlight + retrying + deferred;
}

function noteOldest(digest: GroupDigest, storedAtMs: number, queue: number, offset: number): void {
  if (storedAtMs === 0 || (digest.oldestStoredAtMs > 0 && digest.oldestStoredAtMs <= storedAtMs)) return;
  Object.assign(digest, { oldestStoredAtMs: storedAtMs, oldestQueue: queue, oldestOffset: offset });
}

export function digestOf(id: string, status: GroupStatus): GroupDigest {
  const { queues, members, blockers, blockerCount, abandoned, limitReached } = status;
  const digest = create(GroupDigestSchema);
  for (const row of queues) {
    for (const state of STATES) digest[state] += Number(row[state]);
    digest.finished += Number(row.nextOffset);
    noteOldest(digest, Number(row.oldestStoredAtMs), row.queue, Number(row.offset));
    if (row.stalled && digest.stalled.length < NAMED_MAX) digest.stalled.push(row);
  }
  digest.id = id;
  digest.limitReached = limitReached;
  digest.finished -= backlogOf(digest) + digest.missed;
  digest.members = new Set(members.filter((member) => member.connected).map((member) => member.id)).size;
  digest.away = members.filter((member) => !member.connected).slice(0, NAMED_MAX);
  digest.abandoned = abandoned.slice(0, NAMED_MAX);
  digest.blockerCount = Number(blockerCount);
  digest.blockers = worstBlockers(blockers).map((one) => ({ ...one, error: one.error.slice(0, ERROR_CHARACTERS_MAX) }));
  return digest;
}

export function mergeDigests(parts: readonly GroupDigest[]): GroupDigest {
  if (parts.length === 1) return parts[0]!;
  const digest = create(GroupDigestSchema);
  for (const part of parts) {
    for (const count of [...STATES, "finished", "blockerCount"] as const) digest[count] += part[count];
    digest.limitReached ||= part.limitReached;
    // A consumer is a member of every shard.
    digest.members = Math.max(digest.members, part.members);
    noteOldest(digest, part.oldestStoredAtMs, part.oldestQueue, part.oldestOffset);
  }
  const away = new Map(parts.flatMap((part) => part.away).map((member) => [member.name, member]));
  digest.away = [...away.values()].slice(0, NAMED_MAX);
  digest.stalled = parts.flatMap((part) => part.stalled).slice(0, NAMED_MAX);
  digest.blockers = worstBlockers(parts.flatMap((part) => part.blockers));
  digest.abandoned = mergeAbandoned(
    parts.flatMap((part) => part.abandoned),
    NAMED_MAX,
  );
  return digest;
}
