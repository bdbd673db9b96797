/** Starts `gantry serve`: a name server and a broker that share one process and one data directory. */
import { create } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { BrokerRecordSchema } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { shardMissing } from "../../../cluster/replica/replica.js";
import { FORMAT_VERSION } from "../../../common/model/cluster/format-version.js";
import { PROTOCOL } from "../../../common/model/cluster/protocol.js";
import { raiseFormat } from "../../../cluster/nameserver/metadata/format-upgrade.js";
import { NameServer } from "../../../cluster/nameserver/name-server.js";
import { Registry } from "../../../cluster/nameserver/sessions/registry.js";
import { listShardIds, makeDirectory, markFormat, shardDirectory } from "../../data/data-directory.js";
import { wrongDirectory } from "../../data/directory-owner.js";
import type { BrokerPlace, NewHost, ReplicaHost, RoleOptions, Roles } from "./roles.js";
import { type NameServerOptions, openMetadata } from "./name-server.js";

/** The name of the broker in a directory that a lone server made. */
const FIRST_BROKER = "main";

/** Makes the shards' folders and the metadata agree. */
async function reconcileShards(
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

/** Resolves once every shard that has no other replica takes calls. */
export async function startBothRoles<Host extends ReplicaHost>(
  options: RoleOptions & BrokerPlace & NameServerOptions & { shards?: number | undefined },
  newHost: NewHost<Host>,
): Promise<Required<Roles<Host>> & { registry: Registry }> {
  const { data, disk, clock, logger, address, advertised, zone = "", replicas, isStopping } = options;
  const firstName = (nameServer: NameServer): string => nameServer.shards()[0]?.replicas[0] ?? FIRST_BROKER;
  // With several cores, the first worker takes calls while the others still start, and so before there is a registry.
  let reporter: Pick<Registry, "reports"> | undefined = undefined;
  const { metadata, nameServer, identity } = await openMetadata(options, firstName, () => reporter?.reports() ?? []);
  const { clusterId, broker: name, directoryId } = identity;
  if (name === "")
    throw wrongDirectory(data, "a name server", "Start it with gantry nameserver, or choose another with --data.");
  await reconcileShards(options, options.shards, nameServer, name);
  await nameServer.registerBroker(
    create(BrokerRecordSchema, { name, address, advertised, directoryId, zone, live: true, protocol: PROTOCOL.newest }),
  );
  const markDirectory = (): Promise<void> => markFormat(disk, data, FORMAT_VERSION);
  // Before its shards serve, so that a lone server never runs under the older version.
  await raiseFormat(metadata, markDirectory);

  const broker = newHost(options, identity, nameServer, metadata);
  reporter = broker;
  const held = await broker.openLoneShards();
  const missing = held.topics
    .flatMap((topic: TopicDefinition): number[] => [...new Set(topic.queueShards)])
    .find((id: number): boolean => !nameServer.shard(id));
  if (missing !== undefined) throw shardMissing(shardDirectory(data, missing));
  await nameServer.restore(held);
  broker.start();
  await broker.loneShardsServe();
  const registry = new Registry({
    metadata,
    replicas,
    clock,
    logger,
    isStopping,
    markDirectory,
    local: { name, reports: () => broker.reports() },
  });
  reporter = registry;
  options.onClose((): void => registry.close());
  return { clusterId, nameServer, registry, acceptSession: (link) => registry.accept(link), broker, brokerName: name };
}
