import { create, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { type ReadRequest, ReadResponseSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { stretchesOf } from "../../state/jumps.js";
import { type MessageFilter, messageFilter } from "../../state/filter/message-filter.js";
import { messagesOf, runEnd } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import { errorToProto } from "../../../common/model/encoding/error-proto.js";
import type { GantryError } from "../../../common/model/errors.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { Fifo } from "../../../common/util/fifo.js";
import { Alarm } from "../background.js";
import { NoticeCursor } from "../transactions/notices.js";
import type { Needs } from "../parts.js";
import type { RunConsumer, RunFeed, RunRequest, RunSupply } from "../reader/run-feed.js";
import { checkOffsets, lostOffsets, offsetOutOfRange, ownQueues, resolvePosition } from "./positions.js";
import { MessageBatch } from "./received-messages.js";

/** One turn makes responses from about this many bytes of runs. */
const ROUND_BYTES = 512 * 1024;

function encode(response: MessageInitShape<typeof ReadResponseSchema>): Buffer {
  return asBuffer(toBinary(ReadResponseSchema, create(ReadResponseSchema, response)));
}

function toWire(offsets: ReadonlyMap<number, number>): Record<number, bigint> {
  return Object.fromEntries([...offsets].map(([queue, offset]) => [queue, BigInt(offset)]));
}

/** One `Read` call on one shard. It makes responses only when its caller asks for the next one. */
export class TopicRead implements RunConsumer {
  private readonly deps: Needs<"state" | "journal" | "reader" | "runs" | "clock" | "background">;
  private readonly topic: TopicState;
  private readonly request: ReadRequest;
  private readonly passes: MessageFilter;
  private readonly batch: MessageBatch = new MessageBatch();
  private next: Map<number, number> = new Map();
  private until: Map<number, number> = new Map();
  /** Set when the read has found where to start. */
  private feed: RunFeed | undefined;
  /** The queues that have an open request, or a supply that waits. */
  private readonly asked: Set<number> = new Set();
  private readonly supplies: Fifo<RunSupply> = new Fifo();
  /** The queues whose runs were reclaimed. They are asked for again when the caller wants more. */
  private readonly postponed: number[] = [];
  private readonly unsent: Fifo<Buffer> = new Fifo();
  /** The caller waits for a response. */
  private isAwaited: boolean = false;
  private readonly sinceMs: number;
  private readonly untilMs: number;
  /** The read follows until a time that has not come yet, so its last offsets are not known. */
  private awaitsTime: boolean = false;
  private noticesDue: boolean = true;
  private error: unknown;
  private wake: () => void = () => undefined;

  constructor(deps: TopicRead["deps"], topic: TopicState, request: ReadRequest) {
    this.deps = deps;
    this.topic = topic;
    this.request = request;
    this.passes = messageFilter(request.filter);
    this.sinceMs = request.start?.place.case === "timeMs" ? Number(request.start.place.value) : 0;
    this.untilMs = request.until?.place.case === "timeMs" ? Number(request.until.place.value) : Infinity;
  }

  async *responses(signal: AbortSignal): AsyncGenerator<Buffer> {
    const { state, journal, clock } = this.deps;
    const { request, topic } = this;
    const wake = (): void => this.wake();
    const alarm = new Alarm(this.deps, wake);
    const unwatch = journal.watch(topic.id, {
      grew: (queue: number): void => {
        if (this.feed && !this.next.has(queue)) this.addQueue(queue);
      },
      noticed: (): void => {
        this.noticesDue = true;
        wake();
      },
      end: (error: GantryError): void => this.failed(error),
    });
    signal.addEventListener("abort", wake);
    try {
      const lastNotice = request.follow ? Infinity : state.transactions.lastStep;
      const notices = request.transactionNotices
        ? new NoticeCursor(this.deps, topic.id, request.start, request.noticesAfter[state.shard])
        : undefined;
      await this.begin();
      if (request.reportStarts) {
        const start = { start: toWire(this.next), until: toWire(this.until), noticesAfter: notices?.token ?? "" };
        yield encode({ starts: [{ shard: state.shard, ...start }] });
      }
      while (!signal.aborted) {
        if (this.error) throw this.error;
        if (this.awaitsTime && clock.wallMs() >= this.untilMs) await this.fixEnds();
        if (notices && this.noticesDue) {
          this.noticesDue = false;
          const found = await notices.next(lastNotice, this.untilMs);
          if (found) this.noticesDue = true;
          if (found?.length) yield encode({ notices: found });
        }
        if (this.unsent.size > 0) yield this.unsent.shift()!;
        else if (!(notices && this.noticesDue) && !this.error && !signal.aborted) {
          if (this.isOver()) return;
          if (this.awaitsTime) alarm.atWallTime(this.untilMs);
          for (const queue of this.postponed.splice(0)) this.ask(queue);
          this.isAwaited = true;
          if (this.supplies.size > 0) this.feed!.requestTurn();
          await new Promise<void>((resolve) => (this.wake = resolve));
        }
      }
    } finally {
      signal.removeEventListener("abort", wake);
      alarm.cancel();
      unwatch();
      this.feed?.close();
    }
  }

  turn(supplies: readonly RunSupply[]): void {
    for (const supply of supplies) this.supplies.push(supply);
    if (!this.isAwaited) return;
    const feed = this.feed!;
    for (let bytes = 0; this.supplies.size > 0 && bytes < ROUND_BYTES && !(bytes > 0 && feed.isTurnOver);) {
      const supply = this.supplies.shift()!;
      this.assemble(supply);
      for (const { record } of supply.runs) bytes += record.length;
      this.finish(supply);
    }
    this.flush();
    this.isAwaited = false;
    this.wake();
  }

  reclaim(): void {
    const supplies = this.supplies.toArray();
    this.supplies.clear();
    for (const supply of supplies) for (const run of supply.runs) this.feed!.release(run);
    this.postponed.push(...supplies.map(({ request }) => request.queue));
    this.wake();
  }

  failed(error: unknown): void {
    this.error ??= error;
    this.wake();
  }

  private async begin(): Promise<void> {
    const { topic, request } = this;
    const queues = ownQueues(topic, request.queues);
    const from = await resolvePosition(this.deps.reader, topic, queues, request.start);
    if (request.start?.place.case === "offsets") checkOffsets(topic, from);
    this.next = new Map(queues.map((queue) => [queue, from.get(queue) ?? topic.queue(queue).earliest]));
    this.awaitsTime = request.follow && this.untilMs < Infinity && this.untilMs > this.deps.clock.wallMs();
    if (!this.awaitsTime) await this.fixEnds();
    if (this.error) return;
    this.feed = this.deps.runs.open(topic, this);
    for (const queue of queues) this.ask(queue);
    for (const queue of topic.queues.keys()) if (!this.next.has(queue)) this.addQueue(queue);
  }

  private async fixEnds(): Promise<void> {
    const { journal, reader } = this.deps;
    const { topic, request } = this;
    if (this.awaitsTime) await journal.committed();
    this.awaitsTime = false;
    const queues = [...this.next.keys()];
    if (request.until?.place.case) this.until = await resolvePosition(reader, topic, queues, request.until);
    if (request.follow) return;
    for (const queue of queues) {
      this.until.set(queue, Math.min(this.until.get(queue) ?? Infinity, topic.queue(queue).committedNext));
    }
  }

  private isOver(): boolean {
    if (!this.request.follow) return this.asked.size === 0;
    if (this.awaitsTime || !this.request.until?.place.case) return false;
    for (const [queue, next] of this.next) if (next < (this.until.get(queue) ?? Infinity)) return false;
    return true;
  }

  /** Follows a queue that was added after the read began, unless the read is limited to others. */
  private addQueue(queue: number): void {
    const { follow, queues, until } = this.request;
    if (!follow || queues.length > 0 || (until?.place.case && !this.awaitsTime)) return;
    this.next.set(queue, 0);
    this.ask(queue);
  }

  private ask(queue: number): void {
    const { earliest, committedNext } = this.topic.queue(queue);
    const next = this.next.get(queue)!;
    const until = this.until.get(queue) ?? Infinity;
    if (next >= until) return void this.asked.delete(queue);
    this.asked.add(queue);
    const request: RunRequest = { queue, from: next };
    const removedEnd = Math.min(earliest, committedNext);
    if (next >= removedEnd) return this.feed!.request(request);
    this.supplies.push({ request, runs: [], next: removedEnd });
    this.feed!.requestTurn();
  }

  private finish({ request, runs }: RunSupply): void {
    for (const run of runs) this.feed!.release(run);
    this.ask(request.queue);
  }

  private assemble({ request: { queue }, runs, next: suppliedEnd }: RunSupply): void {
    const { batch } = this;
    const { earliest, committedNext } = this.topic.queue(queue);
    const until = this.until.get(queue) ?? Infinity;
    // All that has been removed by now is reported at once, even if some of it was read before.
    const removedEnd = Math.min(earliest, committedNext, until);
    const next = Math.max(Math.min(suppliedEnd, until), removedEnd);
    let offset = this.next.get(queue)!;
    for (const run of runs) {
      if (run.firstOffset >= next) break;
      if (runEnd(run) <= removedEnd) continue;
      const first = Math.max(run.firstOffset, removedEnd);
      if (first > offset) this.addGap(queue, offset, first);
      const isInTime = run.storedAtMs >= this.sinceMs && run.storedAtMs < this.untilMs;
      for (const message of isInTime ? messagesOf(run, Math.max(first, offset), next) : []) {
        if (!this.passes(message)) continue;
        if (batch.isFullFor(message)) this.flush();
        batch.add(message);
      }
      offset = Math.max(offset, Math.min(runEnd(run), next));
    }
    if (next > offset) this.addGap(queue, offset, next);
    this.next.set(queue, Math.max(offset, next));
  }

  private flush(): void {
    if (!this.batch.isEmpty) this.unsent.push(this.batch.take(this.deps.state.shard));
  }

  private addGap(queue: number, start: number, end: number): void {
    const { topic } = this;
    this.flush();
    const removedEnd = Math.min(Math.max(start, topic.queue(queue).earliest), end);
    const parts = [
      { offset: start, count: removedEnd - start, error: offsetOutOfRange(topic, queue, start) },
      ...stretchesOf(topic.queue(queue).jumps, removedEnd, end).map((one) => ({
        offset: one.start,
        count: one.end - one.start,
        error: lostOffsets(topic, queue, one),
      })),
    ].filter(({ count }) => count > 0);
    const gaps = parts.map(({ offset, count, error }) => ({
      queue,
      offset: BigInt(offset),
      count: BigInt(count),
      error: errorToProto(error),
    }));
    this.unsent.push(encode({ gaps }));
  }
}
