import { create } from "@bufbuild/protobuf";
import {
  Code,
  Encoding,
  type EndTransactionRequest,
  type Message,
  MessageType,
  type RecallMessageRequest,
  type SendMessageRequest,
  type Status,
  TransactionResolution,
} from "../../gen/apache/rocketmq/v2/messaging_pb.js";
import { CancelDelayedRequestSchema, EndTransactionRequestSchema } from "../../gen/gantry/v1/producer_pb.js";
import { Outcome, TransactionOptionsSchema } from "../../gen/gantry/v1/transaction_pb.js";
import { type ProducerApi, tooManyMessages } from "../api/producer-api.js";
import type { Quotas } from "../api/quotas.js";
import { costOf, SendBudget } from "../api/send-budget.js";
import type { Clock } from "../model/clock.js";
import { GantryError, quote } from "../model/errors.js";
import { formatMessageId, parseMessageId } from "../model/ids.js";
import { LIMITS } from "../model/limits.js";
import type { Logger } from "../model/logger.js";
import type { IncomingMessage } from "../model/message-scan.js";
import { checkName } from "../model/names.js";
import type { Receipt, SendOutcome } from "../model/send-results.js";
import type { Caller } from "./caller.js";
import { toIncoming } from "./messages.js";
import { SendBatcher } from "./send-batcher.js";
import type { Sessions } from "./sessions.js";
import { OK, overall, Refusal, reported } from "./status.js";
import { toMs } from "./time.js";

/** What clients allow a call, unless their settings say otherwise. */
const CLIENT_TIMEOUT_MS = 3000;
const PATIENCE_MS_MAX = 30_000;
/** Leaves time for the answer to travel. */
const PATIENCE_SHARE = 0.8;
const RETRY_PAUSE_MS = 50;

interface SendEntry {
  status: Status;
  messageId: string;
  offset?: bigint;
  transactionId?: string;
  recallHandle?: string;
}

/** What the compressed bodies of one request may still expand to. */
interface Expansion {
  leftBytes: number;
}

function unpack(message: Message, expansion: Expansion): IncomingMessage {
  if (message.systemProperties?.bodyEncoding !== Encoding.GZIP) return toIncoming(message);
  if (expansion.leftBytes <= 0) {
    const text = `The request's compressed bodies expand past the limit of ${LIMITS.expandedBytes} bytes.`;
    throw new Refusal(Code.MESSAGE_BODY_TOO_LARGE, text);
  }
  // One that is refused may have cost as much as the largest.
  expansion.leftBytes -= LIMITS.bodyBytes;
  const incoming = toIncoming(message);
  expansion.leftBytes += LIMITS.bodyBytes - incoming.end;
  return incoming;
}

/** The calls of producers. */
export class Producers {
  private readonly deps: {
    producer: ProducerApi;
    quotas: Quotas;
    sessions: Sessions;
    clock: Clock;
    logger: Logger;
    closed: () => boolean;
  };
  private readonly batcher: SendBatcher;
  private readonly budget: SendBudget = new SendBudget();

  constructor(deps: Producers["deps"]) {
    this.deps = deps;
    this.batcher = new SendBatcher(deps.producer, deps.clock);
  }

  async send(caller: Caller, { messages }: SendMessageRequest): Promise<{ status: Status; entries: SendEntry[] }> {
    if (messages.length === 0) throw new Refusal(Code.BAD_REQUEST, "The request has no message.");
    if (messages.length > LIMITS.batchMessages) throw tooManyMessages(messages.length);
    const expansion = { leftBytes: LIMITS.expandedBytes };
    const demand = { messages: messages.length, bytes: 0, patienceMs: LIMITS.quotaWaitMs };
    const sends = messages.map((message: Message): (() => SendEntry | Promise<SendEntry>) => {
      try {
        const incoming = unpack(message, expansion);
        demand.bytes += incoming.end;
        return () => this.sendOne(caller, message, incoming);
      } catch (caught) {
        return () => this.failed(message, caught);
      }
    });
    let entries: SendEntry[];
    let takenBytes = 0;
    try {
      // As a whole: a batch that was let through in part would lose its order, and be refused again at that place.
      const turn = this.deps.quotas.pace(caller.principal, demand);
      if (turn) await turn;
      this.budget.take(caller.peer, costOf(demand.bytes, messages.length));
      takenBytes = costOf(demand.bytes, messages.length);
      entries = await Promise.all(sends.map(async (send) => send()));
    } catch (caught) {
      entries = messages.map((message: Message): SendEntry => this.failed(message, caught));
    } finally {
      this.budget.giveBack(caller.peer, takenBytes);
    }
    return { status: overall(entries), entries };
  }

  async endTransaction(caller: Caller, { transactionId: id, resolution }: EndTransactionRequest): Promise<object> {
    if (!parseMessageId(id)) throw new Refusal(Code.INVALID_TRANSACTION_ID, `${quote(id)} is not a transaction id.`);
    // "Unknown" leaves it to the next check-back.
    if (resolution !== TransactionResolution.COMMIT && resolution !== TransactionResolution.ROLLBACK) return {};
    const outcome = resolution === TransactionResolution.COMMIT ? Outcome.COMMIT : Outcome.ROLLBACK;
    const request = create(EndTransactionRequestSchema, { id, outcome });
    await this.insist(caller, () => this.deps.producer.endTransaction(caller.principal, request));
    return {};
  }

  async recall(caller: Caller, { topic, recallHandle }: RecallMessageRequest): Promise<{ messageId: string }> {
    const [, id = "", messageId = ""] = /^(\w+):(.*)$/s.exec(recallHandle) ?? [];
    if (!parseMessageId(id)) throw new Refusal(Code.BAD_REQUEST, `${quote(recallHandle)} is not a recall handle.`);
    const request = create(CancelDelayedRequestSchema, { topic: topic?.name, id });
    const { cancelled } = await this.insist(caller, () => this.deps.producer.cancelDelayed(caller.principal, request));
    if (cancelled) return { messageId };
    throw new Refusal(Code.BAD_REQUEST, `It is too late to recall message ${quote(messageId)}: its time has come.`);
  }

  private failed({ systemProperties }: Message, caught: unknown): SendEntry {
    return { status: reported(caught, this.deps.logger), messageId: systemProperties?.messageId ?? "" };
  }

  private async sendOne(caller: Caller, message: Message, incoming: IncomingMessage): Promise<SendEntry> {
    const { messageId, messageType, deliveryTimestamp } = message.systemProperties!;
    try {
      const receipt = await this.insist(caller, () => this.store(caller, message, incoming));
      const entry: SendEntry = { status: OK, messageId, offset: BigInt(Math.max(0, receipt.offset)) };
      if (messageType === MessageType.TRANSACTION) entry.transactionId = formatMessageId(receipt);
      if (deliveryTimestamp) entry.recallHandle = `${formatMessageId(receipt)}:${messageId}`;
      return entry;
    } catch (caught) {
      return this.failed(message, caught);
    }
  }

  private async store(caller: Caller, message: Message, incoming: IncomingMessage): Promise<Receipt> {
    const outcome = await (message.systemProperties!.messageType === MessageType.TRANSACTION
      ? this.prepare(caller, message, incoming)
      : this.batcher.send(caller.principal, message.topic?.name ?? "", incoming));
    if (outcome instanceof GantryError) throw outcome;
    return outcome;
  }

  /** The protocol has no producer groups, so the topic names the transaction group. */
  private async prepare(caller: Caller, message: Message, incoming: IncomingMessage): Promise<SendOutcome> {
    const topic = message.topic?.name ?? "";
    checkName("topic", topic);
    const session = this.deps.sessions.find(caller);
    const firstCheck = message.systemProperties!.orphanedTransactionRecoveryDuration;
    const firstCheckMs = firstCheck && toMs(firstCheck) > 0 ? BigInt(toMs(firstCheck)) : undefined;
    const transaction = create(TransactionOptionsSchema, { group: topic, producer: session?.name, firstCheckMs });
    const [outcome] = await this.deps.producer.send(caller.principal, { topic, messages: [incoming], transaction });
    // A topic first used after start-up is missing from the client's settings for minutes.
    session?.answerChecksOf(topic);
    return outcome!;
  }

  /** Clients spend their three tries at once, so a call that is safe to repeat waits here for a new leader. */
  private async insist<Result>(caller: Caller, call: () => Promise<Result>): Promise<Result> {
    const { clock, sessions, closed } = this.deps;
    const startMs = clock.monotonicMs();
    let doubt: GantryError | undefined;
    for (;;) {
      try {
        return await call();
      } catch (caught) {
        const error = GantryError.from(caught);
        if (error.outcomeUnknown) doubt = error;
        const timeoutMs = sessions.find(caller)?.requestTimeoutMs || CLIENT_TIMEOUT_MS;
        const isLate = clock.monotonicMs() - startMs >= Math.min(timeoutMs * PATIENCE_SHARE, PATIENCE_MS_MAX);
        const mayPass = error.code === "UNAVAILABLE" || error.code === "NOT_LEADER";
        if (!mayPass || isLate || closed()) throw doubt ?? error;
      }
      await new Promise<void>((resume: () => void) => clock.after(RETRY_PAUSE_MS, resume));
    }
  }
}
