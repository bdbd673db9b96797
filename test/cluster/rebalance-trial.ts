// Rebalances a topic on real processes, under load, and kills a broker and the name server as it happens.
import { setTimeout as sleep } from "node:timers/promises";
import { expect, onTestFinished } from "vitest";
import type { connect } from "../../src/client/index.js";
import { check, History, type Operation } from "../support/checker.js";
import { bytesOf, plainClient } from "../support/plain-client.js";
import { PATIENCE_MS } from "../system/crash/recording.js";
import { PATIENT, ProcessCluster } from "./process-cluster.js";

const topic = "orders";
const KEYS = Array.from({ length: 40 }, (_, index) => `key${index}`);

/** `connectWith` makes the client that sends and consumes. */
export async function rebalanceUnderLoad(connectWith: typeof connect): Promise<void> {
  const cluster = await ProcessCluster.start();
  const { admin } = cluster.client;
  const addresses = cluster.nodes.map(({ address }) => address);
  const client = connectWith(addresses, { timeoutMs: PATIENCE_MS, connectTimeoutMs: PATIENCE_MS });
  onTestFinished(() => client.close({ timeoutMs: 0 }));
  await admin.createTopic({ name: topic, queues: 1 });
  await admin.updateTopic({ name: topic, queues: 3 });
  await admin.createGroup({ name: "billing", topic });
  await admin.createGroup({ name: "late", topic });
  const home = cluster.broker((await cluster.shardOf(topic)).leader);
  const plain = plainClient(cluster.brokers.find((broker) => broker !== home)!.address);
  onTestFinished(() => plain.close());

  const history = new History(Date.now);
  history.topic(topic, { rebalanced: true });
  const processed = { billing: new Set<string>(), late: new Set<string>() };
  const consume = (group: keyof typeof processed) => {
    history.group(group, { topic, order: "key" });
    return client.consume({ topic, group, concurrency: 8, onError: () => undefined }, (message) => {
      const { id, queue, offset } = message;
      history.deliver(group, "only", { value: message.text(), id, queue, offset }).processed();
      processed[group].add(message.text());
    });
  };
  consume("billing");

  const producer = client.producer({ transactionGroup: "checkout" });
  let count = 0;
  const begin = (orderKey: string, from: string, more = {}): Operation =>
    history.send({ topic, value: `m${count++}`, orderKey, producer: from, ...more });
  const send = async (orderKey: string, more = {}) => {
    const operation = begin(orderKey, "sdk");
    const receipt = await producer.send(topic, { body: operation.value, orderKey, ...more });
    operation.succeeded(receipt);
    return receipt;
  };
  const sendPlain = async (orderKey: string) => {
    const operation = begin(orderKey, "plain");
    const messages = [{ body: bytesOf(operation.value), orderKey, idempotencyKey: operation.value }];
    // A generated client resends what has no answer, as it must across any failover.
    const attempt = async () => (await plain.producer.send({ topic, messages })).results[0]!;
    await expect.poll(attempt, PATIENT).toSatisfy(({ error }: { error?: unknown }) => !error);
    const { id, queue, offset, duplicate } = await attempt();
    expect(duplicate).toBe(true);
    operation.succeeded({ id, queue, offset: Number(offset) });
  };
  const firsts = await Promise.all(KEYS.map((key) => send(key, { idempotencyKey: "first" })));
  const half = begin("held", "half", { half: true });
  const transaction = await producer.prepare(topic, { body: half.value, orderKey: "held" });
  half.succeeded({ id: transaction.id });
  expect(await admin.rebalanceTopic({ name: topic, dryRun: true })).toMatchObject({ queuesBefore: 1, queues: 3 });
  await expect.poll(async () => (await cluster.run("cluster status")).stdout, PATIENT).toContain("topic rebalance");

  let isSending = true;
  const sends: Promise<unknown>[] = [];
  const load = (async () => {
    for (; isSending; await sleep(25)) sends.push(...KEYS.slice(0, 4 + (count % 37)).map((key) => send(key)));
  })();
  await sendPlain(KEYS[0]!);
  const first = await cluster.run("topic rebalance orders");
  expect(first.stdout, first.stderr).toMatch(/now use 3 queues on 3 shards[^]*half message: 1 key/);
  for (const key of KEYS.slice(0, 6)) await sendPlain(key);

  const cutOff = admin.rebalanceTopic({ name: topic, queues: 9 }).catch(() => undefined);
  await expect
    .poll(() => cluster.nameServer.log.split("Rebalanced a topic").length, { ...PATIENT, interval: 1 })
    .toBe(3);
  await Promise.all([home.kill(), cluster.nameServer.kill()]);
  await Promise.all([cluster.nameServer.start(), home.start(), cutOff]);
  await cluster.inSync();
  isSending = false;
  await load;
  await Promise.all(sends);

  const commit = history.commit(half.value);
  await transaction.commit();
  commit.succeeded();
  expect((await send("held")).queue).toBe(0);
  const lasts = await Promise.all(KEYS.map((key) => send(key)));
  expect(new Set(lasts.map(({ queue }) => queue)).size).toBeGreaterThanOrEqual(8);
  const repeats = KEYS.map((orderKey) => producer.send(topic, { body: "again", orderKey, idempotencyKey: "first" }));
  expect(await Promise.all(repeats)).toEqual(firsts.map((receipt) => ({ ...receipt, duplicate: true })));

  consume("late");
  await expect.poll(() => [processed.billing.size, processed.late.size], PATIENT).toEqual([count, count]);
  const read = [];
  for await (const message of cluster.client.read({ topic })) read.push(message);
  const seen = read.map((message) => ({
    value: message.text(),
    id: message.id,
    queue: message.queue,
    offset: message.offset,
  }));
  history.finalRead(topic, seen, {});
  expect(check(history)).toEqual([]);

  const orderKey = KEYS[lasts.findIndex(({ queue }) => queue >= 3)]!;
  const found: string[] = [];
  for await (const { message } of admin.findMessages({ topic, orderKey })) found.push(message.id);
  expect(found.sort()).toEqual(read.flatMap((message) => (message.orderKey === orderKey ? message.id : [])).sort());
  expect((await cluster.run("cluster status")).stdout).not.toContain("topic rebalance");
  await client.close();
  await cluster.stopAndVerify();
}
