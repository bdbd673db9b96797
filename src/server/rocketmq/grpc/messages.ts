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
import { MessageSchema as GantryMessageSchema, type ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import { FieldWriter } from "../../../common/model/encoding/field-writer.js";
import { type IncomingMessage, scanMessage } from "../../../common/model/encoding/message-scan.js";
import { SEND_DIGEST_BYTES } from "../../../common/model/encoding/origin.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { type Codec, unpackBody, unzip } from "../bodies.js";
import { originOf, writeOrigin } from "../origin.js";
import { toPriority } from "../priority.js";
import type { ClientTopic } from "../namespaces.js";
import { Refusal } from "./status.js";
import { fromMs, toMs } from "./time.js";

const GZIP: Codec = { name: "GZIP", unpack: unzip };

const writer = new FieldWriter();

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
  const { field } = GantryMessageSchema;
  writer.start(0);
  writer.data(field.body.number, plainBody(body, system.bodyEncoding));
  writer.text(field.tag.number, system.tag ?? "");
  writer.text(field.orderKey.number, system.messageGroup ?? "");
  for (const key of system.keys) writer.textItem(field.lookupKeys.number, key);
  for (const [name, value] of Object.entries(userProperties)) {
    const entry = writer.open(field.properties.number);
    writer.textItem(1, name);
    writer.textItem(2, value);
    writer.close(entry);
  }
  const deliverAtMs = deliveryTimestamp ? Math.max(0, toMs(deliveryTimestamp)) : 0;
  writer.uint(field.deliverAtMs.number, Math.min(deliverAtMs, Number.MAX_SAFE_INTEGER));
  writer.text(field.idempotencyKey.number, system.messageId);
  // Rounded down: only a time to wait for is rounded up.
  const bornAtMs = born ? Number(born.seconds) * 1000 + Math.floor(born.nanos / 1e6) : 0;
  const origin = writer.open(field.origin.number);
  writeOrigin(
    writer,
    { messageId: "", bornAtMs, bornHost, traceContext, flag: 0 },
    sendDigest(clientId, message, system),
  );
  writer.close(origin);
  writer.uint(field.priority.number, toPriority(system.priority ?? 0));
  const bytes = writer.finish();
  return scanMessage(bytes, 1, bytes.length);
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
