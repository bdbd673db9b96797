/** The parts that a process can play, without their transport: a simulation runs these on a network of its own. */
import { create } from "@bufbuild/protobuf";
import type {
  CopyReport,
  SessionRequestSchema,
  SessionResponseSchema,
} from "../../../gen/gantry/peer/v1/registry_pb.js";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { BrokerRecordSchema, type Identity } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { Broker } from "../../cluster/broker/broker.js";
import { shardMissing } from "../../cluster/replica/replica.js";
import type { Clock } from "../../common/util/clock.js";
import { SILENCE_TICKS, TICK_MS } from "../../common/model/cluster-timing.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { FORMAT_VERSION, formatVersionOf } from "../../common/model/format-version.js";
import { randomId } from "../../common/model/ids.js";
import { DEFAULTS } from "../../common/model/limits.js";
import type { Logger } from "../../common/util/logger.js";
import type { Acceptor, Network } from "../../common/model/network.js";
import { PROTOCOL } from "../../common/model/protocol.js";
import { Semaphore } from "../../common/util/semaphore.js";
import { ElectedMetadata } from "../../cluster/nameserver/metadata/elected-metadata.js";
import type { Election } from "../../cluster/nameserver/store/election.js";
import { openFileStore } from "../../cluster/nameserver/store/file-store.js";
import { raiseFormat } from "../../cluster/nameserver/metadata/format-upgrade.js";
import type { InspectShards } from "../../cluster/nameserver/recovery/broker-reports.js";
import { MirroredMetadata } from "../../cluster/nameserver/metadata/mirrored-metadata.js";
import { NameServer } from "../../cluster/nameserver/name-server.js";
import { refer } from "../../cluster/nameserver/sessions/referral.js";
import { Registry } from "../../cluster/nameserver/sessions/registry.js";
import { StoredMetadata } from "../../cluster/nameserver/metadata/stored-metadata.js";
import type { Disk } from "../../engine/log/disk/disk.js";
import { quotePath } from "../../engine/log/disk/storage-errors.js";
import {
  listShardIds,
  makeDirectory,
  markFormat,
  metadataPath,
  readIdentity,
  shardDirectory,
  writeIdentity,
} from "../data/data-directory.js";
import { refuseMoved, wrongDirectory } from "../data/directory-owner.js";
import type { Cleanup } from "./node.js";
import { inspectShards } from "./inspect-shards.js";

/** The name of the broker in a directory that a lone server made. */
const FIRST_BROKER = "main";

export interface RoleOptions {
  readonly data: string;
  readonly disk: Disk;
  readonly clock: Clock;
  readonly logger: Logger;
  onClose(cleanup: Cleanup): void;
}

export interface BrokerPlace {
  readonly address: string;
  readonly advertised: boolean;
  readonly zone?: string | undefined;
  readonly segmentBytes?: number | undefined;
  readonly network: Network;
}

export interface Roles {
  readonly clusterId: string;
  readonly nameServer: NameServer;
  /** Set while it is the active name server. */
  readonly registry?: Registry | undefined;
  readonly acceptSession: Acceptor<typeof SessionRequestSchema, typeof SessionResponseSchema>;
  readonly broker?: Broker;
  readonly brokerName?: string;
}

export function whenAborted(signal: AbortSignal | undefined, reason: string): Promise<never> {
  return new Promise((_, reject: (error: GantryError) => void): void => {
    const cancel = (): void => reject(new GantryError("CANCELLED", reason));
    if (signal?.aborted) cancel();
    signal?.addEventListener("abort", cancel, { once: true });
  });
}

function newBroker(
  options: RoleOptions & BrokerPlace,
  { broker: name, clusterId, directoryId }: Identity,
  nameServer: NameServer,
): Broker {
  const { data, disk, clock, logger, network, segmentBytes = DEFAULTS.segmentBytes } = options;
  const place = (id: number): string => shardDirectory(data, id);
  const broker = new Broker({
    name,
    clusterId,
    directoryId,
    nameServer,
    disk,
    clock,
    logger,
    network,
    segmentBytes,
    shardDirectory: place,
  });
  options.onClose((): Promise<void> => broker.close());
  return broker;
}

/** Opens the metadata, and makes it and the identity file agree. `broker` names the one that is to share the process. */
async function openMetadata(
  options: RoleOptions,
  broker: (nameServer: NameServer) => string,
  reports: () => CopyReport[],
): Promise<{ metadata: StoredMetadata; nameServer: NameServer; identity: Identity }> {
  const { data, disk, logger } = options;
  const found = await readIdentity(disk, data);
  refuseMoved(data, found);
  if (found?.joined) {
    throw wrongDirectory(
      data,
      `broker ${quote(found.broker)}`,
      "Start it with gantry broker, or choose another with --data.",
    );
  }
  const metadata = await StoredMetadata.load(await openFileStore(disk, metadataPath(data), logger));
  options.onClose((): Promise<void> => metadata.close());
  const nameServer = new NameServer(metadata, logger, () => Promise.resolve(reports()));
  await nameServer.sweepGroups();
  const identity =
    found ??
    (await writeIdentity(disk, data, {
      clusterId: nameServer.clusterId ?? randomId(),
      broker: broker(nameServer),
      formatVersion: nameServer.clusterId === undefined ? FORMAT_VERSION : nameServer.formatVersion,
    }));
  if ((await nameServer.claim(identity.clusterId, formatVersionOf(identity))) === identity.clusterId) {
    await markFormat(disk, data, nameServer.formatVersion);
    return { metadata, nameServer, identity };
  }
  throw new GantryError("DIRECTORY_UNUSABLE", `The file ${quotePath(metadataPath(data))} is from another cluster.`, {
    hint: "Put this directory's own back, or delete it to have it rebuilt from the shards.",
  });
}

export async function startNameServerRole(
  options: RoleOptions & { replicas?: number | undefined },
): Promise<Roles & { registry: Registry }> {
  const { data, disk, clock, logger, replicas } = options;
  const { metadata, nameServer, identity } = await openMetadata(
    options,
    () => "",
    () => registry.reports(),
  );
  if (identity.broker !== "") {
    throw wrongDirectory(
      data,
      "a name server and a broker together",
      "Start it with gantry serve, or choose another with --data.",
    );
  }
  const markDirectory = (): Promise<void> => markFormat(disk, data, FORMAT_VERSION);
  const registry: Registry = new Registry({ metadata, replicas, clock, logger, markDirectory });
  options.onClose((): void => registry.close());
  return { clusterId: identity.clusterId, nameServer, registry, acceptSession: (link) => registry.accept(link) };
}

export interface ElectedRoleOptions
  extends Omit<RoleOptions, "data" | "disk">, Pick<BrokerPlace, "address" | "network"> {
  readonly election: Election;
  readonly replicas?: number | undefined;
  /** Gives up waiting for etcd. */
  readonly signal?: AbortSignal | undefined;
}

/** One of several name servers. Resolves once it is the active one, or mirrors that. */
export async function startElectedNameServerRole(options: ElectedRoleOptions): Promise<Roles> {
  const { election, address, network, clock, logger, signal, replicas } = options;
  const metadata = new ElectedMetadata({
    ...{ election, address, network, clock, logger },
    async prepare(stored: StoredMetadata): Promise<void> {
      const own = new NameServer(stored, logger, () => Promise.resolve([]));
      await own.claim(randomId());
      await own.sweepGroups();
    },
    newRegistry: (stored: StoredMetadata): Registry => new Registry({ metadata: stored, replicas, clock, logger }),
  });
  options.onClose((): Promise<void> => metadata.close());
  await Promise.race([metadata.ready, whenAborted(signal, "The name server was stopped before etcd answered.")]);
  const nameServer = new NameServer(metadata, logger, () => metadata.reports());
  return {
    clusterId: nameServer.clusterId!,
    nameServer,
    get registry(): Registry | undefined {
      return metadata.registry;
    },
    acceptSession: (link) => metadata.accept(link),
  };
}

/** Makes the shards' folders and the metadata agree. */
async function settleShards(
  options: RoleOptions,
  asked: number | undefined,
  nameServer: NameServer,
  broker: string,
): Promise<void> {
  const { data, disk, logger } = options;
  const present = await listShardIds(disk, data);
  const isNew = present.length === 0 && nameServer.shards().length === 0;
  await nameServer.addShards(isNew ? [...Array(asked ?? 1).keys()] : present, broker);
  for (const { id, epoch, replicas } of nameServer.shards()) {
    if (present.includes(id) || replicas.length > 1 || replicas[0] !== broker) continue;
    if (epoch > 0) throw shardMissing(shardDirectory(data, id));
    await makeDirectory(disk, data, shardDirectory(data, id));
  }
  const shards = nameServer.shards().filter(({ replicas, single }) => !single && replicas[0] === broker).length;
  if (asked !== undefined && asked !== shards) {
    logger.warn({ asked, shards }, "The data directory keeps the number of shards that it was made with");
  }
}

/** A name server and a broker together. Resolves once the shards that only it has take calls. */
export async function startBothRoles(
  options: RoleOptions & BrokerPlace & { shards?: number | undefined; replicas?: number | undefined },
): Promise<Required<Roles> & { registry: Registry }> {
  const { data, disk, clock, logger, address, advertised, zone = "", replicas } = options;
  const firstName = (nameServer: NameServer): string => nameServer.shards()[0]?.replicas[0] ?? FIRST_BROKER;
  const { metadata, nameServer, identity } = await openMetadata(options, firstName, () => registry.reports());
  const { clusterId, broker: name, directoryId } = identity;
  if (name === "")
    throw wrongDirectory(data, "a name server", "Start it with gantry nameserver, or choose another with --data.");
  await settleShards(options, options.shards, nameServer, name);
  await nameServer.registerBroker(
    create(BrokerRecordSchema, { name, address, advertised, directoryId, zone, live: true, protocol: PROTOCOL.newest }),
  );
  const markDirectory = (): Promise<void> => markFormat(disk, data, FORMAT_VERSION);
  // Before its shards serve, so that a lone server never runs under the older version.
  await raiseFormat(metadata, markDirectory);

  const broker = newBroker(options, identity, nameServer);
  const held = await broker.openLoneShards();
  const missing = held.topics
    .flatMap((topic: TopicDefinition): number[] => [...new Set(topic.queueShards)])
    .find((id: number): boolean => !nameServer.shard(id));
  if (missing !== undefined) throw shardMissing(shardDirectory(data, missing));
  await nameServer.restore(held);
  broker.start();
  await broker.loneShardsServe();
  const registry: Registry = new Registry({
    metadata,
    replicas,
    clock,
    logger,
    markDirectory,
    local: { name, reports: () => broker.reports() },
  });
  options.onClose((): void => registry.close());
  return { clusterId, nameServer, registry, acceptSession: (link) => registry.accept(link), broker, brokerName: name };
}

/** Keeps a broker's directory marked with its cluster's format version. */
async function followFormat({ disk, data, logger, onClose }: RoleOptions, nameServer: NameServer): Promise<void> {
  const turns = new Semaphore(1);
  let marked = 0;
  const mark = (): Promise<void> =>
    turns.run(async (): Promise<void> => {
      const { formatVersion } = nameServer;
      if (formatVersion > marked) await markFormat(disk, data, formatVersion);
      marked = formatVersion;
    });
  onClose((): Promise<void> => turns.idle());
  onClose(
    nameServer.watchDefinitions((): void => {
      if (nameServer.formatVersion > marked)
        mark().catch((err: unknown): void => logger.error({ err }, "The format version could not be noted"));
    }),
  );
  await mark();
}

export interface JoinOptions {
  readonly name: string;
  readonly nameServers: readonly string[];
  /** Gives up waiting for a name server. */
  readonly signal?: AbortSignal | undefined;
}

/** Resolves once the name server has taken the broker in. Its shards open after that. */
export async function startBrokerRole(
  options: RoleOptions & BrokerPlace & JoinOptions,
): Promise<Roles & { broker: Broker }> {
  const { data, disk, clock, logger, network, name, address, advertised, zone = "", signal } = options;
  const identity =
    (await readIdentity(disk, data)) ?? (await writeIdentity(disk, data, { broker: name, joined: true }));
  if (!identity.joined) {
    refuseMoved(data, identity);
    const [owner, command] =
      identity.broker === "" ? ["a name server", "nameserver"] : ["a name server and a broker together", "serve"];
    throw wrongDirectory(data, owner, `Start it with gantry ${command}, or choose another with --data.`);
  }
  if (identity.broker !== name) {
    throw wrongDirectory(data, `broker ${quote(identity.broker)}`, "Use that --name, or choose another with --data.");
  }
  let broker: Broker | undefined = undefined;
  let giveUp!: (error: GantryError) => void;
  const refusal = new Promise<never>((_, reject) => (giveUp = reject));
  const surveys = new Semaphore(1);
  options.onClose((): Promise<void> => surveys.idle());
  const startedMs = clock.monotonicMs();
  const metadata = new MirroredMetadata({
    ...{ addresses: options.nameServers, clusterId: identity.clusterId, network, clock, logger },
    broker: create(BrokerRecordSchema, { name, address, advertised, zone, directoryId: identity.directoryId }),
    reports: (): CopyReport[] => broker?.reports() ?? [],
    survey: (): Promise<InspectShards> =>
      surveys.run(async (): Promise<InspectShards> => {
        return broker ? { copies: broker.reports(), topics: [], groups: [] } : inspectShards(options, identity);
      }),
    refused(error: GantryError): void {
      // The process that it replaces may be dead, and not yet missed.
      const mayPass =
        error.code === "ADDRESS_UNUSABLE" && clock.monotonicMs() - startedMs < 2 * SILENCE_TICKS * TICK_MS;
      // With the store lost, it has to stay, and be asked for the rebuild.
      if (!mayPass && error.code !== "DATA_DAMAGED") giveUp(error);
      // Another directory now goes by this name, so this one must confirm nothing more.
      if (error.code === "DIRECTORY_UNUSABLE")
        broker?.close().catch((err: unknown): void => logger.warn({ err }, "A shard closed badly"));
    },
  });
  options.onClose((): void => metadata.close());
  await Promise.race([
    metadata.ready,
    refusal,
    whenAborted(signal, "The broker was stopped before a name server answered."),
  ]);
  await surveys.idle();

  const nameServer = new NameServer(metadata, logger, () => metadata.reports());
  const clusterId = nameServer.clusterId!;
  if (identity.clusterId === "") await writeIdentity(disk, data, { ...identity, clusterId });
  await followFormat(options, nameServer);
  broker = newBroker(options, { ...identity, clusterId }, nameServer);
  broker.watch((): void => metadata.beat());
  broker.start();
  return { clusterId, nameServer, acceptSession: (link) => refer(metadata, link), broker, brokerName: name };
}
