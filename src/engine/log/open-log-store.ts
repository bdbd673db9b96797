import { invariant } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import { discardHalfInstalled } from "./transfer/installing.js";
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
    await discardHalfInstalled(directory);
    const survey = await inspectDirectory(directory, options.indexerVersion);
    const refusal = missingStateError(directory, survey);
    if (refusal) throw refusal;
    reportLosses(directory, survey, logger);
    // A killed process may have left names that a power cut would still undo, and what follows relies on them.
    await directory.sync();
    for (const path of [...survey.leftovers, ...survey.runs.obsolete, ...survey.runs.damaged]) await disk.remove(path);
    const { end, sealed } = await recoverTail(directory, survey.tail, logger);
    if (sealed) survey.sealed.push({ start: survey.tail.base, end });
    store = new FileLogStore(options, directory, survey, { start: sealed ? end : survey.tail.base, end });
    await store.start(survey.snapshots.newest, survey.mark?.lastEpoch ?? 0);
    return store;
  } catch (caught) {
    await store?.close().catch((): void => undefined);
    throw explainDiskError(caught, directory.path);
  }
}

function reportLosses(directory: ShardDirectory, survey: DirectoryContents, logger: Logger): void {
  for (const { path, missing } of survey.snapshots.unusable) {
    logger.warn({ file: path, missing }, "a snapshot is unusable: doing without it");
  }
  for (const file of survey.runs.damaged) logger.warn({ file }, "an index file is damaged: rebuilding it from the log");
  if (!survey.mark && survey.tail.floor + (survey.tail.fileBytes ?? 0) > 0) {
    logger.warn({ file: directory.markPath }, "the synced mark is damaged or missing: relying on the log's own marks");
  }
}
