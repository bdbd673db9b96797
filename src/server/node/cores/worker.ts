/**
 * One worker of a broker with several cores. It is a node like any other, except that it hosts only some of the broker's
 * replicas, and has its connections and its metadata from the supervisor.
 */
import type { Socket } from "node:net";
import { isMessage, type Message } from "@bufbuild/protobuf";
import { ForwardRequestSchema } from "../../../../gen/gantry/peer/v1/forwarding_pb.js";
import { SessionRequestSchema } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import { FollowRequestSchema, RepairRequestSchema } from "../../../../gen/gantry/peer/v1/replication_pb.js";
import type { Broker } from "../../../cluster/broker/broker.js";
import { type Decision, Metadata } from "../../../cluster/nameserver/metadata/metadata.js";
import { NameServer } from "../../../cluster/nameserver/name-server.js";
import { refer } from "../../../cluster/nameserver/sessions/referral.js";
import { Catalog } from "../../../cluster/nameserver/store/catalog.js";
import type { StoreChange, StoreEntry } from "../../../cluster/nameserver/store/store.js";
import type { PeerPort } from "../../../cluster/peers/peer-channel.js";
import { HEARTBEAT_TICKS, TICK_MS } from "../../../common/model/cluster/cluster-timing.js";
import { Listener } from "../../../common/rpc/server/listener.js";
import type { ServiceImplementation } from "../../../common/rpc/server/service.js";
import { systemClock } from "../../../common/util/clock.js";
import { type Logger, silentLogger } from "../../../common/util/logger.js";
import { nodeDisk } from "../../../engine/log/disk/node-disk.js";
import type { HeldDefinitions } from "../../../engine/shard/shard-engine.js";
import type { MetricLines } from "../../http/exposition.js";
import { watchCoreLoad } from "../core-load.js";
import { createLogger } from "../logging.js";
import { runNode, type RunningNode, type Site } from "../node.js";
import { newBroker } from "../roles/broker.js";
import { listen, placeOf, type Siblings } from "../start-node.js";
import type { Ipc } from "./ipc.js";
import { privatePort, servePrivately } from "./private-port.js";
import {
  type BrokerState,
  PRIVATE_PORT,
  type SupervisorCalls,
  type WorkerCalls,
  type WorkerSetup,
} from "./protocol.js";
import { relayed } from "./relay.js";

/** The shard that a call from another node is about, by its first request. */
function shardOf(first: Message): number | undefined {
  if (isMessage(first, ForwardRequestSchema)) return first.step.case === "hello" ? first.step.value.shard : undefined;
  if (isMessage(first, FollowRequestSchema))
    return first.step.case === "hello" ? first.step.value.copy?.shard : undefined;
  if (isMessage(first, RepairRequestSchema)) return first.copy?.shard;
  return "shard" in first ? (first.shard as number) : undefined;
}

/** A copy of the supervisor's catalog. The supervisor sends each change before the answer to the swap that made it. */
class WorkerMetadata extends Metadata {
  stale: boolean = false;

  constructor(private readonly supervisor: Ipc<SupervisorCalls>) {
    super();
  }

  override isStale(): boolean {
    return this.stale;
  }

  change<Result>(decide: (catalog: Catalog) => Decision<Result>): Promise<Result> {
    return this.decideUntilSwapped(decide, (change: StoreChange) => this.supervisor.ask("swap", change));
  }

  override apply(writes: StoreChange["writes"], revision: number): void {
    super.apply(writes, revision);
  }

  override adopt(catalog: Catalog): void {
    super.adopt(catalog);
  }
}

export class Worker implements WorkerCalls {
  private logger: Logger = silentLogger;
  private readonly metadata: WorkerMetadata;
  private readonly owners: Map<number, number> = new Map();
  private readonly listeners: Map<string, Listener> = new Map();
  private readonly watchers: Set<() => void> = new Set();
  private serving: boolean = false;
  // The supervisor calls what needs these only after `boot`.
  private setup!: WorkerSetup;
  private site!: Site;
  private broker!: Broker;
  private node!: RunningNode;

  constructor(private readonly supervisor: Ipc<SupervisorCalls>) {
    this.metadata = new WorkerMetadata(supervisor);
    supervisor.serve<WorkerCalls>(this, (): Logger => this.logger);
  }

  assign(shard: number, worker: number): void {
    this.owners.set(shard, worker);
  }

  adopt(entries: StoreEntry[], revision: number): void {
    this.metadata.adopt(new Catalog(entries, revision));
  }

  apply(writes: StoreChange["writes"], revision: number): void {
    this.metadata.apply(writes, revision);
  }

  update({ serving, isStale, nameServers }: BrokerState): void {
    this.metadata.stale = isStale;
    this.metadata.nameServers = nameServers;
    this.serving = serving;
    for (const watcher of [...this.watchers]) watcher();
  }

  ping(): void {}

  async boot(setup: WorkerSetup): Promise<void> {
    const { settings, identity, index, ports, folder } = (this.setup = setup);
    const logger = (this.logger = createLogger({ level: settings.logLevel!, format: settings.logFormat! }));
    const bind = (address: string, port: string): Promise<Listener> => Promise.resolve(this.listenerFor(address, port));
    const options = {
      ...settings,
      logger,
      bind,
      disk: nodeDisk,
      clock: systemClock,
      isCoreBusy: watchCoreLoad(systemClock),
      workerFolder: folder,
    };
    this.node = await runNode({ ...options, sharesKey: true }, async (site: Site): Promise<void> => {
      this.site = site;
      const nameServer = new NameServer(this.metadata, logger, () => this.supervisor.ask("reports"));
      const share = { workers: ports.workers.length, has: (shard: number) => this.owners.get(shard) === index };
      const broker = newBroker({ ...options, ...site, ...placeOf(options, site), share }, identity, nameServer);
      this.broker = broker;
      const roles = { clusterId: identity.clusterId, nameServer, broker, brokerName: identity.broker };
      listen(options, site, { ...roles, acceptSession: (link) => refer(this.metadata, link) }, this.siblings());
    });
  }

  openLoneShards(): Promise<HeldDefinitions> {
    return this.broker.openLoneShards();
  }

  start(): void {
    const { broker } = this;
    const report = (): void => this.supervisor.tell("report", broker.reports(), broker.serving);
    broker.watch(report);
    broker.start();
    setInterval(report, HEARTBEAT_TICKS * TICK_MS);
    report();
  }

  loneShardsServe(): Promise<void> {
    return this.broker.loneShardsServe();
  }

  connect(port: string, socket: Socket | undefined): void {
    if (socket) this.listeners.get(port)!.add(socket);
  }

  measure(): Promise<MetricLines> {
    return this.site.monitor!.measure(this.setup.index, this.broker);
  }

  stop(): Promise<void> {
    return this.node.close();
  }

  private listenerFor(address: string, port: string): Listener {
    const listener = new Listener(address);
    this.listeners.set(port, listener);
    return listener;
  }

  private siblings(): Siblings {
    const { broker, site, watchers } = this;
    const { index, ports } = this.setup;
    const workers = ports.workers.map((address: string): PeerPort => privatePort(address, ports.secret));
    const siblingWith = (shard: number | undefined): PeerPort | undefined => {
      const owner = this.owners.get(shard ?? -1) ?? index;
      return owner === index ? undefined : workers[owner];
    };
    const route = (first: Message): PeerPort | undefined =>
      isMessage(first, SessionRequestSchema)
        ? privatePort(ports.supervisor, ports.secret)
        : siblingWith(shardOf(first));
    const isServing = (): boolean => this.serving;
    return {
      siblingWith,
      measureProcesses: () => this.supervisor.ask("measureProcesses"),
      readiness: {
        get serving(): boolean {
          return isServing();
        },
        get inSync(): boolean {
          return broker.inSync;
        },
        watch(changed: () => void): () => void {
          watchers.add(changed);
          return (): void => void watchers.delete(changed);
        },
      },
      share: (services: readonly ServiceImplementation[]): ServiceImplementation[] => {
        servePrivately(site, this.listenerFor(ports.workers[index]!, PRIVATE_PORT), ports.secret, services);
        return services.map((service: ServiceImplementation): ServiceImplementation => relayed(service, route));
      },
    };
  }
}
