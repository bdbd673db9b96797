/** A classic client's message, as Gantry stores it. */
import type { IncomingMessage } from "../../../../common/model/encoding/message-scan.js";
import { quote } from "../../../../common/model/errors.js";
import { LIMITS } from "../../../../common/model/limits.js";
import { invalidField } from "../../../api/checks.js";
import { encodeIncoming } from "../../incoming.js";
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

/** 0 if it is missing or negative. */
export function wholeProperty(properties: ReadonlyMap<string, string>, name: string): number {
  const text = properties.get(name);
  if (text === undefined) return 0;
  if (!/^-?\d{1,19}$/.test(text)) throw invalidField(name, `${quote(text)} is not a whole number`, "Correct it.");
  return Math.min(Math.max(0, Number(text)), Number.MAX_SAFE_INTEGER);
}

/** A level wins over a timer, and a timer's delay over its time. */
function delayOf(properties: ReadonlyMap<string, string>): number {
  return (
    delayOfLevel(wholeProperty(properties, PROPERTY.delayLevel)) ||
    wholeProperty(properties, PROPERTY.delaySeconds) * 1000 ||
    wholeProperty(properties, PROPERTY.delayMs)
  );
}

function keysOf(topic: string, text: string | undefined): string[] {
  if (text === undefined) return [];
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
  // RocketMQ too ignores the delay of a half message.
  const delayMs = send.isHalf ? 0 : delayOf(properties);
  const stored: [string, string][] = [];
  for (const [name, value] of properties) if (!NOT_STORED.has(name)) stored.push([name, value]);
  return encodeIncoming({
    body,
    tag: properties.get(PROPERTY.tag) ?? "",
    lookupKeys: keysOf(send.topic, properties.get(PROPERTY.keys)),
    properties: stored,
    delayMs,
    deliverAtMs: send.isHalf || delayMs > 0 ? 0 : wholeProperty(properties, PROPERTY.deliverAtMs),
    priority: wholeProperty(properties, PROPERTY.priority),
    place: { queue: send.queue },
    origin: { messageId, bornAtMs: send.bornAtMs, bornHost: sender.text, traceContext: undefined, flag },
  });
}
