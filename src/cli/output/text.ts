// Makes text fit for a terminal.
import { isUtf8 } from "node:buffer";
import { formatDuration } from "../../server/config/config-values.js";
import { asBuffer } from "../../common/model/encoding/wire.js";

/** Control characters, line separators, and the marks that reorder text. */
const UNPRINTABLE = /[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu;
const SHORT_ESCAPES: Record<string, string> = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

/** Spells out whatever a terminal would act on. The escapes are JSON's, so a line of JSON keeps its meaning. */
export function printable(text: string): string {
  return text.replace(
    UNPRINTABLE,
    (character) => SHORT_ESCAPES[character] ?? `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

/** Text as text. In anything else, each byte past ASCII is spelt `\xNN`. */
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

export function formatCount(count: number): string {
  return String(count).replace(/\B(?=(\d{3})+$)/g, ",");
}

/** "1 message", "2,000 messages". */
export function counted(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** To its two largest units, and no finer than a second. */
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
