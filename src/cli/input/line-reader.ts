/** Splits a stream into lines in bounded memory, and records what it changed or left out. */
import { GantryError } from "../../common/model/errors.js";
import { toUtf8 } from "./encoding.js";
import { counted, formatCount } from "../../common/util/count-text.js";

const LINE_FEED = 0x0a;
const CARRIAGE_RETURN = 0x0d;

export interface Line {
  /** From 1, counting blank lines too. */
  readonly number: number;
  readonly bytes: Buffer;
}

export interface LineReaderOptions {
  lineBytesMax: number;
  /** Splits at line feeds and does nothing else. */
  exact: boolean;
}

function isBlank(bytes: Buffer): boolean {
  for (const byte of bytes) if (byte !== 0x20 && byte !== 0x09 && byte !== CARRIAGE_RETURN) return false;
  return true;
}

export class LineReader {
  /** The line being read. If reading fails, the error names this line. */
  lineNumber: number = 1;
  blankLines: number = 0;
  private encoding: string = "utf-8";
  private carriageReturns: number = 0;
  private separator: number = LINE_FEED;
  private partial: Buffer[] = [];
  private partialBytes: number = 0;

  constructor(private readonly options: LineReaderOptions) {}

  /** Yields the lines of each chunk lazily, so that every line before a bad one is handed over first. */
  async *read(source: AsyncIterable<Buffer>): AsyncGenerator<Iterable<Line>> {
    const chunks = this.options.exact ? source : toUtf8(source, (encoding) => (this.encoding = encoding));
    for await (const chunk of chunks) yield this.split(chunk);
    yield this.finish();
  }

  /** What was changed, as sentences. */
  notes(): string[] {
    return [
      this.encoding.startsWith("utf-16") && "Converted the input from UTF-16 to UTF-8.",
      this.carriageReturns > 0 && `Dropped the CR of ${counted(this.carriageReturns, "CRLF line end")}.`,
      this.separator === CARRIAGE_RETURN && "Took CR as the line end, since the input has no LF.",
      this.blankLines > 0 && `Skipped ${counted(this.blankLines, "blank line")}.`,
    ].filter((note) => note !== false);
  }

  private *split(chunk: Buffer): Generator<Line> {
    let start = 0;
    for (let end; (end = chunk.indexOf(this.separator, start)) >= 0; start = end + 1) {
      const line = this.complete(chunk.subarray(start, end));
      if (line) yield line;
    }
    if (start === chunk.length) return;
    this.partial.push(chunk.subarray(start));
    this.partialBytes += chunk.length - start;
    // One byte more may be the CR of a CRLF.
    if (this.partialBytes <= this.options.lineBytesMax + 1) return;
    if (!this.endsLinesWithCarriageReturn()) throw this.tooLong();
    yield* this.split(this.takePartial());
  }

  private *finish(): Generator<Line> {
    if (this.endsLinesWithCarriageReturn()) yield* this.split(this.takePartial());
    const line = this.partialBytes > 0 && this.complete(Buffer.alloc(0));
    if (line) yield line;
  }

  /** Some old Mac programs end lines with CR alone. CR counts as a line end only if no LF has come at all. */
  private endsLinesWithCarriageReturn(): boolean {
    if (this.options.exact || this.lineNumber > 1 || this.separator !== LINE_FEED) return false;
    if (!this.partial.some((part) => part.includes(CARRIAGE_RETURN))) return false;
    this.separator = CARRIAGE_RETURN;
    return true;
  }

  private takePartial(...rest: Buffer[]): Buffer {
    this.partialBytes = 0;
    return Buffer.concat([...this.partial.splice(0), ...rest]);
  }

  private complete(end: Buffer): Line | undefined {
    const { exact, lineBytesMax } = this.options;
    let bytes = this.partialBytes > 0 ? this.takePartial(end) : end;
    if (!exact && bytes[bytes.length - 1] === CARRIAGE_RETURN) {
      bytes = bytes.subarray(0, -1);
      this.carriageReturns++;
    }
    if (bytes.length > lineBytesMax) throw this.tooLong();
    const number = this.lineNumber++;
    if (exact || !isBlank(bytes)) return { number, bytes };
    this.blankLines++;
    return undefined;
  }

  private tooLong(): GantryError {
    const reason = `it is longer than the limit of ${formatCount(this.options.lineBytesMax)} bytes.`;
    return new GantryError("LIMIT_EXCEEDED", reason, { hint: "Split it, or store it elsewhere and send a reference." });
  }
}
