import { writeUtf8 } from "./text.js";
import { DELIMITED, fieldTag, FIXED64, VARINT, varintBytes, writeVarint } from "./wire.js";

/** A tag of two bytes, and the longest varint. */
const FIELD_HEAD_BYTES = 12;

/** Encodes one small message at a time. As in protobuf, a single field that has its default value is left out. */
export class FieldWriter {
  private bytes: Buffer = Buffer.allocUnsafeSlow(4096);
  private at: number = 0;

  /** Starts afresh, after a byte that is no part of the message. */
  start(firstByte: number): void {
    this.bytes[0] = firstByte;
    this.at = 1;
  }

  /** A copy of what was written. */
  finish(): Buffer {
    const copy = Buffer.allocUnsafe(this.at);
    this.bytes.copy(copy, 0, 0, this.at);
    return copy;
  }

  uint(field: number, value: number): void {
    if (value === 0) return;
    this.tag(field, VARINT, 0);
    this.at = writeVarint(this.bytes, this.at, value);
  }

  double(field: number, value: number): void {
    if (value === 0) return;
    this.tag(field, FIXED64, 0);
    this.at = this.bytes.writeDoubleLE(value, this.at);
  }

  text(field: number, value: string): void {
    if (value !== "") this.textItem(field, value);
  }

  textItem(field: number, value: string): void {
    const size = Buffer.byteLength(value);
    this.tag(field, DELIMITED, size);
    this.at = writeUtf8(this.bytes, writeVarint(this.bytes, this.at, size), value, size);
  }

  data(field: number, value: Uint8Array): void {
    if (value.length === 0) return;
    this.tag(field, DELIMITED, value.length);
    this.at = writeVarint(this.bytes, this.at, value.length);
    this.raw(value);
  }

  /** Bytes that are not a field. */
  raw(value: Uint8Array): void {
    this.makeRoom(value.length);
    this.bytes.set(value, this.at);
    this.at += value.length;
  }

  /** Begins a nested message. Pass the result to `close`. */
  open(field: number): number {
    this.tag(field, DELIMITED, 0);
    return ++this.at;
  }

  close(start: number): void {
    const size = this.at - start;
    // One byte was left for the length.
    const moreBytes = varintBytes(size) - 1;
    if (moreBytes > 0) {
      this.makeRoom(moreBytes);
      this.bytes.copyWithin(start + moreBytes, start, this.at);
      this.at += moreBytes;
    }
    writeVarint(this.bytes, start - 1, size);
  }

  private tag(field: number, wireType: number, valueBytes: number): void {
    this.makeRoom(FIELD_HEAD_BYTES + valueBytes);
    this.at = writeVarint(this.bytes, this.at, fieldTag(field, wireType));
  }

  private makeRoom(count: number): void {
    if (this.at + count <= this.bytes.length) return;
    const larger = Buffer.allocUnsafeSlow(Math.ceil(1.25 * (this.at + count)));
    this.bytes.copy(larger, 0, 0, this.at);
    this.bytes = larger;
  }
}
