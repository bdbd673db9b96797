/**
 * One Settle stream to a broker, shared by all of a client's consumers there. Settlements that are made in one turn of
 * the event loop share a frame. Each is sent again, in order, until it is answered or its sender leaves. When
 * the broker refuses one settlement, only its sender pauses, so a shard without a leader holds up no other shard.
 */
import type { MessageInitShape } from "@bufbuild/protobuf";
import {
  AckResponseSchema,
  Consumer,
  type LeaseRange,
  type RefusedLeases,
  type SettlementSchema,
  SettleRequestSchema,
  SettleResponseSchema,
} from "../../../../gen/gantry/v1/consumer_pb.js";
import { errorFromProto } from "../../../common/model/encoding/error-proto.js";
import {
  ackAndSendIn,
  type EmittingAck,
  encodeAck,
  encodeAckAndSend,
  readDone,
} from "../../../common/model/encoding/settle-frames.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Channel, ClientStream } from "../../../common/rpc/client/channel.js";
import { decode, encode } from "../../../common/rpc/codec.js";
import { isTransient } from "../../connection/failures.js";
import { Backoff } from "../../connection/retry.js";
import { streamEnded } from "../../connection/watched-stream.js";

/** A frame ends with the settlement that takes it past either. */
const FRAME_BYTES = 256 * 1024;
const FRAME_SETTLEMENTS = 1024;
/** Proxies limit the size of a request, and to them a stream is one request. So it is replaced at the next pause. */
const STREAM_BYTES = 256 * 1024;
/** A stream is given up after this many ticks with no answer, and ended after as many with no use. */
const TICK_MS = 2500;
const QUIET_TICKS_MAX = 4;
/** How long unary calls are used before a broker that did not know the stream is asked again. */
const UNARY_MS = 60_000;

export type SettleAction =
  | Exclude<NonNullable<MessageInitShape<typeof SettlementSchema>["action"]>, { case: "ackAndSend" | undefined }>
  | { readonly case: "ackAndSend"; readonly value: EmittingAck };

export interface Answer {
  /** Undefined if its sender left before the answer came. */
  readonly stale: readonly LeaseRange[] | undefined;
  /** The leases whose emitted messages cannot be sent. */
  readonly refused?: readonly RefusedLeases[] | undefined;
  /** An earlier try may have taken effect. */
  readonly outcomeUnknown: boolean;
}

export interface SettlementSender {
  /** The broker refuses to settle at all. */
  refused(error: GantryError): void;
}

interface SenderState {
  readonly backoff: Backoff;
  /** The broker refused one of its settlements. It sends nothing until its backoff has passed. */
  isPaused: boolean;
}

interface Pending {
  readonly id: number;
  readonly sender: SettlementSender;
  readonly action: SettleAction;
  readonly resolve: (answer: Answer) => void;
  isSent: boolean;
  outcomeUnknown: boolean;
}

function encodeSettlement({ id, action }: Pending): Buffer {
  if (action.case === "ack") return encodeAck(id, action.value.ranges as LeaseRange[]);
  if (action.case === "ackAndSend") return encodeAckAndSend(id, action.value);
  return encode(SettleRequestSchema, { settlements: [{ id: BigInt(id), action }] });
}

/** The request of the call that does the same. */
function encodeUnary(pending: Pending): Buffer {
  const { action } = pending;
  if (action.case === "ackAndSend") return ackAndSendIn(encodeSettlement(pending))!.encoded;
  return encode(Consumer.method[action.case].input, action.value as never);
}

export class SharedSettleStream {
  private static readonly byChannel: WeakMap<Channel, SharedSettleStream> = new WeakMap();
  private readonly senders: Map<SettlementSender, SenderState> = new Map();
  /** In the order submitted. */
  private readonly pending: Map<number, Pending> = new Map();
  private readonly backoff: Backoff = new Backoff();
  private unsent: Pending[] = [];
  private beforeFlush: (() => void)[] = [];
  private lastId: number = 0;
  private call: { stream: ClientStream; sentBytes: number; hasAnswered: boolean; ticker: NodeJS.Timeout } | undefined;
  private quietTicks: number = 0;
  private isFlushDue: boolean = false;
  /** It is backing off, or making a unary call. */
  private isWaiting: boolean = false;
  private unaryUntilMs: number = 0;

  private constructor(private readonly channel: Channel) {}

  static join(channel: Channel, sender: SettlementSender): SharedSettleStream {
    const stream = SharedSettleStream.byChannel.get(channel) ?? new SharedSettleStream(channel);
    SharedSettleStream.byChannel.set(channel, stream);
    stream.senders.set(sender, { backoff: new Backoff(), isPaused: false });
    return stream;
  }

  /** Gives up the sender's unanswered settlements. */
  leave(sender: SettlementSender): void {
    this.senders.delete(sender);
    for (const pending of this.pending.values()) {
      if (pending.sender !== sender) continue;
      pending.outcomeUnknown ||= pending.isSent;
      this.finish(pending, undefined);
    }
    // An open stream would keep the process alive.
    if (this.senders.size === 0) this.detach()?.cancel();
  }

  submit(sender: SettlementSender, action: SettleAction): Promise<Answer> {
    return new Promise((resolve: Pending["resolve"]): void => {
      if (!this.senders.has(sender)) return resolve({ stale: undefined, outcomeUnknown: false });
      const pending = { id: ++this.lastId, sender, action, resolve, isSent: false, outcomeUnknown: false };
      this.pending.set(pending.id, pending);
      this.unsent.push(pending);
      this.flushSoon();
    });
  }

  /** Runs `prepare` at the end of this turn of the event loop, in time for its settlements to go in the next frame. */
  flushSoon(prepare?: () => void): void {
    if (prepare) this.beforeFlush.push(prepare);
    if (this.isFlushDue) return;
    this.isFlushDue = true;
    setImmediate((): void => {
      for (const each of this.beforeFlush) each();
      this.beforeFlush = [];
      this.isFlushDue = false;
      this.flush();
    });
  }

  private flush(): void {
    if (this.isWaiting || this.unsent.length === 0) return;
    const batch: Pending[] = [];
    const paused: Pending[] = [];
    for (const pending of this.unsent) {
      if (this.pending.has(pending.id)) (this.senders.get(pending.sender)!.isPaused ? paused : batch).push(pending);
    }
    this.unsent = paused;
    if (batch.length === 0) return;
    if (performance.now() < this.unaryUntilMs) return void this.sendUnary(batch);
    try {
      this.send(batch);
    } catch (caught) {
      this.fail(GantryError.from(caught), false);
    }
  }

  private send(batch: readonly Pending[]): void {
    // Encoded requests, joined, are one request.
    let frame: Buffer[] = [];
    let bytes = 0;
    for (const [index, pending] of batch.entries()) {
      const call = (this.call ??= this.open());
      const part = encodeSettlement(pending);
      pending.isSent = true;
      bytes += part.length;
      // A settlement with messages may fill a request by itself, and the broker reads it faster alone.
      const next = batch[index + 1];
      const mayGoOn = next && pending.action.case !== "ackAndSend" && next.action.case !== "ackAndSend";
      if (frame.push(part) < FRAME_SETTLEMENTS && bytes < FRAME_BYTES && mayGoOn) continue;
      call.stream.write(frame.length === 1 ? part : Buffer.concat(frame, bytes));
      call.sentBytes += bytes;
      frame = [];
      bytes = 0;
    }
    if (this.pending.size === batch.length) this.quietTicks = 0;
  }

  private open(): NonNullable<SharedSettleStream["call"]> {
    const stream: ClientStream = this.channel.duplexRaw(Consumer.method.settle, {
      message: (bytes: Buffer): void => this.receive(bytes),
      end: (error: GantryError = streamEnded(this.channel)): void => {
        if (this.call?.stream !== stream) return;
        const { hasAnswered } = this.call;
        this.detach();
        this.fail(error, hasAnswered);
      },
    });
    this.quietTicks = 0;
    return { stream, sentBytes: 0, hasAnswered: false, ticker: setInterval((): void => this.tick(), TICK_MS).unref() };
  }

  /** Forgets the current stream, so that its end is ignored. */
  private detach(): ClientStream | undefined {
    const { call } = this;
    this.call = undefined;
    clearInterval(call?.ticker);
    return call?.stream;
  }

  /** Counting ticks, not time, keeps a blocked event loop from passing for a silent broker. */
  private tick(): void {
    if (++this.quietTicks <= QUIET_TICKS_MAX) return;
    if (this.pending.size === 0) this.detach()?.end();
    else this.call?.stream.cancel(streamEnded(this.channel));
  }

  private receive(bytes: Buffer): void {
    this.quietTicks = 0;
    if (this.call) this.call.hasAnswered = true;
    const results =
      readDone(bytes)?.map((id) => ({ id, stale: [], refused: undefined, error: undefined })) ??
      decode(SettleResponseSchema, bytes).results;
    for (const { id, stale, refused, error } of results) {
      const pending = this.pending.get(Number(id));
      if (pending && error) this.retryRefused(pending, errorFromProto(error));
      else if (pending) this.succeed(pending, stale, refused);
    }
    if (this.pending.size === 0 && this.call && this.call.sentBytes >= STREAM_BYTES) this.detach()?.end();
  }

  /**
   * An error on a stream that had worked is never final: it may be a proxy's limit or an expired credential. If the error
   * lasts, the next stream meets it too.
   */
  private fail(error: GantryError, hasAnswered: boolean): void {
    const isUnknownCall = error.code === "ADDRESS_UNUSABLE";
    if (isUnknownCall) this.unaryUntilMs = performance.now() + UNARY_MS;
    const all = [...this.pending.values()];
    for (const pending of all) pending.outcomeUnknown ||= pending.isSent && hasAnswered;
    this.unsent = [];
    this.retry(all, error, hasAnswered || isUnknownCall);
  }

  private requeue(failed: readonly Pending[], error: GantryError, isExcused: boolean): void {
    for (const pending of failed) {
      pending.outcomeUnknown ||= pending.isSent && error.outcomeUnknown;
      pending.isSent = false;
      this.unsent.push(pending);
    }
    if (!isExcused && !isTransient(error) && !error.retryable) for (const { sender } of failed) sender.refused(error);
  }

  private retryRefused(pending: Pending, error: GantryError): void {
    const state = this.senders.get(pending.sender)!;
    this.requeue([pending], error, false);
    if (state.isPaused) return;
    state.isPaused = true;
    setTimeout((): void => {
      state.isPaused = false;
      this.flushInOrder();
    }, state.backoff.nextDelayMs()).unref();
  }

  /** The call itself has failed, so every sender waits. */
  private retry(failed: readonly Pending[], error: GantryError, isExcused: boolean): void {
    this.requeue(failed, error, isExcused);
    if (failed.length === 0 || this.isWaiting) return;
    this.isWaiting = true;
    setTimeout((): void => this.resume(), this.backoff.nextDelayMs()).unref();
  }

  private resume(): void {
    this.isWaiting = false;
    this.flushInOrder();
  }

  private flushInOrder(): void {
    this.unsent.sort((a, b) => a.id - b.id);
    this.flush();
  }

  /** For a broker that has yet to be upgraded. One call at a time keeps the order. */
  private async sendUnary(batch: Pending[]): Promise<void> {
    this.isWaiting = true;
    for (const [index, pending] of batch.entries()) {
      if (!this.pending.has(pending.id)) continue;
      const method = Consumer.method[pending.action.case];
      try {
        pending.isSent = true;
        const request = encodeUnary(pending);
        const response = await this.channel.unaryRaw(method, request, { timeoutMs: QUIET_TICKS_MAX * TICK_MS });
        // The responses begin with the same fields.
        this.succeed(pending, decode(AckResponseSchema, response).stale);
      } catch (caught) {
        this.isWaiting = false;
        this.unsent = this.unsent.concat(batch.slice(index + 1));
        return this.retry([pending], GantryError.from(caught), false);
      }
    }
    this.resume();
  }

  private succeed(pending: Pending, stale: readonly LeaseRange[], refused?: Answer["refused"]): void {
    this.backoff.resetDelay();
    this.senders.get(pending.sender)?.backoff.resetDelay();
    this.finish(pending, stale, refused);
  }

  private finish({ id, resolve, outcomeUnknown }: Pending, stale: Answer["stale"], refused?: Answer["refused"]): void {
    this.pending.delete(id);
    resolve({ stale, refused, outcomeUnknown });
  }
}
