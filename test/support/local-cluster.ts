import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect } from "vitest";
import {
  type BrokerNodeOptions,
  type RunningNode,
  startBroker,
  startNameServer,
} from "../../src/server/node/start-node.js";
import { connect } from "../../src/client/index.js";
import { systemClock } from "../../src/common/util/clock.js";
import { nodeDisk } from "../../src/engine/log/disk/node-disk.js";

type Extra = Partial<
  Pick<BrokerNodeOptions, "segmentBytes" | "autoCreateTopics" | "logger" | "advertise" | "listen" | "http" | "rocketmq">
> & {
  replicas?: number;
};

/** A name server and brokers in this process, on real files and sockets. Nodes keep their ports across restarts. */
export class LocalCluster {
  nameServer!: RunningNode;
  readonly brokers = new Map<string, RunningNode>();

  private constructor(
    readonly root: string,
    private readonly extra: Extra,
  ) {}

  /** Resolves once every shard has all its replicas in sync. */
  static async start(names = ["a", "b", "c"], extra: Extra = {}): Promise<LocalCluster> {
    const cluster = new LocalCluster(await mkdtemp(join(tmpdir(), "gantry-cluster-")), extra);
    await cluster.startNameServer();
    for (const name of names) await cluster.startBroker(name);
    await cluster.settled();
    return cluster;
  }

  address(broker: string): string {
    return this.brokers.get(broker)!.address;
  }

  async startNameServer(): Promise<void> {
    const options = { ...this.extra, data: join(this.root, "nameserver"), disk: nodeDisk, clock: systemClock };
    this.nameServer = await startNameServer({ ...options, listen: this.nameServer?.address });
  }

  async startBroker(name: string, extra: Extra = {}): Promise<RunningNode> {
    const options = { data: join(this.root, name), listen: this.brokers.get(name)?.address, ...this.extra, ...extra };
    const nameServers = [this.nameServer.address];
    const node = await startBroker({ ...options, name, nameServers, disk: nodeDisk, clock: systemClock });
    this.brokers.set(name, node);
    return node;
  }

  async status() {
    const client = connect(this.nameServer.address);
    try {
      return await client.admin.describeCluster();
    } finally {
      await client.close();
    }
  }

  async settled(replicas = Math.min(this.extra.replicas ?? 3, this.brokers.size)): Promise<void> {
    const isSettled = async () =>
      (await this.status()).shards.every(
        ({ inSync, epoch, single }) => epoch > 0 && (single || inSync.length >= replicas),
      );
    await expect.poll(isSettled, { timeout: 30_000, interval: 50 }).toBe(true);
  }

  async close(): Promise<void> {
    await Promise.all([this.nameServer, ...this.brokers.values()].map((node) => node.close()));
    await rm(this.root, { recursive: true, force: true });
  }
}
