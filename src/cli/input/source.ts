import { createReadStream, fstatSync } from "node:fs";
import { open } from "node:fs/promises";
import { type Readable, addAbortSignal } from "node:stream";
import { quote } from "../../model/errors.js";
import { LIMITS } from "../../model/limits.js";
import { CommandError } from "../errors.js";
import { formatCount } from "../text.js";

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

/** A file, or standard input. */
export class Source {
  bytesRead: number = 0;

  private constructor(
    readonly name: string,
    private readonly stream: Readable,
    readonly totalBytes: number | undefined,
  ) {}

  static async open(path: string): Promise<Source> {
    const name = path === "-" ? "standard input" : quote(path);
    try {
      const file = path === "-" ? undefined : await open(path);
      const stats = file ? await file.stat() : fstatSync(STDIN);
      if (stats.isDirectory()) {
        await file?.close();
        throw unreadable(name, "EISDIR");
      }
      const stream = file ? createReadStream("", { fd: file, highWaterMark: CHUNK_BYTES }) : process.stdin;
      return new Source(name, stream, stats.isFile() ? stats.size : undefined);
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
