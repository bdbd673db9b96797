/** A classic client's message, as Gantry stores it. */
import { MessageSchema } from "../../../../../gen/gantry/v1/message_pb.js";
import { encodeFields, type Field } from "../../../../common/model/encoding/encode-fields.js";
import { type IncomingMessage, scanMessage } from "../../../../common/model/encoding/message-scan.js";
import { ORIGIN_MARK } from "../../../../common/model/encoding/origin.js";
import { quote } from "../../../../common/model/errors.js";
import { LIMITS } from "../../../../common/model/limits.js";
import { invalidField } from "../../../api/checks.js";
import { encodeOriginFields, encodePair } from "../../origin.js";
import { delayOfLevel, PROPERTY } from "../messages/properties.js";
import type { Host } from "../peer.js";
import type { Entry, SendRequest } from "./send-request.js";

/**
 * Properties that become fields, or that only clients and RocketMQ's brokers have a use for. A consumer that sends a
 * received message on brings those of its delivery back.
 */
const NOT_STORED: ReadonlySet<string> = new Set([
  ...[PROPERTY.tag, PROPERTY.keys, PROPERTY.id, PROPERTY.priority],
  ...[PROPERTY.delayLevel, PROPERTY.delaySeconds, PROPERTY.delayMs, PROPERTY.deliverAtMs],
  ...[PROPERTY.half, PROPERTY.producerGroup, PROPERTY.transactionId, PROPERTY.firstCheckSeconds],
  ...[PROPERTY.cluster, PROPERTY.retryTopic, PROPERTY.firstOffsetId, PROPERTY.original, PROPERTY.omitted],
  ...["WAIT", "MIN_OFFSET", "MAX_OFFSET", "CONSUME_START_TIME", "POP_CK", "1ST_POP_TIME"],
]);
/** A batch of traces has every traced id among its keys, and is worth storing with only the first ones. */
const TRACE_TOPIC = "RMQ_SYS_TRACE_TOPIC";
const ID_CHARACTERS_MAX = 128;

const { field } = MessageSchema;

/** 0 if it is missing or negative. */
export function wholeProperty(properties: ReadonlyMap<string, string>, name: string): number {
  const text = properties.get(name);
  if (text === undefined) return 0;
  if (!/^-?\d{1,19}$/.test(text)) throw invalidField(name, `${quote(text)} is not a whole number`, "Correct it.");
  return Math.min(Math.max(0, Number(text)), Number.MAX_SAFE_INTEGER);
}

/** A level wins over a timer, and the timers over each other in this order. */
function timingOf(properties: ReadonlyMap<string, string>): Field {
  const delayMs =
    delayOfLevel(wholeProperty(properties, PROPERTY.delayLevel)) ||
    wholeProperty(properties, PROPERTY.delaySeconds) * 1000 ||
    wholeProperty(properties, PROPERTY.delayMs);
  if (delayMs > 0) return [field.delayMs.number, Math.min(delayMs, Number.MAX_SAFE_INTEGER)];
  return [field.deliverAtMs.number, wholeProperty(properties, PROPERTY.deliverAtMs) || undefined];
}

function keysOf(topic: string, text: string): string[] {
  const keys = [...new Set(text.split(" "))].filter((key) => key !== "");
  return topic.endsWith(TRACE_TOPIC) ? keys.slice(0, LIMITS.lookupKeys) : keys;
}

/**
 * The sender's queue is kept, since its order lies in that choice. That rules out an order key and an idempotency key,
 * which choose the queue themselves. Nor would the client's id do for one: Java gives the same id to a `Message` that
 * is sent again with another body.
 */
export function toIncoming(send: SendRequest, { flag, body, properties }: Entry, sender: Host): IncomingMessage {
  if (properties.has(PROPERTY.liteTopic)) {
    throw invalidField(PROPERTY.liteTopic, "Gantry has no lite topics", "Use a topic of its own.");
  }
  const messageId = properties.get(PROPERTY.id) ?? "";
  if (messageId.length > ID_CHARACTERS_MAX) {
    throw invalidField(PROPERTY.id, `it has over ${ID_CHARACTERS_MAX} characters`, "Leave the id to the client.");
  }
  const origin = encodeOriginFields({ messageId, bornAtMs: send.bornAtMs, bornHost: sender.text, flag });
  const fields: Field[] = [
    [field.body.number, body],
    [field.tag.number, properties.get(PROPERTY.tag)],
    [field.queue.number, send.queue < 0 ? undefined : Math.min(send.queue, 2 ** 31)],
    [field.origin.number, Buffer.concat([ORIGIN_MARK, origin])],
  ];
  // RocketMQ too ignores the delay of a half message.
  if (!send.isHalf) fields.push(timingOf(properties));
  for (const [name, value] of properties) {
    if (name === PROPERTY.keys)
      for (const key of keysOf(send.topic, value)) fields.push([field.lookupKeys.number, key]);
    else if (!NOT_STORED.has(name)) fields.push([field.properties.number, encodePair(name, value)]);
  }
  const bytes = encodeFields(fields);
  return scanMessage(bytes, 0, bytes.length);
}
