// Makes text fit for a terminal.
import { isUtf8 } from "node:buffer";
import { asBuffer } from "../../common/model/encoding/wire.js";
import { printable } from "../../common/util/printable.js";
import { roughDuration } from "../../common/util/rough-duration.js";

/** Shows UTF-8 as text. In any other bytes, each byte past ASCII is written as `\xNN`. */
export function printableBytes(bytes: Uint8Array): string {
  const buffer = asBuffer(bytes);
  if (isUtf8(buffer)) return printable(buffer.toString());
  return printable(
    buffer.toString("latin1").replace(/[\x80-\xff]/g, (byte) => `\\x${byte.charCodeAt(0).toString(16)}`),
  );
}

export function shorten(text: string, charactersMax: number): string {
  return text.length > charactersMax ? `${text.slice(0, charactersMax).replace(/\p{Cs}$/u, "")}…` : text;
}

export function formatAge(since: Date): string {
  return roughDuration(Date.now() - since.getTime(), "");
}

export function formatWait(until: Date): string {
  return roughDuration(until.getTime() - Date.now(), "");
}
