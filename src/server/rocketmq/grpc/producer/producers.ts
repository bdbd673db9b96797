/**
 * Answers the calls of RocketMQ producers: sends, transactions and recalls of delayed messages. A message is never
 * stored behind a failed one of its message group in the same request.
 */
import { create } from "@bufbuild/protobuf";
import {
  Code,
  Encoding,
  type EndTransactionRequest,
  type Message,
  MessageType,
  type RecallMessageRequest,
  type SendMessageRequest,
  TransactionResolution,
} from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { CancelDelayedRequestSchema, EndTransactionRequestSchema } from "../../../../../gen/gantry/v1/producer_pb.js";
import { Outcome, TransactionOptionsSchema } from "../../../../../gen/gantry/v1/transaction_pb.js";
import type { ProducerApi } from "../../../api/producer/producer-api.js";
import type { Quotas } from "../../../api/producer/quotas.js";
import { SendBudget } from "../../../api/producer/send-budget.js";
import type { Clock } from "../../../../common/util/clock.js";
import { GantryError, quote } from "../../../../common/model/errors.js";
import { formatMessageId, parseMessageId } from "../../../../common/model/ids.js";
import { earlierSendFailed } from "../../../../common/model/messages/key-order.js";
import { LIMITS } from "../../../../common/model/limits.js";
import type { Logger } from "../../../../common/util/logger.js";
import type { IncomingMessage } from "../../../../common/model/encoding/message-scan.js";
import { checkName } from "../../../../common/model/names.js";
import type { Receipt, SendOutcome } from "../../../../common/model/encoding/send-results.js";
import type { GatewayCaller } from "../session/caller.js";
import { untilLed } from "../../failures.js";
import { toIncoming } from "../messages.js";
import { SendBatcher } from "../../../api/producer/send-batcher.js";
import { type Outgoing, type Part, sequencesOf } from "./send-order.js";
import { encodeSendResponse, type SendEntry } from "./send-response.js";
import type { Sessions } from "../session/sessions.js";
import { OK, overall, Refusal, statusOfCaught } from "../status.js";
import { toMs } from "../time.js";
import { checkLimit, MESSAGE_LIMITS } from "../../../../common/model/messages/message-rules.js";
import { admitSend } from "../../../api/producer/send-admission.js";

/** What clients allow a call, unless their settings say otherwise. */
const CLIENT_TIMEOUT_MS = 3000;
const RETRY_MS_MAX = 30_000;
/** Leaves time for the answer to travel. */
const RETRY_SHARE_OF_TIMEOUT = 0.8;

/** What the compressed bodies of one request may still expand to. */
interface Expansion {
  leftBytes: number;
}

function unpack({ clientId }: GatewayCaller, message: Message, expansion: Expansion): IncomingMessage {
  if (message.systemProperties?.bodyEncoding !== Encoding.GZIP) return toIncoming(clientId, message);
  if (expansion.leftBytes <= 0) {
    const text = `The request's compressed bodies expand past the limit of ${LIMITS.expandedBytes} bytes.`;
    throw new Refusal(Code.MESSAGE_BODY_TOO_LARGE, text);
  }
  // A body that is refused may have been expanded as far as the largest allowed.
  expansion.leftBytes -= LIMITS.bodyBytes;
  const incoming = toIncoming(clientId, message);
  expansion.leftBytes += LIMITS.bodyBytes - (incoming.end - incoming.start);
  return incoming;
}

function stored({ systemProperties }: Message, receipt: Receipt): SendEntry {
  const { messageId, messageType, deliveryTimestamp } = systemProperties!;
  const entry: SendEntry = { status: OK, messageId, offset: Math.max(0, receipt.offset) };
  if (messageType === MessageType.TRANSACTION) entry.transactionId = formatMessageId(receipt);
  if (deliveryTimestamp) entry.recallHandle = `${formatMessageId(receipt)}:${messageId}`;
  return entry;
}

export class ProducerCalls {
  private readonly batcher: SendBatcher;
  private readonly budget: SendBudget = new SendBudget();

  constructor(
    private readonly deps: {
      producer: ProducerApi;
      quotas: Quotas;
      sessions: Sessions;
      clock: Clock;
      logger: Logger;
      closed: () => boolean;
    },
  ) {
    this.batcher = new SendBatcher(deps.producer, deps.clock);
  }

  /** Returns an encoded SendMessageResponse. */
  async send(caller: GatewayCaller, { messages }: SendMessageRequest): Promise<Buffer> {
    if (messages.length === 0) throw new Refusal(Code.BAD_REQUEST, "The request has no message.");
    checkLimit(MESSAGE_LIMITS.batchMessages, messages.length);
    const expansion = { leftBytes: LIMITS.expandedBytes };
    const { principal, peer: client } = caller;
    const request = { principal, client, messages: messages.length, bytes: 0, patienceMs: LIMITS.quotaWaitMs };
    const all = messages.map((message: Message, place: number): Outgoing => {
      let topic = "";
      try {
        topic = caller.topicOf(message.topic);
        const incoming = unpack(caller, message, expansion);
        request.bytes += incoming.end - incoming.start;
        return { place, message, topic, incoming };
      } catch (caught) {
        return { place, message, topic, incoming: caught instanceof Refusal ? caught : GantryError.from(caught) };
      }
    });
    let entries = new Array<SendEntry>(messages.length);
    try {
      // Admitted as one: a batch that was let through in part would lose its order.
      await admitSend(this.deps.quotas, this.budget, request, () =>
        Promise.all(sequencesOf(all).map((parts) => this.sendInOrder(caller, parts, entries))),
      );
    } catch (caught) {
      entries = messages.map((message: Message): SendEntry => this.failed(message, caught));
    }
    return encodeSendResponse(overall(entries), entries);
  }

  async endTransaction(
    caller: GatewayCaller,
    { transactionId: id, resolution }: EndTransactionRequest,
  ): Promise<object> {
    if (!parseMessageId(id)) throw new Refusal(Code.INVALID_TRANSACTION_ID, `${quote(id)} is not a transaction id.`);
    this.deps.sessions.find(caller)?.noteChecker();
    // "Unknown" leaves it to the next check-back.
    if (resolution !== TransactionResolution.COMMIT && resolution !== TransactionResolution.ROLLBACK) return {};
    const outcome = resolution === TransactionResolution.COMMIT ? Outcome.COMMIT : Outcome.ROLLBACK;
    const request = create(EndTransactionRequestSchema, { id, outcome });
    await this.retry(caller, () => this.deps.producer.endTransaction(caller.principal, request));
    return {};
  }

  async recall(caller: GatewayCaller, { topic, recallHandle }: RecallMessageRequest): Promise<{ messageId: string }> {
    const [, id = "", messageId = ""] = /^(\w+):(.*)$/s.exec(recallHandle) ?? [];
    if (!parseMessageId(id)) throw new Refusal(Code.BAD_REQUEST, `${quote(recallHandle)} is not a recall handle.`);
    const request = create(CancelDelayedRequestSchema, { topic: caller.topicOf(topic), id });
    const { cancelled } = await this.retry(caller, () => this.deps.producer.cancelDelayed(caller.principal, request));
    if (cancelled) return { messageId };
    throw new Refusal(Code.BAD_REQUEST, `It is too late to recall message ${quote(messageId)}: its time has come.`);
  }

  private failed({ systemProperties }: Message, caught: unknown): SendEntry {
    return { status: statusOfCaught(caught, this.deps.logger), messageId: systemProperties?.messageId ?? "" };
  }

  /** Fills in the entries of one sequence. */
  private async sendInOrder(caller: GatewayCaller, parts: readonly Part[], entries: SendEntry[]): Promise<void> {
    let blocked: GantryError | undefined;
    for (const part of parts) {
      const outcomes = blocked
        ? part.map((): Error => blocked!)
        : await this.retry(caller, () => this.store(caller, part)).catch((error: Error) => part.map(() => error));
      for (const [index, { place, message }] of part.entries()) {
        const outcome = outcomes[index]!;
        entries[place] = outcome instanceof Error ? this.failed(message, outcome) : stored(message, outcome);
        if (!(outcome instanceof Error)) continue;
        const cause = outcome instanceof GantryError ? outcome : new GantryError("INVALID_ARGUMENT", outcome.message);
        blocked ??= earlierSendFailed(message.systemProperties?.messageGroup ?? "", cause);
      }
    }
  }

  /** Stores one part. An error that it throws applies to every message of the part. */
  private async store(caller: GatewayCaller, part: Part): Promise<(SendOutcome | Refusal)[]> {
    const { message, topic, incoming } = part[0]!;
    if (incoming instanceof Error) return [incoming];
    const messages = part.map((one: Outgoing) => one.incoming as IncomingMessage);
    const outcomes =
      message.systemProperties!.messageType === MessageType.TRANSACTION
        ? [await this.prepare(caller, topic, message, incoming)]
        : await this.batcher.send(caller.principal, topic, messages);
    const [first] = outcomes;
    if (first instanceof GantryError && outcomes.every((outcome: SendOutcome) => outcome === first)) throw first;
    return outcomes;
  }

  /** The protocol has no producer groups, so the topic names the transaction group. */
  private async prepare(
    caller: GatewayCaller,
    topic: string,
    message: Message,
    incoming: IncomingMessage,
  ): Promise<SendOutcome> {
    checkName("topic", topic);
    const session = this.deps.sessions.find(caller);
    const firstCheck = message.systemProperties!.orphanedTransactionRecoveryDuration;
    const firstCheckMs = firstCheck && toMs(firstCheck) > 0 ? BigInt(toMs(firstCheck)) : undefined;
    const transaction = create(TransactionOptionsSchema, { group: topic, producer: session?.name, firstCheckMs });
    const [outcome] = await this.deps.producer.send(caller.principal, { topic, messages: [incoming], transaction });
    // A topic first used after start-up is missing from the client's settings for minutes.
    session?.answerChecksOf(message.topic!);
    session?.noteChecker();
    return outcome!;
  }

  private retry<Result>(caller: GatewayCaller, call: () => Promise<Result>): Promise<Result> {
    const { clock, sessions, closed } = this.deps;
    const shouldGiveUp = (waitedMs: number): boolean => {
      const timeoutMs = sessions.find(caller)?.requestTimeoutMs || CLIENT_TIMEOUT_MS;
      return waitedMs >= Math.min(timeoutMs * RETRY_SHARE_OF_TIMEOUT, RETRY_MS_MAX) || closed();
    };
    return untilLed(clock, shouldGiveUp, call);
  }
}
