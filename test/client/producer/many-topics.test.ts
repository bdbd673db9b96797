/** A producer's topics beyond the first few share frames. Each must behave as if it had its own. */
import { describe, expect, it } from "vitest";
import type { Client } from "../../../src/client/index.js";
import { start } from "../../server/grpc/harness.js";
import { bytesOf, textOf } from "../../support/plain-client.js";
import { all, bodies, failure, range, setUp } from "../harness.js";

const YEAR_MS = 366 * 24 * 3600 * 1000;
const TOPICS = range(12).map((n) => `topic-${n}`);
const [SHARING, OTHER] = [TOPICS[10]!, TOPICS[11]!];

async function warmProducer(client: Client) {
  const producer = client.producer();
  for (const topic of TOPICS) await producer.send(topic, { body: "first", orderKey: "k" });
  return producer;
}

describe("sends to many topics", () => {
  it("are stored once and in order, with their own receipts, though connections break", async () => {
    const { client, proxied } = await setUp();
    const { proxy, client: cut } = await proxied({ direct: false });
    const producer = cut.producer();
    const sends = [];
    for (const round of range(30)) {
      for (const n of range(120)) {
        const [topic, body, orderKey] = [TOPICS[n % 12]!, `${round * 120 + n}`, `key-${n % 5}`];
        sends.push(producer.send(topic, { body, orderKey }).then((receipt) => ({ topic, body, ...receipt })));
      }
      await (round % 10 === 0 ? producer.flush() : new Promise((resolve) => setTimeout(resolve, 1)));
      if (round % 4 === 3) proxy.cut();
    }
    const sent = await Promise.all(sends);
    for (const topic of TOPICS) {
      const read = await all(client.read({ topic }));
      const stored = read.map((one) => ({ topic, body: one.text(), id: one.id, queue: one.queue, offset: one.offset }));
      const own = sent.filter((one) => one.topic === topic);
      expect(stored.toSorted((a, b) => +a.body - +b.body).map((one) => ({ ...one, duplicate: false }))).toEqual(own);
      for (const key of range(5)) {
        const numbers = read.filter(({ orderKey }) => orderKey === `key-${key}`).map((one) => +one.text());
        expect(numbers).toEqual(numbers.toSorted((a, b) => a - b));
      }
    }
  });

  it("keep each topic's order when a backlog of many frames is sorted by topic", async () => {
    const { client } = await setUp();
    const producer = await warmProducer(client);
    const numbers = range(1500);
    const padding = " ".repeat(4000);
    const sends = numbers.map((n) => producer.send(TOPICS[4 + (n % 8)]!, { body: n + padding, orderKey: "k" }));
    const receipts = await Promise.all(sends);
    expect(receipts.map(({ offset }) => offset)).toEqual(numbers.map((n) => 1 + Math.floor(n / 8)));
    const stored = (await bodies(client, OTHER)).slice(1).map(Number);
    expect(stored).toEqual(numbers.filter((n) => n % 8 === 7));
  });

  it("put a frame's few unkeyed messages of a topic in one queue, and the next frame's in another", async () => {
    const { client, admin } = await setUp({ shards: 1 });
    for (const name of TOPICS) await admin.createTopic({ name, queues: 4 });
    const producer = await warmProducer(client);
    const queuesOfFrames: number[][] = [];
    for (const round of range(4)) {
      const messages = range(10).map((n) => ({ body: `${round} ${n}` }));
      const [receipts] = await Promise.all([SHARING, OTHER].map((topic) => producer.sendBatch(topic, messages)));
      queuesOfFrames.push([...new Set(receipts!.map(({ queue }) => queue))]);
    }
    expect(queuesOfFrames).toEqual([[0], [1], [2], [3]]);
  });

  it("fail only for the topic that was deleted, and go on once it is back", async () => {
    const { client, admin } = await setUp({ autoCreateTopics: false });
    for (const name of TOPICS) await admin.createTopic({ name });
    const producer = await warmProducer(client);
    await admin.deleteTopic(SHARING);
    const before = producer.send(OTHER, { body: "before", orderKey: "k" });
    const refused = failure(producer.send(SHARING, { body: "lost", orderKey: "k" }));
    const after = producer.send(OTHER, { body: "after", orderKey: "k" });
    expect(await refused).toMatchObject({ code: "TOPIC_NOT_FOUND", outcomeUnknown: false });
    await Promise.all([before, after]);
    expect(await bodies(client, OTHER)).toEqual(["first", "before", "after"]);
    await admin.createTopic({ name: SHARING, queues: 3 });
    await producer.send(SHARING, { body: "back", orderKey: "k" });
    expect(await bodies(client, SHARING)).toEqual(["back"]);
  });

  it.each([
    ["shares a frame with others", [SHARING, OTHER, SHARING], "deleted"],
    ["ends a frame", [OTHER, SHARING], "deleted"],
    ["has a frame to itself", [SHARING], "deleted"],
    ["shares a frame with others", [SHARING, OTHER], "made again elsewhere"],
    ["has a frame to itself", [SHARING], "made again elsewhere"],
  ])("survive a lost reply when a topic that %s (%j) is %s", async (_, firstFrame, fate) => {
    const { client, admin, proxied } = await setUp({ shards: 3, autoCreateTopics: false });
    for (const name of TOPICS) await admin.createTopic({ name, queues: 3 });
    const { proxy, client: cut } = await proxied({ direct: false });
    const producer = await warmProducer(cut);
    const shardsOf = async (name: string) => (await admin.describeTopic(name)).status.queues.map(({ shard }) => shard);
    const layouts = { [SHARING]: await shardsOf(SHARING), [OTHER]: await shardsOf(OTHER) };
    const send = (topic: string, body: string, shard: number) =>
      producer.send(topic, { body, queue: layouts[topic]!.indexOf(shard) });
    const expected = ["first"];
    const others: Promise<unknown>[] = [];
    const doomed: Promise<unknown>[] = [];
    proxy.dropReplies();
    for (const topics of [firstFrame, [OTHER]]) {
      for (const shard of layouts[OTHER]!) {
        for (const topic of topics) {
          if (topic === SHARING) doomed.push(send(topic, "doomed", shard).catch(({ code }) => code));
          else others.push(send(topic, `${expected.push(`${expected.length}`) - 1}`, shard));
        }
      }
      await expect.poll(() => bodies(client, SHARING)).toContain("doomed");
    }
    await admin.deleteTopic(SHARING);
    if (fate !== "deleted") await admin.createTopic({ name: SHARING, queues: 1 });
    proxy.cut();
    await Promise.all(others);
    expect((await bodies(client, OTHER)).sort()).toEqual(expected.sort());
    for (const result of await Promise.all(doomed))
      if (typeof result === "string") expect(result).toBe("TOPIC_NOT_FOUND");
  });

  it("follow a topic that was made again with its queues elsewhere", async () => {
    const { client, admin } = await setUp({ shards: 3 });
    const producer = await warmProducer(client);
    await admin.deleteTopic(SHARING);
    await admin.createTopic({ name: SHARING, queues: 1 });
    const numbers = range(50).map(String);
    await Promise.all(
      numbers.flatMap((body) =>
        [SHARING, OTHER].map((topic) => producer.send(topic, { body, orderKey: `${+body % 9}` })),
      ),
    );
    const ofKey = (texts: string[]) => range(9).map((key) => texts.filter((body) => +body % 9 === key));
    for (const topic of [SHARING, OTHER]) expect(ofKey(await bodies(client, topic))).toEqual(ofKey(numbers));
  });

  it("keep order keys, idempotency keys and delays apart by topic", async () => {
    const { client } = await setUp();
    const producer = await warmProducer(client);
    const deliverAt = new Date(Date.now() + 2 * YEAR_MS);
    const results = await Promise.allSettled([
      producer.send(SHARING, { body: "a", orderKey: "k", idempotencyKey: "once" }),
      producer.send(OTHER, { body: "b", orderKey: "k", idempotencyKey: "once" }),
      producer.send(OTHER, { body: "again", orderKey: "k", idempotencyKey: "once" }),
      producer.send(OTHER, { body: "later", orderKey: "k", delayMs: 3_600_000 }),
      producer.send(SHARING, { body: "too late", orderKey: "k", deliverAt }),
      producer.send(SHARING, { body: "behind", orderKey: "k" }),
      producer.send(OTHER, { body: "c", orderKey: "k" }),
    ]);
    const seen = results.map((one) =>
      one.status === "rejected" ? one.reason.code : [one.value.offset, one.value.duplicate],
    );
    expect(seen).toEqual([
      [1, false],
      [1, false],
      [1, true],
      [undefined, false],
      "LIMIT_EXCEEDED",
      "EARLIER_SEND_FAILED",
      [2, false],
    ]);
    expect(await bodies(client, SHARING)).toEqual(["first", "a"]);
    expect(await bodies(client, OTHER)).toEqual(["first", "b", "c"]);
  });
});

describe("SendStream with several topics", () => {
  const part = (topic: string, ...texts: string[]) => ({
    topic,
    messages: texts.map((text) => ({ body: bytesOf(text) })),
  });
  const sequence = { producer: Buffer.alloc(16, 7), shard: 0, number: 1n, firstPending: 1n };

  it("stores a batch once, and nothing of one that names a bad topic", async () => {
    const { producer, readAll } = await start({ shards: 1 });
    const stream = producer.sendStream();
    const send = (request: Parameters<typeof stream.write>[0]) => (stream.write(request), stream.next());
    const topics = [part("orders", "a", "b"), part("other", "c")];
    const refused = await send({ topics: [...topics, part("no good", "d")], sequence });
    expect(refused).toMatchObject({ error: { code: "INVALID_ARGUMENT" }, errorTopic: "no good" });
    for (const bad of [
      { topics },
      { topics, sequence, topic: "orders" },
      { topics: [...topics, ...topics], sequence },
    ]) {
      expect((await send(bad)).error).toMatchObject({ code: "INVALID_ARGUMENT", field: "topics" });
    }
    const { results } = await send({ topics, sequence });
    expect(new Set(results.map(({ id }) => id)).size).toBe(3);
    expect((await send({ topics, sequence })).results).toEqual(results);
    expect((await readAll()).map(textOf).sort()).toEqual(["a", "b"]);
  });

  it("refuses only a missing topic's messages in a resend that is not stored yet", async () => {
    const { producer, admin } = await start({ shards: 1, autoCreateTopics: false });
    await admin.createTopic({ topic: { name: "kept" } });
    const stream = producer.sendStream();
    const topics = [part("gone", "a"), part("kept", "b"), part("lost", "c")];
    stream.write({ topics, sequence: { ...sequence, resendAgeMs: 1n } });
    const { results } = await stream.next();
    expect(results.map(({ error }) => error?.code)).toEqual(["TOPIC_NOT_FOUND", undefined, "TOPIC_NOT_FOUND"]);
  });
});
