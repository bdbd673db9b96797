/**
 * Copies a shard's directory while a server writes to it. Sealed files never change, so they are copied until few are
 * left. Those are then opened at one moment, which keeps them readable even if cleaning deletes them. The log can be
 * followed from there, so that the copies of several shards can end at positions that agree: see consistent-cut.ts.
 */
import fs from "node:fs/promises";
import { basename, join } from "node:path";
import { GantryError } from "../../common/model/errors.js";
import { type DiskFile, isAbsent, readRange, readWholeFile, withFile, writeWholeFile } from "../log/disk/disk.js";
import { readMark } from "../log/segments/mark-file.js";
import { SegmentScanner } from "../log/segments/segment-scanner.js";
import type { ShardDirectory } from "../log/shard-directory.js";
import { quotePath } from "../log/disk/storage-errors.js";
import { INSTALLING_NAME, isInstalling } from "../log/transfer/installing.js";
import { type LogTail, type OutboxRecord, outboxRecordsIn } from "./consistent-cut.js";

const CHUNK_BYTES = 1024 * 1024;
/** The last step holds open all the files that it has yet to copy, and as many later segments. */
const OPEN_FILES_MAX = 64;
const PASSES_MAX = 200;
const LOG_FILE = /^[\d-]+\.(log|index|snapshot|removed)$/;

/** A value that changes when a file's content does. Undefined if the file is absent. */
async function stampOf(path: string): Promise<string | undefined> {
  try {
    const { ino, size, mtimeNs } = await fs.stat(path, { bigint: true });
    return `${ino} ${size} ${mtimeNs}`;
  } catch (caught) {
    if (isAbsent(caught)) return undefined;
    throw caught;
  }
}

export function changesTooFast(path: string): GantryError {
  return new GantryError("UNAVAILABLE", `${quotePath(path)} changes faster than it can be copied.`, {
    hint: "Try again at a quieter time or with a faster disk, or back up over the network with --server.",
  });
}

export class ShardBackup {
  /** The stamp of each file when it was copied. */
  private readonly copied: Map<string, string> = new Map();
  private readonly held: Map<string, DiskFile> = new Map();
  private names: string[] = [];
  private mark: Buffer | undefined;
  /** The segments that the server began after `hold`, with their bases. */
  private readonly later: Map<string, number> = new Map();
  /** How far `readTail` has followed the log. Undefined if the shard has no intact mark to start from. */
  private followed: { readonly base: number; readonly end: number } | undefined;

  constructor(
    private readonly from: ShardDirectory,
    private readonly to: ShardDirectory,
  ) {}

  /** Copies the files that are new or have changed, without trying to get a consistent set. */
  async approach(): Promise<void> {
    const { disk, path } = this.from;
    await disk.makeDirectory(this.to.path);
    for (const [name, stamp] of await this.outdated(await this.list())) {
      try {
        await withFile(disk, join(path, name), "read", (file: DiskFile) => this.copy(name, file));
        this.copied.set(name, stamp);
      } catch (caught) {
        if (!isAbsent(caught)) throw caught;
      }
    }
  }

  /** Fixes the set of files that the copy will have. */
  async hold(): Promise<void> {
    for (let pass = 0; pass < PASSES_MAX; pass++) {
      if (await this.tryToHold()) return;
      await this.release();
      await this.approach();
    }
    if (await isInstalling(this.from.disk, this.from.path))
      throw new GantryError("UNAVAILABLE", `The log in ${quotePath(this.from.path)} is being replaced.`, {
        hint: "If the broker is stopped, start it, which finishes that. Then try again.",
      });
    throw changesTooFast(this.from.path);
  }

  /**
   * Follows the log to its present end, from the synced mark or from the end of the last call. New segments are held
   * too. Undefined if cleaning has removed one of them already, or if they are too many. Then start again with `hold`.
   */
  async readTail(): Promise<LogTail | undefined> {
    const { from } = this;
    const records: OutboxRecord[] = [];
    if (!this.followed) return { end: Infinity, records };
    for (const { path, numbers } of from.select(await this.list(), "log")) {
      const base = numbers[0]!;
      if (base < this.followed.base) continue;
      if (base > this.followed.end || !(await this.holdLater(basename(path), base))) return undefined;
      const start: number = this.followed.end;
      const { end } = await new SegmentScanner(from, base).followAppends({ start, end: Infinity });
      for (const record of await outboxRecordsIn(from, base, { start, end })) records.push(record);
      // The scanner reads a segment that has been removed as an empty one.
      if ((await stampOf(path)) === undefined) return undefined;
      this.followed = { base, end };
    }
    return { end: this.followed.end, records };
  }

  /** For a running server, `end` is the position at which the copy must end. A stopped server's log is copied whole. */
  async finish(end?: number): Promise<void> {
    const { disk, path, markPath } = this.to;
    for (const [name, base] of this.later) {
      if (base < end!) this.names.push(name);
      else {
        await this.held.get(name)!.close();
        this.held.delete(name);
      }
    }
    for (const [name, file] of [...this.held].reverse()) await this.copy(name, file);
    const wanted = new Set(this.names);
    for (const name of this.copied.keys()) if (!wanted.has(name)) await disk.remove(join(path, name));
    if (this.mark) await writeWholeFile(disk, markPath, this.mark);
    if (end !== undefined) await this.truncate(end);
    await this.to.sync();
  }

  async release(): Promise<void> {
    await Promise.all([...this.held.values()].map((file: DiskFile) => file.close()));
    this.held.clear();
    this.later.clear();
  }

  /** Opens a segment, unless it is held already. False if that cannot be done. */
  private async holdLater(name: string, base: number): Promise<boolean> {
    if (this.held.has(name)) return true;
    if (this.later.size === OPEN_FILES_MAX || !(await this.open(name))) return false;
    this.later.set(name, base);
    return true;
  }

  /** False if the file is gone. */
  private async open(name: string): Promise<boolean> {
    try {
      this.held.set(name, await this.from.disk.open(join(this.from.path, name), "read"));
      return true;
    } catch (caught) {
      if (isAbsent(caught)) return false;
      throw caught;
    }
  }

  private async tryToHold(): Promise<boolean> {
    const { disk, markPath } = this.from;
    const names = await this.list();
    if (names.includes(INSTALLING_NAME)) return false;
    // A file's time is too coarse to show every write, so the segments that may have been open are always copied.
    const lastCopied = [...this.copied.keys()]
      .filter((name) => name.endsWith(".log"))
      .sort()
      .at(-1);
    const due = new Set([...(await this.outdated(names)).keys(), ...names.filter((name) => name === lastCopied)]);
    if (due.size > OPEN_FILES_MAX) return false;
    for (const name of due) if (!(await this.open(name))) return false;
    this.mark = await readWholeFile(disk, markPath);
    const { mark } = await readMark(this.from);
    const base = this.from.select(names, "log").at(-1)?.numbers[0] ?? 0;
    this.followed = mark && { base, end: Math.max(base, mark.syncedPosition) };
    this.names = await this.list();
    return this.names.join() === names.join();
  }

  private async list(): Promise<string[]> {
    return (await this.from.disk.list(this.from.path)).filter(
      (name) => LOG_FILE.test(name) || name === INSTALLING_NAME,
    );
  }

  private async outdated(names: readonly string[]): Promise<Map<string, string>> {
    const stamps = await Promise.all(
      names.map(async (name) => [name, (await stampOf(join(this.from.path, name))) ?? ""] as const),
    );
    return new Map(stamps.filter(([name, stamp]) => stamp !== this.copied.get(name)));
  }

  private copy(name: string, source: DiskFile): Promise<void> {
    return withFile(this.to.disk, join(this.to.path, name), "replace", async (target: DiskFile): Promise<void> => {
      for (let offset = 0; ; offset += CHUNK_BYTES) {
        const bytes = await readRange(source, offset, CHUNK_BYTES);
        await target.write([bytes], offset);
        if (bytes.length < CHUNK_BYTES) return target.sync();
      }
    });
  }

  /**
   * Cuts the copy after its last complete append at or below `endMax`. The copy may have caught a write in the middle,
   * but only above the mark, because the mark was read first.
   */
  private async truncate(endMax: number): Promise<void> {
    const { to } = this;
    const last = to.select(this.names, "log").at(-1);
    const { mark } = await readMark(to);
    if (!last || !mark) return;
    const base = last.numbers[0]!;
    const range = { start: Math.max(base, mark.syncedPosition), end: base + (await to.disk.size(last.path)) };
    if (range.start >= range.end) return;
    const { end } = await new SegmentScanner(to, base).followAppends({ ...range, end: Math.min(range.end, endMax) });
    await withFile(to.disk, last.path, "durable", async (file: DiskFile): Promise<void> => {
      await file.truncate(end - base);
      await file.sync();
    });
  }
}
