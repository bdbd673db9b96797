/** The three kinds of server process. Each serves the whole public API, and forwards what it does not lead. */
import { Registry } from "../../../gen/gantry/peer/v1/registry_pb.js";
import { Replication } from "../../../gen/gantry/peer/v1/replication_pb.js";
import { createApi } from "../api/api.js";
import { Gate } from "../grpc/gate.js";
import { publicServices } from "../grpc/services.js";
import { systemClock } from "../../common/util/clock.js";
import { GantryError } from "../../common/model/errors.js";
import { checkName } from "../../common/model/names.js";
import { ClusterShards } from "../../cluster/peers/cluster-shards.js";
import { forwardingService } from "../../cluster/peers/forwarding/forwarding-service.js";
import { GrpcNetwork, linkService } from "../../cluster/peers/grpc-network.js";
import type { PeerPort } from "../../cluster/peers/peer-channel.js";
import { otherShardsVia } from "../../cluster/routing/relay-send.js";
import type { MetricsSource } from "../http/metrics.js";
import { isWildcard, parseAddress } from "../../common/rpc/address.js";
import { Admission } from "../../common/rpc/server/limits/admission.js";
import { healthService, type HealthSource } from "../../common/rpc/server/health.js";
import { ResponseBacklog } from "../../common/rpc/server/response-backlog.js";
import { RpcServer } from "../../common/rpc/server/rpc-server.js";
import type { CallInfo } from "../../common/rpc/server/server-stream.js";
import type { ServiceImplementation } from "../../common/rpc/server/service.js";
import { refuseMovedWithoutIdentity } from "../data/directory-owner.js";
import { backupService } from "../maintenance/backup-service.js";
import type { EtcdSettings } from "../config/etcd-settings.js";
import { type CommonOptions, runNode, type RunningNode, type Site } from "./node.js";
import type { BrokerPlace, Roles } from "./roles/roles.js";
import { newBroker, type RegistrationOptions, startBrokerRole } from "./roles/broker.js";
import { startBothRoles } from "./roles/lone-server.js";
import { startElectedNameServerRole, startNameServerRole } from "./roles/name-server.js";

export type { RunningNode };

export type BrokerNodeOptions = CommonOptions & RegistrationOptions;

/** What a worker needs of its broker's other processes, so that they look like one server. */
export interface Siblings extends Pick<MetricsSource, "measureProcesses"> {
  readonly readiness: HealthSource & { readonly inSync: boolean };
  siblingWith(shard: number): PeerPort | undefined;
  /** Serves `services` to the siblings. Returns them for other nodes, whose calls go on to the right process. */
  share(services: readonly ServiceImplementation[]): ServiceImplementation[];
}

export function placeOf({ advertise, zone, segmentBytes }: Omit<CommonOptions, "data">, site: Site): BrokerPlace {
  const network = new GrpcNetwork(site.security.credentials);
  site.onClose((): void => network.close());
  return {
    address: advertise ?? site.listener.address,
    advertised: advertise !== undefined,
    zone,
    segmentBytes,
    network,
  };
}

export function listen(
  options: CommonOptions & { autoCreateTopics: boolean },
  site: Site,
  roles: Roles,
  siblings?: Siblings,
): void {
  const { clock, autoCreateTopics, transportClock = systemClock } = options;
  const { logger } = site;
  const { clusterId, nameServer: directory, broker: local, brokerName: broker } = roles;
  const { access, credentials } = site.security;
  site.onClose(site.security.follow(directory.principals));
  const gate = new Gate(access, transportClock, logger);
  const shards = new ClusterShards({
    ...{ credentials, broker, local, directory, clock: transportClock, logger },
    siblingWith: siblings?.siblingWith,
    // It changes if a cluster's metadata is moved into the etcd of a name server that is already running.
    get clusterId(): string {
      return directory.clusterId!;
    },
  });
  site.onClose((): void => shards.close());
  if (local) local.otherShards = otherShardsVia(shards);
  const address = options.advertise ?? site.listener.address;
  const api = createApi({
    directory,
    shards,
    access,
    address,
    clock,
    logger,
    broker,
    autoCreateTopics,
    transportClock,
  });
  const backlog = new ResponseBacklog(transportClock);
  local?.budget.watchResponses(backlog);
  const services = publicServices({ api, clock: transportClock, logger, backlog, identify: gate.identify });
  const peers: ServiceImplementation[] = [];
  peers.push(linkService(Registry, { session: roles.acceptSession }));
  peers.push(backupService(roles));
  if (local) {
    peers.push(
      linkService(Replication, { follow: local.acceptFollower.bind(local), repair: local.acceptRepair.bind(local) }),
    );
    const { registry, nameServer } = roles;
    const hasShard = registry && ((id: number): boolean => nameServer.shard(id) !== undefined);
    peers.push(forwardingService({ clusterId, local, hasShard, clock: transportClock, logger, backlog }));
  }
  const readiness = siblings?.readiness ?? local ?? { serving: true, watch: () => (): void => undefined };
  const health = healthService(readiness, services);
  const guarded = gate.guard([...services, health, ...(siblings?.share(peers) ?? peers)]);
  const admission = new Admission(gate.screen, options.portLimits);
  const server = new RpcServer(site.listener, guarded, logger, site.security.tls, admission);
  site.onClose((): Promise<void> => server.close());
  const parts = { api, directory, clock: transportClock };
  const gateway = site.rocketmqPorts.gateway?.serve(parts);
  site.onClose(() => gateway?.close());
  const remoting = site.rocketmqPorts.remoting?.serve(parts);
  site.onClose(() => remoting?.close());
  if (site.monitor) site.monitor.remoting = remoting;
  if (local) site.onClose((): Promise<void> => local.leave());
  const metrics = (call: CallInfo): Promise<string> => {
    const principal = gate.identify(call);
    access.check(principal, "inspect", {});
    const diagnose = (): ReturnType<typeof api.diagnosis.recent> => api.diagnosis.recent(principal);
    const measureProcesses = siblings?.measureProcesses;
    return site.monitor!.scrape({ measureProcesses, directory, diagnose, unsecured: access.unsecured, broker: local });
  };
  site.front?.serve({ services: gate.guard(services), metrics, screen: gate.identify }, readiness);
  site.onClose((): void => site.front?.withdraw());
}

/** A name server and a broker in one process, on one port. Resolves once it takes calls. */
export function startNode(options: CommonOptions): Promise<RunningNode> {
  return runNode(options, async (site: Site): Promise<void> => {
    await refuseMovedWithoutIdentity(site.disk, site.data);
    const roles = await startBothRoles({ ...options, ...site, ...placeOf(options, site) }, newBroker);
    listen({ ...options, autoCreateTopics: options.autoCreateTopics ?? true }, site, roles);
  });
}

export function startNameServer(options: CommonOptions): Promise<RunningNode> {
  return runNode(options, async (site: Site): Promise<void> => {
    await refuseMovedWithoutIdentity(site.disk, site.data);
    const roles = await startNameServerRole({ ...options, ...site });
    listen({ ...options, autoCreateTopics: options.autoCreateTopics ?? false }, site, roles);
  });
}

export type EtcdNameServerOptions = Omit<CommonOptions, "data"> &
  Pick<BrokerNodeOptions, "signal"> & { etcd: EtcdSettings };

/** Waits for etcd for as long as it takes, unless `signal` aborts. */
export async function startEtcdNameServer(options: EtcdNameServerOptions): Promise<RunningNode> {
  checkDialable("a name server", options);
  const { openElection } = await import("./etcd-access.js");
  const diskless = { ...options, data: "", sharesKey: true, autoCreateTopics: options.autoCreateTopics ?? false };
  return runNode(diskless, async (site: Site): Promise<void> => {
    const place = placeOf(options, site);
    const election = await openElection(options.etcd, place.address, options.clock);
    listen(diskless, site, await startElectedNameServerRole({ ...options, ...site, ...place, election }));
  });
}

function checkDialable(what: string, { advertise, listen }: Pick<BrokerNodeOptions, "advertise" | "listen">): void {
  if (advertise || !listen || !isWildcard(parseAddress(listen).host)) return;
  throw new GantryError("INVALID_ARGUMENT", `Others cannot dial ${what} at ${listen}.`, {
    hint: "Give the address that clients and other brokers should use with --advertise HOST:PORT.",
  });
}

/** Waits for a name server for as long as it takes, unless `signal` aborts. */
export function startBroker(options: BrokerNodeOptions): Promise<RunningNode> {
  return runBrokerNode(options, async (site: Site): Promise<void> => {
    const roles = await startBrokerRole({ ...options, ...site, ...placeOf(options, site) }, newBroker);
    listen({ ...options, autoCreateTopics: options.autoCreateTopics ?? false }, site, roles);
  });
}

/** `runNode`, with the checks of a broker's settings. */
export async function runBrokerNode(
  options: BrokerNodeOptions,
  wire: (site: Site) => Promise<void>,
): Promise<RunningNode> {
  checkName("broker", options.name);
  checkDialable("a broker", options);
  return runNode({ ...options, sharesKey: true }, async (site: Site): Promise<void> => {
    for (const address of options.nameServers) site.security.checkPeer(address);
    await wire(site);
  });
}
