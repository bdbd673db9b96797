/** The bytes of records that are being written, big-endian. Texts are moved a word at a time. */
import { Backing, copyBytes, wordsOf } from "../../../../common/model/encoding/wire.js";
import { mayHoldSeparator, NAME_END_BYTE, VALUE_END_BYTE } from "./properties.js";

const ZERO = 0x30;
const WORD = 2 ** 32;

/** Bytes that many records have. */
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

/** Large buffers are used again, because every 60 MB of new ones costs a full garbage collection. */
const REUSE = { bytesMin: 64 * 1024, bytesMax: 2 * 1024 * 1024, spareBytesMax: 8 * 1024 * 1024 };
/** By size, which is a power of two. */
const spares: Map<number, Buffer[]> = new Map();
let spareBytes = 0;

function isReusable(bytes: number): boolean {
  return bytes >= REUSE.bytesMin && bytes <= REUSE.bytesMax;
}

function allocate(bytes: number): Buffer {
  if (!isReusable(bytes)) return Buffer.allocUnsafe(bytes);
  const size = 2 ** Math.ceil(Math.log2(bytes));
  const spare = spares.get(size)?.pop();
  if (spare) spareBytes -= size;
  return spare ?? Buffer.allocUnsafe(size);
}

/** `top` is added to the upper 32 bits. */
export function setInt64(words: DataView, at: number, value: number, top: number): void {
  words.setInt32(at, top + Math.floor(value / WORD));
  words.setInt32(at + 4, value);
}

const sources = new Backing();

/** Only `makeRoom` looks at the size. Writing a literal may touch three bytes beyond its end. */
export class RecordBuffer {
  at: number = 0;
  bytes: Buffer = Buffer.alloc(0);
  words: DataView = wordsOf(this.bytes);

  makeRoom(count: number): void {
    if (this.at + count <= this.bytes.length) return;
    const larger = allocate(Math.max(this.at + count, 2 * this.at));
    this.bytes.copy(larger, 0, 0, this.at);
    this.bytes = larger;
    this.words = wordsOf(larger);
  }

  /** Call it once, when nothing reads the bytes any more. */
  recycle(): void {
    const { bytes } = this;
    if (!isReusable(bytes.length) || spareBytes + bytes.length > REUSE.spareBytesMax) return;
    spareBytes += bytes.length;
    if (spares.get(bytes.length)?.push(bytes) === undefined) spares.set(bytes.length, [bytes]);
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

  /** Copies a property's name or value. False if it holds a separator. */
  text(source: Buffer, start: number, end: number, separator: number): boolean {
    const { bytes, words } = this;
    const from = sources.wordsOf(source);
    let { at } = this;
    let index = start;
    for (; index + 4 <= end; index += 4, at += 4) {
      const word = from.getInt32(index, true);
      if (mayHoldSeparator(word)) break;
      words.setInt32(at, word, true);
    }
    for (; index < end; index++) {
      const byte = source[index]!;
      if (byte === NAME_END_BYTE || byte === VALUE_END_BYTE) return false;
      bytes[at++] = byte;
    }
    bytes[at] = separator;
    this.at = at + 1;
    return true;
  }

  ascii(value: string, separator: number): void {
    const { bytes, at } = this;
    for (let index = 0; index < value.length; index++) bytes[at + index] = value.charCodeAt(index);
    this.at += value.length;
    this.byte(separator);
  }

  decimal(value: number, separator: number): void {
    if (value >= WORD / 2) return this.ascii(String(value), separator);
    const { bytes, at: start } = this;
    let end = start + 1;
    for (let bound = 10; bound <= value; bound *= 10) end++;
    for (let at = end - 1, rest = value | 0; at >= start; at--, rest = (rest / 10) | 0) bytes[at] = ZERO + (rest % 10);
    this.at = end;
    this.byte(separator);
  }
}
