/** Ways to look at a message's body. None of them changes what it says. */

/** Undefined unless the bytes are UTF-8 with no zero byte. */
export function textOf(body: Uint8Array): string | undefined {
  if (body.includes(0)) return undefined;
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(body);
  } catch {
    return undefined;
  }
}

export function isJson(text: string): boolean {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

export interface JsonToken {
  readonly kind: "key" | "string" | "literal" | "syntax";
  readonly text: string;
}

const INDENTS_MAX = 20;

/** Indents valid JSON, or its start, token by token. Parsing it would round long numbers, turn 19.90 into 19.9 and drop repeated keys. */
export function indentJson(json: string): JsonToken[] {
  const words = json.match(/"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?$)|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:]+/g) ?? [];
  let depth = 0;
  const line = (): string => `\n${"  ".repeat(Math.min(depth, INDENTS_MAX))}`;
  return words.map((word, index): JsonToken => {
    if (word === "{" || word === "[") depth++;
    if (word === "}" || word === "]") depth--;
    if (word === "{" || word === "[" || word === ",") return { kind: "syntax", text: word + line() };
    if (word === "}" || word === "]") return { kind: "syntax", text: line() + word };
    if (word === ":") return { kind: "syntax", text: ": " };
    if (!word.startsWith('"')) return { kind: "literal", text: word };
    return { kind: words[index + 1] === ":" ? "key" : "string", text: word };
  });
}

const HEX_ROW_BYTES = 8;

export function hexDump(body: Uint8Array): string {
  const rows: string[] = [];
  for (let at = 0; at < body.length; at += HEX_ROW_BYTES) {
    const bytes = [...body.subarray(at, at + HEX_ROW_BYTES)];
    const digits = bytes.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
    const letters = bytes.map((byte) => (byte >= 32 && byte < 127 ? String.fromCharCode(byte) : ".")).join("");
    rows.push(`${at.toString(16).padStart(6, "0")}  ${digits.padEnd(3 * HEX_ROW_BYTES)} ${letters}`);
  }
  return rows.join("\n");
}

/** How much of each body a list asks for. */
export const PREVIEW_BYTES = 200;

/** The start of a body on one line, or undefined if it is not text. */
export function previewOf(body: Uint8Array): string | undefined {
  let end = body.length < PREVIEW_BYTES ? body.length : PREVIEW_BYTES - 1;
  while (end > 0 && end < body.length && (body[end]! & 0xc0) === 0x80) end--;
  return textOf(body.subarray(0, end))?.replace(/\r?\n\s*/g, " ");
}
