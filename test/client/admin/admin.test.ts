import { describe, expect, it } from "vitest";
import { GantryError, GiveUpError } from "../../../src/client/index.js";
import { all, backlog, clientOf, failure, quiet, range, SETTLED, setUp } from "../harness.js";
import { Relay } from "../relay.js";

const group = { topic: "t", name: "g" };
const failed = { topic: "t", group: "g" };

describe("admin", () => {
  it("manages topics", async () => {
    const { admin, producer } = await setUp();
    const topic = {
      name: "t",
      queues: 2,
      routing: "cluster",
      replication: "sync",
      retentionMs: 0,
      maxAgeMs: 0,
      maxBytes: 0,
      idempotencyWindowMs: 86_400_000,
    };
    expect(await admin.createTopic({ name: "t", queues: 2, retentionMs: 0 })).toEqual({ ...topic, created: true });
    expect(await admin.createTopic({ name: "t", queues: 2 })).toEqual({ ...topic, created: false });
    expect((await failure(admin.createTopic({ name: "t", queues: 3 }))).code).toBe("TOPIC_EXISTS");
    expect(await admin.updateTopic({ name: "t", maxBytes: 2 ** 40 })).toEqual({ ...topic, maxBytes: 2 ** 40 });
    await producer.send("t", { queue: 1 });
    await producer.send("t", { delayMs: 60_000 });
    expect((await admin.describeTopic("t")).status).toMatchObject({
      delayed: 1,
      queues: [{ nextOffset: 0 }, { nextOffset: 1 }],
    });
    expect(await admin.purgeTopic("t")).toEqual({ purged: 1 });
    expect(await admin.findOffsets({ topic: "t", at: "earliest" })).toEqual({ 0: 0, 1: 1 });
    expect(await admin.listTopics()).toMatchObject([{ name: "t" }]);
    await admin.deleteTopic("t");
    expect(await admin.listTopics()).toEqual([]);
    expect(await admin.describeCluster()).toMatchObject({ brokers: [{ live: true }], shards: [{ id: 0 }, { id: 1 }] });
  });

  it("manages groups", async () => {
    const { client, admin, producer } = await setUp();
    await Promise.all(range(5).map(() => producer.send("t", { queue: 0, tag: "a" })));
    const settings = {
      ...group,
      order: "queue",
      tags: ["a"],
      filter: "n IS NULL",
      from: new Date(5),
      maxAttempts: 2,
      backoffMs: [1, 2],
      onDeadLetter: "continue",
    } as const;
    const { created, ...made } = await admin.createGroup(settings);
    expect([created, made]).toMatchObject([true, { ...settings, mode: "shared", ackTimeoutMs: 30_000, paused: false }]);
    expect(await admin.listGroups({ topic: "t" })).toEqual([made]);
    expect(await admin.pauseGroup(group)).toEqual({ ...made, paused: true });
    expect(await admin.resumeGroup(made)).toEqual(made);
    expect(await admin.updateGroup({ ...group, tags: [] })).toEqual({ ...made, tags: [] });
    const seek = { ...group, queue: 0, to: 3 };
    expect(await admin.seekGroup({ ...seek, dryRun: true })).toEqual([
      { queue: 0, fromOffset: 0, toOffset: 3, effect: { replayed: 0, skipped: 3, unblocked: 0, approximate: true } },
    ]);
    expect(await backlog(client, group)).toEqual({ ...SETTLED, ready: 5 });
    await admin.seekGroup(seek);
    expect(await backlog(client, group)).toEqual({ ...SETTLED, ready: 2 });
  });

  it("shows what failed and why, page by page, and acts on it", async () => {
    const { client, admin, producer } = await setUp();
    await admin.createGroup({ ...group, backoffMs: [3_600_000] });
    await Promise.all(range(12).map((index) => producer.send("t", { orderKey: `k${index}`, lookupKeys: ["all"] })));
    await client.consume({ ...failed, limit: 12, ...quiet }, ({ orderKey }) => {
      throw orderKey === "k0" ? new Error("timeout") : new GiveUpError(`bad ${orderKey}`);
    }).closed;
    const { blockers } = (await admin.describeGroup(group)).status;
    expect(blockers.filter(({ dead }) => !dead)).toMatchObject([
      { orderKey: "k0", error: "timeout", retryAt: expect.any(Date) },
    ]);
    expect(await all(admin.findMessages({ topic: "t", orderKey: "k0" }))).toMatchObject([
      { state: "enqueued", standings: [{ group: "g", state: "retrying", attempts: 1, error: "timeout" }] },
    ]);
    expect(await all(admin.findMessages({ topic: "t", lookupKey: "all", pageSize: 5 }))).toHaveLength(12);
    expect(await all(admin.listDeadLetters({ ...failed, pageSize: 2 }))).toHaveLength(11);
    expect((await failure(admin.purgeDeadLetters(failed))).code).toBe("INVALID_ARGUMENT");
    expect(await admin.purgeDeadLetters({ ...failed, errorContains: "bad k1" })).toEqual({ purged: 3 });
    expect(await admin.skipMessages({ ...failed, orderKey: "k0" })).toEqual({ skipped: 1 });
    expect(await admin.retryMessages({ ...failed, orderKey: "k2" })).toEqual({ retried: 1 });
  });

  it("finds a message by id or place, and a delayed one with no offset", async () => {
    const { admin, producer } = await setUp();
    const { id, queue, offset } = await producer.send("t", { body: "now" });
    const delayed = await producer.send("t", { delayMs: 60_000 });
    const [found] = await all(admin.findMessages({ topic: "t", queue, offset }));
    expect([found!.message.id, found!.message.text()]).toEqual([id, "now"]);
    expect(await all(admin.findMessages({ topic: "t", id: delayed.id }))).toMatchObject([
      { state: "delayed", dueAt: expect.any(Date), message: { offset: undefined } },
    ]);
    expect((await failure(all(admin.findMessages({ topic: "t", id, orderKey: "k" })))).message).toMatch(/exactly one/);
  });

  it("says when damage hides dead letters from a count", async () => {
    const relay = await Relay.start((await setUp()).address);
    const { admin } = clientOf(relay.address);
    await admin.createTopic({ name: "t" });
    await admin.createGroup(group);
    expect(await admin.countDeadLetters(failed)).toEqual({ count: 0, errors: [] });
    relay.onResponse = (name, response) => name === "CountDeadLetters" && (response.damaged = true);
    expect(await admin.countDeadLetters(failed)).toEqual({ count: 0, errors: [], damaged: true });
  });

  it("repeats a call whose reply was lost only if that is safe", async () => {
    const relay = await Relay.start((await setUp()).address);
    relay.onResponse = (name) => {
      if (!name.endsWith("Topic") || relay.requests(name).length > 1) return;
      throw new GantryError("UNAVAILABLE", "Gone.", { outcomeUnknown: true });
    };
    const { admin } = clientOf(relay.address);
    expect(await admin.createTopic({ name: "t" })).toMatchObject({ name: "t" });
    expect(await failure(admin.purgeTopic("t"))).toMatchObject({ code: "UNAVAILABLE", outcomeUnknown: true });
    expect(relay.requests("PurgeTopic")).toHaveLength(1);
  });
});
