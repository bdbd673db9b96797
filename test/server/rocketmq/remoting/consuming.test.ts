import { rm } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, beforeAll, beforeEach, describe, expect, it, onTestFinished } from "vitest";
import { type Client, connect, type OutgoingMessage } from "../../../../src/client/index.js";
import { LIMITS } from "../../../../src/common/model/limits.js";
import { type Server, startServer } from "../../../../src/server/server.js";
import { makeTemporaryDirectory, runGantry } from "../../../support/gantry-process.js";
import { jsonOf } from "../../../support/remoting-client.js";
import { Clients, writeClusterKey } from "../../security/harness.js";
import { bodiesOf, ClassicConsumer, type ConsumerOptions, eventually } from "./consumer.js";

const HOUR_MS = 3_600_000;

let server: Server;
let gantry: Client;
let topic: string;
let topics = 0;

beforeAll(async () => {
  server = await startServer({ rocketmqRemoting: "127.0.0.1:0" });
  gantry = connect(server.address);
});

afterAll(async () => {
  await gantry.close();
  await server.close();
});

beforeEach(async () => {
  await gantry.admin.createTopic({ name: (topic = `t${++topics}`), queues: 2 });
});

const start = (options?: ConsumerOptions) => ClassicConsumer.start(server.rocketmqRemoting!, topic, options);
const group = () => ({ name: "g", topic });
const selection = () => ({ topic, group: "g", all: true });
const status = async () => (await gantry.admin.describeGroup(group())).status;
const backlog = async () => (await status()).queues[0]!;

async function send(...messages: (string | OutgoingMessage)[]) {
  const producer = gantry.producer();
  await Promise.all(
    messages.map((one) => producer.send(topic, { queue: 0, ...(typeof one === "string" ? { body: one } : one) })),
  );
  await producer.close();
}

describe("pulls", () => {
  it("give a queue's messages in batches, and commits settle them", async () => {
    await send("a", "b", "c");
    const consumer = await start();
    expect(await consumer.offset()).toBe(0);
    const first = await consumer.pull(0, { maxMsgNums: 2 });
    expect(first).toMatchObject({
      code: 0,
      bodies: ["a", "b"],
      fields: { nextBeginOffset: "2", minOffset: "0", maxOffset: "3" },
    });
    expect(await backlog()).toMatchObject({ ready: 1, inFlight: 2 });
    expect((await status()).members).toMatchObject([{ name: expect.stringMatching(/^10\.0\.0\.1_1/), inFlight: 2 }]);
    expect((await consumer.pull(2, { commit: 1 })).bodies).toEqual(["c"]);
    await eventually(backlog).toMatchObject({ offset: 1, inFlight: 2 });
    await consumer.commit(3);
    expect(await backlog()).toMatchObject({ offset: 3, ready: 0, inFlight: 0 });
    expect(await consumer.pull(3)).toMatchObject({ code: 19, next: 3 });
  });

  it("start a queue that was added later at its first message", async () => {
    const consumer = await start();
    await consumer.pull(await consumer.offset());
    await gantry.admin.updateTopic({ name: topic, queues: 3 });
    await send({ body: "before the client found the queue", queue: 2 });
    expect(await consumer.offset(14, { queueId: 2 })).toBe(0);
    expect((await consumer.pull(0, { queueId: 2 })).bodies).toEqual(["before the client found the queue"]);
  });

  it("wait for a message", async () => {
    const consumer = await start();
    const held = (async () => {
      for (;;) {
        const { bodies } = await consumer.pull(0, { waitMs: 15_000 });
        if (bodies.length > 0) return bodies;
      }
    })();
    await eventually(async () => (await status()).members).toHaveLength(1);
    await send("late");
    expect(await held).toEqual(["late"]);
  });

  it("read a long backlog whole and in order, within the bytes asked for", async () => {
    const bodies = Array.from({ length: 3000 }, (_, index) => `${index}`.padEnd(index === 1500 ? 2_000_000 : 300));
    await send(...bodies);
    const consumer = await start();
    const seen: string[] = [];
    while (seen.length < bodies.length) {
      const pulled = await consumer.pull(seen.length, { maxMsgNums: 500, maxMsgBytes: 100_000 });
      expect(pulled.bodies.length === 1 || pulled.bodies.join("").length <= 100_000).toBe(true);
      seen.push(...pulled.bodies);
    }
    expect(seen.join() === bodies.join()).toBe(true);
  });

  it("go on in one queue while clients sit on what was read ahead in others", async () => {
    await send(
      ...Array.from({ length: 600 }, (_, index) => ({ body: `${index >> 1}`.padEnd(4000), queue: index % 2 })),
    );
    for (let index = 0; index < 30; index++) await (await start({ id: `idle-${index}` })).pull(0, { maxMsgNums: 1 });
    const read = async (consumer: ClassicConsumer) => {
      for (let next = 0; next < 300;) {
        const { bodies } = await consumer.pull(next, { queueId: 1 });
        for (const body of bodies) expect(Number(body)).toBe(next++);
      }
    };
    await Promise.all([start({ id: "one" }).then(read), start({ id: "two" }).then(read)]);
  });

  it.each([
    { filter: "A || C", wanted: ["a", "c"] },
    { filter: "n > 1", sql: true, wanted: ["b", "c"] },
    { filter: "A || C", kind: "broadcast" as const, wanted: ["a", "c"] },
  ])("apply the filter $filter ($kind)", async ({ wanted, ...options }) => {
    await send(
      ...["a", "b", "c"].map((body, n) => ({ body, tag: body.toUpperCase(), properties: { n: `${n + 1}` } })),
      "d",
    );
    const consumer = await start(options);
    expect(await consumer.pull(0)).toMatchObject({ bodies: wanted, next: 4 });
    expect(await consumer.pull(3)).toMatchObject({ code: 20, next: 4 });
    expect(await gantry.admin.listGroups({ topic })).toHaveLength(options.kind ? 0 : 1);
  });

  it.each(["push", "broadcast"] as const)(
    "give a %s consumer no expired message, and the rest in offset order",
    async (kind) => {
      await send({ body: "expired", ttlMs: 1000 }, "plain", { body: "urgent", priority: 9, ttlMs: 3_600_000 });
      await server.advanceClock(1000);
      expect((await (await start({ kind })).pull(0)).bodies).toEqual(["plain", "urgent"]);
      if (kind === "push") expect(await backlog()).toMatchObject({ expired: 1, inFlight: 2 });
    },
  );

  it("settle what a filter keeps from a pull consumer, which commits only the messages that it got", async () => {
    const [wanted, other] = [
      { body: "a", tag: "A" },
      { body: "b", tag: "B" },
    ];
    const consumer = await start({ kind: "pull", filter: "A" });
    await send(other, other);
    expect(await consumer.pull(0)).toMatchObject({ bodies: [], next: 2 });
    await eventually(backlog).toMatchObject({ offset: 2, inFlight: 0 });

    await send(wanted, other);
    expect(await consumer.pull(2)).toMatchObject({ bodies: ["a"], next: 4 });
    await send(other);
    expect(await consumer.pull(4)).toMatchObject({ bodies: [], next: 5 });
    expect(await consumer.offset()).toBe(2);
    await consumer.commit(3);
    expect(await backlog()).toMatchObject({ offset: 5, inFlight: 0 });
    // The client repeats its last commit, which is no request to go back.
    await consumer.commit(3);
    expect(await backlog()).toMatchObject({ offset: 5, inFlight: 0 });
  });

  it("refuse a bad condition, and a member with another filter, which gets no queue", async () => {
    const first = await start({ filter: "A" });
    const check = { subscriptionData: { expressionType: "SQL92", subString: "n >" } };
    expect((await first.client.call(46, {}, check)).code).toBe(23);
    const other = await start({ filter: "B", id: "other" });
    expect((await other.pull(0)).remark).toMatch(/GROUP_MISMATCH.*gantry group update/);
    expect(await other.list()).toBe("code 1");
    expect(await first.list()).toEqual([first.id]);
  });

  it("send an offset past the end back to the group's, and ignore such a commit", async () => {
    await send("a", "b");
    const consumer = await start();
    await consumer.pull(0);
    await consumer.commit(1);
    await consumer.commit(3);
    expect(await consumer.pull(3, { commit: 3 })).toMatchObject({ code: 21, next: 1 });
    await send("c");
    await consumer.commit(3);
    expect(await consumer.offset()).toBe(1);
  });

  it("give an empty body in a form that Java can read", async () => {
    await send("a", "", "b");
    expect((await (await start()).pull(0)).bodies).toEqual(["a", "", "b"]);
  });

  it("serve a client that has reconnected before its heartbeat, unless it may be a broadcast one", async () => {
    await send({ body: "a", tag: "A" }, { body: "b", tag: "B" }, { body: "c", tag: "A" });
    const before = await start({ filter: "A" });
    await before.pull(0, { maxMsgNums: 1 });
    await before.client.close();
    const consumer = await start({ filter: "A", silent: true });
    expect((await consumer.pull(1)).code).toBe(24);
    expect((await consumer.pull(1, { commit: 1 })).bodies).toEqual(["c"]);
    expect(await consumer.list()).toBe("code 1");
  });

  it("leave no group behind for a tool that only reads", async () => {
    await send("a");
    expect((await (await start({ kind: "pull", silent: true })).pull(0)).bodies).toEqual(["a"]);
    expect(await gantry.admin.listGroups({ topic })).toEqual([]);
  });
});

describe("commits", () => {
  it("count when they are one-way, and the connection closes right after them", async () => {
    await send("a", "b");
    const consumer = await start();
    await consumer.pull(0);
    consumer.client.oneWay(15, { consumerGroup: "g", topic, queueId: 0, commitOffset: 2 });
    await consumer.client.close();
    await eventually(status).toMatchObject({ queues: [{ offset: 2 }, {}], members: [] });
  });

  it.each([
    { kind: "push" as const, after: 3 },
    { kind: "pull" as const, after: 1 },
  ])("going back leave a $kind consumer's group at $after", async ({ kind, after }) => {
    await send("a", "b", "c");
    const consumer = await start({ kind });
    await consumer.pull(0);
    await consumer.commit(3);
    await consumer.commit(1);
    expect(await consumer.offset()).toBe(after);
    expect((await consumer.pull(1)).bodies).toEqual(kind === "pull" ? ["b", "c"] : []);
  });

  it("get no answer to a question that fails, since a client would skip the backlog or the message", async () => {
    const consumer = await start();
    const failing = [
      consumer.call(14, { queueId: 7 }),
      consumer.client.call(36, { group: "g", originTopic: topic, offset: 5 }),
    ];
    const outcomes = Promise.allSettled(failing);
    await consumer.commit(0);
    await consumer.client.close();
    expect(await outcomes).toMatchObject([{ status: "rejected" }, { status: "rejected" }]);
  });
});

describe("a new group", () => {
  async function makeOld() {
    await send("gone");
    await gantry.admin.purgeTopic(topic);
    await send("old", { body: "other queue", queue: 1 });
  }

  it("reads a young topic from its start, even from the last offset", async () => {
    await send("a");
    expect(await (await start({ from: "LAST_OFFSET" })).offset()).toBe(0);
  });

  it.each([
    { from: "FIRST_OFFSET" as const, offset: 1 },
    { from: "LAST_OFFSET" as const, offset: 2 },
  ])("starts an older one at $offset with $from", async ({ from, offset }) => {
    await makeOld();
    expect(await (await start({ from })).offset()).toBe(offset);
  });

  it("starts every queue at the time that its client asks for, and can be locked before", async () => {
    await send("early", { body: "early", queue: 1 });
    const consumer = await start({ from: "TIMESTAMP" });
    const timestamp = Number((await consumer.call(32, { queueId: 1 })).fields.timestamp) + 30_000;
    await server.advanceClock(60_000);
    await send("late", { body: "late", queue: 1 });
    expect(await consumer.lock([0])).toEqual([0]);
    expect(await consumer.offset()).toBe("code 22");
    expect(await consumer.offset(29, { timestamp, boundaryType: "upper" })).toBe(0);
    expect(await consumer.offset(29, { timestamp })).toBe(1);
    // As another group of the same client asks.
    expect(await consumer.offset(29, { timestamp: timestamp + 3_600_000 })).toBe(2);
    expect((await consumer.pull(1)).bodies).toEqual(["late"]);
    expect(await consumer.offset(14, { queueId: 1 })).toBe(1);
  });

  it.each([
    { pulled: 2, other: 1 },
    { pulled: 1, other: 0 },
  ])(
    "of an assigning client that first pulls at $pulled starts its other queue at $other",
    async ({ pulled, other }) => {
      await makeOld();
      const consumer = await start({ kind: "pull", silent: true });
      expect([await consumer.offset(), await consumer.offset(31), await consumer.offset(30)]).toEqual([
        "code 22",
        1,
        2,
      ]);
      await consumer.pull(pulled);
      expect(await consumer.offset(14, { queueId: 1 })).toBe(other);
    },
  );

  it.each([
    { kind: "push" as const, reconnects: false },
    { kind: "push" as const, reconnects: true },
    { kind: "pull" as const, reconnects: false },
  ])("does not take the offsets of a deleted topic's $kind consumer (reconnects: $reconnects)", async (given) => {
    await send("a", "b");
    let consumer = await start(given);
    await consumer.pull(0);
    await gantry.admin.deleteTopic(topic);
    await gantry.admin.createTopic({ name: topic });
    await send("x", "y", "z");
    if (given.reconnects) consumer = await start(given);
    await consumer.heartbeat();
    await consumer.commit(2);
    expect(await consumer.pull(2, { commit: 2 })).toMatchObject({ code: 21, next: 0 });
    await consumer.commit(2);
    expect(await backlog()).toMatchObject({ offset: 0 });
    expect((await consumer.pull(0)).bodies).toEqual(["x", "y", "z"]);
  });
});

describe("operators", () => {
  it.each([
    { kind: "push", commitsOffsets: true },
    { kind: "pop", commitsOffsets: false },
  ])("see whether a $kind consumer commits offsets", async ({ kind, commitsOffsets }) => {
    await send("a");
    const consumer = await start();
    await (kind === "pop" ? consumer.pop() : consumer.pull(0));
    await eventually(status).toMatchObject({ members: [{ commitsOffsets }] });
    const { stdout } = await runGantry(["group", "describe", "g", "--topic", topic, "--server", server.address]);
    expect(stdout).toContain("connected");
    expect(stdout.includes("which commit offsets")).toBe(commitsOffsets);
  });

  it("pause a group", async () => {
    await send("a");
    const consumer = await start();
    await gantry.admin.pauseGroup(group());
    expect(await consumer.pull(0)).toMatchObject({ code: 19, next: 0 });
    await gantry.admin.resumeGroup(group());
    expect((await consumer.pull(0)).bodies).toEqual(["a"]);
  });

  it("cap what is pulled and not committed, over all queues", async () => {
    await send("a", "b", "c", { body: "other", queue: 1 });
    await gantry.admin.createGroup({ ...group(), maxInFlight: 2 });
    const consumer = await start();
    const seen: string[] = [];
    while (seen.length < 2) seen.push(...(await consumer.pull(seen.length, { waitMs: 5000 })).bodies);
    expect(seen).toEqual(["a", "b"]);
    expect((await consumer.pull(0, { queueId: 1, waitMs: 100 })).code).toBe(19);
    await consumer.commit(1);
    await eventually(async () => (await consumer.pull(0, { queueId: 1, waitMs: 5000 })).bodies).toEqual(["other"]);
    expect((await consumer.pull(2, { waitMs: 100 })).code).toBe(19);
  });

  it.each([{ rateLimit: 100 }, { maxInFlight: 5 }])("serve pulls that may not wait, under %o", async (limit) => {
    await send("a", "b", "c");
    await gantry.admin.createGroup({ ...group(), ...limit });
    const consumer = await start({ kind: "pull" });
    const seen: string[] = [];
    await eventually(async () => {
      seen.push(...(await consumer.pull(seen.length, { waitMs: 0 })).bodies);
      return seen;
    }).toEqual(["a", "b", "c"]);
  });

  it("limit the rate, over all queues", async () => {
    await send(...Array.from({ length: 60 }, (_, index) => ({ body: `${index}`, queue: index % 2 })));
    await gantry.admin.createGroup({ ...group(), rateLimit: 100 });
    const consumer = await start();
    const startMs = performance.now();
    const drain = async (queueId: number) => {
      for (let next = 0; next < 30;) ({ next } = await consumer.pull(next, { queueId, waitMs: 5000 }));
    };
    await Promise.all([drain(0), drain(1)]);
    expect(performance.now() - startMs).toBeGreaterThan(500);
  });

  it("seek a running group, which no commit from before undoes", async () => {
    await send("a", "b", "c");
    const [consumer, former] = [await start(), await start({ id: "former" })];
    await consumer.pull(0);
    await consumer.commit(3);
    await gantry.admin.seekGroup({ ...group(), to: "earliest" });
    await consumer.commit(3);
    expect(await consumer.pull(3, { commit: 3 })).toMatchObject({ code: 21, next: 0 });
    expect((await consumer.pull(0, { maxMsgNums: 1 })).bodies).toEqual(["a"]);
    await former.commit(3);
    expect(await former.pull(3, { commit: 3 })).toMatchObject({ code: 21, next: 0 });
    await consumer.commit(1);
    expect(await consumer.offset()).toBe(1);
  });

  it("seek a paused group, whose pull consumer follows and still repeats its last commit", async () => {
    await send("a", "b", "c");
    const consumer = await start({ kind: "pull" });
    await consumer.pull(0);
    await consumer.commit(3);
    await gantry.admin.pauseGroup(group());
    await gantry.admin.seekGroup({ ...group(), to: "earliest" });
    expect([(await consumer.pull(3)).code, (await consumer.pull(0)).code]).toEqual([21, 19]);
    await consumer.commit(3);
    expect(await backlog()).toMatchObject({ offset: 0 });
    await gantry.admin.resumeGroup(group());
    await consumer.commit((await consumer.pull(0)).next);
    expect(await backlog()).toMatchObject({ offset: 3 });
  });

  it("change a group from one kind of consumer to the other, but cannot mix them", async () => {
    await send("a", "b");
    const consumer = await start();
    await consumer.pull(0);
    await consumer.commit(1);
    const popper = await start({ id: "popper", silent: true });
    expect((await popper.pop()).remark).toMatch(/GROUP_MISMATCH.*commit offsets/);
    await consumer.client.call(35, { clientID: consumer.id, consumerGroup: "g" });
    expect(bodiesOf((await popper.pop()).records)).toEqual(["b"]);
    expect((await (await start()).pull(1)).remark).toMatch(/GROUP_MISMATCH.*acknowledge each/);
  });
});

describe("a failed message", () => {
  async function failFirst(options?: ConsumerOptions, fields = {}) {
    await send("bad", "good");
    const consumer = await start(options);
    const [bad] = (await consumer.pull(0)).records;
    await gantry.admin.updateGroup({ ...group(), backoffMs: [1] });
    expect((await consumer.sendBack(bad!, fields)).code).toBe(0);
    await consumer.commit(2);
    return { consumer, bad: bad! };
  }

  it("comes back on the retry topic, and a commit there settles it", async () => {
    const { consumer, bad } = await failFirst();
    await consumer.sendBack(bad);
    expect(await backlog()).toMatchObject({ offset: 0, ready: 0, retrying: 1 });
    expect(await consumer.offset()).toBe(2);
    const [again] = await consumer.retries();
    expect(again).toMatchObject({
      body: bad.body,
      reconsumeTimes: 1,
      properties: { RETRY_TOPIC: topic, UNIQ_KEY: bad.properties.UNIQ_KEY },
    });
    await consumer.commitRetries();
    expect(await backlog()).toMatchObject({ offset: 2, retrying: 0, inFlight: 0, dead: 0 });
  });

  it.each([2, 18])("is a dead letter after the client's %i retries, and can be redriven", async (maxReconsumeTimes) => {
    const { consumer, bad } = await failFirst({}, { maxReconsumeTimes });
    for (let times = 1; times <= maxReconsumeTimes; times++) {
      const [again] = await consumer.retries();
      expect(again!.reconsumeTimes).toBe(times);
      await consumer.sendBack(again!, { maxReconsumeTimes });
      await consumer.commitRetries();
    }
    await consumer.sendBack(bad, { delayLevel: -1 });
    expect(await backlog()).toMatchObject({ retrying: 0, dead: 1 });
    await gantry.admin.redriveDeadLetters(selection());
    expect(await consumer.retries()).toMatchObject([{ body: bad.body, reconsumeTimes: 0 }]);
  });

  it("waits for the level that the client names", async () => {
    const { consumer } = await failFirst({}, { delayLevel: 18 });
    expect((await consumer.pull(5, { topic: consumer.retryTopic })).code).toBe(19);
    await gantry.admin.retryMessages(selection());
    expect(bodiesOf(await consumer.retries())).toEqual(["bad"]);
  });

  it("is not given to the queue's next owner a second time", async () => {
    await send("slow", "bad", "good");
    const consumer = await start();
    await consumer.sendBack((await consumer.pull(0)).records[1]!);
    expect((await (await start({ id: "next" })).pull(0)).bodies).toEqual(["slow", "good"]);
  });

  it("survives a lost answer, and a commit from another connection", async () => {
    const { consumer } = await failFirst();
    const { queueOffset } = (await consumer.retries())[0]!;
    const topic = consumer.retryTopic;
    expect((await consumer.pull(queueOffset, { topic, waitMs: 5000 })).records).toMatchObject([
      { queueOffset, reconsumeTimes: 1 },
    ]);
    await consumer.client.close();
    const next = await start();
    await next.commit(queueOffset + 1, { topic });
    expect(await next.retries()).toMatchObject([{ reconsumeTimes: 1 }]);
  });

  it.each([
    { locks: false, outcome: { retrying: 1, dead: 0 } },
    { locks: true, outcome: { retrying: 0, dead: 1 } },
  ])("can be reported by a copy, which is not stored (orderly: $locks)", async ({ locks, outcome }) => {
    await send("bad");
    const consumer = await start();
    if (locks) await consumer.lock([0]);
    const { properties } = (await consumer.pull(0)).records[0]!;
    const copy = {
      body: "bad",
      properties: { ...properties, RETRY_TOPIC: topic },
      reconsumeTimes: 1,
      maxReconsumeTimes: 1,
    };
    expect((await consumer.client.send(consumer.retryTopic, copy)).code).toBe(0);
    expect(await backlog()).toMatchObject({ nextOffset: 1, ...outcome });
    expect((await consumer.client.send(consumer.retryTopic, { body: "stranger" })).code).toBe(13);
  });

  it("is retried from any of the client's topics, also in a group that keeps key order", async () => {
    await gantry.admin.createGroup({ ...group(), backoffMs: [1] });
    const producer = gantry.producer();
    const { queue: queueId } = await producer.send(topic, { body: "first", orderKey: "k" });
    await producer.send(topic, { body: "second", orderKey: "k" });
    await producer.close();
    const consumer = await ClassicConsumer.start(server.rocketmqRemoting!, `${topic}-empty`, { otherTopics: [topic] });
    for (const record of (await consumer.pull(0, { topic, queueId })).records) await consumer.sendBack(record);
    for (const body of ["first", "second"]) {
      expect(bodiesOf(await consumer.retries())).toEqual([body]);
      await consumer.commitRetries();
    }
    expect((await status()).queues[queueId]).toMatchObject({ offset: 2 });
  });
});

describe("clients", () => {
  it("are told when their group's list changes", async () => {
    const first = await start({ id: "b" });
    expect(await first.list()).toEqual(["b"]);
    first.client.requests.length = 0;
    const second = await start({ id: "a" });
    expect((await first.client.nextRequest(40)).fields).toEqual({ consumerGroup: "g" });
    expect([await first.list(), await second.list()]).toEqual(Array(2).fill(["a", "b"]));
    await second.client.close();
    await eventually(() => first.list()).toEqual(["b"]);
  });

  it("leave no queue to a client that lacks its topic", async () => {
    const [narrow, wide] = [await start({ id: "narrow" }), await start({ id: "wide", otherTopics: [`${topic}-new`] })];
    expect([await wide.list(), await narrow.list()]).toEqual([["wide"], ["narrow", "wide"]]);
  });

  it("get the locks of the queues that exist, when their route has more", async () => {
    expect(await (await start()).lock([0, 1, 2, 7])).toEqual([0, 1]);
  });

  it("hold a lock until they release it or it runs out, even without a connection", async () => {
    const [first, second] = [await start({ id: "first" }), await start({ id: "second" })];
    expect(await first.lock([0, 1])).toEqual([0, 1]);
    await second.lock([0], 42);
    expect(await second.lock([0, 1])).toEqual([]);
    await first.lock([1], 42);
    await first.client.close();
    expect(await second.lock([0, 1])).toEqual([1]);
    await server.advanceClock(60_000);
    expect(await second.lock([0, 1])).toEqual([0, 1]);
  });
});

describe("pop", () => {
  it("is assigned any queue, and no retry topic", async () => {
    const { client, retryTopic } = await start();
    const assigned = async (topic: string) =>
      jsonOf(await client.call(400, {}, { topic, consumerGroup: "g" })).messageQueueAssignments;
    expect(await assigned(topic)).toEqual([
      { messageQueue: { brokerName: "gantry", queueId: -1, topic }, mode: "POP" },
    ]);
    expect(await assigned(retryTopic)).toEqual([]);
  });

  it("acknowledges one message, and retries one that a push consumer fails", async () => {
    await send("good", "bad");
    const consumer = await start({ binary: true });
    const [good, bad] = (await consumer.pop()).records;
    expect((await consumer.settlePopped(200_051, good!)).code).toBe(0);
    expect((await consumer.settlePopped(200_053, bad!, { invisibleTime: 10_000 })).code).toBe(0);
    expect(await backlog()).toMatchObject({ offset: 1, retrying: 1 });
    expect((await consumer.settlePopped(200_051, bad!)).code).toBe(22);
    await server.advanceClock(10_000);
    expect((await consumer.pop()).records).toMatchObject([{ body: bad!.body, reconsumeTimes: 1 }]);
  });

  it.each([
    { maxReconsumeTimes: 0, limit: 0, attempts: 1 },
    { maxReconsumeTimes: 2, limit: 2, attempts: 3 },
    { maxReconsumeTimes: -1, limit: 16, attempts: 17 },
    { maxReconsumeTimes: 18, limit: 18, attempts: 19 },
    { maxReconsumeTimes: undefined, limit: 2, attempts: 17 },
  ])(
    "makes a dead letter of an old message that keeps failing (reported limit: $maxReconsumeTimes)",
    async ({ maxReconsumeTimes, limit, attempts }) => {
      await send("good");
      const consumer = await start({ maxReconsumeTimes });
      // The first pop asks for the client's limit. The answer goes out before this acknowledgement, however late that is.
      const [good] = (await consumer.pop()).records;
      expect((await consumer.settlePopped(200_051, good!)).code).toBe(0);
      await send("bad");
      const clientNowMs = Date.now() + 24 * HOUR_MS;
      for (let retries = 0; retries < attempts; retries++) {
        const bad = (await consumer.pop({ bornTime: clientNowMs })).records[0]!;
        expect(bad.reconsumeTimes).toBe(retries);
        if (maxReconsumeTimes !== undefined && retries < limit) expect(bad.bornAtMs).toBe(bad.storedAtMs);
        // The Java client acknowledges such a message, although its listener has failed.
        const isDropped = retries >= limit && clientNowMs - bad.bornAtMs > 4 * HOUR_MS;
        await consumer.settlePopped(isDropped ? 200_051 : 200_053, bad, { invisibleTime: 1 });
      }
      await eventually(backlog).toMatchObject({ dead: 1 });
    },
  );

  it("waits for the client's limit before it first delivers, so that a message keeps its age", async () => {
    await send("a");
    const consumer = await start({ maxReconsumeTimes: 2 });
    const startMs = performance.now();
    const [first] = (await consumer.pop({ bornTime: Date.now() + 24 * HOUR_MS })).records;
    // The server gives up that wait after 2 s, which only a stalled machine lets pass.
    const mayHaveGivenUp = performance.now() - startMs > 1900;
    expect(first!.bornAtMs === first!.storedAtMs || mayHaveGivenUp).toBe(true);
  });

  it.each([
    { maxReconsumeTimes: 1, shown: 1 },
    { maxReconsumeTimes: -1, shown: 16 },
    { maxReconsumeTimes: undefined, shown: 16 },
  ])(
    "shows no more than $shown retries, past which the Java client drops a message (reported limit: $maxReconsumeTimes)",
    async ({ maxReconsumeTimes, shown }) => {
      await gantry.admin.createGroup({ ...group(), maxAttempts: 100 });
      await send("slow");
      const consumer = await start({ maxReconsumeTimes });
      for (let retries = 0; retries <= shown + 1; retries++) {
        const { records } = await consumer.pop({ invisibleTime: 1000 });
        expect(records).toMatchObject([{ reconsumeTimes: Math.min(retries, shown) }]);
        await server.advanceClock(1000);
      }
    },
  );

  it("gets what a group's cap allows, without waiting for the rest of its batch", async () => {
    await gantry.admin.createGroup({ ...group(), order: "none", maxInFlight: 2 });
    const bodies = Array.from({ length: 100 }, (_, n) => `${n}`);
    await send(...bodies);
    const consumer = await start();
    const got: string[] = [];
    // A wait of 2 s in each of these 50 pops would outlast the test.
    while (got.length < bodies.length) {
      const { records } = await consumer.pop();
      expect(records.length).toBeLessThanOrEqual(2);
      got.push(...bodiesOf(records));
      await Promise.all(records.map((record) => consumer.settlePopped(200_051, record)));
    }
    expect(got).toEqual(bodies);
  });

  it("keeps a message invisible for as long as another client asks", async () => {
    await send("kept", "left");
    const consumer = await start({ silent: true });
    const [kept] = (await consumer.pop()).records;
    await consumer.settlePopped(200_053, kept!, { invisibleTime: 600_000 });
    await server.advanceClock(60_000);
    expect(bodiesOf((await consumer.pop()).records)).toEqual(["left"]);
    expect((await consumer.settlePopped(200_051, kept!)).code).toBe(0);
  });
});

describe("a redriven message that is larger than its group's share of memory", () => {
  it.each(["pop", "push"])("reaches a %s consumer", async (kind) => {
    const others = Array.from({ length: 8 }, (_, n) => gantry.consume({ topic: "idle", group: `g${n}` }, () => {}));
    onTestFinished(async () => void (await Promise.all(others.map((one) => one.close()))));
    await Promise.all(others.map(({ ready }) => ready));
    await gantry.admin.createGroup({ ...group(), order: "none", maxAttempts: 1 });
    await send({ body: Buffer.alloc(4_000_000) }, { body: Buffer.alloc(4_000_000) });
    const consumer = await start();
    for (const offset of [0, 1]) {
      if (kind === "pop") await consumer.settlePopped(200_053, (await consumer.pop()).records[0]!);
      else await consumer.sendBack((await consumer.pull(offset, { waitMs: 5000 })).records[0]!);
    }
    await eventually(backlog).toMatchObject({ dead: 2 });
    await gantry.admin.redriveDeadLetters(selection());
    const next = async () => (kind === "pop" ? (await consumer.pop()).records : consumer.retries());
    expect([...(await next()), ...(await next())].map(({ body }) => body.length)).toEqual([4_000_000, 4_000_000]);
  });
});

describe("a server with access keys", () => {
  it("keeps locks and unseen seeks through a restart, and serves only the groups that a key may consume", async () => {
    const folder = await makeTemporaryDirectory();
    onTestFinished(() => rm(folder, { recursive: true, force: true }));
    const options = {
      rocketmqRemoting: "127.0.0.1:0",
      data: join(folder, "data"),
      clusterKey: await writeClusterKey(folder),
    };
    let own = await startServer(options);
    onTestFinished(() => own.close());
    const clients = new Clients(own.address);
    const { admin, access } = clients.root;
    await admin.createTopic({ name: topic, queues: 1 });
    await access.createPrincipal({ name: "app", rules: [{ right: "consume", topic, group: "g" }] });
    const accessKey = await access.createAccessKey({ principal: "app" });
    await clients.root.producer().send(topic, { body: "a" });
    const open = (more: ConsumerOptions = {}) =>
      ClassicConsumer.start(own.rocketmqRemoting!, topic, { accessKey, ...more });

    const stranger = await open({ group: "other" });
    expect([(await stranger.pull(0)).code, (await stranger.commit(1)).code, (await stranger.pop()).code]).toEqual([
      16, 16, 16,
    ]);
    expect(await stranger.lock([0])).toEqual([]);
    const consumer = await open();
    expect([await consumer.lock([0]), (await consumer.pull(0)).bodies]).toEqual([[0], ["a"]]);
    await consumer.commit(1);
    await admin.seekGroup({ ...group(), to: "earliest" });
    await clients.close();
    await own.close();

    own = await startServer(options);
    expect(await (await open({ id: "rival" })).lock([0])).toEqual([]);
    expect(await (await open()).pull(1, { commit: 1 })).toMatchObject({ code: 21, next: 0 });
  });
});

function lowerLimits(limits: Partial<Record<keyof typeof LIMITS, number>>): void {
  const stated = { ...LIMITS };
  Object.assign(LIMITS, limits);
  onTestFinished(() => void Object.assign(LIMITS, stated));
}

it.each([
  { owner: "port", remark: /This broker has 2 pulls waiting/ },
  { owner: "shard", remark: /Shard \d+ has 2 pulls waiting/ },
])("refuses a pull past the $owner's limit, and takes one again once others have ended", async ({ owner, remark }) => {
  // A port reads the limit as it opens, and a shard at each pull.
  if (owner === "port") lowerLimits({ heldPulls: 2 });
  const own = await startServer({ rocketmqRemoting: "127.0.0.1:0" });
  onTestFinished(() => own.close());
  lowerLimits({ heldPulls: 2 });
  const consumer = await ClassicConsumer.start(own.rocketmqRemoting!, topic);
  expect((await consumer.pull(0)).code).toBe(19);
  const pulls = Array.from({ length: 3 }, () => consumer.pull(0, { waitMs: 5000 }));
  expect(await Promise.race(pulls)).toMatchObject({ code: 2, remark: expect.stringMatching(remark) });
  await consumer.client.send(topic, { body: "a" });
  expect((await Promise.all(pulls)).filter(({ code }) => code === 2)).toHaveLength(1);
  await eventually(async () => (await consumer.pull(0)).bodies).toEqual(["a"]);
});

it("grants no lock past a shard's limit, but renews those that it has granted", async () => {
  const own = await startServer({ rocketmqRemoting: "127.0.0.1:0", shards: 1 });
  onTestFinished(() => own.close());
  lowerLimits({ queueLocks: 2 });
  const open = (id: string) => ClassicConsumer.start(own.rocketmqRemoting!, topic, { id });
  const [first, second] = [await open("first"), await open("second")];
  const tooMany = { consumerGroup: "g", clientId: "first", mqSet: [0, 1, 2].map((queueId) => ({ topic, queueId })) };
  expect((await first.client.call(41, {}, tooMany)).remark).toMatch(/mqSet.*limit/s);
  await eventually(() => first.lock([0, 1])).toEqual([0, 1]);
  expect([await second.lock([2]), await first.lock([0, 1])]).toEqual([[], [0, 1]]);
  await first.lock([1], 42);
  await eventually(() => second.lock([2])).toEqual([2]);
});

it("refuses a consumer past the port's limit, and takes one again when others have left", async () => {
  const first = await start({ silent: true });
  const consumerDataSet = Array.from({ length: 2 * LIMITS.offsetMembers + 1 }, (_, index) => ({
    groupName: `g${index}`,
  }));
  expect(await first.client.heartbeat("many", { consumerDataSet })).toMatchObject({
    code: 2,
    remark: expect.stringMatching(/limit/),
  });
  const second = await start({ silent: true });
  expect((await second.pull(0)).code).toBe(2);
  await first.client.close();
  await eventually(async () => (await second.heartbeat()).code).toBe(0);
});
