/** Reads a message's priority and time to live, and decodes nothing else of it. */
import { MESSAGE_TAGS } from "./message-scan.js";
import { WireReader } from "./wire.js";

/** Each is 0 if the message has none. */
export interface DeliveryOptions {
  readonly priority: number;
  readonly ttlMs: number;
}

export const NO_OPTIONS: DeliveryOptions = { priority: 0, ttlMs: 0 };

const fields = new WireReader(Buffer.alloc(0));
const messages = new WireReader(Buffer.alloc(0));

/** Of the gantry.v1.Message at `bytes[start, end)`. It is the very `NO_OPTIONS` if the message has neither. */
export function deliveryOptionsOf(message: { bytes: Buffer; start: number; end: number }): DeliveryOptions {
  let priority = 0;
  let ttlMs = 0;
  for (fields.reset(message.bytes, message.start, message.end); fields.at < message.end;) {
    const tag = fields.varint();
    if (tag === MESSAGE_TAGS.priority) priority = fields.varint();
    else if (tag === MESSAGE_TAGS.ttlMs) ttlMs = fields.varint();
    else fields.skip(tag);
  }
  return priority + ttlMs === 0 ? NO_OPTIONS : { priority, ttlMs };
}

/** Of each message in `bytes[start, end)`, where each follows its length. Equal neighbours share one object. */
export function deliveryOptionsIn(bytes: Buffer, start: number, end: number): DeliveryOptions[] {
  const all: DeliveryOptions[] = [];
  let last = NO_OPTIONS;
  for (messages.reset(bytes, start, end); messages.at < end; all.push(last)) {
    const options = deliveryOptionsOf({ bytes, start: messages.delimited(), end: messages.at });
    if (options.priority !== last.priority || options.ttlMs !== last.ttlMs) last = options;
  }
  return all;
}

/** When a message that took its offset at `storedAtMs` expires, or Infinity. */
export function expiryOf({ ttlMs }: DeliveryOptions, storedAtMs: number): number {
  return ttlMs > 0 ? storedAtMs + ttlMs : Infinity;
}
