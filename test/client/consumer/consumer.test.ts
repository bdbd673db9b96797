import { once } from "node:events";
import { setImmediate as nextTurn } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import { type Delivery, GiveUpError, type LeasedMessage, RetryLaterError } from "../../../src/client/index.js";
import { all, backlog, clientOf, failure, gate, quiet, range, SETTLED, setUp } from "../harness.js";
import { Relay } from "../relay.js";

const joining = { topic: "t", group: "g", ...quiet };
const group = { topic: "t", name: "g" };

describe("a handler", () => {
  it("gets each queue in offset order, and progress survives a restart", async () => {
    const { client, producer, restart } = await setUp();
    await Promise.all(range(3000).map((index) => producer.send("t", { body: `${index}`, orderKey: `k${index % 40}` })));
    const offsets: number[][] = range(8).map(() => []);
    await client.consume({ ...joining, limit: 3000 }, ({ queue, offset }) => offsets[queue]!.push(offset)).closed;
    expect(offsets).toEqual(offsets.map((list) => range(list.length)));
    await restart();
    await producer.send("t", { body: '{"new":true}' });
    const seen: Delivery[] = [];
    await client.consume({ ...joining, limit: 1 }, (message) => seen.push(message)).closed;
    expect([seen[0]!.json(), seen[0]!.attempt, seen[0]!.signal.aborted]).toEqual([{ new: true }, 1, false]);
    expect(await backlog(client, group)).toEqual(SETTLED);
  });

  it.each([
    ["key", 6],
    ["queue", 2],
    ["none", 10],
  ] as const)("runs side by side only what %s order and concurrency allow", async (order, expected) => {
    const { client, admin, producer } = await setUp();
    await admin.createTopic({ name: "t", queues: 2 });
    await Promise.all(range(24).map((index) => producer.send("t", { orderKey: `k${index % 6}` })));
    const release = gate();
    let running = 0;
    let most = 0;
    const consumer = client.consume({ ...joining, order, concurrency: 10, limit: 24 }, async () => {
      most = Math.max(most, ++running);
      await release.opened;
      running--;
    });
    await expect.poll(() => running).toBe(expected);
    release.open();
    await consumer.closed;
    expect(most).toBe(expected);
  });

  it("is retried at the same offset after the backoff, and then leaves a dead letter that blocks its key", async () => {
    const { client, admin, producer } = await setUp();
    await admin.createGroup({ ...group, maxAttempts: 3, backoffMs: [10] });
    const pay = await producer.send("t", { body: "pay", orderKey: "k" });
    await producer.send("t", { body: "ship", orderKey: "k" });
    const seen: string[] = [];
    const errors: string[] = [];
    let works = false;
    client.consume(
      { ...joining, onError: (error, message) => errors.push(`${error.message} ${message?.id}`) },
      (message) => {
        seen.push(`${message.text()} ${message.offset} ${message.attempt}`);
        if (!works) throw new Error("card declined");
      },
    );
    await expect
      .poll(() => all(admin.listDeadLetters({ topic: "t", group: "g" })))
      .toMatchObject([
        {
          message: { id: pay.id, orderKey: "k" },
          attempts: 3,
          error: "card declined",
          blocking: true,
          diedAt: expect.any(Date),
        },
      ]);
    expect(errors).toEqual(Array(3).fill(`card declined ${pay.id}`));
    works = true;
    expect(await admin.redriveDeadLetters({ topic: "t", group: "g", all: true })).toEqual({ redriven: 1, left: 0 });
    await expect.poll(() => seen).toEqual(["pay 0 1", "pay 0 2", "pay 0 3", "pay 0 1", "ship 1 1"]);
  });

  it("can name its own delay, or give up at once", async () => {
    const { client, admin, producer, advanceClock } = await setUp();
    await admin.createGroup({ ...group, backoffMs: [86_400_000], onDeadLetter: "continue" });
    for (const body of ["later", "never", "fine"]) await producer.send("t", { body, orderKey: "k" });
    const seen: string[] = [];
    client.consume(joining, (message) => {
      seen.push(message.text());
      if (message.text() === "later" && message.attempt === 1) throw new RetryLaterError(3_600_000);
      if (message.text() === "never") throw new GiveUpError("malformed");
    });
    await expect.poll(() => backlog(client, group)).toMatchObject({ retrying: 1 });
    await advanceClock(3_600_000);
    await expect.poll(() => seen).toEqual(["later", "later", "never", "fine"]);
    expect(await all(admin.listDeadLetters({ topic: "t", group: "g" }))).toMatchObject([
      { attempts: 1, error: "malformed" },
    ]);
  });

  it("stops after exactly its limit, and costs the others nothing", async () => {
    const { client, admin, producer } = await setUp();
    await admin.createGroup({ ...group, maxAttempts: 1 });
    await Promise.all(range(100).map((index) => producer.send("t", { body: `${index}`, orderKey: `k${index % 3}` })));
    const seen: Delivery[] = [];
    for (const [index, limit] of [7, 1, 30, 62].entries()) {
      const before = seen.length;
      const options = { ...joining, limit, concurrency: 4 };
      await (
        index % 2
          ? client.consume(options, (one) => seen.push(one))
          : client.consumeBatches(options, (many) => seen.push(...many))
      ).closed;
      expect(seen.length - before).toBe(limit);
    }
    expect(new Set(seen.map(({ id, attempt }) => attempt === 1 && id)).size).toBe(100);
    expect(await backlog(client, group)).toEqual(SETTLED);
  });
});

describe("a group", () => {
  it("filters, and refuses a member that asks for another filter", async () => {
    const { client, producer } = await setUp();
    for (const [tag, region] of ["B eu", "A us", "A eu"].map((text) => text.split(" "))) {
      await producer.send("t", { body: `${tag} ${region}`, tag, properties: { region: region! } });
    }
    const seen: string[] = [];
    await client.consume({ ...joining, tags: ["A"], filter: "region = 'eu'" }, (message) => seen.push(message.text()))
      .ready;
    const other = client.consume({ ...joining, tags: ["B"] }, () => undefined);
    expect(await failure(other.closed)).toMatchObject({
      code: "GROUP_MISMATCH",
      message: expect.stringMatching(/A.*B/),
    });
    await expect(other.ready).rejects.toMatchObject({ code: "GROUP_MISMATCH" });
    await expect.poll(() => backlog(client, group)).toEqual(SETTLED);
    expect(seen).toEqual(["A eu"]);
  });

  it("keeps its members through a restart after its filter has changed", async () => {
    const { client, admin, producer, restart } = await setUp();
    const seen: string[] = [];
    await client.consume({ ...joining, tags: ["A"] }, (message) => seen.push(message.tag!)).ready;
    await admin.updateGroup({ ...group, tags: ["B"] });
    await restart();
    for (const tag of ["A", "B"]) await producer.send("t", { tag, orderKey: "k" });
    await expect.poll(() => seen).toEqual(["B"]);
  });

  it("in broadcast mode gives every member every message, a named one from where it left", async () => {
    const { client, producer } = await setUp();
    const seen = { named: [] as string[], unnamed: [] as string[] };
    const named = () =>
      client.consume({ ...joining, mode: "broadcast", member: "m", limit: 1 }, (message) =>
        seen.named.push(message.text()),
      );
    await producer.send("t", { body: "old", orderKey: "k" });
    await named().closed;
    await client.consume(joining, (message) => seen.unnamed.push(message.text())).ready;
    await producer.send("t", { body: "new", orderKey: "k" });
    await named().closed;
    await expect.poll(() => seen).toEqual({ named: ["old", "new"], unnamed: ["new"] });
  });

  it("counts two members with one name as two", async () => {
    const { client, admin, producer } = await setUp();
    const counts = [0, 0];
    for (const index of [0, 1])
      await client.consume({ ...joining, member: "pod" }, async () => (counts[index]!++, nextTurn())).ready;
    expect((await admin.describeGroup(group)).status.members).toMatchObject([{ name: "pod" }, { name: "pod" }]);
    await Promise.all(range(500).map(() => producer.send("t", {})));
    await expect.poll(() => backlog(client, group)).toEqual(SETTLED);
    expect([counts[0]! + counts[1]!, counts.includes(0)]).toEqual([500, false]);
  });

  it("ends its consumers when it is deleted", async () => {
    const { client, admin } = await setUp();
    const consumer = client.consume(joining, () => undefined);
    await consumer.ready;
    await admin.deleteGroup(group);
    expect((await failure(consumer.closed)).code).toBe("GROUP_NOT_FOUND");
    expect(await admin.listGroups()).toEqual([]);
  });
});

describe("closing", () => {
  it("finishes running handlers, and hands the rest to another member meanwhile", async () => {
    const { client, producer } = await setUp();
    await Promise.all(range(20).map(() => producer.send("t", {})));
    const [started, finish] = [gate(), gate()];
    const seen: string[] = [];
    const first = client.consume(joining, async ({ id }) => {
      started.open();
      await finish.opened;
      seen.push(id);
    });
    await started.opened;
    const closing = first.close();
    await client.consume({ ...joining, limit: 19 }, ({ id, attempt }) => attempt === 1 && seen.push(id)).closed;
    finish.open();
    await closing;
    expect([new Set(seen).size, await backlog(client, group)]).toEqual([20, SETTLED]);
  });

  it("aborts a handler that outlasts the deadline, at no cost in attempts", async () => {
    const { client, producer } = await setUp();
    await producer.send("t", {});
    const started = gate<Delivery>();
    const consumer = client.consume(joining, (message) => (started.open(message), new Promise(() => undefined)));
    const { signal } = await started.opened;
    await Promise.all([consumer.close({ timeoutMs: 50 }), once(signal, "abort")]);
    const attempts: number[] = [];
    await client.consume({ ...joining, limit: 1 }, ({ attempt }) => attempts.push(attempt)).closed;
    expect(attempts).toEqual([1]);
  });

  it("works before the consumer is ready, and by a signal", async () => {
    const { client } = await setUp();
    const early = client.consume(joining, () => undefined);
    await early.close();
    await expect(early.ready).rejects.toMatchObject({ code: "CLOSED" });
    const controller = new AbortController();
    const consumer = client.consume({ ...joining, signal: controller.signal }, () => undefined);
    await consumer.ready;
    controller.abort();
    await consumer.closed;
    await expect.poll(async () => (await client.admin.describeGroup(group)).status.members).toEqual([]);
  });
});

describe("a batch handler", () => {
  it("gets ordered batches, acknowledged as ranges", async () => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    await Promise.all(range(2000).map(() => server.producer.send("t", { orderKey: "k" })));
    const batches: number[][] = [];
    await clientOf(relay.address).consumeBatches(
      { ...joining, batchSize: 50, concurrency: 2, limit: 2000 },
      (messages) => batches.push(messages.map(({ offset }) => offset)),
    ).closed;
    expect([batches.flat(), Math.max(...batches.map(({ length }) => length))]).toEqual([range(2000), 50]);
    expect(relay.requests("Ack").flatMap(({ ranges }) => ranges).length).toBeLessThanOrEqual(batches.length);
  });

  it("loses only the bad message of a batch that throws", async () => {
    const { client, admin, producer } = await setUp();
    await admin.createGroup({ ...group, maxAttempts: 2, backoffMs: [0], onDeadLetter: "continue" });
    await Promise.all(
      range(30).map((index) => producer.send("t", { body: `${index}`, orderKey: index % 2 ? "k" : undefined })),
    );
    const done: number[] = [];
    client.consumeBatches(joining, (messages) => {
      if (messages.some((message) => message.text() === "7")) throw new Error("bad");
      done.push(...messages.map((message) => Number(message.text())));
    });
    await expect.poll(() => backlog(client, group)).toEqual({ ...SETTLED, dead: 1 });
    expect(done.filter((index) => index % 2)).toEqual(range(30).filter((index) => index % 2 && index !== 7));
    expect(done).toHaveLength(29);
  });
});

describe("the iterator", () => {
  it("yields the next of a key only once the one before is settled", async () => {
    const { client, producer } = await setUp();
    for (const body of ["a1", "a2"]) await producer.send("t", { body, orderKey: "a" });
    const iterator = client.messages(joining)[Symbol.asyncIterator]();
    const next = async (): Promise<LeasedMessage> => (await iterator.next()).value;
    const first = await next();
    await producer.send("t", { body: "b1", orderKey: "b" });
    const other = await next();
    expect([first.text(), other.text()]).toEqual(["a1", "b1"]);
    await Promise.all([other.ack(), first.nack({ error: new Error("not yet"), delayMs: 0 })]);
    await expect(first.ack()).rejects.toThrow(/already settled/);
    const retried = await next();
    await retried.release();
    const released = await next();
    await released.ack();
    const second = await next();
    await second.nack({ giveUp: true });
    expect([retried, released, second].map((message) => `${message.text()} ${message.attempt}`)).toEqual([
      "a1 2",
      "a1 2",
      "a2 1",
    ]);
    expect(await backlog(client, group)).toEqual({ ...SETTLED, dead: 1 });
  });

  it("closes when the loop is left, storing unawaited acknowledgements and handing back the rest", async () => {
    const { client, producer } = await setUp();
    await Promise.all(range(10).map(() => producer.send("t", { orderKey: "k" })));
    for await (const message of client.messages(joining)) {
      if (message.offset === 4) {
        void message.release();
        break;
      }
      void message.ack();
    }
    const rest: string[] = [];
    for await (const { offset, attempt, ack } of client.messages({ ...joining, limit: 6 })) {
      rest.push(`${offset}.${attempt}`);
      await ack();
    }
    expect(rest).toEqual(["4.1", "5.1", "6.1", "7.1", "8.1", "9.1"]);
  });

  it.each([undefined, 1])("makes a dead letter of a message that the loop throws on, with limit %s", async (limit) => {
    const { client, admin, producer } = await setUp();
    await admin.createGroup({ ...group, maxAttempts: 3, backoffMs: [0] });
    for (const body of ["bad", "next"]) await producer.send("t", { body, orderKey: "k" });
    const attempts: number[] = [];
    const loop = async () => {
      for await (const message of client.messages({ ...joining, limit })) {
        attempts.push(message.attempt);
        message.json();
      }
    };
    for (let run = 0; run < 3; run++) await expect(loop()).rejects.toThrow();
    expect(attempts).toEqual([1, 2, 3]);
    expect(await backlog(client, group)).toMatchObject({ dead: 1, retrying: 0 });
  });

  it("charges only the message in hand, and none when the program is stopping", async () => {
    const { client, admin, producer } = await setUp();
    await admin.createGroup({ ...group, maxAttempts: 1 });
    for (const body of ["a", "b"]) await producer.send("t", { body });
    const stream = client.messages(joining);
    for await (const _ of stream) {
      void stream.close();
      break;
    }
    const stop = new AbortController();
    for await (const _ of client.messages({ ...joining, signal: stop.signal })) {
      stop.abort();
      break;
    }
    expect(await backlog(client, group)).toMatchObject({ ready: 2, dead: 0 });
    let count = 0;
    for await (const _ of client.messages(joining)) if (++count === 2) break;
    expect(await backlog(client, group)).toMatchObject({ ready: 1, dead: 1 });
  });

  it("rejects a late acknowledgement, and throws a fatal error", async () => {
    const { client, admin, producer } = await setUp();
    await producer.send("t", {});
    const iterator = client.messages(joining)[Symbol.asyncIterator]();
    const message: LeasedMessage = (await iterator.next()).value;
    await admin.seekGroup({ ...group, to: "latest" });
    expect((await failure(message.ack())).code).toBe("LEASE_LOST");
    const waiting = failure(iterator.next());
    await admin.deleteGroup(group);
    expect((await waiting).code).toBe("GROUP_NOT_FOUND");
  });
});
