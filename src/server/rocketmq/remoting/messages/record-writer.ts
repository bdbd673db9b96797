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
import { MAP_KEY_TAG, MESSAGE_TAGS } from "../../../../common/model/encoding/message-scan.js";
import { copyBytes, DELIMITED, fieldTag, VARINT, WireReader } from "../../../../common/model/encoding/wire.js";
import { invariant } from "../../../../common/model/errors.js";
import { encode } from "../../../../common/rpc/codec.js";
import { crc32 } from "../../../../common/util/crc32.js";
import { readOrigin } from "../../origin.js";
import { CLUSTER_NAME } from "../names.js";
import type { Host } from "../peer.js";
import { SYS_FLAG } from "../wire/codes.js";
import { HOST_V4_BYTES, hostOf } from "./hosts.js";
import { hasSeparator, NAME_END, PROPERTY, VALUE_END } from "./properties.js";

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
/** Room for the names of the tag and the keys, and for the count of what was left out. */
const SPARE_PROPERTY_BYTES = 64;
const FIRST_BUFFER_BYTES = 4096;
const WORD = 2 ** 32;
const NO_HOST: Host = hostOf("", 0);

const { field } = ReceivedMessageSchema;
const ID_TAG = fieldTag(field.id.number, DELIMITED);
const OFFSET_TAG = fieldTag(field.offset.number, VARINT);
const STORED_AT_TAG = fieldTag(field.storedAtMs.number, VARINT);
const ATTEMPT_TAG = fieldTag(field.attempt.number, VARINT);

/** The fields of one encoded ReceivedMessage. Lists hold the start and the end of each item. */
class Stored {
  bodyStart: number = 0;
  bodyEnd: number = 0;
  tag: string = "";
  orderKey: string = "";
  readonly keys: string[] = [];
  readonly properties: number[] = [];
  deliverAtMs: number = 0;
  idempotencyKey: string = "";
  idStart: number = 0;
  idEnd: number = 0;
  queue: number = 0;
  offset: number = 0;
  storedAtMs: number = 0;
  attempt: number = 0;
  originStart: number = 0;
  originEnd: number = 0;

  constructor(reader: WireReader) {
    while (reader.at < reader.end) {
      const tag = reader.varint();
      if (tag === MESSAGE_TAGS.body) [this.bodyStart, this.bodyEnd] = [reader.delimited(), reader.at];
      else if (tag === MESSAGE_TAGS.tag) this.tag = reader.text();
      else if (tag === MESSAGE_TAGS.orderKey) this.orderKey = reader.text();
      else if (tag === MESSAGE_TAGS.lookupKey) this.keys.push(reader.text());
      else if (tag === MESSAGE_TAGS.property) this.properties.push(reader.delimited(), reader.at);
      else if (tag === MESSAGE_TAGS.deliverAtMs) this.deliverAtMs = reader.varint();
      else if (tag === MESSAGE_TAGS.idempotencyKey) this.idempotencyKey = reader.text();
      else if (tag === MESSAGE_TAGS.queue) this.queue = reader.varint();
      else if (tag === MESSAGE_TAGS.origin) [this.originStart, this.originEnd] = [reader.delimited(), reader.at];
      else if (tag === ID_TAG) [this.idStart, this.idEnd] = [reader.delimited(), reader.at];
      else if (tag === OFFSET_TAG) this.offset = reader.varint();
      else if (tag === STORED_AT_TAG) this.storedAtMs = reader.varint();
      else if (tag === ATTEMPT_TAG) this.attempt = reader.varint();
      else reader.skip(tag);
    }
  }
}

const reader = new WireReader(Buffer.alloc(0));

/** One response's body. */
export class RecordWriter {
  count: number = 0;
  private target: Buffer = Buffer.allocUnsafe(FIRST_BUFFER_BYTES);
  private at: number = 0;
  /** Properties of the current record that the protocol cannot carry. */
  private omitted: number = 0;
  private lastBorn: { text: string; host: Host } = { text: "", host: NO_HOST };

  constructor(private readonly storeHost: Host) {}

  get bytes(): number {
    return this.at;
  }

  finish(): Buffer {
    return this.target.subarray(0, this.at);
  }

  add(message: ReceivedMessage, delivery: Delivery): void {
    const bytes = encode(ReceivedMessageSchema, message);
    this.addEncoded(bytes, 0, bytes.length, delivery);
  }

  /** The fast way: `source[start, end)` is an encoded ReceivedMessage. Returns its real offset. */
  addEncoded(source: Buffer, start: number, end: number, delivery: Delivery): number {
    reader.reset(source, start, end);
    const stored = new Stored(reader);
    const { bodyStart, bodyEnd, queue, offset, storedAtMs } = stored;
    const origin = readOrigin(source, stored.originStart, stored.originEnd);
    const bornHost = this.bornHostOf(origin?.bornHost ?? "");

    this.omitted = 0;
    const id = origin && (origin.messageId || stored.idempotencyKey);
    let own = this.pair(PROPERTY.id, id || source.toString("latin1", stored.idStart, stored.idEnd));
    own += this.pair(PROPERTY.tag, stored.tag) + this.pair(PROPERTY.keys, stored.keys.join(" "));
    own += this.pair(PROPERTY.orderKey, stored.orderKey);
    if (stored.deliverAtMs > 0) own += this.pair(PROPERTY.deliverAtMs, String(stored.deliverAtMs));
    if (delivery.namesOriginal) own += `${PROPERTY.original}${NAME_END}${queue}:${offset}${VALUE_END}`;
    // A consumer can reply to a request only if it has this.
    own += `${PROPERTY.cluster}${NAME_END}${CLUSTER_NAME}${VALUE_END}${delivery.properties ?? ""}`;
    const ownBytes = Buffer.byteLength(own);

    this.makeRoom(FIXED_BYTES + (end - start) + TOPIC_BYTES_MAX + ownBytes + SPARE_PROPERTY_BYTES);
    const { target, at: recordStart } = this;
    const hostFlags =
      (bornHost.bytes.length > HOST_V4_BYTES ? SYS_FLAG.bornHostV6 : 0) |
      (this.storeHost.bytes.length > HOST_V4_BYTES ? SYS_FLAG.storeHostV6 : 0);
    this.at += 4;
    this.int32(MAGIC);
    this.int32(crc32(source, bodyStart, bodyEnd) & 0x7fffffff);
    this.int32(delivery.queueId ?? queue);
    this.int32(origin?.flag ?? 0);
    this.int64(delivery.queueOffset ?? offset);
    this.int32(queue * 0x10000 + Math.floor(offset / WORD));
    this.int32(offset);
    this.int32((delivery.sysFlag ?? 0) | hostFlags);
    this.int64(origin?.bornAtMs || storedAtMs);
    this.host(bornHost);
    this.int64(storedAtMs);
    this.host(this.storeHost);
    this.int32(delivery.reconsumeTimes ?? Math.max(0, stored.attempt - 1));
    this.int64(0);
    this.int32(bodyEnd - bodyStart);
    this.at = copyBytes(source, bodyStart, bodyEnd, target, this.at);
    // Only a retry topic's name can be too long, and clients put RETRY_TOPIC in its place.
    const topicBytes = target.write(delivery.topic, this.at + 1, TOPIC_BYTES_MAX);
    target[this.at] = topicBytes;

    const propertiesStart = (this.at += 1 + topicBytes + 2);
    const limit = propertiesStart + PROPERTY_BYTES_MAX - ownBytes - SPARE_PROPERTY_BYTES;
    for (let index = 0; index < stored.properties.length; index += 2) {
      this.copyProperty(source, stored.properties[index]!, stored.properties[index + 1]!, limit);
    }
    if (this.omitted > 0) own += this.pair(PROPERTY.omitted, String(this.omitted));
    this.at += target.write(own, this.at);
    invariant(this.at - propertiesStart <= PROPERTY_BYTES_MAX, "a record's properties fit");
    target.writeUInt16BE(this.at - propertiesStart, propertiesStart - 2);
    target.writeInt32BE(this.at - recordStart, recordStart);
    this.count++;
    return offset;
  }

  private pair(name: string, value: string): string {
    if (value === "") return "";
    if (!hasSeparator(value)) return name + NAME_END + value + VALUE_END;
    this.omitted++;
    return "";
  }

  /** Copies the map entry `source[start, end)`, unless it holds a separator or would pass `limit`. */
  private copyProperty(source: Buffer, start: number, end: number, limit: number): void {
    let [nameStart, nameEnd, valueStart, valueEnd] = [0, 0, 0, 0];
    for (reader.reset(source, start, end); reader.at < end;) {
      if (reader.varint() === MAP_KEY_TAG) [nameStart, nameEnd] = [reader.delimited(), reader.at];
      else [valueStart, valueEnd] = [reader.delimited(), reader.at];
    }
    const before = this.at;
    const fits = before + (nameEnd - nameStart) + (valueEnd - valueStart) + 2 <= limit;
    if (fits && this.copyText(source, nameStart, nameEnd, 1) && this.copyText(source, valueStart, valueEnd, 2)) return;
    this.at = before;
    this.omitted++;
  }

  /** False if the text holds a separator. */
  private copyText(source: Buffer, start: number, end: number, separator: number): boolean {
    const { target } = this;
    let { at } = this;
    for (let index = start; index < end; index++) {
      const byte = source[index]!;
      if (byte === 1 || byte === 2) return false;
      target[at++] = byte;
    }
    target[at] = separator;
    this.at = at + 1;
    return true;
  }

  /** Neighbours mostly come from one producer. */
  private bornHostOf(text: string): Host {
    if (text !== this.lastBorn.text) {
      const [, ip = text, port = 0] = /^\[?(.*?)\]?:(\d{1,5})$/.exec(text) ?? [];
      this.lastBorn = { text, host: hostOf(ip, Number(port)) };
    }
    return this.lastBorn.host;
  }

  /** Writes the low 32 bits. */
  private int32(value: number): void {
    this.at = this.target.writeInt32BE(value | 0, this.at);
  }

  private int64(value: number): void {
    this.int32(Math.floor(value / WORD));
    this.int32(value);
  }

  private host({ bytes }: Host): void {
    this.at = copyBytes(bytes, 0, bytes.length, this.target, this.at);
  }

  private makeRoom(count: number): void {
    if (this.at + count <= this.target.length) return;
    const larger = Buffer.allocUnsafe(Math.max(this.at + count, 4 * this.at));
    this.target.copy(larger, 0, 0, this.at);
    this.target = larger;
  }
}
