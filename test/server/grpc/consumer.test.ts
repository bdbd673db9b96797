import { describe, expect, it } from "vitest";
import { Mode, Order } from "../../../gen/gantry/v1/group_pb.js";
import { bytesOf, textOf } from "../../support/plain-client.js";
import { group, LATEST, leasesOf, offsets, start, topic } from "./harness.js";

describe("Pull", () => {
  it("starts with the group and a handle for each shard, and delivers from both", async () => {
    const { consumer, fill, count } = await start();
    await fill(2);
    const pull = consumer.pull({ topic, group, maxMessages: 100 });
    const first = await pull.next();
    expect(first.group).toMatchObject({ name: group, mode: Mode.SHARED, order: Order.KEY, maxAttempts: 16 });
    expect(first.members).toHaveLength(2);
    const messages = await pull.take(16);
    expect(new Set(messages.map(textOf)).size).toBe(16);
    expect((await consumer.ack({ leases: leasesOf(messages) })).stale).toEqual([]);
    expect([await count("ready"), await count("inFlight")]).toEqual([0, 0]);
  });

  it("holds both shards to one budget", async () => {
    const { consumer, fill, count } = await start();
    await fill(2);
    const pull = consumer.pull({ topic, group, maxMessages: 3 });
    const messages = await pull.take(3);
    expect(await count("inFlight")).toBe(3);
    await consumer.ack({ leases: [messages[0].lease] });
    await pull.take(1);
    expect([await count("inFlight"), await count("ready")]).toEqual([3, 12]);
  });

  it("always allows one message, however few bytes were asked for", async () => {
    const { consumer, producer, count } = await start();
    await producer.send({ topic, messages: [0, 1, 2, 3].map((queue) => ({ queue, body: Buffer.alloc(5000) })) });
    await consumer.pull({ topic, group, maxMessages: 10, maxBytes: 10 }).take(1);
    expect(await count("inFlight")).toBe(1);
  });

  it("is fair between shards when it takes one message at a time", async () => {
    const { consumer, fill } = await start();
    await fill(100, 2);
    const pull = consumer.pull({ topic, group });
    const fromQueue = [0, 0];
    for (let index = 0; index < 40; index++) {
      const [message] = await pull.take(1);
      fromQueue[message.queue]++;
      await consumer.ack({ leases: [message.lease] });
    }
    expect(Math.min(...fromQueue)).toBeGreaterThanOrEqual(10);
  });

  it("takes only the shards that it names", async () => {
    const { consumer, fill, count } = await start();
    await fill();
    const messages = await consumer.pull({ topic, group, maxMessages: 8, shards: [1] }).take(4);
    expect(messages.map(({ queue }) => queue).sort()).toEqual([1, 3, 5, 7]);
    expect(await count("ready")).toBe(4);
  });

  it("gives the messages of a lost stream to another member", async () => {
    const { consumer, fill } = await start();
    const sent = await fill(1, 2);
    const lost = consumer.pull({ topic, group, maxMessages: 2 });
    const held = await lost.take(2);
    lost.cancel();
    const pull = consumer.pull({ topic, group, maxMessages: 2 });
    const again = await pull.take(2);
    expect(again.map(({ id }) => id).sort()).toEqual(sent.map(({ id }) => id).sort());
    expect((await consumer.nack({ leases: leasesOf(held) })).stale).toHaveLength(2);
  });

  it("refuses another filter, mode or order, naming both sides, and takes the group's when it names none", async () => {
    const { consumer } = await start();
    await consumer.pull({ topic, group, filter: { tags: ["a", "b"] } }).next();
    await expect(consumer.pull({ topic, group, filter: { tags: ["c"] } }).next()).rejects.toMatchObject({
      status: "FAILED_PRECONDITION",
      code: "GROUP_MISMATCH",
      message: expect.stringMatching(/has tags "a", "b", but .* tag "c"/),
    });
    await expect(consumer.pull({ topic, group, order: Order.NONE }).next()).rejects.toThrow(/order key.*order none/);
    await expect(consumer.pull({ topic, group, mode: Mode.BROADCAST }).next()).rejects.toThrow(/shared.*broadcast/);
    await consumer.pull({ topic, group, filter: { tags: ["b", "a"] } }).next();
    expect((await consumer.pull({ topic, group }).next()).group?.filter?.tags).toEqual(["a", "b"]);
  });

  it("lets one of two first users with different filters win", async () => {
    const { consumer } = await start();
    const results = await Promise.allSettled(
      ["a", "b"].map((tag) => consumer.pull({ topic, group, filter: { tags: [tag] } }).next()),
    );
    expect(results.map((result) => (result.status === "rejected" ? result.reason.code : "joined")).sort()).toEqual([
      "GROUP_MISMATCH",
      "joined",
    ]);
  });

  it("creates nothing with must_exist", async () => {
    const { consumer, fill } = await start();
    await expect(consumer.pull({ topic, group, mustExist: true }).next()).rejects.toMatchObject({
      code: "TOPIC_NOT_FOUND",
    });
    await fill();
    await expect(consumer.pull({ topic, group, mustExist: true }).next()).rejects.toMatchObject({
      code: "GROUP_NOT_FOUND",
    });
  });

  it("hears of a change once, and ends when its group is deleted", async () => {
    const { consumer, admin } = await start();
    const pull = consumer.pull({ topic, group });
    await pull.next();
    for (const maxAttempts of [3, 4]) await admin.updateGroup({ group: { topic, name: group, maxAttempts } });
    for (const maxAttempts of [3, 4])
      expect((await pull.until((next) => next.group)).group?.maxAttempts).toBe(maxAttempts);
    await admin.deleteGroup({ topic, group });
    await expect(pull.rest()).rejects.toMatchObject({ code: "GROUP_NOT_FOUND" });
  });
});

describe("queues added later", () => {
  it("reach a live pull", async () => {
    const { consumer, admin, producer } = await start();
    const pull = consumer.pull({ topic, group, start: LATEST });
    await pull.next();
    await admin.updateTopic({ topic: { name: topic, queues: 10 } });
    await producer.send({ topic, messages: [{ queue: 9 }] });
    expect(await pull.take(1)).toMatchObject([{ queue: 9, offset: 0n }]);
  });

  it("on a new shard end a live pull and read, and are read from their start by a group that began at the latest", async () => {
    const { consumer, admin, producer } = await start();
    await admin.createTopic({ topic: { name: topic, queues: 1 } });
    const streams = [
      consumer.pull({ topic, group, start: LATEST }),
      consumer.read({ topic, follow: true, reportStarts: true }),
    ];
    for (const stream of streams) await stream.next();
    await admin.updateTopic({ topic: { name: topic, queues: 2 } });
    for (const stream of streams)
      await expect(stream.rest()).rejects.toMatchObject({ status: "UNAVAILABLE", retryable: true });
    const { results } = await producer.send({
      topic,
      messages: [
        { queue: 1, body: bytesOf("new") },
        { orderKey: "k", tag: "keyed" },
      ],
    });
    expect(results[1].queue).toBe(0);
    expect((await consumer.pull({ topic, group, maxMessages: 2 }).take(2)).map(textOf)).toContain("new");
  });
});

describe("settling", () => {
  it("takes ranges, and reports leases that had ended", async () => {
    const { consumer, fill, count } = await start();
    await fill(3, 2);
    const messages = await consumer.pull({ topic, group, maxMessages: 6 }).take(6);
    const ranges = [0, 1].map((queue) => ({
      first: messages.find((message) => message.queue === queue)!.lease,
      count: 3,
    }));
    expect((await consumer.ack({ ranges })).stale).toEqual([]);
    expect(await count("inFlight")).toBe(0);
    expect((await consumer.extend({ ranges })).stale).toMatchObject(ranges);
    expect((await consumer.ack({})).stale).toEqual([]);
  });

  it("brings a failed message back after its delay, and a released one at once", async () => {
    const { consumer, fill, count, server } = await start();
    await fill(1, 2);
    const pull = consumer.pull({ topic, group, maxMessages: 2 });
    await consumer.release({ leases: leasesOf(await pull.take(2)) });
    const released = await pull.take(2);
    expect(released.map(({ attempt }) => attempt)).toEqual([1, 1]);
    await consumer.nack({ leases: leasesOf(released), error: "no funds", delayMs: 600_000n });
    expect(await count("retrying")).toBe(2);
    await server.advanceClock(600_000);
    expect((await pull.take(2)).map(({ attempt }) => attempt)).toEqual([2, 2]);
  });

  it("keeps an extended lease past the group's timeout", async () => {
    const { consumer, fill, server } = await start();
    await fill(1, 2);
    const pull = consumer.pull({ topic, group, maxMessages: 2 });
    const [kept, late] = await pull.take(2);
    await consumer.extend({ leases: [kept.lease], durationMs: 600_000n });
    await server.advanceClock(60_000);
    expect((await pull.until(({ withdrawn }) => withdrawn.length)).withdrawn).toMatchObject([{ first: late.lease }]);
    expect((await consumer.ack({ leases: [kept.lease] })).stale).toEqual([]);
  });

  it("sends nothing new to a member that says it is leaving", async () => {
    const { consumer, fill } = await start();
    const { members } = await consumer.pull({ topic, group, maxMessages: 100 }).next();
    await consumer.release({ members });
    await fill();
    expect(await consumer.pull({ topic, group, maxMessages: 100 }).take(8)).toHaveLength(8);
  });
});

describe("Read", () => {
  it("streams each queue in order between two positions, through a filter", async () => {
    const { fill, readAll, producer } = await start();
    await fill(5);
    const some = await readAll({ queues: [2, 3], start: offsets({ 2: 3n }), until: offsets({ 3: 2n }) });
    expect(some.map(textOf).sort()).toEqual(["2/3", "2/4", "3/0", "3/1"]);
    expect(await readAll({ start: {}, until: {} })).toHaveLength(40);
    await producer.send({ topic, messages: [0, 1].map((queue) => ({ queue, tag: "rare" })) });
    expect(await readAll({ filter: { tags: ["rare"] } })).toHaveLength(2);
    await expect(readAll({ start: offsets({ 1: 99n }) })).rejects.toMatchObject({ status: "OUT_OF_RANGE" });
  });

  it("follows both shards from the latest message", async () => {
    const { fill, consumer, producer } = await start();
    await fill();
    const read = consumer.read({ topic, start: LATEST, follow: true, reportStarts: true });
    for (let shard = 0; shard < 2; shard++) await read.until(({ starts }) => starts.length);
    await producer.send({ topic, messages: [{ queue: 0 }, { queue: 1 }] });
    expect((await read.take(2)).map(({ offset }) => offset)).toEqual([1n, 1n]);
  });
});

describe("first use", () => {
  it("creates the topic for Pull, CreateGroup and GetRoute with create, and for no other call", async () => {
    const { consumer, admin, nameServer } = await start();
    await expect(consumer.read({ topic: "a" }).rest()).rejects.toMatchObject({ code: "TOPIC_NOT_FOUND" });
    await consumer.pull({ topic: "b", group }).next();
    await admin.createGroup({ group: { topic: "c", name: group } });
    await nameServer.getRoute({ topic: "d", create: true });
    for (const call of [
      nameServer.getRoute,
      admin.describeTopic,
      admin.purgeTopic,
      admin.listGroups,
      admin.findOffsets,
    ]) {
      await expect(call({ topic: "e" })).rejects.toMatchObject({ status: "NOT_FOUND", code: "TOPIC_NOT_FOUND" });
    }
    expect((await admin.listTopics()).topics.map(({ name }) => name)).toEqual(["b", "c", "d"]);
  });

  it("creates none when that is turned off", async () => {
    const { consumer, admin, nameServer, producer } = await start({ autoCreateTopics: false });
    for (const call of [
      () => producer.send({ topic, messages: [{}] }),
      () => consumer.read({ topic }).rest(),
      () => consumer.pull({ topic, group }).next(),
      () => admin.createGroup({ group: { topic, name: group } }),
      () => nameServer.getRoute({ topic, create: true }),
    ]) {
      await expect(call()).rejects.toThrow(/does not exist.*gantry topic create orders/);
    }
  });
});
