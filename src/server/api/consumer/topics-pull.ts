/**
 * A pull of many topics: an ordinary pull of each, on one stream and under one budget. It follows the name server, so
 * topics join and leave by themselves. A topic that appears later starts at its first message.
 */
import { create, type MessageInitShape } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { type PullRequest, PullResponseSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { Mode, Order } from "../../../../gen/gantry/v1/group_pb.js";
import { Edge, type Position, PositionSchema } from "../../../../gen/gantry/v1/message_pb.js";
import type { ResponseStream } from "../../../cluster/routing/response-stream.js";
import { shardsOf } from "../../../cluster/routing/shard-lookup.js";
import { TopicResponses } from "../../../cluster/routing/topic-responses.js";
import { grants } from "../../../common/model/access/rights.js";
import { atLimit, tooLarge } from "../../../common/model/at-limit.js";
import { errorToProto } from "../../../common/model/encoding/error-proto.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { topicNotFound } from "../../../common/model/names.js";
import { TopicPatterns } from "../../../common/model/topic-patterns.js";
import { encode } from "../../../common/rpc/codec.js";
import type { Timer } from "../../../common/util/clock.js";
import { ANY_TOPIC, checkWhileOpen, type Principal } from "../access/access.js";
import { checkFormat, checkRange, invalidField, isUnset, TIME_MS_MAX } from "../checks.js";
import type { ApiContext } from "../context.js";

/** Each join may wait for the name server's store and for a commit. */
const JOINS_AT_ONCE = 32;
/** How soon a pull notices a change of rights, and tries again to join a topic whose shards were unavailable. */
const REVIEW_MS = 500;

const EARLIEST = create(PositionSchema, { place: { case: "edge", value: Edge.EARLIEST } });

export interface TopicsPullDeps extends Pick<ApiContext, "access" | "directory" | "resolver" | "clock"> {
  /** How many topics all of this node's pulls follow. */
  readonly load: { topics: number };
  pullOne(request: PullRequest, responses: ResponseStream): Promise<void>;
}

/** What the stream knows of one topic, until the topic is deleted. */
interface Followed {
  topic: TopicDefinition;
  readonly start: Position | undefined;
  /** Set while it is joining or joined. */
  responses: TopicResponses | undefined;
  hasJoined: boolean;
  /** Why it is not joined, if the client has been told. */
  refusal: { readonly error: GantryError; readonly group: string } | undefined;
}

export function topicSpread(name: string): GantryError {
  const reason = `Topic ${quote(name)} has new queues on another shard.`;
  const hint = "The SDK includes them by itself. Another client opens a new stream if this one has ended.";
  return new GantryError("NOT_LEADER", reason, { hint, retryable: true });
}

export class TopicsPull {
  private readonly patterns: TopicPatterns;
  /** By name. */
  private readonly followed: Map<string, Followed> = new Map();
  private readonly toJoin: Set<Followed> = new Set();
  /** The matching topics that existed at the start, and that the stream did not follow then. */
  private readonly earlierIds: Set<string> = new Set();
  private readonly beganAtMs: bigint;
  private readonly resumes: boolean;
  private joining: number = 0;
  private isStarted: boolean = false;
  /** The client has asked to end the pull. */
  private isDraining: boolean = false;
  private isOverLimit: boolean = false;
  private reviewTimer: Timer | undefined;

  constructor(
    private readonly deps: TopicsPullDeps,
    private readonly principal: Principal,
    private readonly request: PullRequest,
    private readonly responses: ResponseStream,
  ) {
    const { topic, topics, shards, start } = request;
    if (topic !== "" && topics.length > 0)
      throw invalidField("topics", "it is set beside topic", "Set one or the other.");
    if (shards.length > 0) throw invalidField("shards", "it is for one topic", "Leave it out.");
    if (start?.place.case === "offsets")
      throw invalidField("start.offsets", "they are for one topic", "Start at a time, the earliest or the latest.");
    this.patterns = new TopicPatterns(topic === "" ? topics : [topic]);
    checkRange("first_joined_at_ms", request.firstJoinedAtMs, 0, TIME_MS_MAX);
    this.resumes = request.firstJoinedAtMs > 0n;
    this.beganAtMs = request.firstJoinedAtMs || BigInt(Math.floor(deps.clock.wallMs()));
  }

  /** If this throws, ending the stream leaves the topics that were joined. */
  async start(): Promise<void> {
    const { deps, principal, responses, followed } = this;
    const { access, directory } = deps;
    checkWhileOpen(access, principal, { right: "consume", resource: ANY_TOPIC }, responses);
    checkFormat(directory, "A consumer of several topics");
    if (!this.resumes) await this.checkTopics();
    if (responses.closed) return;
    const unwatchTopics = directory.watchTopics((topic: TopicDefinition): void => {
      if (!this.patterns.matches(topic.settings!.name)) return;
      this.consider(topic, this.laterStart(topic));
      // The name server is in the middle of a change.
      queueMicrotask((): void => this.joinMore());
    });
    const unwatchDefinitions = directory.watchDefinitions((): void => this.reviewSoon());
    responses.keepWhile?.((silentMs) => [...followed.values()].some((one) => one.responses?.mayStay?.(silentMs)));
    responses.onClose((cause): void => {
      unwatchTopics();
      unwatchDefinitions();
      this.reviewTimer?.cancel();
      this.toJoin.clear();
      for (const one of followed.values()) one.responses?.close(cause);
      deps.load.topics -= followed.size;
      followed.clear();
    });
    for (const topic of this.matching()) {
      this.consider(topic, this.resumes ? this.earlierStart(topic) : this.request.start);
      if (!followed.has(topic.settings!.name)) this.earlierIds.add(topic.id);
    }
    this.joinMore();
  }

  /**
   * Checks each plain name as a pull of one topic would. Refuses a pattern under which the caller may consume no topic,
   * because that pull would wait for ever.
   */
  private async checkTopics(): Promise<void> {
    const { access, resolver } = this.deps;
    const { principal, request, patterns } = this;
    const { group } = request;
    for (const topic of patterns.names) access.check(principal, "consume", { topic, group });
    for (const prefix of patterns.prefixes) {
      const isReached = access.rulesOf(principal).some((rule) => {
        const topic = rule.topic.startsWith(prefix) ? rule.topic : prefix;
        return grants(rule, "consume", { topic, group });
      });
      if (!isReached) access.check(principal, "consume", { topic: `${prefix}*`, group });
    }
    for (const name of patterns.names)
      await (request.mustExist ? resolver.topic(name) : resolver.topicForUse(principal, name));
  }

  private matching(): TopicDefinition[] {
    const { directory } = this.deps;
    const { names, prefixes } = this.patterns;
    const candidates =
      prefixes.length > 0 ? directory.topicNames().filter((name) => this.patterns.matches(name)) : names;
    return [...candidates].flatMap((name) => directory.topic(name) ?? []);
  }

  /** Follows a matching topic, which may be new or changed. Skips it silently if the caller may not consume it. */
  private consider(topic: TopicDefinition, start: Position | undefined): void {
    const { name } = topic.settings!;
    let one = this.followed.get(name);
    if (one && one.topic.id !== topic.id) one = this.forget(one);
    if (this.responses.closed || this.isDraining || !this.mayConsume(name)) return;
    if (!(one ??= this.follow(topic, start))) return;
    if (shardsOf(one.topic).length !== shardsOf(topic).length) one.responses?.end(topicSpread(name));
    one.topic = topic;
    if (!one.responses && this.mayNowJoin(one)) this.toJoin.add(one);
  }

  private mayConsume(topic: string): boolean {
    try {
      return this.deps.access.allows(this.principal, "consume", { topic, group: this.request.group });
    } catch (caught) {
      this.responses.end(GantryError.from(caught));
      return false;
    }
  }

  private follow(topic: TopicDefinition, start: Position | undefined): Followed | undefined {
    const { followed, deps } = this;
    const { name } = topic.settings!;
    if (followed.size < LIMITS.topicsPerPull && deps.load.topics < LIMITS.pulledTopics) {
      deps.load.topics++;
      return followed.set(name, { topic, start, responses: undefined, hasJoined: false, refusal: undefined }).get(name);
    }
    const error =
      followed.size >= LIMITS.topicsPerPull
        ? tooLarge("topics", followed.size + 1, LIMITS.topicsPerPull, "topics", "Divide them among several consumers.")
        : atLimit("topics of consumers that have several", LIMITS.pulledTopics, "Use fewer, or another broker.");
    if (!this.isOverLimit) this.report(name, error);
    this.isOverLimit = true;
    return undefined;
  }

  /** Stops following a topic that has been deleted. */
  private forget(one: Followed): undefined {
    const { name } = one.topic.settings!;
    one.responses?.end(topicNotFound(name));
    this.toJoin.delete(one);
    if (this.followed.delete(name)) this.deps.load.topics--;
    return undefined;
  }

  /** A group that was deleted, or does not match, stays out until an operator changes it. */
  private mayNowJoin(one: Followed): boolean {
    const { refusal } = one;
    if (!refusal || refusal.error.retryable || refusal.error.code === "PERMISSION_DENIED") return true;
    return refusal.group !== this.groupVersion(one);
  }

  private groupVersion({ topic }: Followed): string {
    const group = this.deps.directory.group(topic.id, this.request.group);
    return group ? `${group.id}.${group.version}` : "";
  }

  /** Where a new group starts, in a topic that the stream did not follow from its beginning. */
  private laterStart(topic: TopicDefinition): Position | undefined {
    if (this.earlierIds.has(topic.id)) return this.earlierStart(topic);
    const { start } = this.request;
    return start?.place.case === "timeMs" ? start : EARLIEST;
  }

  /** For a topic that may be older than the consumer, "the latest message" means the time when the consumer began. */
  private earlierStart({ id }: TopicDefinition): Position | undefined {
    const { start, group, member } = this.request;
    const mode = this.deps.directory.group(id, group)?.settings!.mode ?? this.request.mode;
    const isLatest = isUnset(start) ? mode === Mode.BROADCAST && member === "" : start!.place.value === Edge.LATEST;
    return isLatest ? create(PositionSchema, { place: { case: "timeMs", value: this.beganAtMs } }) : start;
  }

  private reviewSoon(): void {
    if (this.responses.closed) return;
    this.reviewTimer ??= this.deps.clock.after(REVIEW_MS, (): void => {
      this.reviewTimer = undefined;
      for (const [name, one] of this.followed) if (!this.deps.directory.topic(name)) this.forget(one);
      for (const topic of this.matching()) this.consider(topic, this.laterStart(topic));
      this.joinMore();
    });
  }

  private joinMore(): void {
    for (const one of this.toJoin) {
      if (this.joining >= JOINS_AT_ONCE) return;
      this.toJoin.delete(one);
      this.joining++;
      void this.join(one).then((): void => {
        this.joining--;
        this.joinMore();
      });
    }
    if (this.isStarted || this.joining > 0 || this.responses.closed) return;
    this.isStarted = true;
    this.write({ joinedAtMs: this.beganAtMs });
  }

  private async join(one: Followed): Promise<void> {
    const { request, deps } = this;
    const { name: topic } = one.topic.settings!;
    // The topic has been deleted, and pulling would create it again.
    if (deps.directory.topic(topic)?.id !== one.topic.id) return this.forget(one);
    const responses = new TopicResponses(topic, this.responses, (error) => this.left(one, error));
    one.responses = responses;
    const takesAsIs = one.hasJoined || (this.resumes && this.groupVersion(one) !== "");
    const asIs = { mustExist: true, mode: Mode.UNSPECIFIED, order: Order.UNSPECIFIED, filter: undefined };
    try {
      await deps.pullOne({ ...request, topic, topics: [], start: one.start, ...(takesAsIs && asIs) }, responses);
      if (responses.closed) return;
      one.hasJoined = true;
      one.refusal = undefined;
    } catch (caught) {
      responses.end(GantryError.from(caught));
    }
  }

  private left(one: Followed, cause: GantryError | undefined): void {
    one.responses = undefined;
    if (!cause) return this.drained();
    const { name } = one.topic.settings!;
    const error = this.deps.directory.topic(name)?.id === one.topic.id ? cause : topicNotFound(name);
    const isRepeat = one.refusal?.error.reason === error.reason;
    one.refusal = { error, group: this.groupVersion(one) };
    if (error.retryable) this.reviewSoon();
    // A shard fixes a start at the latest message only when it is reached, so the pull must not begin without it.
    const isTolerable = error.retryable
      ? this.request.start?.place.value !== Edge.LATEST
      : error.code === "TOPIC_NOT_FOUND";
    if (!isRepeat) this.report(name, error, isTolerable);
    if (this.isDraining) this.drained();
  }

  private drained(): void {
    this.isDraining = true;
    this.toJoin.clear();
    if (![...this.followed.values()].some(({ responses }) => responses)) this.responses.end();
  }

  /** An error ends a consumer that is starting, as it would with one topic. A running consumer is told, and goes on. */
  private report(topic: string, error: GantryError, isTolerable: boolean = false): void {
    if (isTolerable || this.isStarted || this.resumes) this.write({ topic, topicError: errorToProto(error) });
    else this.responses.end(error);
  }

  private write(response: MessageInitShape<typeof PullResponseSchema>): void {
    if (!this.responses.closed) this.responses.write(encode(PullResponseSchema, response));
  }
}
