/**
 * The rules that every message must meet, and the errors for breaking them. The SDK applies them to an object and the
 * broker to encoded bytes, so each has its own walk over the fields, but no limit or refusal of its own.
 */
import { tooLarge } from "../at-limit.js";
import { GantryError } from "../errors.js";
import { LIMITS } from "../limits.js";
import { fieldName, type Words, words } from "../wording.js";

export interface FieldLimit {
  /** The name in gantry.v1.Message. It becomes the error's `field`. */
  readonly field: string;
  /** The name in the error's text, unless the caller has another. */
  readonly label: string;
  readonly max: number;
  readonly unit: string;
  readonly hint: string;
}

function limit(field: string, label: string, max: number, unit: string, hint: string): FieldLimit {
  return { field, label, max, unit, hint };
}

const SHORTEN = "Shorten it.";
const SPLIT = "Split it, or store it elsewhere and send a reference.";
const IN_BATCHES = "Send them in several batches.";
const IN_STEPS = "Send less in one step, such as a message whose handler emits the rest.";
const WITHIN_A_YEAR = "Give a time in milliseconds since 1970, at most a year ahead.";

export const MESSAGE_LIMITS = {
  body: limit("body", "body", LIMITS.bodyBytes, "bytes", SPLIT),
  tag: limit("tag", "tag", LIMITS.tagBytes, "bytes", SHORTEN),
  orderKey: limit("order_key", "order key", LIMITS.keyBytes, "bytes", SHORTEN),
  idempotencyKey: limit("idempotency_key", "idempotency key", LIMITS.keyBytes, "bytes", SHORTEN),
  lookupKey: limit("lookup_keys", "lookup key", LIMITS.keyBytes, "bytes", SHORTEN),
  lookupKeys: limit("lookup_keys", "lookup keys", LIMITS.lookupKeys, "keys", "Use fewer."),
  propertyName: limit("properties.key", "property name", LIMITS.keyBytes, "bytes", SHORTEN),
  properties: limit("properties", "properties", LIMITS.properties, "entries", "Use fewer."),
  propertyBytes: limit("properties", "properties", LIMITS.propertyBytes, "bytes", "Move large values into the body."),
  delay: limit("delay_ms", "delay", LIMITS.delayMs, "ms", "Delay it by a year at most."),
  deliverAt: limit("deliver_at_ms", "deliver_at_ms", LIMITS.delayMs, "ms ahead", WITHIN_A_YEAR),
  ttl: limit("ttl_ms", "time to live", LIMITS.delayMs, "ms", "Give a year at most, or leave it out."),
  origin: limit("origin", "origin", 1024, "bytes", "Leave it out."),
  /** Every field at its limit, with its framing. Only a message that repeats a single field can be larger. */
  message: limit("message", "message", LIMITS.bodyBytes + 64 * 1024, "bytes", SHORTEN),
  batchMessages: limit("messages", "messages", LIMITS.batchMessages, "messages", IN_BATCHES),
  batchBytes: limit("messages", "messages", LIMITS.requestBytes, "bytes", IN_BATCHES),
  /** Of a transaction, or of what is emitted at once. With their framing, they still fit one request or response. */
  atomicBytes: limit("messages", "messages", LIMITS.bodyBytes + 64 * 1024, "bytes", IN_STEPS),
  atomicTopics: limit("topics", "topics", LIMITS.atomicTopics, "topics", IN_STEPS),
  emittedMessages: limit("messages", "messages", LIMITS.batchMessages, "messages", IN_STEPS),
  transactionMessages: limit("messages", "messages", LIMITS.transactionMessages, "messages", IN_STEPS),
} as const;

export function overLimit(limit: FieldLimit, size: number, label: string = limit.label): GantryError {
  return tooLarge(label, size, limit.max, limit.unit, limit.hint, limit.field);
}

export function checkLimit(limit: FieldLimit, size: number, label?: string): void {
  if (size > limit.max) throw overLimit(limit, size, label);
}

export function emptyField({ field, label: usual }: FieldLimit, label: string = usual): GantryError {
  return new GantryError("INVALID_ARGUMENT", words`${fieldName(field, label)} is empty.`, {
    hint: "Give it a value, or leave it out.",
    field,
  });
}

export function checkPriority(priority: number): void {
  if (Number.isInteger(priority) && priority >= 0 && priority <= LIMITS.priority) return;
  throw new GantryError("INVALID_ARGUMENT", `The priority is ${priority}.`, {
    hint: `Give a whole number from 0 to ${LIMITS.priority}. The highest goes first.`,
    field: "priority",
  });
}

export function conflictingFields(first: Words, second: Words): GantryError {
  return new GantryError("INVALID_ARGUMENT", words`A message cannot have both ${first} and ${second}.`, {
    hint: "Leave one of them out.",
  });
}

export function delayedHalf(): GantryError {
  return new GantryError("INVALID_ARGUMENT", "A message cannot be both delayed and prepared by itself.", {
    hint: "Leave out the delay, or prepare it with prepareAll.",
  });
}
