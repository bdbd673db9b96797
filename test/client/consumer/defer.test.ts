import { expect, it, onTestFinished, vi } from "vitest";
import { type Client, DeferError } from "../../../src/client/index.js";
import { plainClient } from "../../support/plain-client.js";
import { all, range, setUp } from "../harness.js";

const GROUP = { topic: "orders", name: "partner" };
const JOIN = { topic: "orders", group: "partner" };
const HOUR_MS = 3_600_000;
const PATIENT = { timeout: 60_000, interval: 20 };

const figuresOf = (client: Client) => async () => (await client.admin.describeGroup(GROUP)).figures;

it("costs no attempt however often it is done, keeps the attempts that have failed, and is no error", async () => {
  const { client, admin, producer } = await setUp();
  await admin.createGroup({ ...GROUP, maxAttempts: 2, backoffMs: [0] });
  await producer.send("orders", { body: "a" });
  const [attempts, onError] = [[] as number[], vi.fn()];
  client.consume({ ...JOIN, onError }, ({ attempt }) => {
    attempts.push(attempt);
    if (attempts.length === 20) throw new Error("once");
    if (attempts.length < 40) throw new DeferError(1);
  });
  await expect.poll(figuresOf(client), PATIENT).toMatchObject({ backlog: 0, dead: 0 });
  expect(attempts).toEqual(range(40).map((index) => (index < 20 ? 1 : 2)));
  expect(onError).toHaveBeenCalledOnce();
});

it("holds up its key alone, through a restart, and is shown as deferred", async () => {
  const { client, admin, producer, restart, advanceClock } = await setUp();
  const [first] = await producer.sendBatch(
    "orders",
    ["a1", "a2", "a3", "b1"].map((body) => ({ body, orderKey: body[0]! })),
  );
  const done: string[] = [];
  let isBusy = true;
  client.consume({ ...JOIN, concurrency: 4, onError: () => undefined }, (message) => {
    if (isBusy && message.text() === "a1") throw new DeferError(HOUR_MS);
    done.push(message.text());
  });
  const waiting = { backlog: 3, deferred: 1, blocked: 2, retrying: 0 };
  await expect.poll(figuresOf(client), PATIENT).toMatchObject(waiting);
  isBusy = false;
  await restart();
  await expect
    .poll(() => admin.describeGroup(GROUP), PATIENT)
    .toMatchObject({
      figures: { ...waiting, members: 1 },
      findings: [{ kind: "deferred", severity: "info" }],
      status: { blockers: [{ orderKey: "a", deferred: true, attempts: 0, waiting: 2 }] },
    });
  const [found] = await all(admin.findMessages({ topic: "orders", id: first!.id }));
  expect(found!.standings).toMatchObject([{ state: "deferred", attempts: 0, retryAt: expect.any(Date) }]);
  expect(done).toEqual(["b1"]);
  await advanceClock(HOUR_MS);
  await expect.poll(() => done, PATIENT).toEqual(["b1", "a1", "a2", "a3"]);
});

it("puts whole batches back, more of them than stay in memory", async () => {
  const { client, admin, producer, restart } = await setUp({ shards: 1 });
  await admin.createTopic({ name: "orders", queues: 1 });
  await producer.sendBatch(
    "orders",
    range(12_000).map(() => ({ body: "m" })),
  );
  const attempts: number[] = [];
  let isBusy = true;
  client.consumeBatches({ ...JOIN, batchSize: 500, onError: () => undefined }, (messages) => {
    if (isBusy) throw new DeferError(HOUR_MS);
    attempts.push(...messages.map(({ attempt }) => attempt));
  });
  const waiting = { deferred: 12_000, retrying: 0, ready: 0 };
  await expect.poll(figuresOf(client), PATIENT).toMatchObject(waiting);
  isBusy = false;
  await restart();
  expect(await figuresOf(client)()).toMatchObject(waiting);
  expect(await admin.retryMessages({ ...JOIN, all: true })).toMatchObject({ retried: 12_000 });
  await expect.poll(figuresOf(client), PATIENT).toMatchObject({ backlog: 0 });
  expect(new Set(attempts)).toEqual(new Set([1]));
});

it("is a method of an iterator's message", async () => {
  const { client, producer } = await setUp();
  await producer.send("orders", { body: "a" });
  let deferredAtMs = 0;
  for await (const message of client.messages(JOIN)) {
    expect(message.attempt).toBe(1);
    if (deferredAtMs > 0) {
      expect(Date.now() - deferredAtMs).toBeGreaterThanOrEqual(198);
      await message.ack();
      break;
    }
    expect(() => message.defer(-1)).toThrow(/delayMs/);
    deferredAtMs = Date.now();
    await message.defer(200);
  }
  expect(() => new DeferError(NaN)).toThrow(/delayMs/);
});

it("is a call for plain clients, which refuses a wait past the limit and names ended leases", async () => {
  const { client, producer, address } = await setUp();
  await producer.send("orders", { body: "a" });
  const stub = plainClient(address);
  onTestFinished(() => stub.close());
  const stream = stub.consumer.pull(JOIN);
  const leases = (await stream.take(1)).map(({ lease }) => lease);
  await expect(stub.consumer.defer({ leases, delayMs: 2n ** 60n })).rejects.toMatchObject({ code: "LIMIT_EXCEEDED" });
  expect(await stub.consumer.defer({ leases, delayMs: BigInt(HOUR_MS) })).toMatchObject({ staleLeases: [] });
  expect(await stub.consumer.defer({ leases, delayMs: 0n })).toMatchObject({ staleLeases: leases });
  expect(await figuresOf(client)()).toMatchObject({ deferred: 1 });
});
