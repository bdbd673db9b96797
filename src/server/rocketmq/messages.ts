/** A message in RocketMQ's terms and in Gantry's. */
import { hash } from "node:crypto";
import { unzipSync } from "node:zlib";
import type { MessageInitShape } from "@bufbuild/protobuf";
import {
  Code,
  DigestType,
  Encoding,
  type Message,
  type MessageSchema,
  MessageType,
  type SystemProperties,
  SystemPropertiesSchema,
} from "../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { MessageSchema as GantryMessageSchema, type ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { LIMITS } from "../../common/model/limits.js";
import { encodeFields, type Field } from "../../common/model/encoding/encode-fields.js";
import { type IncomingMessage, scanMessage } from "../../common/model/encoding/message-scan.js";
import { ORIGIN_MARK, SEND_DIGEST_BYTES, SEND_DIGEST_MARK } from "../../common/model/encoding/origin.js";
import { decode } from "../../common/rpc/codec.js";
import type { ClientTopic } from "./namespaces.js";
import { Refusal } from "./status.js";
import { fromMs, toMs } from "./time.js";

const HOST_CHARACTERS_MAX = 128;
const TRACE_CHARACTERS_MAX = 128;

function plainBody(body: Uint8Array, encoding: Encoding): Uint8Array {
  if (encoding === Encoding.IDENTITY || encoding === Encoding.ENCODING_UNSPECIFIED) return body;
  if (encoding !== Encoding.GZIP) throw new Refusal(Code.UNSUPPORTED, "Send the body as it is, or in GZIP.");
  try {
    // The C++ client sends zlib's framing under the name GZIP.
    return unzipSync(body, { maxOutputLength: LIMITS.bodyBytes });
  } catch (caught) {
    if (!(caught instanceof RangeError)) throw new Refusal(Code.MESSAGE_CORRUPTED, "The body is not valid GZIP.");
    throw new Refusal(
      Code.MESSAGE_BODY_TOO_LARGE,
      `Unpacked, the body is over the limit of ${LIMITS.bodyBytes} bytes.`,
    );
  }
}

function checkType({ messageType, liteTopic, deliveryTimestamp }: SystemProperties): void {
  if (liteTopic || messageType === MessageType.LITE) {
    throw new Refusal(Code.UNSUPPORTED, "Gantry has no lite topics. Use a message group, or a topic of its own.");
  }
  if (deliveryTimestamp && messageType === MessageType.TRANSACTION) {
    throw new Refusal(Code.MESSAGE_PROPERTY_CONFLICT_WITH_TYPE, "A transactional message cannot have a delivery time.");
  }
}

/**
 * Covers what a resend keeps: clients stamp each try with a new birth time. Two producers in one process can make equal
 * ids, also for equal bodies, so the client's own id is part of it.
 */
function sendDigest(clientId: string, { body, userProperties }: Message, system: SystemProperties): Buffer {
  const { messageType, tag, keys, messageGroup, deliveryTimestamp } = system;
  const properties = Object.keys(userProperties)
    .sort()
    .map((name: string): string[] => [name, userProperties[name]!]);
  const dueAtMs = deliveryTimestamp && toMs(deliveryTimestamp);
  const fields = JSON.stringify([clientId, messageType, tag, keys.toSorted(), messageGroup, dueAtMs, properties]);
  // A digest as text costs less than one in a buffer of its own.
  const digest = hash("sha256", Buffer.concat([Buffer.from(fields), body]));
  return Buffer.from(digest.slice(0, 2 * SEND_DIGEST_BYTES), "hex");
}

/** A map's entry and a Timestamp each have the fields 1 and 2. */
function encodePair(first: Field[1], second: Field[1]): Buffer {
  return encodeFields([
    [1, first],
    [2, second],
  ]);
}

function encodeOrigin({ bornTimestamp: born, bornHost, traceContext }: SystemProperties): Buffer {
  const { field } = SystemPropertiesSchema;
  const whole = (value: bigint | number): number => Math.min(Math.max(0, Number(value)), Number.MAX_SAFE_INTEGER);
  return encodeFields([
    [field.bornTimestamp.number, born && encodePair(whole(born.seconds), whole(born.nanos))],
    [field.bornHost.number, bornHost.slice(0, HOST_CHARACTERS_MAX) || undefined],
    [field.traceContext.number, traceContext?.slice(0, TRACE_CHARACTERS_MAX)],
  ]);
}

/** RocketMQ's priorities have no top, and it takes any beyond a topic's highest for that one. */
export function toPriority(priority: number): number {
  return Math.min(Math.max(0, priority), LIMITS.priority);
}

/** The client's message id becomes the idempotency key, within the scope of the digest, so only a resend is dropped. */
export function toIncoming(clientId: string, message: Message): IncomingMessage {
  const { body, userProperties, systemProperties: system } = message;
  if (!system?.messageId) throw new Refusal(Code.ILLEGAL_MESSAGE_ID, "The message has no id.");
  checkType(system);
  const deliverAtMs = system.deliveryTimestamp ? Math.max(0, toMs(system.deliveryTimestamp)) : 0;
  const origin = Buffer.concat([SEND_DIGEST_MARK, sendDigest(clientId, message, system), encodeOrigin(system)]);
  const { field } = GantryMessageSchema;
  const bytes = encodeFields([
    [field.body.number, plainBody(body, system.bodyEncoding)],
    [field.tag.number, system.tag || undefined],
    [field.orderKey.number, system.messageGroup || undefined],
    ...system.keys.map((key: string): Field => [field.lookupKeys.number, key]),
    ...Object.entries(userProperties).map(([name, value]): Field => [field.properties.number, encodePair(name, value)]),
    [field.deliverAtMs.number, Math.min(deliverAtMs, Number.MAX_SAFE_INTEGER) || undefined],
    [field.idempotencyKey.number, system.messageId],
    [field.origin.number, origin],
    [field.priority.number, toPriority(system.priority ?? 0) || undefined],
  ]);
  return scanMessage(bytes, 0, bytes.length);
}

/** Undefined for a message that did not come through a gateway. */
function originOf({ origin }: ReceivedMessage): SystemProperties | undefined {
  if (!ORIGIN_MARK.equals(origin.subarray(0, ORIGIN_MARK.length))) return undefined;
  try {
    return decode(SystemPropertiesSchema, origin.subarray(ORIGIN_MARK.length));
  } catch {
    // Any sender can fill the field.
    return undefined;
  }
}

/** RocketMQ gives a message one type, where Gantry lets it have all three traits. */
function typeOf({ orderKey, priority }: ReceivedMessage, dueAtMs: number): MessageType {
  if (dueAtMs > 0) return MessageType.DELAY;
  if (orderKey) return MessageType.FIFO;
  return priority > 0 ? MessageType.PRIORITY : MessageType.NORMAL;
}

export function toDelivered(
  topic: ClientTopic,
  message: ReceivedMessage,
  receiptHandle?: string,
): MessageInitShape<typeof MessageSchema> {
  const origin = originOf(message);
  const stored = fromMs(Number(message.storedAtMs));
  const dueAtMs = Number(message.deliverAtMs || (message.delayMs && message.storedAtMs));
  // Of the digests, only upper-case hex of this one and of SHA-1 reads the same in every client.
  const checksum = hash("md5", message.body).toUpperCase();
  return {
    topic,
    body: message.body,
    userProperties: message.properties,
    systemProperties: {
      messageId: (origin && message.idempotencyKey) || message.id,
      messageType: typeOf(message, dueAtMs),
      priority: message.priority || undefined,
      tag: message.tag || undefined,
      keys: message.lookupKeys,
      messageGroup: message.orderKey || undefined,
      deliveryTimestamp: dueAtMs > 0 ? fromMs(dueAtMs) : undefined,
      bodyDigest: { type: DigestType.MD5, checksum },
      bodyEncoding: Encoding.IDENTITY,
      bornTimestamp: origin?.bornTimestamp ?? stored,
      bornHost: origin?.bornHost,
      traceContext: origin?.traceContext,
      storeTimestamp: stored,
      queueId: message.queue,
      queueOffset: message.offset,
      deliveryAttempt: message.attempt || 1,
      receiptHandle,
    },
  };
}
