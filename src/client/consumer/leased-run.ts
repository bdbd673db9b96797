/**
 * What a consumer holds. Messages stay encoded in the runs that brought them, with one number for each, and are named
 * by spans of a run. A message becomes an object only when its handler starts.
 */
import { Order } from "../../../gen/gantry/v1/group_pb.js";
import { invalid } from "../../common/model/check.js";
import { GantryError } from "../../common/model/errors.js";
import type { LeasedSlice } from "../../common/model/shard-api.js";
import { DecodedMessage } from "../messages/message-decoder.js";
import type { Delivery, Message, OutgoingMessage } from "../messages/types.js";
import type { Source } from "../tracing.js";
import type { Deferred } from "../waiting.js";
import { Emitted } from "./emitted.js";
import type { Failure } from "./handler-errors.js";
import { SliceCursor } from "./slice-cursor.js";

/** The most messages in a run of several slices. */
const JOINED_MESSAGES = 256;

/** The states of a lease. ENDED is final, whether it was settled or lost. */
export const WAITING = 0;
export const RUNNING = 1;
export const ENDED = 2;

/** What must run in order: an order key, or a queue's number. */
export type SequenceKey = string | number;

/** The messages of a run from index `from` to before `to`. */
export interface Span {
  readonly run: LeasedRun;
  from: number;
  to: number;
}

/** Tells the broker what became of leases. `outcome` is for a caller who wants to hear how that went. */
export interface LeaseSettler {
  readonly source: Source;
  ack(run: LeasedRun, from: number, to: number, outcome?: Deferred<void>): void;
  nack(run: LeasedRun, index: number, failure: Failure, outcome?: Deferred<void>): void;
  release(span: Span, outcome?: Deferred<void>): void;
  /** Returns the parts of `spans` whose leases had already ended. */
  extend(spans: readonly Span[]): Promise<Span[]>;
  /** Resolves once the broker has answered all that was settled so far, or the stream has ended. */
  flushed(): Promise<void>;
}

export interface ReplySender {
  send(run: LeasedRun, index: number, request: Message, reply: OutgoingMessage): Promise<boolean>;
}

/** The group's current settings. */
export interface LeaseTerms {
  ackTimeoutMs: number;
  maxLeaseMs: number;
}

/** This consumer's membership on one shard, for as long as one stream lasts. */
export interface ShardMember {
  readonly handle: string;
  readonly shard: number;
  readonly topic: string;
  /** Keeps the sequences of different topics apart. Empty if the consumer has one topic. */
  readonly keyPrefix: string;
  readonly terms: LeaseTerms;
  readonly settler: LeaseSettler;
  readonly replies: ReplySender;
}

interface Loss {
  readonly error: GantryError;
  readonly atMs: number;
}

export function leaseLost(why: string, outcomeUnknown: boolean = false): GantryError {
  return new GantryError("LEASE_LOST", `The message's lease was lost: ${why}.`, {
    hint: "The message may be delivered again, so make handlers safe to repeat.",
    outcomeUnknown,
  });
}

/**
 * Messages with consecutive leases, and the same attempt and priority. They arrived together and are renewed together,
 * so they share a deadline.
 */
export class LeasedRun {
  readonly firstLease: number;
  readonly count: number;
  readonly attempt: number;
  readonly byteLength: number;
  /** Each message's state. For a short run, creating a typed array would cost more than all the rest of the run. */
  readonly states: number[];
  /** How many of its leases have not ended. */
  live: number;
  /** By then the leases have surely run out. The time counts from their arrival, and the broker began to count earlier. */
  deadlineMs: number;
  /** When to renew them or hand them back. Infinity while a renewal is under way. */
  reviewMs: number;
  /** Counts the runs in the order in which they may start, priorities aside. */
  arrival: number = 0;
  /** By index: what the handlers have emitted. */
  emitted: (Emitted | undefined)[] | undefined = undefined;
  private readonly cursor: SliceCursor;
  private losses: Map<number, Loss> | undefined = undefined;
  private controllers: Map<number, AbortController> | undefined = undefined;

  constructor(
    readonly member: ShardMember,
    readonly slices: readonly LeasedSlice[],
    readonly order: Order,
    readonly receivedMs: number,
  ) {
    const { firstLease, attempt } = slices[0]!;
    const count = slices.reduce((sum, slice) => sum + slice.count, 0);
    this.firstLease = firstLease;
    this.count = this.live = count;
    this.attempt = attempt;
    this.byteLength = slices.reduce((sum, { start, end }) => sum + end - start, 0);
    this.states = new Array<number>(count);
    for (let index = 0; index < count; index++) this.states[index] = WAITING;
    this.cursor = new SliceCursor(member.shard, slices);
    this.deadlineMs = this.reviewMs = receivedMs;
  }

  get all(): Span {
    return { run: this, from: 0, to: this.count };
  }

  /** Undefined for a message that waits for no other. */
  keyOf(index: number): SequenceKey | undefined {
    const key = this.keyInTopic(index);
    const { keyPrefix } = this.member;
    return keyPrefix === "" || key === undefined ? key : keyPrefix + key;
  }

  private keyInTopic(index: number): SequenceKey | undefined {
    if (this.order !== Order.KEY) return this.order === Order.QUEUE ? this.slices[0]!.queue : undefined;
    return this.seek(index).readOrderKey() || undefined;
  }

  /** None of these leases may have ended before. */
  end(from: number, to: number): void {
    for (let index = from; index < to; index++) this.states[index] = ENDED;
    this.live -= to - from;
  }

  /** Ends the lease of a message that was started, and aborts its signal. The first loss stands. */
  lose(index: number, error: GantryError): void {
    if (this.states[index] !== ENDED) this.end(index, index + 1);
    if (this.lossOf(index)) return;
    (this.losses ??= new Map()).set(index, { error, atMs: performance.now() });
    const controller = this.controllers?.get(index);
    // Listeners are user code, and must not run in the middle of our bookkeeping.
    if (controller) queueMicrotask((): void => controller.abort(error));
  }

  /** After the lease was lost it does nothing, since the whole attempt is ignored. */
  emit(index: number, topic: string, message: OutgoingMessage): void {
    if (this.states[index] === RUNNING) {
      this.emitted ??= new Array<Emitted | undefined>(this.count);
      return (this.emitted[index] ??= new Emitted()).add(topic, message);
    }
    if (this.lossOf(index)) return;
    throw invalid(
      "The message is settled already, so it can emit nothing.",
      "Emit before the handler returns, or before ack().",
    );
  }

  lossOf(index: number): Loss | undefined {
    return this.losses?.get(index);
  }

  signalOf(index: number): AbortSignal {
    let controller = (this.controllers ??= new Map()).get(index);
    if (!controller) this.controllers.set(index, (controller = new AbortController()));
    const loss = this.lossOf(index);
    if (loss) controller.abort(loss.error);
    return controller.signal;
  }

  offsetOf(index: number): number {
    const found = this.seek(index);
    return found.slice.firstOffset + found.index;
  }

  /** The result is valid until the next call. */
  seek(index: number): SliceCursor {
    return this.cursor.seek(this.firstLease + index);
  }
}

/** A slice with a time to live is timed by itself, and in queue order a run is of one sequence. */
function mayJoin(last: LeasedSlice, next: LeasedSlice, order: Order): boolean {
  return (
    next.firstLease === last.firstLease + last.count &&
    next.attempt === last.attempt &&
    next.priority === last.priority &&
    !(next.sentAtMs || last.sentAtMs) &&
    (order !== Order.QUEUE || next.queue === last.queue)
  );
}

/** The runs of one response. Messages that lay scattered in the log come as a slice each, so short slices are joined. */
export function leasedRuns(
  member: ShardMember,
  slices: readonly LeasedSlice[],
  order: Order,
  receivedMs: number,
): LeasedRun[] {
  const runs: LeasedRun[] = [];
  for (let from = 0, to = 1; from < slices.length; from = to++) {
    for (let { count } = slices[from]!; to < slices.length; to++) {
      count += slices[to]!.count;
      if (count > JOINED_MESSAGES || !mayJoin(slices[to - 1]!, slices[to]!, order)) break;
    }
    runs.push(new LeasedRun(member, slices.slice(from, to), order, receivedMs));
  }
  return runs;
}

export class DeliveredMessage extends DecodedMessage implements Delivery {
  declare readonly attempt: number;
  readonly #run: LeasedRun;
  readonly #index: number;

  constructor(run: LeasedRun, index: number) {
    const found = run.seek(index);
    super(run.member.topic, found.slice.bytes, found.start, found.end, found);
    this.attempt = run.attempt;
    this.#run = run;
    this.#index = index;
  }

  /** Made on first use: an AbortController costs more than all the rest of a delivery. */
  get signal(): AbortSignal {
    return this.#run.signalOf(this.#index);
  }

  get emit(): Delivery["emit"] {
    return (topic, message) => this.#run.emit(this.#index, topic, message);
  }

  get reply(): Delivery["reply"] {
    return (message) => this.#run.member.replies.send(this.#run, this.#index, this, message);
  }
}

/** Adds messages to a list of spans, as part of the last one if they follow it. */
export function appendSpan(spans: Span[], run: LeasedRun, from: number, to: number): void {
  const last = spans[spans.length - 1];
  if (last?.run === run && last.to === from) last.to = to;
  else spans.push({ run, from, to });
}

/** Visits the messages of `spans` that are in this state when they are reached. */
export function forEachIn(state: number, spans: readonly Span[], visit: (run: LeasedRun, index: number) => void): void {
  for (const { run, from, to } of spans) {
    for (let index = from; index < to && run.live > 0; index++) if (run.states[index] === state) visit(run, index);
  }
}

/** The parts of `spans` that are in this state. */
export function partsIn(state: number, spans: readonly Span[]): Span[] {
  const parts: Span[] = [];
  forEachIn(state, spans, (run, index) => appendSpan(parts, run, index, index + 1));
  return parts;
}
