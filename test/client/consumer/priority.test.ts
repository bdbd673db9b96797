import { expect, it } from "vitest";
import { all, backlog, failure, gate, quiet, range, SETTLED, setUp } from "../harness.js";

const GROUP = { name: "g", topic: "t" };
const CONSUME = { topic: "t", group: "g", ...quiet };

it("starts an urgent message before all that is prefetched from another shard, and a key's in order", async () => {
  const { client, admin, producer } = await setUp();
  await admin.createTopic({ name: "t", queues: 2 });
  await producer.sendBatch(
    "t",
    range(50).map(() => ({ body: "usual", queue: 0 })),
  );
  const [started, held] = [gate(), gate()];
  const seen: string[] = [];
  client.consume(CONSUME, async (message) => {
    seen.push(`${message.text()} ${message.priority}`);
    started.open();
    await held.opened;
  });
  await started.opened;
  const before = (await backlog(client, GROUP)).inFlight;
  await producer.send("t", { body: "a", priority: 3, queue: 1 });
  await producer.send("t", { body: "b", priority: 9, queue: 0 });
  await producer.send("t", { body: "c", priority: 6, orderKey: "k" });
  await expect.poll(async () => (await backlog(client, GROUP)).inFlight).toBe(before + 3);
  // The answer to this comes after those deliveries.
  await admin.describeGroup(GROUP);
  held.open();
  await expect.poll(() => seen.length).toBe(53);
  expect(seen.slice(0, 5)).toEqual(["usual 0", "b 9", "c 6", "a 3", "usual 0"]);
});

it("gives a rate limit to the shard with urgent messages", async () => {
  const { client, admin, producer } = await setUp();
  await admin.createTopic({ name: "t", queues: 2 });
  await admin.createGroup({ ...GROUP, rateLimit: 100 });
  await producer.sendBatch(
    "t",
    range(400).map((n) => ({ queue: n % 2, priority: n % 2 })),
  );
  const seen: number[] = [];
  client.consume({ ...CONSUME, concurrency: 4 }, ({ priority }) => void seen.push(priority));
  // The shard without any may have had the first permits.
  const since = () => seen.slice(seen.includes(1) ? seen.indexOf(1) : Infinity).slice(0, 80);
  await expect.poll(() => since().length, { timeout: 60_000 }).toBe(80);
  expect(since().filter((priority) => priority === 1).length).toBeGreaterThan(56);
});

it.each([
  { concurrency: 1, batchSize: 1 },
  { concurrency: 4, batchSize: 1 },
  { concurrency: 2, batchSize: 7 },
])("keeps each key's order among mixed priorities and failures, with %j", { timeout: 240_000 }, async (options) => {
  const { client, admin, producer } = await setUp();
  await admin.createGroup({ ...GROUP, topic: (await admin.createTopic({ name: "t" })).name, backoffMs: [1] });
  const messages = range(600).map((n) => ({
    body: `${n}`,
    orderKey: `k${n % 23}`,
    priority: n % 7 ? 0 : (n * n) % 10,
  }));
  await producer.sendBatch("t", messages.slice(0, 400));
  const done: number[][] = range(23).map(() => []);
  client.consumeBatches({ ...CONSUME, ...options }, async (batch) => {
    if (batch.some((one) => one.attempt === 1 && Number(one.text()) % 61 === 0)) throw new Error("once");
    await new Promise(setImmediate);
    for (const number of batch.map((one) => Number(one.text()))) done[number % 23]!.push(number);
  });
  for (let at = 400; at < 600; at += 50) await producer.sendBatch("t", messages.slice(at, at + 50));
  await expect.poll(() => backlog(client, GROUP), { timeout: 200_000 }).toEqual(SETTLED);
  expect(done).toEqual(range(23).map((key) => range(600).filter((n) => n % 23 === key)));
});

it("does not start a message that expires in its prefetch, and goes on with the key", async () => {
  const { client, admin, producer, url } = await setUp({ http: "127.0.0.1:0" });
  const held = gate();
  const seen: unknown[] = [];
  await client.consume(CONSUME, async (message) => {
    seen.push([message.text(), message.ttlMs]);
    await held.opened;
  }).ready;
  const [, stale] = await producer.sendBatch("t", [
    { body: "first", orderKey: "k" },
    { body: "stale", orderKey: "k", ttlMs: 400 },
    { body: "fresh", orderKey: "k", ttlMs: 600_000 },
  ]);
  await new Promise((resolve) => setTimeout(resolve, 900));
  held.open();
  await expect.poll(() => backlog(client, GROUP)).toEqual(SETTLED);
  expect(seen).toEqual([
    ["first", undefined],
    ["fresh", 600_000],
  ]);
  expect((await admin.describeGroup(GROUP)).figures).toMatchObject({ expired: 1 });
  const [found] = await all(admin.findMessages({ topic: "t", id: stale!.id }));
  expect(found!.standings).toMatchObject([{ state: "expired" }]);
  expect(await (await fetch(`${url}/metrics`)).text()).toMatch(/^gantry_group_expired_total\{.*group="g"\} 1$/m);
});

it("refuses a priority or a time to live that is out of range", async () => {
  const { producer } = await setUp();
  const faults = [{ priority: 10 }, { priority: -1 }, { priority: 1.5 }, { ttlMs: 0 }, { ttlMs: NaN }, { ttlMs: 1e12 }];
  for (const fault of faults) expect((await failure(producer.send("t", fault))).message).toMatch(/priority|ttlMs/);
});
