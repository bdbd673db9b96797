import { describe, expect, it, onTestFinished } from "vitest";
import { Order } from "../../../gen/gantry/v1/group_pb.js";
import { SendRequestSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { AdjustableClock } from "../../../src/common/util/adjustable-clock.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { encode } from "../../../src/common/rpc/codec.js";
import { connectTo, group, start, temporaryDirectory, topic } from "./harness.js";
import { startSimulated } from "./simulated-node.js";

const MIB = 1024 * 1024;

/** The value at which a rising count comes to rest, while other calls show that the server is getting on. */
async function restingValue(count: () => number | Promise<number>, otherCall: () => Promise<unknown>) {
  let value = 0;
  for (let unchanged = 0; unchanged < 30;) {
    await otherCall();
    const next = await count();
    unchanged = next === value && next > 0 ? unchanged + 1 : 0;
    value = next;
  }
  return value;
}

describe("SendStream", () => {
  it.each([
    { streams: 1, batches: 64, takenMax: 24 },
    { streams: 4, batches: 40, takenMax: 64 },
  ])(
    "stops reading $streams streams while the disk is behind, and then stores all",
    async ({ streams, batches, takenMax }) => {
      const { disk, producer, nameServer, fill } = await startSimulated(undefined, { segmentBytes: 16 * MIB });
      await fill();
      const release = disk.holdSyncs(/shards\//);
      onTestFinished(release);
      const request = { topic, messages: [{ body: Buffer.alloc(MIB) }] };
      let taken = 0;
      const calls = Array.from({ length: streams }, () => producer.sendStream());
      for (const call of calls) {
        for (let index = 0; index < batches; index++) call.write(request, () => taken++);
        call.end();
      }
      expect(await restingValue(() => taken, nameServer.describeCluster)).toBeLessThanOrEqual(takenMax);
      release();
      for (const call of calls)
        expect((await call.rest()).filter(({ results }) => results[0].id)).toHaveLength(batches);
    },
  );

  it("stops reading from a client that does not read its responses, and serves others", async () => {
    const { producer, admin, fill } = await start();
    await fill();
    const stream = producer.sendStream();
    // Each response is far larger than its request, and only the last message of each is stored.
    const messages = [...Array(400).fill({ queue: 99 }), { queue: 0 }];
    for (let index = 0; index < 200; index++) stream.write({ topic, messages });
    const stored = async () => Number((await admin.describeTopic({ topic })).status!.queues[0].nextOffset) - 1;
    expect(await restingValue(stored, () => producer.send({ topic, messages: [{ queue: 1 }] }))).toBeLessThan(200);
    stream.end();
    expect(await stream.rest()).toHaveLength(200);
  });
});

it("holds little for a client that stops reading while 1 GiB is sent, and serves others", async () => {
  const { server, producer, consumer, admin, nameServer, count } = await start({ shards: 1, segmentBytes: 16 * MIB });
  for (const name of [topic, "other"]) await admin.createTopic({ topic: { name } });
  const stalled = connectTo(server.address).consumer;
  const pull = stalled.pull({ topic, group, order: Order.NONE, maxMessages: 65_536, maxBytes: 64 * MIB });
  const read = stalled.read({ topic, follow: true, reportStarts: true });
  const other = consumer.read({ topic: "other", follow: true });
  for (const stream of [pull, read]) await stream.next();

  const request = encode(SendRequestSchema, { topic, messages: Array(16).fill({ body: Buffer.alloc(MIB / 8) }) });
  const sends = producer.sendStream();
  const residentBytes = [];
  for (let quarter = 0; quarter < 4; quarter++) {
    for (let index = 0; index < 128; index++) sends.write(request);
    await producer.send({ topic: "other", messages: [{}] });
    await other.take(1);
    for (let index = 0; index < 128; index++) await sends.next();
    residentBytes.push(process.memoryUsage.rss());
  }
  // To keep the last three quarters for a stalled stream would take 768 MiB.
  expect(residentBytes[3] - residentBytes[0]).toBeLessThan(256 * MIB);

  // The Pull was leased far less than it allows, and gets the rest when it reads on.
  const allowed = 64 * 8;
  expect(await restingValue(() => count("inFlight"), nameServer.describeCluster)).toBeLessThan(allowed / 2);
  expect(await pull.take(allowed - 8)).toHaveLength(allowed - 8);

  // The Read was held where it was, so it meets a later purge.
  await admin.purgeTopic({ topic });
  let [received, missed] = [0, 0];
  while (received + missed < 8192) {
    const { messages, gaps } = await read.next();
    received += messages.length;
    for (const gap of gaps) missed += Number(gap.count);
  }
  expect(received).toBeLessThan(320);
  expect(received + missed).toBe(8192);
});

describe("a quiet stream", () => {
  it("carries heartbeats", async () => {
    const transportClock = new AdjustableClock(systemClock);
    const { consumer, producer, admin } = await startSimulated(undefined, { transportClock });
    await admin.createTopic({ topic: { name: topic } });
    const pull = consumer.pull({ topic, group });
    const read = consumer.read({ topic, queues: [0], follow: true, reportStarts: true });
    const checks = producer.checkTransactions({ group });
    for (const stream of [pull, read, checks]) await stream.next();
    for (let beat = 0; beat < 3; beat++) {
      transportClock.advance(5000);
      expect(await pull.next()).toMatchObject({ messages: [], members: [] });
      expect(await read.next()).toMatchObject({ messages: [], starts: [] });
      expect((await checks.next()).transaction).toBeUndefined();
    }
  });
});

describe("a server that stops", () => {
  it("ends every stream with UNAVAILABLE, and its members' messages are not suspect afterwards", async () => {
    const data = await temporaryDirectory();
    const { server, consumer, producer, health, fill } = await start({ data });
    await fill();
    const pull = consumer.pull({ topic, group, maxMessages: 8 });
    await pull.take(8);
    const sends = producer.sendStream();
    sends.write({ topic: "other", messages: [{}] });
    const others = [
      sends,
      consumer.read({ topic, follow: true }),
      producer.checkTransactions({ group }),
      health.watch(),
    ];
    for (const stream of others) await stream.next();
    const endings = [pull, ...others].map((stream) => stream.rest().catch((error) => error));
    await server.close();
    for (const ending of endings)
      expect(await ending).toMatchObject({ status: "UNAVAILABLE", code: "UNAVAILABLE", retryable: true });

    const again = await (await start({ data })).consumer.pull({ topic, group, maxMessages: 8 }).take(8);
    expect(again.map(({ attempt }) => attempt)).toEqual(Array(8).fill(1));
  });

  it("answers the batches that it has read before it ends a SendStream", async () => {
    const { node, disk, producer, fill } = await startSimulated();
    await fill();
    const release = disk.holdSyncs(/shards\//);
    onTestFinished(release);
    const stream = producer.sendStream();
    const before = disk.operationCount;
    await new Promise<void>((taken) => stream.write({ topic, messages: [{ queue: 0 }] }, taken));
    await connectTo(node.address).nameServer.describeCluster();
    await expect.poll(() => disk.operationCount).toBeGreaterThan(before);
    const closing = node.close();
    release();
    expect((await stream.next()).results).toMatchObject([{ offset: 1n }]);
    await expect(stream.next()).rejects.toMatchObject({ code: "UNAVAILABLE" });
    await closing;
  });
});
