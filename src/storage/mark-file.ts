import type { Clock, Timer } from "../model/clock.js";
import type { Logger } from "../model/logger.js";
import { decodeChecked, encodeChecked, type FileFormat } from "./checked-file.js";
import { type DiskFile, readWholeFile } from "./disk.js";
import { decodeFields, encodeFields } from "./numbers.js";
import type { ShardDirectory } from "./shard-directory.js";
import { wrongShard } from "./storage-errors.js";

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
/** Two slots, a page each, are overwritten in turn: a torn write spares one, and a full disk is no obstacle. */
const SLOT_BYTES = 4096;
const SLOT_COUNT = 2;
const INTERVAL_MS = 100;

type StoredMark = Record<(typeof FIELDS)[number], number>;

/** What this copy of the log is known to hold. It may lag, and is never ahead. Replicas do not share it. */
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
    if (!found) continue;
    if (found.shard !== directory.shard) throw wrongShard(path, found.shard, directory.shard);
    intactSlotCount++;
    if (!mark || found.sequence > mark.sequence) mark = found;
  }
  return { mark, intactSlotCount };
}

/** Keeps the mark file close behind the log, off the path of any reply. A failure only leaves it further behind. */
export class MarkWriter {
  private file: DiskFile | undefined;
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

  /** The mark of a clean stop is the end of the log. */
  async close(): Promise<void> {
    this.closed = true;
    this.pause?.cancel();
    await this.writing;
    if (this.file) await this.writeAllSlots();
    await this.file?.close().catch((): void => undefined);
  }

  private async writeSlot(): Promise<void> {
    const { directory } = this;
    const sequence = this.sequence + 1;
    const slot = Buffer.alloc(SLOT_BYTES);
    encodeChecked(FORMAT, encodeFields(FIELDS, { ...this.current(), shard: directory.shard, sequence })).copy(slot);
    try {
      this.file ??= await directory.disk.open(directory.markPath, "durable");
      await this.file.write([slot], (sequence % SLOT_COUNT) * SLOT_BYTES);
      this.sequence = sequence;
      this.failing = false;
    } catch (err) {
      if (!this.failing) this.logger.warn({ err, file: directory.markPath }, "could not record the synced position");
      this.failing = true;
    }
  }
}
