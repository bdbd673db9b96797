import { Consumer as ConsumerService, PullRequestSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import type { Group } from "../../../gen/gantry/v1/group_pb.js";
import { type GantryError, quote } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";
import { randomId } from "../../common/model/ids.js";
import { isPattern, TopicPatterns } from "../../common/model/topic-patterns.js";
import type { Channel } from "../../common/rpc/client/channel.js";
import { encode } from "../../common/rpc/codec.js";
import { MODES, ORDERS } from "../admin/admin-mapping.js";
import { callback, named, oneOrMore, type Rules, signal, integer, text } from "../../common/model/check.js";
import { closeTimeoutMs, FILTER_RULES } from "../options.js";
import { ANY_SHARD, type Connection, FAILOVER_MS } from "../connection/connection.js";
import { Scheduler, type Worker } from "./scheduler.js";
import { closedError, isTransient, reporter } from "../connection/failures.js";
import type { LeaseKeeper } from "./lease-keeper.js";
import { DeliveredMessage, type LeasedRun, type LeaseTerms } from "./leased-run.js";
import { filterToProto, position, positionToProto } from "../reader/positions.js";
import { Pull } from "./pull.js";
import { Replies } from "./replies.js";
import { type TopicsListener, TopicsPull } from "./topics-pull.js";
import { ShardStreams, type StreamPlan } from "../connection/shard-streams.js";
import type { CloseOptions, ConsumeOptions, Consumer, Delivery } from "../types.js";
import { type Deferred, deferred, ignore, within } from "../waiting.js";

const PREFETCH_BATCHES = 4;
/** However short the deadline of `close`, results that are ready get this long to reach the broker. */
const FLUSH_MS_MIN = 1000;

export const CONSUME_RULES: Rules<ConsumeOptions> = {
  topic: (value: unknown, field: string): void => {
    oneOrMore(text)(value, field);
    void new TopicPatterns([value as ConsumeOptions["topic"]].flat());
  },
  group: named("group"),
  concurrency: integer(1, LIMITS.pullMessages),
  mode: MODES.rule,
  order: ORDERS.rule,
  member: named("member"),
  from: position,
  limit: integer(1),
  prefetch: integer(1, LIMITS.pullMessages),
  signal,
  onError: callback,
  ...FILTER_RULES,
};

/** What the broker is told of how many messages a member can use. */
function demandOf({ concurrency, batchSize }: Worker): { concurrency: number; minPrefetch: number } {
  // The broker lets keys overtake each other to keep a declared concurrency busy. A lone batch handler should get offset
  // order, so it asks for prefetch instead.
  if (concurrency === 1 && batchSize > 1) {
    return { concurrency, minPrefetch: Math.min(LIMITS.pullMessages, PREFETCH_BATCHES * batchSize) };
  }
  return { concurrency: Math.min(LIMITS.pullMessages, concurrency * batchSize), minPrefetch: 0 };
}

/** A consumer's life: joining its group on every broker, staying in it, and leaving. */
export class GroupMember implements TopicsListener {
  readonly leases: LeaseKeeper;
  readonly replies: Replies;
  readonly scheduler: Scheduler;
  readonly prefetch: number;
  readonly hasManyTopics: boolean;
  readonly report: (error: Error, message?: Delivery) => void;
  private readonly connection: Connection;
  private readonly options: ConsumeOptions;
  private readonly worker: Worker;
  private readonly streams: ShardStreams;
  private readonly pulls: Set<Pull> = new Set();
  private readonly leaving: Promise<void>[] = [];
  private readonly ready: Deferred<void> = deferred();
  private readonly closed: Deferred<void> = deferred();
  private readonly memberId: string = randomId();
  private readonly startMs: number = performance.now();
  private readonly onAbort: () => void = (): void => void this.close();
  private state: "running" | "draining" | "closed" = "running";
  private hasJoined: boolean = false;
  /** By the broker's clock. */
  private firstJoinedAt: Date | undefined;

  constructor(connection: Connection, options: ConsumeOptions, worker: Worker) {
    const { topic, group } = options;
    this.connection = connection;
    this.options = { ...options, topic: typeof topic === "string" ? topic : [...topic] };
    this.hasManyTopics = typeof topic !== "string" || isPattern(topic);
    this.worker = worker;
    this.replies = new Replies(connection);
    this.prefetch = Math.min(options.limit ?? Infinity, options.prefetch ?? LIMITS.pullMessages);
    this.report = reporter(`Group ${quote(group)} of topic ${quote(String(topic))}`, options.onError);
    this.scheduler = new Scheduler(
      worker,
      options.limit ?? Infinity,
      (): void => void this.close({ timeoutMs: Infinity }),
      (run, index, error) => this.stale(run, index, error),
    );
    this.leases = this.scheduler.leases;
    this.streams = new ShardStreams(connection, {
      method: ConsumerService.method.pull,
      ...(this.hasManyTopics ? this.planForMany() : this.planForOne(topic as string, group)),
      failed: (error, isNew) => this.streamFailed(error, isNew),
    });
  }

  /** Joins, and returns all that users see of it. */
  start(): Consumer {
    this.options.signal?.addEventListener("abort", this.onAbort);
    if (this.options.signal?.aborted) this.onAbort();
    else this.streams.start();
    return {
      ready: this.ready.promise,
      closed: this.closed.promise,
      close: (options?: CloseOptions): Promise<void> => this.close(options),
    };
  }

  async close(options: CloseOptions = {}): Promise<void> {
    const timeoutMs = closeTimeoutMs(options);
    const deadlineMs = performance.now() + timeoutMs;
    if (this.state === "running") this.drain();
    await within(this.scheduler.drained.promise, timeoutMs);
    const flushMs = Math.min(this.connection.timeoutMs, deadlineMs - performance.now());
    await within(this.flush(), Math.max(FLUSH_MS_MIN, flushMs));
    this.end(undefined);
    await this.closed.promise.catch(ignore);
  }

  started(atMs: number): void {
    if (!this.hasJoined && atMs > 0) this.firstJoinedAt = new Date(atMs);
    this.hasJoined = true;
    if (!this.hasManyTopics) return;
    this.ready.resolve();
    // The timer of its reviews also keeps the process alive while no topic matches.
    this.scheduler.expectTimeout(LIMITS.leaseMs);
  }

  joined(pull: Pull, group: Group, { ackTimeoutMs }: LeaseTerms, atMs: number): void {
    if (!this.hasManyTopics) this.started(atMs);
    this.scheduler.expectTimeout(ackTimeoutMs);
    // One group's limits must not hold up the other topics, so there the broker alone enforces them.
    if (!this.hasManyTopics) this.scheduler.setLimits(group);
    if (this.pulls.has(pull)) return;
    this.pulls.add(pull);
    if (this.state === "draining") this.leaving.push(pull.leave());
  }

  received(): void {
    this.scheduler.wake();
  }

  ended(pull: Pull): void {
    this.pulls.delete(pull);
  }

  stale(run: LeasedRun, index: number, error: GantryError): void {
    queueMicrotask((): void => this.report(error, new DeliveredMessage(run, index)));
  }

  countEmitted(bytes: number): void {
    this.scheduler.countEmitted(bytes);
  }

  refused(error: GantryError): void {
    this.end(error);
  }

  private planForOne(topic: string, group: string): Omit<StreamPlan, "method" | "failed"> {
    const { routes } = this.connection;
    return {
      fetchShards: async () => (await routes.fetch(topic, !this.hasJoined)).shards,
      knownShards: (): readonly number[] => routes.cached(topic)?.shards ?? [],
      subscribe: (channel: Channel, shards: number[]): Pull =>
        new Pull(channel, this.request(shards), this, { topic, group }),
      covered: (): void => this.ready.resolve(),
    };
  }

  /** One stream, to any broker. That follows the topics and their leaders, and keeps them under one budget. */
  private planForMany(): Omit<StreamPlan, "method" | "failed"> {
    return {
      // This learns of the other brokers, for when that one fails.
      fetchShards: () => this.connection.routes.fetchShards().then(() => [ANY_SHARD]),
      knownShards: (): readonly number[] => (this.hasJoined ? [ANY_SHARD] : []),
      subscribe: (channel: Channel): TopicsPull => new TopicsPull(channel, this.request([]), this),
    };
  }

  private request(shards: number[]): Buffer {
    const { topic, group, member, mode, order, from } = this.options;
    // A shard that has not met this unnamed broadcast member, or has forgotten it, must not start it at its own latest.
    const began = from === undefined || from === "latest" ? this.firstJoinedAt : from;
    const settings = { mode: MODES.toProto(mode), order: ORDERS.toProto(order), filter: filterToProto(this.options) };
    const topics = typeof topic === "string" ? { topic } : { topics: [...topic] };
    // Once it has joined, it follows the group as operators change it. With one topic it does not bring a deleted one back.
    const expected = this.hasManyTopics
      ? { ...settings, ...topics, firstJoinedAtMs: BigInt(this.firstJoinedAt?.getTime() ?? 0) }
      : { ...(this.hasJoined ? { mustExist: true } : settings), ...topics };
    const start = positionToProto(this.hasJoined && !this.hasManyTopics ? began : from);
    const request = { start, group, member, shards, maxMessages: this.prefetch, keepsSequence: true, wantsRuns: true };
    return encode(PullRequestSchema, { ...request, ...demandOf(this.worker), ...expected, memberId: this.memberId });
  }

  private streamFailed(error: GantryError, isNew: boolean): boolean {
    const triedMs = performance.now() - this.startMs;
    const neverJoins =
      !this.hasJoined && (triedMs >= this.connection.timeoutMs || this.connection.shouldGiveUp(error, triedMs, true));
    if (neverJoins || !(isTransient(error) || error.retryable)) {
      this.end(error);
      return false;
    }
    // A shard that stays down must not keep the application from starting on the others.
    if (this.hasJoined && triedMs >= FAILOVER_MS) this.ready.resolve();
    if (isNew) this.report(error);
    return true;
  }

  private drain(): void {
    this.state = "draining";
    this.streams.stopOpening();
    for (const pull of this.pulls) this.leaving.push(pull.leave());
    this.scheduler.stopStarting();
    // The waiting messages would come straight back if they were released before the broker knows that we are leaving.
    void Promise.all(this.leaving).then((): void => this.scheduler.handBack());
  }

  private async flush(): Promise<void> {
    await Promise.all(this.leaving);
    this.scheduler.handBack();
    await Promise.all([...this.pulls].map((pull: Pull): Promise<void> => pull.settler.flushed()));
  }

  private end(error: GantryError | undefined): void {
    if (this.state === "closed") return;
    this.state = "closed";
    this.options.signal?.removeEventListener("abort", this.onAbort);
    this.scheduler.close();
    this.streams.close();
    this.ready.reject(error ?? closedError("consumer"));
    if (!error) return this.closed.resolve();
    this.closed.reject(error);
    // Nobody has to await `closed`, and a consumer must not go quiet unnoticed: this warning is never held back.
    const { topic, group, onError } = this.options;
    if (onError) return this.report(error);
    const subject = `The consumer in group ${quote(group)} of topic ${quote(String(topic))}`;
    process.emitWarning(`${subject} has stopped for good: ${error.message}`, "GantryWarning");
  }
}
