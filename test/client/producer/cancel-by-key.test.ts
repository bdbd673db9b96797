import { expect, it } from "vitest";
import { all, bodies, failure, range, setUp } from "../harness.js";

const HOUR_MS = 3_600_000;

it("finds and cancels the pending timers of a key on every shard, and no others", async () => {
  const { client, admin, producer, restart, advanceClock } = await setUp();
  const timer = (body: string, ...lookupKeys: string[]) => ({ body, lookupKeys, delayMs: HOUR_MS });
  const find = async (query: object) =>
    (await all(admin.findMessages({ topic: "timeouts", lookupKey: "a", pageSize: 100, ...query }))).map(
      ({ state }) => state,
    );
  await producer.send("timeouts", { body: "now", lookupKeys: ["a"] });
  await producer.send("other", timer("elsewhere", "a"));
  const sent = await producer.sendBatch("timeouts", [
    ...range(700).map((n) => ({ ...timer("dropped", "a", "a", `n${n}`), orderKey: `k${n}` })),
    timer("kept", "b"),
  ]);
  expect(new Set(sent.map(({ id }) => id.slice(0, 4))).size).toBe(2);
  await producer.cancelDelayed("timeouts", sent[0]!.id);
  expect(await producer.cancelDelayed("timeouts", { lookupKey: "n1" })).toBe(1);
  await restart();

  expect((await find({})).sort()).toEqual([...range(698).map(() => "delayed"), "enqueued"]);
  expect(await find({ delayed: true })).toHaveLength(698);
  expect(await find({ delayed: true, until: new Date(1000) })).toEqual([]);
  const counts = await Promise.all(range(2).map(() => producer.cancelDelayed("timeouts", { lookupKey: "a" })));
  expect(counts[0]! + counts[1]!).toBe(698);
  expect(await find({})).toEqual(["enqueued"]);
  expect((await admin.describeTopic("timeouts")).status.delayed).toBe(1);

  await producer.send("timeouts", timer("again", "a"));
  await advanceClock(HOUR_MS + 1000);
  await expect.poll(async () => (await bodies(client, "timeouts")).sort()).toEqual(["again", "kept", "now"]);
  await expect.poll(() => bodies(client, "other")).toEqual(["elsewhere"]);
  expect(await producer.cancelDelayed("timeouts", { lookupKey: "a" })).toBe(0);
  expect((await failure(producer.cancelDelayed("timeouts", { lookupKey: "" }))).code).toBe("INVALID_ARGUMENT");
  expect((await failure(producer.cancelDelayed("none", { lookupKey: "a" }))).code).toBe("TOPIC_NOT_FOUND");
});

it("cancels the timers of a transaction once it is committed, whichever shards they went to", async () => {
  const { client, admin, producer } = await setUp();
  await admin.createTopic({ name: "timeouts", queues: 4 });
  const timers = range(4).map((queue) => ({ topic: "timeouts", queue, lookupKeys: ["a"], delayMs: HOUR_MS }));
  const transaction = await client.producer({ transactionGroup: "shop" }).prepareAll([{ topic: "orders" }, ...timers]);
  expect(await producer.cancelDelayed("timeouts", { lookupKey: "a" })).toBe(0);
  await transaction.commit();
  expect(await producer.cancelDelayed("timeouts", { lookupKey: "a" })).toBe(4);
  expect((await admin.describeTopic("timeouts")).status.delayed).toBe(0);
});
