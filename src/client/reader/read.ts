/**
 * `client.read`: merges one stream for each shard into one loop. Each queue's messages come in offset order, and a
 * broken stream resumes where it stopped. A slow loop pauses the streams, so memory stays bounded.
 */
import { setMaxListeners } from "node:events";
import { GantryError, quote, withOutcome } from "../../common/model/errors.js";
import type { TopicRoute } from "../../common/rpc/client/route-cache.js";
import { callback, checkFields, flag, named, oneOrMore, type Rules, signal, uint32 } from "../../common/model/check.js";
import { FILTER_RULES } from "../options.js";
import type { Connection } from "../connection/connection.js";
import { closedError, isTransient, reporter } from "../connection/failures.js";
import { Fifo } from "../../common/util/fifo.js";
import { isOffsets, positionOrOffset, queueList, withQueue } from "./positions.js";
import { type Chunk, type ReadPlan, ShardRead } from "./shard-read.js";
import type { Gap, Message, Position, ReadOptions } from "../types.js";
import { Backoff } from "../connection/retry.js";
import { type Deferred, deferred, ignore, within } from "../waiting.js";
import { noSuchQueue } from "../../common/model/names.js";

/** Responses waiting for the loop. At this many, a stream that brings another pauses. */
const CHUNKS_MAX = 4;

const RULES: Rules<ReadOptions> = {
  topic: named("topic"),
  queue: oneOrMore(uint32),
  from: positionOrOffset,
  until: positionOrOffset,
  follow: flag,
  preferReplica: (value: unknown, field: string): void =>
    (typeof value === "string" ? named("broker") : flag)(value, field),
  signal,
  onGap: callback,
  onTransactionNotice: callback,
  onError: callback,
  ...FILTER_RULES,
};

/** Merges the shards of one read, and carries each through broken streams. */
class TopicRead {
  private readonly report: (error: Error) => void;
  private readonly shards: Map<number, ShardRead> = new Map();
  private readonly chunks: Fifo<Chunk> = new Fifo();
  private readonly lifetime: AbortController = new AbortController();
  private readonly onAbort: () => void = (): void => this.abort();
  private readonly unwatch: () => void;
  private topicId: string | undefined;
  private changed: Deferred<void> | undefined;
  private error: GantryError | undefined;
  /** The caller wants no more, whatever has arrived. */
  aborted: boolean = false;

  constructor(
    private readonly connection: Connection,
    private readonly plan: ReadPlan,
  ) {
    this.report = plan.onError
      ? reporter(`Read of topic ${quote(plan.topic)}`, plan.onError as (error: Error) => void)
      : ignore;
    setMaxListeners(0, this.lifetime.signal);
    this.unwatch = connection.onRouteChange((): void => {
      for (const shard of this.shards.values()) shard.followRoutes();
    });
    for (const each of [plan.signal, connection.signal]) each?.addEventListener("abort", this.onAbort);
    if (plan.signal?.aborted || connection.closed) this.abort();
    else this.watchRoute().catch((caught: unknown): void => this.stop(GantryError.from(caught)));
  }

  /** Undefined at the end. */
  async next(): Promise<Chunk | undefined> {
    for (;;) {
      const chunk = this.chunks.shift();
      if (this.chunks.size < CHUNKS_MAX) for (const shard of this.shards.values()) shard.stream?.resume();
      if (chunk) return chunk;
      if (this.error) throw withOutcome(this.error, false);
      if (this.lifetime.signal.aborted) return undefined;
      await (this.changed = deferred()).promise;
    }
  }

  /** What has arrived is still handed out, and then `error`. */
  stop(error?: GantryError): void {
    if (this.lifetime.signal.aborted) return;
    this.error = error;
    this.lifetime.abort();
    this.unwatch();
    for (const shard of this.shards.values()) shard.stream?.cancel();
    this.changed?.resolve();
  }

  dispose(): void {
    this.stop();
    for (const each of [this.plan.signal, this.connection.signal]) each?.removeEventListener("abort", this.onAbort);
  }

  private abort(): void {
    // A read that has an end must fail, not end, if the client closes first.
    if (!this.plan.signal?.aborted && !this.plan.follow) return this.stop(closedError("client"));
    this.aborted = true;
    this.error = undefined;
    this.chunks.replace([]);
    this.stop();
  }

  private async watchRoute(): Promise<void> {
    const { signal } = this.lifetime;
    const backoff = new Backoff();
    while (!signal.aborted) {
      const error = await this.refreshRoute();
      if (error && this.shards.size === 0) await this.waitToRetry(error, backoff, false);
      else await within(undefined, this.connection.routePollMs, signal);
    }
  }

  /** Returns a transient error, and throws any other. */
  private async refreshRoute(): Promise<GantryError | undefined> {
    const { routes } = this.connection;
    const { topic } = this.plan;
    try {
      this.adopt(await routes.fetch(topic, false));
      return undefined;
    } catch (caught) {
      const error = GantryError.from(caught);
      if (!isTransient(error)) throw error;
      if (this.topicId === undefined && routes.cached(topic)) this.adopt(routes.cached(topic)!);
      return error;
    }
  }

  private adopt(route: TopicRoute): void {
    if (this.lifetime.signal.aborted) return;
    const isFirst = this.topicId === undefined;
    if (isFirst) this.checkQueues(route);
    if ((this.topicId ??= route.topicId) !== route.topicId) {
      throw new GantryError("TOPIC_NOT_FOUND", `Topic ${quote(this.plan.topic)} was deleted during the read.`, {
        hint: "Start a new read for the new topic of that name.",
      });
    }
    const wanted = this.plan.queues.length > 0 ? this.plan.queues : [...route.queueShards.keys()];
    if (!isFirst && (!this.plan.follow || this.plan.until === "latest")) return;
    const fresh: ShardRead[] = [];
    for (const id of route.shards) {
      const queues = wanted.filter((queue: number): boolean => route.queueShards[queue] === id);
      const shard = this.shards.get(id);
      if (queues.length <= (shard?.queues.length ?? 0)) continue;
      if (shard) {
        shard.queues = queues;
        shard.stream?.cancel(QUEUES_ADDED);
        continue;
      }
      // A queue that was added during the read holds only new messages.
      const plan = !isFirst && this.plan.from === "latest" ? { ...this.plan, from: undefined } : this.plan;
      fresh.push(new ShardRead(this.connection, plan, id, queues));
      this.shards.set(id, fresh.at(-1)!);
    }
    for (const shard of fresh)
      this.readShard(shard).catch((caught: unknown): void => this.stop(GantryError.from(caught)));
  }

  private checkQueues({ queueShards }: TopicRoute): void {
    const { topic, queues, from, until } = this.plan;
    const keys = (place: Position | undefined): number[] => (isOffsets(place) ? Object.keys(place).map(Number) : []);
    const beyond = [...queues, ...keys(from), ...keys(until)].find((queue: number) => queue >= queueShards.length);
    if (beyond !== undefined) throw noSuchQueue(topic, beyond, queueShards.length);
  }

  private async readShard(shard: ShardRead): Promise<void> {
    const { signal } = this.lifetime;
    const backoff = new Backoff();
    let hasAnswered = false;
    while (!signal.aborted && !shard.finished) {
      try {
        await shard.run((chunk: Chunk): void => {
          hasAnswered = true;
          this.push(chunk);
          if (this.chunks.size >= CHUNKS_MAX) shard.stream?.pause();
        });
        shard.finished = true;
      } catch (caught) {
        if (signal.aborted || caught === QUEUES_ADDED || shard.fallBack()) continue;
        if (hasAnswered) backoff.reset();
        hasAnswered = false;
        await this.recover(shard, GantryError.from(caught), backoff);
      }
    }
    if ([...this.shards.values()].every((each: ShardRead): boolean => each.finished)) this.stop();
  }

  private async recover(shard: ShardRead, error: GantryError, backoff: Backoff): Promise<void> {
    if (error.code === "OFFSET_OUT_OF_RANGE" && shard.hasStarted) {
      const gaps = await shard.skipRemoved(this.lifetime.signal);
      if (!gaps) throw error;
      return this.push({ messages: [], notices: [], gaps });
    }
    await this.waitToRetry(error, backoff, shard.hasStarted);
    if (!this.lifetime.signal.aborted) await this.refreshRoute();
  }

  /** Waits before the next try, or throws if there is to be none. */
  private async waitToRetry(error: GantryError, backoff: Backoff, hasStarted: boolean): Promise<void> {
    const triedMs = backoff.elapsedMs;
    const outOfTime = triedMs >= this.connection.timeoutMs && !(hasStarted && this.plan.follow);
    if (!isTransient(error) || outOfTime || (!hasStarted && this.connection.shouldGiveUp(error, triedMs, false)))
      throw error;
    if (backoff.isNew(error)) this.report(error);
    await backoff.wait(this.lifetime.signal);
  }

  private push(chunk: Chunk): void {
    if (chunk.messages.length + chunk.notices.length + chunk.gaps.length === 0) return;
    this.chunks.push(chunk);
    this.changed?.resolve();
  }
}

const QUEUES_ADDED = new GantryError("CANCELLED", "The topic has more queues now.");

async function* iterate(connection: Connection, plan: ReadPlan): AsyncGenerator<Message, void, undefined> {
  const read = new TopicRead(connection, plan);
  const reportGap = (gap: Gap): void => {
    if (plan.onGap) plan.onGap(gap);
    else if (gap.error.code !== "OFFSETS_JUMPED") throw gap.error;
  };
  try {
    for (let chunk = await read.next(); chunk; chunk = await read.next()) {
      const gaps = [...chunk.gaps];
      for (const message of chunk.messages) {
        if (gaps.length > 0) takeBefore(gaps, message).forEach(reportGap);
        yield message;
        if (read.aborted) return;
      }
      gaps.forEach(reportGap);
      for (const notice of chunk.notices) plan.onTransactionNotice?.(notice);
    }
  } finally {
    read.dispose();
  }
}

/** Removes and returns the gaps that lie before `message` in its queue. */
function takeBefore(gaps: Gap[], { queue, offset }: Message): Gap[] {
  const before = gaps.filter((gap: Gap): boolean => gap.queue === queue && gap.offset < offset);
  for (const gap of before) gaps.splice(gaps.indexOf(gap), 1);
  return before;
}

export function read(connection: Connection, options: ReadOptions): AsyncIterableIterator<Message> {
  checkFields("the options of read", options, RULES, ["topic"]);
  const { queue, from, until, ...rest } = options;
  const queues = queueList(queue);
  return iterate(connection, {
    ...rest,
    queues,
    from: from === undefined ? undefined : withQueue(from, queues, "from"),
    until: until === undefined ? undefined : withQueue(until, queues, "until"),
  });
}
