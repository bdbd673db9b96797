import { describe, expect, it } from "vitest";
import { DeliveryState, Mode, Order } from "../../../gen/gantry/v1/group_pb.js";
import { Replication, Routing } from "../../../gen/gantry/v1/topic_pb.js";
import { textOf } from "../../support/plain-client.js";
import { allPages, group, keyFor, LATEST, leasesOf, offsets, start, topic } from "./harness.js";

describe("topics", () => {
  it("get their defaults, and may be created again unless a setting differs", async () => {
    const { admin } = await start();
    expect(await admin.createTopic({ topic: { name: topic, maxBytes: 5n } })).toMatchObject({
      created: true,
      topic: {
        queues: 8,
        routing: Routing.CLUSTER,
        replication: Replication.SYNC,
        retentionMs: 259_200_000n,
        maxAgeMs: 0n,
      },
    });
    expect((await admin.createTopic({ topic: { name: topic, queues: 8 } })).created).toBe(false);
    await expect(admin.createTopic({ topic: { name: topic, queues: 4, maxBytes: 0n } })).rejects.toMatchObject({
      status: "ALREADY_EXISTS",
      message: expect.stringContaining("queues is 8, not 4; max_bytes is 5, not 0"),
    });
  });

  it("are created once by racing calls, and keep every racing update", async () => {
    const { admin } = await start();
    const created = await Promise.all([1, 2, 3, 4].map(() => admin.createTopic({ topic: { name: topic } })));
    expect(created.filter((response) => response.created)).toHaveLength(1);
    const changes = [{ retentionMs: 0n }, { queues: 9 }, { maxAgeMs: 7000n }, { replication: Replication.ASYNC }];
    await Promise.all(changes.map((change) => admin.updateTopic({ topic: { name: topic, ...change } })));
    expect((await admin.describeTopic({ topic })).topic).toMatchObject(Object.assign({}, ...changes));
    await expect(admin.updateTopic({ topic: { name: topic, queues: 2 } })).rejects.toThrow(/can only grow/);
    await expect(admin.updateTopic({ topic: { name: topic, routing: Routing.SINGLE } })).rejects.toThrow(/fixed/);
  });

  it("are described, purged and deleted on both shards", async () => {
    const { admin, fill, readAll, nameServer } = await start();
    await fill(2);
    await admin.createGroup({ group: { topic, name: group } });
    const { status } = await admin.describeTopic({ topic });
    expect(status?.queues).toMatchObject(
      [0, 1, 2, 3, 4, 5, 6, 7].map((queue) => ({ queue, shard: queue % 2, nextOffset: 2n })),
    );
    expect((await admin.purgeTopic({ topic })).purged).toBe(16n);
    expect(await readAll()).toEqual([]);
    expect((await fill())[0].offset).toBe(2n);

    const before = (await nameServer.getRoute({ topic })).route!.topicId;
    await admin.deleteTopic({ topic });
    await expect(admin.deleteTopic({ topic })).rejects.toMatchObject({ code: "TOPIC_NOT_FOUND" });
    expect((await fill())[0].offset).toBe(0n);
    expect((await nameServer.getRoute({ topic })).route!.topicId).not.toBe(before);
    expect((await admin.listGroups()).groups).toEqual([]);
  });

  it("are listed by name, and a deletion between pages skips no other", async () => {
    const { admin } = await start();
    for (const name of ["e", "B", "a", "d", "c"]) await admin.createTopic({ topic: { name, queues: 1 } });
    const first = await admin.listTopics({ pageSize: 2 });
    for (const name of ["a", "c"]) await admin.deleteTopic({ topic: name });
    const second = await admin.listTopics({ pageSize: 2, pageToken: first.nextPageToken });
    expect([...first.topics, ...second.topics].map(({ name }) => name)).toEqual(["B", "a", "d", "e"]);
    expect(second.nextPageToken).toBe("");
  });

  it("with the most queues are routed and described to a default client, also for a broadcast group", async () => {
    const { admin, nameServer, consumer } = await start();
    await admin.createTopic({ topic: { name: topic, queues: 16_384 } });
    expect((await nameServer.getRoute({ topic })).route?.queueShards).toHaveLength(16_384);
    expect((await admin.describeTopic({ topic })).status?.queues).toHaveLength(16_384);
    for (const letter of "abc")
      await consumer.pull({ topic, group, mode: Mode.BROADCAST, member: letter.repeat(127) }).next();
    const { status } = await admin.describeGroup({ topic, group });
    expect([status?.queues.length, status?.members.length]).toEqual([16_384, 3]);
  });
});

describe("routes", () => {
  it("name each queue's shard and its broker", async () => {
    const { nameServer, server } = await start();
    const brokers = [{ name: "main", address: server.address, live: true, answering: true }];
    const shards = [0, 1].map((id) => ({ id, leader: "main", replicas: ["main"], inSync: ["main"], epoch: 1 }));
    expect((await nameServer.getRoute({ topic, create: true })).route).toMatchObject({
      queueShards: [0, 1, 0, 1, 0, 1, 0, 1],
      keyQueues: 8,
      shards,
      brokers,
    });
    expect(await nameServer.describeCluster()).toMatchObject({ brokers, shards });
  });

  it("give the advertised address", async () => {
    const { nameServer } = await start({ advertise: "broker.example:9000" });
    expect((await nameServer.describeCluster()).brokers).toMatchObject([
      { address: "broker.example:9000", answering: false },
    ]);
  });

  it("keep a single topic on one shard of its broker", async () => {
    const { nameServer, admin } = await start();
    expect((await admin.createTopic({ topic: { name: topic, routing: Routing.SINGLE } })).topic?.broker).toBe("main");
    await admin.updateTopic({ topic: { name: topic, queues: 11 } });
    expect((await nameServer.getRoute({ topic })).route?.shards).toHaveLength(1);
    await expect(
      admin.createTopic({ topic: { name: "b", routing: Routing.SINGLE, broker: "other" } }),
    ).rejects.toMatchObject({ code: "BROKER_NOT_FOUND" });
  });
});

describe("groups", () => {
  it("get their defaults, and may be created again unless a setting differs", async () => {
    const { admin } = await start();
    const asked = { topic, name: group, order: Order.QUEUE, ackTimeoutMs: 3_600_000n, backoffMs: [5n] };
    expect(await admin.createGroup({ group: asked })).toMatchObject({
      created: true,
      group: { ...asked, maxLeaseMs: 3_600_000n, maxAttempts: 16, paused: false },
    });
    expect((await admin.createGroup({ group: asked })).created).toBe(false);
    await expect(admin.createGroup({ group: { ...asked, order: Order.NONE, start: LATEST } })).rejects.toMatchObject({
      code: "GROUP_EXISTS",
      message: expect.stringMatching(/order is queue, not none; from is earliest, not latest.*or delete it first/),
    });
    await expect(admin.updateGroup({ group: { ...asked, order: Order.KEY } })).rejects.toThrow(/fixed at creation/);
  });

  it("start at the latest message as of their creation, on both shards", async () => {
    const { admin, fill, count } = await start();
    await fill(3);
    await admin.createGroup({ group: { topic, name: group, start: LATEST } });
    await fill(1);
    expect(await count("ready")).toBe(8);
    await expect(
      admin.createGroup({ group: { topic, name: "late", start: offsets({ 1: 5n }) } }),
    ).rejects.toMatchObject({ code: "OFFSET_OUT_OF_RANGE" });
    expect((await admin.listGroups({ topic })).groups).toHaveLength(1);
  });

  it("pause, resume, and show a pull as one member", async () => {
    const { admin, fill, consumer, count } = await start();
    await admin.createGroup({ group: { topic, name: group, paused: true, filter: { tags: ["none"] } } });
    await admin.updateGroup({ group: { topic, name: group, filter: {} } });
    const pull = consumer.pull({ topic, group, member: "worker", maxMessages: 8 });
    await pull.next();
    await fill();
    expect(await count("inFlight")).toBe(0);
    await admin.updateGroup({ group: { topic, name: group, paused: false } });
    await pull.take(8);
    expect((await admin.describeGroup({ topic, group })).status?.members).toMatchObject([
      { name: "worker", connected: true, inFlight: 8n },
    ]);
  });

  it("are listed across topics, in pages that a default client accepts", async () => {
    const { admin } = await start();
    const filter = { tags: Array.from({ length: 128 }, (_, index) => String(index).padEnd(255, "x")) };
    const names = Array.from({ length: 140 }, (_, index) => `${"ab"[index % 2]}/g${index}`);
    await Promise.all(
      names.map((name) => admin.createGroup({ group: { topic: name[0], name: name.slice(2), filter } })),
    );
    const pages = await allPages((pageToken) => admin.listGroups({ pageSize: 1000, pageToken }));
    expect(pages).toHaveLength(2);
    expect(pages.flatMap((page) => page.groups).map((one) => `${one.topic}/${one.name}`)).toEqual(names.sort());
  });

  it("seek on both shards or on neither", async () => {
    const { admin, fill, count, consumer } = await start();
    await fill(4);
    await admin.createGroup({ group: { topic, name: group } });
    const preview = await admin.seekGroup({ topic, group, to: LATEST, dryRun: true });
    expect(preview.moves).toMatchObject(
      [0, 1, 2, 3, 4, 5, 6, 7].map((queue) => ({ queue, fromOffset: 0n, toOffset: 4n })),
    );
    await expect(admin.seekGroup({ topic, group, to: offsets({ 0: 2n, 1: 9n }) })).rejects.toMatchObject({
      code: "OFFSET_OUT_OF_RANGE",
    });
    expect(await count("ready")).toBe(32);
    expect(await admin.seekGroup({ topic, group, to: LATEST })).toEqual(preview);
    const moved = await Promise.all(
      [0, 1].map((queue) => admin.seekGroup({ topic, group, to: offsets({ [queue]: 3n }) })),
    );
    expect(moved.map(({ moves }) => moves.length)).toEqual([1, 1]);
    expect(await count("ready")).toBe(2);
    expect((await consumer.pull({ topic, group, maxMessages: 9 }).take(2)).map(textOf).sort()).toEqual(["0/3", "1/3"]);
  });
});

describe("failed messages", () => {
  async function failFour(nack) {
    const context = await start();
    await context.producer.send({ topic, messages: [0, 1, 2, 3].map((queue) => ({ orderKey: keyFor(queue) })) });
    const pull = context.consumer.pull({ topic, group, maxMessages: 4 });
    await context.consumer.nack({ leases: leasesOf(await pull.take(4)), ...nack });
    return { ...context, pull };
  }

  it("are shown as blockers, retried and skipped", async () => {
    const { admin, pull, count } = await failFour({ error: "€".repeat(5000), delayMs: 3_600_000n });
    const { status } = await admin.describeGroup({ topic, group });
    expect(status?.blockerCount).toBe(4n);
    expect(status?.blockers.map(({ error }) => error)).toEqual(Array(4).fill("€".repeat(341)));
    expect((await admin.retryMessages({ topic, group, selection: { orderKey: keyFor(1) } })).retried).toBe(1n);
    expect(await pull.take(1)).toMatchObject([{ queue: 1, attempt: 2 }]);
    expect((await admin.skipMessages({ topic, group, selection: { all: true } })).skipped).toBe(3n);
    expect(await count("skipped")).toBe(3);
  });

  it("become dead letters, which are listed, redriven and purged", async () => {
    const { admin, pull, count } = await failFour({ error: "no funds", giveUp: true });
    const pages = await allPages((pageToken) => admin.listDeadLetters({ topic, group, pageSize: 3, pageToken }));
    expect(pages[0].deadLetters).toHaveLength(3);
    expect(
      pages
        .flatMap((page) => page.deadLetters)
        .map(({ message }) => message!.queue)
        .sort(),
    ).toEqual([0, 1, 2, 3]);
    expect((await admin.redriveDeadLetters({ topic, group, selection: { queue: 3 } })).redriven).toBe(1n);
    expect(await pull.take(1)).toMatchObject([{ queue: 3, attempt: 1 }]);
    expect(await admin.purgeDeadLetters({ topic, group, selection: { errorContains: "funds" } })).toMatchObject({
      purged: 3n,
      nextPageToken: "",
    });
    expect(await count("dead")).toBe(0);
  });
});

describe("lookup", () => {
  it("finds by id, key and offset, with the standing in each group", async () => {
    const { admin, producer } = await start();
    await admin.createGroup({ group: { topic, name: group } });
    const { results } = await producer.send({
      topic,
      messages: [0, 1].map((queue) => ({ orderKey: keyFor(queue), lookupKeys: ["invoice"] })),
    });
    const find = async (kind, value) => (await admin.findMessages({ topic, by: { case: kind, value } })).messages;
    const second = [{ message: { id: results[1].id }, standings: [{ group, state: DeliveryState.WAITING }] }];
    expect(await find("id", results[1].id)).toMatchObject(second);
    expect(await find("orderKey", keyFor(1))).toMatchObject(second);
    expect(await find("at", { queue: 1, offset: 0n })).toMatchObject(second);
    expect(await find("lookupKey", "invoice")).toHaveLength(2);
    expect(await find("id", "f".repeat(24))).toEqual([]);
    const ends = { 0: 1n, 1: 1n, 2: 0n, 3: 0n, 4: 0n, 5: 0n, 6: 0n, 7: 0n };
    expect((await admin.findOffsets({ topic, at: LATEST })).offsets).toEqual(ends);
  });

  it("never joins two shards' pages past the size of a response", async () => {
    const { admin, producer } = await start();
    for (const [queue, size] of [1_000_000, 3_900_000].entries()) {
      await producer.send({ topic, messages: [{ queue, body: Buffer.alloc(size), lookupKeys: ["big"] }] });
    }
    const pages = await allPages((pageToken) =>
      admin.findMessages({ topic, by: { case: "lookupKey", value: "big" }, pageToken }),
    );
    expect(pages.flatMap((page) => page.messages).map(({ message }) => message!.body.length)).toEqual([
      1_000_000, 3_900_000,
    ]);
  });
});
