/** What a leader knows of its shard, for monitoring. It waits for no commit, so it works while replication is stuck. */
import type { Group, GroupStatus } from "../../../../gen/gantry/v1/group_pb.js";
import type { TopicStatus } from "../../../../gen/gantry/v1/topic_pb.js";
import { isParked, isUnchecked } from "../../state/transactions.js";
import type { Histogram } from "../../../common/util/histogram.js";
import { describeGroup, type GroupStatusDeps } from "./group-status.js";
import type { Needs } from "../parts.js";
import { describeTopic } from "./reports.js";
import type { GroupCounts, TopicCounts } from "./counters.js";

/** The most topics, and the most groups, that one shard gives figures for: each adds series to the monitoring system. */
export const MEASURED_MAX = 1000;

export interface TopicMeasures {
  readonly topic: string;
  readonly counts: TopicCounts;
  readonly status: TopicStatus;
}

export interface GroupMeasures {
  readonly topic: string;
  readonly group: string;
  readonly counts: GroupCounts;
  readonly status: GroupStatus;
  /** Only from the shard that runs the group's limiter, so that a sum over shards is right. */
  readonly limits: Pick<Group, "rateLimit" | "maxInFlight"> | undefined;
}

export interface ShardMeasures {
  readonly sends: Histogram;
  readonly parked: number;
  readonly unchecked: number;
  readonly outbox: { readonly messages: number; readonly ageMs: number };
  readonly topics: TopicMeasures[];
  readonly groups: GroupMeasures[];
  /** The topics and groups past the limit: the newest. */
  readonly omitted: number;
}

export async function measureShard(deps: Needs<"counters" | "clock"> & GroupStatusDeps): Promise<ShardMeasures> {
  const { state, counters } = deps;
  const beyond = (count: number): number => Math.max(0, count - MEASURED_MAX);
  const topics = [...state.topics.byId.values()]
    .slice(0, MEASURED_MAX)
    .map((topic) => ({ topic: topic.name, counts: counters.ofTopic(topic), status: describeTopic(state, topic) }));
  const groups: GroupMeasures[] = [];
  const endSlice = deps.background.slicer();
  for (const group of [...state.groups.byId.values()].slice(0, MEASURED_MAX)) {
    const topic = state.topics.byId.get(group.topicId);
    if (!topic) continue;
    const status = await describeGroup(deps, { topic, group });
    const limits = topic.definition.queueShards[0] === state.shard ? group.settings : undefined;
    groups.push({ topic: topic.name, group: group.settings.name, counts: counters.ofGroup(group), status, limits });
    await endSlice();
  }
  const undecided = [...state.transactions.all()];
  const nowMs = deps.clock.wallMs();
  const parked = undecided.filter(isParked).length;
  const unchecked = undecided.filter((one): boolean => isUnchecked(one, nowMs)).length;
  const omitted = beyond(state.topics.byId.size) + beyond(state.groups.byId.size);
  const outbox = { messages: 0, ageMs: 0 };
  for (const messages of state.outbox.messagesByGroup.values()) outbox.messages += messages;
  for (const { batches } of state.outbox.lanes.values())
    outbox.ageMs = Math.max(outbox.ageMs, nowMs - batches.at(0)!.timeMs);
  return { sends: counters.sends, parked, unchecked, outbox, topics, groups, omitted };
}
