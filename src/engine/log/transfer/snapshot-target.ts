/**
 * The follower's side of a snapshot transfer. The new files get temporary names, and the old log is untouched until
 * `install`, which keeps the segments that the sender left out. Any failure ends the transfer and frees its space.
 */
import { basename, join } from "node:path";
import { GantryError } from "../../../common/model/errors.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import { type DiskFile, readWholeFile } from "../disk/disk.js";
import { checkSegmentHeader, UNIT_BYTES } from "../segments/fragments.js";
import type { SnapshotTarget } from "./log-transfer.js";
import type { LogStoreOptions } from "../log-store.js";
import { readMark } from "../segments/mark-file.js";
import { RangeSet } from "../../../common/util/range-set.js";
import type { Range } from "../../../common/util/ranges.js";
import { ShardDirectory } from "../shard-directory.js";
import { readSnapshot } from "../snapshots/snapshot-file.js";
import { explainDiskError, storeClosed } from "../disk/storage-errors.js";
import { emptyLog, finishInstalling, installLog, STAGED_SUFFIX } from "./installing.js";
import { findKeptFiles } from "./kept-files.js";
import { salvageSegment } from "./salvage.js";
import {
  decodeSnapshotChunk,
  FINISH,
  HEAD,
  KEPT,
  REMOVED,
  type SnapshotChunk,
  SEGMENT,
  SNAPSHOT,
} from "./snapshot-chunk.js";

/** Lengths in snapshots and distances in segments take 32 bits. */
const FILE_BYTES_MAX = 2 ** 32;
/** The snapshot is stored twice, because with segments removed a damaged one cannot be rebuilt from the log. */
const OLDER_SNAPSHOT = 1;
const NEWEST_SNAPSHOT = 2;

export type SnapshotTargetOptions = Pick<LogStoreOptions, "disk" | "directory" | "shard">;

/**
 * Only one may be open for a directory. The directory's store may stay open until `install`, but must not be reopened.
 */
export async function openSnapshotTarget(options: SnapshotTargetOptions): Promise<SnapshotTarget> {
  const directory = new ShardDirectory(options.disk, options.directory, options.shard);
  try {
    await directory.disk.makeDirectory(directory.path);
    // Refuses a directory of another shard or format version.
    await readMark(directory);
    await finishInstalling(directory);
    await removeStaged(directory);
  } catch (caught) {
    throw explainDiskError(caught, directory.path);
  }
  return new StagedTransfer(directory);
}

async function removeStaged({ disk, path }: ShardDirectory): Promise<void> {
  for (const name of await disk.list(path)) {
    if (/^\d{16}/.test(name) && name.endsWith(STAGED_SUFFIX)) await disk.remove(join(path, name));
  }
}

interface StagedFile {
  /** Its name once it is installed. */
  readonly path: string;
  byteLength: number;
}

/**
 * Receives a snapshot transfer. Its files get temporary names beside the old log, which is untouched until `install`.
 * Every chunk comes from the network, so its order and its place are checked.
 */
class StagedTransfer implements SnapshotTarget {
  private readonly turns: Semaphore = new Semaphore(1);
  private readonly staged: StagedFile[] = [];
  /** The last of `staged`, while it is being written. */
  private file: DiskFile | undefined;
  private chunkCount: number = 0;
  private lastPart: number = 0;
  /** The new log's last segment. */
  private tail: Range = { start: 0, end: 0 };
  /** Segments and removed ranges come in order, and have reached this. */
  private reached: number = 0;
  private readonly removed: RangeSet = new RangeSet();
  private readonly kept: RangeSet = new RangeSet();
  /** The old log's files that stay. Undefined until they have been found. */
  private keptPaths: string[] | undefined;
  private lastEpoch: number = 0;
  /** Why no more can be written or installed. */
  private ended: { readonly error: unknown } | undefined;

  constructor(private readonly directory: ShardDirectory) {}

  get endPosition(): number {
    return this.tail.end;
  }

  write(bytes: Buffer): Promise<void> {
    return this.step(async (): Promise<void> => {
      const { path, shard } = this.directory;
      const chunk = decodeSnapshotChunk(bytes, path);
      this.demand(chunk !== undefined, "a chunk fails its check");
      this.demand(chunk.shard === shard, `it is of shard ${chunk.shard}`);
      const inOrder = chunk.number === this.chunkCount && (chunk.part === HEAD) === (chunk.number === 0);
      this.demand(inOrder && this.lastPart !== FINISH, "a chunk is missing or out of order");
      await this.take(chunk);
      this.chunkCount++;
      this.lastPart = chunk.part;
    });
  }

  salvage(sharedEnd: number): Promise<void> {
    return this.step(async (): Promise<void> => {
      const { directory, staged } = this;
      const { disk } = directory;
      const end = Math.min(sharedEnd, this.tail.end);
      await this.keep(sharedEnd);
      const byPath = new Map(staged.map((file: StagedFile) => [file.path, file]));
      for (const { path, numbers } of directory.select(await disk.list(directory.path), "log")) {
        const start = numbers[0]!;
        if (start >= end || this.removed.has(start) || this.kept.has(start)) continue;
        await salvageSegment(directory, { start, end }, path + STAGED_SUFFIX);
        const byteLength = await disk.size(path + STAGED_SUFFIX);
        const file = byPath.get(path);
        if (file) file.byteLength = Math.max(file.byteLength, byteLength);
        else staged.push({ path, byteLength });
      }
    });
  }

  install(): Promise<void> {
    return this.step(async (): Promise<void> => {
      const { directory, staged } = this;
      const { disk } = directory;
      this.demand(this.chunkCount === 0 || this.lastPart === FINISH, "its last chunks are missing");
      for (const { path, byteLength } of staged) {
        this.demand((await disk.size(path + STAGED_SUFFIX)) === byteLength, "one of its files has changed");
      }
      this.demand(this.kept.isEmpty || this.keptPaths !== undefined, "it leaves out segments that nobody asked it to");
      // From here on the staged files may be part of a plan, so a failure leaves them to the next start.
      this.ended = { error: storeClosed() };
      if (staged.length === 0) return emptyLog(directory);
      const paths = [...staged.map(({ path }: StagedFile): string => path), ...(this.keptPaths ?? [])];
      await installLog(directory, {
        names: paths.map((path: string): string => basename(path)),
        mark: {
          syncedPosition: this.tail.end,
          syncedBase: this.tail.start,
          lastEpoch: this.lastEpoch,
          removedEnd: this.removed.end,
          newestSnapshot: NEWEST_SNAPSHOT,
          olderSnapshot: OLDER_SNAPSHOT,
          copying: 0,
        },
      });
    });
  }

  /** Never rejects: the next transfer or start deletes what is left over. */
  abandon(): Promise<void> {
    return this.turns.run((): Promise<void> => this.giveUp(storeClosed()));
  }

  private async keep(sharedEnd: number): Promise<void> {
    if (this.kept.isEmpty) return;
    const found = await findKeptFiles(this.directory, this.kept, this.removed);
    this.demand(this.kept.end <= sharedEnd && found !== undefined, "it leaves out bytes that this replica lacks");
    for (const range of found.removed) await this.stageRemoval(range);
    await this.endFile();
    this.keptPaths = found.paths;
  }

  private stageRemoval({ start, end }: Range): Promise<void> {
    this.removed.add(start, end);
    return this.startFile(this.directory.pathOf("removed", start, end));
  }

  /** Any failure ends the transfer, and gives its space back. */
  private step(work: () => Promise<void>): Promise<void> {
    return this.turns.run(async (): Promise<void> => {
      if (this.ended) throw this.ended.error;
      try {
        await work();
      } catch (caught) {
        const error = explainDiskError(caught, this.directory.path);
        await this.giveUp(error);
        throw error;
      }
    });
  }

  private async giveUp(error: unknown): Promise<void> {
    if (this.ended) return;
    this.ended = { error };
    await this.file?.close().catch((): void => undefined);
    await removeStaged(this.directory).catch((): void => undefined);
  }

  private async take({ part, start, end, data }: SnapshotChunk): Promise<void> {
    const { directory, tail } = this;
    const current = this.staged.at(-1);
    const misplaced = "a chunk lies outside its place";
    switch (part) {
      case HEAD:
        this.demand(start % UNIT_BYTES === 0 && start <= end, misplaced);
        this.tail = { start, end };
        return this.startFile(directory.pathOf("snapshot", NEWEST_SNAPSHOT));
      case SNAPSHOT:
        this.demand(
          this.lastPart <= SNAPSHOT && start === current!.byteLength && start + data.length <= end,
          misplaced,
        );
        return this.extendFile(data);
      case KEPT:
      case REMOVED:
        this.demand(start % UNIT_BYTES === 0 && end % UNIT_BYTES === 0, misplaced);
        this.demand(this.reached <= start && start < end && end <= tail.start, misplaced);
        this.reached = end;
        return part === KEPT ? this.kept.add(start, end) : this.stageRemoval({ start, end });
      case SEGMENT: {
        const path = directory.pathOf("log", start);
        const offset = path === current!.path ? current!.byteLength : 0;
        this.demand(start % UNIT_BYTES === 0 && this.reached <= start + offset && data.length > 0, misplaced);
        this.demand(
          end === start + offset + data.length && end <= (start === tail.start ? tail.end : tail.start),
          misplaced,
        );
        this.reached = end;
        if (offset === 0) {
          // A damaged header is copied as it is. One of another shard or version would keep the store from opening.
          checkSegmentHeader(data, directory, start);
          await this.startFile(path);
        }
        return this.extendFile(data);
      }
      default:
        this.demand(part === FINISH, "a chunk is of an unknown kind");
        return this.finish();
    }
  }

  private async finish(): Promise<void> {
    const { directory } = this;
    const path = this.staged[0]!.path + STAGED_SUFFIX;
    await this.startFile(directory.pathOf("snapshot", OLDER_SNAPSHOT));
    const snapshot = await readSnapshot(directory, path);
    const bytes = await readWholeFile(directory.disk, path);
    this.demand(bytes !== undefined && snapshot?.position === this.tail.end, "its snapshot fails its check");
    this.lastEpoch = snapshot.epochs.at(-1)?.epoch ?? 0;
    await this.extendFile(bytes);
    await this.endFile();
  }

  private async startFile(path: string): Promise<void> {
    await this.endFile();
    this.file = await this.directory.disk.open(path + STAGED_SUFFIX, "replace");
    this.staged.push({ path, byteLength: 0 });
  }

  private async extendFile(data: Buffer): Promise<void> {
    const current = this.staged.at(-1)!;
    this.demand(current.byteLength + data.length <= FILE_BYTES_MAX, "one of its files is too large");
    await this.file!.write([data], current.byteLength);
    current.byteLength += data.length;
  }

  private async endFile(): Promise<void> {
    await this.file?.sync();
    const { file } = this;
    this.file = undefined;
    await file?.close();
  }

  private demand(condition: boolean, problem: string): asserts condition {
    if (condition) return;
    throw new GantryError(
      "DATA_DAMAGED",
      `The snapshot transfer for shard ${this.directory.shard} is unusable: ${problem}.`,
      {
        hint: "The log here is unchanged. If it happens again, check the network and run `gantry verify` on the sender.",
      },
    );
  }
}
