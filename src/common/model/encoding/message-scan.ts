import { isUtf8 } from "node:buffer";
import { canonicalBytes, type WireShape } from "./canonical-bytes.js";
import { GantryError } from "../errors.js";
import { LIMITS } from "../limits.js";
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
} as const;

export const MAP_KEY_TAG: number = fieldTag(1, DELIMITED);
export const MAP_VALUE_TAG: number = fieldTag(2, DELIMITED);

const MESSAGE_SHAPE: WireShape = {
  tags: Object.values(MESSAGE_TAGS),
  nested: new Map([[MESSAGE_TAGS.property, { tags: [MAP_KEY_TAG, MAP_VALUE_TAG] }]]),
};

const ORIGIN_BYTES_MAX = 1024;

/** Every field at its limit, with its framing. Only a message that repeats a single field can be larger. */
const MESSAGE_BYTES_MAX = LIMITS.bodyBytes + 64 * 1024;

/** One encoded gantry.v1.Message that has passed `scanMessage`, and the fields that decide where it goes. */
export interface IncomingMessage {
  readonly bytes: Buffer;
  readonly start: number;
  readonly end: number;
  /** The order key is `bytes[orderKeyStart, orderKeyEnd)`, and empty if there is none. */
  readonly orderKeyStart: number;
  readonly orderKeyEnd: number;
  readonly hasLookupKeys: boolean;
  readonly idempotencyKey: string;
  readonly delayMs: number;
  readonly deliverAtMs: number;
  /** The queue that the sender or the router chose, or -1 to let the shard spread it. */
  queue: number;
}

export function tooLarge(field: string, size: number, limit: number, unit: string, hint: string): GantryError {
  const count = (value: number): string => value.toLocaleString("en-US");
  return new GantryError("LIMIT_EXCEEDED", `${field}: ${count(size)} ${unit} is over the limit of ${count(limit)}.`, {
    hint,
  });
}

export function delayedHalf(): GantryError {
  return new GantryError("INVALID_ARGUMENT", "A message cannot be both delayed and part of a transaction.", {
    hint: "Leave out the delay, or send it outside the transaction.",
  });
}

function conflict(first: string, second: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `A message cannot have both ${first} and ${second}.`, {
    hint: "Leave one of them out.",
  });
}

/** Steps over a string, checks it, and returns its start. */
function checkText(reader: WireReader, field: string, bytesMax: number, mayBeEmpty: boolean = true): number {
  const start = reader.delimited();
  const { bytes, at: end } = reader;
  if (end - start > bytesMax) throw tooLarge(field, end - start, bytesMax, "bytes", "Shorten it.");
  if (end === start && !mayBeEmpty) throw emptyText(field);
  let bits = 0;
  for (let at = start; at < end; at++) bits |= bytes[at]!;
  if (bits >= 128 && !isUtf8(bytes.subarray(start, end))) {
    throw new GantryError("INVALID_ARGUMENT", `${field}: the text is not valid UTF-8.`, {
      hint: "Put binary data in the body, or encode it.",
    });
  }
  return start;
}

function emptyText(field: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `${field}: it is empty.`, { hint: "Give it a value, or leave it out." });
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
        ? checkText(entryReader, "property name", LIMITS.keyBytes)
        : checkText(entryReader, "properties", LIMITS.propertyBytes);
    if (tag === MAP_KEY_TAG) nameBytes = entryReader.at - textStart;
    totalBytes += entryReader.at - textStart;
  }
  if (nameBytes === 0) throw emptyText("property name");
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
  let properties = 0;
  let propertyBytes = 0;
  let idempotencyKey = "";
  let delayMs = 0;
  let deliverAtMs = 0;
  let queue = -1;
  reader.reset(bytes, start, end);
  while (reader.at < end) {
    const tag = reader.varint();
    if (tag === MESSAGE_TAGS.body) {
      const bodyStart = reader.delimited();
      const size = reader.at - bodyStart;
      if (size > LIMITS.bodyBytes) {
        throw tooLarge(
          "body",
          size,
          LIMITS.bodyBytes,
          "bytes",
          "Split it, or store it elsewhere and send a reference.",
        );
      }
    } else if (tag === MESSAGE_TAGS.orderKey) {
      orderKeyStart = checkText(reader, "order key", LIMITS.keyBytes);
      orderKeyEnd = reader.at;
    } else if (tag === MESSAGE_TAGS.tag) {
      checkText(reader, "tag", LIMITS.tagBytes);
    } else if (tag === MESSAGE_TAGS.lookupKey) {
      checkText(reader, "lookup key", LIMITS.keyBytes, false);
      lookupKeys++;
    } else if (tag === MESSAGE_TAGS.property) {
      const size = checkProperty();
      if (size < 0) return scanRewritten(bytes, start, end);
      propertyBytes += size;
      properties++;
    } else if (tag === MESSAGE_TAGS.idempotencyKey) {
      const keyStart = checkText(reader, "idempotency key", LIMITS.keyBytes);
      idempotencyKey = bytes.toString("utf8", keyStart, reader.at);
    } else if (tag === MESSAGE_TAGS.delayMs) {
      delayMs = reader.varint();
    } else if (tag === MESSAGE_TAGS.deliverAtMs) {
      deliverAtMs = reader.varint();
    } else if (tag === MESSAGE_TAGS.queue) {
      queue = reader.varint();
    } else if (tag === MESSAGE_TAGS.origin) {
      const originStart = reader.delimited();
      const size = reader.at - originStart;
      if (size > ORIGIN_BYTES_MAX) throw tooLarge("origin", size, ORIGIN_BYTES_MAX, "bytes", "Leave it out.");
    } else {
      return scanRewritten(bytes, start, end);
    }
  }
  if (reader.sawPadding) return scanRewritten(bytes, start, end);
  if (lookupKeys > LIMITS.lookupKeys)
    throw tooLarge("lookup keys", lookupKeys, LIMITS.lookupKeys, "keys", "Use fewer.");
  if (properties > LIMITS.properties)
    throw tooLarge("properties", properties, LIMITS.properties, "entries", "Use fewer.");
  if (propertyBytes > LIMITS.propertyBytes) {
    throw tooLarge("properties", propertyBytes, LIMITS.propertyBytes, "bytes", "Move large values into the body.");
  }
  if (end - start > MESSAGE_BYTES_MAX)
    throw tooLarge("message", end - start, MESSAGE_BYTES_MAX, "bytes", "Shorten it.");
  if (delayMs > LIMITS.delayMs) throw tooLarge("delay", delayMs, LIMITS.delayMs, "ms", "Delay it by a year at most.");
  if (delayMs > 0 && deliverAtMs > 0) throw conflict("a delay", "a delivery time");
  if (queue >= 0 && orderKeyEnd > orderKeyStart) throw conflict("a queue", "an order key");
  if (queue >= 0 && idempotencyKey !== "") throw conflict("a queue", "an idempotency key");
  const hasLookupKeys = lookupKeys > 0;
  return { bytes, start, end, orderKeyStart, orderKeyEnd, hasLookupKeys, idempotencyKey, delayMs, deliverAtMs, queue };
}
