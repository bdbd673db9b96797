/**
 * What a consumer holds. Messages stay encoded in the runs that brought them, with one number for each, and are named
 * by spans of a run. A message becomes an object only when its handler starts.
 */
import { Order } from "../../../gen/gantry/v1/group_pb.js";
import { WireReader } from "../../common/model/encoding/wire.js";
import { invalid } from "../../common/model/check.js";
import { GantryError } from "../../common/model/errors.js";
import type { LeasedSlice } from "../../common/model/shard-api.js";
import { DecodedMessage, readOrderKey, type RunPosition } from "../messages/message-decoder.js";
import type { Delivery, Message, OutgoingMessage } from "../messages/types.js";
import type { Source } from "../tracing.js";
import type { Deferred } from "../waiting.js";
import { Emitted } from "./emitted.js";
import type { Failure } from "./handler-errors.js";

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

const reader = new WireReader(Buffer.alloc(0));

/** Consecutive messages with consecutive leases. They arrived together and are renewed together, so they share a deadline. */
export class LeasedRun implements RunPosition {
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
  /** The message that `seek` last found, at `bytes[messageStart, messageEnd)`, and its order key if that has been read. */
  index: number = -1;
  messageStart: number = 0;
  messageEnd: number;
  orderKey: string | undefined = undefined;
  /** By index: what the handlers have emitted. */
  emitted: (Emitted | undefined)[] | undefined = undefined;
  /** Where each message's length lies. Made only if the messages are looked at out of order. */
  private positions: Uint32Array | undefined = undefined;
  private losses: Map<number, Loss> | undefined = undefined;
  private controllers: Map<number, AbortController> | undefined = undefined;

  constructor(
    readonly member: ShardMember,
    readonly slice: LeasedSlice,
    readonly order: Order,
    readonly receivedMs: number,
  ) {
    this.states = new Array<number>(slice.count);
    for (let index = 0; index < slice.count; index++) this.states[index] = WAITING;
    this.live = slice.count;
    this.messageEnd = slice.start;
    this.deadlineMs = this.reviewMs = receivedMs;
  }

  get shard(): number {
    return this.member.shard;
  }

  get all(): Span {
    return { run: this, from: 0, to: this.slice.count };
  }

  /** Undefined for a message that waits for no other. */
  keyOf(index: number): SequenceKey | undefined {
    const key = this.keyInTopic(index);
    const { keyPrefix } = this.member;
    return keyPrefix === "" || key === undefined ? key : keyPrefix + key;
  }

  private keyInTopic(index: number): SequenceKey | undefined {
    if (this.order !== Order.KEY) return this.order === Order.QUEUE ? this.slice.queue : undefined;
    this.seek(index);
    return (this.orderKey ??= readOrderKey(this.slice.bytes, this.messageStart, this.messageEnd)) || undefined;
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
      this.emitted ??= new Array<Emitted | undefined>(this.slice.count);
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

  seek(index: number): void {
    if (index === this.index) return;
    const at = index === this.index + 1 ? this.messageEnd : (this.positions ??= this.findPositions())[index]!;
    reader.reset(this.slice.bytes, at, this.slice.end);
    this.messageStart = reader.delimited();
    this.messageEnd = reader.at;
    this.index = index;
    this.orderKey = undefined;
  }

  private findPositions(): Uint32Array {
    const { bytes, start, end, count } = this.slice;
    const positions = new Uint32Array(count);
    reader.reset(bytes, start, end);
    for (let index = 0; index < count; index++) {
      positions[index] = reader.at;
      reader.delimited();
    }
    return positions;
  }
}

export class DeliveredMessage extends DecodedMessage implements Delivery {
  declare readonly attempt: number;
  readonly #run: LeasedRun;
  readonly #index: number;

  constructor(run: LeasedRun, index: number) {
    run.seek(index);
    super(run.member.topic, run.slice.bytes, run.messageStart, run.messageEnd, run);
    this.attempt = run.slice.attempt;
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
