/** Reads gantry.v1.ReceivedMessage straight into the objects that users get. */
import { type ReceivedMessage, ReceivedMessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import { MAP_KEY_TAG, MAP_VALUE_TAG, MESSAGE_TAGS } from "../../common/model/encoding/message-scan.js";
import { Backing, DELIMITED, fieldTag, VARINT, WireReader } from "../../common/model/encoding/wire.js";
import { encode } from "../../common/rpc/codec.js";
import { IdReader } from "./id-reader.js";
import type { Message, PendingMessage } from "../types.js";

const ID_TAG = fieldTag(10, DELIMITED);
const OFFSET_TAG = fieldTag(11, VARINT);
const STORED_AT_TAG = fieldTag(12, VARINT);
const LEASE_TAG = fieldTag(13, DELIMITED);
const ATTEMPT_TAG = fieldTag(14, VARINT);

/** What a consumer needs to know of a delivery before its handler starts. */
export interface DeliveryHead {
  queue: number;
  offset: number;
  attempt: number;
  orderKey: string | undefined;
  /** The lease handle is `bytes[leaseStart, leaseEnd)`. */
  leaseStart: number;
  leaseEnd: number;
}

const reader = new WireReader(Buffer.alloc(0));
const ids = new IdReader();
const bodies = new Backing();

/** With no encoding named, Node takes its shortest path. */
function readText(from: WireReader): string {
  const start = from.delimited();
  return from.bytes.toString(undefined, start, from.at);
}

function readProperty(properties: Record<string, string>): void {
  const end = reader.varint() + reader.at;
  let name = "";
  let value = "";
  while (reader.at < end) {
    const tag = reader.varint();
    if (tag === MAP_KEY_TAG) name = readText(reader);
    else if (tag === MAP_VALUE_TAG) value = readText(reader);
    else reader.skip(tag);
  }
  if (name !== "__proto__") properties[name] = value;
  else Object.defineProperty(properties, name, { value, enumerable: true, writable: true, configurable: true });
}

/** Every field is the object's own, so it can be spread, compared, cloned and printed like any other data. */
export class DecodedMessage implements Message {
  declare readonly id: string;
  declare readonly topic: string;
  declare readonly queue: number;
  declare readonly offset: number;
  declare readonly storedAt: Date;
  declare readonly body: Uint8Array;
  declare readonly tag: string | undefined;
  declare readonly orderKey: string | undefined;
  declare readonly lookupKeys: string[];
  declare readonly properties: Record<string, string>;
  declare readonly idempotencyKey: string | undefined;
  declare readonly delayMs: number | undefined;
  declare readonly deliverAt: Date | undefined;

  /** `knownOrderKey` spares decoding it again. */
  constructor(topic: string, bytes: Buffer, start: number, end: number, knownOrderKey?: string) {
    let id = "";
    let queue = 0;
    let offset = 0;
    let storedAtMs = 0;
    let bodyStart = start;
    let bodyEnd = start;
    let label = "";
    let orderKey = knownOrderKey ?? "";
    let idempotencyKey = "";
    let delayMs = 0;
    let deliverAtMs = 0;
    const lookupKeys: string[] = [];
    const properties: Record<string, string> = {};
    reader.reset(bytes, start, end);
    while (reader.at < end) {
      const tag = reader.varint();
      if (tag === MESSAGE_TAGS.body) {
        bodyStart = reader.delimited();
        bodyEnd = reader.at;
      } else if (tag === ID_TAG) id = ids.read(reader);
      else if (tag === MESSAGE_TAGS.queue) queue = reader.varint();
      else if (tag === OFFSET_TAG) offset = reader.varint();
      else if (tag === STORED_AT_TAG) storedAtMs = reader.varint();
      else if (tag === MESSAGE_TAGS.orderKey && knownOrderKey === undefined) orderKey = readText(reader);
      else if (tag === MESSAGE_TAGS.tag) label = readText(reader);
      else if (tag === MESSAGE_TAGS.lookupKey) lookupKeys.push(readText(reader));
      else if (tag === MESSAGE_TAGS.property) readProperty(properties);
      else if (tag === MESSAGE_TAGS.idempotencyKey) idempotencyKey = readText(reader);
      else if (tag === MESSAGE_TAGS.delayMs) delayMs = reader.varint();
      else if (tag === MESSAGE_TAGS.deliverAtMs) deliverAtMs = reader.varint();
      else reader.skip(tag);
    }
    this.id = id;
    this.topic = topic;
    this.queue = queue;
    this.offset = offset;
    this.storedAt = new Date(storedAtMs);
    this.body = bodies.slice(bytes, bodyStart, bodyEnd);
    this.tag = label || undefined;
    this.orderKey = orderKey || undefined;
    this.lookupKeys = lookupKeys;
    this.properties = properties;
    this.idempotencyKey = idempotencyKey || undefined;
    this.delayMs = delayMs || undefined;
    this.deliverAt = deliverAtMs > 0 ? new Date(deliverAtMs) : undefined;
  }

  text(): string {
    return Buffer.from(this.body.buffer, this.body.byteOffset, this.body.length).toString();
  }

  json<T = unknown>(): T {
    const text = this.text();
    return JSON.parse(text.startsWith("\ufeff") ? text.slice(1) : text) as T;
  }
}

export function readDeliveryHead(bytes: Buffer, start: number, end: number, withOrderKey: boolean): DeliveryHead {
  const head: DeliveryHead = { queue: 0, offset: 0, attempt: 0, orderKey: undefined, leaseStart: 0, leaseEnd: 0 };
  reader.reset(bytes, start, end);
  while (reader.at < end) {
    const tag = reader.varint();
    if (tag === LEASE_TAG) {
      head.leaseStart = reader.delimited();
      head.leaseEnd = reader.at;
    } else if (tag === MESSAGE_TAGS.queue) head.queue = reader.varint();
    else if (tag === OFFSET_TAG) head.offset = reader.varint();
    else if (tag === ATTEMPT_TAG) head.attempt = reader.varint();
    else if (tag === MESSAGE_TAGS.orderKey && withOrderKey) head.orderKey = readText(reader) || undefined;
    else reader.skip(tag);
  }
  return head;
}

/** For the calls where speed does not matter. */
export function messageFromProto(topic: string, proto: ReceivedMessage | undefined): Message {
  const bytes = encode(ReceivedMessageSchema, proto ?? {});
  return new DecodedMessage(topic, bytes, 0, bytes.length);
}

export function withoutOffset(message: Message): PendingMessage {
  return Object.assign<Omit<Message, "offset">, { offset: undefined }>(message, { offset: undefined });
}

/** PullResponse.messages and ReadResponse.messages. */
const MESSAGES_TAG = fieldTag(1, DELIMITED);

/** Splits a response into the start and end of each message, and its other fields as a response of their own. */
export function splitResponse(bytes: Buffer): { bounds: number[]; rest: Buffer } {
  const fields = new WireReader(bytes);
  const bounds: number[] = [];
  const rest: Buffer[] = [];
  while (fields.at < fields.end) {
    const start = fields.at;
    const tag = fields.varint();
    if (tag === MESSAGES_TAG) {
      bounds.push(fields.delimited(), fields.at);
    } else {
      fields.skip(tag);
      rest.push(bytes.subarray(start, fields.at));
    }
  }
  return { bounds, rest: Buffer.concat(rest) };
}
