/** Reads single fields of a stored message, without decoding the rest. */
import { MAP_KEY_TAG, MESSAGE_TAGS } from "../../../common/model/encoding/message-scan.js";
import { SENDER_ID_AT, senderIdBytes } from "../../../common/model/encoding/origin.js";
import { copyBytes, WireReader } from "../../../common/model/encoding/wire.js";
import type { FilterSubject } from "../filter/compile-filter.js";
import type { MessageBytes } from "./run.js";

const NO_BYTES = Buffer.alloc(0);
const reader = new WireReader(NO_BYTES);

/** Empty if there is none. As in every protobuf library, the last value of a field wins. */
function findField({ bytes, start, end }: MessageBytes, wanted: number): { start: number; end: number } {
  const found = { start: 0, end: 0 };
  for (reader.reset(bytes, start, end); reader.at < end;) {
    const tag = reader.varint();
    if (tag === wanted) {
      found.start = reader.delimited();
      found.end = reader.at;
    } else reader.skip(tag);
  }
  return found;
}

function textField(message: MessageBytes, wanted: number): string {
  const { start, end } = findField(message, wanted);
  return end > start ? message.bytes.toString("utf8", start, end) : "";
}

export function originOf(message: MessageBytes): Buffer {
  const { start, end } = findField(message, MESSAGE_TAGS.origin);
  return end > start ? message.bytes.subarray(start, end) : NO_BYTES;
}

export function orderKeyOf(message: MessageBytes): string {
  return textField(message, MESSAGE_TAGS.orderKey);
}

/** Copies the bytes of the message's order key to `target` at `position`, and returns the position after them. */
export function copyOrderKey(message: MessageBytes, target: Buffer, position: number): number {
  const { start, end } = findField(message, MESSAGE_TAGS.orderKey);
  return copyBytes(message.bytes, start, end, target, position);
}

export function tagOf(message: MessageBytes): string {
  return textField(message, MESSAGE_TAGS.tag);
}

export function idempotencyKeyOf(message: MessageBytes): string {
  return textField(message, MESSAGE_TAGS.idempotencyKey);
}

/** The id that a RocketMQ client gave the message, in lower case: its origin's, or else its idempotency key. */
export function senderIdOf(message: MessageBytes): string {
  const origin = originOf(message);
  const length = senderIdBytes(origin, 0, origin.length);
  return (origin.toString("latin1", SENDER_ID_AT, SENDER_ID_AT + length) || idempotencyKeyOf(message)).toLowerCase();
}

export function lookupKeysOf({ bytes, start, end }: MessageBytes): string[] {
  const keys: string[] = [];
  for (reader.reset(bytes, start, end); reader.at < end;) {
    const tag = reader.varint();
    if (tag === MESSAGE_TAGS.lookupKey) keys.push(reader.text());
    else reader.skip(tag);
  }
  return keys;
}

/** `replyByMs` is 0 unless the message is a request. */
export function requestFieldsOf({ bytes, start, end }: MessageBytes): { replyByMs: number; requester: number } {
  const fields = { replyByMs: 0, requester: 0 };
  for (reader.reset(bytes, start, end); reader.at < end;) {
    const tag = reader.varint();
    if (tag === MESSAGE_TAGS.replyByMs) fields.replyByMs = reader.varint();
    else if (tag === MESSAGE_TAGS.requester) fields.requester = reader.varint();
    else reader.skip(tag);
  }
  return fields;
}

function propertiesOf({ bytes, start, end }: MessageBytes): Map<string, string> {
  const properties = new Map<string, string>();
  for (reader.reset(bytes, start, end); reader.at < end;) {
    const tag = reader.varint();
    if (tag !== MESSAGE_TAGS.property) {
      reader.skip(tag);
      continue;
    }
    const entryBytes = reader.varint();
    let name = "";
    let value = "";
    for (const entryEnd = reader.at + entryBytes; reader.at < entryEnd;) {
      if (reader.varint() === MAP_KEY_TAG) name = reader.text();
      else value = reader.text();
    }
    properties.set(name, value);
  }
  return properties;
}

/** Shows a message to a filter, decoding only what the filter asks for. */
export class MessageFields implements FilterSubject {
  private tagText: string | undefined;
  private orderKeyText: string | undefined;
  private properties: Map<string, string> | undefined;

  constructor(private readonly message: MessageBytes) {}

  get tag(): string {
    return (this.tagText ??= tagOf(this.message));
  }

  get orderKey(): string {
    return (this.orderKeyText ??= orderKeyOf(this.message));
  }

  property(name: string): string | undefined {
    return (this.properties ??= propertiesOf(this.message)).get(name);
  }
}
