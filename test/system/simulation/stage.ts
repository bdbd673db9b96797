// Scripted stories on a simulated cluster: one topic, on one shard that `a` leads at first.
import { expect } from "vitest";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { formatMessageId } from "../../../src/common/model/ids.js";
import type { Receipt } from "../../../src/common/model/encoding/send-results.js";
import { check, History } from "../../support/checker.js";
import { incoming, type TopicInit } from "../../support/shard-harness.js";
import { Client } from "./client.js";
import { Cluster, type ClusterOptions } from "./cluster.js";
import type { Machine } from "./machine.js";
import type { SimulatedNetwork } from "./network.js";
import { Producer } from "./producer.js";
import { World } from "./world.js";

/** Each story is told with this many different timings. */
const SEEDS = Number(process.env.STORY_SEEDS ?? 3);

export class Stage {
  readonly network: SimulatedNetwork;
  readonly ns: Machine;
  readonly client: Client;
  readonly history: History;
  readonly shard: number;
  readonly a: Machine;
  readonly b: Machine;
  readonly c: Machine;
  private readonly producer: Producer;
  private fillCount = 0;

  constructor(
    readonly world: World,
    readonly cluster: Cluster,
    readonly topic: TopicDefinition,
  ) {
    this.network = cluster.network;
    this.ns = cluster.nameServer;
    this.client = new Client(cluster);
    this.history = new History(() => world.wallMs);
    this.shard = topic.queueShards[0]!;
    this.a = cluster.leaderOf(this.shard);
    [this.b, this.c] = cluster.followersOf(this.shard) as [Machine, Machine];
    this.producer = new Producer(this, this.shard);
  }

  get leader(): Machine {
    return this.cluster.leaderOf(this.shard);
  }

  logOf(machine: Machine) {
    return machine.replica(this.shard)!.engine!.log;
  }

  /** Resends until the messages are confirmed. */
  send(...values: string[]): Promise<Receipt[]> {
    return this.producer.send(this.topic, [values.map((value) => ({ value }))]);
  }

  /** Sends about this much, in messages of 3 KB. */
  async fill(kibibytes: number): Promise<void> {
    for (let sent = 0; sent < kibibytes; sent += 3) {
      await this.producer.send(this.topic, [[{ value: `fill-${this.fillCount++}`, bytes: 3000 }]]);
    }
  }

  /** One try at one broker. */
  async offer(machine: Machine, value: string, timeoutMs = 200): Promise<Receipt | GantryError> {
    const { topic, shard } = this;
    const operation = this.history.send({ topic: "orders", value });
    const batch = { topic, messages: [incoming(topic, value)] };
    const [outcome] = await this.client
      .call(machine, shard, (api) => api.send(batch), timeoutMs)
      .catch((error: GantryError) => [error]);
    if (!(outcome instanceof GantryError)) operation.succeeded({ ...outcome, id: formatMessageId(outcome!) });
    else if (!outcome.outcomeUnknown) operation.failed();
    return outcome!;
  }

  /** The leader alone stores it, and so it is not confirmed. The stall lasts until the returned function is called. */
  async strand(machine: Machine, value: string): Promise<() => void> {
    const release = this.network.stall(({ from, step }) => from === machine.name && step === "bytes");
    const before = this.logOf(machine).endPosition;
    expect(await this.offer(machine, value)).toMatchObject({ outcomeUnknown: true });
    expect(this.logOf(machine).syncedPosition).toBeGreaterThan(before);
    return release;
  }

  /** Resolves with the broker that the name server names, once it is one of these and serves. */
  async ledBy(...machines: Machine[]): Promise<Machine> {
    const serves = () => machines.includes(this.leader) && this.client.servers(this.shard).includes(this.leader);
    await this.world.until(`${machines.map(({ name }) => name).join(" or ")} to lead`, serves);
    return this.leader;
  }

  inSync(...machines: Machine[]): Promise<void> {
    const names = machines
      .map(({ name }) => name)
      .sort()
      .join();
    const stored = () => this.cluster.record(this.shard).inSync.toSorted().join();
    return this.world.until(
      () => `the in-sync set ${names}, not ${stored()}`,
      () => stored() === names,
    );
  }

  /** Restarts the other brokers, so that `target` comes to lead. */
  async handTo(target: Machine): Promise<void> {
    await this.cluster.converged();
    const others = this.cluster.brokers.filter((machine) => machine !== target);
    for (const machine of others) machine.kill();
    await this.world.until(`${target.name} to be named`, () => this.leader === target);
    for (const machine of others) machine.start();
    await this.ledBy(target);
  }

  /** What `gantry cluster force-leader --yes` does. */
  async force(broker = "") {
    const { nameServer } = this.ns.roles!;
    const order = { shard: this.shard, broker, reports: await nameServer.reports(), nowMs: this.world.wallMs };
    const { before } = await nameServer.changes.force(order);
    this.cluster.guarding = false;
    return nameServer.changes.force(order, before.epoch);
  }

  async stored(): Promise<string[]> {
    return (await this.client.readAll(this.topic)).map(({ value }) => value);
  }

  /** Starts whatever is down, waits for identical logs, has the checker judge, and returns what the topic holds. */
  async verdict(): Promise<string[]> {
    const { cluster, history, topic, shard } = this;
    for (const machine of cluster.machines) machine.start();
    await cluster.converged();
    const messages = await this.client.readAll(topic);
    const { queues } = await this.client.retry(shard, (api) => api.describeTopic(topic));
    history.finalRead("orders", messages, { 0: Number(queues[0]!.earliestOffset) });
    expect(check(history)).toEqual([]);
    return messages.map(({ value }) => value).filter((value) => !value.startsWith("fill-"));
  }
}

export function story(tell: (stage: Stage) => Promise<void>, options: ClusterOptions & { topic?: TopicInit } = {}) {
  return async () => {
    for (let seed = 1; seed <= SEEDS; seed++) {
      const lines: string[] = [];
      const world = new World(seed, (line) => lines.push(line));
      const run = async () => {
        const cluster = new Cluster(world, options);
        await cluster.start();
        const stage = new Stage(world, cluster, await cluster.topic({ name: "orders", queues: 1, ...options.topic }));
        stage.history.topic("orders", {
          async: "replication" in (options.topic ?? {}),
          expires: !!options.topic?.maxAgeMs,
        });
        cluster.guard();
        await tell(stage);
      };
      await world.run(run).catch((cause: Error) => {
        const log = lines.filter((line) => !line.includes(" debug: ")).slice(-30);
        throw new Error([`Seed ${seed}: ${cause.message}`, ...log].join("\n"), { cause });
      });
    }
  };
}
