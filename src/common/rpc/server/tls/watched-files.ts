/**
 * A value parsed from several files. While they cannot be read or do not match each other, the last good value stays.
 */
import { createReadStream } from "node:fs";
import { buffer } from "node:stream/consumers";
import { GantryError, quote } from "../../../model/errors.js";
import type { Logger } from "../../../util/logger.js";
import { decodeText } from "../../../util/text-decoder.js";

/** Files are read again rather than watched, which also sees a swapped link or a mounted volume change. */
const POLL_MS = 1000;
const FILE_BYTES_MAX = 1024 * 1024;

export interface NamedFile {
  /** The setting that names it, for messages. */
  readonly flag: string;
  readonly path: string;
}

/** A user may give a key in place of its file's path. The key must then appear in no message and in no file name. */
export function checkIsPath({ flag, path }: NamedFile): void {
  if (!/-----BEGIN |(^|[/\\])[0-9a-f]{32,}$|[\w+/]{32}=$/i.test(path)) return;
  throw new GantryError("INVALID_ARGUMENT", `${flag} takes the path of a file, not the key or certificate itself.`, {
    hint: "Save it in a file, and name that.",
  });
}

export function badFile({ flag, path }: NamedFile, problem: string, hint: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `${flag}: ${quote(path)} ${problem}.`, { hint });
}

/** A key's or certificate's file as trimmed lines. */
export async function readKeyFile(file: NamedFile): Promise<string> {
  checkIsPath(file);
  const bytes = await buffer(createReadStream(file.path, { end: FILE_BYTES_MAX })).catch(
    ({ code }: NodeJS.ErrnoException): never => {
      const problem = code === "ENOENT" ? "does not exist" : `cannot be read (${code})`;
      throw badFile(file, problem, "Check the path, and that this user may read it.");
    },
  );
  if (bytes.length > FILE_BYTES_MAX) throw badFile(file, "is larger than 1 MiB", "Check that it is the right file.");
  const text = decodeText(bytes);
  if (text === undefined) throw badFile(file, "is not UTF-8 text", "Save it as UTF-8, and a certificate in PEM form.");
  return text
    .split(/[\r\n]+/)
    .map((line: string): string => line.trim())
    .filter(Boolean)
    .join("\n");
}

export class WatchedFiles<Value> {
  value: Value;
  private readonly listeners: Set<() => void> = new Set();
  private lastProblem: string | undefined;
  private timer: NodeJS.Timeout;
  private closed: boolean = false;

  private constructor(
    private readonly files: readonly NamedFile[],
    private texts: string[],
    private readonly parse: (texts: string[]) => Value,
    private readonly logger: Logger,
  ) {
    this.value = parse(texts);
    this.timer = setTimeout((): void => void this.reload(), POLL_MS).unref();
  }

  /** `parse` throws a GantryError to refuse, which must not repeat what the files hold. */
  static async open<Value>(
    files: readonly NamedFile[],
    parse: (texts: string[]) => Value,
    logger: Logger,
  ): Promise<WatchedFiles<Value>> {
    return new WatchedFiles(files, await Promise.all(files.map(readKeyFile)), parse, logger);
  }

  /** Returns the function that ends the watch. */
  onChange(listener: () => void): () => void {
    this.listeners.add(listener);
    return (): void => void this.listeners.delete(listener);
  }

  close(): void {
    this.closed = true;
    clearTimeout(this.timer);
  }

  private async reload(): Promise<void> {
    const files = this.files.map(({ path }: NamedFile): string => path);
    try {
      const texts = await Promise.all(this.files.map(readKeyFile));
      if (!this.closed && texts.some((text: string, index: number): boolean => text !== this.texts[index])) {
        this.value = this.parse(texts);
        this.texts = texts;
        for (const listener of [...this.listeners]) listener();
        this.logger.info({ files }, "Reloaded");
      }
      this.lastProblem = undefined;
    } catch (caught) {
      const { reason } = GantryError.from(caught);
      if (reason !== this.lastProblem && !this.closed) {
        this.logger.warn({ files, error: reason }, "Changed files cannot be used, so the earlier ones stay in force");
      }
      this.lastProblem = reason;
    }
    if (!this.closed) this.timer.refresh();
  }
}
