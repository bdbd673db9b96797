/** The bytes of records or frames that are being written, big-endian. */
import { copyBytes, wordsOf } from "../../../../common/model/encoding/wire.js";
import { releaseBuffer, takeBuffer } from "../../../../common/util/buffer-pool.js";

const ZERO = 0x30;
const WORD = 2 ** 32;
const NO_BYTES: Buffer = Buffer.alloc(0);
const NO_WORDS: DataView = wordsOf(NO_BYTES);

/** Bytes that are written again and again, a word at a time. */
export class Literal {
  readonly length: number;
  /** The last is padded. */
  readonly words: Int32Array;

  constructor(value: string | Uint8Array) {
    const bytes = Buffer.from(value);
    const padded = Buffer.concat([bytes, Buffer.alloc(3)]);
    this.length = bytes.length;
    this.words = Int32Array.from({ length: Math.ceil(bytes.length / 4) }, (_, index) => padded.readInt32LE(4 * index));
  }
}

/** `top` is added to the upper 32 bits. */
export function setInt64(words: DataView, at: number, value: number, top: number): void {
  words.setInt32(at, top + Math.floor(value / WORD));
  words.setInt32(at + 4, value);
}

/** Only `makeRoom` looks at the size. Writing a literal may touch three bytes beyond its end. */
export class OutputBuffer {
  at: number = 0;
  bytes: Buffer = NO_BYTES;
  words: DataView = NO_WORDS;

  makeRoom(count: number): void {
    if (this.at + count > this.bytes.length) this.grow(count);
  }

  /** What has been written. The caller may `releaseBuffer` it, and the next write starts a new one. */
  take(): Buffer {
    const written = this.bytes.subarray(0, this.at);
    this.at = 0;
    this.bytes = NO_BYTES;
    this.words = NO_WORDS;
    return written;
  }

  byte(value: number): void {
    this.bytes[this.at++] = value;
  }

  /** Writes the low 32 bits. */
  int32(value: number): void {
    this.words.setInt32(this.at, value);
    this.at += 4;
  }

  int64(value: number): void {
    setInt64(this.words, this.at, value, 0);
    this.at += 8;
  }

  literal({ words, length }: Literal): void {
    const { at, words: target } = this;
    for (let index = 0; index < words.length; index++) target.setInt32(at + 4 * index, words[index]!, true);
    this.at = at + length;
  }

  copy(source: Buffer, start: number, end: number): void {
    this.at = copyBytes(source, start, end, this.bytes, this.at);
  }

  ascii(value: string, separator: number): void {
    const { bytes, at } = this;
    for (let index = 0; index < value.length; index++) bytes[at + index] = value.charCodeAt(index);
    this.at += value.length;
    this.byte(separator);
  }

  decimal(value: number, separator: number): void {
    if (value >>> 0 !== value || value >= WORD / 2) return this.ascii(String(value), separator);
    const { bytes, at: start } = this;
    let end = start + 1;
    for (let bound = 10; bound <= value; bound *= 10) end++;
    for (let at = end - 1, rest = value | 0; at >= start; at--, rest = (rest / 10) | 0) bytes[at] = ZERO + (rest % 10);
    this.at = end;
    this.byte(separator);
  }

  private grow(count: number): void {
    const larger = takeBuffer(Math.max(this.at + count, 2 * this.at));
    this.bytes.copy(larger, 0, 0, this.at);
    releaseBuffer(this.bytes);
    this.bytes = larger;
    this.words = wordsOf(larger);
  }
}
