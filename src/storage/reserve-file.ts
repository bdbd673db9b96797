import { randomBytes } from "node:crypto";
import { join } from "node:path";
import type { Clock, Timer } from "../model/clock.js";
import type { Logger } from "../model/logger.js";
import { Semaphore } from "../model/semaphore.js";
import { type Disk, type DiskFile, isDiskFull, type OpenMode, withFile } from "./disk.js";
import { wrapDisk, wrapWrites } from "./wrapped-disk.js";

const RESERVE_NAME = "reserve";

/** Whatever filled the disk may take what is given back, so that goes a piece at a time. */
const PIECE_BYTES = 128 * 1024;
const RESERVE_BYTES = 32 * PIECE_BYTES;
/** It grows only into a disk with this many times its size free. */
const ROOM_FACTOR = 8;
const REFILL_INTERVAL_MS = 5000;

/**
 * A file that only holds space. Sends stop well before a disk is full, but another program may fill the rest, and then
 * not even the purge that would free it could be written.
 */
export class ReserveFile {
  /** Its writes take room from the reserve when they find no other. */
  readonly disk: Disk;
  private readonly path: string;
  private readonly turns: Semaphore = new Semaphore(1);
  private timer: Timer | undefined;
  private closed: boolean = false;

  constructor(
    private readonly plain: Disk,
    private readonly directory: string,
    private readonly clock: Clock,
    private readonly logger: Logger,
  ) {
    this.path = join(directory, RESERVE_NAME);
    const open = async (path: string, mode: OpenMode): Promise<DiskFile> => {
      if (mode === "read") return plain.open(path, mode);
      const file = await this.withRoom(() => plain.open(path, mode));
      return wrapWrites(file, (write: () => Promise<void>) => this.withRoom(write));
    };
    this.disk = wrapDisk(plain, {
      open,
      makeDirectory: (path: string) => this.withRoom(() => plain.makeDirectory(path)),
    });
  }

  /** Fills it as far as there is room, now and from then on. Never rejects. */
  async keepFilled(): Promise<void> {
    await this.turns
      .run(() => this.fill())
      .catch((err: unknown): void => this.logger.debug({ err, file: this.path }, "could not fill the reserve"));
    if (!this.closed) this.timer = this.clock.after(REFILL_INTERVAL_MS, (): void => void this.keepFilled());
  }

  close(): Promise<void> {
    this.closed = true;
    this.timer?.cancel();
    return this.turns.idle();
  }

  private withRoom<Result>(write: () => Promise<Result>): Promise<Result> {
    return write().catch(async (caught: unknown): Promise<Result> => {
      if (!isDiskFull(caught) || !(await this.turns.run(() => this.givePiece()).catch((): boolean => false)))
        throw caught;
      return this.withRoom(write);
    });
  }

  private size(): Promise<number> {
    return this.plain.size(this.path).catch((): number => 0);
  }

  private async givePiece(): Promise<boolean> {
    const sizeBytes = await this.size();
    if (sizeBytes === 0) return false;
    const leftBytes = Math.max(0, sizeBytes - PIECE_BYTES);
    await withFile(this.plain, this.path, "durable", (file: DiskFile) => file.truncate(leftBytes));
    this.logger.warn({ file: this.path, leftBytes }, "the disk is full: taking room from the reserve");
    return true;
  }

  private async fill(): Promise<void> {
    const sizeBytes = await this.size();
    if (sizeBytes >= RESERVE_BYTES) return;
    const wantedBytes = Math.min(RESERVE_BYTES, (await this.plain.freeBytes(this.directory)) / ROOM_FACTOR);
    const count = Math.floor((wantedBytes - sizeBytes) / PIECE_BYTES);
    if (count <= 0) return;
    // A file system that compresses would keep no room for zeros.
    const pieces = new Array<Buffer>(count).fill(randomBytes(PIECE_BYTES));
    await withFile(this.plain, this.path, "durable", (file: DiskFile) => file.write(pieces, sizeBytes));
  }
}
