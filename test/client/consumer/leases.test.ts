import { once } from "node:events";
import { setImmediate as nextTurn, setTimeout as sleep } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import type { PullResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import type { ServerStream } from "../../../src/common/rpc/server/server-stream.js";
import { type Client, type Delivery, GantryError } from "../../../src/client/index.js";
import { all, backlog, clientOf, gate, quiet, random, range, SETTLED, setUp } from "../harness.js";
import { Relay } from "../relay.js";

const joining = { topic: "t", group: "g", ...quiet };
const group = { topic: "t", name: "g" };

function label(message: Delivery): string {
  return `${message.text()}.${message.attempt}`;
}

describe("leases", () => {
  it("are renewed for a slow handler and its followers, while what only waits goes back for free", async () => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    await server.admin.createGroup({ ...group, ackTimeoutMs: 1200, maxAttempts: 1 });
    for (const body of ["a1", "a2", "b1"]) await server.producer.send("t", { body, orderKey: body[0] });
    const finish = gate();
    const seen: string[] = [];
    clientOf(relay.address).consume(joining, async (message) => {
      await finish.opened;
      seen.push(label(message));
    });
    // Each comes after a third of the lease or more.
    await expect.poll(() => relay.requests("Extend").length).toBeGreaterThan(4);
    finish.open();
    await expect.poll(() => backlog(server.client, group)).toEqual(SETTLED);
    expect(seen.sort()).toEqual(["a1.1", "a2.1", "b1.1"]);
  });

  it("end at the cap, so that a hung handler holds neither its key nor its slot for ever", async () => {
    const { client, admin, producer } = await setUp();
    await admin.createGroup({ ...group, ackTimeoutMs: 400, maxLeaseMs: 800, backoffMs: [0] });
    for (const body of ["a1", "a2"]) await producer.send("t", { body, orderKey: "a" });
    const seen: string[] = [];
    client.consume(joining, (message) => {
      seen.push(label(message));
      if (seen.length > 1) return;
      message.signal.addEventListener("abort", () => seen.push(message.signal.reason.code));
      return new Promise(() => undefined);
    });
    await expect.poll(() => seen).toEqual(["a1.1", "LEASE_LOST", "a1.2", "a2.1"]);
  });

  it("that end abort the signal of every message in a batch, also within one key", async () => {
    const { admin, producer, proxied } = await setUp();
    await admin.createGroup({ ...group, ackTimeoutMs: 600, maxLeaseMs: 600, backoffMs: [600_000] });
    await Promise.all(["a1", "a2", "a3"].map((body) => producer.send("t", { body, orderKey: "a" })));
    // The broker's withdrawal is lost, so the consumer has to notice by itself.
    const { proxy, client: cutOff } = await proxied();
    const signals: AbortSignal[] = [];
    cutOff.consumeBatches(joining, (messages) => {
      proxy.dropReplies();
      signals.push(...messages.map(({ signal }) => signal));
      return new Promise(() => undefined);
    });
    await expect.poll(() => signals.map(({ aborted }) => aborted)).toEqual([true, true, true]);
  });

  it("that ran out while the event loop was blocked start nothing, and their result is ignored", async () => {
    const { client, admin, producer } = await setUp();
    await admin.createGroup({ ...group, ackTimeoutMs: 600, backoffMs: [0] });
    for (const body of ["a1", "a2", "a3"]) await producer.send("t", { body, orderKey: "a" });
    const seen: string[] = [];
    const errors: Error[] = [];
    client.consume({ ...joining, concurrency: 4, onError: (error) => errors.push(error) }, (message) => {
      if (seen.push(message.text()) === 1) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 900);
    });
    await expect.poll(() => seen).toEqual(["a1", "a1", "a2", "a3"]);
    expect(errors).toMatchObject([{ code: "LEASE_LOST", message: expect.stringMatching(/ms ago.*event loop/) }]);
  });

  it("voided by a seek abort the signal, and the redelivery waits for the old handler", async () => {
    const { client, admin, producer } = await setUp();
    for (const body of ["a1", "a2"]) await producer.send("t", { body, orderKey: "a" });
    const [started, finish] = [gate<Delivery>(), gate()];
    const seen: string[] = [];
    client.consume({ ...joining, concurrency: 4 }, async (message) => {
      seen.push(message.text());
      started.open(message);
      await finish.opened;
    });
    await Promise.all([once((await started.opened).signal, "abort"), admin.seekGroup({ ...group, to: "earliest" })]);
    await producer.send("t", { body: "b1", orderKey: "b" });
    await expect.poll(() => seen).toEqual(["a1", "b1"]);
    finish.open();
    await expect.poll(() => seen).toEqual(["a1", "b1", "a1", "a2"]);
  });

  it("come again soon, at no cost in attempts, when their delivery is lost", async () => {
    const server = await setUp();
    await server.admin.createGroup({ ...group, ackTimeoutMs: 600_000 });
    const { proxy, client } = await server.proxied();
    const seen: string[] = [];
    await client.consume(joining, (message) => seen.push(label(message))).ready;
    proxy.dropReplies();
    await server.producer.send("t", { body: "a1" });
    await expect.poll(() => backlog(server.client, group)).toMatchObject({ inFlight: 1 });
    proxy.cut();
    await expect.poll(() => seen).toEqual(["a1.1"]);
  });

  it.each(["BROKER_BUSY", "CLOSED"] as const)("are acknowledged again after %s", async (code) => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    relay.onRequest = (name) => {
      if (name === "Ack" && relay.requests(name).length < 3) throw new GantryError(code, "Not now.");
    };
    await server.producer.send("t", {});
    await clientOf(relay.address).consume({ ...joining, limit: 1 }, () => undefined).closed;
    expect(await backlog(server.client, group)).toEqual(SETTLED);
  });

  it("of all of a client's groups are settled on one stream, which is replaced when it breaks", async () => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    const client = clientOf(relay.address);
    const seen: string[] = [];
    const names = ["g1", "g2", "g3"];
    for (const name of names) await client.consume({ ...joining, group: name }, (one) => seen.push(label(one))).ready;
    const settled = () => Promise.all(names.map((name) => backlog(server.client, { ...group, name })));
    await server.producer.send("t", { body: "a" });
    await expect.poll(settled).toEqual([SETTLED, SETTLED, SETTLED]);
    expect(relay.requests("Settle")).toHaveLength(1);
    relay.onRequest = (name) => {
      if (name !== "Ack" || relay.requests("Settle").length > 1) return;
      // As a proxy does when a stream has carried more than it allows a request.
      const error = new GantryError("LIMIT_EXCEEDED", "Too much.");
      (relay.calls.at(-1)!.call as ServerStream).end(error);
      throw error;
    };
    await server.producer.send("t", { body: "b" });
    await expect.poll(settled).toEqual([SETTLED, SETTLED, SETTLED]);
    expect([seen.sort().join(), relay.requests("Settle").length]).toEqual(["a.1,a.1,a.1,b.1,b.1,b.1", 2]);
  });

  it("work with a broker that knows neither runs nor the stream of settlements", async () => {
    const server = await setUp();
    await server.admin.createGroup({ ...group, backoffMs: [0] });
    const relay = await Relay.start(server.address);
    relay.onRequest = (name, request) => {
      if (name === "Pull") request.wantsRuns = false;
      if (name === "Settle") throw new GantryError("ADDRESS_UNUSABLE", "The server does not know this call.");
    };
    const sent = await Promise.all(["a1", "a2"].map((body) => server.producer.send("t", { body, orderKey: "a" })));
    const seen: Delivery[] = [];
    clientOf(relay.address).consume(joining, (message) => {
      if (seen.push(message) === 1) throw new Error("no");
    });
    await expect.poll(() => backlog(server.client, group)).toEqual(SETTLED);
    expect(seen.map(label)).toEqual(["a1.1", "a1.2", "a2.1"]);
    expect(seen.slice(1)).toMatchObject(sent.map(({ id, queue, offset }) => ({ id, queue, offset, orderKey: "a" })));
    expect(relay.requests("Settle")).toHaveLength(1);
  });

  it("go back at a recall if they only wait for a free handler, and stay if they wait for their key", async () => {
    const server = await setUp();
    await server.admin.createTopic({ name: "t", queues: 1 });
    await server.admin.createGroup({ ...group, ackTimeoutMs: 600_000, maxAttempts: 1 });
    const relay = await Relay.start(server.address);
    await Promise.all(["a1", "b1", "a2", "b2"].map((body) => server.producer.send("t", { body, orderKey: body[0] })));
    const finish = gate();
    const seen: string[] = [];
    clientOf(relay.address).consume(joining, (message) => (seen.push(label(message)), finish.opened));
    await expect.poll(() => backlog(server.client, group)).toMatchObject({ inFlight: 4 });
    const pull = relay.calls.find(({ name }) => name === "Pull")!.call as ServerStream<typeof PullResponseSchema>;
    await expect.poll(() => (pull.send({ recall: true }), relay.requests("Release").length)).toBeGreaterThan(0);
    const [{ ranges }] = relay.requests("Release");
    expect(ranges.reduce((sum, { count }) => sum + count, 0)).toBe(2);
    finish.open();
    await expect.poll(() => backlog(server.client, group)).toEqual(SETTLED);
    expect(seen).toEqual(["a1.1", "a2.1", "b1.1", "b2.1"]);
  });

  it("are taken up again on a new stream when heartbeats stop", async () => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    const seen: string[] = [];
    await clientOf(relay.address).consume({ ...joining, order: "key" }, (message) => seen.push(label(message))).ready;
    relay.onResponse = (name) => name === "Pull" && relay.requests(name).length === 1 && new Promise(() => undefined);
    await server.producer.send("t", { body: "a1" });
    await expect.poll(() => seen).toEqual(["a1.1"]);
    expect(relay.requests("Pull")).toMatchObject([
      { mustExist: false, order: 1 },
      { mustExist: true, order: 0 },
    ]);
  });
});

describe("order", () => {
  it("holds for a follower that was in transit when the one before it failed", async () => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    await server.admin.createGroup({ ...group, backoffMs: [3_600_000] });
    const [started, fail, inTransit, arrive, withdrawal] = range(5).map(() => gate());
    const seen: string[] = [];
    clientOf(relay.address).consume({ ...joining, concurrency: 4 }, async (message) => {
      if (seen.push(label(message)) > 1) return;
      started!.open();
      await fail!.opened;
      throw new Error("no");
    });
    await server.producer.send("t", { body: "a1", orderKey: "a" });
    await started!.opened;
    relay.onResponse = (name, response) => {
      if (name !== "Pull") return;
      if (response.withdrawn.length > 0) return withdrawal!.opened;
      if (response.runs.length > 0) return (inTransit!.open(), arrive!.opened);
    };
    await server.producer.send("t", { body: "a2", orderKey: "a" });
    await inTransit!.opened;
    fail!.open();
    await expect.poll(() => backlog(server.client, group)).toMatchObject({ retrying: 1 });
    arrive!.open();
    await expect.poll(() => relay.requests("Extend")).toHaveLength(1);
    withdrawal!.open();
    await server.admin.retryMessages({ topic: "t", group: "g", all: true });
    await expect.poll(() => seen).toEqual(["a1.1", "a1.2", "a2.1"]);
  });

  it.each([1, 2, 3])("is exact through recalls, failures and late responses: seed %i", async (seed) => {
    const server = await setUp();
    await server.admin.createGroup({ ...group, ackTimeoutMs: 600_000, backoffMs: [0], maxAttempts: 10_000 });
    const relay = await Relay.start(server.address);
    const dice = random(seed);
    relay.onResponse = (name, response) => {
      if (name !== "Pull") return;
      response.recall ||= dice() < 0.5;
      return dice() < 0.2 && sleep(20);
    };
    const done = range(5).map((): number[] => []);
    const running = new Set<string>();
    const overlaps: string[] = [];
    const handle = async (messages: Delivery[]) => {
      const keys = new Set(messages.map(({ orderKey }) => orderKey!));
      for (const key of keys) if (running.size === running.add(key).size) overlaps.push(key);
      await (dice() < 0.05 ? sleep(120) : nextTurn());
      for (const key of keys) running.delete(key);
      if (dice() < 0.1) throw new Error("unlucky");
      for (const message of messages) done[Number(message.orderKey)]!.push(Number(message.text()));
    };
    const client = clientOf(relay.address);
    client.consume({ ...joining, concurrency: 1 + (seed % 3) }, (message) => handle([message]));
    client.consumeBatches({ ...joining, batchSize: 4, concurrency: 1 + (seed % 2) }, handle);
    for (const index of range(60))
      await Promise.all(range(5).map((key) => server.producer.send("t", { body: `${index}`, orderKey: `${key}` })));
    await expect.poll(() => backlog(server.client, group)).toEqual(SETTLED);
    expect([overlaps, done]).toEqual([[], range(5).map(() => range(60))]);
  });

  it("lets a second member wait for a key that the first holds", async () => {
    const { client, producer } = await setUp();
    const finish = gate();
    const seen: string[] = [];
    const handler = (message: Delivery) => (seen.push(message.text()), message.text() === "a1" && finish.opened);
    for (const body of ["a1", "a2"]) await producer.send("t", { body, orderKey: "a" });
    for (const _ of range(2)) await client.consume({ ...joining, concurrency: 2 }, handler).ready;
    await expect.poll(() => seen).toEqual(["a1"]);
    await Promise.all(range(10).map(() => producer.send("t", { body: "other" })));
    await expect.poll(() => seen).toEqual(["a1", ...Array(10).fill("other")]);
    finish.open();
    await expect.poll(() => seen.at(-1)).toBe("a2");
  });

  it("lets other keys pass a failing one, which resumes in order", async () => {
    const { client, admin, producer } = await setUp();
    await admin.createTopic({ name: "t", queues: 1 });
    await admin.createGroup({ ...group, backoffMs: [20], maxAttempts: 10_000 });
    await Promise.all(
      range(2000).map((index) => producer.send("t", { body: `${index >> 1}`, orderKey: "ab"[index % 2] })),
    );
    const done: Record<string, number[]> = { a: [], b: [] };
    let works = false;
    const join = () =>
      client.consume(joining, (message) => {
        if (message.orderKey === "a" && !works) throw new Error("down");
        done[message.orderKey!]!.push(Number(message.text()));
      });
    const first = join();
    await expect.poll(() => done.b!.length).toBeGreaterThan(0);
    await first.close();
    join();
    await expect.poll(() => done).toEqual({ a: [], b: range(1000) });
    works = true;
    await expect.poll(() => done.a).toEqual(range(1000));
  });

  it.each([
    [1, "key"],
    [2, "key"],
    [3, "queue"],
  ] as const)("never skips ahead through failures, cuts and a restart: seed %i, %s order", async (seed, order) => {
    const server = await setUp();
    const { proxy, client: flaky } = await server.proxied();
    await server.admin.createGroup({ ...group, order, backoffMs: [0, 5], maxAttempts: 10_000 });
    const dice = random(seed);
    const succeeded = new Map(range(10).map((key) => [`k${key}`, -1]));
    const skips: string[] = [];
    let progress = 0;
    const handle = async (messages: Delivery[]) => {
      const reached = new Map(succeeded);
      for (const message of messages) {
        if (Number(message.text()) > reached.get(message.orderKey!)! + 1)
          skips.push(`${message.orderKey} ${message.text()}`);
        reached.set(message.orderKey!, Math.max(reached.get(message.orderKey!)!, Number(message.text())));
      }
      await (dice() < 0.1 ? sleep(5) : nextTurn());
      if (dice() < 0.1) throw new Error("unlucky");
      for (const [key, index] of reached) succeeded.set(key, Math.max(index, succeeded.get(key)!));
      progress = [...succeeded.values()].reduce((sum, index) => sum + index + 1, 0);
    };
    const join = (client: Client) => client.consume({ ...joining, concurrency: 4 }, (message) => handle([message]));
    const leaver = join(server.client);
    join(flaky);
    flaky.consumeBatches({ ...joining, batchSize: 5, concurrency: 2 }, handle);
    let sent = 0;
    for (const fault of [
      () => proxy.cut(),
      () => leaver.close(),
      server.restart,
      () => join(server.client),
      () => proxy.cut(),
    ]) {
      await Promise.all(
        range(200).map(() =>
          server.producer.send("t", { body: `${Math.floor(sent / 10)}`, orderKey: `k${sent++ % 10}` }),
        ),
      );
      await expect.poll(() => progress, { interval: 5 }).toBeGreaterThan(sent - 150);
      await Promise.resolve(fault());
    }
    await expect.poll(() => backlog(server.client, group)).toEqual(SETTLED);
    expect([skips, progress, await all(server.admin.listDeadLetters({ topic: "t", group: "g" }))]).toEqual([
      [],
      1000,
      [],
    ]);
  });
});
