import { Outcome } from "../../../../gen/gantry/v1/transaction_pb.js";
import type { GroupState } from "../../state/groups/groups.js";
import type { Event } from "../../state/records/records.js";
import type { Run } from "../../state/records/run.js";
import type { ShardState } from "../../state/shard-state.js";
import type { TopicState } from "../../state/topics.js";
import { Histogram } from "../../../common/util/histogram.js";

const STEPS = {
  [Outcome.UNSPECIFIED]: "prepared",
  [Outcome.COMMIT]: "committed",
  [Outcome.ROLLBACK]: "rolledBack",
} as const;

export class TopicCounts {
  /** Messages that took an offset, and their bytes. */
  enqueued: number = 0;
  enqueuedBytes: number = 0;
  prepared: number = 0;
  committed: number = 0;
  rolledBack: number = 0;
  cancelled: number = 0;
  replies: number = 0;
  requestTimeouts: number = 0;
  /** Right now. */
  waitingRequests: number = 0;
}

export class GroupCounts {
  acknowledged: number = 0;
  failed: number = 0;
  deferred: number = 0;
  deadLettered: number = 0;
  /** Messages that were sent with acknowledgements. */
  emitted: number = 0;
}

/** What a shard has done since this leader took over. A topic's or group's counts are dropped with it. */
export class Counters {
  /** From a batch's arrival to its answer. */
  readonly sends: Histogram = new Histogram();
  private readonly topics: WeakMap<TopicState, TopicCounts> = new WeakMap();
  private readonly groups: WeakMap<GroupState, GroupCounts> = new WeakMap();

  constructor(private readonly state: Pick<ShardState, "topics" | "groups">) {}

  countRun({ topicId, count, record }: Run): void {
    const counts = this.ofTopic(this.state.topics.byId.get(topicId)!);
    counts.enqueued += count;
    counts.enqueuedBytes += record.length;
  }

  countEvent({ case: kind, value }: Event): void {
    if (kind === "transactionStep" && value.outcome !== Outcome.UNKNOWN) {
      const topic = this.state.topics.byId.get(value.topicId);
      if (topic) this.ofTopic(topic)[STEPS[value.outcome]]++;
    } else if (kind === "delayCancelled") {
      const topic = this.state.topics.byId.get(value.topicId);
      if (topic) this.ofTopic(topic).cancelled++;
    } else if (kind === "deadLetter") {
      const group = this.state.groups.byId.get(value.groupId);
      if (group) this.ofGroup(group).deadLettered++;
    }
  }

  ofTopic(topic: TopicState): TopicCounts {
    return this.topics.get(topic) ?? this.topics.set(topic, new TopicCounts()).get(topic)!;
  }

  ofGroup(group: GroupState): GroupCounts {
    return this.groups.get(group) ?? this.groups.set(group, new GroupCounts()).get(group)!;
  }
}
