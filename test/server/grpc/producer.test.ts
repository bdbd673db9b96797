import { randomBytes } from "node:crypto";
import { describe, expect, it } from "vitest";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { queueOfKey } from "../../../src/common/model/messages/key-hash.js";
import { bytesOf, textOf } from "../../support/plain-client.js";
import { allPages, keyFor, start, topic } from "./harness.js";

describe("Send", () => {
  it("gives back every field byte for byte, from the queue of the order key", async () => {
    const { producer, readAll } = await start();
    const message = {
      body: randomBytes(300),
      tag: "größe",
      orderKey: "订单-17",
      lookupKeys: ["a", "b"],
      properties: { region: "eu", empty: "" },
    };
    const [result] = (await producer.send({ topic, messages: [message] })).results;
    expect(result).toMatchObject({ queue: queueOfKey(message.orderKey, 8), offset: 0n, duplicate: false });
    expect(await readAll()).toMatchObject([{ ...message, id: result.id, queue: result.queue, offset: 0n }]);
  });

  it("answers in the order of the messages when a batch is split over shards", async () => {
    const { producer } = await start();
    const queues = [3, 0, 3, 6, 1, 0];
    const { results } = await producer.send({ topic, messages: queues.map((queue) => ({ orderKey: keyFor(queue) })) });
    expect(results.map((result) => result.queue)).toEqual(queues);
    expect(results.map((result) => result.offset)).toEqual([0n, 0n, 1n, 0n, 0n, 1n]);
  });

  it("spreads unkeyed messages over every queue", async () => {
    const { producer } = await start();
    const queues = new Set();
    for (let index = 0; index < 16; index++)
      queues.add((await producer.send({ topic, messages: [{}] })).results[0].queue);
    expect(queues.size).toBe(8);
  });

  it("stores a message with an idempotency key once, in the queue of that key", async () => {
    const { producer, readAll } = await start();
    const messages = [{ idempotencyKey: keyFor(4) }, { idempotencyKey: keyFor(5) }];
    const first = (await producer.send({ topic, messages })).results;
    expect(first.map((result) => result.queue)).toEqual([4, 5]);
    expect((await producer.send({ topic, messages })).results).toEqual(
      first.map((result) => ({ ...result, duplicate: true })),
    );
    expect(await readAll()).toHaveLength(2);
  });

  it("creates one topic when many use it first at once", async () => {
    const { producer, admin, readAll } = await start();
    await Promise.all(Array.from({ length: 30 }, () => producer.send({ topic, messages: [{}] })));
    expect((await admin.listTopics()).topics).toHaveLength(1);
    expect(await readAll()).toHaveLength(30);
  });
});

describe("a numbered batch", () => {
  const numbered = (producer: Uint8Array, number: bigint, shard = 1) => ({ producer, shard, number, firstPending: 1n });

  it("goes to its shard, is stored once, and has another shard's message refused in place", async () => {
    const { producer, readAll } = await start();
    const request = { topic, sequence: numbered(randomBytes(16), 1n), messages: [{ queue: 1 }, { queue: 2 }, {}] };
    const { results } = await producer.send(request);
    expect(results.map((result) => result.error?.code)).toEqual([undefined, "NOT_LEADER", undefined]);
    expect(results[2].queue % 2).toBe(1);
    const resend = await producer.send({ ...request, sequence: { ...request.sequence, resendAgeMs: 1n } });
    expect(resend.results).toEqual(results);
    expect(await readAll()).toHaveLength(2);
  });

  it("uses up its number even if all its messages are refused", async () => {
    const { producer } = await start();
    const id = randomBytes(16);
    await expect(
      producer.send({ topic, sequence: numbered(id, 1n), messages: [{ tag: "x".repeat(256) }] }),
    ).rejects.toMatchObject({ code: "LIMIT_EXCEEDED" });
    expect((await producer.send({ topic, sequence: numbered(id, 2n), messages: [{}] })).results[0].offset).toBe(0n);
    await expect(producer.send({ topic, sequence: numbered(id, 4n), messages: [{}] })).rejects.toMatchObject({
      code: "OUT_OF_SEQUENCE",
    });
    await expect(producer.send({ topic, sequence: numbered(id, 1n, 9), messages: [{}] })).rejects.toThrow(
      /no queue on shard 9/,
    );
  });
});

describe("SendStream", () => {
  it("stores and answers in order, also while its topic is being created", async () => {
    const { producer, readAll } = await start();
    const stream = producer.sendStream();
    const bodies = Array.from({ length: 3000 }, (_, index) => String(index));
    for (const body of bodies)
      stream.write({ topic, messages: [0, 1].map((queue) => ({ queue, body: bytesOf(body) })) });
    stream.end();
    const responses = await stream.rest();
    expect(responses.map(({ results }) => results.map((result) => Number(result.offset)))).toEqual(
      bodies.map((_, index) => [index, index]),
    );
    expect((await readAll({ queues: [1] })).map(textOf)).toEqual(bodies);
  });

  it("goes on after a refused batch, whose answer keeps its place", async () => {
    const { producer } = await start();
    const stream = producer.sendStream();
    for (const request of [
      { topic, messages: [{}] },
      { topic: "no good", messages: [{}] },
      Buffer.from([18, 99]),
      { topic, messages: [{}] },
    ]) {
      stream.write(request);
    }
    stream.end();
    expect((await stream.rest()).map(({ results, error }) => error?.code ?? results.length)).toEqual([
      1,
      "INVALID_ARGUMENT",
      "INVALID_ARGUMENT",
      1,
    ]);
  });
});

describe("transactions", () => {
  const transaction = { group: "checkout", producer: "till-1" };
  const onBothShards = [0, 1].map((queue) => ({ queue, body: bytesOf(`half ${queue}`) }));

  it("are invisible until committed, and keep their first outcome", async () => {
    const { producer, readAll } = await start();
    const [dropped, kept] = (await producer.send({ topic, transaction, messages: onBothShards })).results;
    expect(kept.offset).toBeUndefined();
    expect(await readAll()).toEqual([]);
    expect(await producer.endTransaction({ id: kept.id, outcome: Outcome.COMMIT })).toMatchObject({
      queue: 1,
      offset: 0n,
    });
    await producer.endTransaction({ id: dropped.id, outcome: Outcome.ROLLBACK });
    await expect(producer.endTransaction({ id: dropped.id, outcome: Outcome.COMMIT })).rejects.toMatchObject({
      status: "FAILED_PRECONDITION",
      code: "TRANSACTION_CONFLICT",
    });
    expect((await readAll()).map(textOf)).toEqual(["half 1"]);
  });

  it("end in one call across shards, each with its own result", async () => {
    const { producer, readAll } = await start();
    const [dropped, kept] = (await producer.send({ topic, transaction, messages: onBothShards })).results;
    await producer.endTransaction({ id: dropped.id, outcome: Outcome.ROLLBACK });
    const transactions = [dropped.id, kept.id, "7", kept.id].map((id) => ({ id, outcome: Outcome.COMMIT }));
    expect((await producer.endTransactions({ transactions })).results).toMatchObject([
      { error: { code: "TRANSACTION_CONFLICT" } },
      { queue: 1, offset: 0n },
      { error: { code: "INVALID_ARGUMENT" } },
      { queue: 1, offset: 0n },
    ]);
    expect((await readAll()).map(textOf)).toEqual(["half 1"]);
    await expect(producer.endTransactions({ transactions: Array(257).fill(transactions[1]) })).rejects.toThrow(/256/);
  });

  it("are checked back from both shards on one stream, and listed page by page", async () => {
    const { producer, admin, server } = await start();
    const checks = producer.checkTransactions(transaction);
    expect((await checks.next()).transaction).toBeUndefined();
    const { results } = await producer.send({ topic, transaction, messages: onBothShards });
    await server.advanceClock(6000);
    const asked = [await checks.until((check) => check.transaction), await checks.until((check) => check.transaction)];
    expect(asked.map((check) => textOf(check.message)).sort()).toEqual(["half 0", "half 1"]);
    const pages = await allPages((pageToken) => admin.listTransactions({ pageSize: 1, pageToken }));
    expect(pages.flatMap((page) => page.transactions).map(({ id }) => id)).toEqual(results.map(({ id }) => id));
    expect((await admin.listTransactions({ topic })).transactions).toHaveLength(2);
    expect((await admin.describeTopic({ topic })).status?.undecided).toBe(2n);
  });

  it("are not found under an id of a shard that does not exist", async () => {
    const { producer } = await start();
    await expect(producer.endTransaction({ id: "f".repeat(24), outcome: Outcome.COMMIT })).rejects.toMatchObject({
      code: "TRANSACTION_NOT_FOUND",
    });
  });
});

describe("delayed messages", () => {
  it("come when the clock is advanced, unless they were cancelled", async () => {
    const { producer, consumer, admin, server, readAll } = await start();
    const messages = [0, 1, 2, 3].map((queue) => ({ queue, delayMs: 3_600_000n }));
    const { results } = await producer.send({ topic, messages });
    expect((await admin.describeTopic({ topic })).status?.delayed).toBe(4n);
    for (const { id } of results.slice(2)) expect((await producer.cancelDelayed({ topic, id })).cancelled).toBe(true);
    expect(await readAll()).toEqual([]);
    await server.advanceClock(3_600_000);
    const due = await consumer.read({ topic, follow: true }).take(2);
    expect(due.map(({ queue }) => queue).sort()).toEqual([0, 1]);
    expect((await producer.cancelDelayed({ topic, id: results[1].id })).cancelled).toBe(false);
    expect(await readAll()).toHaveLength(2);
    await expect(producer.cancelDelayed({ topic, id: "f".repeat(24) })).rejects.toMatchObject({
      code: "MESSAGE_NOT_FOUND",
    });
  });
});
