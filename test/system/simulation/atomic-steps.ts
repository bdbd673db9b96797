// A pipeline whose handlers emit, and transactions of several messages, beside the usual workload and faults.
import { randomBytes } from "node:crypto";
import { create } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { OnDeadLetter } from "../../../gen/gantry/v1/group_pb.js";
import { BatchSequenceSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { Replication } from "../../../gen/gantry/v1/topic_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { shardsOf } from "../../../src/cluster/routing/shard-lookup.js";
import type { Receipt } from "../../../src/common/model/encoding/send-results.js";
import type { GroupRef, SendBatch, ShardApi } from "../../../src/common/model/shard-api.js";
import type { Send } from "../../support/history.js";
import { incoming, select } from "../../support/shard-harness.js";
import { isSettled, seenMessageOf } from "./client.js";
import type { Cluster } from "./cluster.js";
import { Consumer, type Emits } from "./consumer.js";
import { connectBrokers } from "./forwarding.js";
import { TRANSACTION } from "./producer.js";
import type { Workload } from "./workload.js";

const KEYS = Array.from({ length: 6 }, (_, index) => `step${index}`);
const DRAIN_MS = 60_000;

export class AtomicSteps {
  readonly counts = { "emitted messages": 0, "transactions of several": 0 };
  /** Another topic that messages go to. Its owner reads it at the end. */
  otherTarget: (() => TopicDefinition) | undefined;
  private inputs!: TopicDefinition;
  private outputs!: TopicDefinition[];
  private stage!: GroupRef;
  private readonly work: Promise<unknown>[] = [];
  private sending = true;
  private valueCount = 0;

  constructor(
    private readonly cluster: Cluster,
    private readonly parts: Pick<Workload, "world" | "client" | "history">,
  ) {}

  /** Only to topics that no group reads, so that it never feeds itself. */
  readonly emitToOutputs: Emits = (lease, { orderKey }) => this.emit(this.outputs, { emittedBy: lease }, orderKey);

  async start(): Promise<void> {
    const { cluster } = this;
    const { world, client, history } = this.parts;
    const queues = cluster.brokers.length;
    this.inputs = await cluster.topic({ name: "inputs", queues });
    this.outputs = [
      await cluster.topic({ name: "outputs", queues }),
      // What an outbox sends must survive a failover here too.
      await cluster.topic({ name: "narrow", queues: 1, replication: Replication.ASYNC }),
    ];
    for (const { settings } of [this.inputs, ...this.outputs]) history.topic(settings!.name);
    const policy = { maxAttempts: 4, backoffMs: [20n], ackTimeoutMs: 2000n, onDeadLetter: OnDeadLetter.CONTINUE };
    this.stage = await cluster.group(this.inputs, { name: "stage", ...policy });
    history.group("stage", { topic: "inputs", order: "key", onDeadLetter: "continue" });
    world.spawn(connectBrokers(cluster, client));
    const emits: Emits = (lease, { orderKey }) => this.emit(this.targets(), { emittedBy: lease }, orderKey);
    for (const shard of shardsOf(this.inputs))
      world.spawn(new Consumer(this.parts, this.stage, shard, () => world.chance(0.1), emits).run());
    this.track(this.produce());
  }

  /** Call it once the cluster is well again. Afterwards this sends no more to `otherTarget`. */
  async stop(): Promise<void> {
    const { client, history } = this.parts;
    this.sending = false;
    while (this.work.length > 0) await Promise.all(this.work.splice(0));
    await this.drain(this.stage);
    for (const shard of shardsOf(this.inputs)) {
      const list = (api: ShardApi) => api.listDeadLetters(this.stage, select(), { size: 1000, token: "" });
      for (const { message } of (await client.retry(shard, list)).deadLetters)
        history.deadLetter("stage", seenMessageOf(message!).value);
    }
  }

  /** `others` are the groups that were given `emitToOutputs`. */
  async finish(others: readonly GroupRef[]): Promise<void> {
    const { client, history } = this.parts;
    for (const ref of others) await this.drain(ref);
    for (const topic of [this.inputs, ...this.outputs]) {
      await this.until(topic, async (api) => (await api.describeTopic(topic)).delayed === 0n);
      history.finalRead(topic.settings!.name, await client.readAll(topic));
    }
  }

  private drain(ref: GroupRef): Promise<void> {
    return this.until(ref.topic, async (api) => {
      const { delayed } = await api.describeTopic(ref.topic);
      const { queues, outbox } = await api.describeGroup(ref);
      return delayed + outbox === 0n && queues.every(isSettled);
    });
  }

  private async until(topic: TopicDefinition, holds: (api: ShardApi) => Promise<boolean>): Promise<void> {
    const { world, client } = this.parts;
    for (const shard of shardsOf(topic)) {
      for (const dueMs = world.nowMs + DRAIN_MS; !(await client.retry(shard, holds)); await world.sleep(300))
        if (world.nowMs > dueMs) throw new Error(`Topic ${topic.settings!.name} does not drain on shard ${shard}.`);
    }
  }

  private track(work: Promise<unknown>): void {
    this.work.push(work);
    this.parts.world.spawn(work);
  }

  private targets(): TopicDefinition[] {
    return this.otherTarget ? [...this.outputs, this.otherTarget()] : this.outputs;
  }

  private emit(
    topics: TopicDefinition[],
    origin: Pick<Send, "emittedBy" | "transaction">,
    sourceKey: string,
  ): ReturnType<Emits> {
    const { world, history } = this.parts;
    return Array.from({ length: world.integer(1, 3) }, () => {
      const [topic, body] = [world.pick(topics), `emitted-${this.valueCount++}`];
      const orderKey = world.chance(0.8) ? `${sourceKey}/${world.integer(1, 2)}` : undefined;
      const delayMs = world.chance(0.1) ? world.integer(1, 1000) : 0;
      const notBeforeMs = delayMs > 0 ? world.wallMs + delayMs - 1 : undefined;
      history.send({ topic: topic.settings!.name, value: body, orderKey, notBeforeMs, ...origin });
      if (origin.emittedBy) this.counts["emitted messages"]++;
      return {
        topic,
        message: { body, orderKey, delayMs: BigInt(delayMs), idempotencyKey: world.chance(0.1) ? body : "" },
      };
    });
  }

  /** Each input is sent plainly, or as the first message of a transaction. */
  private async produce(): Promise<void> {
    const { world, client, history } = this.parts;
    const producer = randomBytes(16);
    for (let number = 1n; this.sending; number++, await world.sleep(world.between(0, 300))) {
      const [topic, value, orderKey] = [this.inputs, `input-${number}`, world.pick(KEYS)];
      const half = world.chance(0.3);
      const delayMs = half && world.chance(0.3) ? world.integer(1, 500) : 0;
      const message = incoming(topic, { body: value, orderKey, delayMs: BigInt(delayMs) });
      const shard = topic.queueShards[message.queue]!;
      const operation = history.send({ topic: "inputs", value, orderKey, half });
      const sequence = create(BatchSequenceSchema, { producer, shard, number, firstPending: number });
      const batch: SendBatch = {
        topic,
        messages: [message],
        sequence,
        ...(half && this.transactionWith(value, orderKey)),
      };
      const [receipt] = (await client.retry(shard, (api) => api.send(batch))) as [Receipt];
      operation.succeeded();
      if (half) this.track(this.end(value, receipt));
    }
  }

  private transactionWith(value: string, orderKey: string): Pick<SendBatch, "transaction" | "others"> {
    const all = this.emit(this.targets(), { transaction: value }, orderKey);
    const others = [...new Set(all.map(({ topic }) => topic))].map((topic) => ({
      topic,
      messages: all.filter((one) => one.topic === topic).map(({ message }) => incoming(topic, message)),
    }));
    this.counts["transactions of several"]++;
    return { transaction: TRANSACTION, others };
  }

  private async end(value: string, id: Receipt): Promise<void> {
    const { world, client, history } = this.parts;
    await world.sleep(world.between(0, 1000));
    const commits = world.chance(0.7);
    const operation = commits ? history.commit(value) : history.rollback(value);
    await client.retry(id.shard, (api) => api.endTransaction(id, commits ? Outcome.COMMIT : Outcome.ROLLBACK));
    operation.succeeded();
  }
}
