// What mqadmin cannot show of the admin requests. ../classic/mqadmin.test.ts runs the tool itself.
import { rm } from "node:fs/promises";
import { afterAll, beforeAll, expect, it } from "vitest";
import { type Server, startServer } from "../../../../src/server/server.js";
import { makeTemporaryDirectory } from "../../../support/gantry-process.js";
import { decodeRecords, jsonOf, RemotingClient, type RemotingOptions } from "../../../support/remoting-client.js";
import { Clients, writeClusterKey } from "../../security/harness.js";

const [BY_KEY, CREATE_TOPIC, CREATE_TOPICS, BY_OFFSET_ID, CREATE_GROUP] = [12, 17, 18, 33, 200];
const [TOPIC_OFFSETS, TOPIC_LIST, DELETE_GROUP, PROGRESS, RESET] = [202, 206, 207, 208, 222];
const ANY_TIME = { beginTimestamp: 0, endTimestamp: 2n ** 63n - 1n };

const folder = await makeTemporaryDirectory();
const opened: RemotingClient[] = [];
let server: Server;
let clients: Clients;
let client: RemotingClient;

async function open(right: "admin" | "inspect", topic: string, options: RemotingOptions = {}) {
  const name = `principal-${opened.length}`;
  await clients.root.access.createPrincipal({ name, rules: [{ right, topic }] });
  const accessKey = await clients.root.access.createAccessKey({ principal: name });
  opened.push(await RemotingClient.connect(server.rocketmqRemoting!, { accessKey, ...options }));
  return opened.at(-1)!;
}

async function fill(topic: string, bodies: (string | Buffer)[]) {
  await clients.root.admin.createTopic({ name: topic, queues: 2 });
  await clients.root.admin.createGroup({ topic, name: `${topic}-readers` });
  const producer = clients.root.producer();
  for (const body of bodies) await producer.send(topic, { body, queue: 1, lookupKeys: ["key"] });
}

beforeAll(async () => {
  server = await startServer({ rocketmqRemoting: "127.0.0.1:0", shards: 2, clusterKey: await writeClusterKey(folder) });
  clients = new Clients(server.address);
  client = await open("admin", "*");
});

afterAll(async () => {
  await Promise.all(opened.map((each) => each.close()));
  await clients.close();
  await server.close();
  await rm(folder, { recursive: true, force: true });
});

it("finds by key within a time whose end is inclusive, and within a frame", async () => {
  await fill("large", Array(6).fill(Buffer.alloc(3_900_000)));
  const search = { topic: "large", key: "key", maxNum: 1000 };
  const found = decodeRecords((await client.call(BY_KEY, { ...search, ...ANY_TIME })).body);
  expect(found.map(({ queueOffset }) => Number(queueOffset))).toEqual([0, 1, 2]);
  const at = Number(found[0]!.storedAtMs);
  expect((await client.call(BY_KEY, { ...search, beginTimestamp: at, endTimestamp: at })).code).toBe(0);
  expect((await client.call(BY_KEY, { ...search, beginTimestamp: 0, endTimestamp: at - 1 })).code).toBe(22);
  expect((await client.call(BY_KEY, { ...search, ...ANY_TIME, indexType: "T" })).code).toBe(3);
});

it("shows a principal that may only inspect no message, and no other topic's groups", async () => {
  await fill("watched", ["secret"]);
  await fill("private", ["secret"]);
  const watcher = await open("inspect", "watched");
  expect((await watcher.call(BY_KEY, { topic: "watched", key: "key", maxNum: 1, ...ANY_TIME })).code).toBe(16);
  expect((await watcher.call(BY_OFFSET_ID, { topic: "watched", offset: 1n << 48n })).code).toBe(16);
  expect((await watcher.call(TOPIC_OFFSETS, { topic: "watched" })).body.toString()).toContain('"maxOffset":1');
  expect((await watcher.call(TOPIC_OFFSETS, { topic: "private" })).code).toBe(16);
  expect(jsonOf(await watcher.call(TOPIC_LIST))).toEqual({ topicList: ["watched", "%RETRY%watched-readers"] });
  expect(jsonOf(await watcher.call(PROGRESS, { consumerGroup: "private-readers" }))).toEqual({ offsetTable: {} });
  expect((await watcher.call(DELETE_GROUP, { groupName: "private-readers" })).code).toBe(26);
});

it("keeps a namespace to its own topics", async () => {
  const east = await open("admin", "*", { namespace: "east" });
  const topicConfigList = ["a", "b"].map((topicName) => ({ topicName, readQueueNums: 1, writeQueueNums: 1, perm: 6 }));
  expect((await east.call(CREATE_TOPICS, {}, { topicConfigList })).code).toBe(0);
  expect(jsonOf(await east.call(TOPIC_LIST))).toEqual({ topicList: ["a", "b"] });
  expect(jsonOf(await client.call(TOPIC_LIST)).topicList).toContain("east%a");
});

it("resets one queue to an offset", async () => {
  await fill("moved", ["a", "b", "c"]);
  const reset = { topic: "moved", group: "moved-readers", timestamp: 0, isForce: false, queueId: 1 };
  expect((await client.call(RESET, { ...reset, offset: 2 })).body.toString()).toContain(
    '"queueId":1,"topic":"moved"}:2',
  );
  const { status } = await clients.root.admin.describeGroup({ topic: "moved", name: "moved-readers" });
  expect(status.queues.map(({ offset }) => offset)).toEqual([0, 2]);
});

it("names what is wrong with a malformed request", async () => {
  await fill("strict", []);
  const requests: Parameters<RemotingClient["call"]>[] = [
    ...["many", -1, 0, 2 ** 32 + 1].map((count): [number, Record<string, string | number>] => [
      CREATE_TOPIC,
      { topic: "bad", readQueueNums: count, writeQueueNums: count },
    ]),
    [CREATE_TOPICS, {}, { topicConfigList: [null] }],
    ...["3", 1.5, -2, 2 ** 40].map((retryMaxTimes): [number, Record<string, never>, object] => [
      CREATE_GROUP,
      {},
      { groupName: "strict-readers", retryMaxTimes },
    ]),
    [RESET, { topic: "strict", group: "strict-readers", timestamp: 0, queueId: 2 ** 33, offset: 0 }],
    [BY_OFFSET_ID, { topic: "strict", offset: -1 }],
  ];
  for (const request of requests) {
    expect((await client.call(...request)).remark, JSON.stringify(request)).toMatch(
      /^(INVALID_ARGUMENT|LIMIT_EXCEEDED): /,
    );
  }
});
