/**
 * Writes stored messages as the records that pulls, pops, lookups and check-backs carry. Big-endian:
 *
 *     i32 size, i32 magic, i32 body's CRC, i32 queue, i32 flag, i64 offset, i64 physical offset, i32 sysFlag,
 *     i64 born time, born host, i64 store time, store host, i32 reconsume times, i64 0,
 *     i32 length + body, i8 length + topic, i16 length + properties
 *
 * The Java client silently skips a malformed record and all behind it, so every message must give a well-formed one.
 */
import { type ReceivedMessage, ReceivedMessageSchema } from "../../../../../gen/gantry/v1/message_pb.js";
import { MAP_KEY_TAG } from "../../../../common/model/encoding/message-scan.js";
import { copyBytes, WireReader } from "../../../../common/model/encoding/wire.js";
import { invariant } from "../../../../common/model/errors.js";
import { formatMessageId, type MessageId } from "../../../../common/model/ids.js";
import { encode } from "../../../../common/rpc/codec.js";
import { crc32 } from "../../../../common/util/crc32.js";
import type { StoredMessage } from "../../../../engine/state/records/run.js";
import { Span } from "../../origin.js";
import { CLUSTER_NAME } from "../names.js";
import type { Host } from "../peer.js";
import { SYS_FLAG } from "../wire/codes.js";
import { HOST_V4_BYTES, hostOf } from "./hosts.js";
import { formatReplyAddress, NAME_END, parseProperties, PROPERTY, VALUE_END } from "./properties.js";
import { StoredFields } from "./stored-fields.js";

/** What a record says beside the stored message. Its physical offset always names the real queue and offset. */
export interface Delivery {
  /** As the client names it. */
  readonly topic: string;
  /** Default: the real ones. The retry topic has its own. */
  readonly queueId?: number | undefined;
  readonly queueOffset?: number | undefined;
  /** Default: one less than the attempt, or 0. */
  readonly reconsumeTimes?: number | undefined;
  /** From `formatProperties`. They win over stored ones of the same name. */
  readonly properties?: string | undefined;
  /** Adds the property `PROPERTY.original`. */
  readonly namesOriginal?: boolean | undefined;
  readonly sysFlag?: number | undefined;
}

const MAGIC = 0xdaa320a7;
const FIXED_BYTES = 128;
/** Java reads both lengths as signed. */
const TOPIC_BYTES_MAX = 127;
const PROPERTY_BYTES_MAX = 32_767;
/** Room for the names of the record's own properties, and for their values that are numbers, Gantry's id or a topic. */
const SPARE_PROPERTY_BYTES = 512;
const USUAL_PROPERTY_BYTES = 40;
const WORD = 2 ** 32;
const NAME_END_BYTE = NAME_END.charCodeAt(0);
const VALUE_END_BYTE = VALUE_END.charCodeAt(0);
const SPACE = 0x20;
const COLON = 0x3a;
const ZERO = 0x30;
const NO_HOST: Host = hostOf("", 0);

function nameOf(property: string): Buffer {
  return Buffer.from(property + NAME_END);
}

const NAMES = {
  id: nameOf(PROPERTY.id),
  tag: nameOf(PROPERTY.tag),
  keys: nameOf(PROPERTY.keys),
  orderKey: nameOf(PROPERTY.orderKey),
  deliverAtMs: nameOf(PROPERTY.deliverAtMs),
  priority: nameOf(PROPERTY.priority),
  replyTo: nameOf(PROPERTY.replyTo),
  original: nameOf(PROPERTY.original),
  omitted: nameOf(PROPERTY.omitted),
};
/** A consumer can reply to a request only if it has this. */
const CLUSTER_PROPERTY = `${PROPERTY.cluster}${NAME_END}${CLUSTER_NAME}${VALUE_END}`;

/** A delivery's texts, encoded once for all the records that share it. */
interface Texts {
  readonly delivery: Delivery;
  readonly topic: Buffer;
  readonly properties: Buffer;
}

const stored = new StoredFields();
const reader = new WireReader(Buffer.alloc(0));
const [entryName, entryValue] = [new Span(), new Span()];
/** Neighbours mostly share a delivery and a producer, also across responses. */
let lastTexts: Texts | undefined;
let lastBorn: { readonly text: Buffer; readonly host: Host } = { text: Buffer.alloc(0), host: NO_HOST };

function textsOf(delivery: Delivery): Texts {
  if (lastTexts?.delivery.topic === delivery.topic && lastTexts.delivery.properties === delivery.properties)
    return lastTexts;
  // Only a retry topic's name can be too long, and clients put RETRY_TOPIC in its place.
  const topic = Buffer.from(delivery.topic).subarray(0, TOPIC_BYTES_MAX);
  return (lastTexts = { delivery, topic, properties: Buffer.from(CLUSTER_PROPERTY + (delivery.properties ?? "")) });
}

function bornHostIn(source: Buffer, { start, end }: Span): Host {
  const known = lastBorn.text;
  let isSame = known.length === end - start;
  for (let index = 0; isSame && index < known.length; index++) isSame = known[index] === source[start + index];
  if (isSame) return lastBorn.host;
  const text = source.toString("utf8", start, end);
  const [, ip = text, port = 0] = /^\[?(.*?)\]?:(\d{1,5})$/.exec(text) ?? [];
  lastBorn = { text: Buffer.from(source.subarray(start, end)), host: hostOf(ip, Number(port)) };
  return lastBorn.host;
}

/** One response's body. */
export class RecordWriter {
  count: number = 0;
  private target: Buffer = Buffer.alloc(0);
  private words: DataView = new DataView(this.target.buffer, 0, 0);
  private at: number = 0;
  /** Properties of the current record that the protocol cannot carry. */
  private omitted: number = 0;

  constructor(private readonly storeHost: Host) {}

  get bytes(): number {
    return this.at;
  }

  finish(): Buffer {
    return this.target.subarray(0, this.at);
  }

  add(message: ReceivedMessage, delivery: Delivery): void {
    const bytes = encode(ReceivedMessageSchema, message);
    stored.scan(bytes, 0, bytes.length);
    this.write(bytes, bytes.length, delivery, undefined);
  }

  /** The fast way, for first deliveries of messages as they lie in a shard's runs. */
  addStored(shard: number, messages: readonly StoredMessage[], delivery: Delivery): void {
    const { topic, properties } = textsOf(delivery);
    let bytes =
      SPARE_PROPERTY_BYTES + messages.length * (FIXED_BYTES + USUAL_PROPERTY_BYTES + topic.length + properties.length);
    for (const { start, end } of messages) bytes += end - start;
    this.makeRoom(bytes);
    for (const { bytes: source, start, end, queue, offset, storedAtMs, epoch, serial } of messages) {
      stored.scan(source, start, end);
      stored.queue = queue;
      stored.offset = offset;
      stored.storedAtMs = storedAtMs;
      stored.attempt = 0;
      this.write(source, end - start, delivery, { shard, epoch, serial });
    }
  }

  /** Writes the message that `stored` has scanned. Without `id`, the message has it as a field. */
  private write(source: Buffer, size: number, delivery: Delivery, id: MessageId | undefined): void {
    const { body, origin, queue, offset, storedAtMs } = stored;
    const texts = textsOf(delivery);
    const bornHost = bornHostIn(source, origin.bornHost);
    this.makeRoom(FIXED_BYTES + size + texts.topic.length + texts.properties.length + SPARE_PROPERTY_BYTES);
    const { target, words, at: recordStart } = this;
    const hostFlags =
      (bornHost.bytes.length > HOST_V4_BYTES ? SYS_FLAG.bornHostV6 : 0) |
      (this.storeHost.bytes.length > HOST_V4_BYTES ? SYS_FLAG.storeHostV6 : 0);
    this.at += 4;
    this.int32(MAGIC);
    this.int32(crc32(source, body.start, body.end) & 0x7fffffff);
    this.int32(delivery.queueId ?? queue);
    this.int32(origin.flag);
    this.int64(delivery.queueOffset ?? offset);
    this.int32(queue * 0x10000 + Math.floor(offset / WORD));
    this.int32(offset);
    this.int32((delivery.sysFlag ?? 0) | hostFlags);
    this.int64(origin.bornAtMs || storedAtMs);
    this.append(bornHost.bytes);
    this.int64(storedAtMs);
    this.append(this.storeHost.bytes);
    this.int32(delivery.reconsumeTimes ?? Math.max(0, stored.attempt - 1));
    this.int64(0);
    this.int32(body.length);
    this.at = copyBytes(source, body.start, body.end, target, this.at);
    target[this.at++] = texts.topic.length;
    this.append(texts.topic);
    const propertiesStart = (this.at += 2);
    this.writeProperties(source, texts, delivery.namesOriginal === true, id);
    invariant(this.at - propertiesStart <= PROPERTY_BYTES_MAX, "a record's properties fit");
    words.setUint16(propertiesStart - 2, this.at - propertiesStart);
    words.setInt32(recordStart, this.at - recordStart);
    this.count++;
  }

  /** The record's own properties come last, so that they win over stored ones of the same name. */
  private writeProperties(source: Buffer, texts: Texts, namesOriginal: boolean, id: MessageId | undefined): void {
    const { tag, orderKey, keys, properties, origin } = stored;
    const clientId = origin.messageId.length > 0 || !stored.hasOrigin ? origin.messageId : stored.idempotencyKey;
    let ownBytes = SPARE_PROPERTY_BYTES + texts.properties.length + clientId.length + tag.length + orderKey.length;
    for (let index = 0; index < keys.length; index += 2) ownBytes += keys[index + 1]! - keys[index]! + 1;
    const limit = this.at + PROPERTY_BYTES_MAX - ownBytes;
    this.omitted = 0;
    for (let index = 0; index < properties.length; index += 2)
      this.copyProperty(source, properties[index]!, properties[index + 1]!, limit);
    if (clientId.length > 0 || !id) this.pair(NAMES.id, source, clientId.length > 0 ? clientId : stored.id);
    else this.asciiPair(NAMES.id, formatMessageId(id));
    this.pair(NAMES.tag, source, tag);
    if (keys.length > 0) this.copyKeys(source, keys);
    this.pair(NAMES.orderKey, source, orderKey);
    if (stored.deliverAtMs > 0)
      this.numberPair(NAMES.deliverAtMs, Math.min(stored.deliverAtMs, Number.MAX_SAFE_INTEGER));
    if (stored.priority > 0) this.numberPair(NAMES.priority, stored.priority);
    if (stored.replyByMs > 0) this.replyAddress(source, texts.delivery, id);
    if (namesOriginal) {
      this.append(NAMES.original);
      this.decimal(stored.queue, COLON);
      this.decimal(stored.offset, VALUE_END_BYTE);
    }
    this.append(texts.properties);
    if (this.omitted > 0) this.numberPair(NAMES.omitted, this.omitted);
  }

  /** A retried request names its own topic, and not the retry topic. */
  private replyAddress(source: Buffer, { topic, properties = "" }: Delivery, id: MessageId | undefined): void {
    const ownTopic = parseProperties(properties).get(PROPERTY.retryTopic) ?? topic;
    const ownId = id ? formatMessageId(id) : source.toString("latin1", stored.id.start, stored.id.end);
    this.asciiPair(NAMES.replyTo, formatReplyAddress(ownId, ownTopic));
  }

  private asciiPair(name: Buffer, value: string): void {
    this.append(name);
    this.at += this.target.write(value, this.at, "latin1");
    this.target[this.at++] = VALUE_END_BYTE;
  }

  private pair(name: Buffer, source: Buffer, { start, end }: Span): void {
    if (start === end) return;
    const before = this.at;
    this.append(name);
    if (!this.copyText(source, start, end, VALUE_END_BYTE)) this.omit(before);
  }

  private numberPair(name: Buffer, value: number): void {
    this.append(name);
    this.decimal(value, VALUE_END_BYTE);
  }

  private copyKeys(source: Buffer, keys: readonly number[]): void {
    const before = this.at;
    this.append(NAMES.keys);
    for (let index = 0; index < keys.length; index += 2) {
      const separator = index + 2 < keys.length ? SPACE : VALUE_END_BYTE;
      if (!this.copyText(source, keys[index]!, keys[index + 1]!, separator)) return this.omit(before);
    }
  }

  /** Copies the map entry `source[start, end)`, unless it holds a separator or would pass `limit`. */
  private copyProperty(source: Buffer, start: number, end: number, limit: number): void {
    entryName.clear();
    entryValue.clear();
    for (reader.reset(source, start, end); reader.at < end;)
      (reader.varint() === MAP_KEY_TAG ? entryName : entryValue).read(reader);
    const before = this.at;
    const isCopied =
      before + entryName.length + entryValue.length + 2 <= limit &&
      this.copyText(source, entryName.start, entryName.end, NAME_END_BYTE) &&
      this.copyText(source, entryValue.start, entryValue.end, VALUE_END_BYTE);
    if (!isCopied) this.omit(before);
  }

  private omit(propertyStart: number): void {
    this.at = propertyStart;
    this.omitted++;
  }

  /** False if the text holds a separator. */
  private copyText(source: Buffer, start: number, end: number, separator: number): boolean {
    const { target } = this;
    let { at } = this;
    for (let index = start; index < end; index++) {
      const byte = source[index]!;
      if (byte === NAME_END_BYTE || byte === VALUE_END_BYTE) return false;
      target[at++] = byte;
    }
    target[at] = separator;
    this.at = at + 1;
    return true;
  }

  private decimal(value: number, separator: number): void {
    let end = this.at + 1;
    for (let bound = 10; bound <= value; bound *= 10) end++;
    for (let at = end - 1, rest = value; at >= this.at; at--) {
      const tens = Math.floor(rest / 10);
      this.target[at] = ZERO + (rest - 10 * tens);
      rest = tens;
    }
    this.target[end] = separator;
    this.at = end + 1;
  }

  /** Writes the low 32 bits. */
  private int32(value: number): void {
    this.words.setInt32(this.at, value);
    this.at += 4;
  }

  private int64(value: number): void {
    this.int32(Math.floor(value / WORD));
    this.int32(value);
  }

  /** For short texts. `copyBytes` would forget the message's buffer for each. */
  private append(bytes: Buffer): void {
    const { target, at } = this;
    for (let index = 0; index < bytes.length; index++) target[at + index] = bytes[index]!;
    this.at = at + bytes.length;
  }

  private makeRoom(count: number): void {
    if (this.at + count <= this.target.length) return;
    const larger = Buffer.allocUnsafe(Math.max(this.at + count, 2 * this.at));
    this.target.copy(larger, 0, 0, this.at);
    this.target = larger;
    this.words = new DataView(larger.buffer, larger.byteOffset, larger.length);
  }
}
