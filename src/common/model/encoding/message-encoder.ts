/** Checks an OutgoingMessage and writes it as gantry.v1.Message, without building an object on the way. */
import { types } from "node:util";
import { crc32 } from "../../util/crc32.js";
import { MAP_KEY_TAG, MAP_VALUE_TAG, MESSAGE_TAGS } from "./message-scan.js";
import { OUTGOING_FIELDS, type OutgoingMessage } from "../messages/outgoing-message.js";
import { writeText } from "./text.js";
import { copyBytes, DELIMITED, delimitedBytes, fieldTag, writeVarint } from "./wire.js";
import { checkWellFormed, date, invalid, isRecord, uint32, unknownField, waitMs, wrongType } from "../check.js";
import {
  checkLimit,
  checkPriority,
  conflictingFields,
  emptyField,
  type FieldLimit,
  MESSAGE_LIMITS,
} from "../messages/message-rules.js";
import { fieldName } from "../wording.js";

const FIELDS: ReadonlySet<string> = new Set<keyof OutgoingMessage>(["body", ...OUTGOING_FIELDS]);

/** SendStreamRequest.messages. */
const ENTRY_TAG = fieldTag(2, DELIMITED);
/** Holds every field but the body, each at its limit. */
const FIELDS_BYTES_MAX = 64 * 1024;

function textBytes(value: unknown, field: string): number {
  if (typeof value !== "string") throw wrongType(field, "a string", value);
  const bytes = Buffer.byteLength(value);
  if (bytes !== value.length) checkWellFormed(value, field);
  return bytes;
}

function limitedTextBytes(value: unknown, label: string, limit: FieldLimit): number {
  const bytes = textBytes(value, label);
  checkLimit(limit, bytes, label);
  return bytes;
}

/** `load` a message, choose its place from the public fields, then `write` it there. Nothing may come between. */
export class MessageEncoder {
  /** Empty if there is none. */
  orderKey: string = "";
  /** The CRC-32 of the key that picks the queue, or -1. */
  keyHash: number = -1;
  /** The queue picked by hand, or -1. */
  queue: number = -1;
  isDelayed: boolean = false;
  /** The broker may still refuse the message: by its own clock, or by what was sent under the key before. */
  mayBeRefused: boolean = false;
  /** What `write` will take. */
  entryBytes: number = 0;
  private readonly fields: Buffer = Buffer.allocUnsafe(FIELDS_BYTES_MAX);
  private fieldsEnd: number = 0;
  private body: string | Uint8Array = "";
  private bodyBytes: number = 0;
  private messageBytes: number = 0;

  /** Throws the reason if the broker would refuse the message. */
  load(message: OutgoingMessage): void {
    if (!isRecord(message as unknown)) throw wrongType("The message", "an object", message, "Write { body: … }.");
    for (const field in message) if (!FIELDS.has(field)) throw unknownField("the message", field, [...FIELDS]);
    const { body = "", tag, orderKey, lookupKeys, properties, delayMs, deliverAt, idempotencyKey, queue } = message;
    this.fieldsEnd = 0;
    this.keyHash = -1;
    this.loadBody(body);
    if (tag !== undefined) this.addText(MESSAGE_TAGS.tag, tag, "tag", MESSAGE_LIMITS.tag);
    if (orderKey !== undefined) this.addKey(MESSAGE_TAGS.orderKey, orderKey, "orderKey", MESSAGE_LIMITS.orderKey);
    if (lookupKeys !== undefined) this.addLookupKeys(lookupKeys);
    if (properties !== undefined) this.addProperties(properties);
    if (delayMs !== undefined || deliverAt !== undefined) this.addDelay(delayMs, deliverAt);
    if (idempotencyKey !== undefined)
      this.addKey(MESSAGE_TAGS.idempotencyKey, idempotencyKey, "idempotencyKey", MESSAGE_LIMITS.idempotencyKey);
    if (queue !== undefined) {
      uint32(queue, "queue");
      if (this.keyHash >= 0)
        throw conflictingFields(fieldName("queue"), fieldName(orderKey ? "orderKey" : "idempotencyKey"));
      this.addNumber(MESSAGE_TAGS.queue, queue);
    }
    if (message.priority !== undefined) this.addPriority(message.priority);
    if (message.ttlMs !== undefined) this.addTtl(message.ttlMs);
    this.orderKey = orderKey ?? "";
    this.isDelayed = (delayMs ?? deliverAt?.getTime() ?? 0) > 0;
    this.mayBeRefused = idempotencyKey !== undefined || deliverAt !== undefined;
    this.queue = queue ?? -1;
    this.messageBytes = (this.bodyBytes > 0 ? delimitedBytes(this.bodyBytes) : 0) + this.fieldsEnd;
    this.entryBytes = delimitedBytes(this.messageBytes);
  }

  /** Writes the message as one entry of SendStreamRequest.messages. */
  write(target: Buffer, position: number): void {
    const { body, bodyBytes } = this;
    target[position] = ENTRY_TAG;
    let at = writeVarint(target, position + 1, this.messageBytes);
    if (bodyBytes > 0 && typeof body === "string") {
      at = writeText(target, at, MESSAGE_TAGS.body, body, bodyBytes);
    } else if (bodyBytes > 0) {
      target[at] = MESSAGE_TAGS.body;
      at = writeVarint(target, at + 1, bodyBytes);
      target.set(body as Uint8Array, at);
      at += bodyBytes;
    }
    copyBytes(this.fields, 0, this.fieldsEnd, target, at);
    this.body = "";
  }

  private loadBody(body: string | Uint8Array): void {
    if (typeof body === "string") this.bodyBytes = textBytes(body, "body");
    else if (body instanceof Uint8Array || types.isUint8Array(body)) this.bodyBytes = body.length;
    else throw wrongType("body", "a string or a Uint8Array", body, "Encode other values, as with JSON.stringify.");
    checkLimit(MESSAGE_LIMITS.body, this.bodyBytes);
    this.body = body;
  }

  private addText(tag: number, value: string, label: string, limit: FieldLimit): number {
    const bytes = limitedTextBytes(value, label, limit);
    if (bytes > 0) this.fieldsEnd = writeText(this.fields, this.fieldsEnd, tag, value, bytes);
    return bytes;
  }

  private addNumber(tag: number, value: number): void {
    this.fieldsEnd = writeVarint(this.fields, writeVarint(this.fields, this.fieldsEnd, tag), value);
  }

  /** The first key added picks the queue. */
  private addKey(tag: number, key: string, label: string, limit: FieldLimit): void {
    const bytes = this.addText(tag, key, label, limit);
    if (bytes === 0) throw emptyField(limit, label);
    if (this.keyHash < 0) this.keyHash = crc32(this.fields, this.fieldsEnd - bytes, this.fieldsEnd);
  }

  private addLookupKeys(keys: readonly string[]): void {
    if (!Array.isArray(keys)) throw wrongType("lookupKeys", "an array of strings", keys);
    checkLimit(MESSAGE_LIMITS.lookupKeys, keys.length, "lookupKeys");
    const label = "A key in lookupKeys";
    for (const key of keys) {
      const bytes = this.addText(MESSAGE_TAGS.lookupKey, key, label, MESSAGE_LIMITS.lookupKey);
      if (bytes === 0) throw emptyField(MESSAGE_LIMITS.lookupKey, label);
    }
  }

  private addProperties(properties: Readonly<Record<string, string>>): void {
    if (!isRecord(properties)) throw wrongType("properties", "a plain object of strings", properties);
    const names = Object.keys(properties);
    checkLimit(MESSAGE_LIMITS.properties, names.length);
    let totalBytes = 0;
    for (const name of names) {
      const value = properties[name]!;
      const nameBytes = limitedTextBytes(name, "A name in properties", MESSAGE_LIMITS.propertyName);
      if (nameBytes === 0) throw emptyField(MESSAGE_LIMITS.propertyName, "A name in properties");
      if (typeof value !== "string") throw wrongType(`properties[${JSON.stringify(name)}]`, "a string", value);
      const valueBytes = textBytes(value, "A value in properties");
      totalBytes += nameBytes + valueBytes;
      if (totalBytes > MESSAGE_LIMITS.propertyBytes.max) continue;
      this.addNumber(MESSAGE_TAGS.property, delimitedBytes(nameBytes) + delimitedBytes(valueBytes));
      this.fieldsEnd = writeText(this.fields, this.fieldsEnd, MAP_KEY_TAG, name, nameBytes);
      this.fieldsEnd = writeText(this.fields, this.fieldsEnd, MAP_VALUE_TAG, value, valueBytes);
    }
    checkLimit(MESSAGE_LIMITS.propertyBytes, totalBytes);
  }

  private addPriority(priority: number): void {
    if (typeof priority !== "number") throw wrongType("priority", "a number", priority);
    checkPriority(priority);
    if (priority > 0) this.addNumber(MESSAGE_TAGS.priority, priority);
  }

  private addTtl(ttlMs: number): void {
    waitMs(ttlMs, "ttlMs");
    // A deadline that has just run out must not come to mean "never".
    if (ttlMs === 0) throw invalid("ttlMs is 0.", "Give at least 1, or leave it out for a message that never expires.");
    checkLimit(MESSAGE_LIMITS.ttl, ttlMs, "ttlMs");
    this.addNumber(MESSAGE_TAGS.ttlMs, Math.ceil(ttlMs));
  }

  private addDelay(delayMs: number | undefined, deliverAt: Date | undefined): void {
    if (delayMs !== undefined && deliverAt !== undefined)
      throw conflictingFields(fieldName("delayMs"), fieldName("deliverAt"));
    if (delayMs !== undefined) {
      waitMs(delayMs, "delayMs");
      checkLimit(MESSAGE_LIMITS.delay, delayMs, "delayMs");
      if (delayMs > 0) this.addNumber(MESSAGE_TAGS.delayMs, Math.ceil(delayMs));
      return;
    }
    // Only the broker checks how far ahead the time is, by its own clock.
    date(deliverAt, "deliverAt");
    if (deliverAt!.getTime() > 0) this.addNumber(MESSAGE_TAGS.deliverAtMs, deliverAt!.getTime());
  }
}

let checker: MessageEncoder | undefined;

/** Throws what `send` would reject with, for a caller that must know before it sends the next message. */
export function checkMessage(message: OutgoingMessage): void {
  (checker ??= new MessageEncoder()).load(message);
  if (message.deliverAt) checkLimit(MESSAGE_LIMITS.deliverAt, message.deliverAt.getTime() - Date.now(), "deliverAt");
}
