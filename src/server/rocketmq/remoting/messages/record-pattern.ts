/**
 * Neighbours in a run mostly differ only in their bodies, and in a few characters of ids and keys. A copy of the last
 * record with those changes costs a third as much as a new record.
 */
import { MESSAGE_TAGS } from "../../../../common/model/encoding/message-scan.js";
import { copyBytes, sameBytes, WireReader } from "../../../../common/model/encoding/wire.js";
import type { Span } from "../../origin.js";
import type { OutputBuffer } from "../wire/output-buffer.js";
import { NAME_END_BYTE, VALUE_END_BYTE } from "./properties.js";
import { setOffsets } from "./record-layout.js";

const ZERO = 0x30;
const NINE = 0x39;
const A = 0x61;
const F = 0x66;
const BODY_LENGTH_BYTES = 4;

const reader = new WireReader(Buffer.alloc(0));

/** Adds one to the number whose digits end at `end`. False if it then needs another digit. */
function countUp(bytes: Buffer, end: number, lastDigit: number): boolean {
  for (let at = end - 1; ; at--) {
    const digit = bytes[at]!;
    if (digit === lastDigit) bytes[at] = ZERO;
    else if (digit === NINE) return ((bytes[at] = A), true);
    else if (digit >= A || (digit >= ZERO && digit < NINE)) return ((bytes[at] = digit + 1), true);
    else return false;
  }
}

/**
 * Where the parts of the last record came from. Its head is all before the body, and its tail all after it. The
 * message's other fields follow its body too, and are called its rest.
 */
export class RecordPattern {
  /** The record has a part that a copy could not bring up to date. */
  isUnique: boolean = false;
  /** Where the digits of the message's offset end in the tail, and those of Gantry's id. 0 if it has none. */
  offsetEnd: number = 0;
  idEnd: number = 0;
  private recordStart: number = 0;
  private headBytes: number = 0;
  private tailStart: number = 0;
  private restStart: number = 0;
  /** For each text that was copied: its start and end in the rest, and its start in the tail. */
  private readonly texts: number[] = [];
  private textsLength: number = 0;

  /** A record has been written up to its tail. */
  start(out: OutputBuffer, recordStart: number, body: Span): void {
    this.recordStart = recordStart;
    this.tailStart = out.at;
    this.headBytes = out.at - body.length - recordStart;
    this.restStart = body.end;
    this.isUnique = body.length === 0;
    this.offsetEnd = this.idEnd = this.textsLength = 0;
  }

  placeInTail(at: number): number {
    return at - this.tailStart;
  }

  noteText(start: number, end: number, at: number): void {
    const { texts, restStart } = this;
    texts[this.textsLength++] = start - restStart;
    texts[this.textsLength++] = end - restStart;
    texts[this.textsLength++] = at - this.tailStart;
  }

  /**
   * Writes the records of as many of the run's next messages as fit the pattern, and returns how many those are. The
   * last message had `offset`, and started at `lastStart`.
   */
  repeat(
    out: OutputBuffer,
    run: WireReader,
    words: DataView,
    lastStart: number,
    queue: number,
    offset: number,
  ): number {
    const { bytes: source, end: runEnd } = run;
    const { headBytes, offsetEnd, idEnd } = this;
    let { restStart: lastRest, tailStart: lastTail } = this;
    const restBytes = run.at - lastRest;
    const tailBytes = out.at - lastTail;
    if (this.isUnique || run.at === runEnd) return 0;
    reader.reset(source, lastStart, runEnd);
    if (takeBody(reader) < 0 || reader.at !== lastRest) return 0;
    let count = 0;
    for (reader.at = run.at; reader.at < runEnd; reader.at = run.at) {
      const end = reader.varint() + reader.at;
      const bodyStart = end > reader.at ? takeBody(reader) : -1;
      const rest = reader.at;
      if (bodyStart < 0 || bodyStart === rest || end - rest !== restBytes) break;
      const size = headBytes + rest - bodyStart + tailBytes;
      // A buffer that grows leaves behind the head that was written ahead.
      const hasHead = count > 0 && out.at + size + headBytes <= out.bytes.length;
      out.makeRoom(size + headBytes);
      const { bytes, at } = out;
      const tail = at + size - tailBytes;
      if (!hasHead) bytes.copyWithin(at, this.recordStart, this.recordStart + headBytes);
      // The body goes first, because copying it brings what follows it into the processor's cache.
      copyBytes(source, bodyStart, rest, bytes, at + headBytes);
      // One move brings this tail, and the head of the next record.
      bytes.copyWithin(tail, lastTail, at + headBytes);
      if (!this.changeTexts(source, words, lastRest, rest, restBytes, bytes, tail)) break;
      if (offsetEnd > 0 && !countUp(bytes, tail + offsetEnd, NINE)) break;
      if (idEnd > 0) countUp(bytes, tail + idEnd, F);
      out.words.setInt32(at, size);
      setOffsets(out.words, at, offset + ++count, queue, offset + count);
      out.words.setInt32(at + headBytes - BODY_LENGTH_BYTES, rest - bodyStart);
      out.at = at + size;
      run.at = end;
      lastRest = rest;
      lastTail = tail;
    }
    return count;
  }

  /** False if the two rests differ outside their texts, or a text now holds a separator. */
  private changeTexts(
    source: Buffer,
    words: DataView,
    lastRest: number,
    rest: number,
    restBytes: number,
    target: Buffer,
    tail: number,
  ): boolean {
    const { texts, textsLength } = this;
    for (let at = 0; ;) {
      at += sameBytes(words, rest + at, lastRest + at, restBytes - at);
      if (at === restBytes) return true;
      let index = 0;
      while (index < textsLength && (at < texts[index]! || at >= texts[index + 1]!)) index += 3;
      if (index === textsLength) return false;
      const shift = tail + texts[index + 2]! - texts[index]!;
      for (const end = texts[index + 1]!; at < end; at++) {
        const byte = source[rest + at]!;
        if (byte === NAME_END_BYTE || byte === VALUE_END_BYTE) return false;
        target[shift + at] = byte;
      }
    }
  }
}

/** Steps over a message's first field if that is the body, and returns the body's start. Otherwise -1. */
function takeBody(message: WireReader): number {
  return message.bytes[message.at++] === MESSAGE_TAGS.body ? message.delimited() : -1;
}
