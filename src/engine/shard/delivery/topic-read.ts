import { create, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { type ReadRequest, ReadResponseSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { stretchesOf } from "../../state/jumps.js";
import { type MessageFilter, messageFilter } from "../../state/filter/message-filter.js";
import { messagesOf, type Run, runEnd } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import { errorToProto } from "../../../common/model/encoding/error-proto.js";
import type { GantryError } from "../../../common/model/errors.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { Alarm } from "../background.js";
import { NoticeCursor } from "../transactions/notices.js";
import type { Needs } from "../parts.js";
import { checkOffsets, lostOffsets, offsetOutOfRange, ownQueues, resolvePosition } from "./positions.js";
import { MessageBatch } from "./received-messages.js";

const QUEUES_AT_ONCE = 8;
const ROUND_BYTES = 512 * 1024;

function encode(response: MessageInitShape<typeof ReadResponseSchema>): Buffer {
  return asBuffer(toBinary(ReadResponseSchema, create(ReadResponseSchema, response)));
}

function toWire(offsets: ReadonlyMap<number, number>): Record<number, bigint> {
  return Object.fromEntries([...offsets].map(([queue, offset]) => [queue, BigInt(offset)]));
}

/** One `Read` call on one shard. It reads only when its caller asks for the next response. */
export class TopicRead {
  private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "background">;
  private readonly topic: TopicState;
  private readonly request: ReadRequest;
  private readonly passes: MessageFilter;
  private readonly batch: MessageBatch = new MessageBatch();
  private next: Map<number, number> = new Map();
  private until: Map<number, number> = new Map();
  /** The queues that may have more, in the order of their turns. */
  private readonly due: Set<number> = new Set();
  private readonly sinceMs: number;
  private readonly untilMs: number;
  /** It follows until a time that has not come yet, so its last offsets are not known. */
  private awaitsTime: boolean = false;
  private noticesDue: boolean = true;
  private error: GantryError | undefined;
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
    const { state, journal, clock, background } = this.deps;
    const { request, topic } = this;
    const wake = (): void => this.wake();
    const alarm = new Alarm(this.deps, wake);
    const unwatch = journal.watch(topic.id, {
      grew: (queue: number): void => {
        this.due.add(queue);
        wake();
      },
      noticed: (): void => {
        this.noticesDue = true;
        wake();
      },
      end: (error: GantryError): void => {
        this.error = error;
        wake();
      },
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
        if (this.due.size > 0) {
          let sent = false;
          for (const response of this.assemble(await this.readRound())) {
            sent = true;
            yield response;
          }
          if (!sent) await background.yieldTurn();
        } else if (!(notices && this.noticesDue) && !this.error && !signal.aborted) {
          if (this.isOver()) return;
          if (this.awaitsTime) alarm.atWallTime(this.untilMs);
          await new Promise<void>((resolve) => (this.wake = resolve));
        }
      }
    } finally {
      signal.removeEventListener("abort", wake);
      alarm.cancel();
      unwatch();
    }
  }

  private async begin(): Promise<void> {
    const { topic, request } = this;
    const queues = ownQueues(topic, request.queues);
    const from = await resolvePosition(this.deps.reader, topic, queues, request.start);
    if (request.start?.place.case === "offsets") checkOffsets(topic, from);
    this.next = new Map(queues.map((queue) => [queue, from.get(queue) ?? topic.queue(queue).earliest]));
    this.awaitsTime = request.follow && this.untilMs < Infinity && this.untilMs > this.deps.clock.wallMs();
    if (!this.awaitsTime) await this.fixEnds();
    for (const queue of queues) this.due.add(queue);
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
    if (!this.request.follow) return true;
    if (this.awaitsTime || !this.request.until?.place.case) return false;
    for (const [queue, next] of this.next) if (next < (this.until.get(queue) ?? Infinity)) return false;
    return true;
  }

  private async readRound(): Promise<{ queue: number; runs: Run[]; next: number }[]> {
    const { topic, request } = this;
    const wanted: { queue: number; from: number; until: number }[] = [];
    for (const queue of this.due) {
      this.due.delete(queue);
      // A queue added since the read began.
      if (
        !this.next.has(queue) &&
        request.follow &&
        request.queues.length === 0 &&
        (this.awaitsTime || !request.until?.place.case)
      ) {
        this.next.set(queue, 0);
      }
      const from = this.next.get(queue) ?? Infinity;
      const until = Math.min(this.until.get(queue) ?? Infinity, topic.queue(queue).committedNext);
      if (from < until && wanted.push({ queue, from, until }) === QUEUES_AT_ONCE) break;
    }
    return Promise.all(
      wanted.map(async ({ queue, from, until }) => {
        const start = Math.min(Math.max(from, topic.queue(queue).earliest), until);
        if (start === until) return { queue, runs: [], next: until };
        const read = await this.deps.reader.runs(topic, queue, start, until, ROUND_BYTES / wanted.length);
        if (read.next < until) this.due.add(queue);
        return { queue, ...read };
      }),
    );
  }

  private *assemble(round: { queue: number; runs: Run[]; next: number }[]): Generator<Buffer> {
    const { batch } = this;
    const { shard } = this.deps.state;
    if (this.error) return;
    for (const { queue, runs, next } of round) {
      let offset = this.next.get(queue)!;
      const earliest = this.topic.queue(queue).earliest;
      for (const run of runs) {
        const first = Math.max(run.firstOffset, Math.min(earliest, runEnd(run), next));
        if (first > offset) yield* this.gap(queue, offset, first);
        const isInTime = run.storedAtMs >= this.sinceMs && run.storedAtMs < this.untilMs;
        for (const message of isInTime ? messagesOf(run, Math.max(first, offset), next) : []) {
          if (!this.passes(message)) continue;
          if (batch.isFullFor(message)) yield batch.take(shard);
          batch.add(message);
        }
        offset = Math.max(offset, Math.min(runEnd(run), next));
      }
      if (next > offset) yield* this.gap(queue, offset, next);
      this.next.set(queue, next);
    }
    if (!batch.isEmpty) yield batch.take(shard);
  }

  private *gap(queue: number, start: number, end: number): Generator<Buffer> {
    const { topic, batch } = this;
    if (!batch.isEmpty) yield batch.take(this.deps.state.shard);
    const removedEnd = Math.min(Math.max(start, topic.queue(queue).earliest), end);
    const parts = [
      { offset: start, count: removedEnd - start, error: offsetOutOfRange(topic, queue, start) },
      ...stretchesOf(topic.queue(queue).jumps, removedEnd, end).map((one) => ({
        offset: one.start,
        count: one.end - one.start,
        error: lostOffsets(topic, queue, one),
      })),
    ].filter(({ count }) => count > 0);
    yield encode({
      gaps: parts.map(({ offset, count, error }) => ({
        queue,
        offset: BigInt(offset),
        count: BigInt(count),
        error: errorToProto(error),
      })),
    });
  }
}
