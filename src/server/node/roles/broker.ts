/** Starts a broker that registers with a name server in another process. */
import { create } from "@bufbuild/protobuf";
import type { CopyReport } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import { BrokerRecordSchema, type Identity } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { Broker, type BrokerOptions } from "../../../cluster/broker/broker.js";
import { SILENCE_TICKS, TICK_MS } from "../../../common/model/cluster/cluster-timing.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { DEFAULTS } from "../../../common/model/limits.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import type { ShardInspection } from "../../../cluster/nameserver/recovery/broker-reports.js";
import { MirroredMetadata } from "../../../cluster/nameserver/metadata/mirrored-metadata.js";
import { NameServer } from "../../../cluster/nameserver/name-server.js";
import { refer } from "../../../cluster/nameserver/sessions/referral.js";
import { markFormat, readIdentity, shardDirectory, writeIdentity } from "../../data/data-directory.js";
import { refuseMoved, wrongDirectory } from "../../data/directory-owner.js";
import { inspectShards } from "./inspect-shards.js";
import {
  type BrokerPlace,
  type NewHost,
  type ReplicaHost,
  type RoleOptions,
  type Roles,
  whenAborted,
} from "./roles.js";

export function newBroker(
  options: RoleOptions & BrokerPlace & Pick<BrokerOptions, "share" | "isCoreBusy">,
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
    share: options.share,
    isCoreBusy: options.isCoreBusy,
    shardDirectory: place,
  });
  options.onClose((): Promise<void> => broker.close());
  return broker;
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
        mark().catch((err: unknown): void =>
          logger.error({ err }, "The format version could not be written to the data directory"),
        );
    }),
  );
  await mark();
}

export interface RegistrationOptions {
  readonly name: string;
  readonly nameServers: readonly string[];
  /** Gives up waiting for a name server. */
  readonly signal?: AbortSignal | undefined;
}

/** Resolves once the name server has registered the broker. Its shards open after that. */
export async function startBrokerRole<Host extends ReplicaHost>(
  options: RoleOptions & BrokerPlace & RegistrationOptions,
  newHost: NewHost<Host>,
): Promise<Roles<Host> & { broker: Host }> {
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
  let broker: Host | undefined = undefined;
  let giveUp!: (error: GantryError) => void;
  const refusal = new Promise<never>((_, reject) => (giveUp = reject));
  const inspections = new Semaphore(1);
  options.onClose((): Promise<void> => inspections.idle());
  const startedMs = clock.monotonicMs();
  const metadata = new MirroredMetadata({
    ...{ addresses: options.nameServers, clusterId: identity.clusterId, network, clock, logger },
    broker: create(BrokerRecordSchema, { name, address, advertised, zone, directoryId: identity.directoryId }),
    reports: (): CopyReport[] => broker?.reports() ?? [],
    inspectShards: (): Promise<ShardInspection> =>
      inspections.run(async (): Promise<ShardInspection> => {
        return broker ? { copies: broker.reports(), topics: [], groups: [] } : inspectShards(options, identity);
      }),
    refused(error: GantryError): void {
      // The previous process at this address may be dead without the name server having noticed yet.
      const mayBeTemporary =
        error.code === "ADDRESS_UNUSABLE" && clock.monotonicMs() - startedMs < 2 * SILENCE_TICKS * TICK_MS;
      // When the metadata store is lost, the broker must keep running: the rebuild needs its report.
      if (!mayBeTemporary && error.code !== "DATA_DAMAGED") giveUp(error);
      // Another data directory has registered under this name, so this broker must acknowledge nothing more.
      if (error.code === "DIRECTORY_UNUSABLE")
        broker?.close().catch((err: unknown): void => logger.warn({ err }, "A shard failed to close"));
    },
  });
  options.onClose((): void => metadata.close());
  await Promise.race([
    metadata.ready,
    refusal,
    whenAborted(signal, "The broker was stopped before a name server answered."),
  ]);
  await inspections.idle();

  const nameServer = new NameServer(metadata, logger, () => metadata.reports());
  const clusterId = nameServer.clusterId!;
  if (identity.clusterId === "") await writeIdentity(disk, data, { ...identity, clusterId });
  await followFormat(options, nameServer);
  broker = newHost(options, { ...identity, clusterId }, nameServer, metadata);
  broker.watch((): void => metadata.sendHeartbeat());
  broker.start();
  return { clusterId, nameServer, acceptSession: (link) => refer(metadata, link), broker, brokerName: name };
}
