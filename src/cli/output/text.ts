// Makes text fit for a terminal.
import { isUtf8 } from "node:buffer";
import { formatDuration } from "../../server/config/config-values.js";
import { asBuffer } from "../../common/model/encoding/wire.js";
import { printable } from "../../common/util/printable.js";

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

/** Rounded to its two largest units, and no finer than a second. */
function formatRoughDuration(durationMs: number): string {
  const exact = formatDuration(Math.max(0, Math.round(durationMs / 1000)) * 1000);
  return /^(\d+[a-z]+){1,2}/.exec(exact)![0];
}

export function formatAge(since: Date): string {
  return formatRoughDuration(Date.now() - since.getTime());
}

export function formatWait(until: Date): string {
  return formatRoughDuration(until.getTime() - Date.now());
}

/** One word of a command that the user may paste into a shell. */
export function shellWord(word: string): string {
  return /^[\w./:,@=+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}
