// A name server and three brokers as real processes, which keep their addresses and directories across restarts.
import { createHash } from "node:crypto";
import { readdir, readFile, rm } from "node:fs/promises";
import { join } from "node:path";
import { expect, onTestFinished } from "vitest";
import { type Client, type ClusterDescription, connect, type ConnectOptions } from "../../src/client/index.js";
import { PATIENCE_MS } from "../system/crash/recording.js";
import type { History } from "../support/checker.js";
import {
  freePort,
  GANTRY_COMMAND,
  makeTemporaryDirectory,
  runGantry,
  type RunningProcess,
  type RunResult,
  spawnGantry,
} from "../support/gantry-process.js";

export const BROKERS = ["a", "b", "c"];
/** Only a hang takes this long. */
export const SLOW = { timeout: 600_000 };
export const PATIENT = { timeout: PATIENCE_MS, interval: 100 };

export type Shard = ClusterDescription["shards"][number];

export class Node {
  /** What its next start runs. */
  command = GANTRY_COMMAND;
  protected readonly lives: RunningProcess[] = [];

  constructor(
    readonly name: string,
    readonly address: string,
    /** Empty for a name server on etcd. */
    readonly data: string,
    private readonly words: readonly string[],
  ) {}

  get process(): RunningProcess {
    return this.lives.at(-1)!;
  }

  /** Of all its lives. */
  get log(): string {
    return this.lives.map((life) => life.stderr).join("");
  }

  async start(...flags: string[]): Promise<void> {
    const place = [...(this.data ? ["--data", this.data] : []), "--listen", this.address, "--log-format", "text"];
    this.lives.push(spawnGantry([...this.words, ...place, ...flags], { command: this.command }));
    await this.process.waitFor("stdout", /listening on/);
  }

  async kill(): Promise<void> {
    await this.lives.at(-1)?.end("SIGKILL");
  }

  async stop(): Promise<void> {
    expect(await this.process.end("SIGTERM"), this.name).toMatchObject({ code: 0 });
  }

  freeze(): void {
    this.process.signal("SIGSTOP");
  }

  thaw(): void {
    this.process.signal("SIGCONT");
  }

  verify(): Promise<RunResult> {
    return runGantry(["verify", "--data", this.data]);
  }

  /** The paths of a shard's segment files, oldest first. */
  async segments(shard: number): Promise<string[]> {
    const directory = join(this.data, "shards", String(shard));
    const names = await readdir(directory).catch(() => []);
    return names
      .filter((name) => name.endsWith(".log"))
      .sort()
      .map((name) => join(directory, name));
  }

  /** Each segment's name, length and digest, without the zeros that a file is filled with ahead of its use. */
  async logDigest(shard: number): Promise<string> {
    const parts: string[] = [];
    for (const path of await this.segments(shard)) {
      const bytes = await readFile(path).catch(() => Buffer.alloc(0));
      const end = bytes.findLastIndex((byte) => byte !== 0) + 1;
      const digest = createHash("sha256").update(bytes.subarray(0, end)).digest("hex").slice(0, 16);
      if (end > 0) parts.push(`${Number(/(\d+)\.log$/.exec(path)![1])}+${end}:${digest}`);
    }
    return parts.join(" ");
  }
}

export class ProcessCluster {
  readonly client: Client;
  private readonly clients: Client[] = [];

  private constructor(
    readonly nameServer: Node,
    readonly brokers: readonly Node[],
    private readonly others: readonly Node[],
  ) {
    this.client = this.connect(nameServer.address, { timeoutMs: PATIENCE_MS, connectTimeoutMs: PATIENCE_MS });
  }

  /** Resolves once every replica is in sync. It all ends with the test, and a failed test prints the logs. */
  static async start(...brokerFlags: string[]): Promise<ProcessCluster> {
    const cluster = await ProcessCluster.plan(...brokerFlags);
    await cluster.start();
    return cluster;
  }

  /** The same, with no process started yet. */
  static async plan(...brokerFlags: string[]): Promise<ProcessCluster> {
    const root = await makeTemporaryDirectory();
    const ports = new Set<number>();
    while (ports.size <= BROKERS.length) ports.add(await freePort());
    const [own, ...addresses] = [...ports].map((port) => `127.0.0.1:${port}`) as [string, ...string[]];
    const nameServer = new Node("nameserver", own, join(root, "nameserver"), ["nameserver"]);
    const brokers = BROKERS.map((name, index) => {
      const words = ["broker", "--name", name, "--nameserver", own, ...brokerFlags];
      return new Node(name, addresses[index]!, join(root, name), words);
    });
    return ProcessCluster.of(root, nameServer, brokers);
  }

  /** Starts nothing. `others` are only ended and logged with the rest. */
  static of(root: string, nameServer: Node, brokers: readonly Node[], others: readonly Node[] = []): ProcessCluster {
    const cluster = new ProcessCluster(nameServer, brokers, others);
    onTestFinished(async ({ task }) => {
      await Promise.all(cluster.clients.map((client) => client.close({ timeoutMs: 0 })));
      await Promise.all(cluster.nodes.map((node) => node.kill()));
      if (task.result?.state === "fail") console.error(cluster.mergedLog());
      await rm(root, { recursive: true, force: true });
    });
    return cluster;
  }

  get nodes(): Node[] {
    return [this.nameServer, ...this.brokers, ...this.others];
  }

  async start(): Promise<void> {
    await Promise.all(this.nodes.map((node) => node.start()));
    await this.inSync();
  }

  broker(name: string | undefined): Node {
    return this.brokers.find((broker) => broker.name === name)!;
  }

  connect(address: string | string[] = this.nameServer.address, options: ConnectOptions = {}): Client {
    this.clients.push(connect(address, options));
    return this.clients.at(-1)!;
  }

  run(words: string, input?: string): Promise<RunResult> {
    return runGantry(words.split(" "), { input: input ?? "", env: { GANTRY_SERVER: this.nameServer.address } });
  }

  /** Those that have replicas. */
  async shards(): Promise<Shard[]> {
    return (await this.client.admin.describeCluster()).shards.filter(({ single }) => !single);
  }

  /** The shard that holds a topic's first queue. */
  async shardOf(topic: string): Promise<Shard> {
    const { status } = await this.client.admin.describeTopic(topic);
    return (await this.shards()).find(({ id }) => id === status.queues[0]!.shard)!;
  }

  /** The broker that leads the most shards. */
  async busiest(): Promise<Node> {
    const shards = await this.shards();
    const led = ({ name }: Node) => shards.filter(({ leader }) => leader === name).length;
    return this.brokers.toSorted((a, b) => led(b) - led(a))[0]!;
  }

  /** Resolves once every shard has three replicas in its in-sync set, and its leader is feeding the other two. */
  async inSync(): Promise<void> {
    const replicas = async () =>
      (await this.shards()).map(({ leader, inSync, lagBytes }) =>
        inSync.filter((name) => name === leader || name in lagBytes).sort(),
      );
    await expect
      .poll(replicas, PATIENT)
      .toSatisfy(
        (all: string[][]) => all.length >= BROKERS.length && all.every((names) => names.join() === BROKERS.join()),
      );
  }

  /** Resolves once no shard counts on the broker. */
  async without({ name }: Node): Promise<void> {
    const counting = async () => (await this.shards()).filter(({ inSync }) => inSync.includes(name));
    await expect.poll(counting, PATIENT).toEqual([]);
  }

  /** Waits for the logs to come to rest byte for byte the same, and records them. */
  async recordReplicas(history: History): Promise<void> {
    await this.inSync();
    for (const { id } of await this.shards()) {
      const digests = async () => {
        const all = await Promise.all(this.brokers.map((broker) => broker.logDigest(id)));
        this.brokers.forEach(({ name }, index) => history.replica(`shard ${id}`, name, all[index]!));
        return all;
      };
      await expect.poll(digests, PATIENT).toSatisfy((all: string[]) => new Set(all).size === 1 && all[0] !== "");
    }
  }

  async stopAndVerify(): Promise<void> {
    await Promise.all(this.clients.map((client) => client.close()));
    await this.nameServer.stop();
    await Promise.all(this.brokers.map((broker) => broker.stop()));
    for (const { code, stdout, stderr } of await Promise.all(
      this.nodes.flatMap((node) => (node.data ? node.verify() : [])),
    )) {
      expect(code, stdout + stderr).toBe(0);
    }
  }

  private mergedLog(): string {
    const lines = this.nodes.flatMap(({ name, log }) =>
      log.split("\n").map((line) => `${line.slice(11, 23)} ${name} ${line.slice(25, 400)}`),
    );
    return lines.sort().slice(-300).join("\n");
  }
}
