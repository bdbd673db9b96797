/** What a shard says of its topics and groups. */
import { create } from "@bufbuild/protobuf";
import { FailureState } from "../../gen/gantry/store/v1/records_pb.js";
import { type QueueMove, QueueMoveSchema } from "../../gen/gantry/v1/admin_pb.js";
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
} from "../../gen/gantry/v1/group_pb.js";
import type { Position } from "../../gen/gantry/v1/message_pb.js";
import { type TopicStatus, TopicStatusSchema } from "../../gen/gantry/v1/topic_pb.js";
import type { Subscription } from "../messaging/groups.js";
import { messagesBetween } from "../messaging/jumps.js";
import { isSequenced } from "../messaging/retry-policy.js";
import type { ShardState } from "../messaging/shard-state.js";
import type { TopicState } from "../messaging/topics.js";
import { memberIdOf } from "../model/ids.js";
import { LIMITS } from "../model/limits.js";
import type { OpenGroup } from "./definitions.js";
import type { Dispatcher } from "./dispatch/dispatcher.js";
import type { Memberships } from "./memberships.js";
import type { Needs } from "./parts.js";
import { checkOffsets, ownQueues, resolvePosition } from "./positions.js";

type Deps = Needs<"reader"> & { memberships: Pick<Memberships, "dispatcherOf"> };

const BLOCKERS_MAX = 1000;

export function describeTopic(state: ShardState, topic: TopicState): TopicStatus {
  let undecided = 0n;
  for (const { topicId } of state.transactions.all()) if (topicId === topic.id) undecided++;
  const queues = topic.ownQueues.map((queue) => {
    const { earliest, next, bytes, jumps } = topic.queue(queue);
    return {
      queue,
      shard: state.shard,
      earliestOffset: BigInt(earliest),
      nextOffset: BigInt(next),
      bytes: BigInt(bytes),
      messages: BigInt(messagesBetween(jumps, earliest, next)),
      jumps: jumps.map(({ start, end, cause, timeMs }) => ({
        fromOffset: BigInt(start),
        toOffset: BigInt(end),
        cause,
        timeMs: BigInt(timeMs),
      })),
    };
  });
  return create(TopicStatusSchema, { queues, undecided, delayed: BigInt(state.timers.pending(topic.id)) });
}

/** The lowest unsettled offset. Unlike the floor that retention keeps to, it counts redriven messages. */
function lowestUnsettled(subscription: Subscription, queue: number): number {
  const progress = subscription.queue(queue);
  let lowest = progress.floor;
  for (const offset of progress.failures.keys()) lowest = Math.min(lowest, offset);
  return lowest;
}

function backlogsOf(topic: TopicState, subscription: Subscription, dispatcher: Dispatcher | undefined): QueueBacklog[] {
  const inFlight = new Map<number, { all: number; failures: number }>();
  for (const { feed, failure } of dispatcher?.leased() ?? []) {
    const counts = inFlight.get(feed.queue) ?? { all: 0, failures: 0 };
    counts.all++;
    if (failure) counts.failures++;
    inFlight.set(feed.queue, counts);
  }
  return topic.ownQueues.map((queue) => {
    const progress = subscription.queue(queue);
    const { next, jumps } = topic.queue(queue);
    const leased = inFlight.get(queue) ?? { all: 0, failures: 0 };
    let ready = progress.unpassedBelow(next, jumps) - (leased.all - leased.failures);
    let retrying = 0;
    for (const { count } of progress.parked.values()) ready += count;
    for (const { state, offset, attempts } of progress.failures.values()) {
      if (state === FailureState.DEAD || dispatcher?.isLeasedFailure(queue, offset)) continue;
      if (attempts === 0) ready++;
      else retrying++;
    }
    return create(QueueBacklogSchema, {
      queue,
      member: subscription.member,
      offset: BigInt(lowestUnsettled(subscription, queue)),
      nextOffset: BigInt(next),
      ready: BigInt(Math.max(0, ready)),
      inFlight: BigInt(leased.all),
      retrying: BigInt(retrying),
      dead: BigInt(progress.dead),
      missed: BigInt(progress.missed),
      skipped: BigInt(progress.skipped),
      stalled: progress.stalled,
    });
  });
}

function addBlockers(
  status: GroupStatus,
  subscription: Subscription,
  backlog: QueueBacklog,
  dispatcher?: Dispatcher,
): void {
  const { group, member } = subscription;
  const { queue } = backlog;
  const { failures, parked } = subscription.queue(queue);
  const blocking = [...failures.values()].filter(
    ({ orderKey, attempts }) => attempts > 0 && isSequenced(group.settings, orderKey),
  );
  status.blockerCount += BigInt(blocking.length);
  const shown = blocking.sort((a, b) => a.offset - b.offset).slice(0, BLOCKERS_MAX - status.blockers.length);
  status.blockers.push(
    ...shown.map(({ offset, orderKey, attempts, error, state, retryAtMs }): Blocker => {
      const behindKey = (parked.get(orderKey)?.count ?? 0) + (dispatcher?.waitingBehind(queue, offset) ?? 0);
      return create(BlockerSchema, {
        queue,
        member,
        orderKey,
        attempts,
        error,
        offset: BigInt(offset),
        dead: state !== FailureState.RETRYING,
        retryAtMs: state === FailureState.RETRYING ? BigInt(Math.floor(retryAtMs)) : 0n,
        waiting: group.settings.order === Order.QUEUE ? backlog.ready : BigInt(behindKey),
      });
    }),
  );
}

function membersOf({ member, sinceMs }: Subscription, dispatcher: Dispatcher | undefined): Member[] {
  if (!dispatcher)
    return member === ""
      ? []
      : [create(MemberSchema, { id: member, name: member, sinceMs: BigInt(Math.floor(sinceMs)) })];
  return dispatcher.roster.members.map(({ options: { id, name }, joinedAtMs, leases }) =>
    create(MemberSchema, {
      id: memberIdOf(id),
      name,
      connected: true,
      sinceMs: BigInt(Math.floor(joinedAtMs)),
      inFlight: BigInt(leases.size),
    }),
  );
}

export async function describeGroup({ reader, memberships }: Deps, { topic, group }: OpenGroup): Promise<GroupStatus> {
  const status = create(GroupStatusSchema);
  for (const subscription of group.subscriptions.values()) {
    const dispatcher = memberships.dispatcherOf(subscription);
    status.members.push(...membersOf(subscription, dispatcher));
    if (status.queues.length >= LIMITS.queuesPerTopic) continue;
    for (const backlog of backlogsOf(topic, subscription, dispatcher)) {
      status.queues.push(backlog);
      addBlockers(status, subscription, backlog, dispatcher);
    }
  }
  for (const backlog of status.queues) {
    const timeMs =
      backlog.offset < backlog.nextOffset ? await reader.timeAt(topic, backlog.queue, Number(backlog.offset)) : 0;
    backlog.oldestStoredAtMs = timeMs === Infinity ? 0n : BigInt(timeMs);
  }
  return status;
}

export async function previewSeek(
  { reader }: Deps,
  { topic, group }: OpenGroup,
  to: Position,
  queues: readonly number[],
): Promise<QueueMove[]> {
  const targets = await resolvePosition(reader, topic, ownQueues(topic, queues), to);
  if (to.place.case === "offsets") checkOffsets(topic, targets);
  const subscriptions = [...group.subscriptions.values()];
  return [...targets].map(([queue, target]) => {
    const lowest = subscriptions.map((subscription) => lowestUnsettled(subscription, queue));
    const from = lowest.length > 0 ? Math.min(...lowest) : (group.starts[queue] ?? 0);
    return create(QueueMoveSchema, { queue, fromOffset: BigInt(from), toOffset: BigInt(target) });
  });
}
