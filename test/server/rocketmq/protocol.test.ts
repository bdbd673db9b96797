import { deflateSync, gzipSync } from "node:zlib";
import { afterAll, beforeAll, describe, expect, it, onTestFinished, vi } from "vitest";
import { ConsumerApi } from "../../../src/server/api/consumer/consumer-api.js";
import { ProducerApi } from "../../../src/server/api/producer/producer-api.js";
import { type Server, startServer } from "../../../src/server/server.js";
import { type Client, connect } from "../../../src/client/index.js";
import { recordingLogger } from "../security/harness.js";
import { RawClient } from "./raw-client.js";

let server: Server;
let gantry: Client;
let raw: RawClient;
const opened: RawClient[] = [];
const logger = recordingLogger();

function open(id: string, headers: Record<string, string> = {}) {
  opened.push(new RawClient(server.rocketmq!, { "x-mq-client-id": id, ...headers }));
  return opened.at(-1)!;
}

async function stored(topic: string) {
  const bodies = [];
  for await (const message of gantry.read({ topic })) bodies.push(message.text());
  return bodies;
}

const status = async (topic: string) => (await gantry.admin.describeGroup({ topic, name: "workers" })).status;
const inFlight = async (topic: string) => (await status(topic)).queues.reduce((sum, queue) => sum + queue.inFlight, 0);

const PUSH = { autoRenew: true, invisibleDuration: undefined };
const PUSH_SETTINGS = { clientType: "PUSH_CONSUMER", subscription: { group: { name: "workers" } } };
const BRIEFLY = { longPollingTimeout: { seconds: 0 } };

beforeAll(async () => {
  server = await startServer({ rocketmq: "127.0.0.1:0", shards: 2, logger });
  gantry = connect(server.address);
  raw = open("raw");
});

afterAll(async () => {
  for (const client of opened) client.close();
  await gantry.close();
  await server.close();
});

describe("sending", () => {
  it("stores a resent id once, however the resends overlap", async () => {
    const replies = [
      ...(await Promise.all([1, 2, 3].map(() => raw.send("resent", "A")))),
      await raw.send("resent", "A"),
    ];
    expect(replies.map(({ entries }) => entries[0])).toMatchObject(
      Array(4).fill({ status: { code: "OK" }, messageId: "A" }),
    );
    expect(await stored("resent")).toEqual(["A"]);
  });

  it("answers a resent half message with the same transaction, and keeps its first outcome", async () => {
    const prepare = async () => (await raw.send("half", "A", { messageType: "TRANSACTION" })).entries[0].transactionId;
    const transactionId = await prepare();
    expect(await prepare()).toBe(transactionId);
    const end = async (resolution: string) => (await raw.call("EndTransaction", { transactionId, resolution })).status;
    expect((await end("TRANSACTION_RESOLUTION_UNSPECIFIED")).code).toBe("OK");
    expect(await stored("half")).toEqual([]);
    expect([(await end("COMMIT")).code, (await end("COMMIT")).code]).toEqual(["OK", "OK"]);
    expect(await end("ROLLBACK")).toEqual({ code: "BAD_REQUEST", message: expect.stringMatching(/already committed/) });
    expect(await stored("half")).toEqual(["A"]);
  });

  it("asks another producer of the topic once the first has gone", async () => {
    const system = { messageType: "TRANSACTION", orphanedTransactionRecoveryDuration: { nanos: 1e6 } };
    await raw.send("orphans", "A", system);
    const { frames } = await open("heir").telemetry({ publishing: { topics: [{ name: "orphans" }] } });
    await expect
      .poll(() => frames[1]?.recoverOrphanedTransactionCommand.message)
      .toMatchObject({ topic: { name: "orphans" }, systemProperties: { messageId: "A" } });
  });

  it("keeps the order of overlapping sends, and a result for each message of a batch", async () => {
    const ids = Array.from({ length: 300 }, (_, index) => `m${index}`);
    const message = (messageId: string, tag = "") => ({
      topic: { name: "batched" },
      body: Buffer.from(messageId),
      systemProperties: { messageId, messageGroup: "g", tag },
    });
    const messages = [...ids.map((id) => message(id)), message("bad", "t".repeat(256))];
    const { status, entries } = await raw.call("SendMessage", { messages });
    expect(status.code).toBe("ILLEGAL_MESSAGE_TAG");
    expect(entries.filter((entry) => entry.status.code === "OK")).toHaveLength(300);
    expect(await stored("batched")).toEqual(ids);
  });

  it("unpacks a compressed body, and gives back where and when the message was born", async () => {
    const born = { bornHost: "till-4", bornTimestamp: { seconds: 1_700_000_000 }, traceContext: "00-ab-cd-01" };
    await raw.send("packed", "A", { ...born, bodyEncoding: "GZIP" }, { body: gzipSync("plain") });
    expect(await stored("packed")).toEqual(["plain"]);
    expect((await raw.receive("packed")).messages).toMatchObject([{ ...born, body: Buffer.from("plain") }]);
  });

  it.each<[string, string, object, object?]>([
    ["ILLEGAL_TOPIC", "%DLQ%workers", {}],
    ["ILLEGAL_MESSAGE_ID", "t", { messageId: "" }],
    ["ILLEGAL_MESSAGE_ID", "t", { messageId: "i".repeat(256) }],
    ["ILLEGAL_MESSAGE_KEY", "t", { keys: [""] }],
    ["ILLEGAL_MESSAGE_KEY", "t", { keys: Array(33).fill("k") }],
    ["ILLEGAL_MESSAGE_GROUP", "t", { messageGroup: "g".repeat(256) }],
    ["ILLEGAL_MESSAGE_PROPERTY_KEY", "t", {}, { userProperties: { "": "v" } }],
    ["MESSAGE_PROPERTIES_TOO_LARGE", "t", {}, { userProperties: { a: "v".repeat(40_000) } }],
    ["MESSAGE_BODY_TOO_LARGE", "t", {}, { body: Buffer.alloc(4_000_001) }],
    ["MESSAGE_BODY_TOO_LARGE", "t", { bodyEncoding: "GZIP" }, { body: gzipSync(Buffer.alloc(4_000_001)) }],
    ["MESSAGE_CORRUPTED", "t", { bodyEncoding: "GZIP" }],
    ["ILLEGAL_DELIVERY_TIME", "t", { deliveryTimestamp: { seconds: 9e15 } }],
    ["MESSAGE_PROPERTY_CONFLICT_WITH_TYPE", "t", { messageType: "TRANSACTION", deliveryTimestamp: { seconds: 1 } }],
    ["UNSUPPORTED", "t", { liteTopic: "a" }],
  ])("refuses with %s (%#)", async (code, topic, system, fields) => {
    const reply = await raw.send(topic, "A", system, fields);
    expect([reply.status, reply.entries[0].status]).toEqual(Array(2).fill({ code, message: expect.any(String) }));
  });

  it("refuses a batch of too many messages", async () => {
    const { status } = await raw.call("SendMessage", { messages: Array(10_001).fill({}) });
    expect(status.code).toBe("PAYLOAD_TOO_LARGE");
  });
});

describe("receiving", () => {
  it("leases no more than a poll asks for, so the rest is there for others", async () => {
    await Promise.all(Array.from({ length: 20 }, (_, index) => raw.send("shared", `m${index}`)));
    const { messages } = await raw.receive("shared", { batchSize: 3 });
    expect(messages.length).toBeLessThanOrEqual(3);
    expect(await inFlight("shared")).toBe(messages.length);
    const other = open("other");
    while (messages.length < 20) messages.push(...(await other.receive("shared")).messages);
    expect(new Set(messages.map(({ messageId }) => messageId)).size).toBe(20);
    expect((await raw.ack(...messages)).status.code).toBe("OK");
    expect((await raw.receive("shared", BRIEFLY)).status.code).toBe("MESSAGE_NOT_FOUND");
  });

  it("hands priority messages out highest first, and takes a priority above 9 for 9", async () => {
    await gantry.admin.createTopic({ name: "urgent", queues: 1 });
    for (const priority of [0, 4, 100]) await raw.send("urgent", `P${priority}`, { messageType: "PRIORITY", priority });
    const messages = [];
    while (messages.length < 3) messages.push(...(await raw.receive("urgent", { batchSize: 1 })).messages);
    expect(messages).toMatchObject([
      { messageId: "P100", messageType: "PRIORITY", priority: 9 },
      { messageId: "P4", messageType: "PRIORITY", priority: 4 },
      { messageId: "P0", messageType: "NORMAL" },
    ]);
  });

  it("wakes waiting polls, each with messages of its own", async () => {
    const polls = [1, 2, 3].map(() => raw.receive("waiting", { batchSize: 1 }));
    await expect.poll(async () => (await status("waiting")).members).toMatchObject([{ name: "raw" }]);
    for (const id of ["A", "B", "C"]) await raw.send("waiting", id);
    const received = (await Promise.all(polls)).map(({ messages }) => messages[0].messageId);
    expect(received.sort()).toEqual(["A", "B", "C"]);
  });

  it("refuses a stale handle, except to give up", async () => {
    await raw.send("stale", "A");
    const [message] = (await raw.receive("stale")).messages;
    const { receiptHandle } = message;
    const giveUp = async () => (await raw.call("ForwardMessageToDeadLetterQueue", { receiptHandle })).status.code;
    expect([await giveUp(), await giveUp()]).toEqual(["OK", "OK"]);
    expect((await status("stale")).queues.filter(({ dead }) => dead === 1)).toHaveLength(1);
    const names = { topic: { name: "stale" }, group: { name: "workers" }, invisibleDuration: {} };
    const replies = [
      await raw.ack(message),
      await raw.ack({ receiptHandle: "nonsense" }),
      await raw.call("ChangeInvisibleDuration", { ...names, receiptHandle }),
    ];
    expect(replies.map((reply) => reply.status.code)).toEqual(Array(3).fill("INVALID_RECEIPT_HANDLE"));
  });

  it("creates a group with RocketMQ's habits", async () => {
    await raw.receive("habits", { ...BRIEFLY, filterExpression: { type: "TAG", expression: " a ||b|| " } });
    expect(await gantry.admin.describeGroup({ topic: "habits", name: "workers" })).toMatchObject({
      tags: ["a", "b"],
      maxAttempts: 17,
      onDeadLetter: "continue",
    });
  });

  it.each<[string, object]>([
    ["ILLEGAL_INVISIBLE_TIME", { invisibleDuration: { seconds: 12 * 3600 + 1 } }],
    ["ILLEGAL_INVISIBLE_TIME", { invisibleDuration: undefined }],
    ["ILLEGAL_FILTER_EXPRESSION", { filterExpression: { type: "SQL", expression: "a >" } }],
    ["ILLEGAL_FILTER_EXPRESSION", { filterExpression: { type: "TAG", expression: "a||".repeat(1_000_000) } }],
    ["BAD_REQUEST", { messageQueue: { topic: { name: "refused", resourceNamespace: "n".repeat(256) } } }],
    ["BAD_REQUEST", { attemptId: "a".repeat(256) }],
    ["ILLEGAL_CONSUMER_GROUP", { group: undefined }],
    ["ILLEGAL_CONSUMER_GROUP", { group: { name: "a|b" } }],
    ["ILLEGAL_TOPIC", { messageQueue: undefined }],
    ["BAD_REQUEST", { batchSize: -1 }],
  ])("refuses with %s (%#)", async (code, fields) => {
    expect((await raw.receive("refused", fields)).status.code).toBe(code);
  });

  it("gives a push consumer a batch again when it repeats the attempt", async () => {
    await raw.send("repeated", "A");
    for (let count = 0; count < 2; count++) {
      const { messages } = await raw.receive("repeated", { ...PUSH, attemptId: "first" });
      expect(messages).toMatchObject([{ messageId: "A", deliveryAttempt: 1 }]);
    }
  });

  it("hands a lost push consumer's messages on at once", async () => {
    await raw.send("lost", "A");
    const doomed = open("doomed");
    const { stream } = await doomed.telemetry(PUSH_SETTINGS);
    await doomed.receive("lost", PUSH);
    stream.cancel();
    expect((await raw.receive("lost")).messages).toMatchObject([{ messageId: "A", deliveryAttempt: 1 }]);
  });

  it("keeps them while only the Telemetry stream is cut", async () => {
    await raw.send("cut", "A");
    const client = open("cut");
    const { stream } = await client.telemetry(PUSH_SETTINGS);
    const { messages } = await client.receive("cut", PUSH);
    const waiting = client.receive("cut", PUSH);
    await client.call("Heartbeat", {});
    stream.cancel();
    expect((await raw.receive("cut", BRIEFLY)).messages).toEqual([]);
    expect((await client.ack(...messages)).status.code).toBe("OK");
    await client.call("NotifyClientTermination", {});
    expect((await waiting).messages).toEqual([]);
  });

  it("keeps a simple consumer's messages invisible after it has shut down", async () => {
    await raw.send("deferred", "A");
    const client = open("brief");
    const { messages } = await client.receive("deferred");
    await client.call("NotifyClientTermination", {});
    expect(await inFlight("deferred")).toBe(1);
    expect((await raw.ack(...messages)).status.code).toBe("OK");
  });

  it("gives every member of a broadcast group every message", async () => {
    await gantry.admin.createGroup({ topic: "all", name: "workers", mode: "broadcast" });
    const polls = [open("one"), open("two")].map((client) => client.receive("all"));
    await expect.poll(async () => (await status("all")).queues.length).toBe(16);
    await raw.send("all", "A");
    expect((await Promise.all(polls)).map(({ messages }) => messages.length)).toEqual([1, 1]);
  });

  it("ends a poll when its group is deleted, which only a new client creates again", async () => {
    const poll = raw.receive("deleted");
    await expect.poll(async () => (await status("deleted")).members).toHaveLength(1);
    await gantry.admin.deleteGroup({ topic: "deleted", name: "workers" });
    expect((await poll).status.code).toBe("CONSUMER_GROUP_NOT_FOUND");
    await raw.send("deleted", "A");
    expect((await raw.receive("deleted")).status.code).toBe("CONSUMER_GROUP_NOT_FOUND");
    expect((await open("newcomer").receive("deleted")).messages).toHaveLength(1);
  });
});

describe("the rest of the protocol", () => {
  it("says what is not supported", async () => {
    const calls = ["GetOffset", "QueryOffset", "UpdateOffset", "SyncLiteSubscription"];
    const replies = await Promise.all(calls.map((method) => raw.call(method, {})));
    replies.push(...(await raw.stream("PullMessage", {}).toArray()));
    const refusal = { code: "NOT_IMPLEMENTED", message: expect.stringMatching(/^Gantry has no .* Use /) };
    expect(replies.map((reply) => reply.status)).toEqual(Array(5).fill(refusal));
    const { frames } = await open("lite").telemetry({ ...PUSH_SETTINGS, clientType: "LITE_PUSH_CONSUMER" });
    expect(frames).toMatchObject([{ status: { code: "UNSUPPORTED" } }]);
  });

  it("logs a failure that nobody foresaw, also that of one entry", async () => {
    await raw.send("surprise", "A");
    const { messages } = await raw.receive("surprise");
    onTestFinished(() => void vi.restoreAllMocks());
    vi.spyOn(ProducerApi.prototype, "send").mockRejectedValue(new TypeError("in a send"));
    vi.spyOn(ConsumerApi.prototype, "ack").mockRejectedValue(new TypeError("in an ack"));
    const replies = [await raw.send("surprise", "B"), await raw.ack(...messages)];
    expect(replies.map(({ entries }) => entries[0].status.code)).toEqual(Array(2).fill("INTERNAL_SERVER_ERROR"));
    expect(logger.lines.filter(({ msg }) => /unexpectedly/.test(String(msg))).map(({ err }) => String(err))).toEqual([
      expect.stringContaining("in a send"),
      expect.stringContaining("in an ack"),
    ]);
  });

  it("needs a client id to receive", async () => {
    expect((await open("").receive("t")).status.code).toBe("CLIENT_ID_REQUIRED");
  });

  it("names a missing topic, and the flag of a port that is taken", async () => {
    await expect(startServer({ rocketmq: server.rocketmq })).rejects.toThrow(/in use.*--rocketmq/);
    const strict = await startServer({ rocketmq: "127.0.0.1:0", autoCreateTopics: false });
    const client = new RawClient(strict.rocketmq!);
    const reply = await client.call("QueryRoute", { topic: { name: "absent" } });
    client.close();
    await strict.close();
    expect(reply.status.code).toBe("TOPIC_NOT_FOUND");
    expect(reply.status.message).toContain("gantry topic create absent");
  });
});

it("takes zlib's framing under the name GZIP, as the C++ client sends it", async () => {
  const send = (body: Buffer) =>
    raw.send("deflated", `${body.length}`, { bodyEncoding: "GZIP" }, { body: deflateSync(body) });
  expect((await send(Buffer.from("plain"))).status.code).toBe("OK");
  expect((await send(Buffer.alloc(4_000_001))).status.code).toBe("MESSAGE_BODY_TOO_LARGE");
  expect(await stored("deflated")).toEqual(["plain"]);
});

it.concurrent.each([{ seconds: 5 }, { seconds: 40 }, undefined])(
  "waits until shortly before the call's deadline, asked for %j",
  async (longPollingTimeout) => {
    const deadline = Date.now() + 5000;
    const { status } = await raw.receive("quiet", { longPollingTimeout }, { deadline });
    expect(status.code).toBe("MESSAGE_NOT_FOUND");
    expect(deadline - Date.now()).toBeLessThan(1500);
  },
);
