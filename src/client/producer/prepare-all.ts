/** Prepares transactions of several messages. Each try of one has the same number, so a resend begins no second. */
import { randomBytes } from "node:crypto";
import { type Message, MessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { checkFields, invalid, isRecord, named, wrongType } from "../../common/model/check.js";
import { type GantryError, withOutcome } from "../../common/model/errors.js";
import { checkLimit, MESSAGE_LIMITS } from "../../common/model/messages/message-rules.js";
import { decode } from "../../common/rpc/codec.js";
import { Semaphore } from "../../common/util/semaphore.js";
import type { Connection } from "../connection/connection.js";
import { isTransient } from "../connection/failures.js";
import { retry } from "../connection/retry.js";
import { messageBytes } from "../messages/message-proto.js";
import { CALL_RULES } from "../options.js";
import { activeTracing } from "../tracing.js";
import type { CallOptions, OutgoingMessage, Receipt, TopicMessage } from "../types.js";
import type { TransactionInit } from "./send-intake.js";

/** Each call in flight has a producer id of its own, which shards must remember. */
const CALLS_AT_ONCE = 256;

export interface EncodedMessage {
  readonly topic: string;
  /** A gantry.v1.Message. */
  readonly bytes: Buffer;
}

/** Throws the reason if the broker would refuse the message. */
export function encodeMessage(topic: string, message: OutgoingMessage): EncodedMessage {
  return { topic, bytes: messageBytes(message) };
}

/** Checks and copies the messages. Those of one topic come together, as they do in a check-back. */
export function encodeAll(messages: readonly TopicMessage[]): EncodedMessage[] {
  if (!Array.isArray(messages as unknown)) throw wrongType("The messages", "an array", messages);
  if (messages.length === 0) throw invalid("A transaction needs a message.", "Give it at least one.");
  checkLimit(MESSAGE_LIMITS.transactionMessages, messages.length);
  const byTopic = new Map<string, EncodedMessage[]>();
  let bytes = 0;
  for (const one of messages) {
    if (!isRecord(one as unknown)) throw wrongType("A message", "an object", one, "Write { topic: …, body: … }.");
    const { topic, ...message } = one;
    named("topic")(topic, "A message's topic");
    const encoded = encodeMessage(topic, activeTracing()?.withActiveContext(message) ?? message);
    checkLimit(MESSAGE_LIMITS.atomicBytes, (bytes += encoded.bytes.length));
    if (byTopic.get(topic)?.push(encoded) === undefined) byTopic.set(topic, [encoded]);
  }
  checkLimit(MESSAGE_LIMITS.atomicTopics, byTopic.size);
  return [...byTopic.values()].flat();
}

export class Preparer {
  private readonly turns: Semaphore = new Semaphore(CALLS_AT_ONCE);
  /** The producer ids that no call is using, each with its last number. */
  private readonly free: { readonly producer: Buffer; number: bigint }[] = [];

  constructor(private readonly connection: Connection) {}

  prepare(
    messages: readonly EncodedMessage[],
    transaction: TransactionInit,
    options: CallOptions = {},
  ): Promise<Receipt> {
    checkFields("the call's options", options, CALL_RULES);
    const { connection } = this;
    const { signal, timeoutMs = connection.timeoutMs } = options;
    const deadlineMs = performance.now() + timeoutMs;
    const leftMs = (): number => Math.max(1, Math.floor(deadlineMs - performance.now()));
    const topics: { topic: string; messages: Message[] }[] = [];
    for (const { topic, bytes } of messages) {
      if (topics.at(-1)?.topic !== topic) topics.push({ topic, messages: [] });
      topics.at(-1)!.messages.push(decode(MessageSchema, bytes));
    }
    return this.turns.run(async (): Promise<Receipt> => {
      const id = this.free.pop() ?? { producer: randomBytes(16), number: 0n };
      const number = ++id.number;
      const firstTryMs = performance.now();
      let isResend = false;
      const attempt = async (): Promise<Receipt> => {
        const resendAgeMs = isResend ? BigInt(Math.ceil(performance.now() - firstTryMs) + 1) : 0n;
        const sequence = { producer: id.producer, number, firstPending: number, resendAgeMs };
        const request = { topics, transaction, sequence };
        const {
          id: text,
          queue,
          offset,
          duplicate,
        } = await connection.call(Producer.method.prepareAll, request, { signal, timeoutMs: leftMs() });
        return { id: text, queue, offset: offset === undefined ? undefined : Number(offset), duplicate };
      };
      // The call itself tries again for as long as nothing can have been stored.
      const shouldRetry = (error: GantryError): boolean => (isResend ||= error.outcomeUnknown) && isTransient(error);
      try {
        return await retry(attempt, { shouldRetry, timeoutMs: leftMs(), signals: [signal, connection.signal] });
      } catch (caught) {
        throw withOutcome(caught as GantryError, isResend);
      } finally {
        this.free.push(id);
      }
    });
  }
}
