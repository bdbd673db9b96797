// Turns a stream of text into UTF-8 with no byte-order mark, and refuses a stream that is not text.
import { textDecoder } from "../../common/util/text-decoder.js";
import { CommandError } from "../errors.js";

const MARK_BYTES_MAX = 3;
const LINE_FEED = 0x0a;

function notText(lineNumber: number, cause: string): CommandError {
  return new CommandError(
    `line ${lineNumber} is not UTF-8 text: it has ${cause}. Save a text file as UTF-8, and unpack a compressed one first. ` +
      "To send a binary file as one message, use --format raw. To split it at each LF as it is, use --exact.",
  );
}

/** Looks no further than the first line, so that a slow pipe's first message is not held back. */
async function readHead(chunks: AsyncIterator<Buffer>): Promise<Buffer> {
  let head: Buffer = Buffer.alloc(0);
  while (head.length < MARK_BYTES_MAX && !head.includes(LINE_FEED)) {
    const next = await chunks.next();
    if (next.done) break;
    head = Buffer.concat([head, next.value]);
  }
  return head;
}

/** Yields a chunk only if all of it is text, because a binary file such as a PDF may start with a few lines of text. */
export async function* toUtf8(
  source: AsyncIterable<Buffer>,
  onEncoding: (encoding: string) => void,
): AsyncGenerator<Buffer> {
  const chunks = source[Symbol.asyncIterator]();
  const head = await readHead(chunks);
  const decoder = textDecoder(head);
  onEncoding(decoder.encoding);
  const lineFeedBytes = decoder.encoding === "utf-16le" ? 2 : 1;
  let lineNumber = 1;
  const decode = (bytes: Buffer | undefined): string => {
    let text: string;
    try {
      text = decoder.decode(bytes, { stream: bytes !== undefined });
    } catch {
      throw notText(lineNumber, "bytes that are no character");
    }
    if (text.includes("\0")) throw notText(lineNumber, "a NUL byte");
    return text;
  };
  for (let chunk: Buffer | undefined = head; chunk; chunk = (await chunks.next()).value as Buffer | undefined) {
    let text = "";
    // Line by line, since the decoder does not say where it failed.
    for (let start = 0, end; start < chunk.length; start = end) {
      const lineFeedAt = chunk.indexOf(LINE_FEED, start);
      end = lineFeedAt < 0 ? chunk.length : lineFeedAt + lineFeedBytes;
      const piece = decode(chunk.subarray(start, end));
      if (piece.includes("\n")) lineNumber++;
      text += piece;
    }
    yield Buffer.from(text);
  }
  decode(undefined);
}
