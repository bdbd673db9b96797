/**
 * Brings a backup's copy of one shard up to its leader's log. The copy follows as a replica does, so every byte is checked
 * on arrival, but it takes only committed bytes and the leader does not wait for it.
 */
import type { MessageInitShape } from "@bufbuild/protobuf";
import type { ReadLogRequestSchema } from "../../../gen/gantry/peer/v1/backup_pb.js";
import { type History, sharedEnd } from "../../cluster/replica/history.js";
import { GantryError } from "../../common/model/errors.js";
import { DEFAULTS } from "../../common/model/limits.js";
import { systemClock as clock } from "../../common/util/clock.js";
import { silentLogger as logger } from "../../common/util/logger.js";
import { RangeSet } from "../../common/util/range-set.js";
import { Signal } from "../../common/util/signal.js";
import { diskFull } from "../../engine/log/disk/storage-errors.js";
import type { ShardDirectory } from "../../engine/log/shard-directory.js";
import { openSnapshotTarget } from "../../engine/log/transfer/snapshot-target.js";
import { ShardEngine } from "../../engine/shard/shard-engine.js";

const UNSYNCED_BYTES_MAX = 8 * 1024 * 1024;
const SYNC_POLL_MS = 100;

/** A leader's log, up to what was committed at one moment. */
export interface LeaderLog extends History {
  read(what: MessageInitShape<typeof ReadLogRequestSchema>["what"]): AsyncIterable<Buffer>;
}

interface Followed {
  /** Up to here the copy is the same as the leader's log. */
  readonly sharedEnd: number;
  readonly isComplete: boolean;
}

async function follow({ disk, path, shard }: ShardDirectory, leader: LeaderLog): Promise<Followed> {
  const signal = new Signal(clock);
  const engine: ShardEngine = await ShardEngine.open({
    ...{ id: shard, directory: path, disk, clock, logger, segmentBytes: DEFAULTS.segmentBytes },
    synced(): void {
      engine.commit(engine.log.syncedPosition);
      signal.raise();
    },
    failed: (): void => signal.raise(),
  });
  const { log } = engine;
  const awaitUnsyncedAtMost = async (bytes: number): Promise<void> => {
    while (log.endPosition - log.syncedPosition > bytes) {
      if (engine.failure) throw engine.failure;
      if (log.isStalled) throw diskFull(path);
      await signal.wait(SYNC_POLL_MS);
    }
  };
  try {
    const shared = sharedEnd({ epochs: log.epochStarts(), end: log.endPosition }, leader);
    if (shared < log.endPosition) return { sharedEnd: shared, isComplete: false };
    engine.follow();
    engine.commit(log.syncedPosition);
    for await (const bytes of leader.read({ case: "range", value: { start: log.endPosition, end: leader.end } })) {
      const end = log.endPosition + bytes.length;
      engine.appendFromLeader(bytes);
      if (log.endPosition < end) throw diskFull(path);
      await awaitUnsyncedAtMost(UNSYNCED_BYTES_MAX);
    }
    await awaitUnsyncedAtMost(0);
    await engine.sweepNow();
    await engine.drain(new GantryError("CLOSED", "The copy is complete."));
    if (engine.failure) throw engine.failure;
    return { sharedEnd: log.endPosition, isComplete: log.endPosition === leader.end };
  } finally {
    await engine.close();
  }
}

/** Replaces the copy by a snapshot transfer. Its sealed segments below `sharedEnd` are kept, and not sent again. */
async function transfer(directory: ShardDirectory, leader: LeaderLog, sharedEnd: number): Promise<void> {
  const { disk, path, shard } = directory;
  const held = new RangeSet();
  for (const { path, numbers } of directory.select(await disk.list(directory.path), "log")) {
    held.add(numbers[0]!, Math.min(sharedEnd, numbers[0]! + (await disk.size(path))));
  }
  const target = await openSnapshotTarget({ disk, directory: path, shard });
  try {
    for await (const chunk of leader.read({ case: "snapshot", value: { held: held.toPairs() } }))
      await target.write(chunk);
    await target.salvage(sharedEnd);
    await target.install();
  } catch (caught) {
    await target.abandon();
    throw caught;
  }
}

/** `latest` asks the leader again how far its log goes. Returns false if the copy had to go past the end of `leader`. */
export async function catchUp(
  directory: ShardDirectory,
  leader: LeaderLog,
  latest: () => Promise<LeaderLog>,
): Promise<boolean> {
  const { sharedEnd, isComplete } = await follow(directory, leader);
  if (isComplete) return true;
  // The leader has removed bytes that the copy lacks, or lost some that it has.
  await transfer(directory, leader, sharedEnd);
  // The transfer lacks the segments that were cleaned while it ran. What was live in them lies past the earlier end.
  if ((await follow(directory, await latest())).isComplete) return false;
  throw new GantryError(
    "UNAVAILABLE",
    `The newest part of shard ${directory.shard} is damaged, or was removed while it was copied.`,
    {
      hint: "Look for damage with gantry cluster status, and try again.",
      retryable: true,
    },
  );
}
