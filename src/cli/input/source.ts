/** A file, or standard input. */
import { type Stats, createReadStream, fstatSync, open } from "node:fs";
import { Socket } from "node:net";
import { type Readable, addAbortSignal } from "node:stream";
import { ReadStream, isatty } from "node:tty";
import { promisify } from "node:util";
import { quote } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";
import { CommandError } from "../errors.js";
import { formatCount } from "../../common/util/count-text.js";

const STDIN = 0;
const CHUNK_BYTES = 256 * 1024;

function unreadable(name: string, code: string | undefined): CommandError {
  const problems: Record<string, string> = {
    ENOENT: "does not exist",
    EISDIR: "is a directory",
    EACCES: "may not be read by this user",
  };
  const problem = problems[code ?? ""] ?? `cannot be read (${code})`;
  return new CommandError(`The input ${name} ${problem}. Give --file a readable file, or - for standard input.`);
}

/** A pipe or a terminal is polled. Reading it as a file would block a thread that nothing, not even exit, can stop. */
function streamOf(fd: number, stats: Stats): Readable {
  if (stats.isFIFO()) return new Socket({ fd, readable: true, writable: false });
  return isatty(fd) ? new ReadStream(fd) : createReadStream("", { fd, highWaterMark: CHUNK_BYTES });
}

export class InputSource {
  bytesRead: number = 0;

  private constructor(
    readonly name: string,
    private readonly stream: Readable,
    readonly totalBytes: number | undefined,
  ) {}

  static async open(path: string): Promise<InputSource> {
    const name = path === "-" ? "standard input" : quote(path);
    try {
      const fd = path === "-" ? STDIN : await promisify(open)(path, "r");
      const stats = fstatSync(fd);
      if (stats.isDirectory()) throw unreadable(name, "EISDIR");
      const stream = path === "-" ? process.stdin : streamOf(fd, stats);
      return new InputSource(name, stream, stats.isFile() ? stats.size : undefined);
    } catch (error) {
      throw error instanceof CommandError ? error : unreadable(name, (error as NodeJS.ErrnoException).code);
    }
  }

  /** The signal also ends a wait for a pipe that has gone quiet. */
  async *chunks(signal?: AbortSignal): AsyncGenerator<Buffer> {
    try {
      for await (const chunk of (signal ? addAbortSignal(signal, this.stream) : this.stream) as AsyncIterable<Buffer>) {
        this.bytesRead += chunk.length;
        yield chunk;
      }
    } catch (error) {
      throw signal?.aborted ? error : unreadable(this.name, (error as NodeJS.ErrnoException).code);
    }
  }

  /** All of it, as one body. */
  async readBody(): Promise<Buffer> {
    const chunks: Buffer[] = [];
    for await (const chunk of this.chunks()) {
      if (this.bytesRead > LIMITS.bodyBytes) {
        throw new CommandError(
          `The body in ${this.name} is over the limit of ${formatCount(LIMITS.bodyBytes)} bytes, and was not sent. ` +
            "Split it, or store it elsewhere and send a reference.",
        );
      }
      chunks.push(chunk);
    }
    return Buffer.concat(chunks);
  }

  close(): void {
    this.stream.destroy();
  }
}
