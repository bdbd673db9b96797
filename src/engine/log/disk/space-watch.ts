/** Decides when to refuse new messages. It keeps headroom free for acknowledgements, snapshots and compaction. */
import type { GantryError } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import type { ShardDirectory } from "../shard-directory.js";
import { diskFull, formatMebibytes } from "./storage-errors.js";

const HEADROOM_BYTES_MIN = 256 * 1024;
const HEADROOM_BYTES_MAX = 64 * 1024 * 1024;
/** Inodes for the snapshots and the new segment that it takes to free old ones. */
const HEADROOM_FILES = 16;

export interface LogExtent {
  endPosition(): number;
  syncedPosition(): number;
  /** What the log's files hold. */
  storedBytes(): number;
  /** The last write found the disk full. */
  stalled(): boolean;
  /** A measurement has found that a shortage has begun or ended. */
  changed(): void;
}

export class SpaceWatch {
  /** Only sealed segments can be freed, so on a small disk they are sealed early. */
  segmentBytesMax: number = Infinity;
  /** The position at which the log would fill the disk, as of the last measurement. */
  private fullAt: number = Infinity;
  private measureAgainAt: number = Infinity;
  private headroomBytes: number = 0;
  private freeFiles: number = Infinity;
  /** Whether there was a shortage at the last measurement. */
  private wasShort: boolean = false;
  private measuring: Promise<void> | undefined;
  private error: GantryError | undefined;

  constructor(
    private readonly directory: ShardDirectory,
    private readonly segmentBytes: number,
    private readonly logger: Logger,
    private readonly log: LogExtent,
  ) {}

  get freeBytes(): number {
    return this.fullAt - this.log.endPosition();
  }

  /** Free bytes beyond the headroom. */
  get spareBytes(): number {
    return this.freeBytes - this.headroomBytes;
  }

  get shortage(): GantryError | undefined {
    // It takes a little more to end a shortage than to start one, so that it does not flap.
    const slack = this.error ? 1 / 4 : 0;
    const lacksFiles = this.freeFiles < HEADROOM_FILES * (1 + slack);
    const short = this.log.stalled() || lacksFiles || this.spareBytes < this.headroomBytes * slack;
    if (short === (this.error !== undefined)) return this.error;
    const fields = { directory: this.directory.path, logBytes: this.log.storedBytes() };
    if (short) this.logger.warn(fields, "the disk is nearly full: refusing new messages");
    else this.logger.info(fields, "the disk has room again");
    const detail = lacksFiles
      ? ": it has run out of inodes for new files"
      : `: this shard's log takes ${formatMebibytes(fields.logBytes)} of it`;
    this.error = short ? diskFull(this.directory.path, detail) : undefined;
    return this.error;
  }

  /** Measures more often as the room shrinks, since others write to the disk too. */
  appended(endPosition: number): void {
    if (endPosition >= this.measureAgainAt) void this.measure();
  }

  /** Never rejects. */
  measure(): Promise<void> {
    return (this.measuring ??= this.readFreeSpace().finally((): void => {
      this.measuring = undefined;
      if (this.wasShort === (this.shortage !== undefined)) return;
      this.wasShort = !this.wasShort;
      this.log.changed();
    }));
  }

  private async readFreeSpace(): Promise<void> {
    const { directory, log } = this;
    const written = log.syncedPosition();
    try {
      const freeBytes = await directory.disk.freeBytes(directory.path);
      this.freeFiles = await directory.disk.freeFiles(directory.path);
      const shareBytes = (freeBytes + log.storedBytes()) / 8;
      this.headroomBytes = Math.max(
        HEADROOM_BYTES_MIN,
        Math.min(2 * this.segmentBytes, shareBytes, HEADROOM_BYTES_MAX),
      );
      this.segmentBytesMax = Math.max(HEADROOM_BYTES_MIN, shareBytes / 2);
      this.fullAt = written + freeBytes;
      this.measureAgainAt = log.endPosition() + Math.max(this.spareBytes, this.headroomBytes) / 8;
    } catch (err) {
      this.logger.debug({ err, directory: directory.path }, "could not measure free space");
      this.fullAt = this.measureAgainAt = this.freeFiles = Infinity;
    }
  }
}
