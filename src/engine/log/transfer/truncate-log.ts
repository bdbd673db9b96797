/**
 * Removes the end of a log that differs from its leader's. A crash at any step leaves a prefix of the old log that
 * holds everything below the cut.
 */
import { invariant } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import { type DiskFile, withFile } from "../disk/disk.js";
import { UNIT_BYTES } from "../segments/fragments.js";
import type { LogStoreOptions } from "../log-store.js";
import { writeMark } from "../segments/mark-file.js";
import type { Range } from "../../../common/util/ranges.js";
import { SegmentScanner } from "../segments/segment-scanner.js";
import { type NumberedFile, ShardDirectory } from "../shard-directory.js";
import { explainDiskError } from "../disk/storage-errors.js";
import { type DirectoryContents, inspectDirectory } from "../inspect-directory.js";
import { keepAside, recoverTail } from "../segments/tail-recovery.js";
import { endsAppend } from "./fragment-cursor.js";
import { type Fragment, intactFragments } from "./repairer.js";

const KEPT_BYTES_MAX = 16 * 1024 * 1024;

export type TruncateOptions = Pick<LogStoreOptions, "disk" | "logger" | "directory" | "shard" | "indexerVersion">;

/**
 * Ends a closed directory's log at `position`, where an append or a seal ended, at or above every snapshot. A crash
 * leaves a prefix of the old log that is no shorter. Once this resolves, nothing that was cut comes back.
 */
export async function truncateLog(options: TruncateOptions, position: number): Promise<void> {
  const directory = new ShardDirectory(options.disk, options.directory, options.shard);
  try {
    await cut(directory, await inspectDirectory(directory, options.indexerVersion), position, options.logger);
  } catch (caught) {
    throw explainDiskError(caught, directory.path);
  }
}

async function cut(
  directory: ShardDirectory,
  contents: DirectoryContents,
  position: number,
  logger: Logger,
): Promise<void> {
  const { disk } = directory;
  const { names, snapshots, removedEnd, tail } = contents;
  const committed = Math.max(snapshots.newest?.position ?? 0, removedEnd);
  invariant(Number.isInteger(position) && position >= committed, "a cut below a snapshot", { position, committed });
  const base = contents.sealed.find((segment: Range): boolean => segment.end > position)?.start ?? tail.base;
  const lastEpoch = await epochEndingAt(directory, base, position);
  // From here on all of the log is synced, so the write starts in it hold, whichever replica wrote them.
  await directory.sync();
  const { end } = await recoverTail(directory, tail, logger);
  if (position >= end) return;

  const files = directory.select(names, "log").filter(({ numbers }: NumberedFile): boolean => numbers[0]! >= base);
  const keptIn = await keepAside(directory, position, await readCut(directory, files, position));
  // First remove all evidence that the log is longer, or a crash would make the cut look like damage.
  for (const { path, numbers } of directory.select(names, "index")) if (numbers[1]! > position) await disk.remove(path);
  await writeMark(directory, contents.mark?.sequence ?? 0, {
    syncedPosition: position,
    syncedBase: base,
    lastEpoch,
    removedEnd,
    newestSnapshot: snapshots.kept[0]?.sequence ?? 0,
    olderSnapshot: snapshots.kept[1]?.sequence ?? 0,
    copying: 0,
  });
  for (const { path, numbers } of files.reverse()) {
    if (numbers[0]! >= position) {
      await disk.remove(path);
      // One at a time and from the end, so that a crash leaves no hole.
      await directory.sync();
    } else if ((await disk.size(path)) > position - base) {
      await withFile(disk, path, "durable", async (file: DiskFile): Promise<void> => {
        await file.truncate(position - base);
        await file.sync();
      });
    }
  }
  logger.warn({ start: position, end, directory: directory.path, keptIn }, "cut a tail that the leader does not have");
}

/**
 * The epoch of the append that ends at `position`, or 0 if the segment does not show it. Refuses a position inside an
 * append.
 */
async function epochEndingAt(directory: ShardDirectory, base: number, position: number): Promise<number> {
  if (position === base) return 0;
  const start = position - 1 - ((position - 1) % UNIT_BYTES);
  for await (const window of new SegmentScanner(directory, base).windows({ start, end: start + UNIT_BYTES })) {
    const last = intactFragments(directory, base, window).find((found: Fragment): boolean => found.end >= position);
    if (!last || last.start >= position) break;
    invariant(last.end === position && endsAppend(last.flags), "a cut inside an append", { position });
    return last.epoch;
  }
  return 0;
}

async function readCut(directory: ShardDirectory, files: readonly NumberedFile[], position: number): Promise<Buffer> {
  const parts: Buffer[] = [];
  for (const { numbers } of files) {
    const range = { start: Math.max(position, numbers[0]!), end: position + KEPT_BYTES_MAX };
    for await (const { bytes } of new SegmentScanner(directory, numbers[0]!).windows(range)) parts.push(bytes);
  }
  return Buffer.concat(parts);
}
