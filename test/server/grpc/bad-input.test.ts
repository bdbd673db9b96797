import { randomBytes } from "node:crypto";
import { BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { Order } from "../../../gen/gantry/v1/group_pb.js";
import { type Server, startServer } from "../../../src/server/server.js";
import { LIMITS } from "../../../src/common/model/limits.js";
import { bytesOf, type PlainClient, plainClient, textOf } from "../../support/plain-client.js";
import { group, offsets, start, topic } from "./harness.js";

const HUGE = 2n ** 53n;

function rawSend(...messages: number[][]) {
  const writer = new BinaryWriter().tag(1, WireType.LengthDelimited).string(topic);
  for (const message of messages) writer.tag(2, WireType.LengthDelimited).bytes(Buffer.from(message));
  return writer.finish();
}

describe("sizes", () => {
  it("let a default client send, read, pull and find the largest legal message", async () => {
    const { producer, consumer, admin, readAll } = await start();
    const largest = {
      body: randomBytes(LIMITS.bodyBytes),
      tag: "t".repeat(255),
      orderKey: "o".repeat(255),
      idempotencyKey: "i".repeat(255),
      lookupKeys: Array.from({ length: 32 }, (_, index) => String(index).padEnd(255, "k")),
      properties: Object.fromEntries(
        Array.from({ length: 128 }, (_, index) => [String(index).padEnd(128, "n"), "v".repeat(128)]),
      ),
    };
    await producer.send({ topic, messages: [largest] });
    await producer.send({ topic, messages: [{ ...largest, idempotencyKey: "" }] });
    const pulled = await consumer.pull({ topic, group, order: Order.NONE, maxMessages: 10 }).take(2);
    await consumer.nack({ leases: pulled.map(({ lease }) => lease), giveUp: true, error: "e".repeat(1024) });
    const found = await admin.findMessages({ topic, by: { case: "orderKey", value: largest.orderKey } });
    const dead = await admin.listDeadLetters({ topic, group });
    for (const message of [...pulled, ...(await readAll()), found.messages[0].message!, dead.deadLetters[0].message!]) {
      expect(largest.body.equals(message.body)).toBe(true);
      expect(message.properties).toEqual(largest.properties);
    }
  });

  it.each([4_000_001, 5_000_000, 12_000_000])(
    "refuse a body of %i bytes by name, and store its neighbour",
    async (size) => {
      const { producer, readAll } = await start();
      const big = { body: Buffer.alloc(size) };
      await expect(producer.send({ topic, messages: [big] })).rejects.toMatchObject({
        status: "INVALID_ARGUMENT",
        code: "LIMIT_EXCEEDED",
        message: expect.stringMatching(/^body: .* over the limit of 4,000,000/),
        outcomeUnknown: false,
      });
      const { results } = await producer.send({ topic, messages: [big, { body: bytesOf("small") }] });
      expect(results.map(({ error }) => error?.code)).toEqual(["LIMIT_EXCEEDED", undefined]);
      expect((await readAll()).map(textOf)).toEqual(["small"]);
    },
  );

  it("take a full batch, answer a full batch of refusals, and refuse one that is too long or too large", async () => {
    const { producer, readAll } = await start();
    const many = (count, message = {}) => Array(count).fill(message);
    await expect(producer.send({ topic, messages: many(10_001) })).rejects.toThrow(/10,001 messages .* 10,000/);
    await expect(producer.send({ topic, messages: many(3, { body: Buffer.alloc(2_000_000) }) })).rejects.toThrow(
      /4,194,304/,
    );
    expect((await producer.send({ topic, messages: many(10_000) })).results).toHaveLength(10_000);
    const { results } = await producer.send({ topic, messages: [{}, ...many(9_999, { queue: 99 })] });
    expect(results.filter(({ error }) => error)).toHaveLength(9_999);
    expect(await readAll()).toHaveLength(10_001);
  });
});

describe("a refused message", () => {
  it("fails alone, and its error names the field", async () => {
    const { producer, readAll } = await start();
    const cases = [
      [{ tag: "x".repeat(256) }, /^tag: .*255/],
      [{ orderKey: "x".repeat(256) }, /^order key: .*255/],
      [{ lookupKeys: Array(33).fill("k") }, /^lookup keys: .*32/],
      [{ properties: { a: "x".repeat(40_000) } }, /^properties: .*32,768/],
      [{ queue: 8 }, /^queue: .*no queue 8/],
      [{ queue: 1, orderKey: "k" }, /both a queue and an order key/],
      [{ delayMs: HUGE }, /^delay: /],
      [{ deliverAtMs: BigInt(Date.now()) * 1000n }, /^deliver_at_ms: /],
    ] as const;
    const { results } = await producer.send({ topic, messages: [...cases.map(([message]) => message), {}] });
    expect(results.map(({ error }) => error?.reason)).toEqual([
      ...cases.map(([, reason]) => expect.stringMatching(reason)),
      undefined,
    ]);
    expect(await readAll()).toHaveLength(1);
  });

  it("is never stored if it is malformed protobuf", async () => {
    const { producer, readAll } = await start();
    const malformed = [[10, 5, 1], [18, 1, 0xff], [8, 1], [88], [42, 2, 26, 0], [11], [0, 0]];
    const { results } = await producer.send(rawSend(...malformed, [10, 2, 111, 107]));
    expect(results.map(({ error }) => error?.code)).toEqual([...malformed.map(() => "INVALID_ARGUMENT"), undefined]);
    for (const tail of [[18, 50, 1], [16, 1], [26, 1, 10], [0xff]]) {
      await expect(producer.send(Buffer.concat([rawSend([10, 1, 120]), Buffer.from(tail)]))).rejects.toThrow(
        /not valid protobuf/,
      );
    }
    expect((await readAll()).map(textOf)).toEqual(["ok"]);
  });

  it("does not create its topic", async () => {
    const { producer, admin } = await start();
    await expect(producer.send({ topic, messages: [{ tag: "x".repeat(256) }] })).rejects.toThrow(/^tag/);
    expect((await admin.listTopics()).topics).toEqual([]);
  });
});

describe("a bad request is refused, naming the field", () => {
  let server: Server;
  let client: PlainClient;
  beforeAll(async () => {
    server = await startServer({ shards: 2, segmentBytes: 64 * 1024 });
    client = plainClient(server.address);
    await client.admin.createGroup({ group: { topic, name: group } });
  });
  afterAll(async () => {
    client.close();
    await server.close();
  });

  const send = (fields) => ({ topic, messages: [{}], ...fields });
  const aTopic = (fields) => ({ topic: { name: "new", ...fields } });
  const aGroup = (fields) => ({ group: { topic, name: "new", ...fields } });
  const ofGroup = (fields) => ({ topic, group, ...fields });
  const by = (kind, value) => ({ topic, by: { case: kind, value } });
  const id = "0".repeat(24);

  it.each<[string, RegExp, object]>([
    ["producer.send", /topic name is missing/, send({ topic: "" })],
    ["producer.send", /"\.\.\/x" is not a valid topic name/, send({ topic: "../x" })],
    ["producer.send", /not a valid topic name/, send({ topic: "x".repeat(100_000) })],
    ["producer.send", /^messages: there are none/, { topic }],
    ["producer.send", /transaction group name is missing/, send({ transaction: {} })],
    ["producer.send", /^transaction.check_interval_ms/, send({ transaction: { group, checkIntervalMs: 0n } })],
    [
      "producer.send",
      /both delayed and prepared by itself/,
      send({ transaction: { group }, messages: [{ delayMs: 1n }] }),
    ],
    ["producer.send", /^sequence.producer/, send({ sequence: { number: 1n } })],
    ["producer.send", /^sequence.number/, send({ sequence: { producer: randomBytes(16), number: HUGE } })],
    [
      "producer.send",
      /^sequence.first_pending/,
      send({ sequence: { producer: randomBytes(16), number: 1n, firstPending: 2n } }),
    ],
    ["producer.endTransaction", /^id: "7" is not a message id/, { id: "7", outcome: 1 }],
    ["producer.endTransaction", /^outcome: it is missing/, { id }],
    ["producer.endTransaction", /^outcome: 9/, { id, outcome: 9 }],
    ["producer.checkTransactions", /transaction group name is missing/, {}],
    ["producer.checkTransactions", /no shard 5/, { group, shards: [5] }],
    ["producer.cancelDelayed", /^id: it is missing/, { topic }],
    ["consumer.pull", /group name is missing/, { topic }],
    ["consumer.pull", /^max_messages: .*65,536/, ofGroup({ maxMessages: 65_537 })],
    ["consumer.pull", /^max_bytes/, ofGroup({ maxBytes: 2 ** 30 })],
    ["consumer.pull", /^order: 7/, ofGroup({ order: 7 })],
    ["consumer.pull", /not a valid member name/, ofGroup({ member: "a b" })],
    ["consumer.pull", /column/, ofGroup({ filter: { sql: "a = = 1" } })],
    ["consumer.read", /^queues: .*no queue 8/, { topic, queues: [8] }],
    ["consumer.read", /^start.offsets: .*no queue 8/, { topic, start: offsets({ 8: 0n }) }],
    ["consumer.read", /^until.offsets: .*over the limit/, { topic, until: offsets({ 0: HUGE }) }],
    ["consumer.read", /^start.time_ms/, { topic, start: { place: { case: "timeMs", value: HUGE } } }],
    ["consumer.read", /^start.edge/, { topic, start: { place: { case: "edge", value: 3 } } }],
    ["consumer.ack", /^leases: "7" is not a lease/, { leases: ["7"] }],
    ["consumer.ack", /no shard 9/, { leases: ["9.ab:1"] }],
    ["consumer.ack", /^ranges.count/, { ranges: [{ first: "0.ab:1" }] }],
    ["consumer.ack", /^ranges: .*over the limit/, { ranges: Array(17).fill({ first: "0.ab:1", count: 65_536 }) }],
    ["consumer.ack", /^leases: 65,537/, { leases: Array(65_537).fill("0.ab:1") }],
    ["consumer.nack", /^delay_ms/, { delayMs: HUGE }],
    ["consumer.nack", /beside give_up/, { delayMs: 1n, giveUp: true }],
    ["consumer.extend", /^duration_ms/, { durationMs: HUGE }],
    ["consumer.release", /^members/, { members: ["me"] }],
    ["admin.createTopic", /topic name is missing/, {}],
    ["admin.createTopic", /^queues: 0 is below/, aTopic({ queues: 0 })],
    ["admin.createTopic", /^queues: .*16,384/, aTopic({ queues: 16_385 })],
    ["admin.createTopic", /^routing: 3/, aTopic({ routing: 3 })],
    ["admin.createTopic", /^broker/, aTopic({ broker: "main" })],
    ["admin.createTopic", /^retention_ms/, aTopic({ retentionMs: HUGE })],
    ["admin.listTopics", /^page_size/, { pageSize: 1001 }],
    ["admin.listTopics", /^page_token/, { pageToken: "?" }],
    ["admin.createGroup", /^max_attempts/, aGroup({ maxAttempts: 0 })],
    ["admin.createGroup", /^backoff_ms: 65 steps/, aGroup({ backoffMs: Array(65).fill(1n) })],
    ["admin.createGroup", /^ack_timeout_ms/, aGroup({ ackTimeoutMs: 0n })],
    ["admin.createGroup", /^max_lease_ms: 5 is less/, aGroup({ maxLeaseMs: 5n })],
    ["admin.createGroup", /^start.offsets: .*no queue 8/, aGroup({ start: offsets({ 8: 0n }) })],
    ["admin.seekGroup", /^to.offsets: it names no queue/, ofGroup({ to: offsets({}) })],
    ["admin.seekGroup", /^queues: queue 1 has no offset/, ofGroup({ to: offsets({ 0: 0n }), queues: [1] })],
    ["admin.retryMessages", /^selection: it is empty/, ofGroup({})],
    ["admin.skipMessages", /^selection: it is empty/, ofGroup({ selection: { filter: { sql: " " } } })],
    ["admin.purgeDeadLetters", /"all" is set beside/, ofGroup({ selection: { all: true, queue: 0 } })],
    ["admin.redriveDeadLetters", /^selection.offset: it has no queue/, ofGroup({ selection: { offset: 0n } })],
    ["admin.listDeadLetters", /^page_token/, ofGroup({ pageToken: "7:" })],
    ["admin.listDeadLetters", /token/, ofGroup({ pageToken: "0:nonsense" })],
    ["admin.listTransactions", /token/, { pageToken: "0:nonsense" }],
    ["admin.findMessages", /token/, { ...by("lookupKey", "k"), pageToken: "0:nonsense" }],
    ["admin.findMessages", /^by: it is missing/, { topic }],
    ["admin.findMessages", /^lookup_key: it is empty/, by("lookupKey", "")],
    ["admin.findMessages", /^at.queue/, by("at", { queue: 8 })],
    ["admin.findMessages", /^until_ms: it is before/, { ...by("orderKey", "k"), sinceMs: 2n, untilMs: 1n }],
    ["admin.findOffsets", /^at.offsets/, { topic, at: offsets({ 9: 0n }) }],
  ])("%s: %s", async (name, message, request) => {
    const [service, method] = name.split(".");
    const call = client[service][method](request);
    await expect(call.next?.() ?? call).rejects.toMatchObject({
      status: "INVALID_ARGUMENT",
      message: expect.stringMatching(message),
      outcomeUnknown: false,
    });
  });
});
