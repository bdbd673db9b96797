import type { OutgoingMessage } from "../../client/index.js";
import { GantryError } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";
import { tooLarge } from "../../common/model/encoding/message-scan.js";

function atMost(field: string, size: number, limit: number, unit: string): void {
  if (size > limit) throw tooLarge(field, size, limit, unit, "Make it smaller.");
}

function checkKey(field: string, key: string): number {
  if (key === "") throw new GantryError("INVALID_ARGUMENT", `its ${field} is empty.`, { hint: "Leave it out." });
  const bytes = Buffer.byteLength(key);
  atMost(field, bytes, LIMITS.keyBytes, "bytes");
  return bytes;
}

function conflict(first: string, second: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `it has both ${first} and ${second}.`, { hint: "Leave one of them out." });
}

/** Throws if the broker would refuse the message. Its own refusal would come too late to hold back the next lines. */
export function checkMessage(message: OutgoingMessage): void {
  const { body = "", tag, orderKey, idempotencyKey, lookupKeys, properties, delayMs, deliverAt, queue } = message;
  atMost("body", Buffer.byteLength(body), LIMITS.bodyBytes, "bytes");
  if (tag) atMost("tag", Buffer.byteLength(tag), LIMITS.tagBytes, "bytes");
  if (orderKey !== undefined) checkKey("order key", orderKey);
  if (idempotencyKey !== undefined) checkKey("idempotency key", idempotencyKey);
  if (lookupKeys) {
    atMost("lookup keys", lookupKeys.length, LIMITS.lookupKeys, "keys");
    for (const key of lookupKeys) checkKey("lookup key", key);
  }
  if (properties) {
    const entries = Object.entries(properties);
    atMost("properties", entries.length, LIMITS.properties, "entries");
    let bytes = 0;
    for (const [name, value] of entries) bytes += checkKey("property name", name) + Buffer.byteLength(value);
    atMost("properties", bytes, LIMITS.propertyBytes, "bytes");
  }
  if (delayMs !== undefined && deliverAt) throw conflict("a delay", "a delivery time");
  atMost("delay", deliverAt ? deliverAt.getTime() - Date.now() : (delayMs ?? 0), LIMITS.delayMs, "ms");
  if (queue !== undefined && orderKey) throw conflict("a queue", "an order key");
  if (queue !== undefined && idempotencyKey) throw conflict("a queue", "an idempotency key");
}
