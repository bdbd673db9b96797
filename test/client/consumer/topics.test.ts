import { expect, it, onTestFinished } from "vitest";
import type { GantryError } from "../../../src/client/index.js";
import * as v1 from "../../../src/client/v1/index.js";
import { backlog, failure, gate, quiet, range, SETTLED, setUp } from "../harness.js";

const messages = (count: number, more: object = {}) => range(count).map((n) => ({ body: `${n}`, ...more }));

it("follows topics as they are created and deleted, and through a restart, and misses no first message", async () => {
  const { client, admin, producer, restart } = await setUp();
  await producer.send("orders.eu", { body: "too old" });
  const seen = new Set<string>();
  const errors: string[] = [];
  const onError = (error: Error) => errors.push((error as GantryError).code);
  const options = { topic: ["orders.*", "refunds"], group: "audit", from: "latest", onError } as const;
  await client.consume(options, (message) => seen.add(`${message.topic} ${message.text()}`)).ready;
  const send = async (...topics: string[]) => {
    const body = `${seen.size}`;
    await Promise.all([...topics, "ordersx"].map((topic) => producer.send(topic, { body })));
    await expect.poll(() => topics.filter((topic) => !seen.has(`${topic} ${body}`))).toEqual([]);
  };
  await send("orders.eu", "orders.us", "refunds");
  await admin.deleteTopic("orders.us");
  await admin.deleteTopic("refunds");
  await send("orders.eu", "orders.us");
  expect(errors).toEqual([]);

  await admin.deleteGroup({ topic: "orders.us", name: "audit" });
  await expect.poll(() => errors).toEqual(["GROUP_NOT_FOUND"]);
  await send("orders.eu");
  await admin.createGroup({ topic: "orders.us", name: "audit", from: "latest" });
  await send("orders.us");

  await restart();
  await send("orders.eu", "orders.new");
  expect([...seen].filter((line) => /too old|ordersx/.test(line))).toEqual([]);
  expect((await admin.listTopics()).map(({ name }) => name)).not.toContain("refunds");
});

it("keeps one concurrency, each topic's order, and a fair share for each of many topics", async () => {
  const { client, admin, producer } = await setUp();
  const topics = range(40).map((n) => `t.${n}`);
  await Promise.all(topics.map((name) => admin.createTopic({ name, queues: 1 })));
  await Promise.all(topics.map((topic, n) => producer.sendBatch(topic, messages(n ? 25 : 2000, { orderKey: "k" }))));
  const next = new Map(topics.map((topic) => [topic, 0]));
  const joined = gate();
  let [running, most, total, bigWhenOthersDone] = [0, 0, 0, 0];
  const consumer = client.consume({ topic: "t.*", group: "g", concurrency: 4, prefetch: 64 }, async (message) => {
    most = Math.max(most, ++running);
    await joined.opened;
    await new Promise(setImmediate);
    if (Number(message.text()) === next.get(message.topic)) next.set(message.topic, next.get(message.topic)! + 1);
    if (message.topic !== "t.0") bigWhenOthersDone = next.get("t.0")!;
    running--;
    total++;
  });
  await consumer.ready;
  // The same key in four topics runs side by side.
  await expect.poll(() => most).toBe(4);
  const held = await Promise.all(topics.map((topic) => backlog(client, { topic, name: "g" })));
  expect(held.reduce((sum, { inFlight }) => sum + inFlight, 0)).toBeLessThanOrEqual(64);
  joined.open();
  await expect.poll(() => total).toBe(2000 + 39 * 25);
  expect([...next.values()]).toEqual([2000, ...range(39).map(() => 25)]);
  expect(most).toBe(4);
  expect(bigWhenOthersDone).toBeLessThan(1000);
  await consumer.close();
  expect(await backlog(client, { topic: "t.0", name: "g" })).toEqual(SETTLED);
});

it("serves batches and loops, and refuses at once what can never work", async () => {
  const { client, admin, producer } = await setUp();
  for (const topic of ["a.1", "a.2"]) await producer.sendBatch(topic, messages(5));
  let count = 0;
  await client.consumeBatches({ topic: "a.*", group: "batch", limit: 10 }, (batch) => (count += batch.length)).closed;
  for await (const message of client.messages({ topic: ["a.1", "a.2"], group: "loop", limit: 10 })) {
    await message.ack();
    count++;
  }
  expect(count).toBe(20);

  for (const topic of ["*.eu", "a.**", [], ["a.1", "no good"]])
    expect(() => client.consume({ topic, group: "g" }, () => {})).toThrow(/pattern|empty|valid topic/);
  await admin.createGroup({ topic: "a.2", name: "g", order: "none" });
  const refusal = (options: object) =>
    failure(client.consume({ topic: "a.*", group: "g", ...quiet, ...options }, () => {}).ready);
  expect((await refusal({ order: "key" })).code).toBe("GROUP_MISMATCH");
  expect((await refusal({ from: { 0: 1 } })).code).toBe("INVALID_ARGUMENT");
  expect((await refusal({ topic: "none.*", filter: "a =" })).code).toBe("INVALID_FILTER");
});

it("takes turns among a plain stub's topics under one max_messages, and withdraws a deleted topic's leases", async () => {
  const { address, admin, producer } = await setUp({ shards: 1 });
  const topics = ["a.1", "a.2", "a.3"];
  for (const topic of topics) await producer.sendBatch(topic, messages(40));
  const stub = v1.createClient(v1.Consumer, address);
  onTestFinished(() => stub.close());
  const order: string[] = [];
  const held = new Set<string>();
  let deleted = "";
  const joined = gate();
  const ack = (lease: string) => joined.opened.then(() => (held.delete(lease), stub.ack({ leases: [lease] })));
  const acks: Promise<unknown>[] = [];
  for await (const response of stub.pull({ topics: ["a.*"], group: "g" })) {
    if (response.joinedAtMs > 0n && response.topic === "") joined.open();
    for (const lease of response.withdrawnLeases) held.delete(lease);
    if (response.topicError) expect([response.topic, response.topicError.code]).toEqual([deleted, "TOPIC_NOT_FOUND"]);
    for (const { lease } of response.messages) {
      expect(held.add(lease).size).toBe(1);
      if (order.push(response.topic) === 30) await admin.deleteTopic((deleted = response.topic));
      else acks.push(ack(lease));
    }
    if (order.filter((topic) => topic !== deleted).length === 80) break;
  }
  await Promise.all(acks);
  for (const topic of topics) expect(order.slice(0, 30).filter((one) => one === topic).length).toBeGreaterThan(2);
});
