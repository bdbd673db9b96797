import { create } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type {
  AckRequest,
  DeferRequest,
  ExtendRequest,
  NackRequest,
  PullRequest,
  ReadRequest,
  ReleaseRequest,
  Settlement as SettlementRequest,
} from "../../../../gen/gantry/v1/consumer_pb.js";
import { type Group, GroupSchema, Mode } from "../../../../gen/gantry/v1/group_pb.js";
import { compileFilter } from "../../../engine/state/filter/compile-filter.js";
import { newPullId, randomId } from "../../../common/model/ids.js";
import { DEFAULTS, LIMITS } from "../../../common/model/limits.js";
import { checkName, groupNotFound } from "../../../common/model/names.js";
import type { Amount, GroupRef, Settlement } from "../../../common/model/shard-api.js";
import { isPattern } from "../../../common/model/topic-patterns.js";
import { FairBudget } from "../../../cluster/routing/fair-budget.js";
import { MergedPull } from "../../../cluster/routing/merge-pull.js";
import { RemoteShares } from "../../../cluster/routing/pull-budget.js";
import { mergeRead } from "../../../cluster/routing/merge-read.js";
import type { ResponseStream } from "../../../cluster/routing/response-stream.js";
import { routeSettlement } from "../../../cluster/routing/route-settlement.js";
import { checkShardOf, shardsOf } from "../../../cluster/routing/shard-lookup.js";
import { ANY_TOPIC, checkWhileOpen, type Principal } from "../access/access.js";
import {
  checkFormat,
  checkKey,
  checkPosition,
  checkQueues,
  checkRange,
  invalidField,
  isUnset,
  queuesIn,
} from "../checks.js";
import type { ApiContext } from "../context.js";
import { ensureGroup } from "../admin/ensure-group.js";
import { checkGroup, checkSubscription } from "../admin/group-settings.js";
import { checkLeases, checkMemberHandles, type LeaseList, listStale, type Settled } from "./lease-spans.js";
import { TopicsPull, topicSpread } from "./topics-pull.js";
import { ownerOf } from "../access/ownership.js";
import { publishGroup } from "../publish.js";

/** Shortens the text to `bytesMax` bytes of UTF-8, without splitting a character. */
function cutToBytes(text: string, bytesMax: number): string {
  return text.slice(0, new TextEncoder().encodeInto(text, new Uint8Array(bytesMax)).read);
}

/** Checks a pull's fields, and returns the group settings that it asks for. */
function checkPull(request: PullRequest): Group {
  const { topic, group: name, mode, order, filter, start } = request;
  const asked = checkGroup(create(GroupSchema, { topic, name, mode, order, filter, start }));
  checkRange("max_messages", request.maxMessages, 0, LIMITS.pullMessages);
  checkRange("min_prefetch", request.minPrefetch, 0, LIMITS.pullMessages);
  checkRange("max_bytes", request.maxBytes, 0, LIMITS.pullBytes);
  if (request.member !== "") checkName("member", request.member);
  if (request.memberId !== "") checkName("member", request.memberId);
  return asked;
}

function demandOf(request: PullRequest): { concurrency: number; max: Amount } {
  const concurrency = Math.min(request.concurrency, LIMITS.pullMessages);
  const messages = request.maxMessages || concurrency || 1;
  return { concurrency, max: { messages, bytes: request.maxBytes || DEFAULTS.pullBytes } };
}

/** The operations of the Consumer service. */
export class ConsumerApi {
  private readonly remoteShares: RemoteShares = new RemoteShares();
  /** How many topics this node's pulls of many topics follow together. */
  private readonly load: { topics: number } = { topics: 0 };

  constructor(private readonly context: ApiContext) {}

  /** Resolves once the member has joined, and writes encoded PullResponses until the stream closes. */
  async pull(principal: Principal, request: PullRequest, responses: ResponseStream): Promise<void> {
    if (request.topics.length === 0 && !isPattern(request.topic)) return this.pullOne(principal, request, responses);
    // Any topic's name will do, so that a bad request is refused even if its patterns match nothing yet.
    checkPull({ ...request, topic: "any" });
    const { concurrency, max } = demandOf(request);
    const { context, remoteShares, load } = this;
    const demand = { concurrency, minPrefetch: request.minPrefetch };
    const budget = new FairBudget(max, responses, remoteShares, demand, context.clock);
    const pullOne = (one: PullRequest, own: ResponseStream): Promise<void> => this.pullOne(principal, one, own, budget);
    // Without an id, a broadcast member could not return to a shard.
    const withId = { ...request, memberId: request.memberId || randomId() };
    await new TopicsPull({ ...context, load, pullOne }, principal, withId, responses).start();
  }

  private async pullOne(
    principal: Principal,
    request: PullRequest,
    responses: ResponseStream,
    sharedBudget?: FairBudget,
  ): Promise<void> {
    const { access, resolver, shards, clock } = this.context;
    const { topic, group: name } = request;
    checkWhileOpen(access, principal, { right: "consume", resource: { topic, group: name } }, responses);
    const asked = checkPull(request);
    if (!request.mustExist) {
      const ensured = await ensureGroup(this.context, principal, asked);
      // Joining has a shard log the group too, but this pull may not join them all.
      if (ensured.created) await publishGroup(this.context, ensured);
    }
    const ref = resolver.group(topic, name);
    checkSubscription(ref.group.settings!, asked);
    const shardIds = request.shards.length > 0 ? [...new Set(request.shards)] : shardsOf(ref.topic);
    for (const id of shardIds) checkShardOf(ref.topic, id);
    const isUnnamedBroadcaster = ref.group.settings!.mode === Mode.BROADCAST && request.member === "";
    if (isUnnamedBroadcaster) checkQueues("start.offsets", ref.topic, queuesIn(asked.start));
    if (responses.closed) return;
    if (!sharedBudget) this.endWhenTopicSpreads(ref.topic, responses);
    const { concurrency, max } = demandOf(request);
    const plan = {
      ref,
      shards: shardIds,
      member: {
        id: newPullId(request.memberId),
        name: request.member,
        owner: ownerOf(access, principal),
        concurrency,
        minPrefetch: request.minPrefetch,
        keepsSequence: request.keepsSequence,
        wantsRuns: request.wantsRuns,
        renewsLeases: request.renewLeases,
        // A client that names shards follows their leaders itself. A broadcast member with no id has no place to return to.
        reportsEnded: request.shards.length === 0 && !(isUnnamedBroadcaster && request.memberId === ""),
        start: isUnnamedBroadcaster ? asked.start : undefined,
      },
      maxMessages: max.messages,
      maxBytes: max.bytes,
      sharedBudget,
      remoteShares: this.remoteShares,
      currentRef: (): GroupRef => {
        const current = resolver.group(topic, name);
        if (current.group.id !== ref.group.id) throw groupNotFound(topic, name);
        return current;
      },
    };
    await new MergedPull(shards, plan, responses, clock).start();
  }

  /** Writes encoded ReadResponses, and ends the stream when the read is complete. */
  async read(principal: Principal, request: ReadRequest, responses: ResponseStream): Promise<void> {
    const { access, resolver, shards } = this.context;
    checkWhileOpen(access, principal, { right: "consume", resource: { topic: request.topic } }, responses);
    const start = checkPosition("start", request.start);
    const until = isUnset(request.until) ? undefined : checkPosition("until", request.until);
    compileFilter(request.filter);
    for (const cursor of Object.values(request.noticesAfter)) checkKey("notices_after", cursor);

    const topic = resolver.topic(request.topic);
    const queues = checkQueues("queues", topic, request.queues);
    checkQueues("start.offsets", topic, queuesIn(start));
    checkQueues("until.offsets", topic, queuesIn(until));
    if (responses.closed) return;
    if (request.follow && queues.length === 0) this.endWhenTopicSpreads(topic, responses);
    await mergeRead(shards, topic, { ...request, queues, start, until }, responses);
    responses.end();
  }

  async ack(principal: Principal, request: AckRequest): Promise<Settled> {
    return this.settle(principal, request, { kind: "ack" });
  }

  async nack(principal: Principal, request: NackRequest): Promise<Settled> {
    const { delayMs, giveUp } = request;
    checkRange("delay_ms", delayMs, 0, LIMITS.delayMs);
    if (giveUp && delayMs !== undefined)
      throw invalidField("delay_ms", "it is set beside give_up", "Set one or the other.");
    const error = cutToBytes(request.error, LIMITS.errorBytes);
    return this.settle(principal, request, {
      kind: "nack",
      error,
      delayMs: delayMs === undefined ? undefined : Number(delayMs),
      giveUp,
    });
  }

  async defer(principal: Principal, request: DeferRequest): Promise<Settled> {
    checkRange("delay_ms", request.delayMs, 0, LIMITS.delayMs);
    checkFormat(this.context.directory, "Deferring a message");
    return this.settle(principal, request, { kind: "defer", delayMs: Number(request.delayMs) });
  }

  async extend(principal: Principal, request: ExtendRequest): Promise<Settled> {
    checkRange("duration_ms", request.durationMs, 0, LIMITS.leaseMs);
    return this.settle(principal, request, { kind: "extend", durationMs: Number(request.durationMs) });
  }

  async release(principal: Principal, request: ReleaseRequest): Promise<Settled> {
    const { members, endPull } = request;
    checkMemberHandles(members);
    return this.settle(principal, request, { kind: "release", leavingMembers: members, endsPull: endPull });
  }

  /** Any right to consume is enough. The shard checks who owns each lease, and losing the right to a group ends its leases. */
  checkMaySettle(principal: Principal): void {
    this.context.access.check(principal, "consume", ANY_TOPIC);
  }

  /** One settlement of a Settle stream. It has taken its place in the order by the time this returns. */
  async settleOne(principal: Principal, { action }: SettlementRequest): Promise<Settled> {
    switch (action.case) {
      case "ack":
        return this.ack(principal, action.value);
      case "nack":
        return this.nack(principal, action.value);
      case "defer":
        return this.defer(principal, action.value);
      case "extend":
        return this.extend(principal, action.value);
      case "release":
        return this.release(principal, action.value);
      default:
        throw invalidField(
          "settlements",
          "one has no action",
          "Set ack, ack_and_send, nack, defer, extend or release.",
        );
    }
  }

  private async settle(principal: Principal, list: LeaseList, settlement: Settlement): Promise<Settled> {
    const { access, shards } = this.context;
    this.checkMaySettle(principal);
    const stale = await routeSettlement(shards, checkLeases(list), settlement, ownerOf(access, principal));
    return listStale(stale, list.leases);
  }

  /** A stream covers the shards that its topic had when it began. */
  private endWhenTopicSpreads(topic: TopicDefinition, responses: ResponseStream): void {
    const unwatch = this.context.directory.watchTopics((updated: TopicDefinition): void => {
      if (updated.id !== topic.id || shardsOf(updated).length === shardsOf(topic).length) return;
      responses.end(topicSpread(topic.settings!.name));
    });
    responses.onClose(unwatch);
  }
}
