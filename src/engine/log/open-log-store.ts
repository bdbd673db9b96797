import { invariant } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import { finishInstalling } from "./transfer/installing.js";
import { FileLogStore } from "./file-log-store.js";
import { UNIT_BYTES } from "./segments/fragments.js";
import type { LogTransfer } from "./transfer/log-transfer.js";
import type { LogStoreOptions } from "./log-store.js";
import { ShardDirectory } from "./shard-directory.js";
import { explainDiskError } from "./disk/storage-errors.js";
import { missingStateError, type DirectoryContents, inspectDirectory } from "./inspect-directory.js";
import { recoverTail } from "./segments/tail-recovery.js";

const SEGMENT_BYTES_MIN: number = UNIT_BYTES;
/** A fragment's distance from the start of its write must fit in 32 bits. */
const SEGMENT_BYTES_MAX: number = 2 ** 31;

/** Opens a shard's directory, or creates it: recovers the log, restores the snapshot and replays what follows it. */
export async function openLogStore(options: LogStoreOptions): Promise<LogTransfer> {
  const { disk, logger, segmentBytes } = options;
  invariant(segmentBytes >= SEGMENT_BYTES_MIN && segmentBytes <= SEGMENT_BYTES_MAX, "segment size", { segmentBytes });
  const directory = new ShardDirectory(disk, options.directory, options.shard);
  let store: FileLogStore | undefined;
  try {
    await disk.makeDirectory(directory.path);
    await finishInstalling(directory);
    const contents = await inspectDirectory(directory, options.indexerVersion);
    const refusal = missingStateError(directory, contents);
    if (refusal) throw refusal;
    reportLosses(directory, contents, logger);
    // A killed process may have left directory entries that are not durable yet, and recovery relies on them.
    await directory.sync();
    for (const path of [...contents.leftovers, ...contents.indexFiles.obsolete, ...contents.indexFiles.damaged])
      await disk.remove(path);
    const { end, sealed } = await recoverTail(directory, contents.tail, logger);
    if (sealed) contents.sealed.push({ start: contents.tail.base, end });
    store = new FileLogStore(options, directory, contents, { start: sealed ? end : contents.tail.base, end });
    await store.start(contents.snapshots.newest, contents.mark?.lastEpoch ?? 0);
    return store;
  } catch (caught) {
    await store?.close().catch((): void => undefined);
    throw explainDiskError(caught, directory.path);
  }
}

function reportLosses(directory: ShardDirectory, contents: DirectoryContents, logger: Logger): void {
  for (const { path, missing } of contents.snapshots.unusable) {
    logger.warn({ file: path, missing }, "a snapshot is unusable: doing without it");
  }
  for (const file of contents.indexFiles.damaged)
    logger.warn({ file }, "an index file is damaged: rebuilding it from the log");
  if (!contents.mark && contents.tail.floor + (contents.tail.fileBytes ?? 0) > 0) {
    logger.warn(
      { file: directory.markPath },
      "the synced mark is damaged or missing: relying on the write starts in the log",
    );
  }
}
