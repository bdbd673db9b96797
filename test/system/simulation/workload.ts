// What applications do to the cluster while faults are injected, recorded for the checker.
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { OnDeadLetter } from "../../../gen/gantry/v1/group_pb.js";
import { Replication, Routing } from "../../../gen/gantry/v1/topic_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { queueOfKey } from "../../../src/common/model/messages/key-hash.js";
import type { Receipt } from "../../../src/common/model/encoding/send-results.js";
import type { GroupRef } from "../../../src/common/model/shard-api.js";
import { History } from "../../support/history.js";
import { select } from "../../support/shard-harness.js";
import { Client, readFrom, seenMessageOf } from "./client.js";
import type { Cluster } from "./cluster.js";
import { Consumer } from "./consumer.js";
import { type Draft, Producer } from "./producer.js";
import { TopicCallsWorkload } from "./topic-calls.js";
import type { World } from "./world.js";

const KEYS = Array.from({ length: 12 }, (_, index) => `k${index}`);
const DELAY_MS_MAX = 2000;

export class Workload {
  readonly world: World;
  readonly history: History;
  readonly client: Client;
  /** Call it once the replicas have converged. */
  noteLateFailover = () => {};
  private topics!: Record<"orders" | "fast" | "bulk" | "solo", TopicDefinition>;
  private billing!: GroupRef;
  private topicCalls!: TopicCallsWorkload;
  private sending = true;
  private readonly work: Promise<unknown>[] = [];
  private valueCount = 0;

  /** One shard gets most of the traffic, so that a seed is cheap and its faults still meet writes in flight. */
  constructor(
    private readonly cluster: Cluster,
    private readonly busyShard: number,
    /** Bursts of messages fail once and wait for their retry, or for an operator's. */
    private readonly hasOutages = false,
  ) {
    this.world = cluster.world;
    this.history = new History(() => this.world.wallMs);
    this.client = new Client(cluster);
  }

  async start(): Promise<void> {
    const { cluster, world, history } = this;
    const queues = cluster.brokers.length;
    const broker = world.pick(cluster.brokers).name;
    this.topics = {
      orders: await cluster.topic({ name: "orders", queues }),
      fast: await cluster.topic({ name: "fast", queues, replication: Replication.ASYNC }),
      // It fills segments and soon expires, so that a replica that was away needs a snapshot.
      bulk: await cluster.topic({ name: "bulk", queues, maxAgeMs: 300n }),
      solo: await cluster.topic({ name: "solo", queues: 1, routing: Routing.SINGLE, broker }),
    };
    for (const name of Object.keys(this.topics))
      history.topic(name, { async: name === "fast", expires: name === "bulk" });
    const settings = { maxAttempts: 3, backoffMs: [20n], ackTimeoutMs: 2000n, onDeadLetter: OnDeadLetter.CONTINUE };
    this.billing = await cluster.group(this.topics.orders, { name: "billing", ...settings });
    history.group("billing", { topic: "orders", order: "key", onDeadLetter: "continue" });
    const fails = (value: string) => value.startsWith("poison") || world.chance(0.05);
    for (const shard of this.topics.orders.queueShards) {
      world.spawn(new Consumer(this, this.billing, shard, fails).run());
      this.track(this.produce(shard, shard === this.busyShard ? 250 : 3000));
    }
    this.track(this.produce(this.topics.solo.queueShards[0]!, 4000));
    this.track(this.read());
    this.topicCalls = new TopicCallsWorkload(this, await cluster.topic({ name: "quotes", queues }), this.busyShard);
    this.track(this.topicCalls.run(() => this.sending));
    if (this.hasOutages) this.track(this.causeOutages());
  }

  /** Sends to the busy shard now, for a fault that wants writes in flight. */
  burst(): void {
    if (!this.sending) return;
    for (let count = this.world.integer(1, 2); count > 0; count--) {
      const producer = new Producer(this, this.busyShard);
      this.track(this.world.sleep(this.world.between(0, 5)).then(() => this.sendSomething(producer, this.busyShard)));
    }
  }

  /** Call it once the cluster is well again. Every shard must then take sends, and the group must drain. */
  async finish(): Promise<void> {
    const { client, history, topics, billing, world } = this;
    this.sending = false;
    client.lostReplyChance = 0;
    while (this.work.length > 0) await Promise.all(this.work.splice(0));
    const countFailovers = () => this.cluster.count("A shard has a new leader");
    const failovers = countFailovers();
    const countAftermath = () =>
      this.cluster.count("Serving a shard") + this.cluster.count("cut a tail that the leader does not have");
    const aftermath = countAftermath();
    if (failovers > 0) history.failover();
    for (const topic of [topics.fast, topics.solo, topics.orders]) {
      for (const shard of topic.queueShards) await new Producer(this, shard).send(topic, [[this.draft("last")]]);
    }
    for (const shard of topics.orders.queueShards) {
      for (const dueMs = world.nowMs + 30_000; !(await this.isDrained(shard)); await world.sleep(300)) {
        if (world.nowMs > dueMs) throw new Error(`The group does not drain on shard ${shard}.`);
      }
      const page = { size: 1000, token: "" };
      const { deadLetters } = await client.retry(shard, (api) => api.listDeadLetters(billing, select(), page));
      for (const { message } of deadLetters) history.deadLetter("billing", seenMessageOf(message!).value);
    }
    await this.topicCalls.finish();
    for (const [name, topic] of Object.entries(topics)) await this.readFinally(name, topic);
    // A link that went silent is noticed only seconds later. So a failover lasts from the naming of a leader until it
    // serves and the old one, which may answer async sends meanwhile, has heard of it.
    this.noteLateFailover = () => {
      if (countFailovers() > failovers || (failovers > 0 && countAftermath() > aftermath)) history.failover();
    };
  }

  private track(work: Promise<unknown>): void {
    this.work.push(work);
    this.world.spawn(work);
  }

  private draft(kind: string, more: Partial<Draft> = {}): Draft {
    const number = this.valueCount++;
    // The time to live is about as long as a retry or a failover takes, so that some make it and some do not.
    const ttlMs = number % 5 === 2 ? 1 + ((number * 37) % 150) ** 2 / 10 : undefined;
    return {
      value: `${kind}-${number}`,
      priority: number % 4 === 1 ? number % 10 : 0,
      ttlMs: ttlMs && Math.ceil(ttlMs),
      ...more,
    };
  }

  private async produce(shard: number, typicalPauseMs: number): Promise<void> {
    const producer = new Producer(this, shard);
    while (this.sending) {
      await this.sendSomething(producer, shard);
      const dueMs = this.world.nowMs + this.world.between(0, 2 * typicalPauseMs);
      while (this.sending && this.world.nowMs < dueMs)
        await this.world.sleep(Math.min(300, dueMs - this.world.nowMs + 1));
    }
  }

  private async causeOutages(): Promise<void> {
    const { world, busyShard } = this;
    const producer = new Producer(this, busyShard);
    while (this.sending) {
      await producer.send(this.topics.orders, [
        Array.from({ length: world.integer(3, 8) }, () => this.draft("outage")),
      ]);
      await world.sleep(world.between(500, 4000));
      if (world.chance(0.3)) await this.client.retry(busyShard, (api) => api.retry(this.billing, select()));
    }
  }

  private async sendSomething(producer: Producer, shard: number): Promise<unknown> {
    const { world } = this;
    const { orders, fast, bulk, solo } = this.topics;
    const some = <T>(most: number, make: () => T) => Array.from({ length: world.integer(1, most) }, make);
    if (solo.queueShards[0] === shard) return producer.send(solo, [some(2, () => this.draft("solo"))]);
    const kind = world.pick(["keyed", "keyed", "bulk", "bulk", "bulk", "fast", "half", "delayed"] as const);
    if (kind === "bulk") return producer.send(bulk, [[this.draft(kind, { bytes: world.integer(2000, 12_000) })]]);
    if (kind === "fast")
      return producer.send(
        fast,
        some(2, () => [this.draft(kind)]),
      );
    if (kind === "keyed") {
      const keys = KEYS.filter((key) => orders.queueShards[queueOfKey(key, orders.keyQueues)] === shard);
      const keyed = () => this.draft(world.chance(0.05) ? "poison" : kind, { orderKey: world.pick(keys) });
      return producer.send(
        orders,
        some(2, () => [...some(2, keyed), ...(this.valueCount % 3 === 0 ? [this.draft("bulk", { topic: bulk })] : [])]),
      );
    }
    const draft = this.draft(kind, kind === "delayed" ? { delayMs: world.integer(1, DELAY_MS_MAX) } : {});
    const [receipt] = await producer.send(orders, [[draft]], kind === "half");
    if (kind === "half")
      for (const outcome of some(2, () => world.chance(0.6))) this.track(this.end(draft, receipt!, outcome));
    else if (world.chance(0.3)) this.track(this.cancel(draft, receipt!));
    return undefined;
  }

  private async end({ value }: Draft, id: Receipt, commits: boolean): Promise<void> {
    await this.world.sleep(this.world.between(0, 600));
    const operation = commits ? this.history.commit(value) : this.history.rollback(value);
    try {
      const outcome = commits ? Outcome.COMMIT : Outcome.ROLLBACK;
      const { queue, offset } = await this.client.retry(id.shard, (api) => api.endTransaction(id, outcome));
      operation.succeeded(commits ? { queue, offset: Number(offset) } : {});
    } catch (error) {
      if (!(error instanceof GantryError) || error.code !== "TRANSACTION_CONFLICT") throw error;
      operation.failed();
    }
  }

  private async cancel({ value }: Draft, id: Receipt): Promise<void> {
    await this.world.sleep(this.world.between(0, DELAY_MS_MAX / 2));
    const operation = this.history.cancel(value);
    if (await this.client.retry(id.shard, (api) => api.cancelDelayed(this.topics.orders, id)))
      return operation.succeeded();
    operation.failed();
    this.history.alreadyEnqueued(value);
  }

  /** Follows the busy shard for a while at one broker after another, be it leader or follower. */
  private async read(): Promise<void> {
    const { world, cluster, busyShard } = this;
    while (this.sending) {
      const machine = world.pick(cluster.brokers);
      const topic = world.pick([this.topics.orders, this.topics.fast]);
      const stop = new AbortController();
      const follow = async () => {
        const broker = machine.roles?.broker;
        const replica = broker?.replicaReader(busyShard, topic);
        const shard = replica ?? broker?.shard(busyShard);
        if (!shard) return;
        const request = {
          follow: true,
          start: { place: { case: "timeMs", value: BigInt(world.wallMs - 1500) } },
        } as const;
        for await (const messages of readFrom(shard, topic, request, stop.signal)) {
          for (const message of messages) this.history.read(topic.settings!.name, message);
          if (replica)
            cluster.logs.push({ machine: machine.name, level: "debug", fields: {}, text: "A follower served a read" });
        }
      };
      const { process } = machine;
      process?.schedule(0, () => void follow().catch((error) => cluster.rejectBug(error)));
      await world.sleep(world.between(300, 1200));
      process?.schedule(0, () => stop.abort());
    }
  }

  private isDrained(shard: number): Promise<boolean> {
    return this.client.retry(shard, async (api) => {
      const { delayed, undecided } = await api.describeTopic(this.topics.orders);
      const { queues } = await api.describeGroup(this.billing);
      return (
        delayed + undecided === 0n &&
        queues.every(({ ready, inFlight, retrying, deferred }) => ready + inFlight + retrying + deferred === 0n)
      );
    });
  }

  private async readFinally(name: string, topic: TopicDefinition): Promise<void> {
    const messages = await this.client.readAll(topic);
    const earliest: Record<number, number> = {};
    for (const shard of topic.queueShards) {
      const { queues } = await this.client.retry(shard, (api) => api.describeTopic(topic));
      for (const { queue, earliestOffset } of queues) earliest[queue] = Number(earliestOffset);
    }
    const kept = messages.filter(({ queue, offset }) => name !== "bulk" || offset >= earliest[queue]!);
    this.history.finalRead(name, kept, earliest);
  }
}
