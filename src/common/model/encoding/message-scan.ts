/**
 * Checks an encoded gantry.v1.Message without decoding it. What passes is stored and delivered as it is, so it is
 * within the limits, has no unknown field, and decodes in every protobuf library.
 */
import { isUtf8 } from "node:buffer";
import { canonicalBytes, type WireShape } from "./canonical-bytes.js";
import { GantryError } from "../errors.js";
import {
  checkLimit,
  checkPriority,
  conflictingFields,
  emptyField,
  type FieldLimit,
  MESSAGE_LIMITS,
} from "../messages/message-rules.js";
import { senderIdBytes } from "./origin.js";
import { DELIMITED, fieldTag, VARINT, WireReader } from "./wire.js";

/** The tags of gantry.v1.Message. ReceivedMessage shares them. */
export const MESSAGE_TAGS = {
  body: fieldTag(1, DELIMITED),
  tag: fieldTag(2, DELIMITED),
  orderKey: fieldTag(3, DELIMITED),
  lookupKey: fieldTag(4, DELIMITED),
  property: fieldTag(5, DELIMITED),
  delayMs: fieldTag(6, VARINT),
  deliverAtMs: fieldTag(7, VARINT),
  idempotencyKey: fieldTag(8, DELIMITED),
  queue: fieldTag(9, VARINT),
  origin: fieldTag(15, DELIMITED),
  priority: fieldTag(17, VARINT),
  ttlMs: fieldTag(18, VARINT),
  replyByMs: fieldTag(20, VARINT),
  requester: fieldTag(21, VARINT),
} as const;

export const MAP_KEY_TAG: number = fieldTag(1, DELIMITED);
export const MAP_VALUE_TAG: number = fieldTag(2, DELIMITED);

const MESSAGE_SHAPE: WireShape = {
  tags: Object.values(MESSAGE_TAGS),
  nested: new Map([[MESSAGE_TAGS.property, { tags: [MAP_KEY_TAG, MAP_VALUE_TAG] }]]),
};

/** One encoded gantry.v1.Message that has passed `scanMessage`, and the fields that decide where it goes. */
export interface IncomingMessage {
  readonly bytes: Buffer;
  readonly start: number;
  readonly end: number;
  /** The order key is `bytes[orderKeyStart, orderKeyEnd)`, and empty if there is none. */
  readonly orderKeyStart: number;
  readonly orderKeyEnd: number;
  /** The id that a classic RocketMQ client gave it counts as one. */
  readonly hasLookupKeys: boolean;
  readonly idempotencyKey: string;
  readonly delayMs: number;
  readonly deliverAtMs: number;
  /** It has a priority or a time to live. */
  readonly hasDeliveryOptions: boolean;
  /** Its sender waits for a reply. */
  readonly isRequest: boolean;
  /** The queue that the sender or the router chose, or -1 to let the shard spread it. */
  queue: number;
}

/** Steps over a string, checks it, and returns its start. */
function checkText(reader: WireReader, limit: FieldLimit, mayBeEmpty: boolean = true): number {
  const start = reader.delimited();
  const { bytes, at: end } = reader;
  checkLimit(limit, end - start);
  if (end === start && !mayBeEmpty) throw emptyField(limit);
  let bits = 0;
  for (let at = start; at < end; at++) bits |= bytes[at]!;
  if (bits >= 128 && !isUtf8(bytes.subarray(start, end))) {
    throw new GantryError("INVALID_ARGUMENT", `${limit.label}: the text is not valid UTF-8.`, {
      hint: "Put binary data in the body, or encode it.",
      field: limit.field,
    });
  }
  return start;
}

const reader = new WireReader(Buffer.alloc(0));
const entryReader = new WireReader(Buffer.alloc(0));

/** Steps over one property, checks it, and returns the size of its name and value, or -1 if it has to be rewritten. */
function checkProperty(): number {
  const start = reader.delimited();
  entryReader.reset(reader.bytes, start, reader.at);
  let nameBytes = 0;
  let totalBytes = 0;
  while (entryReader.at < entryReader.end) {
    const tag = entryReader.varint();
    if (tag !== MAP_KEY_TAG && tag !== MAP_VALUE_TAG) return -1;
    const textStart =
      tag === MAP_KEY_TAG
        ? checkText(entryReader, MESSAGE_LIMITS.propertyName)
        : checkText(entryReader, MESSAGE_LIMITS.propertyBytes);
    if (tag === MAP_KEY_TAG) nameBytes = entryReader.at - textStart;
    totalBytes += entryReader.at - textStart;
  }
  if (nameBytes === 0) throw emptyField(MESSAGE_LIMITS.propertyName);
  return entryReader.sawPadding ? -1 : totalBytes;
}

/**
 * For a message with padding or unknown fields, which are left out. Stored as it is, such a field could pass for one
 * that the broker sets, or for one that a later release gives a meaning.
 */
function scanRewritten(bytes: Buffer, start: number, end: number): IncomingMessage {
  const rewritten = canonicalBytes(MESSAGE_SHAPE, bytes, start, end);
  return scanMessage(rewritten, 0, rewritten.length);
}

/**
 * Checks an encoded gantry.v1.Message against the wire format and the limits, and throws the reason if it fails.
 * The bytes that it returns are stored and handed out as they are, so they must decode in every protobuf library.
 */
export function scanMessage(bytes: Buffer, start: number, end: number): IncomingMessage {
  let orderKeyStart = 0;
  let orderKeyEnd = 0;
  let lookupKeys = 0;
  let hasSenderId = false;
  let properties = 0;
  let propertyBytes = 0;
  let idempotencyKey = "";
  let delayMs = 0;
  let deliverAtMs = 0;
  let queue = -1;
  let priority = 0;
  let ttlMs = 0;
  let isRequest = false;
  reader.reset(bytes, start, end);
  while (reader.at < end) {
    const tag = reader.varint();
    if (tag === MESSAGE_TAGS.body) {
      const bodyStart = reader.delimited();
      checkLimit(MESSAGE_LIMITS.body, reader.at - bodyStart);
    } else if (tag === MESSAGE_TAGS.orderKey) {
      orderKeyStart = checkText(reader, MESSAGE_LIMITS.orderKey);
      orderKeyEnd = reader.at;
    } else if (tag === MESSAGE_TAGS.tag) {
      checkText(reader, MESSAGE_LIMITS.tag);
    } else if (tag === MESSAGE_TAGS.lookupKey) {
      checkText(reader, MESSAGE_LIMITS.lookupKey, false);
      lookupKeys++;
    } else if (tag === MESSAGE_TAGS.property) {
      const size = checkProperty();
      if (size < 0) return scanRewritten(bytes, start, end);
      propertyBytes += size;
      properties++;
    } else if (tag === MESSAGE_TAGS.idempotencyKey) {
      const keyStart = checkText(reader, MESSAGE_LIMITS.idempotencyKey);
      idempotencyKey = bytes.toString("utf8", keyStart, reader.at);
    } else if (tag === MESSAGE_TAGS.delayMs) {
      delayMs = reader.varint();
    } else if (tag === MESSAGE_TAGS.deliverAtMs) {
      deliverAtMs = reader.varint();
    } else if (tag === MESSAGE_TAGS.queue) {
      queue = reader.varint();
    } else if (tag === MESSAGE_TAGS.origin) {
      const originStart = reader.delimited();
      checkLimit(MESSAGE_LIMITS.origin, reader.at - originStart);
      hasSenderId = senderIdBytes(bytes, originStart, reader.at) > 0;
    } else if (tag === MESSAGE_TAGS.priority) {
      checkPriority((priority = reader.varint()));
    } else if (tag === MESSAGE_TAGS.ttlMs) {
      checkLimit(MESSAGE_LIMITS.ttl, (ttlMs = reader.varint()));
    } else if (tag === MESSAGE_TAGS.replyByMs) {
      isRequest = reader.varint() > 0;
    } else if (tag === MESSAGE_TAGS.requester) {
      reader.varint();
    } else {
      return scanRewritten(bytes, start, end);
    }
  }
  if (reader.sawPadding) return scanRewritten(bytes, start, end);
  checkLimit(MESSAGE_LIMITS.lookupKeys, lookupKeys);
  checkLimit(MESSAGE_LIMITS.properties, properties);
  checkLimit(MESSAGE_LIMITS.propertyBytes, propertyBytes);
  checkLimit(MESSAGE_LIMITS.message, end - start);
  checkLimit(MESSAGE_LIMITS.delay, delayMs);
  if (delayMs > 0 && deliverAtMs > 0) throw conflictingFields("a delay", "a delivery time");
  if (queue >= 0 && orderKeyEnd > orderKeyStart) throw conflictingFields("a queue", "an order key");
  if (queue >= 0 && idempotencyKey !== "") throw conflictingFields("a queue", "an idempotency key");
  const hasLookupKeys = lookupKeys > 0 || hasSenderId;
  const hasDeliveryOptions = priority + ttlMs > 0;
  return {
    bytes,
    start,
    end,
    orderKeyStart,
    orderKeyEnd,
    hasLookupKeys,
    idempotencyKey,
    delayMs,
    deliverAtMs,
    hasDeliveryOptions,
    isRequest,
    queue,
  };
}

/** For a message without an order key, in the same buffer, whose fields scan as those of `like` do. */
export function movedMessage(like: IncomingMessage, start: number, end: number): IncomingMessage {
  const { bytes, hasLookupKeys, idempotencyKey, delayMs, deliverAtMs, hasDeliveryOptions, isRequest, queue } = like;
  // In the order of `scanMessage`, so that all have one shape. A spread costs several times as much.
  return {
    bytes,
    start,
    end,
    orderKeyStart: 0,
    orderKeyEnd: 0,
    hasLookupKeys,
    idempotencyKey,
    delayMs,
    deliverAtMs,
    hasDeliveryOptions,
    isRequest,
    queue,
  };
}

export function totalBytes(messages: readonly IncomingMessage[]): number {
  return messages.reduce((sum, { start, end }) => sum + end - start, 0);
}
