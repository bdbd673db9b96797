import { create } from "@bufbuild/protobuf";
import { describe, expect, it } from "vitest";
import { GapSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { GantryError, type Gap, type ReadOptions, type TransactionNotice } from "../../../src/client/index.js";
import { all, clientOf, failure, range, setUp } from "../harness.js";
import { Relay } from "../relay.js";

describe("read", () => {
  it("chooses by queue, offset, time, tag and filter", async () => {
    const { client, admin, producer, advanceClock } = await setUp();
    await admin.createTopic({ name: "t", queues: 2 });
    for (const index of range(3)) {
      for (const queue of [0, 1]) await producer.send("t", { queue, tag: `t${index}`, properties: { n: `${index}` } });
      await advanceClock(3_600_000);
    }
    const places = async (options: Omit<ReadOptions, "topic">) =>
      (await all(client.read({ topic: "t", ...options })))
        .map(({ queue, offset }) => `${queue}@${offset}`)
        .sort()
        .join(" ");
    const inHalfAnHour = new Date(Date.now() + 1_800_000);
    expect(await places({ from: "earliest" })).toBe("0@0 0@1 0@2 1@0 1@1 1@2");
    expect(await places({ from: "latest" })).toBe("");
    expect(await places({ queue: 1, from: 1, until: 2 })).toBe("1@1");
    expect(await places({ from: { 0: 2 }, until: { 1: 1 } })).toBe("0@2 1@0");
    expect(await places({ from: inHalfAnHour, queue: [0] })).toBe("0@1 0@2");
    expect(await places({ until: inHalfAnHour, follow: true })).toBe("0@0 1@0");
    expect(await places({ tags: ["t0", "t2"], filter: "n > 0" })).toBe("0@2 1@2");
    expect((await failure(places({ queue: 2 }))).message).toMatch(/no queue 2/);
    expect((await failure(places({ queue: 0, from: 9 }))).code).toBe("OFFSET_OUT_OF_RANGE");
    expect((await failure(places({ filter: "n >" }))).code).toBe("INVALID_FILTER");
    expect(() => client.read({ topic: "t", from: 1 })).toThrow(/each queue has its own/);
  });

  it("resumes exactly after broken streams, and still ends where the topic ended", async () => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    const send = () => server.producer.send("t", { body: Buffer.alloc(4000) });
    const receipts = await Promise.all(range(3000).map(send));
    let responses = 0;
    relay.onResponse = async (name, response) => {
      if (name !== "Read" || response.messages.length === 0 || ![3, 6, 9].includes(++responses)) return;
      await Promise.all(range(8).map(send));
      throw new GantryError("UNAVAILABLE", "Gone.");
    };
    const errors: GantryError[] = [];
    const messages = await all(clientOf(relay.address).read({ topic: "t", onError: (error) => errors.push(error) }));
    expect(errors.length).toBeGreaterThan(0);
    for (const queue of range(8)) {
      const ids = (list: { id: string; queue: number }[]) =>
        list.filter((each) => each.queue === queue).map(({ id }) => id);
      expect(ids(messages)).toEqual(ids(receipts));
    }
  });

  it("follows from the latest through a restart and added queues, until its signal aborts", async () => {
    const server = await setUp();
    await server.admin.createTopic({ name: "t", queues: 1 });
    await server.producer.send("t", { body: "old" });
    const relay = await Relay.start(server.address);
    let started = false;
    relay.onResponse = (name, response) => (started ||= name === "Read" && response.starts.length > 0);
    const controller = new AbortController();
    const seen: string[] = [];
    const reading = (async () => {
      const options = { topic: "t", from: "latest", follow: true, signal: controller.signal } as const;
      for await (const message of clientOf(relay.address).read(options)) seen.push(message.text());
    })();
    await expect.poll(() => started).toBe(true);
    await server.restart();
    await server.admin.updateTopic({ name: "t", queues: 4 });
    for (const queue of range(4)) await server.producer.send("t", { body: `${queue}`, queue });
    await expect.poll(() => seen.toSorted()).toEqual(["0", "1", "2", "3"]);
    controller.abort();
    await reading;
  });

  it("never passes over a gap in silence", async () => {
    const server = await setUp();
    await Promise.all(range(3).map(() => server.producer.send("t", { queue: 0 })));
    const relay = await Relay.start(server.address);
    relay.onResponse = (name, response) => {
      const at = name === "Read" ? response.messages.findIndex(({ offset }: { offset: bigint }) => offset === 1n) : -1;
      if (at < 0) return;
      response.messages.splice(at, 1);
      response.gaps.push(
        create(GapSchema, { offset: 1n, count: 1n, error: { code: "DATA_DAMAGED", reason: "Damaged." } }),
      );
    };
    const client = clientOf(relay.address);
    const seen: (number | string)[] = [];
    const read = async (options: Omit<ReadOptions, "topic">) => {
      for await (const { offset } of client.read({ topic: "t", ...options })) seen.push(offset);
    };
    expect((await failure(read({}))).code).toBe("DATA_DAMAGED");
    await read({ onGap: ({ offset }) => seen.push(`gap ${offset}`) });
    expect(seen).toEqual([0, 0, "gap 1", 2]);
  });

  it("reports what was removed while it was cut off", async () => {
    const server = await setUp();
    const { proxy, client } = await server.proxied();
    await server.producer.send("t", { queue: 0 });
    const gaps: Gap[] = [];
    const reading = client.read({ topic: "t", queue: 0, follow: true, onGap: (gap) => gaps.push(gap) });
    expect((await reading.next()).value).toMatchObject({ offset: 0 });
    proxy.refuse();
    for (const _ of range(2)) await server.producer.send("t", { queue: 0 });
    await server.admin.purgeTopic("t");
    await server.producer.send("t", { queue: 0 });
    proxy.restore();
    expect((await reading.next()).value).toMatchObject({ offset: 3 });
    expect(gaps).toMatchObject([{ queue: 0, offset: 1, count: 2, error: { code: "OFFSET_OUT_OF_RANGE" } }]);
  });

  it("gives transaction notices to a reader that opts in, once each across a cut", async () => {
    const server = await setUp();
    const { proxy, client } = await server.proxied();
    const producer = server.client.producer({ transactionGroup: "checkout" });
    const notices: TransactionNotice[] = [];
    const first = await producer.prepare("t", { body: "secret", orderKey: "k" });
    const reading = all(
      client.read({ topic: "t", follow: true, onTransactionNotice: (notice) => notices.push(notice) }),
    );
    await expect.poll(() => notices).toHaveLength(1);
    proxy.cut();
    await first.commit();
    await (await producer.prepare("t", { orderKey: "k" })).rollback();
    await expect
      .poll(() => notices.map(({ state }) => state))
      .toEqual(["prepared", "committed", "prepared", "rolled-back"]);
    expect(notices[1]).toEqual({
      id: first.id,
      state: "committed",
      transactionGroup: "checkout",
      orderKey: "k",
      lookupKeys: [],
      queue: first.queue,
      offset: 0,
      time: expect.any(Date),
    });
    await client.close();
    await reading;
  });

  it("does not pass for complete when the client closes under it", async () => {
    const server = await setUp();
    const { proxy, client } = await server.proxied();
    await client.admin.createTopic({ name: "t" });
    proxy.dropReplies();
    const reading = failure(all(client.read({ topic: "t" })));
    await client.close();
    expect((await reading).code).toBe("CLOSED");
  });
});
