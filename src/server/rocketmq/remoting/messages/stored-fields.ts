/** Finds the fields of an encoded Message or ReceivedMessage, and decodes no text. */
import { ReceivedMessageSchema } from "../../../../../gen/gantry/v1/message_pb.js";
import { MESSAGE_TAGS } from "../../../../common/model/encoding/message-scan.js";
import { DELIMITED, fieldTag, VARINT, WireReader } from "../../../../common/model/encoding/wire.js";
import { OriginFields, Span } from "../../origin.js";

const { field } = ReceivedMessageSchema;
const ID_TAG = fieldTag(field.id.number, DELIMITED);
const OFFSET_TAG = fieldTag(field.offset.number, VARINT);
const STORED_AT_TAG = fieldTag(field.storedAtMs.number, VARINT);
const ATTEMPT_TAG = fieldTag(field.attempt.number, VARINT);

/** One serves any number of messages in turn. */
export class StoredFields {
  readonly body: Span = new Span();
  readonly tag: Span = new Span();
  readonly orderKey: Span = new Span();
  readonly idempotencyKey: Span = new Span();
  readonly id: Span = new Span();
  readonly origin: OriginFields = new OriginFields();
  hasOrigin: boolean = false;
  /** The start and the end of each item. */
  keys: number[] = [];
  properties: number[] = [];
  deliverAtMs: number = 0;
  priority: number = 0;
  replyByMs: number = 0;
  queue: number = 0;
  offset: number = 0;
  storedAtMs: number = 0;
  attempt: number = 0;
  private readonly originBytes: Span = new Span();
  private readonly reader: WireReader = new WireReader(Buffer.alloc(0));

  /** `isNext` says that the last message was of the same run. */
  scan(bytes: Buffer, start: number, end: number, isNext: boolean = false): void {
    const { reader, originBytes } = this;
    this.clear();
    for (reader.reset(bytes, start, end); reader.at < end;) {
      const tag = reader.varint();
      if (tag === MESSAGE_TAGS.body) this.body.read(reader);
      else if (tag === MESSAGE_TAGS.queue) this.queue = reader.varint();
      else if (tag === MESSAGE_TAGS.origin) originBytes.read(reader);
      else if (tag === MESSAGE_TAGS.tag) this.tag.read(reader);
      else if (tag === MESSAGE_TAGS.orderKey) this.orderKey.read(reader);
      else if (tag === MESSAGE_TAGS.lookupKey) this.keys.push(reader.delimited(), reader.at);
      else if (tag === MESSAGE_TAGS.property) this.properties.push(reader.delimited(), reader.at);
      else if (tag === MESSAGE_TAGS.deliverAtMs) this.deliverAtMs = reader.varint();
      else if (tag === MESSAGE_TAGS.idempotencyKey) this.idempotencyKey.read(reader);
      else if (tag === ID_TAG) this.id.read(reader);
      else if (tag === OFFSET_TAG) this.offset = reader.varint();
      else if (tag === STORED_AT_TAG) this.storedAtMs = reader.varint();
      else if (tag === ATTEMPT_TAG) this.attempt = reader.varint();
      else if (tag === MESSAGE_TAGS.priority) this.priority = reader.varint();
      else if (tag === MESSAGE_TAGS.replyByMs) this.replyByMs = reader.varint();
      else reader.skip(tag);
    }
    this.hasOrigin = this.origin.scan(bytes, originBytes.start, originBytes.end, isNext);
  }

  private clear(): void {
    this.body.clear();
    this.tag.clear();
    this.orderKey.clear();
    this.idempotencyKey.clear();
    this.id.clear();
    this.originBytes.clear();
    if (this.keys.length > 0) this.keys = [];
    if (this.properties.length > 0) this.properties = [];
    this.deliverAtMs = this.priority = this.replyByMs = this.queue = this.offset = this.storedAtMs = this.attempt = 0;
  }
}
