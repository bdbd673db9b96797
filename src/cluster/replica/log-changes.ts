/**
 * Truncates, replaces or deletes a replica's log while it is closed. Before any committed byte goes, the replica's mark
 * is removed, so a crash part-way leaves a replica that cannot lead.
 */
import { join } from "node:path";
import { Fitness } from "../../../gen/gantry/peer/v1/registry_pb.js";
import { explainDiskError } from "../../engine/log/disk/storage-errors.js";
import { ShardDirectory } from "../../engine/log/shard-directory.js";
import { emptyLog } from "../../engine/log/transfer/installing.js";
import type { LogTransfer, SnapshotTarget } from "../../engine/log/transfer/log-transfer.js";
import { truncateLog } from "../../engine/log/transfer/truncate-log.js";
import { INDEXER_VERSION } from "../../engine/state/records/terms.js";
import type { ReplicaContext } from "./replica-context.js";
import type { ReplicaMark } from "./replica-mark.js";

export type LogChange =
  /** The log differs from the leader's after `position`. */
  | { readonly kind: "truncate"; readonly position: number }
  /** The log may hold messages that were given up when an operator forced a leader. */
  | { readonly kind: "set-aside"; readonly epoch: number; readonly end: number }
  /** The leader's snapshot has arrived, and replaces the log. The two logs are the same below `sharedEnd`. */
  | {
      readonly kind: "install";
      readonly snapshot: SnapshotTarget;
      readonly sharedEnd: number;
      readonly leaderEpoch: number;
    }
  /** Damage in the leader's log blocks this replica. The leader saves a snapshot past it only for an incomplete one. */
  | { readonly kind: "mark-incomplete" }
  /** The leader's snapshot does not fit beside the log. See `mayDiscardLog`. */
  | { readonly kind: "discard" };

export async function changeLog(context: ReplicaContext, mark: ReplicaMark, change: LogChange): Promise<void> {
  const { name, directory, disk, logger } = context;
  const { shard } = name;
  switch (change.kind) {
    case "truncate":
      await truncateLog({ disk, logger, directory, shard, indexerVersion: INDEXER_VERSION }, change.position);
      return;
    case "set-aside": {
      const keptIn = await setLogAside(context, mark, `superseded-${change.epoch}-${change.end}`, "keep");
      return logger.warn(
        { shard, keptIn },
        "A replica from before a forced leader was moved aside, and is filled again",
      );
    }
    case "mark-incomplete":
      return mark.remove();
    case "install":
      await change.snapshot.salvage(change.sharedEnd);
      await mark.remove();
      await change.snapshot.install();
      return logger.info({ shard }, "A replica was started afresh from its leader's snapshot");
    case "discard":
      await deleteLog(new ShardDirectory(disk, directory, shard), mark);
      return logger.warn({ shard }, "An outdated replica was deleted, to make room for its leader's snapshot");
  }
}

/** A crash part-way leaves the log either as it was or empty. */
export async function deleteLog(directory: ShardDirectory, mark: ReplicaMark): Promise<void> {
  await mark.remove();
  await emptyLog(directory);
}

/**
 * Moves the replica's files to the folder `DIRECTORY.ENDING`, and returns the folder's path. `earlier` says what happens
 * to the files that are there already. Keep them if `ending` is unique to this log: a crash has interrupted its move.
 */
export async function setLogAside(
  { disk, directory }: ReplicaContext,
  mark: ReplicaMark,
  ending: string,
  earlier: "keep" | "delete",
): Promise<string> {
  const aside = `${directory}.${ending}`;
  await mark.remove();
  try {
    await disk.makeDirectory(aside);
    if (earlier === "delete") for (const name of await disk.list(aside)) await disk.remove(join(aside, name));
    const moved = new Set(await disk.list(aside));
    for (const name of await disk.list(directory)) {
      if (moved.has(name)) await disk.remove(join(directory, name));
      else await disk.rename(join(directory, name), join(aside, name));
    }
    await disk.syncDirectory(aside);
    await disk.syncDirectory(directory);
  } catch (caught) {
    throw explainDiskError(caught, aside);
  }
  return aside;
}

/**
 * A snapshot is received beside the log that it replaces. If that log is what fills the disk, only deleting it makes
 * room. That is safe when two other replicas hold every committed record of the log.
 *
 * The shard's record cannot show this: it may be stale, and a wiped or damaged replica can stay in the in-sync set. So
 * the name server is asked what the replicas last reported of their own logs. No answer means no.
 */
export async function mayDiscardLog(
  { name, nameServer }: ReplicaContext,
  log: Pick<LogTransfer, "lastEpoch" | "endPosition">,
  leaderEpoch: number,
): Promise<boolean> {
  if (log.endPosition === 0) return false;
  const reports = await nameServer.reports().catch((): [] => []);
  const { inSync } = nameServer.shard(name.shard)!;
  // The leader of `leaderEpoch` has checked that this log holds nothing that a forced leader gave up. A log that has
  // reached that epoch therefore has all that earlier epochs committed.
  const holders = reports.filter(
    ({ shard, broker, fitness, epoch, synced }) =>
      shard === name.shard &&
      inSync.includes(broker) &&
      fitness === Fitness.FIT &&
      epoch === leaderEpoch &&
      (epoch > log.lastEpoch || synced >= log.endPosition),
  );
  return !inSync.includes(name.broker) && holders.length >= 2;
}
