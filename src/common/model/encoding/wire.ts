/**
 * Protobuf's wire format, for the few messages on the hot path. These are spliced and scanned in place, where the
 * generated code would build an object for each; tests hold both to the same bytes.
 */
import { GantryError } from "../errors.js";

export const VARINT = 0;
export const FIXED64 = 1;
export const DELIMITED = 2;
const GROUP_START = 3;
const GROUP_END = 4;
const FIXED32 = 5;
/** As deep as protobuf's own libraries go. */
const GROUP_DEPTH_MAX = 100;

export function fieldTag(field: number, wireType: number): number {
  return (field << 3) | wireType;
}

export function malformed(what: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `The bytes are not valid protobuf: ${what}.`, {
    hint: "Encode with a client generated from Gantry's .proto files.",
  });
}

export function varintBytes(value: number): number {
  let count = 1;
  for (let bound = 128; value >= bound; bound *= 128) count++;
  return count;
}

/** Returns the position after it. */
export function writeVarint(target: Uint8Array, position: number, value: number): number {
  let at = position;
  let rest = value;
  while (rest > 0x7fffffff) {
    // The low bits survive the conversion to 32 bits, and `%` on a double is a call.
    target[at++] = (rest & 127) | 128;
    rest = Math.floor(rest / 128);
  }
  while (rest >= 128) {
    target[at++] = (rest & 127) | 128;
    rest >>>= 7;
  }
  target[at++] = rest;
  return at;
}

/** The size of a length-delimited field with a tag of one byte. */
export function delimitedBytes(bytes: number): number {
  return 1 + varintBytes(bytes) + bytes;
}

/** For a field whose tag takes one byte. Returns the position after it. */
export function writeDelimited(target: Uint8Array, position: number, field: number, value: Uint8Array): number {
  target[position] = fieldTag(field, DELIMITED);
  const start = writeVarint(target, position + 1, value.length);
  target.set(value, start);
  return start + value.length;
}

export function wordsOf({ buffer, byteOffset, length }: Uint8Array): DataView {
  return new DataView(buffer, byteOffset, length);
}

/** Asking an array for its `buffer` costs more than copying a small message, so this remembers the last one's. */
export class Backing {
  private bytes: Uint8Array | undefined;
  private buffer: ArrayBufferLike = new ArrayBuffer(0);
  private byteOffset: number = 0;
  private words: DataView | undefined;

  /** `bytes[start, end)`, not a copy. */
  slice(bytes: Uint8Array, start: number, end: number): Uint8Array {
    if (bytes !== this.bytes) this.turnTo(bytes);
    return new Uint8Array(this.buffer, this.byteOffset + start, end - start);
  }

  wordsOf(bytes: Uint8Array): DataView {
    if (bytes !== this.bytes) this.turnTo(bytes);
    return (this.words ??= new DataView(this.buffer, this.byteOffset, bytes.length));
  }

  private turnTo(bytes: Uint8Array): void {
    this.bytes = bytes;
    this.buffer = bytes.buffer;
    this.byteOffset = bytes.byteOffset;
    this.words = undefined;
  }
}

const sources = new Backing();
const targets = new Backing();
/** Up to these sizes, a loop over bytes and then one over words costs less than a view. */
const COPY_LOOP_BYTES = { bytes: 32, words: 64 };

/** Copies `source[start, end)` to `target` at `position`, and returns the position after it. They must not overlap. */
export function copyBytes(
  source: Uint8Array,
  start: number,
  end: number,
  target: Uint8Array,
  position: number,
): number {
  const count = end - start;
  if (count > COPY_LOOP_BYTES.words) target.set(sources.slice(source, start, end), position);
  else if (count > COPY_LOOP_BYTES.bytes)
    copyWords(sources.wordsOf(source), start, count, targets.wordsOf(target), position);
  else for (let index = 0; index < count; index++) target[position + index] = source[start + index]!;
  return position + count;
}

/** For at least four bytes. */
export function copyWords(source: DataView, start: number, count: number, target: DataView, position: number): void {
  const last = count - 4;
  for (let index = 0; index < last; index += 4)
    target.setInt32(position + index, source.getInt32(start + index, true), true);
  target.setInt32(position + last, source.getInt32(start + last, true), true);
}

/** How many of the `count` bytes at the two positions are the same, up to the first that is not. */
export function sameBytes(words: DataView, first: number, second: number, count: number): number {
  const last = count - 4;
  if (last < 0) {
    let at = 0;
    while (at < count && words.getUint8(first + at) === words.getUint8(second + at)) at++;
    return at;
  }
  // The last word may overlap the one before it.
  for (let at = 0; ; at = Math.min(at + 4, last)) {
    const difference = words.getInt32(first + at) ^ words.getInt32(second + at);
    if (difference !== 0) return at + (Math.clz32(difference) >> 3);
    if (at === last) return count;
  }
}

/** Neighbouring messages often have the same bytes in a field, and comparing them costs less than reading them again. */
export class LastBytes {
  private words: DataView | undefined;
  private start: number = 0;
  private count: number = 0;

  constructor(private readonly bytes: Uint8Array) {}

  /** Whether the last call named the same bytes. Fewer than four never count as the same. */
  repeatsAt(start: number, count: number): boolean {
    const words = (this.words ??= sources.wordsOf(this.bytes));
    const isSame = count === this.count && count >= 4 && sameBytes(words, start, this.start, count) === count;
    this.start = start;
    this.count = count;
    return isSame;
  }
}

/** Walks `bytes[at, end)`. Throws INVALID_ARGUMENT rather than read past the end. */
export class WireReader {
  bytes: Buffer;
  at: number;
  end: number;
  /** A number since the last `reset` had zeros at its end. That is legal, but libraries disagree on how many. */
  sawPadding: boolean = false;

  constructor(bytes: Buffer, at: number = 0, end: number = bytes.length) {
    this.bytes = bytes;
    this.at = at;
    this.end = end;
  }

  reset(bytes: Buffer, at: number, end: number): void {
    this.bytes = bytes;
    this.at = at;
    this.end = end;
    this.sawPadding = false;
  }

  /** Exact up to 2^53; larger values stay large. */
  varint(): number {
    // Tags and short lengths are one byte, and this much is inlined.
    const first = this.bytes[this.at]!;
    if (this.at >= this.end || first >= 128) return this.longVarint();
    this.at++;
    return first;
  }

  /** Seven bytes hold a time. They are read as two integers, which spares floating point. */
  private longVarint(): number {
    const { bytes } = this;
    const end = Math.min(this.end, this.at + 7);
    for (let at = this.at, low = 0, high = 0, shift = 0; at < end; shift += 7) {
      const byte = bytes[at++]!;
      if (shift < 28) low |= (byte & 127) << shift;
      else high |= (byte & 127) << (shift - 28);
      if (byte >= 128) continue;
      if (byte === 0) break;
      this.at = at;
      return high === 0 ? low : low + high * 0x10000000;
    }
    return this.anyVarint();
  }

  private anyVarint(): number {
    let value = 0;
    for (let scale = 1, count = 0; count < 10; scale *= 128, count++) {
      if (this.at >= this.end) throw malformed("a number is cut off");
      const byte = this.bytes[this.at++]!;
      value += (byte & 127) * scale;
      if (byte >= 128) continue;
      if (byte === 0 && count > 0) this.sawPadding = true;
      if (count === 9 && byte > 1) break;
      return value;
    }
    throw malformed("a number is too long");
  }

  /** Steps over a length-delimited value and returns its start. Its end is `at`. */
  delimited(): number {
    const length = this.varint();
    return this.advance(length);
  }

  text(): string {
    const start = this.delimited();
    return this.bytes.toString("utf8", start, this.at);
  }

  /** Steps over the value that follows `tag`. */
  skip(tag: number, depth: number = 0): void {
    const wireType = tag % 8;
    if (wireType === VARINT) this.varint();
    else if (wireType === DELIMITED) this.delimited();
    else if (wireType === FIXED64) this.advance(8);
    else if (wireType === FIXED32) this.advance(4);
    else if (wireType === GROUP_START) this.skipGroup(tag - GROUP_START + GROUP_END, depth + 1);
    else
      throw malformed(
        wireType === GROUP_END ? "a group ends that did not start" : `wire type ${wireType} is not in use`,
      );
  }

  private skipGroup(endTag: number, depth: number): void {
    if (depth > GROUP_DEPTH_MAX) throw malformed("groups are nested too deeply");
    for (let tag = this.varint(); tag !== endTag; tag = this.varint()) this.skip(tag, depth);
  }

  private advance(length: number): number {
    if (length > this.end - this.at) throw malformed("a field is cut off");
    this.at += length;
    return this.at - length;
  }
}

/** The same memory, not a copy. */
export function asBuffer(bytes: Uint8Array): Buffer {
  return Buffer.isBuffer(bytes) ? bytes : Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);
}

/** An encoded message: one buffer, or several in a row that need not be copied into one. */
export type EncodedResponse = Buffer | Buffer[];

export function sizeOfParts(response: EncodedResponse): number {
  return Buffer.isBuffer(response) ? response.length : response.reduce((sum, part) => sum + part.length, 0);
}

export function joinParts(response: EncodedResponse): Buffer {
  return Buffer.isBuffer(response) ? response : Buffer.concat(response);
}
