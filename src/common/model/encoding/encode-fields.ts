import { DELIMITED, fieldTag, VARINT, varintBytes, writeVarint } from "./wire.js";

/** A field's number and its value: text, bytes or an encoded message, or a whole number from 0 to 2^53. */
export type Field = readonly [number: number, value: string | Uint8Array | number | undefined];

/**
 * Encodes a message from its fields, leaving out those that are undefined. It takes one piece of Node's pool of
 * buffers, where the generated code allocates several of its own, which the collector must then free.
 */
export function encodeFields(fields: readonly Field[]): Buffer {
  let size = 0;
  for (const [number, value] of fields) {
    if (value === undefined) continue;
    const bytes = typeof value === "number" ? undefined : Buffer.byteLength(value);
    size += varintBytes(fieldTag(number, VARINT)) + varintBytes(bytes ?? (value as number)) + (bytes ?? 0);
  }
  const target = Buffer.allocUnsafe(size);
  let at = 0;
  for (const [number, value] of fields) {
    if (value === undefined) continue;
    if (typeof value === "number") {
      at = writeVarint(target, writeVarint(target, at, fieldTag(number, VARINT)), value);
      continue;
    }
    const bytes = Buffer.byteLength(value);
    at = writeVarint(target, writeVarint(target, at, fieldTag(number, DELIMITED)), bytes);
    if (typeof value === "string") target.write(value, at);
    else target.set(value, at);
    at += bytes;
  }
  return target;
}
