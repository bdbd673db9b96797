/** Reads a gantry.v1.Message or ReceivedMessage straight into the objects that users get. */
import type { MessageInitShape } from "@bufbuild/protobuf";
import { ReceivedMessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import { MAP_KEY_TAG, MAP_VALUE_TAG, MESSAGE_TAGS } from "../../common/model/encoding/message-scan.js";
import { PULL_TAGS, RECEIVED_TAGS } from "../../common/model/encoding/pull-responses.js";
import { Backing, WireReader } from "../../common/model/encoding/wire.js";
import type { RunSlice } from "../../common/model/shard-api.js";
import { encode } from "../../common/rpc/codec.js";
import { checkedJson } from "./checked-json.js";
import { IdReader } from "./id-reader.js";
import { messageIdOf } from "./message-ids.js";
import type { Message, PendingMessage, StandardSchema } from "./types.js";

/** Points at one message of a run, whose header has what a stored Message lacks. */
export interface RunPosition {
  readonly shard: number;
  readonly slice: RunSlice;
  readonly index: number;
  /** Set if the message's order key has been read already. */
  readonly orderKey: string | undefined;
}

/** Up to this length, making an ASCII string here takes half the time of a call into Node. */
const SHORT_TEXT_BYTES = 16;
const characterCodes = Array.from({ length: SHORT_TEXT_BYTES + 1 }, (_, length) => Array.from({ length }, () => 0));

const DATE_MS_MAX = 8.64e15;

const reader = new WireReader(Buffer.alloc(0));
const ids = new IdReader();
const bodies = new Backing();

function readText(from: WireReader): string {
  const start = from.delimited();
  const { bytes, at: end } = from;
  if (end - start <= SHORT_TEXT_BYTES) {
    const codes = characterCodes[end - start]!;
    let bits = 0;
    for (let at = start; at < end; at++) bits |= codes[at - start] = bytes[at]!;
    if (bits < 128) return String.fromCharCode(...codes);
  }
  // With no encoding named, Node takes its shortest path.
  return bytes.toString(undefined, start, end);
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
  declare readonly priority: number;
  declare readonly ttlMs: number | undefined;
  declare readonly replyBy?: Date;

  /** Without a `position`, the bytes are a ReceivedMessage, which has its id and place in its fields. */
  constructor(topic: string, bytes: Buffer, start: number, end: number, position?: RunPosition) {
    const knownOrderKey = position?.orderKey;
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
    let priority = 0;
    let ttlMs = 0;
    let replyByMs = 0;
    const lookupKeys: string[] = [];
    const properties: Record<string, string> = {};
    reader.reset(bytes, start, end);
    while (reader.at < end) {
      const tag = reader.varint();
      if (tag === MESSAGE_TAGS.body) {
        bodyStart = reader.delimited();
        bodyEnd = reader.at;
      } else if (tag === RECEIVED_TAGS.id) id = ids.read(reader);
      else if (tag === MESSAGE_TAGS.queue) queue = reader.varint();
      else if (tag === RECEIVED_TAGS.offset) offset = reader.varint();
      else if (tag === RECEIVED_TAGS.storedAtMs) storedAtMs = reader.varint();
      else if (tag === MESSAGE_TAGS.orderKey && knownOrderKey === undefined) orderKey = readText(reader);
      else if (tag === MESSAGE_TAGS.tag) label = readText(reader);
      else if (tag === MESSAGE_TAGS.lookupKey) lookupKeys.push(readText(reader));
      else if (tag === MESSAGE_TAGS.property) readProperty(properties);
      else if (tag === MESSAGE_TAGS.idempotencyKey) idempotencyKey = readText(reader);
      else if (tag === MESSAGE_TAGS.delayMs) delayMs = reader.varint();
      else if (tag === MESSAGE_TAGS.deliverAtMs) deliverAtMs = reader.varint();
      else if (tag === MESSAGE_TAGS.priority) priority = reader.varint();
      else if (tag === MESSAGE_TAGS.ttlMs) ttlMs = reader.varint();
      else if (tag === MESSAGE_TAGS.replyByMs) replyByMs = reader.varint();
      else reader.skip(tag);
    }
    if (position) {
      const { shard, slice, index } = position;
      id = messageIdOf(shard, slice.epoch, slice.firstSerial + index);
      offset = slice.firstOffset + index;
      ({ queue, storedAtMs } = slice);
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
    this.priority = priority;
    this.ttlMs = ttlMs || undefined;
    if (replyByMs > 0) this.replyBy = new Date(Math.min(replyByMs, DATE_MS_MAX));
  }

  text(): string {
    return Buffer.from(this.body.buffer, this.body.byteOffset, this.body.length).toString();
  }

  json<T = unknown>(schema?: StandardSchema<T>): T {
    if (schema !== undefined) return checkedJson(this, schema);
    const text = this.text();
    return JSON.parse(text.startsWith("\ufeff") ? text.slice(1) : text) as T;
  }
}

/** Empty if the message has none. */
export function readOrderKey(bytes: Buffer, start: number, end: number): string {
  let orderKey = "";
  reader.reset(bytes, start, end);
  while (reader.at < end) {
    const tag = reader.varint();
    if (tag === MESSAGE_TAGS.orderKey) orderKey = readText(reader);
    else reader.skip(tag);
  }
  return orderKey;
}

/** For the calls where speed does not matter. */
export function messageFromProto(
  topic: string,
  proto: MessageInitShape<typeof ReceivedMessageSchema> | undefined,
): Message {
  const bytes = encode(ReceivedMessageSchema, proto ?? {});
  return new DecodedMessage(topic, bytes, 0, bytes.length);
}

export function withoutOffset(message: Message): PendingMessage {
  return Object.assign<Omit<Message, "offset">, { offset: undefined }>(message, { offset: undefined });
}

/** Splits a ReadResponse into the start and end of each message, and its other fields as a response of their own. */
export function splitResponse(bytes: Buffer): { bounds: number[]; rest: Buffer } {
  const fields = new WireReader(bytes);
  const bounds: number[] = [];
  const rest: Buffer[] = [];
  while (fields.at < fields.end) {
    const start = fields.at;
    const tag = fields.varint();
    if (tag === PULL_TAGS.message) {
      bounds.push(fields.delimited(), fields.at);
    } else {
      fields.skip(tag);
      rest.push(bytes.subarray(start, fields.at));
    }
  }
  return { bounds, rest: Buffer.concat(rest) };
}
