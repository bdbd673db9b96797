/**
 * A classic client's messages, as Gantry stores them. A batch may hold thousands, so they go from bytes to bytes, and no
 * text is decoded.
 *
 * The sender's queue is kept, since its order lies in that choice. That rules out an order key and an idempotency key,
 * which choose the queue themselves. Nor would the client's id do for one: Java gives the same id to a `Message` that
 * is sent again with another body.
 */
import { FieldWriter } from "../../../../common/model/encoding/field-writer.js";
import {
  type IncomingMessage,
  MAP_KEY_TAG,
  MAP_VALUE_TAG,
  MESSAGE_TAGS,
  movedMessage,
  scanMessage,
} from "../../../../common/model/encoding/message-scan.js";
import {
  ORIGIN_MARK,
  SENDER_ID_AT,
  SENDER_ID_BYTES_MAX,
  SENDER_ID_MARK,
} from "../../../../common/model/encoding/origin.js";
import {
  copyBytes,
  copyWords,
  delimitedBytes,
  sameBytes,
  wordsOf,
  writeVarint,
} from "../../../../common/model/encoding/wire.js";
import { LIMITS } from "../../../../common/model/limits.js";
import { invalidField } from "../../../api/checks.js";
import { writeOrigin } from "../../origin.js";
import { toPriority } from "../../priority.js";
import { delayOfLevel, mayHoldSeparator, NAME_END_BYTE, PROPERTY, VALUE_END_BYTE } from "../messages/properties.js";
import type { Host } from "../peer.js";
import { ownNameAt, wholeNumber } from "./own-properties.js";
import type { Entry, SendRequest } from "./send-request.js";

/** A batch of traces has every traced id among its keys, and is worth storing with only the first ones. */
const TRACE_TOPIC = "RMQ_SYS_TRACE_TOPIC";
/** Beside the body and the properties: the origin, the numbers, and their tags and lengths. */
const OWN_BYTES_MAX = 160;
/** The shortest property, of four bytes, takes eight. */
const PROPERTY_GROWTH_MAX = 2;
const QUEUE_MAX = 2 ** 31;
const SPACE = 0x20;
/** Small requests share a buffer of this size, since one each costs more than encoding a message. */
const SHARED_BYTES = 64 * 1024;
/** With a body this small, no message is past the limit of its size. */
const SMALL_BODY_BYTES = 1024 * 1024;

const originWriter = new FieldWriter();

/** What follows the id in an origin. */
interface OriginRest {
  readonly sender: Host;
  readonly bornAtMs: number;
  readonly flag: number;
  readonly length: number;
  readonly words: DataView;
}

/** The messages of a batch mostly share it, and so do a busy sender's requests. */
let lastRest: OriginRest | undefined;

function originRestOf(sender: Host, bornAtMs: number, flag: number): OriginRest {
  if (lastRest?.sender === sender && lastRest.bornAtMs === bornAtMs && lastRest.flag === flag) return lastRest;
  originWriter.start(0);
  writeOrigin(
    originWriter,
    { messageId: "", bornAtMs, bornHost: sender.text, traceContext: undefined, flag },
    undefined,
  );
  const rest = originWriter.finish().subarray(1 + ORIGIN_MARK.length);
  return (lastRest = { sender, bornAtMs, flag, length: rest.length, words: wordsOf(rest) });
}

class Target {
  readonly bytes: Buffer;
  readonly words: DataView;
  taken: number = 0;

  constructor(size: number) {
    this.bytes = Buffer.allocUnsafe(size);
    this.words = wordsOf(this.bytes);
  }
}

let shared = new Target(0);

function targetFor(bytes: number): Target {
  if (bytes > SHARED_BYTES / 4) return new Target(bytes);
  if (shared.taken + bytes > shared.bytes.length) shared = new Target(SHARED_BYTES);
  return shared;
}

/** Encodes the entries of one request, end to end in one buffer. */
class Encoder {
  private readonly target: Buffer;
  private readonly targetWords: DataView;
  private readonly textWords: DataView;
  private readonly keysMax: number;
  private readonly space: Target;
  private at: number;
  /** The last entry and its message, and where the message has its id and the fields that follow its body. */
  private lastEntry: Entry | undefined;
  private last: IncomingMessage | undefined;
  private lastRest: number = 0;
  private lastId: number = 0;
  private idStart: number = 0;
  private idEnd: number = 0;
  /** The current entry's delay and priority, by property. Most entries have neither. */
  private numbers: Map<string, number> | undefined;

  constructor(
    private readonly send: SendRequest,
    private readonly sender: Host,
  ) {
    let bytes = 0;
    for (const { bodyStart, bodyEnd, textStart, textEnd } of send.entries) {
      bytes += OWN_BYTES_MAX + (bodyEnd - bodyStart) + PROPERTY_GROWTH_MAX * (textEnd - textStart);
    }
    this.space = targetFor(bytes);
    this.target = this.space.bytes;
    this.targetWords = this.space.words;
    this.at = this.space.taken;
    this.textWords = wordsOf(send.text);
    this.keysMax = send.topic.endsWith(TRACE_TOPIC) ? LIMITS.lookupKeys : Infinity;
  }

  encode(entry: Entry): IncomingMessage {
    const { target, at: start, send } = this;
    const { bodyStart, bodyEnd } = entry;
    if (bodyEnd > bodyStart) {
      this.number(MESSAGE_TAGS.body, bodyEnd - bodyStart);
      this.at = copyBytes(send.body, bodyStart, bodyEnd, target, this.at);
    }
    const rest = this.at;
    const message = this.repeatLast(entry, start) ?? this.encodeRest(entry, start);
    this.space.taken = this.at = message.end;
    this.lastEntry = entry;
    this.lastRest = rest;
    return (this.last = message);
  }

  private encodeRest(entry: Entry, start: number): IncomingMessage {
    const { queue } = this.send;
    this.idStart = this.idEnd = 0;
    this.numbers = undefined;
    this.properties(entry);
    this.options();
    if (queue >= 0) this.number(MESSAGE_TAGS.queue, Math.min(queue, QUEUE_MAX));
    this.origin(entry.flag);
    return scanMessage(this.target, start, this.at);
  }

  /** Entries mostly differ only in their bodies and ids. A copy of the last one's other fields needs no new check. */
  private repeatLast(
    { flag, bodyStart, bodyEnd, textStart, textEnd }: Entry,
    start: number,
  ): IncomingMessage | undefined {
    const { lastEntry, last, textWords, target, at: rest } = this;
    if (lastEntry?.flag !== flag || bodyEnd - bodyStart > SMALL_BODY_BYTES) return undefined;
    const shift = textStart - lastEntry.textStart;
    if (textEnd - lastEntry.textEnd !== shift) return undefined;
    const idStart = this.idStart + shift;
    const idEnd = this.idEnd + shift;
    const changed = textStart + sameBytes(textWords, textStart, textStart - shift, textEnd - textStart);
    if (changed < idStart || changed >= idEnd) return undefined;
    if (idEnd + sameBytes(textWords, idEnd, this.idEnd, textEnd - idEnd) < textEnd) return undefined;
    const { text } = this.send;
    const id = rest + this.lastId - this.lastRest;
    target.copyWithin(rest, this.lastRest, last!.end);
    for (let at = changed; at < idEnd; at++) {
      if (text[at] === VALUE_END_BYTE) return undefined;
      target[id + at - idStart] = text[at]!;
    }
    this.idStart = idStart;
    this.idEnd = idEnd;
    this.lastId = id;
    return movedMessage(last!, start, rest + last!.end - this.lastRest);
  }

  /** As `parseProperties` reads them. */
  private properties({ textStart, textEnd }: Entry): void {
    const { textWords } = this;
    const { text } = this.send;
    for (let start = textStart; start < textEnd;) {
      let nameEnd = start;
      while (nameEnd < textEnd && text[nameEnd] !== NAME_END_BYTE && text[nameEnd] !== VALUE_END_BYTE) nameEnd++;
      let end = text[nameEnd] === NAME_END_BYTE ? nameEnd + 1 : nameEnd;
      while (end + 4 <= textEnd && !mayHoldSeparator(textWords.getInt32(end, true))) end += 4;
      while (end < textEnd && text[end] !== VALUE_END_BYTE) end++;
      if (nameEnd > start && nameEnd + 1 < end) this.property(start, nameEnd, end);
      start = end + 1;
    }
  }

  private property(start: number, nameEnd: number, end: number): void {
    const own = ownNameAt(this.send.text, start, nameEnd);
    const valueStart = nameEnd + 1;
    switch (own?.use) {
      case undefined:
        this.number(MESSAGE_TAGS.property, delimitedBytes(nameEnd - start) + delimitedBytes(end - valueStart));
        this.text(MAP_KEY_TAG, start, nameEnd);
        return this.text(MAP_VALUE_TAG, valueStart, end);
      case "id":
        this.idStart = valueStart;
        this.idEnd = end;
        return;
      case "none":
        return;
      case "tag":
        return this.text(MESSAGE_TAGS.tag, valueStart, end);
      case "keys":
        return this.keys(valueStart, end);
      case "number":
        (this.numbers ??= new Map()).set(
          own.name,
          wholeNumber(own.name, this.send.text.toString("utf8", valueStart, end)),
        );
        return;
      case "lite topic":
        throw invalidField(own.name, "Gantry has no lite topics", "Use a topic of its own.");
    }
  }

  private keys(start: number, end: number): void {
    for (let at = start, keyStart = start, count = 0; at <= end && count < this.keysMax; at++) {
      if (at < end && this.send.text[at] !== SPACE) continue;
      if (at > keyStart) {
        this.text(MESSAGE_TAGS.lookupKey, keyStart, at);
        count++;
      }
      keyStart = at + 1;
    }
  }

  /** A level wins over a timer, and a timer's delay over its time. RocketMQ too ignores the delay of a half message. */
  private options(): void {
    const { numbers } = this;
    if (!numbers) return;
    const valueOf = (name: string): number => numbers.get(name) ?? 0;
    const priority = toPriority(valueOf(PROPERTY.priority));
    if (priority > 0) this.number(MESSAGE_TAGS.priority, priority);
    if (this.send.isHalf) return;
    const delayMs =
      delayOfLevel(valueOf(PROPERTY.delayLevel)) || valueOf(PROPERTY.delaySeconds) * 1000 || valueOf(PROPERTY.delayMs);
    if (delayMs > 0) this.number(MESSAGE_TAGS.delayMs, Math.min(delayMs, Number.MAX_SAFE_INTEGER));
    else if (valueOf(PROPERTY.deliverAtMs) > 0) this.number(MESSAGE_TAGS.deliverAtMs, valueOf(PROPERTY.deliverAtMs));
  }

  private origin(flag: number): void {
    const idBytes = this.idEnd - this.idStart;
    if (idBytes > SENDER_ID_BYTES_MAX) {
      throw invalidField(PROPERTY.id, `it has over ${SENDER_ID_BYTES_MAX} bytes`, "Leave the id to the client.");
    }
    const rest = originRestOf(this.sender, this.send.bornAtMs, flag);
    this.number(MESSAGE_TAGS.origin, SENDER_ID_AT + idBytes + rest.length);
    const { target, at } = this;
    for (let index = 0; index < SENDER_ID_MARK.length; index++) target[at + index] = SENDER_ID_MARK[index]!;
    target[at + SENDER_ID_MARK.length] = idBytes;
    this.lastId = this.at = at + SENDER_ID_AT;
    this.copy(this.textWords, this.idStart, this.idEnd);
    this.copy(rest.words, 0, rest.length);
  }

  private number(tag: number, value: number): void {
    this.at = writeVarint(this.target, writeVarint(this.target, this.at, tag), value);
  }

  private text(tag: number, start: number, end: number): void {
    this.number(tag, end - start);
    this.copy(this.textWords, start, end);
  }

  /** For short texts. `copyBytes` is fast only while its source stays the same, and here the sources take turns. */
  private copy(source: DataView, start: number, end: number): void {
    const { targetWords, at } = this;
    const count = end - start;
    if (count >= 4) copyWords(source, start, count, targetWords, at);
    else for (let index = 0; index < count; index++) targetWords.setUint8(at + index, source.getUint8(start + index));
    this.at = at + count;
  }
}

/** Throws if any of them is past one of Gantry's limits. */
export function toIncoming(send: SendRequest, sender: Host): IncomingMessage[] {
  const encoder = new Encoder(send, sender);
  return send.entries.map((entry) => encoder.encode(entry));
}
