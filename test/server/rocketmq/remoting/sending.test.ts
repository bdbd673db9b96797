import { randomBytes } from "node:crypto";
import { deflateSync } from "node:zlib";
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { type Client, connect } from "../../../../src/client/index.js";
import { type Server, startServer } from "../../../../src/server/server.js";
import { all, range } from "../../../client/harness.js";
import {
  decodeProperties,
  decodeRecords,
  encodeBatch,
  type Frame,
  jsonOf,
  RemotingClient,
  type RemotingOptions,
  sendFields,
} from "../../../support/remoting-client.js";
import { RawClient } from "../raw-client.js";
import { COMPRESSED, PLAIN_TEXT } from "./compressed-samples.js";

const PATIENT = { timeout: 30_000 };
let server: Server;
let gantry: Client;
let client: RemotingClient;
const opened: RemotingClient[] = [];

async function open(options?: RemotingOptions) {
  opened.push(await RemotingClient.connect(server.rocketmqRemoting!, options));
  return opened.at(-1)!;
}

const stored = (topic: string) => all(gantry.read({ topic }));
const bodies = async (topic: string) => (await stored(topic)).map((message) => message.text());
const newId = () => randomBytes(16).toString("hex").toUpperCase();

async function pull(topic: string, queueId = 0) {
  const wanted = { consumerGroup: "readers", topic, queueId, queueOffset: 0, maxMsgNums: 32 };
  return decodeRecords(
    (await client.call(11, { ...wanted, sysFlag: 6, subscription: "*", suspendTimeoutMillis: 20_000 })).body,
  );
}

beforeAll(async () => {
  server = await startServer({ rocketmqRemoting: "127.0.0.1:0", rocketmq: "127.0.0.1:0", shards: 2 });
  gantry = connect(server.address);
  client = await open();
});

afterAll(async () => {
  await Promise.all([gantry.close(), ...opened.map((one) => one.close())]);
  await server.close();
});

describe("routes", () => {
  it("show all of a topic's queues on one broker, at this port", async () => {
    await gantry.admin.createTopic({ name: "routed", queues: 5 });
    expect(jsonOf(await client.call(105, { topic: "routed" }))).toMatchObject({
      brokerDatas: [{ brokerName: "gantry", brokerAddrs: { 0: server.rocketmqRemoting } }],
      queueDatas: [{ brokerName: "gantry", readQueueNums: 5, writeQueueNums: 5, perm: 6 }],
    });
  });

  it("create a topic on its first use, but none for RocketMQ's own names", async () => {
    const names = ["fresh", "%RETRY%g", "DefaultCluster", "shop%DefaultCluster_REPLY_TOPIC", "TBW102", "%DLQ%g", "a|b"];
    const answers = await Promise.all(names.map((topic) => client.call(105, { topic })));
    expect(answers.map(({ code }) => code)).toEqual([0, 0, 0, 0, 17, 17, 1]);
    const topics = (await gantry.admin.listTopics()).map(({ name }) => name);
    expect(topics.filter((name) => /fresh|RETRY|Default|TBW|DLQ/.test(name))).toEqual(["fresh"]);
  });
});

describe("a send", () => {
  it.each([false, true])("keeps its queue and fields for every API, with binary headers: %s", async (binary) => {
    const [topic, id] = [`fields-${binary}`, newId()];
    const properties = { TAGS: "päid", KEYS: " a  b", UNIQ_KEY: id, WAIT: "true", régión: "eu" };
    const answer = await (await open({ binary })).send(topic, { body: "one", queue: 3, flag: -7, properties });
    expect(answer).toMatchObject({ code: 0, fields: { queueId: "3", queueOffset: "0" } });
    expect(answer.fields.msgId).toMatch(/^7F0000010000[0-9A-F]{4}0003000000000000$/);

    const [message] = await stored(topic);
    expect(message).toMatchObject({ queue: 3, tag: "päid", lookupKeys: ["a", "b"] });
    expect(message!.properties).toEqual({ régión: "eu" });
    expect(await pull(topic, 3)).toMatchObject([
      { flag: -7, properties: { TAGS: "päid", KEYS: "a b", UNIQ_KEY: id, régión: "eu" } },
    ]);
    for (const spelling of [id, id.toLowerCase()]) {
      expect(await all(gantry.admin.findMessages({ topic, id: spelling }))).toMatchObject([
        { message: { id: message!.id } },
      ]);
    }
  });

  it("takes the Go client's long names, and a queue left to the broker", async () => {
    const fields = { producerGroup: "p", topic: "go", queueId: -1, sysFlag: 0, properties: "TAGS\x01t" };
    expect((await client.call(10, fields, "one")).code).toBe(0);
    expect(await stored("go")).toMatchObject([{ tag: "t" }]);
  });

  it("is stored again under an id that was used before", async () => {
    const properties = { UNIQ_KEY: newId() };
    for (const body of ["one", "one", "two"]) await client.send("same-id", { body, properties });
    expect(await bodies("same-id")).toEqual(["one", "one", "two"]);
  });

  it("keeps its order when it is one-way, also if the connection closes at once", async () => {
    const own = await open();
    const sent = range(500).map(String);
    for (const body of sent) own.oneWay(310, sendFields("one-way"), body);
    await own.close();
    await expect.poll(() => bodies("one-way").catch(() => []), PATIENT).toEqual(sent);
  });

  it("stores a batch together, or none of it", async () => {
    const send = (tag: string) =>
      client.call(
        320,
        sendFields("batch", { queue: 1 }),
        encodeBatch([{ body: "a" }, { body: "b", properties: { TAGS: tag } }]),
      );
    expect(await send("t".repeat(256))).toMatchObject({ code: 13, remark: expect.stringContaining("tag") });
    expect((await send("t")).fields.msgId!.split(",").map((id) => id.slice(-2))).toEqual(["00", "01"]);
    expect(await bodies("batch")).toEqual(["a", "b"]);
  });

  it("keeps each message's id and flag in a batch whose ids count up", async () => {
    const prefix = newId().slice(0, 30);
    const ids = range(30).map((n) => prefix + n.toString(16).padStart(2, "0").toUpperCase());
    const sent = ids.map((id, n) => ({ body: id, flag: n >> 2, properties: n === 9 ? {} : { UNIQ_KEY: id } }));
    expect((await client.call(320, sendFields("counted"), encodeBatch(sent))).code).toBe(0);

    expect(await pull("counted")).toMatchObject(sent.map(({ flag, properties }) => ({ flag, properties })));
    for (const id of [...ids, `${prefix}1F`]) {
      const found = await all(gantry.admin.findMessages({ topic: "counted", id }));
      expect(found.map(({ message }) => message.text())).toEqual(ids.includes(id) && id !== ids[9] ? [id] : []);
    }
  });

  it.each([
    ["zlib from Go", 0x1, deflateSync(PLAIN_TEXT)],
    ["zlib from Java", 0x301, deflateSync(PLAIN_TEXT)],
    ["LZ4", 0x101, COMPRESSED.lz4],
    ["Zstandard", 0x201, COMPRESSED.zstd],
  ])("is unpacked from %s", async (_, sysFlag, body) => {
    expect((await client.send(`packed-${sysFlag}`, { sysFlag, body })).code).toBe(0);
    expect(await bodies(`packed-${sysFlag}`)).toEqual([PLAIN_TEXT]);
    expect((await client.send("refused", { sysFlag, body: body.subarray(0, -9) })).remark).toContain("is not valid");
  });

  it.each([
    ["a body over the limit", { body: Buffer.alloc(4_000_001) }, "4,000,000"],
    ["a frame over the limit", { body: Buffer.alloc(17 << 20) }, "4,194,304"],
    ["zlib that expands too far", { sysFlag: 1, body: deflateSync(Buffer.alloc(4_000_001)) }, "Unpacked"],
    ["LZ4 that expands too far", { sysFlag: 0x101, body: COMPRESSED.lz4Bomb }, "Unpacked"],
    ["Zstandard that expands too far", { sysFlag: 0x201, body: COMPRESSED.zstdBomb }, "Unpacked"],
    ["an unknown queue", { queue: 999 }, "has no queue 999"],
    ["a delay that is no number", { properties: { DELAY: "soon" } }, "DELAY"],
    ["a lite topic", { properties: { __LITE_TOPIC: "a" } }, "lite topics"],
  ])("is refused for good with %s, and the connection goes on", async (_, message, text) => {
    expect(await client.send("refused", message)).toMatchObject({ code: 13, remark: expect.stringContaining(text) });
    expect(await bodies("refused").catch(() => [])).toEqual([]);
    expect((await client.call(106)).code).toBe(0);
  });

  it("keeps its priority, up to the highest", async () => {
    for (const priority of [3, 50]) await client.send("urgent", { properties: { _SYS_MSG_PRIORITY_: priority } });
    expect(await stored("urgent")).toMatchObject([{ priority: 3 }, { priority: 9 }]);
    expect((await pull("urgent")).map(({ properties }) => properties._SYS_MSG_PRIORITY_)).toEqual(["3", "9"]);
  });

  it("reaches a gRPC client under its own id", async () => {
    const raw = new RawClient(server.rocketmq!);
    const id = newId();
    await gantry.admin.createTopic({ name: "to-grpc" });
    await gantry.admin.createGroup({ topic: "to-grpc", name: "workers", from: "earliest" });
    await client.send("to-grpc", { body: "one", properties: { UNIQ_KEY: id } });
    expect((await raw.receive("to-grpc")).messages).toMatchObject([{ messageId: id }]);
    raw.close();
  });

  it("stays in its namespace, however the client names that", async () => {
    await client.send("shop%orders", { body: "prefix" });
    await (await open({ namespace: "shop" })).send("orders", { body: "field" });
    await client.send("orders", { body: "none" });
    expect([await bodies("shop.orders"), await bodies("orders")]).toEqual([["prefix", "field"], ["none"]]);
  });
});

it("delivers a gRPC client's message under its own id", async () => {
  const raw = new RawClient(server.rocketmq!);
  await gantry.admin.createTopic({ name: "from-grpc", queues: 1 });
  await raw.send("from-grpc", "ID1", { tag: "paid", keys: ["a", "b"] }, { userProperties: { unit: "€" } });
  raw.close();
  expect(await pull("from-grpc")).toMatchObject([
    { body: Buffer.from("ID1"), properties: { UNIQ_KEY: "ID1", TAGS: "paid", KEYS: "a b", unit: "€" } },
  ]);
});

it("delivers a message whose properties the protocol cannot carry, and counts those that it leaves out", async () => {
  await gantry.admin.createTopic({ name: "odd", queues: 1 });
  await gantry.producer().send("odd", { body: "separators", tag: "a\x02b", properties: { bad: "a\x01b", good: "é" } });
  await gantry
    .producer()
    .send("odd", { body: "large", lookupKeys: ["k".repeat(255)], properties: { a: "a".repeat(32_700) } });
  expect(await pull("odd")).toMatchObject([
    { body: Buffer.from("separators"), properties: { good: "é", GANTRY_OMITTED_PROPERTIES: "2" } },
    { body: Buffer.from("large"), properties: { KEYS: "k".repeat(255), GANTRY_OMITTED_PROPERTIES: "1" } },
  ]);
});

describe("a delayed message", () => {
  it("waits for its level or timer, of which the level wins", async () => {
    const deliverAtMs = Date.now() + 86_400_000;
    const timings = [
      { DELAY: 17, TIMER_DELAY_SEC: 5 },
      { DELAY: 99 },
      { TIMER_DELAY_SEC: 9000, TIMER_DELAY_MS: 1 },
      { TIMER_DELIVER_MS: deliverAtMs },
    ];
    for (const properties of timings) await client.send("later", { properties: properties as Record<string, number> });
    const waiting = await all(gantry.admin.findMessages({ topic: "later", delayed: true }));
    expect(waiting.map(({ message }) => message.delayMs || Number(message.deliverAt))).toEqual([
      3_600_000,
      7_200_000,
      9_000_000,
      deliverAtMs,
    ]);
  });

  it("can be recalled until its time has come", async () => {
    const id = newId();
    const send = (properties: Record<string, number>) =>
      client.send("recalled", { properties: { ...properties, UNIQ_KEY: id } });
    const recall = ({ fields }: Frame) => client.call(370, { topic: "recalled", recallHandle: fields.recallHandle });
    const late = await send({ TIMER_DELAY_SEC: 9000 });
    expect(Buffer.from(late.fields.recallHandle!, "base64url").toString()).toMatch(/^v1 recalled gantry \d+ \S+$/);
    expect(await recall(late)).toMatchObject({ code: 0, fields: { msgId: id } });
    const soon = await send({ TIMER_DELAY_MS: 1 });
    await expect.poll(() => stored("recalled"), PATIENT).toHaveLength(1);
    expect((await recall(soon)).remark).toContain("too late");
  });
});

describe("a transaction", () => {
  const prepare = (from: RemotingClient, topic: string, body: string, group = topic) =>
    from.send(topic, {
      body,
      sysFlag: 4,
      group,
      properties: { TRAN_MSG: "true", PGROUP: group, UNIQ_KEY: newId(), DELAY: 18 },
    });
  const end = (from: RemotingClient, { fields }: Frame, commitOrRollback: number, fromTransactionCheck = false) =>
    from.call(37, { transactionId: fields.transactionId, commitOrRollback, fromTransactionCheck });

  it("is visible only once it is committed", async () => {
    const halves = await Promise.all(["kept", "dropped", "open"].map((body) => prepare(client, "paid", body)));
    expect(await bodies("paid")).toEqual([]);
    for (const [index, outcome] of [8, 12, 0].entries())
      expect((await end(client, halves[index]!, outcome)).code).toBe(0);
    expect(await bodies("paid")).toEqual(["kept"]);
  });

  it("is checked with its producer before any heartbeat, and then with another of its group", async () => {
    const [first, second] = [await open(), await open()];
    const half = await prepare(first, "shop%checked", "one", "shop%payers");
    await server.advanceClock(6000);
    const check = await first.nextRequest(39);
    const { transactionId } = half.fields;
    const properties = { PGROUP: "shop%payers", __transactionId__: transactionId, UNIQ_KEY: check.fields.msgId };
    expect(check.fields.transactionId).toBe(transactionId);
    expect(decodeRecords(check.body)).toMatchObject([{ topic: "shop%checked", body: Buffer.from("one"), properties }]);
    await end(first, check, 0, true);
    await first.close();

    await second.heartbeat("second", { producerDataSet: [{ groupName: "shop%payers" }] });
    await server.advanceClock(30_000);
    await end(second, await second.nextRequest(39), 8, true);
    expect(await bodies("shop.checked")).toEqual(["one"]);
  });
});

describe("a request", () => {
  const ask = (topic: string) =>
    client.send(topic, { body: "ping", properties: { CORRELATION_ID: "c-1", REPLY_TO_CLIENT: "me", TTL: 60_000 } });

  async function replyTo(topic: string, queue = 0) {
    const [{ CLUSTER, REPLY_TO_CLIENT }] = (await pull(topic, queue)).map(({ properties }) => properties);
    const properties = { MSG_TYPE: "reply", REPLY_TO_CLIENT, color: "red" };
    return (await open()).call(325, sendFields(`${CLUSTER}_REPLY_TOPIC`, { properties }), "pong");
  }

  it("gets the reply of a consumer on another connection", async () => {
    expect((await ask("asked")).fields).toMatchObject({ queueId: "0", queueOffset: "0" });
    expect((await replyTo("asked")).code).toBe(0);
    const reply = await client.nextRequest(326);
    expect(reply.body.toString()).toBe("pong");
    expect(decodeProperties(reply.fields.properties!)).toMatchObject({ CORRELATION_ID: "c-1", color: "red" });
  });

  it("from the SDK gets the reply of a classic consumer", async () => {
    await gantry.admin.createTopic({ name: "mixed", queues: 1 });
    const replying = gantry.request("mixed", { body: "ping" }, { timeoutMs: 60_000 });
    await replyTo("mixed");
    expect((await replying).text()).toBe("pong");
  });
});

it("says what it does not support", async () => {
  expect(await client.call(9999)).toMatchObject({
    code: 3,
    remark: expect.stringContaining("does not support request code 9999"),
  });
});
