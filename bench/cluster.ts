import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { type Client, type ClusterDescription, connect } from "../src/client/index.js";
import { GANTRY_COMMAND } from "./broker.js";
import { Child, withDirectory } from "./processes.js";
import { ensure } from "./scenario.js";

const BROKERS = ["a", "b", "c"];
const IN_SYNC_MS_MAX = 120_000;
const POLL_MS = 100;

/** A real name server and three brokers on fresh data directories, and a client of them. */
export class Cluster {
  readonly address: string;
  readonly client: Client;
  private readonly directory: string;
  private readonly brokers: Map<string, { process: Child; address: string }> = new Map();

  private constructor(directory: string, address: string) {
    this.directory = directory;
    this.address = address;
    this.client = connect(address);
  }

  static with<T>(use: (cluster: Cluster) => Promise<T>): Promise<T> {
    return withDirectory(async (directory: string) => {
      const data = join(directory, "nameserver");
      const nameServer = new Child([GANTRY_COMMAND, "nameserver", "--data", data, "--listen", "127.0.0.1:0"]);
      const cluster = new Cluster(directory, await nameServer.listening());
      try {
        await Promise.all(BROKERS.map((name) => cluster.start(name)));
        await cluster.inSync();
        return await use(cluster);
      } catch (error) {
        console.error(`The name server's log ends:\n${nameServer.stderr}`);
        for (const [name, { process }] of cluster.brokers) console.error(`The log of ${name} ends:\n${process.stderr}`);
        throw error;
      } finally {
        await cluster.client.close({ timeoutMs: 0 });
        const children = [nameServer, ...Array.from(cluster.brokers.values(), ({ process }) => process)];
        await Promise.all(children.map((child) => child.end("SIGKILL")));
      }
    });
  }

  process(name: string): Child {
    return this.brokers.get(name)!.process;
  }

  /** A broker that has run before gets its address again. */
  async start(name: string): Promise<void> {
    const listen = this.brokers.get(name)?.address ?? "127.0.0.1:0";
    const flags = ["--name", name, "--data", join(this.directory, name), "--nameserver", this.address];
    const broker = { process: new Child([GANTRY_COMMAND, "broker", ...flags, "--listen", listen]), address: listen };
    this.brokers.set(name, broker);
    broker.address = await broker.process.listening();
  }

  inSync(): Promise<ClusterDescription["shards"]> {
    return untilInSync(this.client);
  }
}

/** Waits until every shard has three replicas in sync. */
export async function untilInSync(client: Client): Promise<ClusterDescription["shards"]> {
  const deadlineMs = performance.now() + IN_SYNC_MS_MAX;
  for (;;) {
    const { shards } = await client.admin.describeCluster();
    const complete = shards.filter(({ leader, inSync, lagBytes }) =>
      BROKERS.every((name) => inSync.includes(name) && (name === leader || name in lagBytes)),
    );
    if (complete.length === BROKERS.length) return shards;
    ensure(performance.now() < deadlineMs, `the replicas are not in sync: ${JSON.stringify(shards)}`);
    await sleep(POLL_MS);
  }
}
