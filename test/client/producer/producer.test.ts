import { describe, expect, it } from "vitest";
import { GantryError, type Receipt } from "../../../src/client/index.js";
import { all, bodies, clientOf, failure, gate, range, setUp } from "../harness.js";
import { Relay } from "../relay.js";

describe("sending", () => {
  it("gives every field back byte for byte, as plain data", async () => {
    const { client, producer } = await setUp();
    const body = Uint8Array.from(range(256));
    const fields = { tag: "päy", orderKey: "😀", lookupKeys: ["a", "b"], properties: { region: "eu", empty: "" } };
    const receipt = await producer.send("t", { body, ...fields });
    expect(JSON.parse(JSON.stringify(receipt))).toEqual({
      id: expect.any(String),
      queue: expect.any(Number),
      offset: 0,
      duplicate: false,
    });
    const [message] = await all(client.read({ topic: "t" }));
    const { id, queue, offset } = receipt;
    expect({ ...message }).toEqual({
      id,
      queue,
      offset,
      topic: "t",
      storedAt: expect.any(Date),
      priority: 0,
      body,
      ...fields,
    });
  });

  it("carries the empty message and the largest", async () => {
    const { client, producer } = await setUp();
    await Promise.all(
      [0, 4_000_000, 4_000_000, 1].map((size) => producer.send("t", { body: Buffer.alloc(size, 7), orderKey: "k" })),
    );
    expect((await all(client.read({ topic: "t" }))).map(({ body }) => body.length)).toEqual([
      0, 4_000_000, 4_000_000, 1,
    ]);
  });

  it("copies the message at the call, and keeps call order while the route is fetched", async () => {
    const { client, producer } = await setUp();
    const body = Buffer.alloc(4);
    const receipts = await Promise.all(
      range(20_000).map((index) => {
        body.writeUInt32BE(index);
        return producer.send("t", { body, orderKey: `k${index % 50}` });
      }),
    );
    const messages = await all(client.read({ topic: "t" }));
    const last = new Map<string, number>();
    const wrong = messages.filter(({ body, orderKey, id }) => {
      const index = Buffer.from(body).readUInt32BE();
      const expected = last.has(orderKey!) ? last.get(orderKey!)! + 50 : Number(orderKey!.slice(1));
      last.set(orderKey!, index);
      return index !== expected || receipts[index]!.id !== id;
    });
    expect([messages.length, wrong]).toEqual([20_000, []]);
  });

  it("spreads unkeyed messages over all queues, and pins those that ask", async () => {
    const { admin, producer } = await setUp();
    const receipts = await Promise.all(range(64).map(() => producer.send("t", {})));
    expect(new Set(receipts.map(({ queue }) => queue)).size).toBe(8);
    expect(await failure(producer.send("t", { queue: 9 }))).toMatchObject({
      message: expect.stringMatching(/no queue 9.*0 to 7/),
    });
    await admin.updateTopic({ name: "t", queues: 10 });
    for (const queue of [9, 0, 1]) expect(await producer.send("t", { queue })).toMatchObject({ queue });
  });

  it("sends a lone message alone, and gathers a burst into frames", async () => {
    const relay = await Relay.start((await setUp()).address);
    const producer = clientOf(relay.address).producer();
    await producer.send("t", { orderKey: "k" });
    await Promise.all(range(1000).map(() => producer.send("t", { orderKey: "k", body: Buffer.alloc(1000) })));
    const sizes = relay.requests("SendStream").map(({ messages }) => messages.length);
    expect(sizes).toEqual([1, 519, 481]);
  });

  it("fails a refused message with its own key's followers, and no other", async () => {
    const { client, producer } = await setUp();
    const results = await Promise.allSettled([
      producer.send("t", { body: "before", orderKey: "a" }),
      producer.send("t", { body: Buffer.alloc(4_000_001), orderKey: "a" }),
      producer.send("t", { body: "behind", orderKey: "a" }),
      producer.send("t", { body: "other", orderKey: "b" }),
      producer.send("t", { body: "far", deliverAt: new Date("2999-01-01") }),
      producer.send("t", { body: "unkeyed" }),
    ]);
    const codes = results.map((result) => result.status === "rejected" && result.reason.code);
    expect(codes).toEqual([false, "LIMIT_EXCEEDED", "EARLIER_SEND_FAILED", false, "LIMIT_EXCEEDED", false]);
    await producer
      .send("t", { body: 7 as never, orderKey: "a" })
      .catch(() => producer.send("t", { body: "again", orderKey: "a" }));
    expect((await bodies(client, "t")).sort()).toEqual(["again", "before", "other", "unkeyed"]);
  });

  it("names a missing topic, and follows one that is deleted and made again", async () => {
    const { client, admin, producer } = await setUp({ autoCreateTopics: false });
    const missing = { code: "TOPIC_NOT_FOUND", outcomeUnknown: false };
    expect(await failure(producer.send("t", {}))).toMatchObject(missing);
    for (const queues of [8, 3, 1, 5]) {
      await admin.createTopic({ name: "t", queues });
      await Promise.all(
        range(3000).map((index) => producer.send("t", { body: `${index}`, orderKey: `k${index % 10}` })),
      );
      const messages = await all(client.read({ topic: "t" }));
      const ofKey = messages.filter(({ orderKey }) => orderKey === "k3").map((message) => Number(message.text()));
      expect([messages.length, ofKey]).toEqual([3000, range(300).map((index) => index * 10 + 3)]);
      await admin.deleteTopic("t");
    }
    expect(await failure(producer.send("t", {}))).toMatchObject(missing);
  });

  it("returns the first receipt for an idempotency key", async () => {
    const { client, producer, restart } = await setUp();
    const first = await producer.send("t", { body: "first", idempotencyKey: "order-17" });
    await restart();
    expect(await client.producer().send("t", { body: "second", idempotencyKey: "order-17" })).toEqual({
      ...first,
      duplicate: true,
    });
    expect(await bodies(client, "t")).toEqual(["first"]);
  });

  it("delays, and cancels with a definite answer", async () => {
    const { client, producer, advanceClock } = await setUp();
    const late = await producer.send("t", { body: "late", orderKey: "k", deliverAt: new Date(Date.now() + 7_200_000) });
    const soon = await producer.send("t", { body: "soon", orderKey: "k", delayMs: 3_600_000 });
    const never = await producer.send("t", { body: "never", orderKey: "k", delayMs: 60_000 });
    expect(late.offset).toBeUndefined();
    expect(await producer.cancelDelayed("t", never.id)).toBe(true);
    expect(await bodies(client, "t")).toEqual([]);
    await advanceClock(7_300_000);
    await expect.poll(() => bodies(client, "t")).toEqual(["soon", "late"]);
    expect(await producer.cancelDelayed("t", soon.id)).toBe(false);
  });
});

describe("resending", () => {
  it("stores a message once when its reply is lost across a restart, and returns the first receipt", async () => {
    const server = await setUp();
    const { proxy, client } = await server.proxied();
    const producer = client.producer();
    await producer.send("t", { body: "0", orderKey: "k" });
    proxy.dropReplies();
    const sending = producer.send("t", { body: "1", orderKey: "k" });
    await expect.poll(() => bodies(server.client, "t")).toEqual(["0", "1"]);
    proxy.refuse();
    await server.restart();
    proxy.restore();
    const receipt = await sending;
    expect(await all(server.client.read({ topic: "t" }))).toMatchObject([
      {},
      { id: receipt.id, offset: receipt.offset },
    ]);
  });

  it("rides through cuts and restarts with no error, duplicate or reordering", async () => {
    const server = await setUp();
    const { proxy, client } = await server.proxied();
    const producer = client.producer({ bufferBytes: 1 << 20 });
    const sends: Promise<Receipt>[] = [];
    const burst = async () => {
      for (let count = 0; count < 3000; count++) {
        sends.push(producer.send("t", { body: `${sends.length}`.padEnd(200), orderKey: `k${sends.length % 7}` }));
      }
      await sends.at(-2900);
    };
    for (const fault of [() => proxy.cut(), server.restart, () => proxy.cut(), server.restart, () => proxy.cut()]) {
      await burst();
      await Promise.all([Promise.resolve(fault()), burst()]);
    }
    const receipts = await Promise.all(sends);
    const messages = await all(server.client.read({ topic: "t" }));
    for (const key of range(7)) {
      const ids = messages.filter(({ orderKey }) => orderKey === `k${key}`).map(({ id }) => id);
      expect(ids).toEqual(receipts.filter((_, index) => index % 7 === key).map(({ id }) => id));
    }
  });

  it("resends the same frame under the same number", async () => {
    const relay = await Relay.start((await setUp()).address);
    relay.onResponse = (name) => {
      if (name === "SendStream" && relay.requests(name).length === 1) throw new GantryError("UNAVAILABLE", "Gone.");
    };
    expect(await clientOf(relay.address).producer().send("t", { body: "x" })).toMatchObject({ offset: 0 });
    const [first, second] = relay.requests("SendStream");
    expect(second.sequence.resendAgeMs).toBeGreaterThan(0n);
    expect({ ...second, sequence: { ...second.sequence, resendAgeMs: 0n } }).toEqual(first);
  });

  it.each([
    ["BROKER_BUSY", true],
    ["DISK_FULL", false],
  ] as const)("keeps a key's order when one batch of many gets %s", async (code, recovers) => {
    const server = await setUp();
    await server.admin.createTopic({ name: "t", queues: 1 });
    const relay = await Relay.start(server.address);
    relay.onRequest = (name) => {
      if (name === "SendStream" && relay.requests(name).length === 2)
        throw new GantryError(code, "No.", { retryable: true });
    };
    const producer = clientOf(relay.address).producer();
    // Each fills a frame.
    const names = ["a1", "a2", "b1", "a3", "b2"];
    const results = await Promise.allSettled(
      names.map((name) => producer.send("t", { body: name.padEnd(520_000), orderKey: name[0] })),
    );
    const errors = results.flatMap((result) =>
      result.status === "rejected" ? [[result.reason.code, result.reason.outcomeUnknown]] : [],
    );
    expect(errors).toEqual(
      recovers
        ? []
        : [
            [code, false],
            ["EARLIER_SEND_FAILED", false],
          ],
    );
    expect((await bodies(server.client, "t")).map((body) => body.trim())).toEqual(
      recovers ? names : ["a1", "b1", "b2"],
    );
  });
});

describe("giving up", () => {
  it("says refused for a send that never left, and never stores it or those behind it", async () => {
    const server = await setUp();
    const { producer, client } = server;
    await producer.send("t", { body: "0", orderKey: "k" });
    await server.stop();
    await expect
      .poll(async () => (await failure(client.admin.listTopics({ timeoutMs: 50 }))).reason)
      .toMatch(/Cannot reach/);
    const first = failure(producer.send("t", { body: "1", orderKey: "k" }, { timeoutMs: 300 }));
    const second = failure(producer.send("t", { body: "2", orderKey: "k" }));
    const other = producer.send("t", { body: "other", orderKey: "j" });
    expect(await first).toMatchObject({
      code: "UNAVAILABLE",
      outcomeUnknown: false,
      message: expect.stringContaining(server.address),
    });
    expect(await second).toMatchObject({ code: "EARLIER_SEND_FAILED", outcomeUnknown: false });
    await server.restart();
    await other;
    await producer.send("t", { body: "3", orderKey: "k" });
    expect((await bodies(client, "t")).sort()).toEqual(["0", "3", "other"]);
  });

  it("says unknown for a send whose reply never came", async () => {
    const server = await setUp();
    const { proxy, client } = await server.proxied();
    const producer = client.producer();
    await producer.send("t", { body: "0", orderKey: "k" });
    proxy.dropReplies();
    const first = failure(producer.send("t", { body: "1", orderKey: "k" }, { timeoutMs: 300 }));
    const second = failure(producer.send("t", { body: "2", orderKey: "k" }));
    expect(await first).toMatchObject({ code: "TIMEOUT", outcomeUnknown: true });
    expect(await second).toMatchObject({ code: "EARLIER_SEND_FAILED", outcomeUnknown: true });
    await expect.poll(() => bodies(server.client, "t")).toHaveLength(3);
    proxy.cut();
    await producer.send("t", { body: "3", orderKey: "k" });
    expect(await bodies(server.client, "t")).toEqual(["0", "1", "2", "3"]);
  });

  it("tells a send cancelled before it left from one cancelled after", async () => {
    const server = await setUp();
    const { proxy, client } = await server.proxied();
    const producer = client.producer();
    await producer.send("t", { body: "0", orderKey: "k" });
    const [early, late] = [new AbortController(), new AbortController()];
    const unsent = failure(producer.send("t", { body: "1", orderKey: "k" }, { signal: early.signal }));
    early.abort();
    expect(await unsent).toMatchObject({ code: "CANCELLED", outcomeUnknown: false });
    expect(await failure(producer.send("t", {}, { signal: early.signal }))).toMatchObject({
      code: "CANCELLED",
      outcomeUnknown: false,
    });
    proxy.dropReplies();
    const sent = failure(producer.send("t", { body: "2", orderKey: "k" }, { signal: late.signal }));
    await expect.poll(() => bodies(server.client, "t")).toEqual(["0", "2"]);
    late.abort();
    expect(await sent).toMatchObject({ code: "CANCELLED", outcomeUnknown: true });
  });

  it("bounds what a caller that never awaits can make it hold", async () => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    const replies = gate();
    relay.onResponse = (name) => name === "SendStream" && replies.opened;
    const producer = clientOf(relay.address).producer({ bufferBytes: 100_000 });
    const sends = range(100).map(() =>
      producer.send("t", { body: Buffer.alloc(10_000) }).then(
        () => "stored",
        (error) => error.code,
      ),
    );
    let hasRoom = false;
    const room = producer.waitForRoom().then(() => (hasRoom = true));
    expect(await sends.at(-1)).toBe("BROKER_BUSY");
    await expect.poll(() => bodies(server.client, "t")).not.toEqual([]);
    expect(hasRoom).toBe(false);
    replies.open();
    await Promise.all([room, producer.flush()]);
    expect(await Promise.all(sends)).toEqual([...Array(78).fill("stored"), ...Array(22).fill("BROKER_BUSY")]);
  });

  it("settles pending sends on close: stored if there is time, else failed", async () => {
    const server = await setUp();
    const sends = range(2000).map(() => server.producer.send("t", {}));
    await server.client.close();
    expect(await Promise.all(sends)).toHaveLength(2000);
    expect(await failure(server.producer.send("t", {}))).toMatchObject({ code: "CLOSED", outcomeUnknown: false });

    const { proxy, client } = await server.proxied();
    const producer = client.producer();
    await producer.send("t", { orderKey: "k" });
    proxy.dropReplies();
    const stuck = failure(producer.send("t", { orderKey: "k" }));
    await client.close({ timeoutMs: 100 });
    expect(await stuck).toMatchObject({ code: "CLOSED", outcomeUnknown: true });
  });
});
