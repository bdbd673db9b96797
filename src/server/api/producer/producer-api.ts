import { create, type MessageInitShape } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import {
  type BatchSequence,
  type CancelDelayedRequest,
  type CheckTransactionsRequest,
  type EndTransactionRequest,
  type EndTransactionResponse,
  EndTransactionResponseSchema,
  type EndTransactionResultSchema,
  type EndTransactionsRequest,
} from "../../../../gen/gantry/v1/producer_pb.js";
import { Outcome, OutcomeSchema, type TransactionOptions } from "../../../../gen/gantry/v1/transaction_pb.js";
import { errorToProto } from "../../../common/model/encoding/error-proto.js";
import { type ErrorCode, GantryError, quote, withOutcome } from "../../../common/model/errors.js";
import { KeyOrder } from "../../../common/model/messages/key-order.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import { checkName, noSuchQueue } from "../../../common/model/names.js";
import type { SendOutcome } from "../../../common/model/encoding/send-results.js";
import type { BatchPart } from "../../../common/model/shard-api.js";
import { mergeAllChecks, mergeChecks } from "../../../cluster/routing/merge-checks.js";
import type { ResponseStream } from "../../../cluster/routing/response-stream.js";
import { sendVia } from "../../../cluster/routing/relay-send.js";
import { confine, routeSend } from "../../../cluster/routing/route-send.js";
import { requireShard, shardsOf } from "../../../cluster/routing/shard-lookup.js";
import { ANY_TOPIC, checkWhileOpen, type Principal } from "../access/access.js";
import { checkEnum, checkMessageId, invalidField, notUpgraded } from "../checks.js";
import type { ApiContext } from "../context.js";
import { cancelByKey } from "./cancel-by-key.js";
import { callerOf, ownerOf, ownSequence } from "../access/ownership.js";
import { type PrepareAll, prepareAll } from "./prepare-all.js";
import { checkSequence, checkTransaction, noMessages } from "./send-checks.js";
import { tooLarge } from "../../../common/model/at-limit.js";
import { checkLimit, delayedHalf, MESSAGE_LIMITS, overLimit } from "../../../common/model/messages/message-rules.js";

/** These concern a whole shard, not one transaction. They fail the call, which clients then repeat. */
const SHARD_FAILURES: ReadonlySet<ErrorCode> = new Set([
  "NOT_LEADER",
  "UNAVAILABLE",
  "BROKER_BUSY",
  "TIMEOUT",
  "CLOSED",
]);

/** A send whose messages have been through `scanMessage`. One that failed it keeps its place as the error. */
export interface Send {
  readonly topic: string;
  readonly messages: (IncomingMessage | GantryError)[];
  readonly transaction?: TransactionOptions | undefined;
  readonly sequence?: BatchSequence | undefined;
}

/** A numbered batch with messages of several topics. */
export interface MixedSend {
  readonly topics: readonly Send[];
  readonly sequence: BatchSequence;
}

/** Why none of a batch of several topics was taken. */
export interface TopicRefusal {
  readonly topic: string;
  readonly error: GantryError;
}

type EndResult = MessageInitShape<typeof EndTransactionResultSchema>;

function timingRefusal(message: IncomingMessage, inTransaction: boolean, nowMs: number): GantryError | undefined {
  if (inTransaction) return delayedHalf();
  const aheadMs = message.deliverAtMs - nowMs;
  return aheadMs > MESSAGE_LIMITS.deliverAt.max ? overLimit(MESSAGE_LIMITS.deliverAt, aheadMs) : undefined;
}

/** Refuses in place the messages whose timing or options are not allowed, and returns how many are left. */
function checkMessages({ messages, transaction }: Send, nowMs: number, allowsOptions: boolean): number {
  if (messages.length === 0) throw noMessages();
  checkLimit(MESSAGE_LIMITS.batchMessages, messages.length);
  const order = new KeyOrder();
  let accepted = 0;
  let bytes = 0;
  for (let place = 0; place < messages.length; place++) {
    const message = messages[place]!;
    if (message instanceof GantryError) continue;
    const timed = message.delayMs > 0 || message.deliverAtMs > 0;
    let refusal = timed ? timingRefusal(message, transaction !== undefined, nowMs) : undefined;
    if (message.hasDeliveryOptions && !allowsOptions) refusal = notUpgraded("A priority or a time to live");
    const error = refusal ? order.refuse(message, refusal) : order.refusalOf(message);
    if (error) {
      messages[place] = error;
    } else {
      accepted++;
      bytes += message.end - message.start;
    }
  }
  checkLimit(MESSAGE_LIMITS.batchBytes, bytes);
  return accepted;
}

function refuseUnknownQueues(topic: TopicDefinition, messages: Send["messages"]): void {
  const queues = topic.queueShards.length;
  for (let place = 0; place < messages.length; place++) {
    const message = messages[place]!;
    if (message instanceof GantryError || message.queue < queues) continue;
    messages[place] = noSuchQueue(topic.settings!.name, message.queue, queues, "queue");
  }
}

/**
 * A shard can learn that a topic is deleted before this node does, and its error would fail every topic of the batch.
 * So the client is told to retry. By then this node knows which topic is gone.
 */
function retryAfterDeletion(caught: unknown): never {
  const { code, reason, outcomeUnknown } = GantryError.from(caught);
  if (code !== "TOPIC_NOT_FOUND") throw caught;
  throw new GantryError("UNAVAILABLE", reason, { hint: "Send the batch again.", retryable: true, outcomeUnknown });
}

function isResend(sequence: BatchSequence | undefined): sequence is BatchSequence {
  return sequence !== undefined && sequence.resendAgeMs > 0n;
}

/**
 * A resend must go to the shard of its first try. If the topic has left that shard, a retryable error would make the
 * client resend for ever, so this error is final.
 */
function checkResentTopic(topic: TopicDefinition, sequence: BatchSequence | undefined): void {
  if (!isResend(sequence) || shardsOf(topic).includes(sequence.shard)) return;
  const reason = `Topic ${quote(topic.settings!.name)} no longer has a queue on shard ${sequence.shard}.`;
  throw new GantryError("TOPIC_NOT_FOUND", reason, { hint: "It may have been made again. Send the messages anew." });
}

/** The operations of the Producer service. */
export class ProducerApi {
  constructor(private readonly context: ApiContext) {}

  /** One outcome for each message. A topic's sends are stored in the order of the calls. Takes over `send.messages`. */
  async send(principal: Principal, send: Send): Promise<SendOutcome[]> {
    const { access, resolver, shards, clock, directory } = this.context;
    const { messages, sequence } = send;
    access.check(principal, "send", { topic: send.topic });
    const transaction = send.transaction && checkTransaction(send.transaction);
    if (sequence) checkSequence(sequence);
    if (checkMessages(send, clock.wallMs(), directory.allowsFormat(2)) === 0 && !sequence)
      return messages as GantryError[];
    const found = resolver.topicForUse(principal, send.topic);
    const topic = found instanceof Promise ? await found : found;
    checkResentTopic(topic, sequence);
    refuseUnknownQueues(topic, messages);
    const owner = ownerOf(access, principal);
    return routeSend(shards, {
      topic,
      messages,
      transaction,
      owner,
      sequence: sequence && ownSequence(owner, sequence),
    });
  }

  /**
   * Returns one outcome for each message, topic after topic.
   *
   * If one topic cannot be sent to, the whole batch is refused. The shard then refuses the producer's later batches too,
   * so none of their messages overtakes one of these.
   *
   * A resend with a deleted topic is the exception. It cannot leave that topic out, and only the shard knows whether
   * the first try was stored. So the batch goes on to the shard, and only the deleted topic's messages fail.
   */
  async sendMixed(principal: Principal, { topics, sequence }: MixedSend): Promise<SendOutcome[] | TopicRefusal> {
    const { access, resolver, shards, clock, directory } = this.context;
    if (!directory.allowsFormat(2)) {
      throw invalidField("topics", "the cluster is not fully upgraded", "Send a batch for each topic.");
    }
    checkSequence(sequence);
    const nowMs = clock.wallMs();
    const messages: Send["messages"] = [];
    const parts: BatchPart[] = [];
    const named = new Set<string>();
    let deleted: TopicRefusal | undefined;
    for (const send of topics) {
      if (named.has(send.topic)) {
        throw invalidField("topics", `it names ${quote(send.topic)} twice`, "Put a topic's messages together.");
      }
      named.add(send.topic);
      try {
        access.check(principal, "send", { topic: send.topic });
        checkMessages(send, nowMs, true);
        const found = resolver.topicForUse(principal, send.topic);
        const topic = found instanceof Promise ? await found : found;
        checkResentTopic(topic, sequence);
        refuseUnknownQueues(topic, send.messages);
        for (const message of confine(topic, send.messages, sequence.shard)) messages.push(message);
        parts.push({ topic, end: messages.length });
      } catch (caught) {
        if (!(caught instanceof GantryError)) throw caught;
        const refusal = { topic: send.topic, error: caught };
        if (caught.code !== "TOPIC_NOT_FOUND" || !isResend(sequence)) return refusal;
        deleted = refusal;
        for (let left = send.messages.length; left > 0; left--) messages.push(caught);
      }
    }
    const last = parts.pop();
    if (!last) return deleted!;
    parts.push({ topic: last.topic, end: messages.length });
    const owner = ownerOf(access, principal);
    const batch = { topic: parts[0]!.topic, parts, messages, owner, sequence: ownSequence(owner, sequence) };
    return sendVia(shards, sequence.shard, batch).catch(retryAfterDeletion);
  }

  prepareAll(principal: Principal, request: PrepareAll): ReturnType<typeof prepareAll> {
    return prepareAll(this.context, principal, request);
  }

  async endTransaction(principal: Principal, { id, outcome }: EndTransactionRequest): Promise<EndTransactionResponse> {
    const { access, shards, directory } = this.context;
    access.check(principal, "send", ANY_TOPIC);
    const messageId = checkMessageId("id", id);
    checkEnum("outcome", OutcomeSchema, outcome);
    if (outcome === Outcome.UNSPECIFIED)
      throw invalidField("outcome", "it is missing", "Use OUTCOME_COMMIT or OUTCOME_ROLLBACK.");
    // A leader that knows only format version 1 would end the transaction on this outcome.
    if (outcome === Outcome.UNKNOWN && !directory.allowsFormat(2)) return create(EndTransactionResponseSchema);
    const shard = shards.shard(messageId.shard);
    if (shard) return shard.endTransaction(messageId, outcome, callerOf(access, principal));
    throw new GantryError("TRANSACTION_NOT_FOUND", `There is no transaction ${quote(id)}.`, {
      hint: "See the open ones with: gantry transaction list",
    });
  }

  async endTransactions(
    principal: Principal,
    { transactions }: EndTransactionsRequest,
  ): Promise<{ results: EndResult[] }> {
    this.context.access.check(principal, "send", ANY_TOPIC);
    if (transactions.length > LIMITS.outcomesPerCall) {
      throw tooLarge("transactions", transactions.length, LIMITS.outcomesPerCall, "outcomes", "Use several calls.");
    }
    // Ending a transaction reads its message, which may be large. So a repeated entry shares the first one's result.
    const begun = new Map<string, Promise<EndTransactionResponse | GantryError>>();
    const ends = await Promise.all(
      transactions.map((request: EndTransactionRequest) => {
        const key = `${request.outcome} ${request.id.toLowerCase()}`;
        if (!begun.has(key)) begun.set(key, this.endTransaction(principal, request).catch(GantryError.from));
        return begun.get(key)!;
      }),
    );
    const hasAllFailed = ends.every(
      (end: EndTransactionResponse | GantryError) => end instanceof GantryError && end.retryable,
    );
    const results = ends.map((end: EndTransactionResponse | GantryError): EndResult => {
      if (!(end instanceof GantryError)) return { queue: end.queue, offset: end.offset };
      // Others of the call may have been stored.
      if (hasAllFailed || SHARD_FAILURES.has(end.code)) throw withOutcome(end, true);
      return { error: errorToProto(end) };
    });
    return { results };
  }

  /** Writes encoded CheckTransactionsResponses until the stream closes. */
  checkTransactions(principal: Principal, request: CheckTransactionsRequest, responses: ResponseStream): void {
    const { access, shards, directory, clock } = this.context;
    checkWhileOpen(access, principal, { right: "send", resource: ANY_TOPIC }, responses);
    checkName("transaction group", request.group);
    if (request.producer !== "") checkName("producer", request.producer);
    const audience = { ...request, owner: ownerOf(access, principal) };
    if (request.shards.length > 0) mergeChecks(shards, [...new Set(request.shards)], audience, responses);
    else responses.onClose(directory.watchCluster(mergeAllChecks(shards, audience, responses, clock)));
  }

  async cancelDelayed(
    principal: Principal,
    request: CancelDelayedRequest,
  ): Promise<{ cancelled: boolean; count?: bigint }> {
    const { access, resolver, shards } = this.context;
    access.check(principal, "send", { topic: request.topic });
    if (request.lookupKey !== "") return cancelByKey(this.context, request);
    const id = checkMessageId("id", request.id);
    const topic = resolver.topic(request.topic);
    if (shardsOf(topic).includes(id.shard))
      return { cancelled: await requireShard(shards, id.shard).cancelDelayed(topic, id) };
    throw new GantryError("MESSAGE_NOT_FOUND", `Topic ${quote(request.topic)} has no message ${quote(request.id)}.`, {
      hint: "Check the topic, and use the id that the send returned.",
    });
  }
}
