/** Recovers a lost metadata store from the brokers' reports. */
import { Registry } from "../../../gen/gantry/peer/v1/registry_pb.js";
import { Gate } from "../grpc/gate.js";
import { Catalog } from "../../cluster/nameserver/store/catalog.js";
import { openFileStore } from "../../cluster/nameserver/store/file-store.js";
import { BrokerReports } from "../../cluster/nameserver/recovery/broker-reports.js";
import { rebuildCatalog } from "../../cluster/nameserver/recovery/rebuild.js";
import { listUnlessDamaged, type Store, type StoreEntry } from "../../cluster/nameserver/store/store.js";
import { linkService } from "../../cluster/peers/grpc-network.js";
import { RpcServer } from "../../common/rpc/server/rpc-server.js";
import { metadataPath, readIdentity, writeIdentity } from "../data/data-directory.js";
import { refuseAllButNameServer, refuseMovedWithoutIdentity } from "../data/directory-owner.js";
import { seizeEtcdStore } from "../node/etcd-access.js";
import type { EtcdSettings } from "../config/etcd-settings.js";
import { type CommonOptions, runNode, type Site } from "../node/node.js";
import { whenAborted } from "../node/roles/roles.js";

export interface RebuildOptions extends CommonOptions {
  /** In place of `data`. */
  etcd?: EtcdSettings | undefined;
  brokers: readonly string[];
  /** Brokers that are gone for good. */
  without?: readonly string[] | undefined;
  signal?: AbortSignal | undefined;
}

export interface Rebuilt {
  readonly brokers: number;
  readonly shards: number;
  readonly topics: number;
}

async function openStore({ etcd, disk, clock }: RebuildOptions, site: Site): Promise<Store> {
  if (!etcd) {
    await refuseMovedWithoutIdentity(disk, site.data);
    refuseAllButNameServer(site.data, await readIdentity(disk, site.data));
    return openFileStore(disk, metadataPath(site.data), site.logger);
  }
  const { store, release } = await seizeEtcdStore(etcd, clock);
  site.onClose(release);
  return store;
}

/** Listens in a name server's place until the brokers have come, and writes what they know to the store. */
export async function rebuildMetadata(options: RebuildOptions): Promise<Rebuilt> {
  const { etcd, disk, clock, brokers, without = [], signal } = options;
  let catalog!: Catalog;
  const common = { ...options, data: etcd ? "" : options.data, sharesKey: true };
  const node = await runNode(common, async (site: Site): Promise<void> => {
    const { listener, security, data, logger } = site;
    const store = await openStore(options, site);
    const stored = new Catalog(await listUnlessDamaged(store), store.revision);
    const brokerReports = new BrokerReports(brokers, logger);
    const services = [linkService(Registry, { session: (link) => brokerReports.accept(link) })];
    const server = new RpcServer(
      listener,
      new Gate(security.access, clock, logger).guard(services),
      logger,
      security.tls,
    );
    site.onClose((): Promise<void> => server.close());
    const stopped = whenAborted(signal, "The rebuild was stopped, and changed nothing.");
    const reports = await Promise.race([brokerReports.done, stopped]);
    catalog = await rebuildCatalog({ reports, stored, without, nowMs: clock.wallMs() }, logger);
    await store.replace(new Map(catalog.entries().map(({ key, value }: StoreEntry) => [key, value])), catalog.revision);
    if (!etcd)
      await writeIdentity(disk, data, { clusterId: catalog.cluster!.id, formatVersion: catalog.formatVersion });
  });
  await node.close();
  return { brokers: catalog.brokers.size, shards: catalog.shards.size, topics: catalog.topics.size };
}
