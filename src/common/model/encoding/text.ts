/** Writes text on the hot path. `bytes` is always the size of `value` in UTF-8. */
import { writeVarint } from "./wire.js";

/** Up to here a loop beats a call into Node. */
const SHORT_TEXT_CHARACTERS = 64;

/** Returns the position after it. */
export function writeUtf8(target: Buffer, position: number, value: string, bytes: number): number {
  if (bytes !== value.length || bytes > SHORT_TEXT_CHARACTERS) target.write(value, position, bytes);
  else for (let index = 0; index < bytes; index++) target[position + index] = value.charCodeAt(index);
  return position + bytes;
}

/** A string field whose tag takes one byte. Returns the position after it. */
export function writeText(target: Buffer, position: number, tag: number, value: string, bytes: number): number {
  target[position] = tag;
  return writeUtf8(target, writeVarint(target, position + 1, bytes), value, bytes);
}
