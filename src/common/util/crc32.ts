import zlib from "node:zlib";

const TABLE: Int32Array = Int32Array.from({ length: 256 }, (_: unknown, byte: number): number => {
  let value = byte;
  for (let bit = 0; bit < 8; bit++) value = value & 1 ? 0xedb88320 ^ (value >>> 1) : value >>> 1;
  return value;
});

/** Below this, a call into zlib costs more than the loop. */
const NATIVE_BYTES_MIN = 96;

/** IEEE CRC-32 of `bytes[start, end)`, continued from `seed`. */
export function crc32(bytes: Uint8Array, start: number = 0, end: number = bytes.length, seed: number = 0): number {
  if (end - start >= NATIVE_BYTES_MIN) {
    return zlib.crc32(new Uint8Array(bytes.buffer, bytes.byteOffset + start, end - start), seed);
  }
  let value = ~seed;
  for (let at = start; at < end; at++) value = TABLE[(value ^ bytes[at]!) & 0xff]! ^ (value >>> 8);
  return ~value >>> 0;
}
