import { describe, expect, it, onTestFinished, vi } from "vitest";
import { create } from "@bufbuild/protobuf";
import { QuotaSchema } from "../../../gen/gantry/v1/access_pb.js";
import { Consumer } from "../../../gen/gantry/v1/consumer_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { Quotas } from "../../../src/server/api/producer/quotas.js";
import { SendBudget } from "../../../src/server/api/producer/send-budget.js";
import { AdjustableClock } from "../../../src/common/util/adjustable-clock.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { LIMITS } from "../../../src/common/model/limits.js";
import { openChannel } from "../../../src/common/rpc/client/channel.js";
import { connectTo, group, LATEST, leasesOf, temporaryDirectory, topic } from "../grpc/harness.js";
import { startSimulated } from "../grpc/simulated-node.js";
import { RawClient, signed } from "../rocketmq/raw-client.js";
import { Clients, writeClusterKey } from "../security/harness.js";
import { ManualClock } from "../../support/manual-clock.js";

const MIB = 1024 * 1024;

describe("with one shard's disk held", () => {
  async function overload() {
    const transportClock = new AdjustableClock(systemClock);
    const server = await startSimulated(undefined, { segmentBytes: 16 * MIB, transportClock });
    await server.fill();
    await server.admin.createGroup({ group: { topic, name: group } });
    const release = server.disk.holdSyncs(/shards\/0/);
    onTestFinished(release);
    return { ...server, transportClock, release, heavy: { topic, messages: [{ queue: 0, body: Buffer.alloc(MIB) }] } };
  }

  it("greedy streams are slowed and lose nothing, while a polite client is served", async () => {
    const { node, transportClock, release, heavy, consumer, producer, admin } = await overload();
    const quiet = consumer.read({ topic, queues: [0], start: LATEST, follow: true, reportStarts: true });
    await quiet.next();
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
    await consumer.ack({ leases: leasesOf(messages) });
    transportClock.advance(5000);
    expect(await quiet.next(), "a heartbeat").toMatchObject({ messages: [], starts: [] });
    // The budget, and for each stream its window and the batches under way.
    expect(taken).toBeLessThanOrEqual(32 + 6 * 7);
    release();
    for (const stream of greedy) expect((await stream.rest()).filter(({ results }) => results[0]?.id)).toHaveLength(16);
  });

  it("a greedy client's unary sends are refused by name, and another's are not", async () => {
    const { node, release, heavy, producer, consumer } = await overload();
    const client = connectTo(node.address);
    const greedy = client.producer;
    const sends = Array.from({ length: 66 }, () => greedy.send(heavy).catch((error) => error));
    expect(await Promise.race(sends)).toMatchObject({ code: "BROKER_BUSY", outcomeUnknown: false });
    expect((await Promise.race(sends)).message).toMatch(/sends waiting for the disk/);
    const busy = { code: "BROKER_BUSY", message: expect.stringMatching(/sends waiting for the disk/) };
    const { results } = await producer.send({ topic, messages: [{ queue: 1, body: Buffer.alloc(MIB) }] });
    const leases = leasesOf(await consumer.pull({ topic, group, shards: [1] }).take(1));
    await expect(client.consumer.ackAndSend({ leases, emissions: [heavy] })).rejects.toMatchObject(busy);
    const reply = { topic, id: results[0].id, message: heavy.messages[0] };
    await expect(client.consumer.reply(reply)).rejects.toMatchObject(busy);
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

  it("half messages are refused at the limit on undecided transactions, until one is settled", async () => {
    lower({ undecidedTransactions: 2 });
    const { producer } = await startSimulated();
    const half = { topic, messages: [{ queue: 0 }], transaction: { group } };
    const { results } = await producer.send(half);
    await producer.send(half);
    await expect(producer.send(half)).rejects.toMatchObject({
      code: "BROKER_BUSY",
      message: expect.stringMatching(/2 undecided transactions/),
    });
    await producer.send({ topic, messages: [{ queue: 0 }] });
    await producer.endTransaction({ id: results[0].id, outcome: Outcome.ROLLBACK });
    await producer.send(half);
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

  it("let only so many bytes wait", () => {
    const quotas = new Quotas(() => create(QuotaSchema, { bytesPerSecond: 1n }), new ManualClock());
    const pace = () => void quotas.pace({ name: "shop" }, { messages: 1, bytes: MIB, patienceMs: Infinity });
    for (let index = 0; index <= LIMITS.quotaWaitingBytes / MIB; index++) pace();
    expect(pace).toThrow(/over its quota/);
  });

  it("are shared by unary sends on every port, which wait their turn or are refused by name", async () => {
    const clusterKey = await writeClusterKey(await temporaryDirectory());
    const clock = new ManualClock();
    const ports = { http: "127.0.0.1:0", rocketmq: "127.0.0.1:0" };
    const { node } = await startSimulated(undefined, { clusterKey, transportClock: clock, ...ports });
    const clients = new Clients(node.address);
    const { access, admin } = clients.root;
    await admin.createTopic({ name: topic, queues: 1 });
    const { token } = await clients.principal("shop", { right: "send", topic });
    const { id: key, secret } = await access.createAccessKey({ principal: "shop" });
    await access.setQuota({ name: "shop", messagesPerSecond: 10 });
    const [channel, gateway] = [
      openChannel(node.address, { token }),
      new RawClient(node.rocketmq!, signed({ key, secret })),
    ];
    onTestFinished(() => (channel.close(), gateway.close(), clients.close()));
    const pace = vi.spyOn(Quotas.prototype, "pace");
    onTestFinished(() => pace.mockRestore());

    let sent = 0;
    const batch = (length: number) => ({ topic, messages: Array.from({ length }, () => ({})) });
    const ways = {
      BROKER_BUSY: (length: number) =>
        channel.unary(Producer.method.send, batch(length)).then(
          () => "OK",
          ({ code, message }) => `${code} ${message}`,
        ),
      async 429(length: number) {
        const headers = { "content-type": "application/json", authorization: `Bearer ${token}` };
        const body = JSON.stringify(batch(length));
        const response = await fetch(`${node.url}/api/gantry.v1.Producer/Send`, { method: "POST", headers, body });
        return response.ok ? "OK" : `${response.status} ${await response.text()}`;
      },
      async TOO_MANY_REQUESTS(length: number) {
        const message = () => ({ topic: { name: topic }, systemProperties: { messageId: `m${sent++}` } });
        const { status } = await gateway.call("SendMessage", { messages: Array.from({ length }, message) });
        return status.code === "OK" ? "OK" : `${status.code} ${status.message}`;
      },
    };
    const stored = async () => (await admin.describeTopic(topic)).status.queues[0].nextOffset;
    for (const send of Object.values(ways)) {
      await clock.jump(60_000);
      const before = await stored();
      // One second's worth is saved up, so this leaves four to pay for.
      expect(await send(50)).toBe("OK");
      for (const [refusal, other] of Object.entries(ways))
        expect(await other(1)).toMatch(new RegExp(`^${refusal} .*over its quota of 10 messages a second`));
      await clock.jump(2500);
      pace.mockClear();
      const waiting = send(1);
      await expect.poll(() => pace.mock.calls).toHaveLength(1);
      await clock.advance(1400);
      await clients.root.producer().send(topic, { body: "free" });
      expect(await stored()).toBe(before + 51);
      await clock.advance(200);
      expect([await waiting, await stored()]).toEqual(["OK", before + 52]);
    }
  });

  it("count replies, and an AckAndSend that waits for one holds no shared memory", async () => {
    const clusterKey = await writeClusterKey(await temporaryDirectory());
    const clock = new ManualClock();
    const { node } = await startSimulated(undefined, { clusterKey, transportClock: clock });
    const clients = new Clients(node.address);
    await clients.root.admin.createTopic({ name: topic, queues: 1 });
    const { token } = await clients.principal("shop", { right: "admin", topic });
    const channel = openChannel(node.address, { token });
    const [pace, take] = [vi.spyOn(Quotas.prototype, "pace"), vi.spyOn(SendBudget.prototype, "take")];
    onTestFinished(() => (channel.close(), pace.mockRestore(), take.mockRestore(), clients.close()));
    const { id } = await channel.unary(Producer.method.request, { topic, message: {}, waitMs: 0n });
    await clients.root.access.setQuota({ name: "shop", bytesPerSecond: 1000 });

    const reply = () => channel.unary(Consumer.method.reply, { topic, id, message: { body: Buffer.alloc(5000) } });
    await reply();
    await expect(reply()).rejects.toThrow(/over its quota of 1,000 bytes a second/);

    await clock.jump(3000);
    pace.mockClear();
    take.mockClear();
    const waiting = channel.unary(Consumer.method.ackAndSend, {});
    await expect.poll(() => pace.mock.calls).toHaveLength(1);
    expect(take).not.toHaveBeenCalled();
    await clock.advance(1500);
    await waiting;
    expect(take).toHaveBeenCalledOnce();
  });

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
