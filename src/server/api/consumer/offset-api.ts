/** Consuming for fronts whose clients keep their own place in each queue, and divide the queues among themselves. */
import { create, type DescMessage, type DescMethodUnary, type MessageShape } from "@bufbuild/protobuf";
import {
  type AnnounceResponse,
  type DescribeQueueResponse,
  type Fetched,
  FetchRequestSchema,
  Offsets,
  type QueueRead,
  QueueReadSchema,
  ReadQueueRequestSchema,
} from "../../../../gen/gantry/peer/v1/offsets_pb.js";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { Group } from "../../../../gen/gantry/v1/group_pb.js";
import { type Filter, PositionSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { askEach, requireShard, shardsOf } from "../../../cluster/routing/shard-lookup.js";
import { LIMITS } from "../../../common/model/limits.js";
import { checkName } from "../../../common/model/names.js";
import type { GroupRef, ShardApi } from "../../../common/model/shard-api.js";
import type { Principal } from "../access/access.js";
import { ensureGroup } from "../admin/ensure-group.js";
import { checkGroup, checkSubscription } from "../admin/group-settings.js";
import { checkFormat, checkQueue } from "../checks.js";
import type { ApiContext } from "../context.js";
import { publishGroup } from "../publish.js";

export interface GroupName {
  readonly topic: string;
  readonly group: string;
}

export type QueueReadInit = Omit<QueueRead, "$typeName">;
type Fields<Method extends keyof typeof Offsets.method> = Omit<
  MessageShape<(typeof Offsets.method)[Method]["input"]>,
  "$typeName" | "group" | "groupName"
>;

/** `runs` has the messages as they are stored. A caller that is done with them may `releaseBuffer` each, once. */
export interface FetchedMessages extends Omit<Fetched, "$typeName"> {
  readonly shard: number;
}

function messagesOf(shard: ShardApi, { runs, next, earliest, end, isMoved }: Fetched): FetchedMessages {
  return { shard: shard.id, runs, next, earliest, end, isMoved };
}

/** The caller must check that offsets and times are whole numbers from 0. This class checks queues. */
export class OffsetApi {
  constructor(private readonly context: ApiContext) {}

  /** Undefined if the group does not exist. */
  settings(principal: Principal, name: GroupName): Group | undefined {
    return this.context.directory.group(this.topicFor(principal, name).id, name.group)?.settings;
  }

  /** Creates the group if it is new, and otherwise refuses another filter or mode than it has. */
  async ensureGroup(principal: Principal, wanted: Group): Promise<void> {
    this.check(principal, { topic: wanted.topic, group: wanted.name });
    const asked = checkGroup(wanted);
    const ensured = await ensureGroup(this.context, principal, asked);
    if (ensured.created) await publishGroup(this.context, ensured);
    checkSubscription(ensured.group.settings!, { ...asked, order: ensured.group.settings!.order });
  }

  /** Raises the group's attempts to `to`, unless they have been changed from `from`. */
  async raiseAttempts(principal: Principal, name: GroupName, from: number, to: number): Promise<void> {
    const { group } = this.groupFor(principal, name);
    if (group.settings!.maxAttempts !== from || to <= from) return;
    const settings = { ...group.settings!, maxAttempts: Math.min(to, LIMITS.attempts) };
    const ref = await this.context.directory.updateGroup(group, settings);
    if (ref) await publishGroup(this.context, ref);
  }

  /** Whether the topic still has its first messages, none from before `sinceMs`, and at most `bytesMax` in all. */
  async isYoung(principal: Principal, topicName: string, sinceMs: number, bytesMax: number): Promise<boolean> {
    const topic = this.topicFor(principal, { topic: topicName });
    const since = create(PositionSchema, { place: { case: "timeMs", value: BigInt(Math.floor(sinceMs)) } });
    const sizes = await askEach(this.context.shards, shardsOf(topic), async (shard: ShardApi): Promise<number> => {
      const [offsets, { queues }] = await Promise.all([shard.findOffsets(topic, since), shard.describeTopic(topic)]);
      const isWhole = [...offsets.values()].every((offset) => offset === 0);
      return isWhole ? queues.reduce((sum, { bytes }) => sum + Number(bytes), 0) : Infinity;
    });
    return sizes.reduce((sum, bytes) => sum + bytes, 0) <= bytesMax;
  }

  async fetch(
    principal: Principal,
    name: GroupName,
    read: QueueReadInit,
    commit: number,
    isPush: boolean,
  ): Promise<FetchedMessages> {
    const ref = this.groupFor(principal, name);
    const shard = this.shardOf(ref.topic, read.queue);
    const { fetched } = await shard.administer(Offsets.method.fetch, ref, {
      $typeName: FetchRequestSchema.typeName,
      group: name.group,
      read: { $typeName: QueueReadSchema.typeName, ...read },
      commit,
      isPush,
    });
    // The right may have ended during the wait.
    this.check(principal, name);
    return messagesOf(shard, fetched!);
  }

  /** Like `fetch`, without a group. */
  async read(principal: Principal, topicName: string, read: QueueReadInit, filter: Filter): Promise<FetchedMessages> {
    const topic = this.topicFor(principal, { topic: topicName });
    const shard = this.shardOf(topic, read.queue);
    const { fetched } = await shard.administer(
      Offsets.method.readQueue,
      { topic },
      { $typeName: ReadQueueRequestSchema.typeName, read: { $typeName: QueueReadSchema.typeName, ...read }, filter },
    );
    this.check(principal, { topic: topicName });
    return messagesOf(shard, fetched!);
  }

  async describeQueue(
    principal: Principal,
    topicName: string,
    queue: number,
    timeMs?: number,
  ): Promise<DescribeQueueResponse> {
    const topic = this.topicFor(principal, { topic: topicName }, "inspect");
    return this.call(Offsets.method.describeQueue, { topic }, queue, { queue, timeMs });
  }

  async commit(principal: Principal, name: GroupName, commit: Fields<"commit">): Promise<void> {
    await this.call(Offsets.method.commit, this.groupFor(principal, name), commit.queue, commit);
  }

  /** Where a consumer starts in one queue. */
  async startOf(principal: Principal, name: GroupName, queue: number): Promise<number> {
    return (await this.call(Offsets.method.getStart, this.groupFor(principal, name), queue, { queue })).offset;
  }

  async sendBack(principal: Principal, name: GroupName, failed: Fields<"sendBack">): Promise<void> {
    await this.call(Offsets.method.sendBack, this.groupFor(principal, name), failed.queue, failed);
  }

  /** Returns one entry for each shard: the queues that it was asked to lock, and those that the client then holds. */
  lock(principal: Principal, name: GroupName, lock: Fields<"lock">): { queues: number[]; held: Promise<number[]> }[] {
    const topic = this.topicFor(principal, name);
    for (const queue of lock.queues) checkQueue("queue", topic, queue);
    const ask = async (queues: number[]): Promise<number[]> =>
      (await this.call(Offsets.method.lock, { topic }, queues[0]!, { ...lock, groupName: name.group, queues })).queues;
    return shardsOf(topic, lock.queues).map((id: number) => {
      const queues = lock.queues.filter((queue: number): boolean => topic.queueShards[queue] === id);
      return { queues, held: ask(queues) };
    });
  }

  /** Reports a group's clients to the shard of queue 0, which keeps the list. The caller has checked each client's right. */
  async announce({ topic, group }: GroupName, announcement: Fields<"announce">): Promise<AnnounceResponse> {
    const subject = { topic: this.context.resolver.topic(topic) };
    return this.call(Offsets.method.announce, subject, 0, { ...announcement, groupName: group });
  }

  private call<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    subject: GroupRef | { readonly topic: TopicDefinition },
    queue: number,
    request: Parameters<typeof create<Input>>[1],
  ): Promise<MessageShape<Output>> {
    return this.shardOf(subject.topic, queue).administer(method, subject, create(method.input, request));
  }

  private shardOf(topic: TopicDefinition, queue: number): ShardApi {
    checkQueue("queue", topic, queue);
    return requireShard(this.context.shards, topic.queueShards[queue]!);
  }

  private check(principal: Principal, name: Partial<GroupName>, right: "consume" | "inspect" = "consume"): void {
    const { access, directory } = this.context;
    access.check(principal, right, name);
    checkFormat(directory, "A consumer that commits offsets");
  }

  private topicFor(
    principal: Principal,
    name: Partial<GroupName> & { topic: string },
    right?: "consume" | "inspect",
  ): TopicDefinition {
    this.check(principal, name, right);
    if (name.group !== undefined) checkName("group", name.group);
    return this.context.resolver.topic(name.topic);
  }

  private groupFor(principal: Principal, name: GroupName): GroupRef {
    this.check(principal, name);
    return this.context.resolver.group(name.topic, name.group);
  }
}
