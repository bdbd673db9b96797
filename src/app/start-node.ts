import { resolve } from "node:path";
import type { ShardRecord } from "../../gen/gantry/store/v1/metadata_pb.js";
import { ANONYMOUS, OPEN_ACCESS } from "../api/access.js";
import { createApi } from "../api/api.js";
import { Broker, shardMissing } from "../broker/broker.js";
import { publicServices } from "../grpc/services.js";
import { type Clock, systemClock } from "../model/clock.js";
import { GantryError } from "../model/errors.js";
import { randomId } from "../model/ids.js";
import { DEFAULTS } from "../model/limits.js";
import { type Logger, silentLogger } from "../model/logger.js";
import { openFileStore } from "../nameserver/file-store.js";
import { NameServer } from "../nameserver/name-server.js";
import { healthService } from "../rpc/health.js";
import { Listener } from "../rpc/listener.js";
import { RpcServer } from "../rpc/rpc-server.js";
import { type DirectoryLock, lockDirectory } from "../storage/directory-lock.js";
import type { Disk } from "../storage/disk.js";
import { quotePath } from "../storage/storage-errors.js";
import {
  listShardIds,
  makeDirectory,
  metadataPath,
  prepareDirectory,
  readIdentity,
  shardDirectory,
  writeIdentity,
} from "./data-directory.js";

/** The name of the broker in a directory that a lone server made. */
const FIRST_BROKER = "main";

export interface NodeOptions {
  data: string;
  /** Default: a free loopback port. */
  listen?: string | undefined;
  advertise?: string | undefined;
  segmentBytes?: number | undefined;
  /** How many shards a new directory gets. */
  shards?: number | undefined;
  autoCreateTopics?: boolean | undefined;
  logger?: Logger | undefined;
  disk: Disk;
  clock: Clock;
  /** Times heartbeats. Default: the system's clock, whatever `clock` does. */
  transportClock?: Clock | undefined;
  /** Default: a lock in the real file system, which a simulated disk has no use for. */
  lock?: ((directory: string) => Promise<DirectoryLock>) | undefined;
}

export interface RunningNode {
  /** HOST:PORT, with the port that was really bound. */
  readonly address: string;
  /** Absolute. */
  readonly data: string;
  /** Ends streams, syncs and unlocks. Calling it again gives the same promise. */
  close(): Promise<void>;
}

type Cleanup = () => void | Promise<void>;

/** Runs them all, last first, and throws the first failure. */
async function unwind(cleanups: Cleanup[]): Promise<void> {
  const failures: unknown[] = [];
  for (const cleanup of cleanups.splice(0).reverse()) {
    try {
      await cleanup();
    } catch (caught) {
      failures.push(caught);
    }
  }
  if (failures.length > 0) throw failures[0];
}

/** Makes the identity file and the metadata agree on the cluster, and returns the broker's name. */
async function settleIdentity(disk: Disk, data: string, nameServer: NameServer): Promise<string> {
  const identity =
    (await readIdentity(disk, data)) ??
    (await writeIdentity(
      disk,
      data,
      nameServer.clusterId ?? randomId(),
      nameServer.shards()[0]?.leader ?? FIRST_BROKER,
    ));
  if ((await nameServer.claim(identity.clusterId)) === identity.clusterId) return identity.broker;
  throw new GantryError("DIRECTORY_UNUSABLE", `The file ${quotePath(metadataPath(data))} is from another cluster.`, {
    hint: "Put this directory's own back, or delete it to have it rebuilt from the shards.",
  });
}

/** Makes the shards' folders and the metadata agree, and returns the shards' ids. */
async function settleShards(
  options: NodeOptions,
  data: string,
  nameServer: NameServer,
  broker: string,
): Promise<number[]> {
  const { disk, logger, shards: asked } = options;
  const present = await listShardIds(disk, data);
  const isNew = present.length === 0 && nameServer.shards().length === 0;
  await nameServer.addShards(isNew ? [...Array(asked ?? 1).keys()] : present, broker);
  for (const { id, epoch } of nameServer.shards()) {
    if (present.includes(id)) continue;
    if (epoch > 0) throw shardMissing(shardDirectory(data, id));
    await makeDirectory(disk, data, shardDirectory(data, id));
  }
  const ids = nameServer.shards().map(({ id }: ShardRecord): number => id);
  if (asked !== undefined && asked !== ids.length) {
    logger?.warn({ asked, shards: ids.length }, "The data directory keeps the number of shards that it was made with");
  }
  return ids;
}

async function wire(options: NodeOptions, data: string, cleanups: Cleanup[]): Promise<string> {
  const { disk, clock, advertise, logger = silentLogger, lock = lockDirectory } = options;
  const listener = await Listener.bind(options.listen ?? "127.0.0.1:0");
  cleanups.push((): void => listener.close());

  await prepareDirectory(disk, data);
  const held = await lock(data);
  cleanups.push((): Promise<void> => held.release());

  const nameServer = await NameServer.open(await openFileStore(disk, metadataPath(data), logger), logger);
  cleanups.push((): Promise<void> => nameServer.close());
  const name = await settleIdentity(disk, data, nameServer);
  const shardIds = await settleShards(options, data, nameServer, name);
  nameServer.registerBroker({ name, address: advertise ?? listener.address, advertised: !!advertise, live: true });

  const broker = await Broker.start({
    name,
    shardIds,
    nameServer,
    disk,
    clock,
    logger,
    segmentBytes: options.segmentBytes ?? DEFAULTS.segmentBytes,
    shardDirectory: (id: number): string => shardDirectory(data, id),
  });
  cleanups.push((): Promise<void> => broker.close());

  const api = createApi({
    directory: nameServer,
    shards: broker,
    access: OPEN_ACCESS,
    clock,
    logger,
    broker: name,
    autoCreateTopics: options.autoCreateTopics ?? true,
  });
  const services = publicServices({
    api,
    clock: options.transportClock ?? systemClock,
    logger,
    identify: () => ANONYMOUS,
  });
  const server = new RpcServer(listener, [...services, healthService(broker, services)], logger);
  cleanups.push((): Promise<void> => server.close());
  return listener.address;
}

/** A name server and a broker in one process, on one port. Resolves once it takes calls. */
export async function startNode(options: NodeOptions): Promise<RunningNode> {
  const data = resolve(options.data);
  const cleanups: Cleanup[] = [];
  try {
    const address = await wire(options, data, cleanups);
    let closing: Promise<void> | undefined;
    return { address, data, close: (): Promise<void> => (closing ??= unwind(cleanups)) };
  } catch (caught) {
    await unwind(cleanups).catch((err: unknown): void => options.logger?.warn({ err }, "A failed start closed badly"));
    throw caught;
  }
}
