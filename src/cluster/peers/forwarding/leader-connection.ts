/**
 * One stream, on a connection of its own, that carries all of this node's calls to one shard's leader. Calls keep their
 * order, and a call that fails says whether the leader may have run it.
 */
import {
  type ForwardResponse,
  Forwarding,
  ForwardRequestSchema,
  ForwardResponseSchema,
} from "../../../../gen/gantry/peer/v1/forwarding_pb.js";
import type { GroupDefinition, TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { Clock, Timer } from "../../../common/util/clock.js";
import { SILENCE_TICKS, startTicking, TICK_MS } from "../../../common/model/cluster/cluster-timing.js";
import { errorFromProto } from "../../../common/model/encoding/error-proto.js";
import { GantryError, quote, withOutcome } from "../../../common/model/errors.js";
import { PROTOCOL } from "../../../common/model/cluster/protocol.js";
import type { Page } from "../../../common/model/shard-api.js";
import type { Channel, ClientStream } from "../../../common/rpc/client/channel.js";
import { decode, encode } from "../../../common/rpc/codec.js";
import { type ForwardedOperation, StreamHeartbeat, type RequestStep, TOPIC_SLOTS } from "./forward-protocol.js";
import { linkClosed, openPeerChannel, type PeerCredentials } from "../peer-channel.js";

/** A connected leader has this long to answer a call. */
const CALL_TICKS = 300;
/** A connection with no call on it is closed after this long. */
const IDLE_TICKS = 100;
/** How long a closed connection has to tell the leader that its members stopped, rather than were lost. */
const LINGER_MS = 500;

export interface ConnectionOptions {
  readonly hello: { clusterId: string; shard: number; broker: string; address: string };
  readonly credentials?: PeerCredentials | undefined;
  readonly clock: Clock;
  /** How long the leader has to say welcome. */
  readonly dialTicks: number;
  /** Turns a failure of the connection into the error that callers get. */
  explain(cause: GantryError, wasWelcomed: boolean): GantryError;
}

export interface CallPlan {
  readonly operation: ForwardedOperation;
  readonly topic?: TopicDefinition;
  readonly group?: GroupDefinition;
  readonly page?: Partial<Page>;
  /** If the answer is lost, the outcome is unknown. */
  readonly writes?: boolean;
  /** The call may stay silent for ever. Otherwise its first response has a deadline. */
  readonly mayIdle?: boolean;
}

/** Never called before `LeaderConnection.begin` has returned. */
export interface CallListener {
  /** An answer is the last step. */
  step(step: ForwardResponse["step"]): void;
  fail(error: GantryError): void;
  tick?(): void;
}

/** Both do nothing once the call is over. */
export interface OpenCall {
  send(step: RequestStep): void;
  hangUp(lost?: boolean): void;
}

interface Pending {
  readonly listener: CallListener;
  readonly writes: boolean;
  ticksLeft: number;
}

export class LeaderConnection {
  closed: boolean = false;
  private readonly channel: Channel;
  private readonly stream: ClientStream;
  private readonly ticker: Timer;
  private readonly heartbeat: StreamHeartbeat = new StreamHeartbeat();
  private readonly calls: Map<number, Pending> = new Map();
  /** By topic id, oldest first. */
  private readonly slots: Map<string, { slot: number; version: number }> = new Map();
  /** Requests wait here for the welcome, so that if it never comes they are known not to have run. */
  private unsent: Buffer[] | undefined = [];
  private lastNumber: number = 0;
  private idleTicks: number = 0;
  private linger: Timer | undefined;

  constructor(private readonly options: ConnectionOptions) {
    this.channel = openPeerChannel(options.hello.address, options.credentials);
    this.stream = this.channel.duplexRaw(Forwarding.method.forward, {
      message: (bytes: Buffer): void => this.receive(bytes),
      end: (error: GantryError | undefined): void => {
        this.failed(error ?? linkClosed("It closed the connection."));
        this.linger?.cancel();
        this.channel.close();
      },
    });
    this.stream.write(
      encode(ForwardRequestSchema, { step: { case: "hello", value: { ...options.hello, protocol: PROTOCOL } } }),
    );
    this.ticker = startTicking(options.clock, (): void => this.tick());
  }

  /** The leader begins calls in the order in which they are begun here. */
  begin(plan: CallPlan, listener: CallListener): OpenCall {
    const { operation, topic, group, page, writes = false, mayIdle = false } = plan;
    const number = ++this.lastNumber;
    const held = topic && this.slots.get(topic.id);
    const isNew = topic !== undefined && held?.version !== topic.version;
    const [evictedId, evicted] =
      isNew && !held && this.slots.size === TOPIC_SLOTS ? this.slots.entries().next().value! : [];
    const topicSlot = topic ? ((held ?? evicted)?.slot ?? this.slots.size + 1) : 0;
    const call = {
      operation,
      topicSlot,
      topic: isNew ? topic : undefined,
      group,
      pageSize: page?.size,
      pageToken: page?.token,
    };
    this.write(number, { case: "call", value: call });
    if (evictedId !== undefined) this.slots.delete(evictedId);
    if (isNew) this.slots.set(topic.id, { slot: topicSlot, version: topic.version });
    this.calls.set(number, { listener, writes, ticksLeft: mayIdle ? Infinity : CALL_TICKS });
    this.idleTicks = 0;
    return {
      send: (step: RequestStep): void => void (this.calls.has(number) && this.write(number, step)),
      hangUp: (lost: boolean = false): void => this.hangUp(number, lost),
    };
  }

  /** Open calls fail with `error`. Its `outcomeUnknown` is kept only for writes that were sent. */
  close(error: GantryError): void {
    if (this.closed) return;
    this.closed = true;
    this.ticker.cancel();
    const calls = [...this.calls.values()];
    this.calls.clear();
    const mayHaveRun = error.outcomeUnknown && !this.unsent;
    if (this.unsent) {
      this.channel.close();
    } else {
      this.write(0, { case: "goodbye", value: {} });
      this.stream.end();
      this.linger = this.options.clock.after(LINGER_MS, (): void => this.channel.close());
    }
    const [refused, unknown] = [withOutcome(error, false), withOutcome(error, true)];
    for (const { listener, writes } of calls) listener.fail(writes && mayHaveRun ? unknown : refused);
  }

  private failed(cause: GantryError): void {
    if (!this.closed) this.close(this.options.explain(cause, !this.unsent));
  }

  private hangUp(number: number, lost: boolean): void {
    if (this.calls.delete(number)) this.write(number, { case: "hangup", value: { lost } });
  }

  private write(number: number, step: RequestStep): void {
    const request = encode(ForwardRequestSchema, { number, step });
    this.heartbeat.sent();
    if (this.unsent) this.unsent.push(request);
    else this.stream.write(request);
  }

  private receive(bytes: Buffer): void {
    if (this.closed) return;
    this.heartbeat.heard();
    const { number, step } = decode(ForwardResponseSchema, bytes);
    if (step.case === "welcome") {
      for (const request of this.unsent ?? []) this.stream.write(request);
      this.unsent = undefined;
    }
    const call = this.calls.get(number);
    if (!call) return;
    call.ticksLeft = Infinity;
    if (step.case === "answer" || step.case === "error") this.calls.delete(number);
    if (step.case === "error") call.listener.fail(errorFromProto(step.value));
    else call.listener.step(step);
  }

  private tick(): void {
    if (this.heartbeat.tick() && !this.unsent) this.write(0, undefined);
    const limitTicks = this.unsent ? this.options.dialTicks : SILENCE_TICKS;
    if (this.heartbeat.ticksSinceHeard >= limitTicks) {
      return this.failed(linkClosed(`It has not answered for ${(limitTicks * TICK_MS) / 1000} s.`));
    }
    if (this.calls.size === 0 && ++this.idleTicks >= IDLE_TICKS)
      return this.close(linkClosed("The connection is idle."));
    for (const [number, call] of this.calls) {
      call.listener.tick?.();
      if (--call.ticksLeft > 0) continue;
      this.hangUp(number, false);
      call.listener.fail(this.timeout(call.writes));
    }
  }

  private timeout(outcomeUnknown: boolean): GantryError {
    const { broker, address, shard } = this.options.hello;
    const seconds = (CALL_TICKS * TICK_MS) / 1000;
    return new GantryError(
      "TIMEOUT",
      `Broker ${quote(broker)} at ${address} took over ${seconds} s for a call to shard ${shard}.`,
      {
        hint: "Check its disk and its log, and try again.",
        retryable: true,
        outcomeUnknown,
      },
    );
  }
}
