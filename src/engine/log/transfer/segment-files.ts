/** The synced bytes of an open store, as they lie in its files. */
import { Semaphore } from "../../../common/util/semaphore.js";
import type { DamageList } from "../segments/damage-list.js";
import { type DiskFile, isAbsent, withFile } from "../disk/disk.js";
import type { FileCache } from "../disk/file-cache.js";
import { FRAGMENT_HEADER_BYTES, SEGMENT_HEADER_BYTES } from "../segments/fragments.js";
import type { Damage } from "../log-store.js";
import type { LogWriter } from "../segments/log-writer.js";
import { overlap, type Range } from "../../../common/util/ranges.js";
import { SegmentScanner, type Window } from "../segments/segment-scanner.js";
import type { SegmentTable } from "../segments/segment-table.js";
import type { ShardDirectory } from "../shard-directory.js";
import { explainDiskError, storeClosed } from "../disk/storage-errors.js";

/** Small, since every call that arrives meanwhile waits for it. */
const CHECK_WINDOW_BYTES = 128 * 1024;
/** Opening a segment and checking its header costs about as much as checking this many bytes. */
const OPENING_COST_BYTES = 512 * 1024;

/** The synced part of a segment. Where files are missing, this range may span several segments. */
export interface SyncedSegment extends Range {
  readonly sealed: boolean;
}

export class SegmentFiles {
  private readonly patches: Semaphore = new Semaphore(1);
  private closed: boolean = false;

  constructor(
    readonly directory: ShardDirectory,
    private readonly files: FileCache,
    readonly table: Pick<SegmentTable, "find" | "removed">,
    private readonly writer: Pick<LogWriter, "openBase" | "syncedPosition">,
    private readonly damage: DamageList,
  ) {}

  get syncedPosition(): number {
    return this.writer.syncedPosition;
  }

  /** For a position that has not been removed. */
  segmentAt(position: number): SyncedSegment {
    const { start, end } = this.table.find(position) ?? { start: this.writer.openBase, end: Infinity };
    return { start, end: Math.min(end, this.syncedPosition), sealed: end <= this.syncedPosition };
  }

  /** In a new buffer, which is short if the file is short or missing. */
  async read(base: number, { start, end }: Range, bytes: Buffer = Buffer.allocUnsafe(end - start)): Promise<Buffer> {
    const path = this.directory.pathOf("log", base);
    try {
      return bytes.subarray(0, await this.files.read(path, bytes, start - base));
    } catch (caught) {
      if (!isAbsent(caught)) throw explainDiskError(caught, path);
      return bytes.subarray(0, 0);
    }
  }

  /** Writes and syncs each patch in turn. */
  patch(base: number, patches: readonly Window[]): Promise<void> {
    const { directory } = this;
    const path = directory.pathOf("log", base);
    return this.patches.run(async (): Promise<void> => {
      if (this.closed) throw storeClosed();
      if (patches.length === 0 || this.table.removed.has(base)) return;
      try {
        await withFile(directory.disk, path, "durable", async (file: DiskFile): Promise<void> => {
          for (const { bytes, position } of patches) await file.write([bytes], position - base);
        });
        await directory.sync();
      } catch (caught) {
        throw explainDiskError(caught, path);
      } finally {
        this.files.evict(path);
      }
    });
  }

  /** After a failed check in `suspect`: reports the segment's damage, and says whether any of it lies there. */
  async confirmDamage(segment: Range, suspect: Range): Promise<boolean> {
    const isKnown = (): boolean => this.damage.all.some((damage: Damage): boolean => overlap(damage, suspect));
    if (isKnown()) return true;
    for (const steps = this.check(segment); !(await steps.next()).done;);
    return isKnown();
  }

  /**
   * Reports the damage in a segment's synced part. Yields what each step has cost, in bytes read. The costs add up to
   * about `costBytesMin` at least.
   */
  async *check(segment: Range, costBytesMin: number = 0): AsyncGenerator<number> {
    const { start } = segment;
    if (segment.end <= start || this.table.removed.has(start)) return;
    const scanner = new SegmentScanner(this.directory, start, CHECK_WINDOW_BYTES);
    const report = (damage: Damage): void => {
      if (this.closed) throw storeClosed();
      if (!this.table.removed.has(start)) this.damage.add(damage);
    };
    try {
      if (!(await scanner.hasIntactHeader())) report({ start, end: start + SEGMENT_HEADER_BYTES, file: scanner.path });
      for await (const batch of scanner.records(segment)) {
        for (const item of batch) if (!("record" in item)) report(item);
        yield batch.reduce(
          (bytes: number, item): number => bytes + ("record" in item ? item.record.length + FRAGMENT_HEADER_BYTES : 0),
          0,
        );
      }
      yield Math.max(OPENING_COST_BYTES, costBytesMin - (segment.end - start));
    } catch (caught) {
      throw explainDiskError(caught, scanner.path);
    }
  }

  /** Once this resolves, no patch is written any more. */
  close(): Promise<void> {
    this.closed = true;
    return this.patches.idle();
  }
}
