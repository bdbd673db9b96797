import type { DescMessage } from "@bufbuild/protobuf";
import { prepareDirectory, shardDirectory } from "../../../src/server/data/data-directory.js";
import { type Cleanup, unwind } from "../../../src/server/node/node.js";
import type { BrokerPlace, RoleOptions, Roles } from "../../../src/server/node/roles/roles.js";
import { startBothRoles } from "../../../src/server/node/roles/lone-server.js";
import { newBroker, startBrokerRole } from "../../../src/server/node/roles/broker.js";
import { type NameServerOptions, startNameServerRole } from "../../../src/server/node/roles/name-server.js";
import type { Replica } from "../../../src/cluster/replica/replica.js";
import { GantryError } from "../../../src/common/model/errors.js";
import type { Logger } from "../../../src/common/util/logger.js";
import type { Acceptor } from "../../../src/common/model/cluster/network.js";
import { SimulatedDisk } from "../../support/simulated-disk.js";
import type { Host, SimulatedNetwork } from "./network.js";
import { SlowDisk } from "./slow-disk.js";
import { Process, type World } from "./world.js";

export const DATA = "/data";

export interface MachineOptions {
  role: "nameserver" | "broker" | "both";
  /** Default: the machine's name. */
  brokerName?: string;
  nameServer: string;
  zone?: string | undefined;
  segmentBytes: number;
  /** In place of `role`. */
  start?: (options: RoleOptions & BrokerPlace & NameServerOptions) => Promise<Roles>;
  log(machine: string, level: keyof Logger, fields: Record<string, unknown>, text: string): void;
}

/** A host with a disk, on which one of the product's real roles is started, stopped and made to fail. */
export class Machine implements Host {
  disk!: SimulatedDisk;
  process: Process | undefined;
  powered = true;
  /** Set once it has started. */
  roles: Roles | undefined;
  /** Why the last start failed. */
  startError: GantryError | undefined;
  typicalSyncMs = 2;
  onDiskChange: (path: string) => void = () => undefined;
  /** How long a stop waits for its clients' calls to end. The port is closed to peers meanwhile. */
  drainMs = 0;
  private cleanups: Cleanup[] = [];
  private isStopping = false;
  private isPortClosed = false;

  constructor(
    readonly name: string,
    private readonly world: World,
    private readonly network: SimulatedNetwork,
    readonly options: MachineOptions,
  ) {
    network.hosts.set(name, this);
    this.wipe();
  }

  acceptor(method: string): Acceptor<DescMessage, DescMessage> | undefined {
    if (this.isPortClosed) return undefined;
    const { acceptSession, broker } = this.roles ?? {};
    const acceptors: Record<string, unknown> = {
      session: acceptSession,
      follow: broker?.acceptFollower.bind(broker),
      repair: broker?.acceptRepair.bind(broker),
    };
    return acceptors[method] as Acceptor<DescMessage, DescMessage> | undefined;
  }

  /** A look inside, for judging only. */
  replica(shard: number): Replica | undefined {
    return this.roles?.broker?.["replicas"].get(shard);
  }

  files(shard: number, ending = ""): string[] {
    const prefix = `${shardDirectory(DATA, shard)}/`;
    return this.disk.paths().filter((path) => path.startsWith(prefix) && path.endsWith(ending));
  }

  hasFolder(shard: number): boolean {
    return this.disk["directories"].has(shardDirectory(DATA, shard));
  }

  /** Does nothing if it runs. */
  start(): void {
    if (this.process) return;
    this.world.note(`${this.name} starts`);
    const process = (this.process = new Process(this.world));
    this.powered = true;
    this.startError = undefined;
    this.cleanups = [];
    this.isStopping = this.isPortClosed = false;
    this.startRole(process).then(
      (roles) => void (process.alive && (this.roles = roles)),
      (caught) => {
        if (!process.alive) return;
        this.startError = GantryError.from(caught);
        this.options.log(this.name, "error", { err: this.startError }, "It could not start");
        this.kill();
      },
    );
  }

  /** What SIGTERM does: a handover, and then a clean stop. */
  leave(): Promise<void> {
    const broker = this.roles?.broker;
    if (this.roles && this.drainMs > 0) this.cleanups.push(() => this.closePort());
    if (broker) this.cleanups.push(() => broker.leave());
    return this.stop();
  }

  /** A clean stop. One that is still starting is killed. */
  async stop(): Promise<void> {
    const { process } = this;
    if (!process || !this.roles) return this.kill();
    this.world.note(`${this.name} is told to stop`);
    await new Promise<void>((resolve) => {
      process.onDeath.add(resolve);
      process.schedule(0, () => {
        this.isStopping = true;
        unwind(this.cleanups)
          .catch((err) => this.options.log(this.name, "error", { err }, "It closed badly"))
          .finally(() => this.world.after(0, () => process.alive && this.kill()));
      });
    });
  }

  /** The page cache survives. */
  kill(): void {
    if (this.process) this.world.note(`${this.name} exits`);
    this.end(true);
  }

  cutPower(): void {
    this.world.note(`${this.name} loses power`);
    this.disk = this.disk.powerCut();
    this.powered = false;
    this.end(false);
  }

  /** No sync of a log returns until the returned function is called. */
  hangDisk(): () => void {
    const { process } = this;
    const release = this.disk.holdSyncs(/\.log$/);
    process?.onDeath.add(release);
    return () => (process?.alive ? void process.schedule(0, release) : release());
  }

  /** For a machine that is down. */
  wipe(): void {
    this.disk = new SimulatedDisk({ seed: this.world.integer(0, 2 ** 30) });
  }

  private closePort(): Promise<void> {
    this.isPortClosed = true;
    for (const end of this.network.ends)
      if (end.host === this && !end.dials) for (const one of [end, end.peer]) one.reset();
    return new Promise((resolve) => this.process!.schedule(this.drainMs, resolve));
  }

  private end(tellsPeers: boolean): void {
    const { process } = this;
    this.process = this.roles = undefined;
    process?.die();
    if (process) this.network.terminate(process, tellsPeers);
  }

  private async startRole(process: Process): Promise<Roles> {
    const { world, name, cleanups } = this;
    const { role, brokerName = name, nameServer, segmentBytes, log } = this.options;
    const logAt = (level: keyof Logger) => (fields: Record<string, unknown>, text: string) =>
      void (process.alive && log(name, level, fields, text));
    const options = {
      data: DATA,
      disk: new SlowDisk(this.disk, process, {
        delayMs: (syncs) => world.latency(syncs ? this.typicalSyncMs : 0.1),
        changing: (path) => this.onDiskChange(path),
      }),
      clock: process,
      logger: { debug: logAt("debug"), info: logAt("info"), warn: logAt("warn"), error: logAt("error") },
      onClose: (cleanup: Cleanup) => void cleanups.push(cleanup),
      isStopping: () => this.isStopping,
      address: name,
      zone: this.options.zone,
      advertised: true,
      segmentBytes,
      network: this.network.from(this, process),
    };
    if (this.options.start) return this.options.start(options);
    await prepareDirectory(options.disk, DATA);
    if (role === "nameserver") return startNameServerRole(options);
    if (role === "both") return startBothRoles(options, newBroker);
    return startBrokerRole({ ...options, name: brokerName, nameServers: nameServer.split(",") }, newBroker);
  }
}
