/**
 * Makes a request and waits for its reply. The first call stores it, and usually brings the reply too. Later calls ask
 * by the request's id, at whichever broker leads its shard by then.
 */
import { randomUUID } from "node:crypto";
import { Producer, type RequestResponse } from "../../../gen/gantry/v1/producer_pb.js";
import { checkFields, integer, named } from "../../common/model/check.js";
import { GantryError } from "../../common/model/errors.js";
import { parseMessageId } from "../../common/model/ids.js";
import { LIMITS } from "../../common/model/limits.js";
import { afterStoring, checkNotDelayed, noReply } from "../../common/model/messages/request-rules.js";
import type { Connection } from "../connection/connection.js";
import { isTransient } from "../connection/failures.js";
import { messageFromProto } from "../messages/message-decoder.js";
import { messageToProto } from "../messages/message-proto.js";
import { CALL_RULES } from "../options.js";
import { activeTracing } from "../tracing.js";
import type { CallOptions, Message, OutgoingMessage, Receipt } from "../types.js";

/** The first call is answered this soon, so that a later failure can say that the request is stored. */
const FIRST_WAIT_MS = 100;
const WAIT_MS = 10_000;
/** Lets the broker end the last wait, since a call that runs out of time counts against its server. */
const ANSWER_MS = 250;
const RULES = { ...CALL_RULES, timeoutMs: integer(1, LIMITS.requestTimeoutMs) };

export async function request(
  connection: Connection,
  topic: string,
  outgoing: OutgoingMessage,
  options: CallOptions = {},
): Promise<Message> {
  named("topic")(topic, "The topic");
  checkFields("the options of request", options, RULES);
  const { signal, timeoutMs = Math.ceil(Math.min(connection.timeoutMs, LIMITS.requestTimeoutMs)) } = options;
  const deadlineMs = performance.now() + timeoutMs;
  const { request: method } = Producer.method;
  let response!: RequestResponse;
  const store = async (traced: OutgoingMessage): Promise<Pick<Receipt, "id">> => {
    const message = messageToProto(traced);
    checkNotDelayed("request", message);
    // A queue that was picked by hand rules out an idempotency key.
    const retryKey = message.queue === undefined ? randomUUID() : undefined;
    const times = { timeoutMs: BigInt(timeoutMs), waitMs: BigInt(Math.min(FIRST_WAIT_MS, timeoutMs >> 1)) };
    return (response = await connection.call(method, { topic, message, retryKey, ...times }, { timeoutMs, signal }));
  };
  await (activeTracing()?.send(topic, outgoing, (shard) => connection.addressOf(shard), store) ?? store(outgoing));

  const { id } = response;
  const { shard } = parseMessageId(id)!;
  while (!response.reply) {
    const leftMs = Math.ceil(deadlineMs - performance.now());
    if (leftMs <= 0) throw noReply(topic, id, timeoutMs);
    const asked = { topic, id, timeoutMs: BigInt(leftMs), waitMs: BigInt(WAIT_MS) };
    const limits = { timeoutMs: leftMs + ANSWER_MS, signal };
    response = await connection.call(method, asked, limits, shard).catch((caught: unknown) => {
      const error = GantryError.from(caught);
      throw isTransient(error) && !connection.closed ? noReply(topic, id, timeoutMs) : afterStoring(error, id);
    });
    if (!response.reply && leftMs <= WAIT_MS) throw noReply(topic, id, timeoutMs);
  }
  return messageFromProto(topic, response.reply);
}
