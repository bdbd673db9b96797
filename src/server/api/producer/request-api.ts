/**
 * Request and reply. The request's shard stores both messages, and this node holds only the waiting call. The node asks
 * the shard for the reply again and again, with a short wait each time, so the call survives a change of the shard's
 * leader. See engine/shard/send/replies.ts.
 */
import { createHash } from "node:crypto";
import { create } from "@bufbuild/protobuf";
import {
  AwaitReplyRequestSchema,
  StoreReplyRequestSchema,
  type StoreReplyResponse,
  TopicCalls,
} from "../../../../gen/gantry/peer/v1/topic_calls_pb.js";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { ReplyRequest } from "../../../../gen/gantry/v1/consumer_pb.js";
import { type Message, MessageSchema, type ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import type { RequestRequest } from "../../../../gen/gantry/v1/producer_pb.js";
import { callWithRetries, shardsOf } from "../../../cluster/routing/shard-lookup.js";
import { type IncomingMessage, scanMessage } from "../../../common/model/encoding/message-scan.js";
import type { Receipt, SendOutcome } from "../../../common/model/encoding/send-results.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { formatMessageId, type MessageId } from "../../../common/model/ids.js";
import { DEFAULTS, LIMITS } from "../../../common/model/limits.js";
import { afterStoring, checkNotDelayed, noReply } from "../../../common/model/messages/request-rules.js";
import { encode } from "../../../common/rpc/codec.js";
import { type Clock, within } from "../../../common/util/clock.js";
import type { Principal } from "../access/access.js";
import { ownerOf } from "../access/ownership.js";
import { checkFormat, checkKey, checkMessageId, checkRange, invalidField } from "../checks.js";
import type { ApiContext } from "../context.js";
import type { ProducerApi } from "./producer-api.js";

/** Between two waits the caller's right is checked again, and a caller that has gone is noticed. */
const SHARD_WAIT_MS = 2000;
/** A call holds its request's bytes while it waits. Each counts as this much at least, which bounds their number. */
const CALL_BYTES_MIN = Math.floor(LIMITS.waitingRequestBytes / LIMITS.waitingRequests);
/** How long a shard may take to answer the last wait. */
const LAST_ANSWER_MS = 200;
const REQUESTER_BYTES = 6;

/** Runs `store` once the sender's quota and the front's memory budget allow one message of this size. */
export type Admit<Result> = (bytes: number, store: () => Promise<Result>) => Promise<Result>;

/** What only a front knows of a call. */
export interface RequestCall {
  readonly admit: Admit<SendOutcome[]>;
  hasGone(): boolean;
}

function scan(message: Message): IncomingMessage {
  const bytes = encode(MessageSchema, message);
  return scanMessage(bytes, 0, bytes.length);
}

function notConfirmed(timeoutMs: number): GantryError {
  return new GantryError("TIMEOUT", `The request was not confirmed as stored within ${timeoutMs} ms.`, {
    hint: "It may yet be stored. To try again safely, give it an idempotency key.",
    retryable: true,
    outcomeUnknown: true,
  });
}

function keyOfOtherMessage(id: MessageId): GantryError {
  const reason = `The idempotency key belongs to message ${formatMessageId(id)}, which was not sent as a request.`;
  return new GantryError("INVALID_ARGUMENT", reason, { hint: "Give the request a key of its own." });
}

export class RequestApi {
  private waitingBytes: number = 0;
  /** Only topics that have a waiting call. */
  private readonly waitingBytesByTopic: Map<string, number> = new Map();

  constructor(
    private readonly context: ApiContext,
    private readonly producer: Pick<ProducerApi, "send">,
    /** Callers wait in real time. */
    private readonly clock: Clock,
  ) {}

  /** `Producer.Request`. With `waitMs: 0n` it only stores the request, and with `id` it only waits. */
  async request(
    principal: Principal,
    request: RequestRequest,
    call: RequestCall,
  ): Promise<{ id: string; reply?: ReceivedMessage | undefined }> {
    const { access } = this.context;
    const { clock } = this;
    const { topic } = request;
    access.check(principal, "send", { topic });
    checkFormat(this.context.directory, "A request");
    checkRange("timeout_ms", request.timeoutMs, 0, LIMITS.requestTimeoutMs);
    const timeoutMs = Number(request.timeoutMs) || DEFAULTS.requestTimeoutMs;
    const waitMs = Math.min(timeoutMs, Number(request.waitMs ?? timeoutMs));
    if ((request.id === undefined) === (request.message === undefined))
      throw invalidField("message", "exactly one of message and id must be set", "Set message to make a request.");
    const message = request.message && this.markAsRequest(principal, request, timeoutMs);
    const startMs = clock.monotonicMs();
    const release = this.hold(topic, Math.max(CALL_BYTES_MIN, message?.end ?? 0));
    let id: Receipt | undefined;
    try {
      if (message) {
        id = await within(clock, timeoutMs, this.store(principal, topic, message, call));
        if (!id) throw notConfirmed(timeoutMs);
      }
      const awaited = id ?? checkMessageId("id", request.id!);
      const untilMs = startMs + waitMs;
      const waiting = this.awaitReply(principal, topic, awaited, untilMs, waitMs === timeoutMs, call);
      const reply = await within(clock, Math.max(0, untilMs - clock.monotonicMs()) + LAST_ANSWER_MS, waiting);
      if (!reply && request.waitMs === undefined) throw noReply(topic, formatMessageId(awaited), timeoutMs);
      return { id: formatMessageId(awaited), reply };
    } catch (caught) {
      if (!id) throw caught;
      const error = GantryError.from(caught);
      if (id.duplicate && error.code === "INVALID_ARGUMENT") throw keyOfOtherMessage(id);
      throw afterStoring(error, formatMessageId(id));
    } finally {
      release();
    }
  }

  /** `Consumer.Reply`. Whoever may consume a topic sees its requests, and may answer them. */
  async reply(
    principal: Principal,
    request: ReplyRequest,
    admit: Admit<StoreReplyResponse>,
  ): Promise<{ duplicate: boolean }> {
    const { access, shards } = this.context;
    access.check(principal, "consume", { topic: request.topic });
    checkFormat(this.context.directory, "A reply");
    const id = checkMessageId("id", request.id);
    const { message = create(MessageSchema) } = request;
    checkNotDelayed("reply", message);
    const stored = create(StoreReplyRequestSchema, { id: serialOf(id), message: scan(message).bytes });
    const topic = this.topicOf(request.topic, id);
    const { duplicate } = await admit(stored.message.length, () =>
      callWithRetries(shards, id.shard, (shard) => shard.administer(TopicCalls.method.storeReply, { topic }, stored)),
    );
    return { duplicate };
  }

  private markAsRequest(principal: Principal, request: RequestRequest, timeoutMs: number): IncomingMessage {
    const { message, retryKey = "" } = request;
    checkKey("retry_key", retryKey);
    checkNotDelayed("request", message!);
    return scan({
      ...message!,
      idempotencyKey: message!.idempotencyKey || retryKey,
      replyByMs: BigInt(Math.ceil(this.context.clock.wallMs() + timeoutMs)),
      requester: BigInt(this.requesterOf(principal)),
    });
  }

  /** Identifies who may fetch the reply. Consumers can read this field, so it holds a hash of the principal's name. */
  private requesterOf(principal: Principal): number {
    const owner = ownerOf(this.context.access, principal);
    return owner === "" ? 0 : createHash("sha256").update(owner).digest().readUIntBE(0, REQUESTER_BYTES);
  }

  /**
   * Reserves memory for a waiting call, and returns the function that frees it. One topic may use only half of the
   * limit, so that a topic whose responders are down does not block requests to the others.
   */
  private hold(topic: string, bytes: number): () => void {
    const { waitingBytesByTopic: byTopic } = this;
    const isFull = this.waitingBytes + bytes > LIMITS.waitingRequestBytes;
    if (isFull || (byTopic.get(topic) ?? 0) + bytes > LIMITS.waitingRequestBytes / 2) {
      const whose = isFull ? "requests" : `requests to topic ${quote(topic)}`;
      throw new GantryError("BROKER_BUSY", `Too many ${whose} are waiting for replies.`, {
        hint: "Check that their consumers are running and reply, or make fewer requests at once.",
        retryable: true,
      });
    }
    const count = (change: number): void => {
      const total = (byTopic.get(topic) ?? 0) + change;
      this.waitingBytes += change;
      if (total > 0) byTopic.set(topic, total);
      else byTopic.delete(topic);
    };
    count(bytes);
    return (): void => count(-bytes);
  }

  private async store(
    principal: Principal,
    topic: string,
    message: IncomingMessage,
    call: RequestCall,
  ): Promise<Receipt> {
    const send = (): Promise<SendOutcome[]> => this.producer.send(principal, { topic, messages: [message] });
    const [outcome] = await call.admit(message.end, send);
    if (outcome instanceof GantryError) throw outcome;
    return outcome!;
  }

  private async awaitReply(
    principal: Principal,
    name: string,
    id: MessageId,
    untilMs: number,
    timesOut: boolean,
    call: RequestCall,
  ): Promise<ReceivedMessage | undefined> {
    const { access, shards } = this.context;
    const { clock } = this;
    const requester = this.requesterOf(principal);
    for (let isOver = false; !isOver && !call.hasGone();) {
      const topic = this.topicOf(name, id);
      const { reply } = await callWithRetries(
        shards,
        id.shard,
        (shard) => {
          const leftMs = Math.max(0, untilMs - clock.monotonicMs());
          isOver = leftMs <= SHARD_WAIT_MS;
          const wait = { waitMs: Math.min(leftMs, SHARD_WAIT_MS), isLast: isOver && timesOut };
          const asked = create(AwaitReplyRequestSchema, { id: serialOf(id), requester, ...wait });
          return shard.administer(TopicCalls.method.awaitReply, { topic }, asked);
        },
        untilMs,
      ).catch((caught: unknown): { reply?: ReceivedMessage } => {
        // The time ran out while the shard had no leader.
        if ((isOver = GantryError.from(caught).retryable && clock.monotonicMs() >= untilMs)) return {};
        throw caught;
      });
      access.check(principal, "send", { topic: name });
      if (reply) return reply;
    }
    return undefined;
  }

  private topicOf(name: string, id: MessageId): TopicDefinition {
    const topic = this.context.resolver.topic(name);
    if (shardsOf(topic).includes(id.shard)) return topic;
    throw new GantryError("MESSAGE_NOT_FOUND", `Topic ${quote(name)} has no request ${formatMessageId(id)}.`, {
      hint: "Check the topic and the id.",
    });
  }
}

function serialOf({ epoch, serial }: MessageId): { epoch: number; serial: number } {
  return { epoch, serial };
}
