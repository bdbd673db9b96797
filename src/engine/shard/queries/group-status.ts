/** What a shard says of one group: its backlog, its members, and what blocks it. */
import { create } from "@bufbuild/protobuf";
import { type Failure, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import {
  type Blocker,
  BlockerSchema,
  type GroupStatus,
  GroupStatusSchema,
  type Member,
  MemberSchema,
  Order,
  type QueueBacklog,
  QueueBacklogSchema,
} from "../../../../gen/gantry/v1/group_pb.js";
import type { GroupState, Subscription } from "../../state/groups/groups.js";
import { isSequenced, isUntried } from "../../state/groups/retry-policy.js";
import type { TopicState } from "../../state/topics.js";
import { addBacklog } from "../../../common/model/reports/backlog-rows.js";
import { memberIdOf } from "../../../common/model/ids.js";
import { LIMITS } from "../../../common/model/limits.js";
import { worstBlockers } from "../../../common/model/reports/digests.js";
import { abandonedIn } from "../retention/absences.js";
import type { OpenGroup } from "../definitions.js";
import { type Damage, DAMAGE_ERROR } from "../delivery/dispatch/damage-holds.js";
import type { DispatchView, LeasedCounts } from "../delivery/dispatch/dispatch-view.js";
import { blockingFailures, KeyCounts, ROWS_AT_ONCE } from "./key-counts.js";
import type { GroupLimits } from "../delivery/flow/group-limits.js";
import type { Memberships } from "../delivery/memberships.js";
import type { FetchedRange } from "../offsets/offset-progress.js";
import type { Needs } from "../parts.js";

export type GroupStatusDeps = Needs<"state" | "reader" | "clock" | "background" | "counters"> & {
  memberships: Pick<Memberships, "dispatcherOf" | "damageOf" | "offsets">;
  limits: Pick<GroupLimits, "reached">;
};

const BLOCKERS_MAX = 1000;

/** Takes a group's blockers one by one. Once it returns false, it gets only the worst of the queue's other ones. */
type BlockerSink = (blocker: Blocker) => boolean;

/** One subscription, as it is in one tick. */
interface View {
  readonly takeBlocker: BlockerSink;
  readonly topic: TopicState;
  readonly subscription: Subscription;
  readonly dispatcher: DispatchView | undefined;
  readonly leased: ReadonlyMap<number, LeasedCounts> | undefined;
  /** What members that commit offsets have in flight, by queue. */
  readonly fetched: ReadonlyMap<number, FetchedRange> | undefined;
  readonly keys: KeyCounts;
  readonly damage: readonly Damage[];
}

/** How many messages wait behind each failure that blocks an order key. */
function waitingByFailure(
  { subscription, dispatcher, keys }: View,
  queue: number,
  leased?: LeasedCounts,
): Map<Failure, number> {
  const { parked, failures } = subscription.queue(queue);
  const blocking = blockingFailures(subscription, queue);
  const waiting = new Map<Failure, number>();
  for (const [key, failure] of blocking) {
    const range = parked.get(key);
    const unparked = keys.unparkedBehind(subscription, queue, failure);
    // Messages in memory come before a parked range. With no such range, the count in the log includes them.
    const count = range
      ? (dispatcher?.waitingBehind(queue, failure.offset) ?? 0) + keys.parked(subscription, queue, range) + unparked
      : unparked;
    waiting.set(failure, Math.max(0, count - (leased?.behindRetry.get(key) ?? 0)));
  }
  for (const failure of failures.values()) {
    const ahead = blocking.get(failure.orderKey);
    if (isUntried(failure) && ahead && ahead.offset < failure.offset) waiting.set(ahead, waiting.get(ahead)! + 1);
  }
  return waiting;
}

/** In queue order, every message waits for the first failure, except redriven messages that are ahead of it. */
function waitingInQueue({ subscription, dispatcher }: View, queue: number, first: Failure, waiting: number): number {
  const ahead = [...subscription.queue(queue).failures.keys()].filter(
    (offset) => offset < first.offset && !dispatcher?.isLeasedFailure(queue, offset),
  );
  return waiting - ahead.length;
}

function worseFailure(a: Failure, b: Failure): Failure {
  const isDead = ({ state }: Failure): number => Number(state !== FailureState.RETRYING);
  return (isDead(b) - isDead(a) || Number(a.deferred) - Number(b.deferred) || b.attempts - a.attempts) > 0 ? b : a;
}

/** Adds the queue's blockers to the status, and returns how many of its `waiting` messages they hold up. */
function addBlockers(status: GroupStatus, view: View, queue: number, waiting: number, leased?: LeasedCounts): number {
  const { group, member } = view.subscription;
  const blocking = [...view.subscription.queue(queue).failures.values()].filter(
    (failure) => !isUntried(failure) && isSequenced(group.settings, failure.orderKey),
  );
  if (blocking.length === 0) return 0;
  blocking.sort((a, b) => a.offset - b.offset);
  const behind =
    group.settings.order === Order.QUEUE
      ? new Map([[blocking[0]!, waitingInQueue(view, queue, blocking[0]!, waiting)]])
      : waitingByFailure(view, queue, leased);
  status.blockerCount += BigInt(blocking.length);
  const blockerOf = (failure: Failure): Blocker => {
    const { offset, orderKey, attempts, error, state, retryAtMs, deferred } = failure;
    return create(BlockerSchema, {
      queue,
      member,
      orderKey,
      attempts,
      error,
      deferred,
      offset: BigInt(offset),
      dead: state !== FailureState.RETRYING,
      retryAtMs: state === FailureState.RETRYING ? BigInt(Math.floor(retryAtMs)) : 0n,
      waiting: BigInt(behind.get(failure) ?? 0),
      running: view.dispatcher?.isLeasedFailure(queue, offset),
    });
  };
  const rest = blocking.slice(blocking.findIndex((failure) => !view.takeBlocker(blockerOf(failure))) + 1 || Infinity);
  if (rest.length > 0) view.takeBlocker(blockerOf(rest.reduce(worseFailure)));
  return Math.min(
    waiting,
    [...behind.values()].reduce((sum, count) => sum + count, 0),
  );
}

/** Adds the queue's damaged messages to the blockers, and returns how many messages they are known to hold up. */
function addDamage(status: GroupStatus, { topic, subscription, damage, takeBlocker }: View, queue: number): number {
  const progress = subscription.queue(queue);
  const { next, jumps } = topic.queue(queue);
  let blocked = 0;
  for (const { key, start } of damage.filter((one) => one.queue === queue)) {
    const waiting = key
      ? (progress.parked.get(key)?.count ?? 0)
      : progress.unpassedBelow(next, jumps) - (start - progress.passed.countBelow(start));
    blocked += Math.max(0, waiting);
    status.blockerCount++;
    const place = { queue, member: subscription.member, orderKey: key ?? "", offset: BigInt(start) };
    const blocker = { ...place, damaged: true, error: DAMAGE_ERROR, waiting: BigInt(Math.max(0, waiting)) };
    takeBlocker(create(BlockerSchema, blocker));
  }
  return blocked;
}

function backlogOf(status: GroupStatus, view: View, queue: number, leased: LeasedCounts | undefined): QueueBacklog {
  const { topic, subscription, dispatcher, keys } = view;
  const progress = subscription.queue(queue);
  const { next, jumps } = topic.queue(queue);
  const fetched = view.fetched?.get(queue)?.count ?? 0;
  let waiting = progress.unpassedBelow(next, jumps) - fetched - (leased ? leased.all - leased.failures : 0);
  let deferred = progress.spilled.count((page) => page.deferred);
  let retrying = progress.spilled.count(({ untried }) => !untried) - deferred;
  waiting += progress.spilled.count(({ untried }) => untried);
  for (const parked of progress.parked.values()) {
    waiting += keys.parked(subscription, queue, parked);
  }
  for (const failure of progress.failures.values()) {
    if (failure.state === FailureState.DEAD || dispatcher?.isLeasedFailure(queue, failure.offset)) continue;
    if (isUntried(failure)) waiting++;
    else if (failure.deferred) deferred++;
    else retrying++;
  }
  waiting = Math.max(0, waiting);
  const behindDamage = view.damage.length > 0 ? addDamage(status, view, queue) : 0;
  const behindFailures = progress.failures.size > 0 ? addBlockers(status, view, queue, waiting, leased) : 0;
  const blocked = Math.min(waiting, behindDamage + behindFailures);
  return create(QueueBacklogSchema, {
    queue,
    member: subscription.member,
    offset: BigInt(progress.lowestUnsettled),
    nextOffset: BigInt(next),
    ready: BigInt(waiting - blocked),
    blocked: BigInt(blocked),
    inFlight: BigInt((leased?.all ?? 0) + fetched),
    retrying: BigInt(retrying),
    deferred: BigInt(deferred),
    dead: BigInt(progress.dead),
    missed: BigInt(progress.missed + keys.cutFromParked(subscription, queue)),
    skipped: BigInt(progress.skipped),
    expired: BigInt(progress.expired),
    stalled: progress.stalled,
  });
}

function membersOf({ subscription: { member, sinceMs }, dispatcher, fetched }: View): Member[] {
  if (!dispatcher)
    return member === ""
      ? []
      : [create(MemberSchema, { id: member, name: member, sinceMs: BigInt(Math.floor(sinceMs)) })];
  const fetchedBy = new Map<string, number>();
  for (const { member: id, count } of fetched?.values() ?? []) fetchedBy.set(id, (fetchedBy.get(id) ?? 0) + count);
  return dispatcher.members.map(({ options: { id, name, retriesOnly = false }, joinedAtMs, leases }) =>
    create(MemberSchema, {
      id: memberIdOf(id),
      name,
      connected: true,
      commitsOffsets: retriesOnly,
      sinceMs: BigInt(Math.floor(joinedAtMs)),
      inFlight: BigInt(leases.size + (fetchedBy.get(memberIdOf(id)) ?? 0)),
    }),
  );
}

/** The dead letters and missed messages of members that have no rows of their own. */
function leftBehind(topic: TopicState, group: GroupState, hidden: readonly Subscription[]): QueueBacklog[] {
  if (!group.isBroadcast) return [];
  return topic.ownQueues.flatMap((queue) => {
    const dead = hidden.reduce((sum, one) => sum + one.queue(queue).dead, group.formerDead[queue] ?? 0);
    const missed = group.formerMissed[queue] ?? 0;
    if (dead + missed === 0) return [];
    const next = BigInt(topic.queue(queue).next);
    return create(QueueBacklogSchema, {
      queue,
      offset: next,
      nextOffset: next,
      dead: BigInt(dead),
      missed: BigInt(missed),
    });
  });
}

/** With a `sink`, the blockers go there instead of into the status. */
export async function describeGroup(
  deps: GroupStatusDeps,
  { topic, group }: OpenGroup,
  sink?: BlockerSink,
): Promise<GroupStatus> {
  const { state, reader, memberships, clock, background } = deps;
  const status = create(GroupStatusSchema, { abandoned: abandonedIn(state, [group], clock.wallMs()) });
  status.limitReached = deps.limits.reached(group);
  // An unnamed member that is away has most likely ended for good, and no other consumer can work off its backlog.
  const isHidden = ({ isUnnamed, present }: Subscription): boolean => isUnnamed && !present;
  const subscriptions = [...group.subscriptions.values()];
  const shown = subscriptions.filter((one) => !isHidden(one));
  const former = leftBehind(topic, group, subscriptions.filter(isHidden));
  const folds = shown.length * topic.ownQueues.length + former.length > LIMITS.queuesPerTopic;
  const folded = new Map<number, QueueBacklog>();
  const add = (row: QueueBacklog): void => (folds ? addBacklog(folded, row) : void status.queues.push(row));
  // Findings are drawn from the listed blockers, so the worst must be among them however many there are.
  let worstOfRest: Blocker[] = [];
  const listBlocker: BlockerSink = (blocker) => {
    const hasRoom = status.blockers.length < BLOCKERS_MAX;
    if (hasRoom) status.blockers.push(blocker);
    else worstOfRest = worstBlockers([...worstOfRest, blocker]);
    return hasRoom;
  };
  const takeBlocker = sink ?? listBlocker;
  const keys = new KeyCounts(deps, topic);
  const viewOf = (subscription: Subscription): View => {
    const damage = memberships.damageOf(subscription)?.list() ?? [];
    const dispatcher = memberships.dispatcherOf(subscription)?.view;
    const fetched = memberships.offsets.get(subscription)?.ranges();
    return { topic, subscription, keys, damage, takeBlocker, dispatcher, fetched, leased: dispatcher?.leasedByQueue() };
  };
  let rows = 0;
  for (const subscription of shown) {
    if (group.settings.order === Order.KEY) await keys.refresh(subscription);
    let view = viewOf(subscription);
    status.members.push(...membersOf(view));
    for (const queue of topic.ownQueues) {
      if (rows >= ROWS_AT_ONCE) {
        rows = 0;
        await background.yieldTurn();
        view = viewOf(subscription);
      }
      add(backlogOf(status, view, queue, view.leased?.get(queue)));
      rows += 1 + subscription.queue(queue).heldCount;
    }
  }
  // After the rows, so that a message which has left them is counted here.
  status.emitted = BigInt(deps.counters.ofGroup(group).emitted);
  status.outbox = BigInt(state.outbox.messagesByGroup.get(group.id) ?? 0);
  if (worstOfRest.length > 0) {
    const displaced = status.blockers.splice(-worstOfRest.length);
    status.blockers.push(...worstBlockers([...displaced, ...worstOfRest]).slice(0, displaced.length));
  }
  former.forEach(add);
  if (folds) status.queues = [...folded.values()];
  for (const backlog of status.queues) {
    const timeMs =
      backlog.offset < backlog.nextOffset ? await reader.timeAt(topic, backlog.queue, Number(backlog.offset)) : 0;
    backlog.oldestStoredAtMs = timeMs === Infinity ? 0n : BigInt(timeMs);
  }
  return status;
}
