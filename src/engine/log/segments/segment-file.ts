/** The segment file that is being written. It is created by its first write. */
import { BLOCK_BYTES, type DiskFile, isDiskFull, type Urgency } from "../disk/disk.js";
import type { ShardDirectory } from "../shard-directory.js";

/**
 * A sync that grows a file must also write the file system's journal. So a series of small writes puts zeros ahead of
 * itself, and those that follow change data only. Large writes would only double their bytes that way, and
 * just fill their last block.
 */
const SMALL_WRITE_BYTES = 32 * 1024;
const SMALL_WRITES_BEFORE_FILL = 8;
const FILL: Buffer = Buffer.alloc(256 * 1024);

export class SegmentFile {
  readonly path: string;
  private file: DiskFile | undefined;
  private nameSynced: boolean = false;
  /** No zeros lie at or past this offset. */
  private filledBytes: number = 0;
  private smallWriteCount: number = 0;

  constructor(
    private readonly directory: ShardDirectory,
    readonly base: number,
    private readonly segmentBytes: number,
  ) {
    this.path = directory.pathOf("log", base);
  }

  /** Writes and syncs `[start, end)`. If that `seals` the segment, the file ends there. */
  async write(
    chunks: readonly Uint8Array[],
    start: number,
    end: number,
    seals: boolean,
    urgency: Urgency,
  ): Promise<void> {
    const file = (this.file ??= await this.directory.disk.open(this.path, "durable", urgency));
    if (seals && this.filledBytes > end - this.base) await this.trim(start);
    const writing = this.writeFilled(file, chunks, start - this.base, seals ? 0 : this.planFill(start, end), urgency);
    if (this.nameSynced) return writing;
    for (const outcome of await Promise.allSettled([writing, this.directory.sync()])) {
      if (outcome.status === "rejected") throw outcome.reason;
    }
    this.nameSynced = true;
  }

  /** Drops the zeros that were laid past `end`. */
  async trim(end: number): Promise<void> {
    if (this.filledBytes > end - this.base) await this.cut(end);
  }

  /** Gives back the room that a failed write has taken past `end`. */
  async cut(end: number): Promise<void> {
    await this.file?.truncate(end - this.base);
    this.filledBytes = 0;
  }

  async close(): Promise<void> {
    await this.file?.close();
  }

  private async writeFilled(
    file: DiskFile,
    chunks: readonly Uint8Array[],
    offset: number,
    fillBytes: number,
    urgency: Urgency,
  ): Promise<void> {
    try {
      if (fillBytes > 0) return await file.write([...chunks, FILL.subarray(0, fillBytes)], offset, "deferrable");
    } catch (caught) {
      if (!isDiskFull(caught)) throw caught;
    }
    return file.write(chunks, offset, urgency);
  }

  /** How many zeros to lay after this write. */
  private planFill(start: number, end: number): number {
    const offset = end - this.base;
    let fillBytes = 0;
    if (end - start > SMALL_WRITE_BYTES) {
      this.smallWriteCount = 0;
      fillBytes = -offset & (BLOCK_BYTES - 1);
    } else if (++this.smallWriteCount >= SMALL_WRITES_BEFORE_FILL && offset > this.filledBytes) {
      fillBytes = Math.min(FILL.length, this.segmentBytes - offset);
    }
    if (fillBytes > 0) this.filledBytes = Math.max(this.filledBytes, offset + fillBytes);
    return fillBytes;
  }
}
