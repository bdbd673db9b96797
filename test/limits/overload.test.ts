import { describe, expect, it, onTestFinished } from "vitest";
import { create } from "@bufbuild/protobuf";
import { QuotaSchema } from "../../gen/gantry/v1/access_pb.js";
import { Quotas } from "../../src/api/quotas.js";
import { LIMITS } from "../../src/model/limits.js";
import { connectTo, group, leasesOf, temporaryDirectory, topic } from "../grpc/harness.js";
import { startSimulated } from "../grpc/simulated-node.js";
import { Clients, writeClusterKey } from "../security/harness.js";
import { ManualClock } from "../support/manual-clock.js";

const MIB = 1024 * 1024;

describe("with one shard's disk held", () => {
  async function overload() {
    const server = await startSimulated(undefined, { segmentBytes: 16 * MIB });
    await server.fill();
    await server.admin.createGroup({ group: { topic, name: group } });
    const release = server.disk.holdSyncs(/shards\/0/);
    onTestFinished(release);
    return { ...server, release, heavy: { topic, messages: [{ queue: 0, body: Buffer.alloc(MIB) }] } };
  }

  it("greedy streams are slowed and lose nothing, while a polite client is served", async () => {
    const { node, release, heavy, consumer, producer, admin } = await overload();
    let taken = 0;
    const greedy = Array.from({ length: 6 }, () => connectTo(node.address).producer.sendStream());
    for (const stream of greedy) {
      for (let index = 0; index < 16; index++) stream.write(heavy, () => taken++);
      stream.end();
    }
    await expect.poll(() => taken, { timeout: 30_000 }).toBeGreaterThanOrEqual(32);
    const polite = producer.sendStream();
    for (let index = 0; index < 30; index++) {
      polite.write({ topic, messages: [{ queue: 1 }] });
      expect((await polite.next()).results[0].offset).toBe(BigInt(index + 1));
    }
    await producer.send({ topic, messages: [{ queue: 1 }] });
    await admin.listTopics({});
    const messages = await consumer.pull({ topic, group, shards: [1] }).take(1);
    await consumer.ack({ topic, group, leases: leasesOf(messages) });
    // The budget, and for each stream its window and the batches under way.
    expect(taken).toBeLessThanOrEqual(32 + 6 * 7);
    release();
    for (const stream of greedy) expect((await stream.rest()).filter(({ results }) => results[0]?.id)).toHaveLength(16);
  });

  it("a greedy client's unary sends are refused by name, and another's are not", async () => {
    const { node, release, heavy, producer } = await overload();
    const greedy = connectTo(node.address).producer;
    const sends = Array.from({ length: 66 }, () => greedy.send(heavy).catch((error) => error));
    expect(await Promise.race(sends)).toMatchObject({ code: "BROKER_BUSY", outcomeUnknown: false });
    expect((await Promise.race(sends)).message).toMatch(/sends waiting for the disk/);
    await producer.send({ topic, messages: [{ queue: 1, body: Buffer.alloc(MIB) }] });
    release();
    expect((await Promise.all(sends)).filter(({ results }) => results)).toHaveLength(64);
  });
});

describe("what a cluster holds", () => {
  function lower(limits: Partial<Record<keyof typeof LIMITS, number>>) {
    const stated = { ...LIMITS };
    Object.assign(LIMITS, limits);
    onTestFinished(() => void Object.assign(LIMITS, stated));
  }

  it("topics, queues and groups are refused at their limits, until one is deleted", async () => {
    lower({ topics: 2, queues: 10, groups: 1 });
    const { admin, producer } = await startSimulated();
    await admin.createTopic({ topic: { name: topic, queues: 8 } });
    await expect(admin.createTopic({ topic: { name: "b", queues: 3 } })).rejects.toThrow(/at most 10 queues/);
    await expect(admin.updateTopic({ topic: { name: topic, queues: 11 } })).rejects.toThrow(/at most 10 queues/);
    await admin.createTopic({ topic: { name: "b", queues: 2 } });
    await admin.createTopic({ topic: { name: "b", queues: 2 } });
    await expect(producer.send({ topic: "c", messages: [{}] })).rejects.toThrow(/at most 2 topics/);
    await admin.createGroup({ group: { topic, name: group } });
    await expect(admin.createGroup({ group: { topic: "b", name: group } })).rejects.toThrow(/at most 1 groups/);
    await admin.deleteTopic({ topic });
    await admin.createTopic({ topic: { name: "c", queues: 8 } });
    await admin.createGroup({ group: { topic: "b", name: group } });
  });

  it("timers are refused at their limit, and plain sends are not", async () => {
    lower({ pendingTimers: 2 });
    const { producer } = await startSimulated();
    const later = { topic, messages: [{ queue: 0, delayMs: 3_600_000n }] };
    const { results } = await producer.send(later);
    await producer.send(later);
    await expect(producer.send(later)).rejects.toThrow(/pending timers of a shard, 2,/);
    await producer.send({ topic, messages: [{ queue: 0 }] });
    await producer.cancelDelayed({ topic, id: results[0].id });
    await producer.send(later);
  });
});

describe("quotas", () => {
  it.each([{ messagesPerSecond: 10n }, { bytesPerSecond: 1000n }])(
    "%o lets sends go in order, at its rate",
    async (rate) => {
      const clock = new ManualClock();
      const quotas = new Quotas((name) => (name === "shop" ? create(QuotaSchema, rate) : undefined), clock);
      const demand = { messages: 10, bytes: 1000, patienceMs: Infinity };
      const gone: number[] = [];
      for (let index = 0; index < 6; index++)
        void Promise.resolve(quotas.pace({ name: "shop" }, demand)).then(() => gone.push(index));
      expect(() => quotas.pace({ name: "shop" }, { ...demand, patienceMs: 2000 })).toThrow(
        /"shop" is over its quota of 1/,
      );
      expect(quotas.pace({ name: "other" }, demand)).toBeUndefined();
      await clock.advance(990);
      expect(gone).toEqual([0, 1]);
      await clock.advance(2020);
      expect(gone).toEqual([0, 1, 2, 3, 4]);
      await clock.advance(1000);
      expect([gone.length, clock.timerCount]).toEqual([6, 0]);
    },
  );

  it("slow one principal's producer without failing it, until they are lifted", async () => {
    const clusterKey = await writeClusterKey(await temporaryDirectory());
    const clock = new ManualClock();
    const { node } = await startSimulated(undefined, { clusterKey, transportClock: clock });
    const clients = new Clients(node.address);
    onTestFinished(() => clients.close());
    const { access, admin } = clients.root;
    await admin.createTopic({ name: topic, queues: 1 });
    const shop = (await clients.principal("shop", { right: "send", topic })).client.producer();
    await access.setQuota({ name: "shop", bytesPerSecond: 1000 });
    const { quota } = await access.setQuota({ name: "shop", messagesPerSecond: 5 });
    expect(quota).toEqual({ messagesPerSecond: 5, bytesPerSecond: 1000 });

    await shop.send(topic, { body: Buffer.alloc(5000) });
    const slowed = [1, 2, 3].map(() => shop.send(topic, { body: "slowed" }));
    const other = clients.root.producer();
    for (let index = 1; index <= 10; index++) expect((await other.send(topic, { body: "free" })).offset).toBe(index);
    expect((await access.setQuota({ name: "shop", messagesPerSecond: 0, bytesPerSecond: 0 })).quota).toBeUndefined();
    await clock.advance(250);
    expect((await Promise.all(slowed)).map(({ offset }) => offset)).toEqual([11, 12, 13]);
  });
});
