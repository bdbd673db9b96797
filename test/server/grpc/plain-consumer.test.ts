// What a consumer on generated stubs needs, on one broker and through one of three.
import { setTimeout as sleep } from "node:timers/promises";
import { afterAll, beforeEach, describe, expect, it, onTestFinished } from "vitest";
import type { PullResponse } from "../../../gen/gantry/v1/consumer_pb.js";
import { Order } from "../../../gen/gantry/v1/group_pb.js";
import { startServer } from "../../../src/server/server.js";
import { LocalCluster } from "../../support/local-cluster.js";
import { textOf } from "../../support/plain-client.js";
import { connectTo, leasesOf } from "./harness.js";

const group = "billing";
let topicCount = 0;

/** A new topic of six queues with `count` messages, whose bodies count from 0, and a group on it. */
async function prepare(address: string, count: number, settings = {}) {
  const client = connectTo(address);
  const topic = `orders-${++topicCount}`;
  await client.admin.createTopic({ topic: { name: topic, queues: 6 } });
  await client.admin.createGroup({ group: { topic, name: group, order: Order.NONE, backoffMs: [1n], ...settings } });
  const messages = Array.from({ length: count }, (_, index) => ({ queue: index % 6, body: Buffer.from(`${index}`) }));
  await client.producer.send({ topic, messages });
  const total = async (field: "inFlight" | "ready" | "dead") =>
    (await client.admin.describeGroup({ topic, group })).status!.queues.reduce((n, row) => n + Number(row[field]), 0);
  return { ...client, topic, total, pull: (request = {}) => client.consumer.pull({ topic, group, ...request }) };
}

async function startLone() {
  const server = await startServer({ shards: 2 });
  return { address: server.address, close: () => server.close() };
}

async function startThree() {
  const cluster = await LocalCluster.start();
  return { address: cluster.address("a"), close: () => cluster.close() };
}

describe.each([
  ["one broker", startLone],
  ["three brokers", startThree],
])("on %s", (_, startNodes) => {
  let nodes: Awaited<ReturnType<typeof startNodes>>;
  beforeEach(async () => void (nodes ??= await startNodes()));
  afterAll(() => nodes.close());

  it("withdrawn and stale leases are listed by their handles", async () => {
    const { consumer, pull } = await prepare(nodes.address, 6, { maxAttempts: 1 });
    const stream = pull({ maxMessages: 6 });
    const leases = leasesOf(await stream.take(6));
    const [ended, live] = [leases.slice(0, 4), leases.slice(4)];
    await consumer.extend({ leases: ended, durationMs: 1n });
    const withdrawn: string[] = [];
    await stream.until(({ withdrawnLeases }) => withdrawn.push(...withdrawnLeases) >= 4);
    expect(withdrawn.sort()).toEqual([...ended].sort());
    expect((await consumer.extend({ leases })).staleLeases).toEqual(ended);
    expect((await consumer.nack({ leases: ended })).staleLeases).toEqual(ended);
    expect((await consumer.release({ leases: ended })).staleLeases).toEqual(ended);
    expect((await consumer.ack({ leases: [...live, ...ended] })).staleLeases).toEqual(ended);
  });

  it("a message says when its lease ends, also in a run", async () => {
    const { pull } = await prepare(nodes.address, 2, { ackTimeoutMs: 600_000n });
    const earliestMs = Date.now() + 600_000;
    const [message] = await pull().take(1);
    const { runs } = await pull({ wantsRuns: true }).until(({ runs }) => runs.length);
    for (const { leaseEndsAtMs } of [message, runs[0]]) {
      expect(Number(leaseEndsAtMs)).toBeGreaterThan(earliestMs - 1000);
      expect(Number(leaseEndsAtMs)).toBeLessThan(Date.now() + 601_000);
    }
  });

  it("the broker renews leases while their stream lives, up to the group's longest lease", async () => {
    const { consumer, admin, pull, topic } = await prepare(nodes.address, 2, { ackTimeoutMs: 20n });
    const stream = pull({ concurrency: 2, renewLeases: true });
    const [acked, held] = await stream.take(2);
    expect(Number(held.leaseEndsAtMs)).toBeGreaterThan(Date.now() + 600_000);
    await consumer.extend({ leases: [acked.lease] });
    await sleep(200);
    expect((await consumer.ack({ leases: [acked.lease] })).staleLeases).toEqual([]);
    await admin.updateGroup({ group: { topic, name: group, maxLeaseMs: 100n } });
    stream.cancel();
    const next = pull({ renewLeases: true });
    const [again] = await next.take(1);
    expect(again).toMatchObject({ id: held.id, attempt: 1 });
    expect((await next.until(({ withdrawn }) => withdrawn.length)).withdrawnLeases).toEqual([again.lease]);
  });

  it("a concurrency alone gives that many messages", async () => {
    const { pull, total } = await prepare(nodes.address, 100);
    await pull({ concurrency: 32 }).take(32);
    expect([await total("inFlight"), await total("ready")]).toEqual([32, 68]);
  });

  it("a repeated acknowledgement succeeds, also after its pull has ended, and a late one does not", async () => {
    const { consumer, pull, total } = await prepare(nodes.address, 12);
    const stream = pull({ concurrency: 12 });
    const leases = leasesOf(await stream.take(12));
    const [acked, failed, held] = [0, 1, 2].map((rest) => leases.filter((_, index) => index % 3 === rest));
    await consumer.ack({ leases: acked });
    await consumer.nack({ leases: failed, giveUp: true });
    expect(await consumer.ack({ leases: acked })).toMatchObject({ stale: [], staleLeases: [] });
    expect((await consumer.ack({ leases: [...acked, ...failed] })).staleLeases).toEqual(failed);
    stream.cancel();
    await expect.poll(() => total("inFlight")).toBe(0);
    const neverGiven = `${acked[0]}000`;
    const { staleLeases } = await consumer.ack({ leases: [...acked, ...failed, ...held, neverGiven] });
    expect(staleLeases).toEqual([...failed, ...held, neverGiven]);
  });

  it("a cancelled pull's messages all go to the next one together, at no cost in attempts", async () => {
    const { pull } = await prepare(nodes.address, 300, { ackTimeoutMs: 600_000n });
    const first = pull({ concurrency: 300 });
    await first.take(300);
    const second = pull({ concurrency: 300 });
    await second.next();
    first.cancel();
    expect((await second.take(300)).filter(({ attempt }) => attempt === 1)).toHaveLength(300);
  });

  it("a message at which its consumers cancel becomes a dead letter, and no other does", async () => {
    const { consumer, admin, pull, topic, total } = await prepare(nodes.address, 24, { maxAttempts: 1 });
    // A proxy cancels the pull of a client that has crashed, and all that the client held is lost with it.
    while ((await total("dead")) === 0 || (await total("ready")) > 0) {
      const stream = pull({ concurrency: 24 });
      const crash = async () => {
        for (;;) {
          const { messages } = await stream.next();
          if (messages.some((message) => textOf(message) === "13")) return;
          await consumer.ack({ leases: leasesOf(messages) });
        }
      };
      if ((await total("dead")) === 0) await crash();
      else {
        crash().catch(() => undefined);
        await expect.poll(async () => (await total("ready")) + (await total("inFlight"))).toBe(0);
      }
      stream.cancel();
      await expect.poll(() => total("inFlight")).toBe(0);
      await sleep(20);
    }
    const { deadLetters } = await admin.listDeadLetters({ topic, group });
    expect(deadLetters.map(({ message }) => textOf(message))).toEqual(["13"]);
  });

  it("acknowledgements go on a stream without waiting for answers", async () => {
    const { consumer, pull, total } = await prepare(nodes.address, 200);
    const [stream, settle] = [pull({ concurrency: 8 }), consumer.settle()];
    for (let id = 0n; id < 200n; id++) {
      const leases = leasesOf(await stream.take(1));
      settle.write({ settlements: [{ id, action: { case: "ack", value: { leases } } }] });
    }
    settle.end();
    const results = (await settle.rest()).flatMap((response) => response.results);
    expect(results.filter(({ error, staleLeases }) => !error && staleLeases.length === 0)).toHaveLength(200);
    expect([await total("inFlight"), await total("ready")]).toEqual([0, 0]);
  });

  it("a pull that is asked to end gets nothing new, and ends well once its messages are settled", async () => {
    const { consumer, pull, total } = await prepare(nodes.address, 20);
    const stream = pull({ concurrency: 4 });
    const { members } = await stream.next();
    const [last, ...others] = leasesOf(await stream.take(4));
    await consumer.release({ members, endPull: true });
    await consumer.ack({ leases: others });
    expect((await consumer.nack({ leases: [last], giveUp: true })).staleLeases).toEqual([]);
    expect((await stream.rest()).flatMap(({ messages }) => messages)).toEqual([]);
    expect([await total("inFlight"), await total("ready"), await total("dead")]).toEqual([0, 16, 1]);
  });
});

it("a broker's restart withdraws just the live leases of the shards that it led, and the pull goes on", async () => {
  const cluster = await LocalCluster.start();
  onTestFinished(() => cluster.close());
  const { consumer, nameServer, pull, topic, total } = await prepare(cluster.address("a"), 60);
  const stream = pull({ concurrency: 60, renewLeases: true });
  const received = await stream.take(60);
  const held = received.filter((_, index) => index % 2);
  await consumer.ack({ leases: leasesOf(received.filter((message) => !held.includes(message))) });

  const { shards } = await cluster.status();
  const { queueShards } = (await nameServer.getRoute({ topic })).route!;
  const broker = shards.find(({ leader }) => leader !== "a")!.leader;
  const moved = held.filter(({ queue }) => shards.find(({ id }) => id === queueShards[queue])!.leader === broker);
  expect(moved.length).toBeGreaterThan(0);
  expect(moved.length).toBeLessThan(held.length);
  await cluster.brokers.get(broker)!.close();

  const responses: PullResponse[] = [];
  const again = () => responses.flatMap(({ messages }) => messages);
  await stream.until((response) => responses.push(response) && again().length >= moved.length);
  const sorted = (messages: typeof held, field: "id" | "lease") => messages.map((message) => message[field]).sort();
  expect(responses.flatMap(({ withdrawnLeases }) => withdrawnLeases).sort()).toEqual(sorted(moved, "lease"));
  expect(sorted(again(), "id")).toEqual(sorted(moved, "id"));
  expect(responses.some(({ shardError }) => shardError?.retryable)).toBe(true);

  const { members } = responses.findLast((response) => response.members.length)!;
  await consumer.release({ members, endPull: true });
  const { staleLeases } = await consumer.ack({ leases: leasesOf([...held, ...again()]) });
  expect(staleLeases).toEqual(leasesOf(moved));
  await stream.rest();
  expect([await total("inFlight"), await total("ready")]).toEqual([0, 0]);
});
