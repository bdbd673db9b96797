/**
 * The synced mark: the file `synced`, which says how far this replica has synced its log. Recovery uses it to tell
 * damage from a torn tail. It may lag behind the log, and is never ahead of it.
 */
import type { Clock, Timer } from "../../../common/util/clock.js";
import type { Logger } from "../../../common/util/logger.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import { decodeChecked, encodeChecked, type FileFormat } from "../disk/checked-file.js";
import { type DiskFile, readWholeFile, withFile } from "../disk/disk.js";
import { decodeFields, encodeFields } from "../disk/numbers.js";
import type { ShardDirectory } from "../shard-directory.js";
import { wrongShard } from "../disk/storage-errors.js";

const FORMAT: FileFormat = { kind: "synced-mark", version: 1 };
const FIELDS = [
  "shard",
  "sequence",
  "syncedPosition",
  "syncedBase",
  "lastEpoch",
  "removedEnd",
  "newestSnapshot",
  "olderSnapshot",
  "copying",
] as const;
/**
 * Two slots of a page each are overwritten in turn. A torn write leaves the other intact, and no free space is needed.
 */
const SLOT_BYTES = 4096;
const SLOT_COUNT = 2;
/** No segment is longer. A mark that says otherwise would have the log go on past a vast hole. */
const SEGMENT_SPAN_MAX = 2 ** 32;
const INTERVAL_MS = 100;

type StoredMark = Record<(typeof FIELDS)[number], number>;

/** What this replica's log is known to hold. `copying` is 1 while the log may hold another replica's write starts. */
export type Mark = Omit<StoredMark, "shard" | "sequence">;

export interface MarkReading {
  readonly mark: StoredMark | undefined;
  readonly intactSlotCount: number;
}

export async function readMark(directory: ShardDirectory): Promise<MarkReading> {
  const path = directory.markPath;
  const bytes = (await readWholeFile(directory.disk, path)) ?? Buffer.alloc(0);
  let mark: StoredMark | undefined;
  let intactSlotCount = 0;
  for (let slot = 0; slot < SLOT_COUNT; slot++) {
    const found = decodeFields(FIELDS, decodeChecked(bytes.subarray(slot * SLOT_BYTES), FORMAT, path));
    if (!found || found.syncedPosition - found.syncedBase > SEGMENT_SPAN_MAX) continue;
    if (found.shard !== directory.shard) throw wrongShard(path, found.shard, directory.shard);
    intactSlotCount++;
    if (!mark || found.sequence > mark.sequence) mark = found;
  }
  return { mark, intactSlotCount };
}

/** Sets both slots of a closed directory's mark. `sequence` is that of the mark which it replaces, or 0. */
export async function writeMark(directory: ShardDirectory, sequence: number, mark: Mark): Promise<void> {
  await withFile(directory.disk, directory.markPath, "durable", async (file: DiskFile): Promise<void> => {
    for (let slot = 1; slot <= SLOT_COUNT; slot++)
      await putSlot(file, { ...mark, shard: directory.shard, sequence: sequence + slot });
  });
  await directory.sync();
}

function putSlot(file: DiskFile, mark: StoredMark): Promise<void> {
  const slot = Buffer.alloc(SLOT_BYTES);
  encodeChecked(FORMAT, encodeFields(FIELDS, mark)).copy(slot);
  return file.write([slot], (mark.sequence % SLOT_COUNT) * SLOT_BYTES);
}

/** Keeps the mark file close behind the log, off the path of any reply. A failure only leaves it further behind. */
export class MarkWriter {
  private readonly turns: Semaphore = new Semaphore(1);
  private file: DiskFile | undefined;
  /** How many of the latest writes set `copying`. */
  private copyingWriteCount: number = 0;
  private writing: Promise<void> | undefined;
  private pause: Timer | undefined;
  private stale: boolean = false;
  private failing: boolean = false;
  private closed: boolean = false;

  constructor(
    private readonly directory: ShardDirectory,
    private readonly clock: Clock,
    private readonly logger: Logger,
    private sequence: number,
    private readonly current: () => Mark,
  ) {}

  /** The mark has changed. It is written now, or when the pause after the last write ends. */
  touch(): void {
    this.stale = true;
    if (this.writing || this.pause || this.closed) return;
    this.stale = false;
    this.writing = this.writeSlot().then((): void => {
      this.writing = undefined;
      if (this.closed) return;
      this.pause = this.clock.after(INTERVAL_MS, (): void => {
        this.pause = undefined;
        if (this.stale || this.failing) this.touch();
      });
    });
  }

  async writeAllSlots(): Promise<void> {
    for (let slot = 0; slot < SLOT_COUNT; slot++) await this.writeSlot();
  }

  /** For use while the current mark has `copying` set. Undefined if every slot says so already. */
  storeCopying(): Promise<void> | undefined {
    if (this.copyingWriteCount >= SLOT_COUNT) return undefined;
    return this.turns.run(async (): Promise<void> => {
      for (let slot = this.copyingWriteCount; slot < SLOT_COUNT; slot++) await this.writeCurrent();
    });
  }

  /** The mark of a clean stop is the end of the log. */
  async close(): Promise<void> {
    this.closed = true;
    this.pause?.cancel();
    await this.writing;
    if (this.file) await this.writeAllSlots();
    await this.file?.close().catch((): void => undefined);
  }

  private async writeSlot(): Promise<void> {
    try {
      await this.turns.run((): Promise<void> => this.writeCurrent());
      this.failing = false;
    } catch (err) {
      if (!this.failing)
        this.logger.warn({ err, file: this.directory.markPath }, "could not record the synced position");
      this.failing = true;
    }
  }

  private async writeCurrent(): Promise<void> {
    const { directory } = this;
    const mark = { ...this.current(), shard: directory.shard, sequence: this.sequence + 1 };
    if (!mark.copying) this.copyingWriteCount = 0;
    this.file ??= await directory.disk.open(directory.markPath, "durable");
    await putSlot(this.file, mark);
    // The file may be new, if it could not be made at the start.
    if (mark.copying && this.copyingWriteCount === 0) await directory.sync();
    this.sequence = mark.sequence;
    this.copyingWriteCount += mark.copying;
  }
}
