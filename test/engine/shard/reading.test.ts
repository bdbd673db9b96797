import { create, fromBinary } from "@bufbuild/protobuf";
import { describe, expect, test } from "vitest";
import { FindMessagesRequestSchema, MessageState } from "../../../gen/gantry/v1/admin_pb.js";
import { ReadRequestSchema, ReadResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { Edge, PositionSchema } from "../../../gen/gantry/v1/message_pb.js";
import { formatMessageId } from "../../../src/common/model/ids.js";
import { bodies, churn, codeOf, fill, find, findBodies, follow, half, offsets, range, useShards } from "./helpers.js";

const open = useShards();
const atTime = (ms: number) => ({ place: { case: "timeMs" as const, value: BigInt(ms) } });
const atOffsets = (queues: Record<number, bigint>) => ({ place: { case: "offsets" as const, value: { queues } } });
const LATEST = { place: { case: "edge" as const, value: Edge.LATEST } };

/** Ten batches of ten, 10 ms apart. Message n has order key n % 2, and lookup keys "all" and its own. */
async function stocked(queues: number) {
  const h = await open();
  const topic = await h.topic({ queues });
  const startMs = h.clock.wallMs();
  const receipts = [];
  for (const batch of range(10)) {
    const compose = (n: number) => ({
      body: String(n),
      tag: `t${n % 5}`,
      orderKey: `k${n % 2}`,
      lookupKeys: ["all", `n${n}`],
    });
    receipts.push(...(await h.send(topic, range(10, batch * 10).map(compose))));
    await h.clock.advance(10);
  }
  return { h, topic, startMs, receipts };
}

describe("lookup", () => {
  test.each(["fresh", "carried forward"])("every kind finds what was sent, page by page: %s", async (age) => {
    const { h, topic, startMs, receipts } = await stocked(4);
    if (age !== "fresh") await churn(h).then(() => h.powerCut());
    const numbers = async (...args: [init: Parameters<typeof find>[2], size?: number]) =>
      (await findBodies(h, topic, ...args)).map(Number);
    for (const [n, receipt] of receipts.entries()) {
      expect(await numbers({ by: { case: "id", value: formatMessageId(receipt).toUpperCase() } })).toEqual([n]);
      expect(
        await numbers({ by: { case: "at", value: { queue: receipt.queue, offset: BigInt(receipt.offset) } } }),
      ).toEqual([n]);
      expect(await numbers({ by: { case: "lookupKey", value: `n${n}` } })).toEqual([n]);
    }
    const times = { sinceMs: BigInt(startMs + 20), untilMs: BigInt(startMs + 50) };
    const odd = (n: number) => n % 2 === 1;
    for (const size of [1, 7, 100]) {
      const all = await numbers({ by: { case: "lookupKey", value: "all" } }, size);
      expect(all.map((n) => Math.floor(n / 10))).toEqual(range(100).map((n) => Math.floor(n / 10)));
      expect(new Set(all).size).toBe(100);
      expect((await numbers({ by: { case: "lookupKey", value: "all" }, ...times }, size)).sort()).toEqual(
        range(30, 20),
      );
      expect(await numbers({ by: { case: "orderKey", value: "k1" } }, size)).toEqual(range(100).filter(odd));
      expect(await numbers({ by: { case: "orderKey", value: "k1" }, ...times }, size)).toEqual(
        range(30, 20).filter(odd),
      );
    }
  });

  test("what is not there is an empty page, and a removed offset or a made-up token an error", async () => {
    const { h, topic, receipts } = await stocked(1);
    const id = { case: "id" as const, value: formatMessageId(receipts[3]!) };
    const key = { case: "lookupKey" as const, value: "all" };
    const other = await h.topic({ name: "other" });
    for (const by of [id, key]) expect(await find(h, other, { by })).toEqual([]);
    expect(await find(h, topic, { by: { case: "id", value: "nonsense" } })).toEqual([]);
    expect(await find(h, topic, { by: { case: "at", value: { offset: 100n } } })).toEqual([]);
    expect(
      await codeOf(h.shard.find(topic, create(FindMessagesRequestSchema, { by: key }), { size: 1, token: "1.x" })),
    ).toBe("INVALID_ARGUMENT");
    await h.shard.purgeTopic(topic);
    for (const by of [id, key, { case: "orderKey" as const, value: "k1" }])
      expect(await find(h, topic, { by })).toEqual([]);
    expect(await codeOf(find(h, topic, { by: { case: "at", value: { offset: 3n } } }))).toBe("OFFSET_OUT_OF_RANGE");
  });

  test("a half message is found by its id alone", async () => {
    const h = await open();
    const topic = await h.topic();
    const [id] = await h.send(topic, [{ lookupKeys: ["l"] }], half());
    expect(await find(h, topic, { by: { case: "id", value: formatMessageId(id!) } })).toMatchObject([
      { state: MessageState.UNDECIDED },
    ]);
    expect(await find(h, topic, { by: { case: "lookupKey", value: "l" } })).toEqual([]);
  });

  test("paging keeps its place among messages of different epochs that fired together", async () => {
    const h = await open();
    const topic = await h.topic({ queues: 3 });
    for (const queue of range(3)) {
      await h.send(topic, [{ body: `m${queue}`, queue, delayMs: 50n, lookupKeys: ["l"] }]);
      await h.restart();
    }
    await h.clock.advance(50);
    const inOnePage = await findBodies(h, topic, { by: { case: "lookupKey", value: "l" } }, 10);
    expect(inOnePage.toSorted()).toEqual(["m0", "m1", "m2"]);
    expect(await findBodies(h, topic, { by: { case: "lookupKey", value: "l" } }, 1)).toEqual(inOnePage);
  });

  test("the offset at a time is that of the first message stored then or later", async () => {
    const { h, topic, startMs } = await stocked(1);
    const at = async (ms: number) => (await h.shard.findOffsets(topic, create(PositionSchema, atTime(ms)))).get(0);
    expect(await Promise.all([-5, 0, 1, 10, 90, 91, 2 ** 60].map((ms) => at(startMs + ms)))).toEqual([
      0, 0, 10, 10, 90, 100, 100,
    ]);
    await h.shard.purgeTopic(topic);
    expect(await at(0)).toBe(100);
  });
});

describe("read", () => {
  test("start and until take offsets, times and edges", async () => {
    const { h, topic, startMs } = await stocked(1);
    const read = async (init: Parameters<typeof h.read>[1]) => offsets(await h.read(topic, init));
    expect(await read({ start: atOffsets({ 0: 13n }), until: atOffsets({ 0: 27n }) })).toEqual(range(14, 13));
    expect(await read({ start: atTime(startMs + 15), until: atTime(startMs + 40) })).toEqual(range(20, 20));
    expect(await read({ start: atOffsets({ 0: 95n }), until: LATEST, follow: true })).toEqual(range(5, 95));
    expect(await read({ start: atOffsets({ 0: 50n }), until: atOffsets({ 0: 40n }) })).toEqual([]);
    expect(await read({ start: LATEST })).toEqual([]);
    expect(await read({ filter: { tags: ["t1"] } })).toEqual(range(20).map((n) => n * 5 + 1));
    expect(await codeOf(read({ start: atOffsets({ 0: 101n }) }))).toBe("OFFSET_OUT_OF_RANGE");
    const [first] = await h.readResponses(topic, { start: atTime(startMs + 15), reportStarts: true });
    expect(first!.starts).toMatchObject([{ start: { 0: 20n }, until: { 0: 100n } }]);
    await h.shard.purgeTopic(topic);
    await expect(read({ start: atOffsets({ 0: 13n }) })).rejects.toThrow("the earliest is 100");
  });

  test("a follower gets new messages and new queues, until it stops or the topic goes", async () => {
    const h = await open();
    const topic = await h.topic();
    await h.send(topic, ["old"]);
    const [all, chosen] = [await follow(h, topic), await follow(h, topic, { queues: [0], start: LATEST })];
    await h.send(topic, ["new"]);
    await h.send(await h.updateTopic(topic, { queues: 2 }), [{ body: "added", queue: 1 }]);
    await h.clock.idle();
    expect([bodies(all.messages), bodies(chosen.messages)]).toEqual([["old", "new", "added"], ["new"]]);
    chosen.stop();
    await h.shard.dropTopic(topic.id);
    await h.clock.idle();
    expect([all.ended, chosen.ended]).toEqual(["TOPIC_NOT_FOUND", "OK"]);
  });

  test("a follower between two times to come gets just those messages, and ends by itself", async () => {
    const h = await open();
    const topic = await h.topic();
    const nowMs = h.clock.wallMs();
    const reading = await follow(h, topic, { start: atTime(nowMs + 1000), until: atTime(nowMs + 3000) });
    for (const second of range(4)) {
      expect(reading.ended).toBe(second < 3 ? "" : "OK");
      await h.send(topic, [String(second)]);
      await h.clock.advance(1000);
    }
    expect(bodies(reading.messages)).toEqual(["1", "2"]);
  });

  test("a read that a purge overtakes is told which offsets it lost, and ends where the topic did", async () => {
    const h = await open();
    const topic = await h.topic();
    await fill(h, topic, 40);
    const responses = [];
    for await (const encoded of h.shard.read(topic, create(ReadRequestSchema), new AbortController().signal)) {
      if (responses.push(fromBinary(ReadResponseSchema, encoded)) > 1) continue;
      await h.shard.purgeTopic(topic);
      await h.send(topic, ["after"]);
      await h.clock.advance(5000);
    }
    const read = offsets(responses.flatMap(({ messages }) => messages));
    const gaps = responses.flatMap(({ gaps }) => gaps);
    expect([...read, ...gaps.flatMap(({ offset, count }) => range(Number(count), Number(offset)))]).toEqual(
      range(1280),
    );
    expect(new Set(gaps.map(({ error }) => error!.code))).toEqual(new Set(["OFFSET_OUT_OF_RANGE"]));
  });
});
