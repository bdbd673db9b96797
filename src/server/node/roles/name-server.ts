/** Starts a name server, with its metadata in a file or in etcd. */
import type { CopyReport } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { Identity } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { FORMAT_VERSION, formatVersionOf } from "../../../common/model/cluster/format-version.js";
import { randomId } from "../../../common/model/ids.js";
import { ElectedMetadata } from "../../../cluster/nameserver/metadata/elected-metadata.js";
import type { Election } from "../../../cluster/nameserver/store/election.js";
import { openFileStore } from "../../../cluster/nameserver/store/file-store.js";
import { NameServer } from "../../../cluster/nameserver/name-server.js";
import { Registry, type RegistryOptions } from "../../../cluster/nameserver/sessions/registry.js";
import { StoredMetadata } from "../../../cluster/nameserver/metadata/stored-metadata.js";
import { quotePath } from "../../../engine/log/disk/storage-errors.js";
import { markFormat, metadataPath, readIdentity, writeIdentity } from "../../data/data-directory.js";
import { refuseMoved, wrongDirectory } from "../../data/directory-owner.js";
import { type BrokerPlace, type RoleOptions, type Roles, whenAborted } from "./roles.js";

export interface NameServerOptions extends Pick<RegistryOptions, "isStopping"> {
  readonly replicas?: number | undefined;
}

/**
 * Opens the metadata file, and checks that it and the identity file name the same cluster.
 * `broker` gives the name of the broker that shares the process, for a directory that has no identity file yet.
 */
export async function openMetadata(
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
  options: RoleOptions & NameServerOptions,
): Promise<Roles & { registry: Registry }> {
  const { data, disk, clock, logger, replicas, isStopping } = options;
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
  const registry: Registry = new Registry({ metadata, replicas, clock, logger, isStopping, markDirectory });
  options.onClose((): void => registry.close());
  return { clusterId: identity.clusterId, nameServer, registry, acceptSession: (link) => registry.accept(link) };
}

export interface ElectedRoleOptions
  extends Omit<RoleOptions, "data" | "disk">, Pick<BrokerPlace, "address" | "network">, NameServerOptions {
  readonly election: Election;
  /** Gives up waiting for etcd. */
  readonly signal?: AbortSignal | undefined;
}

/** One of several name servers. Resolves once it is the active name server or has mirrored the active one. */
export async function startElectedNameServerRole(options: ElectedRoleOptions): Promise<Roles> {
  const { election, address, network, clock, logger, signal, replicas, isStopping } = options;
  const metadata = new ElectedMetadata({
    ...{ election, address, network, clock, logger },
    async prepare(stored: StoredMetadata): Promise<void> {
      const own = new NameServer(stored, logger, () => Promise.resolve([]));
      await own.claim(randomId());
      await own.sweepGroups();
    },
    newRegistry: (stored: StoredMetadata): Registry =>
      new Registry({ metadata: stored, replicas, clock, logger, isStopping }),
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
