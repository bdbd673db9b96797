// A group's limits through real sockets. Exact rates are judged in simulated time: see system/simulation/limits.test.ts.
import { setTimeout as sleep } from "node:timers/promises";
import { afterAll, beforeEach, describe, expect, it, onTestFinished } from "vitest";
import { type Client, connect, DeferError, type GroupSettings } from "../../src/client/index.js";
import { backlog, failure, range, SETTLED, setUp } from "../client/harness.js";
import { LocalCluster } from "../support/local-cluster.js";
import { plainClient } from "../support/plain-client.js";
import { RawClient } from "./rocketmq/raw-client.js";

const PATIENT = { timeout: 60_000, interval: 20 };

/** Stands for the handler of every consumer in a test. */
class Meter {
  readonly starts: { atMs: number; queue: number }[] = [];
  runningMax = 0;
  private running = 0;

  readonly handle = async ({ queue }: { queue: number }): Promise<void> => {
    this.starts.push({ atMs: performance.now(), queue });
    this.runningMax = Math.max(this.runningMax, ++this.running);
    await sleep(2);
    this.running--;
  };

  reaches(count: number): Promise<void> {
    return expect.poll(() => this.starts.length, PATIENT).toBeGreaterThanOrEqual(count);
  }
}

async function fill(client: Client, topic: string, count: number, limits: Partial<GroupSettings>) {
  await client.admin.createTopic({ name: topic, queues: 3 });
  await client.admin.createGroup({ topic, name: "workers", backoffMs: [0], ...limits });
  await client.producer().sendBatch(
    topic,
    range(count).map((index) => ({ body: "m", queue: index % 3 })),
  );
  return { topic, name: "workers" };
}

describe("on three brokers", () => {
  let cluster: LocalCluster;
  let client: Client;
  // It polls, which `beforeAll` may not.
  beforeEach(async () => {
    cluster ??= await LocalCluster.start(undefined, { rocketmq: "127.0.0.1:0" });
    client ??= connect(cluster.nameServer.address);
  });
  afterAll(async () => {
    await client.close({ timeoutMs: 0 });
    await cluster.close();
  });

  function sdk(topic: string, { handle }: Meter): void {
    const consumer = client.consume({ topic, group: "workers", concurrency: 8 }, handle);
    onTestFinished(() => consumer.close());
  }

  /** Its one message of credit has to follow the permits from shard to shard. */
  function plain(topic: string, { handle }: Meter): void {
    const stub = plainClient(cluster.address("b"));
    onTestFinished(() => stub.close());
    const stream = stub.consumer.pull({ topic, group: "workers" });
    const run = async () => {
      for (;;) {
        const [message] = await stream.take(1);
        await handle(message!);
        await stub.consumer.ack({ leases: [message!.lease] });
      }
    };
    run().catch(() => undefined);
  }

  function gateway(topic: string, { handle }: Meter): void {
    const raw = new RawClient(cluster.brokers.get("c")!.rocketmq!);
    let isOver = false;
    const run = async () => {
      while (!isOver) {
        const { messages } = await raw.receive(topic, { longPollingTimeout: { nanos: 300e6 } });
        await Promise.all(messages.map(({ queueId }) => handle({ queue: queueId })));
        if (messages.length > 0) await raw.ack(...messages);
      }
    };
    const running = run();
    onTestFinished(async () => {
      isOver = true;
      await running.finally(() => raw.close());
    });
  }

  describe.each([
    ["sdk", sdk],
    ["plain", plain],
    ["gateway", gateway],
  ])("%s members", (name, join) => {
    it("share a cap of 1 over all shards", async () => {
      const [topic, meter] = [`cap-${name}`, new Meter()];
      await fill(client, topic, 30, { maxInFlight: 1 });
      join(topic, meter);
      join(topic, meter);
      await meter.reaches(30);
      expect(meter.runningMax).toBe(1);
    });

    it("share a rate limit", async () => {
      const [topic, meter] = [`rate-${name}`, new Meter()];
      await fill(client, topic, 30, { rateLimit: 40 });
      const fromMs = performance.now();
      join(topic, meter);
      join(topic, meter);
      await meter.reaches(30);
      for (const [index, { atMs }] of meter.starts.entries()) expect(atMs - fromMs).toBeGreaterThanOrEqual(index * 25);
    });
  });

  it("a cap that is set counts what is already in flight, and can be raised and removed", async () => {
    const group = await fill(client, "changing", 30, {});
    const stub = plainClient(cluster.address("a"));
    onTestFinished(() => stub.close());
    const pull = (maxMessages: number) => stub.consumer.pull({ topic: group.topic, group: group.name, maxMessages });
    await pull(4).take(4);
    await client.admin.updateGroup({ ...group, maxInFlight: 6 });
    const second = pull(100);
    await second.take(2);
    const findings = async () => (await client.admin.describeGroup(group)).findings;
    await expect
      .poll(findings, PATIENT)
      .toMatchObject([{ kind: "limited", text: expect.stringMatching(/limit of 6 messages in flight/) }]);
    expect(await backlog(client, group)).toMatchObject({ inFlight: 6, ready: 24 });
    await client.admin.updateGroup({ ...group, maxInFlight: 9 });
    await second.take(3);
    expect(await backlog(client, group)).toMatchObject({ inFlight: 9 });
    await client.admin.updateGroup({ ...group, maxInFlight: 0 });
    await second.take(21);
  });

  it("a cap and deferrals outlast the leader that keeps the count", async () => {
    const [group, meter] = [await fill(client, "failover", 63, { maxInFlight: 2 }), new Meter()];
    const deferred: number[] = [];
    for (let count = 0; count < 2; count++) {
      const options = { topic: group.topic, group: group.name, concurrency: 8, onError: () => undefined };
      const consumer = client.consume(options, async (message) => {
        if (message.offset > 0) return meter.handle(message);
        deferred.push(message.queue);
        throw new DeferError(3_600_000);
      });
      onTestFinished(() => consumer.close());
    }
    const figures = async () => (await client.admin.describeGroup(group).catch(() => undefined))?.figures;
    await expect.poll(figures, PATIENT).toMatchObject({ deferred: 3 });
    const { shard } = (await client.admin.describeTopic(group.topic)).status.queues[0]!;
    const { leader } = (await cluster.status()).shards.find(({ id }) => id === shard)!;
    await cluster.brokers.get(leader!)!.close();
    await client.producer().sendBatch(
      group.topic,
      range(9).map((index) => ({ body: "m", queue: index % 3 })),
    );
    await expect.poll(figures, PATIENT).toMatchObject({ backlog: 3, deferred: 3 });
    expect(deferred.sort()).toEqual([0, 1, 2]);
    expect(meter.runningMax).toBeLessThanOrEqual(2);
  });
});

describe("on one broker", () => {
  it("the diagnosis names the rate limit, which lasts through a restart until it is removed", async () => {
    const { client, admin, restart } = await setUp();
    const group = await fill(client, "orders", 600, { rateLimit: 1 });
    await restart();
    client.consume({ topic: "orders", group: "workers" }, () => undefined);
    await expect
      .poll(() => admin.describeGroup(group), PATIENT)
      .toMatchObject({
        rateLimit: 1,
        status: { limitReached: "rateLimit" },
        findings: [{ kind: "limited", severity: "info", text: expect.stringMatching(/rate limit of 1 a second/) }],
      });
    await admin.updateGroup({ ...group, rateLimit: 0 });
    await expect.poll(() => backlog(client, group), PATIENT).toEqual(SETTLED);
    expect(await failure(admin.updateGroup({ ...group, rateLimit: 0.5 }))).toMatchObject({ code: "INVALID_ARGUMENT" });
  });

  it("the members of a broadcast group share one cap", async () => {
    const { client } = await setUp();
    const meter = new Meter();
    await fill(client, "orders", 20, { mode: "broadcast", maxInFlight: 1 });
    for (const member of ["ann", "bob", "cy"])
      client.consume({ topic: "orders", group: "workers", member }, meter.handle);
    await meter.reaches(60);
    expect(meter.runningMax).toBe(1);
  });

  it("the SDK spreads out what was delivered while its handlers were not asking", async () => {
    const { client } = await setUp();
    const group = await fill(client, "orders", 40, { rateLimit: 50 });
    const stream = client.messages({ topic: "orders", group: "workers", concurrency: 100 });
    await expect.poll(() => backlog(client, group), PATIENT).toMatchObject({ inFlight: 40 });
    const fromMs = performance.now();
    let count = 0;
    for await (const message of stream) {
      void message.ack();
      if (++count === 40) break;
    }
    expect(performance.now() - fromMs).toBeGreaterThan(500);
  });
});
