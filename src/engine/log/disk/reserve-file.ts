/**
 * The reserve: a file that only holds space, and empty files that only hold inodes. Sends stop well before a disk is
 * full, but another program may fill the rest. Without a reserve, not even the purge that would free the disk could be
 * written. It holds a base amount, plus what the open shards ask for through `reserveRoom`.
 */
import { randomBytes } from "node:crypto";
import { join } from "node:path";
import type { Clock, Timer } from "../../../common/util/clock.js";
import type { Logger } from "../../../common/util/logger.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import { type Disk, type DiskFile, isDiskFull, type OpenMode, type Urgency, withFile } from "./disk.js";
import { wrapDisk, wrapWrites } from "./wrapped-disk.js";

const RESERVE_NAME = "reserve";
const SPARE_FILES_NAME = "reserve-files";
const PROBE_NAME = "reserve.tmp";

/** The program that filled the disk may take what the reserve gives back, so it gives one piece at a time. */
const PIECE_BYTES = 128 * 1024;
/** For acknowledgements, a purge's records and other small writes. Room for snapshots comes on top. */
const BASE_BYTES = 32 * PIECE_BYTES;
/** The most that one refill writes. Writes that need room wait for it. */
const GROWTH_BYTES_MAX = 512 * PIECE_BYTES;
const SPARE_FILES = 16;
/** The base grows only into a disk with this many times its size free. */
const ROOM_FACTOR = 8;
const REFILL_INTERVAL_MS = 5000;
const PROBE_INTERVAL_MS = 500;
/** Index files, snapshot transfers and copies of torn tails are large, and a shard can go on without them. */
const DEFERRABLE_FILE = /\.(index|seed|torn)\.tmp$/;

/**
 * Writes through `plain`, and if the disk is full, again through `guarded`, one piece at a time. Repeating a large
 * write for each piece that the reserve gives would take time that grows with the square of its size.
 */
function retryingInPieces(plain: DiskFile, guarded: DiskFile): DiskFile {
  const write = async (chunks: readonly Uint8Array[], offset: number, urgency?: Urgency): Promise<void> => {
    try {
      return await plain.write(chunks, offset, urgency);
    } catch (caught) {
      if (!isDiskFull(caught)) throw caught;
    }
    for (const chunk of chunks) {
      for (let at = 0; at < chunk.length; at += PIECE_BYTES) {
        await guarded.write([chunk.subarray(at, at + PIECE_BYTES)], offset + at, urgency);
      }
      offset += chunk.length;
    }
  };
  return { ...guarded, write };
}

export class ReserveFile {
  /** Its essential writes take room from the reserve when they find no other. */
  readonly disk: Disk;
  private readonly path: string;
  private readonly spareFolder: string;
  private readonly turns: Semaphore = new Semaphore(1);
  private readonly needs: Set<() => number> = new Set();
  /** The reserve has given room since the disk became full, and that was logged. */
  private isGiving: boolean = false;
  /** A write has found no room, and no probe has found any since. Free space as reported ignores quotas. */
  private isFull: boolean = false;
  private timer: Timer | undefined;
  private closed: boolean = false;

  constructor(
    private readonly plain: Disk,
    private readonly directory: string,
    private readonly clock: Clock,
    private readonly logger: Logger,
  ) {
    this.path = join(directory, RESERVE_NAME);
    this.spareFolder = join(directory, SPARE_FILES_NAME);
    const create = <Result>(work: () => Promise<Result>, urgency: Urgency = "essential"): Promise<Result> =>
      this.withRoom(work, urgency, () => this.giveForNewFile());
    const open = async (path: string, mode: OpenMode, ofOpening?: Urgency): Promise<DiskFile> => {
      if (mode === "read") return plain.open(path, mode);
      const ofFile = DEFERRABLE_FILE.test(path) ? "deferrable" : undefined;
      const file = await create(() => plain.open(path, mode), ofFile ?? ofOpening);
      const guarded = wrapWrites(file, (write, urgency) =>
        this.withRoom(write, ofFile ?? urgency, () => this.givePiece()),
      );
      return mode === "replace" && !ofFile ? retryingInPieces(file, guarded) : guarded;
    };
    this.disk = wrapDisk(plain, {
      open,
      makeDirectory: (path) => create(() => plain.makeDirectory(path)),
      rename: (from, to) => create(() => plain.rename(from, to)),
      freeBytes: (path) => (this.isFull ? Promise.resolve(0) : plain.freeBytes(path)),
      reserveRoom: (neededBytes) => {
        this.needs.add(neededBytes);
        return () => void this.needs.delete(neededBytes);
      },
    });
  }

  /** Fills it as far as there is room, now and from then on. Never rejects. */
  async keepFilled(): Promise<void> {
    await this.turns
      .run(() => this.fill())
      .catch((err: unknown): void => this.logger.debug({ err, file: this.path }, "could not fill the reserve"));
    this.schedule();
  }

  close(): Promise<void> {
    this.closed = true;
    this.timer?.cancel();
    return this.turns.idle();
  }

  private schedule(): void {
    this.timer?.cancel();
    if (this.closed) return;
    this.timer = this.clock.after(this.isFull ? PROBE_INTERVAL_MS : REFILL_INTERVAL_MS, () => void this.keepFilled());
  }

  private withRoom<Result>(
    write: () => Promise<Result>,
    urgency: Urgency,
    give: () => Promise<boolean>,
  ): Promise<Result> {
    return write().catch(async (caught: unknown): Promise<Result> => {
      if (!isDiskFull(caught)) throw caught;
      if (!this.isFull) {
        this.isFull = true;
        this.schedule();
      }
      if (urgency === "deferrable" || !(await this.turns.run(give).catch((): boolean => false))) throw caught;
      return this.withRoom(write, urgency, give);
    });
  }

  private size(): Promise<number> {
    return this.plain.size(this.path).catch((): number => 0);
  }

  private spareFiles(): Promise<string[]> {
    return this.plain.list(this.spareFolder).catch((): string[] => []);
  }

  private truncate(sizeBytes: number): Promise<void> {
    return withFile(this.plain, this.path, "durable", (file: DiskFile) => file.truncate(sizeBytes));
  }

  private async givePiece(): Promise<boolean> {
    const sizeBytes = await this.size();
    if (sizeBytes === 0) return false;
    const leftBytes = Math.max(0, sizeBytes - PIECE_BYTES);
    await this.truncate(leftBytes);
    if (!this.isGiving)
      this.logger.warn({ file: this.path, leftBytes }, "the disk is full: taking room from the reserve");
    this.isGiving = true;
    return true;
  }

  /** The error does not say whether a new file lacks an inode or a block for its name, so this gives both. */
  private async giveForNewFile(): Promise<boolean> {
    const [name] = await this.spareFiles();
    if (name !== undefined) await this.plain.remove(join(this.spareFolder, name));
    return (await this.givePiece()) || name !== undefined;
  }

  private async fill(): Promise<void> {
    const [sizeBytes, spares] = await Promise.all([this.size(), this.spareFiles()]);
    const neededBytes = [...this.needs].reduce((sum, need) => sum + need(), 0);
    const freeBytes = await this.plain.freeBytes(this.directory);
    const baseBytes = Math.min(BASE_BYTES, freeBytes / ROOM_FACTOR);
    await this.writeFiller(this.path, sizeBytes, Math.min(baseBytes + neededBytes, (freeBytes + sizeBytes) / 2));
    // A shard that is reopening asks for nothing, so the reserve shrinks only while the disk has plenty of room.
    const fullBytes = BASE_BYTES + neededBytes;
    if (sizeBytes > 2 * fullBytes && freeBytes > 2 * sizeBytes) await this.truncate(Math.ceil(fullBytes));
    if (spares.length < SPARE_FILES) await this.addSpareFiles(spares);
    if (!this.isFull) return;
    const probe = join(this.directory, PROBE_NAME);
    await this.writeFiller(probe, 0, baseBytes).finally(() => this.plain.remove(probe));
    this.isFull = this.isGiving = false;
  }

  private async writeFiller(path: string, sizeBytes: number, wantedBytes: number): Promise<void> {
    const count = Math.floor(Math.min(wantedBytes - sizeBytes, GROWTH_BYTES_MAX) / PIECE_BYTES);
    if (count <= 0) return;
    // A file system that compresses would keep no room for zeros.
    const pieces = new Array<Buffer>(count).fill(randomBytes(PIECE_BYTES));
    await withFile(this.plain, path, "durable", (file: DiskFile) => file.write(pieces, sizeBytes));
  }

  private async addSpareFiles(present: readonly string[]): Promise<void> {
    const freeFiles = await this.plain.freeFiles(this.directory);
    // What is left must be enough for sends to resume (see space-watch.ts).
    if (freeFiles === Infinity || freeFiles < 3 * SPARE_FILES) return;
    await this.plain.makeDirectory(this.spareFolder);
    const absent = Array.from({ length: SPARE_FILES }, (_, index) => String(index)).filter(
      (name) => !present.includes(name),
    );
    for (const name of absent) await withFile(this.plain, join(this.spareFolder, name), "replace", async () => {});
  }
}
