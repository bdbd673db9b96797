/**
 * Writes stored messages as records.
 *
 * The Java client silently skips a malformed record and all behind it, so every message must give a well-formed one.
 */
import { deflateSync } from "node:zlib";
import type { FetchedRun } from "../../../../../gen/gantry/peer/v1/offsets_pb.js";
import { type ReceivedMessage, ReceivedMessageSchema } from "../../../../../gen/gantry/v1/message_pb.js";
import { MAP_KEY_TAG } from "../../../../common/model/encoding/message-scan.js";
import { asBuffer, WireReader, wordsOf } from "../../../../common/model/encoding/wire.js";
import { invariant } from "../../../../common/model/errors.js";
import { formatMessageId, type MessageId } from "../../../../common/model/ids.js";
import { encode } from "../../../../common/rpc/codec.js";
import { Span } from "../../origin.js";
import { CLUSTER_NAME } from "../names.js";
import type { Host } from "../peer.js";
import { SYS_FLAG } from "../wire/codes.js";
import { Literal, OutputBuffer, setInt64 } from "../wire/output-buffer.js";
import { HOST_V4_BYTES, hostOf } from "./hosts.js";
import {
  copyText,
  formatReplyAddress,
  NAME_END,
  NAME_END_BYTE,
  parseProperties,
  PROPERTY,
  VALUE_END,
  VALUE_END_BYTE,
} from "./properties.js";
import { AT, MAGIC, PROPERTY_BYTES_MAX, setOffsets, TOPIC_BYTES_MAX } from "./record-layout.js";
import { RecordPattern } from "./record-pattern.js";
import { StoredFields } from "./stored-fields.js";

/** What a record says beside the stored message. Its physical offset always names the real queue and offset. */
export interface Delivery {
  /** As the client names it. */
  readonly topic: string;
  /** Default: the real ones. The retry topic has its own. */
  readonly queueId?: number | undefined;
  readonly queueOffset?: number | undefined;
  /** A message that was born earlier is shown with this time. */
  readonly bornAtMsMin?: number | undefined;
  /** A message that has had more retries is shown with this many. */
  readonly retriesMax?: number | undefined;
  /** From `formatProperties`. They win over stored ones of the same name. */
  readonly properties?: string | undefined;
  /** Adds the property `PROPERTY.original`. */
  readonly namesOriginal?: boolean | undefined;
  readonly sysFlag?: number | undefined;
}

const FIXED_BYTES = 128;
/** Room for the names of the record's own properties, and for their values that are numbers, Gantry's id or a topic. */
const SPARE_PROPERTY_BYTES = 512;
const USUAL_PROPERTY_BYTES = 24;
const BORN_HOSTS_MAX = 1024;
const SPACE = 0x20;
const COLON = 0x3a;

function nameOf(property: string): Literal {
  return new Literal(property + NAME_END);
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
/** Java reads a body of no bytes as null, and 4.9 then fails on it and stops its queue. Unpacked, this is an empty one. */
const PACKED_EMPTY_BODY = new Literal(deflateSync(""));
/** A consumer can reply to a request only if it has this. */
const CLUSTER_PROPERTY = new Literal(`${PROPERTY.cluster}${NAME_END}${CLUSTER_NAME}${VALUE_END}`);

/** A delivery's texts, encoded once for all the records that share it. */
interface Texts {
  readonly delivery: Delivery;
  readonly topic: Literal;
  readonly properties: Literal;
}

interface BornHost {
  readonly text: Uint8Array;
  readonly host: Literal;
}

const stored = new StoredFields();
const pattern = new RecordPattern();
const reader = new WireReader(Buffer.alloc(0));
const runReader = new WireReader(Buffer.alloc(0));
const [entryName, entryValue] = [new Span(), new Span()];
/** Neighbours mostly share a delivery and a producer, also across responses. */
let lastTexts: Texts | undefined;
let lastBorn: BornHost = { text: new Uint8Array(), host: new Literal(hostOf("", 0).bytes) };
const bornHosts: Map<string, BornHost> = new Map();
const storeHosts: WeakMap<Host, Literal> = new WeakMap();

function textsOf(delivery: Delivery): Texts {
  if (lastTexts?.delivery.topic === delivery.topic && lastTexts.delivery.properties === delivery.properties)
    return lastTexts;
  // Only a retry topic's name can be too long, and clients put RETRY_TOPIC in its place.
  const topic = new Literal(Buffer.from(delivery.topic).subarray(0, TOPIC_BYTES_MAX));
  return (lastTexts = { delivery, topic, properties: new Literal(delivery.properties ?? "") });
}

/** Enough for the records of most messages, so that their buffer seldom has to grow. */
function usualBytesOf(runs: readonly FetchedRun[], { topic, properties }: Texts): number {
  const addedBytes = FIXED_BYTES + USUAL_PROPERTY_BYTES + topic.length + properties.length;
  return runs.reduce((sum, { messages, count }) => sum + messages.length + count * addedBytes, SPARE_PROPERTY_BYTES);
}

function bornHostIn(source: Buffer, { start, end }: Span): Literal {
  const known = lastBorn.text;
  let isSame = known.length === end - start;
  for (let index = 0; isSame && index < known.length; index++) isSame = known[index] === source[start + index];
  if (isSame) return lastBorn.host;
  const text = source.toString("latin1", start, end);
  let born = bornHosts.get(text);
  if (!born) {
    const [, ip = text, port = 0] = /^\[?(.*?)\]?:(\d{1,5})$/.exec(text) ?? [];
    born = { text: Uint8Array.from(source.subarray(start, end)), host: new Literal(hostOf(ip, Number(port)).bytes) };
    if (bornHosts.size >= BORN_HOSTS_MAX) bornHosts.clear();
    bornHosts.set(text, born);
  }
  return (lastBorn = born).host;
}

/** One response's body. */
export class RecordWriter {
  count: number = 0;
  private readonly out: OutputBuffer = new OutputBuffer();
  private readonly storeHost: Literal;
  /** Properties of the current record that the protocol cannot carry. */
  private omitted: number = 0;

  constructor(storeHost: Host) {
    if (!storeHosts.has(storeHost)) storeHosts.set(storeHost, new Literal(storeHost.bytes));
    this.storeHost = storeHosts.get(storeHost)!;
  }

  get bytes(): number {
    return this.out.at;
  }

  /** The caller may release it, once it is sent. */
  finish(): Buffer {
    return this.out.take();
  }

  add(message: ReceivedMessage, delivery: Delivery): void {
    const bytes = encode(ReceivedMessageSchema, message);
    stored.scan(bytes, 0, bytes.length);
    this.write(bytes, bytes.length, delivery, textsOf(delivery), undefined);
  }

  /** The fast way, for first deliveries of messages as they lie in a shard's runs. */
  addRuns(shard: number, queue: number, runs: readonly FetchedRun[], delivery: Delivery): void {
    const texts = textsOf(delivery);
    this.out.makeRoom(usualBytesOf(runs, texts));
    for (const { messages, firstOffset, storedAtMs, epoch, firstSerial } of runs) {
      const source = asBuffer(messages);
      const words = wordsOf(source);
      runReader.reset(source, 0, source.length);
      for (let index = 0; runReader.at < source.length; index++) {
        const start = runReader.delimited();
        stored.scan(source, start, runReader.at, index > 0);
        stored.queue = queue;
        stored.offset = firstOffset + index;
        stored.storedAtMs = storedAtMs;
        stored.attempt = 0;
        this.write(source, runReader.at - start, delivery, texts, { shard, epoch, serial: firstSerial + index });
        const copies = pattern.repeat(this.out, runReader, words, start, queue, firstOffset + index);
        this.count += copies;
        index += copies;
      }
    }
  }

  /** Writes the message that `stored` has scanned. Without `id`, the message has it as a field. */
  private write(source: Buffer, size: number, delivery: Delivery, texts: Texts, id: MessageId | undefined): void {
    const { out } = this;
    const { body, origin, queue, offset, storedAtMs } = stored;
    const bornHost = origin.repeatsLast ? lastBorn.host : bornHostIn(source, origin.bornHost);
    out.makeRoom(FIXED_BYTES + size + texts.topic.length + texts.properties.length + SPARE_PROPERTY_BYTES);
    const { words, at: recordStart } = out;
    const hostFlags =
      (bornHost.length > HOST_V4_BYTES ? SYS_FLAG.bornHostV6 : 0) |
      (this.storeHost.length > HOST_V4_BYTES ? SYS_FLAG.storeHostV6 : 0);
    const sysFlag = (delivery.sysFlag ?? 0) | hostFlags | (body.length === 0 ? SYS_FLAG.compressed : 0);
    words.setInt32(recordStart + AT.magic, MAGIC);
    // No client checks the CRC, and the shard has checked its own.
    words.setInt32(recordStart + AT.crc, 0);
    words.setInt32(recordStart + AT.queue, delivery.queueId ?? queue);
    words.setInt32(recordStart + AT.flag, origin.flag);
    setOffsets(words, recordStart, delivery.queueOffset ?? offset, queue, offset);
    words.setInt32(recordStart + AT.sysFlag, sysFlag);
    setInt64(words, recordStart + AT.bornTime, Math.max(origin.bornAtMs || storedAtMs, delivery.bornAtMsMin ?? 0), 0);
    out.at = recordStart + AT.bornHost;
    out.literal(bornHost);
    out.int64(storedAtMs);
    out.literal(this.storeHost);
    out.int32(Math.min(Math.max(0, stored.attempt - 1), delivery.retriesMax ?? Infinity));
    out.int64(0);
    out.int32(body.length || PACKED_EMPTY_BODY.length);
    if (body.length === 0) out.literal(PACKED_EMPTY_BODY);
    else out.copy(source, body.start, body.end);
    pattern.start(out, recordStart, body);
    out.byte(texts.topic.length);
    out.literal(texts.topic);
    const propertiesStart = (out.at += 2);
    this.writeProperties(source, texts, delivery.namesOriginal === true, id);
    invariant(out.at - propertiesStart <= PROPERTY_BYTES_MAX, "a record's properties fit");
    words.setUint16(propertiesStart - 2, out.at - propertiesStart);
    words.setInt32(recordStart, out.at - recordStart);
    this.count++;
  }

  /** The record's own properties come last, so that they win over stored ones of the same name. */
  private writeProperties(source: Buffer, texts: Texts, namesOriginal: boolean, id: MessageId | undefined): void {
    const { tag, orderKey, keys, properties, origin } = stored;
    const clientId = origin.messageId.length > 0 || !stored.hasOrigin ? origin.messageId : stored.idempotencyKey;
    let ownBytes = SPARE_PROPERTY_BYTES + texts.properties.length + clientId.length + tag.length + orderKey.length;
    for (let index = 0; index < keys.length; index += 2) ownBytes += keys[index + 1]! - keys[index]! + 1;
    const limit = this.out.at + PROPERTY_BYTES_MAX - ownBytes;
    this.omitted = 0;
    for (let index = 0; index < properties.length; index += 2)
      this.copyProperty(source, properties[index]!, properties[index + 1]!, limit);
    if (clientId.length > 0 || !id) this.pair(NAMES.id, source, clientId.length > 0 ? clientId : stored.id);
    else {
      this.asciiPair(NAMES.id, formatMessageId(id));
      pattern.idEnd = pattern.placeInTail(this.out.at - 1);
    }
    this.pair(NAMES.tag, source, tag);
    if (keys.length > 0) this.copyKeys(source, keys);
    this.pair(NAMES.orderKey, source, orderKey);
    if (stored.deliverAtMs > 0)
      this.numberPair(NAMES.deliverAtMs, Math.min(stored.deliverAtMs, Number.MAX_SAFE_INTEGER));
    if (stored.priority > 0) this.numberPair(NAMES.priority, stored.priority);
    if (stored.replyByMs > 0) this.replyAddress(source, texts.delivery, id);
    // A request that was passed on has its reply address as a property. Each property costs the client time.
    if (stored.replyByMs > 0 || properties.length > 0) this.out.literal(CLUSTER_PROPERTY);
    if (namesOriginal) {
      this.out.literal(NAMES.original);
      this.out.decimal(stored.queue, COLON);
      this.out.decimal(stored.offset, VALUE_END_BYTE);
      pattern.offsetEnd = pattern.placeInTail(this.out.at - 1);
    }
    this.out.literal(texts.properties);
    if (this.omitted > 0) this.numberPair(NAMES.omitted, this.omitted);
  }

  /** A retried request names its own topic, and not the retry topic. */
  private replyAddress(source: Buffer, { topic, properties = "" }: Delivery, id: MessageId | undefined): void {
    const ownTopic = parseProperties(properties).get(PROPERTY.retryTopic) ?? topic;
    const ownId = id ? formatMessageId(id) : source.toString("latin1", stored.id.start, stored.id.end);
    this.asciiPair(NAMES.replyTo, formatReplyAddress(ownId, ownTopic));
    pattern.isUnique = true;
  }

  private asciiPair(name: Literal, value: string): void {
    this.out.literal(name);
    this.out.ascii(value, VALUE_END_BYTE);
  }

  private pair(name: Literal, source: Buffer, { start, end }: Span): void {
    if (start === end) return;
    const before = this.out.at;
    this.out.literal(name);
    if (!this.text(source, start, end, VALUE_END_BYTE)) this.omit(before);
  }

  private numberPair(name: Literal, value: number): void {
    this.out.literal(name);
    this.out.decimal(value, VALUE_END_BYTE);
  }

  private copyKeys(source: Buffer, keys: readonly number[]): void {
    const before = this.out.at;
    this.out.literal(NAMES.keys);
    for (let index = 0; index < keys.length; index += 2) {
      const separator = index + 2 < keys.length ? SPACE : VALUE_END_BYTE;
      if (!this.text(source, keys[index]!, keys[index + 1]!, separator)) return this.omit(before);
    }
  }

  /** Copies the map entry `source[start, end)`, unless it holds a separator or would pass `limit`. */
  private copyProperty(source: Buffer, start: number, end: number, limit: number): void {
    entryName.clear();
    entryValue.clear();
    for (reader.reset(source, start, end); reader.at < end;)
      (reader.varint() === MAP_KEY_TAG ? entryName : entryValue).read(reader);
    const before = this.out.at;
    const isCopied =
      before + entryName.length + entryValue.length + 2 <= limit &&
      this.text(source, entryName.start, entryName.end, NAME_END_BYTE) &&
      this.text(source, entryValue.start, entryValue.end, VALUE_END_BYTE);
    if (!isCopied) this.omit(before);
  }

  private text(source: Buffer, start: number, end: number, separator: number): boolean {
    pattern.noteText(start, end, this.out.at);
    return copyText(this.out, source, start, end, separator);
  }

  private omit(propertyStart: number): void {
    pattern.isUnique = true;
    this.out.at = propertyStart;
    this.omitted++;
  }
}
