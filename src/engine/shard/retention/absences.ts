/** Groups and broadcast members that have no consumer: how long that has lasted, and what becomes of them. */
import { create } from "@bufbuild/protobuf";
import { PresenceChange } from "../../../../gen/gantry/store/v1/records_pb.js";
import { type Abandoned, AbandonedSchema } from "../../../../gen/gantry/v1/group_pb.js";
import type { GroupState, OffsetsByQueue, Subscription } from "../../state/groups/groups.js";
import type { ShardState } from "../../state/shard-state.js";
import type { TopicState } from "../../state/topics.js";
import type { Clock } from "../../../common/util/clock.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { Needs } from "../parts.js";

const DAY_MS = 24 * 60 * 60 * 1000;
/**
 * Idle time is logged this many times within a limit. A restart loses the time since the last, so it only delays
 * expiry.
 */
const CHECKPOINTS_PER_LIMIT = 100;
const SCAN_FRESH_MS = 1000;
/** With very many groups the scan runs less often, so that it takes at most this share of the time. */
const SCAN_TIME_SHARE = 0.005;

type Deps = Needs<"state" | "journal" | "clock" | "logger">;

function unsettledIn(topic: TopicState, subscription: Subscription, queue: number): number {
  const { next, jumps } = topic.queue(queue);
  return subscription.queue(queue).unsettledBelow(next, jumps);
}

/** Forgets an absent member. A named member's unsettled messages are recorded as missed. */
function expire({ state, journal, clock, logger }: Deps, subscription: Subscription, why: string): void {
  const { group, member, isUnnamed } = subscription;
  const topic = state.topics.byId.get(group.topicId)!;
  const missed: OffsetsByQueue = {};
  let unsettled = 0;
  for (const queue of isUnnamed ? [] : topic.queues.keys()) {
    const count = unsettledIn(topic, subscription, queue);
    unsettled += count;
    const total = count + subscription.queue(queue).missed;
    if (total > 0) missed[queue] = total;
  }
  const change = PresenceChange.FORGOTTEN;
  journal.write([{ case: "presence", value: { groupId: group.id, member, change, missed, timeMs: clock.wallMs() } }]);
  if (!isUnnamed) logger.warn({ topic: topic.name, group: group.settings.name, member, unsettled }, why);
}

/** Forgets the broadcast members whose idle limit has passed, and logs how long the others have waited. */
export function enforceIdleLimits(deps: Deps): void {
  const timeMs = deps.clock.wallMs();
  for (const group of deps.state.groups.byId.values()) {
    let needsCheckpoint = false;
    for (const subscription of group.subscriptions.values()) {
      if (!subscription.isCountingIdleTime) continue;
      const { member, idleMs, idleLimitMs, countedAtMs } = subscription;
      const isIdle = subscription.isIdle(timeMs);
      if (isIdle && member !== "") expire(deps, subscription, "A member was away too long, and is forgotten");
      else if (idleMs < idleLimitMs)
        needsCheckpoint ||= isIdle || timeMs - countedAtMs >= idleLimitMs / CHECKPOINTS_PER_LIMIT;
    }
    if (needsCheckpoint)
      deps.journal.write([{ case: "groupDefined", value: { definition: group.definition, timeMs } }]);
  }
}

/** At the bound on remembered members, forgets one that is away: an unnamed one, or else the one that left first. */
export function makeRoomForMember(deps: Deps, topic: TopicState, group: GroupState): void {
  const byQueues = Math.floor(LIMITS.rememberedMemberQueuesPerGroup / topic.ownQueues.length);
  const limit = Math.max(LIMITS.membersPerGroup, Math.min(LIMITS.rememberedMembersPerGroup, byQueues));
  if (group.subscriptions.size < limit) return;
  const first = [...group.subscriptions.values()]
    .filter(({ present }) => !present)
    .reduce((a, b) => ((Number(b.isUnnamed) - Number(a.isUnnamed) || a.sinceMs - b.sinceMs) <= 0 ? a : b));
  expire(deps, first, "A group remembers too many members, so the one that left first is forgotten");
}

/** The subscriptions that have long had no consumer and still hold messages, largest first. */
export function abandonedIn(state: ShardState, groups: Iterable<GroupState>, nowMs: number): Abandoned[] {
  const found: { subscription: Subscription; messages: number }[] = [];
  for (const group of groups) {
    const topic = state.topics.byId.get(group.topicId);
    if (!topic) continue;
    const retentionMs = Number(topic.definition.settings!.retentionMs) || Infinity;
    const leftBeforeMs = nowMs - Math.min(Math.max(retentionMs, DAY_MS), 7 * DAY_MS);
    for (const subscription of group.subscriptions.values()) {
      const { present, isUnnamed, sinceMs } = subscription;
      if (present || isUnnamed || sinceMs > leftBeforeMs || subscription.isIdle(nowMs)) continue;
      let messages = 0;
      for (const queue of topic.queues.keys()) messages += unsettledIn(topic, subscription, queue);
      if (messages > 0) found.push({ subscription, messages });
    }
  }
  return found
    .sort((a, b) => b.messages - a.messages)
    .slice(0, LIMITS.abandonedListed)
    .map(({ subscription: { group, member, sinceMs }, messages }) =>
      create(AbandonedSchema, {
        topic: group.settings.topic,
        group: group.settings.name,
        member,
        sinceMs: BigInt(Math.floor(sinceMs)),
        messages: BigInt(messages),
      }),
    );
}

/** Caches `abandonedIn` for a shard's reports, which are requested far more often than the result changes. */
export class AbandonedScan {
  private found: Abandoned[] = [];
  private staleAtMs: number = -Infinity;

  of(state: ShardState, clock: Clock): Abandoned[] {
    const startMs = clock.monotonicMs();
    if (startMs < this.staleAtMs) return this.found;
    this.found = abandonedIn(state, state.groups.byId.values(), clock.wallMs());
    this.staleAtMs = startMs + Math.max(SCAN_FRESH_MS, (clock.monotonicMs() - startMs) / SCAN_TIME_SHARE);
    return this.found;
  }
}
