/** `gantry repair` for one shard. It gives up the damaged records, and keeps every intact one. */
import { JumpCause } from "../../../gen/gantry/v1/topic_pb.js";
import { INDEXER_VERSION, indexRecord } from "../state/records/terms.js";
import type { Clock } from "../../common/util/clock.js";
import type { GantryError } from "../../common/model/errors.js";
import { DEFAULTS } from "../../common/model/limits.js";
import { silentLogger as logger } from "../../common/util/logger.js";
import type { Disk } from "../log/disk/disk.js";
import type { LogTransfer } from "../log/transfer/log-transfer.js";
import { openLogStore } from "../log/open-log-store.js";
import { ShardDirectory } from "../log/shard-directory.js";
import { diskFull } from "../log/disk/storage-errors.js";
import { markLoss } from "../shard/accepted-loss.js";
import { Compactor } from "../shard/retention/compactor.js";
import { createBasics } from "../shard/basics.js";
import { rebuildState } from "./rebuild-state.js";
import { Recovery } from "../shard/recovery.js";
import type { HeldDefinitions } from "../shard/shard-engine.js";
import { dropLostTimers } from "../shard/timers/timer-count.js";
import type { ShardReport } from "./verify-shard.js";

export interface ShardRepair {
  readonly disk: Disk;
  readonly clock: Clock;
  readonly directory: string;
  readonly id: number;
  readonly report: ShardReport;
  /** What the name server has on this shard. */
  readonly known: HeldDefinitions;
  /** Saves a file that is about to go, if it exists. */
  keep(path: string): Promise<void>;
  did(text: string): void;
}

/**
 * Removes the damage from a stopped shard that has no other replica. The intact records of damaged segments are carried
 * forward, as in compaction. An interrupted repair can be run again.
 */
export async function repairShard(repair: ShardRepair): Promise<void> {
  const { disk, clock, directory, id, report, known, keep, did } = repair;
  if (report.mayReuseOffsets) await markLoss(disk, directory, JumpCause.REPAIR);
  for (const { file } of report.findings) if (/\.(log|snapshot)$/.test(file)) await keep(file);
  // They may name damaged records, or be damaged themselves.
  for (const { file } of report.findings) if (file.endsWith(".index")) await disk.remove(file);
  if (!report.canOpen) {
    await rebuildState(new ShardDirectory(disk, directory, id), known, Math.floor(clock.wallMs()), logger);
    did(`Rebuilt the state of shard ${id} from its log. Its groups start again from their earliest messages.`);
  }
  const replayer = new Recovery(id);
  const indexing = { indexer: indexRecord, indexerVersion: INDEXER_VERSION, segmentBytes: DEFAULTS.segmentBytes };
  const log = await openLogStore({ shard: id, directory, disk, clock, logger, replayer, ...indexing });
  try {
    await clearDamage(repair, log, replayer);
  } finally {
    await log.close();
  }
  if (report.mayReuseOffsets)
    did(`The offsets of shard ${id} will jump at the next start, past any that lost messages had.`);
}

async function clearDamage(
  { clock, directory, keep, did }: ShardRepair,
  log: LogTransfer,
  { state, metDamage }: Recovery,
): Promise<void> {
  for (const steps = log.check(); !(await steps.next()).done;);
  const fail = (error: GantryError): void => {
    background.stop();
    journal.abandon(error);
  };
  const commitPoint = { committed: log.endPosition };
  // The cluster's format version is not known here, so a repair writes only what every release reads.
  const writer = { epoch: Math.max(1, log.lastEpoch), appended: () => undefined, allowsFormat: () => false };
  const basics = createBasics({ log, state, commitPoint, writer, clock, logger, fail });
  const { journal, background } = basics;
  const commit = (position: number): void => {
    commitPoint.committed = position;
    log.markCommitted(position);
    journal.publish();
  };
  log.listen({ synced: commit, failed: fail });
  // A server waits for room. A command must end.
  background.repeat(250, () =>
    Promise.resolve(log.spaceShortage && log.freeBytes < 0 ? fail(diskFull(directory)) : undefined),
  );
  try {
    // Any append seals an open segment that is damaged. This one changes nothing else.
    journal.write([{ case: "progress", value: {} }]);
    const compactor = new Compactor({
      ...basics,
      store: log,
      space: log,
      retention: { oldestMsOf: () => Promise.resolve(0) },
      clockWatch: { expiryMs: () => clock.wallMs() },
    });
    const damage = log.damage;
    const damaged = log.segments().filter(({ base, end }) => damage.some((one) => one.start < end && base < one.end));
    for (const { file } of damage) await keep(file);
    await compactor.evacuate(damaged, !metDamage);
    await dropLostTimers(basics);
    await journal.committed();
    for (let count = 0; count < 2; count++) await log.saveSnapshot(log.endPosition, state.save());
    for (const { base } of damaged) await log.removeSegment(base);
    for (const file of new Set(damage.map(({ file }) => file)))
      did(`Took ${file} out of the log, and carried its intact records forward.`);
  } finally {
    background.stop();
    await background.settled();
  }
}
