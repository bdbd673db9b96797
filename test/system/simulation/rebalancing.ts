// A keyed topic that is rebalanced, up to three times, beside the usual workload and faults. Its sends go through the
// product's routing, by way of routers that come and go, and whose definition of the topic may be stale.
import { randomBytes } from "node:crypto";
import { create } from "@bufbuild/protobuf";
import { KeyMoves, MoveKeysRequestSchema } from "../../../gen/gantry/peer/v1/key_moves_pb.js";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { OnDeadLetter } from "../../../gen/gantry/v1/group_pb.js";
import { Edge } from "../../../gen/gantry/v1/message_pb.js";
import { BatchSequenceSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { spreadQueues } from "../../../src/cluster/nameserver/placement/spread-queues.js";
import { routeSend } from "../../../src/cluster/routing/route-send.js";
import { type ShardLookup, shardsOf } from "../../../src/cluster/routing/shard-lookup.js";
import type { Receipt, SendOutcome } from "../../../src/common/model/encoding/send-results.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { formatMessageId } from "../../../src/common/model/ids.js";
import { queueOfKey } from "../../../src/common/model/messages/key-hash.js";
import type { GroupRef, SendBatch, ShardApi } from "../../../src/common/model/shard-api.js";
import type { Operation } from "../../support/history.js";
import { incoming, select } from "../../support/shard-harness.js";
import { isSettled, seenMessageOf } from "./client.js";
import type { Cluster } from "./cluster.js";
import { Consumer, type Emits } from "./consumer.js";
import { connectBrokers, newRouter } from "./forwarding.js";
import { TRANSACTION } from "./producer.js";
import type { Workload } from "./workload.js";

const TOPIC = "spreading";
const KEYS = Array.from({ length: 10 }, (_, index) => `key${index}`);
const PATIENCE_MS = 120_000;

interface Draft {
  body: string;
  orderKey: string;
  idempotencyKey?: string;
  delayMs?: bigint;
}

export class Rebalancing {
  readonly counts = { rebalances: 0, "relayed sends": 0, "staying keys": 0, "repeats of a moved key": 0 };
  /** Every version so far. */
  private readonly versions: TopicDefinition[] = [];
  private readonly groups: { ref: GroupRef; shards: Set<number> }[] = [];
  private readonly work: Promise<unknown>[] = [];
  private sending = true;
  private valueCount = 0;

  constructor(
    private readonly cluster: Cluster,
    private readonly parts: Pick<Workload, "world" | "client" | "history">,
    private readonly emits?: Emits,
  ) {}

  get refs(): GroupRef[] {
    return this.groups.map(({ ref }) => ({ ...ref, topic: this.topic }));
  }

  get topic(): TopicDefinition {
    return this.versions.at(-1)!;
  }

  async start(): Promise<void> {
    const { world, history } = this.parts;
    this.versions.push(await this.cluster.topic({ name: TOPIC, queues: world.integer(1, 2) }));
    history.topic(TOPIC, { rebalanced: true });
    await this.addGroup("first");
    world.spawn(connectBrokers(this.cluster, this.parts.client));
    for (const shard of shardsOf(this.topic)) this.track(this.sendNumbered(shard));
    this.track(this.sendPlain());
    this.track(this.operate());
  }

  /** Call it once the cluster is well again. */
  async finish(): Promise<void> {
    const { world, client, history } = this.parts;
    this.sending = false;
    while (this.work.length > 0) await Promise.all(this.work.splice(0));
    // A rebalance whose answer came too late may have been stored all the same.
    const stored = await this.cluster.askNameServer(async (nameServer) => nameServer.topic(TOPIC));
    if (stored && stored.version > this.topic.version) {
      this.versions.push(stored);
      this.consumeEverywhere();
    }
    const { topic } = this;
    for (const { group } of this.groups.map(({ ref }) => ref)) {
      const isDrained = async (api: ShardApi) => {
        const { delayed, undecided } = await api.describeTopic(topic);
        const { queues } = await api.describeGroup({ topic, group });
        const isFinished = queues.every(isSettled);
        return delayed + undecided === 0n && isFinished;
      };
      for (const shard of shardsOf(topic)) {
        for (const dueMs = world.nowMs + PATIENCE_MS; !(await client.retry(shard, isDrained)); await world.sleep(300))
          if (world.nowMs > dueMs) throw new Error(`Group ${group.settings!.name} does not drain on shard ${shard}.`);
        const list = (api: ShardApi) => api.listDeadLetters({ topic, group }, select(), { size: 1000, token: "" });
        for (const { message } of (await client.retry(shard, list)).deadLetters)
          history.deadLetter(group.settings!.name, seenMessageOf(message!).value);
      }
    }
    history.finalRead(TOPIC, await client.readAll(topic), {});
  }

  private track(work: Promise<unknown>): void {
    this.work.push(work);
    this.parts.world.spawn(work);
  }

  private newRouter(): ShardLookup {
    return newRouter(this.cluster, this.parts.client);
  }

  private async addGroup(name: string): Promise<void> {
    const { world, history } = this.parts;
    const start = { place: { case: "edge", value: Edge.EARLIEST } } as const;
    const backoffMs = [world.pick([20n, 400n, 1200n])];
    const settings = {
      name,
      start,
      maxAttempts: 3,
      backoffMs,
      ackTimeoutMs: 2000n,
      onDeadLetter: OnDeadLetter.CONTINUE,
    };
    history.group(name, { topic: TOPIC, order: "key", onDeadLetter: "continue" });
    this.groups.push({
      ref: await this.cluster.askNameServer(() => this.cluster.group(this.topic, settings)),
      shards: new Set(),
    });
    this.consumeEverywhere();
  }

  private consumeEverywhere(): void {
    const { world } = this.parts;
    const fails = (value: string) => value.startsWith("poison") || world.chance(0.1);
    for (const { ref, shards } of this.groups) {
      for (const shard of shardsOf(this.topic).filter((id) => !shards.has(id))) {
        shards.add(shard);
        world.spawn(new Consumer(this.parts, { ...ref, topic: this.topic }, shard, fails, this.emits).run());
      }
    }
  }

  private async operate(): Promise<void> {
    const { world, client } = this.parts;
    for (let steps = world.integer(1, 3); steps > 0; steps--) {
      await world.sleep(world.between(300, 4000));
      const queues = this.topic.queueShards.length + world.integer(1, 5);
      const topic = await this.cluster.askNameServer(async (nameServer) => {
        const seen = nameServer.topic(TOPIC)!;
        if (seen.queueShards.length === queues) return seen;
        await nameServer.rebalanceTopic(seen, spreadQueues(seen, nameServer.shards(), queues));
        // An earlier try, whose answer was given up on, may have made the change meanwhile.
        const stored = nameServer.topic(TOPIC)!;
        return stored.queueShards.length === queues ? stored : undefined;
      });
      if (!topic) continue;
      world.note(`operator: rebalanced to ${topic.queueShards.join()}`);
      this.versions.push(topic);
      this.counts.rebalances++;
      this.consumeEverywhere();
      // The node that was asked may die before it has told some shard.
      for (const shard of shardsOf(topic).filter(() => world.chance(0.6))) {
        const move = (api: ShardApi) =>
          api.administer(KeyMoves.method.moveKeys, { topic }, create(MoveKeysRequestSchema));
        this.counts["staying keys"] += (await client.retry(shard, move)).stayingKeys;
      }
    }
    await world.sleep(world.between(0, 1500));
    await this.addGroup("late");
  }

  private draft(keys: readonly string[], more: Partial<Draft> = {}): Draft {
    const { world } = this.parts;
    return {
      body: `${world.chance(0.05) ? "poison" : "moving"}+${this.valueCount++}`,
      orderKey: world.pick(keys),
      ...more,
    };
  }

  private begin({ body: value, orderKey, delayMs }: Draft, producer: string, half = false): Operation {
    const { world, history } = this.parts;
    const notBeforeMs = delayMs === undefined ? undefined : world.wallMs + Number(delayMs);
    return history.send({ topic: TOPIC, value, orderKey, producer, notBeforeMs, half });
  }

  private route(router: ShardLookup, drafts: Draft[], more: Partial<SendBatch> = {}): Promise<SendOutcome[]> {
    const topic = this.parts.world.chance(0.8) ? this.topic : this.parts.world.pick(this.versions);
    return routeSend(router, { topic, messages: drafts.map((draft) => incoming(topic, draft)), ...more });
  }

  private confirm(operation: Operation, outcome: SendOutcome, { orderKey }: Draft): Receipt {
    if (outcome instanceof GantryError) throw outcome;
    const { queue, offset } = outcome;
    operation.succeeded({ id: formatMessageId(outcome), queue, offset: offset < 0 ? undefined : offset });
    if (queue !== queueOfKey(orderKey, this.topic.keyQueues)) this.counts["relayed sends"]++;
    return outcome;
  }

  private async pause(dueMs: number, error: unknown): Promise<void> {
    const { world } = this.parts;
    if (!(error instanceof GantryError && error.retryable) || world.nowMs > dueMs) throw error;
    await world.sleep(world.between(20, 150));
  }

  /** As the SDK does: several batches at a time, and after a failure again from the first that has no answer. */
  private async sendNumbered(shard: number): Promise<void> {
    const { world } = this.parts;
    const { queueShards, keyQueues } = this.topic;
    const keys = KEYS.filter((key) => queueShards[queueOfKey(key, keyQueues)] === shard);
    const producer = randomBytes(16);
    let router = this.newRouter();
    for (let number = 0; this.sending && keys.length > 0; await world.sleep(world.between(0, 700))) {
      const pending = Array.from({ length: world.integer(1, 3) }, () => {
        const kind = world.chance(0.88) ? "plain" : world.pick(["half", "delayed"]);
        const more = kind === "delayed" ? { delayMs: BigInt(world.integer(1, 3000)) } : {};
        const drafts = Array.from({ length: kind === "plain" ? world.integer(1, 3) : 1 }, () => this.draft(keys, more));
        const operations = drafts.map((draft) => this.begin(draft, `lane ${shard}`, kind === "half"));
        return { number: BigInt(++number), drafts, operations, transaction: kind === "half" ? TRANSACTION : undefined };
      });
      for (const startMs = world.nowMs; pending.length > 0;) {
        if (world.chance(0.1)) router = this.newRouter();
        const common = { producer, shard, firstPending: pending[0]!.number };
        const resendAgeMs = BigInt(Math.ceil(world.nowMs - startMs));
        const answers = pending.map(async ({ number, drafts, transaction }) => {
          const sequence = create(BatchSequenceSchema, { ...common, number, resendAgeMs });
          return this.route(router, drafts, { sequence, transaction });
        });
        void Promise.allSettled(answers);
        try {
          for (const answer of answers) {
            const outcomes = await answer;
            const { drafts, operations, transaction } = pending.shift()!;
            const receipts = outcomes.map((outcome, index) =>
              this.confirm(operations[index]!, outcome, drafts[index]!),
            );
            if (transaction) this.track(this.commit(drafts[0]!, receipts[0]!));
          }
        } catch (error) {
          await this.pause(startMs + PATIENCE_MS, error);
        }
      }
    }
  }

  private async commit({ body }: Draft, id: Receipt): Promise<void> {
    const { world, client, history } = this.parts;
    await world.sleep(world.between(0, 2000));
    const operation = history.commit(body);
    const { queue, offset } = await client.retry(id.shard, (api) => api.endTransaction(id, Outcome.COMMIT));
    operation.succeeded({ queue, offset: Number(offset) });
  }

  /** As a generated client does: with idempotency keys and no numbers. It also repeats sends of long before. */
  private async sendPlain(): Promise<void> {
    const { world } = this.parts;
    const router = this.newRouter();
    const sent: Draft[] = [];
    for (; this.sending; await world.sleep(world.between(0, 700))) {
      const isRepeat = sent.length > 0 && world.chance(0.3);
      const draft = isRepeat ? world.pick(sent) : this.draft(KEYS, { idempotencyKey: `once${this.valueCount}` });
      const operation = this.begin(draft, "plain");
      for (const dueMs = world.nowMs + PATIENCE_MS; operation.outcome === "unknown";) {
        try {
          const { queue } = this.confirm(operation, (await this.route(router, [draft]))[0]!, draft);
          if (isRepeat && queue >= this.topic.keyQueues) this.counts["repeats of a moved key"]++;
        } catch (error) {
          await this.pause(dueMs, error);
        }
      }
      if (!isRepeat) sent.push(draft);
    }
  }
}
