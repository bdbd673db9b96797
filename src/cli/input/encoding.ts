// Turns a text file into UTF-8 with no byte-order mark. Bytes that are not text pass unchanged.
import { GantryError } from "../../model/errors.js";

export type Encoding = "utf-8" | "utf-8-bom" | "utf-16le" | "utf-16be";

const SNIFF_BYTES = 512;
const LINE_FEED = 0x0a;

function startsWith(bytes: Buffer, ...prefix: number[]): boolean {
  return prefix.every((byte, index) => bytes[index] === byte);
}

function decodeUtf16(bytes: Buffer, encoding: Encoding): string {
  const even = bytes.subarray(0, bytes.length - (bytes.length % 2));
  return (encoding === "utf-16be" ? Buffer.from(even).swap16() : even).toString("utf16le");
}

/** Binary data may start with a mark's two bytes as well, so what follows must read as text. */
function isUtf16(head: Buffer, encoding: Encoding): boolean {
  const text = decodeUtf16(head, encoding);
  if (text.includes("\0")) return false;
  const plainCount = text.match(/[\t\n\r -~]/g)?.length ?? 0;
  if (!text.startsWith("\ufeff")) return text.length >= 4 && plainCount >= text.length * 0.7;
  // A long line of Chinese may hold no ASCII at all, but unlike binary data it holds no stray surrogates.
  if (head.length === SNIFF_BYTES) return !/\p{Cs}./su.test(text);
  return text.includes("\n") || (plainCount > 0 && head.length % 2 === 0);
}

function detect(head: Buffer): Encoding {
  const refuse = (what: string, hint: string): GantryError =>
    new GantryError("INVALID_ARGUMENT", `the input is ${what}.`, {
      hint: `${hint} --exact sends its bytes as they are.`,
    });
  if (startsWith(head, 0xef, 0xbb, 0xbf)) return "utf-8-bom";
  if (startsWith(head, 0x1f, 0x8b, 0x08)) throw refuse("compressed with gzip", "Pipe it through gunzip -c first.");
  if (startsWith(head, 0xff, 0xfe, 0, 0) || startsWith(head, 0, 0, 0xfe, 0xff)) {
    throw refuse("UTF-32", "Save it as UTF-8.");
  }
  return (["utf-16le", "utf-16be"] as const).find((encoding) => isUtf16(head, encoding)) ?? "utf-8";
}

async function* convertUtf16(chunks: AsyncIterable<Buffer>, encoding: Encoding): AsyncGenerator<Buffer> {
  const broken = new GantryError("INVALID_ARGUMENT", "the UTF-16 text has half a character here.", {
    hint: "Check that the file is whole.",
  });
  let carried: Buffer = Buffer.alloc(0);
  let first = true;
  for await (const chunk of chunks) {
    const bytes = Buffer.concat([carried, chunk]);
    // The other half of a surrogate pair may be in the next chunk.
    let text = decodeUtf16(bytes, encoding).replace(/[\ud800-\udbff]$/, "");
    carried = bytes.subarray(text.length * 2);
    if (first) text = text.replace(/^\ufeff/, "");
    first = false;
    const brokenAt = text.search(/\p{Cs}/u);
    yield Buffer.from(brokenAt < 0 ? text : text.slice(0, brokenAt));
    if (brokenAt >= 0) throw broken;
  }
  if (carried.length > 0) throw broken;
}

/** In UTF-16 a line feed is two bytes, and its own byte also turns up inside other characters. */
function holdsLineEnd(head: Buffer): boolean {
  if (startsWith(head, 0xff, 0xfe)) return decodeUtf16(head, "utf-16le").includes("\n");
  if (startsWith(head, 0xfe, 0xff)) return decodeUtf16(head, "utf-16be").includes("\n");
  return head.includes(LINE_FEED);
}

/** Looks no further than the first line, so that a slow pipe's first message is not held back. */
async function readHead(chunks: AsyncIterator<Buffer>): Promise<Buffer> {
  let head: Buffer = Buffer.alloc(0);
  while (head.length < SNIFF_BYTES && !holdsLineEnd(head)) {
    const next = await chunks.next();
    if (next.done) break;
    head = Buffer.concat([head, next.value]);
  }
  return head;
}

export async function* toUtf8(
  source: AsyncIterable<Buffer>,
  onEncoding: (encoding: Encoding) => void,
): AsyncGenerator<Buffer> {
  const rest = source[Symbol.asyncIterator]();
  const head = await readHead(rest);
  const encoding = detect(head.subarray(0, SNIFF_BYTES));
  onEncoding(encoding);
  async function* whole(): AsyncGenerator<Buffer> {
    yield encoding === "utf-8-bom" ? head.subarray(3) : head;
    yield* { [Symbol.asyncIterator]: () => rest };
  }
  yield* encoding.startsWith("utf-16") ? convertUtf16(whole(), encoding) : whole();
}
