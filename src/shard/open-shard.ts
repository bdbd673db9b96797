import type { GroupDefinition, TopicDefinition } from "../../gen/gantry/store/v1/definitions_pb.js";
import { INDEXER_VERSION, indexRecord } from "../messaging/terms.js";
import type { Clock } from "../model/clock.js";
import { GantryError } from "../model/errors.js";
import type { Logger } from "../model/logger.js";
import type { ShardApi } from "../model/shard-api.js";
import type { Disk } from "../storage/disk.js";
import type { LogStore } from "../storage/log-store.js";
import { openLogStore } from "../storage/open-log-store.js";
import { Background } from "./background.js";
import { Journal } from "./journal.js";
import { LogReader } from "./log-reader.js";
import { type Operations, startOperations } from "./operations.js";
import { Recovery } from "./recovery.js";
import { Snapshots } from "./snapshots.js";

export interface ShardOptions {
  id: number;
  directory: string;
  disk: Disk;
  clock: Clock;
  logger: Logger;
  segmentBytes: number;
  /** Grants an epoch above every one that this shard has had. */
  nextEpoch: (lastEpochInLog: number) => Promise<number>;
  /** The shard has failed every call and stream. Close it, and open it again. */
  onFailure: (error: GantryError) => void;
}

export interface Shard extends ShardApi {
  readonly epoch: number;
  definitions(): { topics: TopicDefinition[]; groups: GroupDefinition[] };
  close(): Promise<void>;
}

/** Recovers a shard from its directory, and leads it in a new epoch. */
export async function openShard(options: ShardOptions): Promise<Shard> {
  const { id, directory, disk, clock, logger, segmentBytes } = options;
  const recovery = new Recovery(id);
  const indexing = { indexer: indexRecord, indexerVersion: INDEXER_VERSION };
  const store = await openLogStore({
    shard: id,
    directory,
    disk,
    clock,
    logger,
    segmentBytes,
    ...indexing,
    replayer: recovery,
  });
  try {
    return await lead(
      options,
      store,
      recovery,
      await options.nextEpoch(Math.max(store.lastEpoch, recovery.state.epoch)),
    );
  } catch (caught) {
    await store.close().catch(() => undefined);
    throw caught;
  }
}

async function lead(options: ShardOptions, store: LogStore, recovery: Recovery, epoch: number): Promise<Shard> {
  const { id, clock, logger, segmentBytes } = options;
  const { state } = recovery;
  const journal = new Journal(store, state, epoch);
  const background = new Background(clock, (caught: unknown): void => fail(GantryError.from(caught)));
  const basics = { state, journal, background, clock, logger, reader: new LogReader(store) };
  const snapshots = new Snapshots({ ...basics, store, segmentBytes });
  let operations: Operations | undefined = undefined;
  let failed = false;
  let closing: Promise<void> | undefined;

  function stop(error: GantryError): void {
    background.stop();
    journal.stop(error);
    operations?.endStreams(error);
  }

  function fail(cause: GantryError): void {
    if (failed) return;
    failed = true;
    logger.error(
      { shard: id, err: cause.cause ?? cause },
      "The shard has stopped, and will be recovered from its disk",
    );
    const code = cause.code === "DISK_FULL" ? cause.code : "STORAGE_FAILED";
    const error = new GantryError(code, `Shard ${id} has stopped: ${cause.reason}`, {
      hint: cause.hint,
      retryable: true,
    });
    stop(error);
    journal.abandon(error);
    if (operations && !closing) options.onFailure(cause);
  }

  async function close(): Promise<void> {
    const lastWrites = journal.committed().catch(() => undefined);
    stop(
      new GantryError("UNAVAILABLE", "The broker is shutting down.", { hint: "Try again shortly.", retryable: true }),
    );
    await Promise.all([lastWrites, background.settled()]);
    if (!failed) await snapshots.takeLast();
    await store.close();
  }

  store.listen({
    synced(position: number): void {
      if (failed) return;
      journal.commit(position);
      snapshots.takeIfDue();
    },
    failed: fail,
  });
  const jumps = recovery.jumps();
  if (jumps.length > 0)
    logger.error({ shard: id }, "Damage may hide the newest messages of some queues: their offsets jump");
  journal.write([{ case: "epochStarted", value: { epoch, timeMs: clock.wallMs() } }, ...jumps]);
  await journal.committed();
  state.topics.publishAll();
  // So that the next start does not replay the damage, and jump again.
  if (jumps.length > 0) await snapshots.take();
  if (journal.stopped) throw journal.stopped;
  operations = startOperations(basics, store, snapshots);

  return {
    ...operations.api,
    epoch,
    definitions: () => ({
      topics: [...state.topics.byId.values()].map(({ definition }) => definition).filter(({ version }) => version > 0),
      groups: [...state.groups.byId.values()].map(({ definition }) => definition),
    }),
    close: (): Promise<void> => (closing ??= close()),
  };
}
