/** Answers questions about offsets, and takes commits. */
import type { DescribeQueueResponse } from "../../../../../gen/gantry/peer/v1/offsets_pb.js";
import { groupNotFound } from "../../../../common/model/names.js";
import { TIME_MS_MAX } from "../../../api/checks.js";
import { groupOfRetryTopic } from "../names.js";
import type { Request } from "../request.js";
import type { Answer } from "../service.js";
import { RESPONSE } from "../wire/codes.js";
import type { ClientGroup } from "./client-group.js";
import type { Clients } from "./clients.js";
import { type ConsumerContext, throughFailover } from "./context.js";
import { type GroupStart, isYoung } from "./group-start.js";
import { clamped, whole } from "./input.js";
import type { Subscription } from "./subscription.js";

/** Clients wait 3 s for most answers. They do not wait for a commit, and never repeat their last one. */
const FAILOVER_MS = { question: 2500, start: 10_000, commit: 10_000 };
const NO_OFFSET: Answer = { code: RESPONSE.notFound, remark: "The group has no offset in this queue yet." };

type QueueFacts = Omit<DescribeQueueResponse, "$typeName">;
const RETRY_QUEUE: QueueFacts = { earliest: 0, end: 0, offsetAtTime: 0, oldestStoredAtMs: 0 };

export class OffsetRequests {
  constructor(
    private readonly context: ConsumerContext,
    private readonly clients: Clients,
  ) {}

  /** Java 4.9 takes any error for "no offset", and would skip the backlog. So the router answers no failure of this. */
  async committed(request: Request): Promise<Answer> {
    const group = this.clients.group(request);
    const topic = request.text("topic");
    if (groupOfRetryTopic(topic) !== undefined) return { fields: { offset: group.retries.restart(request.principal) } };
    const subscription = group.subscription(request, topic);
    return throughFailover(this.context, FAILOVER_MS.start, () => this.startOf(request, subscription));
  }

  async commit(request: Request): Promise<Answer> {
    const group = this.clients.group(request);
    const topic = request.text("topic");
    const offset = whole(request, "commitOffset");
    const commit =
      groupOfRetryTopic(topic) === undefined
        ? this.commitQueue(request, group, group.subscription(request, topic), offset)
        : group.retries.commit(request.principal, offset);
    group.noteCommit(commit);
    await commit;
    return {};
  }

  async offsetAtTime(request: Request): Promise<Answer> {
    const timeMs = clamped(request, "timestamp", 0, TIME_MS_MAX);
    // The upper boundary is the last message that was stored at the time or before it.
    const isUpper = request.fields.boundaryType?.toUpperCase() === "UPPER";
    const { earliest, offsetAtTime } = await this.describe(request, isUpper ? timeMs + 1 : timeMs);
    for (const start of this.startsOn(request)) start.askedForTime(timeMs);
    return { fields: { offset: isUpper ? Math.max(earliest, offsetAtTime - 1) : offsetAtTime } };
  }

  async end(request: Request): Promise<Answer> {
    const { end } = await this.describe(request);
    for (const start of this.startsOn(request)) start.askedForEnd(whole(request, "queueId"), end);
    return { fields: { offset: end } };
  }

  async earliest(request: Request): Promise<Answer> {
    return { fields: { offset: (await this.describe(request)).earliest } };
  }

  async oldestTime(request: Request): Promise<Answer> {
    return { fields: { timestamp: (await this.describe(request)).oldestStoredAtMs || -1 } };
  }

  private async startOf(request: Request, subscription: Subscription): Promise<Answer> {
    const { principal } = request;
    const { name, start } = subscription;
    const queue = whole(request, "queueId");
    subscription.usesOffsets = true;
    if (!subscription.groupExists(principal)) {
      subscription.forgetGroup();
      // Otherwise the first pull creates the group, once it has shown the filter and the start.
      if (subscription.filter && start.isKnown) await subscription.ensureGroup(principal);
      else if (start.kind !== "time" && (await isYoung(this.context, principal, name.topic)))
        return { fields: { offset: 0 } };
      else return (start.toldNoOffset(), NO_OFFSET);
    }
    const offset = await this.context.api.offsets.startOf(principal, name, queue);
    Object.assign(subscription.position(queue), { committed: offset, isStale: false });
    return { fields: { offset } };
  }

  private async commitQueue(
    request: Request,
    group: ClientGroup,
    subscription: Subscription,
    offset: number,
  ): Promise<void> {
    const { principal } = request;
    const { name } = subscription;
    const queue = whole(request, "queueId");
    const isPush = group.description?.isPush ?? subscription.seemsPush;
    const exists = subscription.groupExists(principal);
    // A push consumer's group has been deleted, and its offset with it.
    if (!exists && isPush !== false) throw groupNotFound(name.topic, name.group);
    subscription.usesOffsets = true;
    const position = subscription.position(queue);
    const { isStale, abandoned } = position;
    if (isStale || (abandoned && offset > abandoned.from && offset <= abandoned.through)) return;
    // A backward commit of a push consumer is from the queue's former owner, and is ignored. That of a pull consumer
    // rewinds the group, but only if the offset is also behind that client's own last commit.
    const goesBack =
      position.committed === undefined ? offset >= (position.firstPull ?? 0) : offset < position.committed;
    const commit = { queue, offset, isPush: isPush === true, mayRewind: isPush === false && goesBack };
    position.committed = offset;
    await throughFailover(this.context, FAILOVER_MS.commit, async (): Promise<void> => {
      if (!exists) await subscription.ensureGroup(principal);
      await this.context.api.offsets.commit(principal, name, commit);
    });
  }

  private async describe(request: Request, timeMs?: number): Promise<QueueFacts> {
    const clientTopic = request.text("topic");
    if (groupOfRetryTopic(clientTopic) !== undefined) return RETRY_QUEUE;
    const [topic, queue] = [request.topicOf(clientTopic), whole(request, "queueId")];
    return throughFailover(this.context, FAILOVER_MS.question, () =>
      this.context.api.offsets.describeQueue(request.principal, topic, queue, timeMs),
    );
  }

  /** A question about offsets names no group, so it may concern any of the connection's subscriptions to the topic. */
  private startsOn(request: Request): GroupStart[] {
    return [...this.clients.groupsOf(request.peer)]
      .flatMap(({ subscriptions }) => [...subscriptions.values()])
      .flatMap(({ clientTopic, start }) => (clientTopic === request.fields.topic ? start : []));
  }
}
