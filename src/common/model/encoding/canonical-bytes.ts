/** Rewrites any legal encoding of a protobuf message as the usual one, which every library reads alike. */
import { copyBytes, malformed, VARINT, varintBytes, WireReader, writeVarint } from "./wire.js";

const FIELD_MAX = 2 ** 29 - 1;

/** The fields of a message, each a varint or length-delimited, by tag. */
export interface WireShape {
  readonly tags: readonly number[];
  /** The fields that hold a message. */
  readonly nested?: ReadonlyMap<number, WireShape>;
}

/** A copy of `bytes[start, end)` with no padded number and no unknown field. It is never longer. */
export function canonicalBytes(shape: WireShape, bytes: Buffer, start: number, end: number): Buffer {
  const target = Buffer.allocUnsafe(end - start);
  return target.subarray(0, rewrite(shape, new WireReader(bytes, start, end), target, 0));
}

/** Returns the position in `target` after the message. */
function rewrite(shape: WireShape, reader: WireReader, target: Buffer, position: number): number {
  const { bytes } = reader;
  let at = position;
  while (reader.at < reader.end) {
    const tag = reader.varint();
    if (!shape.tags.includes(tag)) {
      checkUnknown(shape, tag);
      reader.skip(tag);
      continue;
    }
    at = writeVarint(target, at, tag);
    if (tag % 8 === VARINT) {
      at = copyVarint(reader, target, at);
      continue;
    }
    const start = reader.delimited();
    const nested = shape.nested?.get(tag);
    if (!nested) {
      at = copyBytes(bytes, start, reader.at, target, writeVarint(target, at, reader.at - start));
      continue;
    }
    // Its length comes first, and is known only afterwards.
    const from = at + varintBytes(reader.at - start);
    const size = rewrite(nested, new WireReader(bytes, start, reader.at), target, from) - from;
    at = writeVarint(target, at, size);
    target.copyWithin(at, from, from + size);
    at += size;
  }
  return at;
}

/** Some libraries would take a known field of the wrong type for an unknown one. They would drop it silently. */
function checkUnknown({ tags }: WireShape, tag: number): void {
  const field = Math.floor(tag / 8);
  if (field === 0 || field > FIELD_MAX) throw malformed(`no field can have the number ${field}`);
  if (tags.some((known) => known >> 3 === field)) throw malformed(`field ${field} has wire type ${tag % 8}`);
}

/** Byte by byte, since a number cannot hold all 64 bits. */
function copyVarint(reader: WireReader, target: Buffer, position: number): number {
  const { bytes, at: start } = reader;
  reader.varint();
  let end = reader.at;
  while (end > start + 1 && (bytes[end - 1]! & 127) === 0) end--;
  const after = copyBytes(bytes, start, end, target, position);
  target[after - 1]! &= 127;
  return after;
}
