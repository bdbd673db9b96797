/** A message in the gRPC protocol's terms and in Gantry's. */
import { hash } from "node:crypto";
import type { MessageInitShape } from "@bufbuild/protobuf";
import {
  Code,
  DigestType,
  Encoding,
  type Message,
  type MessageSchema,
  MessageType,
  type SystemProperties,
} from "../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import type { ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import { SEND_DIGEST_BYTES } from "../../../common/model/encoding/origin.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { type Codec, unpackBody, unzip } from "../bodies.js";
import { encodeIncoming } from "../incoming.js";
import { originOf } from "../origin.js";
import type { ClientTopic } from "../namespaces.js";
import { Refusal } from "./status.js";
import { fromMs, toMs } from "./time.js";

const GZIP: Codec = { name: "GZIP", unpack: unzip };

function plainBody(body: Uint8Array, encoding: Encoding): Uint8Array {
  if (encoding === Encoding.IDENTITY || encoding === Encoding.ENCODING_UNSPECIFIED) return body;
  if (encoding !== Encoding.GZIP) throw new Refusal(Code.UNSUPPORTED, "Send the body as it is, or in GZIP.");
  return unpackBody(asBuffer(body), GZIP);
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

/** The client's message id becomes the idempotency key, within the scope of the digest, so only a resend is dropped. */
export function toIncoming(clientId: string, message: Message): IncomingMessage {
  const { body, userProperties, systemProperties: system } = message;
  if (!system?.messageId) throw new Refusal(Code.ILLEGAL_MESSAGE_ID, "The message has no id.");
  checkType(system);
  const { bornTimestamp: born, bornHost, traceContext, deliveryTimestamp } = system;
  // Rounded down: only a time to wait for is rounded up.
  const bornAtMs = born ? Number(born.seconds) * 1000 + Math.floor(born.nanos / 1e6) : 0;
  return encodeIncoming({
    body: plainBody(body, system.bodyEncoding),
    tag: system.tag ?? "",
    lookupKeys: system.keys,
    properties: Object.entries(userProperties),
    delayMs: 0,
    deliverAtMs: deliveryTimestamp ? toMs(deliveryTimestamp) : 0,
    priority: system.priority ?? 0,
    place: { orderKey: system.messageGroup ?? "", idempotencyKey: system.messageId },
    origin: { messageId: "", bornAtMs, bornHost, traceContext, flag: 0 },
    sendDigest: sendDigest(clientId, message, system),
  });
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
      messageId: (origin && (origin.messageId || message.idempotencyKey)) || message.id,
      messageType: typeOf(message, dueAtMs),
      priority: message.priority || undefined,
      tag: message.tag || undefined,
      keys: message.lookupKeys,
      messageGroup: message.orderKey || undefined,
      deliveryTimestamp: dueAtMs > 0 ? fromMs(dueAtMs) : undefined,
      bodyDigest: { type: DigestType.MD5, checksum },
      bodyEncoding: Encoding.IDENTITY,
      bornTimestamp: origin?.bornAtMs ? fromMs(origin.bornAtMs) : stored,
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
