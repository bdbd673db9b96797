import { randomBytes } from "node:crypto";
import { describe, expect, it } from "vitest";
import { Mode } from "../../../gen/gantry/v1/group_pb.js";
import { Routing } from "../../../gen/gantry/v1/topic_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { bytesOf, textOf } from "../../support/plain-client.js";
import { group, LATEST, leasesOf, newTopic, sharedCluster } from "./harness.js";

const { at } = sharedCluster();
const QUEUES = [0, 1, 2];
const selection = { all: true };

describe.each(["a", "b", "c", "the name server"])("a plain client at %s", (node) => {
  it("sends, reads and finds messages on every shard", async () => {
    const client = at(node);
    const { producer, consumer, admin } = client;
    const { topic, route } = await newTopic(client);
    expect(new Set(route.shards.map(({ leader }) => leader)).size).toBe(3);

    const fields = { body: randomBytes(300), tag: "né", lookupKeys: ["k"], properties: { a: "b" } };
    const messages = [...QUEUES.map((queue) => ({ ...fields, queue })), { tag: "x".repeat(300) }];
    const { results } = await producer.send({ topic, messages });
    expect(results).toMatchObject([
      ...QUEUES.map((queue) => ({ queue, offset: 0n })),
      { error: { code: "LIMIT_EXCEEDED" } },
    ]);
    for (const fromReplica of [false, true]) {
      const read = consumer.read({ topic, fromReplica, follow: true });
      const got = (await read.take(3)).sort((x, y) => x.queue - y.queue);
      expect(got).toMatchObject(QUEUES.map((queue) => ({ ...fields, id: results[queue].id })));
    }
    expect((await admin.findMessages({ topic, by: { case: "lookupKey", value: "k" } })).messages).toHaveLength(3);
    expect((await admin.findOffsets({ topic, at: LATEST })).offsets).toEqual({ 0: 1n, 1: 1n, 2: 1n });

    const keyed = ["p", "q", "r", "s", "t", "u"].map((idempotencyKey) => ({ idempotencyKey }));
    const first = (await producer.send({ topic, messages: keyed })).results;
    const again = (await producer.send({ topic, messages: keyed })).results;
    expect(again).toEqual(first.map((result) => ({ ...result, duplicate: true })));
    expect((await consumer.read({ topic }).rest()).flatMap((response) => response.messages)).toHaveLength(9);
    expect((await admin.purgeTopic({ topic })).purged).toBe(9n);
    const from = { place: { case: "offsets", value: { queues: { 0: 0n, 1: 0n, 2: 0n } } } } as const;
    await expect(consumer.read({ topic, start: from }).rest()).rejects.toMatchObject({ code: "OFFSET_OUT_OF_RANGE" });
  });

  it("streams batches in order, and a numbered resend adds nothing", async () => {
    const client = at(node);
    const { topic, route } = await newTopic(client);
    const stream = client.producer.sendStream();
    for (let batch = 0; batch < 50; batch++) stream.write({ topic, messages: QUEUES.map((queue) => ({ queue })) });
    for (let batch = 0n; batch < 50n; batch++)
      expect((await stream.next()).results.map(({ offset }) => offset)).toEqual([batch, batch, batch]);

    for (const shard of route.queueShards) {
      const sequence = { producer: randomBytes(16), shard, number: 1n, firstPending: 1n };
      const messages = [{}, { queue: 99 }, {}];
      stream.write({ topic, messages, sequence });
      stream.write({ topic, messages, sequence: { ...sequence, resendAgeMs: 1n } });
      stream.write({ topic, messages, sequence: { ...sequence, number: 5n } });
      const { results } = await stream.next();
      expect(results).toMatchObject([{ offset: 50n }, { error: { code: "INVALID_ARGUMENT" } }, { offset: 51n }]);
      expect((await stream.next()).results).toEqual(results);
      expect((await stream.next()).error).toMatchObject({ code: "OUT_OF_SEQUENCE", outcomeUnknown: false });
    }
  });

  it("stores a batch of several topics on every shard, once", async () => {
    const client = at(node);
    const both = [await newTopic(client), await newTopic(client)];
    const stream = client.producer.sendStream();
    for (const shard of both[0].route.queueShards) {
      const sequence = { producer: randomBytes(16), shard, number: 1n, firstPending: 1n };
      const topics = both.map(({ topic }) => ({ topic, messages: [{ queue: 99 }, { body: bytesOf(topic) }] }));
      stream.write({ topics, sequence });
      stream.write({ topics, sequence: { ...sequence, resendAgeMs: 1n } });
      const { results } = await stream.next();
      expect(results).toMatchObject(
        both.flatMap(({ route }) => [
          { error: { code: "INVALID_ARGUMENT" } },
          { queue: route.queueShards.indexOf(shard), offset: 0n },
        ]),
      );
      expect((await stream.next()).results).toEqual(results);
    }
    for (const { topic, route } of both) {
      expect(route.mixedBatches).toBe(true);
      const read = (await client.consumer.read({ topic }).rest()).flatMap(({ messages }) => messages);
      expect(read.map(textOf)).toEqual([topic, topic, topic]);
    }
  });

  it("answers check-backs, ends transactions and cancels delayed messages", async () => {
    const client = at(node);
    const { producer, admin } = client;
    const { topic } = await newTopic(client);
    const checks = producer.checkTransactions({ group: topic });
    const messages = QUEUES.map((queue) => ({ queue, body: bytesOf("half") }));
    const { results } = await producer.send({ topic, messages, transaction: { group: topic, firstCheckMs: 0n } });
    const asked: string[] = [];
    while (asked.length < 3) {
      const { transaction, message } = await checks.until((check) => check.transaction);
      expect(textOf(message)).toBe("half");
      asked.push(transaction!.id);
    }
    expect(asked.sort()).toEqual(results.map(({ id }) => id).sort());
    expect((await admin.listTransactions({ topic })).transactions).toHaveLength(3);
    for (const { id, queue } of results) {
      expect(await producer.endTransaction({ id, outcome: Outcome.COMMIT })).toMatchObject({ queue, offset: 0n });
      await expect(producer.endTransaction({ id, outcome: Outcome.ROLLBACK })).rejects.toMatchObject({
        code: "TRANSACTION_CONFLICT",
        outcomeUnknown: false,
      });
    }
    const delayed = await producer.send({ topic, messages: QUEUES.map((queue) => ({ queue, delayMs: 600_000n })) });
    expect((await admin.describeTopic({ topic })).status!.delayed).toBe(3n);
    for (const { id, offset } of delayed.results) {
      expect(offset).toBeUndefined();
      expect((await producer.cancelDelayed({ topic, id })).cancelled).toBe(true);
    }
  });

  it("pulls, settles, and handles failed messages", async () => {
    const client = at(node);
    const { consumer, admin } = client;
    const { topic, fill, count } = await newTopic(client);
    await fill();
    const pull = consumer.pull({ topic, group, maxMessages: 3 });
    expect((await pull.next()).members).toHaveLength(3);
    let leases = leasesOf(await pull.take(3));
    expect((await consumer.extend({ leases, durationMs: 60_000n })).stale).toEqual([]);
    await consumer.release({ leases });
    expect((await consumer.ack({ leases })).stale).toHaveLength(3);

    await consumer.nack({ leases: leasesOf(await pull.take(3)), delayMs: 600_000n });
    expect((await admin.retryMessages({ topic, group, selection })).retried).toBe(3n);
    const retried = await pull.take(3);
    expect(retried.map(({ attempt }) => attempt)).toEqual([2, 2, 2]);
    await consumer.nack({ leases: leasesOf(retried), giveUp: true, error: "no stock" });
    const page = await admin.listDeadLetters({ topic, group, pageSize: 2 });
    const rest = await admin.listDeadLetters({ topic, group, pageToken: page.nextPageToken });
    expect([...page.deadLetters, ...rest.deadLetters].map(({ error }) => error)).toEqual(Array(3).fill("no stock"));
    expect((await admin.redriveDeadLetters({ topic, group, selection })).redriven).toBe(3n);
    await consumer.nack({ leases: leasesOf(await pull.take(3)), giveUp: true });
    expect((await admin.purgeDeadLetters({ topic, group, selection })).purged).toBe(3n);

    await fill();
    await consumer.nack({ leases: leasesOf(await pull.take(3)), delayMs: 600_000n });
    expect((await admin.skipMessages({ topic, group, selection })).skipped).toBe(3n);
    await fill();
    leases = leasesOf(await pull.take(3));
    expect(await count("inFlight")).toBe(3);
    expect((await consumer.ack({ leases })).stale).toEqual([]);
    expect(await count("inFlight")).toBe(0);
  });

  it("starts an unnamed broadcast member where it asks, and deletes a named one", async () => {
    const client = at(node);
    const { consumer, admin } = client;
    const { topic, fill, count } = await newTopic(client);
    await fill();
    const named = consumer.pull({ topic, group, mode: Mode.BROADCAST, member: "pod" });
    await named.next();
    await expect(admin.deleteMember({ topic, group, member: "pod" })).rejects.toThrow(/is connected/);
    const start = { place: { case: "timeMs", value: 1n } } as const;
    expect(await consumer.pull({ topic, group, start, maxMessages: 3 }).take(3)).toHaveLength(3);
    named.cancel();
    await expect.poll(() => count("inFlight")).toBe(3);
    expect((await admin.deleteMember({ topic, group, member: "pod" })).deleted).toBe(true);
    expect(await count("ready")).toBe(0);
  });

  it("manages topics and groups", async () => {
    const client = at(node);
    const { consumer, admin } = client;
    const { topic, fill, count } = await newTopic(client);
    await fill(2);
    await admin.createGroup({ group: { topic, name: group, paused: true } });
    expect((await admin.listGroups({ topic })).groups).toMatchObject([{ name: group }]);
    const pull = consumer.pull({ topic, group });
    await pull.next();
    await admin.updateGroup({ group: { topic, name: group, maxAttempts: 7 } });
    expect((await pull.until((response) => response.group)).group!.maxAttempts).toBe(7);
    const { moves } = await admin.seekGroup({ topic, group, to: LATEST });
    expect(moves).toMatchObject(QUEUES.map((queue) => ({ queue, fromOffset: 0n, toOffset: 2n })));
    expect(await count("ready")).toBe(0);
    await admin.deleteGroup({ topic, group });
    await expect(pull.rest()).rejects.toMatchObject({ code: "GROUP_NOT_FOUND" });

    await admin.updateTopic({ topic: { name: topic, queues: 6 } });
    await fill(1, { queues: [3, 4, 5] });
    expect((await admin.listTopics()).topics.find(({ name }) => name === topic)!.queues).toBe(6);
    const read = consumer.read({ topic, follow: true });
    await read.take(9);
    await admin.deleteTopic({ topic });
    await expect(read.rest()).rejects.toMatchObject({ code: "TOPIC_NOT_FOUND" });
  });

  it("uses a single topic as soon as it is created, and sees the cluster", async () => {
    const client = at(node);
    await expect(client.admin.createTopic({ topic: { name: "lone", routing: Routing.SINGLE } })).rejects.toMatchObject({
      code: "INVALID_ARGUMENT",
      message: expect.stringContaining("--broker: a, b, c"),
    });
    const broker = { a: "b", b: "c" }[node] ?? "a";
    const { route, fill } = await newTopic(client, { routing: Routing.SINGLE, broker });
    await fill();
    expect(route.shards).toMatchObject([{ single: true, replicas: [broker] }]);

    const { brokers, shards } = await client.nameServer.watchCluster().next();
    expect(brokers).toMatchObject(["a", "b", "c"].map((name) => ({ name, live: true, answering: name === node })));
    expect(shards.map(({ id }) => id)).toContain(route.shards[0].id);
    const lag = async () => (await client.nameServer.describeCluster()).shards[0].lagBytes;
    await expect.poll(lag).toEqual({ b: 0n, c: 0n });
  });
});

it("the largest message passes through another node both ways", async () => {
  const client = at("the name server");
  const { topic } = await newTopic(client);
  const body = randomBytes(4_000_000);
  await client.producer.send({ topic, messages: [{ body }] });
  for (const stream of [client.consumer.read({ topic }), client.consumer.pull({ topic, group })])
    expect(body.equals((await stream.take(1))[0].body)).toBe(true);
});
