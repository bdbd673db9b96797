// Emitting with acknowledgements, and transactions of several messages, through the SDK and plain stubs.
import { setTimeout } from "node:timers/promises";
import { fromBinary } from "@bufbuild/protobuf";
import { afterAll, describe, expect, it } from "vitest";
import { Backup } from "../../gen/gantry/peer/v1/backup_pb.js";
import { ClusterRecordSchema } from "../../gen/gantry/store/v1/metadata_pb.js";
import { Outcome } from "../../gen/gantry/v1/transaction_pb.js";
import { connect, type Delivery, type GantryError, type PendingMessage } from "../../src/client/index.js";
import { createClient } from "../../src/client/v1/index.js";
import { startServer } from "../../src/server/server.js";
import { bytesOf, plainClient, textOf } from "../support/plain-client.js";
import { all, backlog, bodies, failure, gate, quiet, range, SETTLED } from "./harness.js";

const server = await startServer({ shards: 3, autoCreateTopics: false });
const client = connect(server.address);
const plain = plainClient(server.address);
const { admin } = client;
const producer = client.producer();
afterAll(async () => {
  plain.close();
  await client.close({ timeoutMs: 0 });
  await server.close();
});

const PATIENT = { timeout: 30_000 };
const HOUR_MS = 3_600_000;
let count = 0;

async function newTopics(howMany: number): Promise<string[]> {
  const names = range(howMany).map(() => `topic-${count++}`);
  await Promise.all(names.map((name) => admin.createTopic({ name, queues: 3 })));
  return names;
}

/** An input topic with these messages, its group, and an output topic. */
async function stage(messages: { body: string; orderKey?: string; queue?: number }[], settings = {}) {
  const [topic, out] = (await newTopics(2)) as [string, string];
  await admin.createGroup({ topic, name: "stage", backoffMs: [1], ...settings });
  await producer.sendBatch(topic, messages);
  const drained = (left = SETTLED) =>
    expect.poll(() => backlog(client, { topic, name: "stage" }), PATIENT).toEqual(left);
  return { options: { topic, group: "stage", ...quiet }, topic, out, drained };
}

const sorted = async (topic: string) => (await bodies(client, topic)).sort();
const delayedIn = async (topic: string) => (await admin.describeTopic(topic)).status.delayed;

describe("emit", () => {
  const inputs = range(600).map((number) => ({ body: String(number), orderKey: `in-${number % 10}` }));

  it.each(["handler", "batch", "iterator"])(
    "in a %s stores each output once and in order, though attempts fail",
    async (style) => {
      const { options, topic, out, drained } = await stage(inputs, { maxAttempts: 1000 });
      const failed = new Set<string>();
      const work = (message: Delivery) => {
        const [body, number] = [message.text(), Number(message.text())];
        message.emit(out, {
          body,
          orderKey: `out-${message.orderKey}`,
          idempotencyKey: number % 50 ? undefined : body,
        });
        if (number % 37 === 0 && failed.size < failed.add(body).size) throw new Error("After the emit.");
      };
      const stream = style === "iterator" ? client.messages(options) : undefined;
      const consumer =
        stream ??
        (style === "batch"
          ? client.consumeBatches(options, (batch) => batch.forEach(work))
          : client.consume({ ...options, concurrency: 4 }, work));
      const loop = async () => {
        for await (const message of stream ?? [])
          void (async () => work(message))().then(message.ack, () => message.nack());
      };
      const looping = loop();
      await drained();
      await Promise.all([consumer.close(), looping]);
      const status = async () => (await admin.describeGroup({ topic, name: "stage" })).status;
      await expect.poll(status, PATIENT).toMatchObject({ emitted: 600, outbox: 0 });
      const stored = await all(client.read({ topic: out }));
      for (const key of range(10)) {
        const expected = inputs.filter(({ orderKey }) => orderKey === `in-${key}`).map(({ body }) => body);
        expect(stored.filter(({ orderKey }) => orderKey === `out-in-${key}`).map((one) => one.text())).toEqual(
          expected,
        );
      }
    },
  );

  it("keeps every field, and honours delays and idempotency keys", async () => {
    const { options, out } = await stage([{ body: "a" }]);
    await producer.send(out, { body: "first", idempotencyKey: "once" });
    const fields = { tag: "t", orderKey: "k", lookupKeys: ["l"], properties: { p: "q" } };
    const consumer = client.consume({ ...options, limit: 1 }, ({ emit }) => {
      const body = Buffer.from("full");
      emit(out, { body, ...fields });
      body.fill(0);
      emit(out, { body: "again", idempotencyKey: "once" });
      for (const queue of range(3)) emit(out, { body: "later", queue, delayMs: HOUR_MS });
    });
    await consumer.closed;
    await expect.poll(() => delayedIn(out), PATIENT).toBe(3);
    await expect.poll(() => sorted(out), PATIENT).toEqual(["first", "full"]);
    expect((await all(client.read({ topic: out }))).find((one) => one.text() === "full")).toMatchObject(fields);
  });

  it("drops what an attempt emitted after its lease was lost", async () => {
    const { options, topic, out, drained } = await stage([{ body: "a" }]);
    const started = gate();
    let attempts = 0;
    const consumer = client.consume({ ...options, concurrency: 2 }, async (message) => {
      message.emit(out, { body: `attempt ${++attempts}` });
      if (attempts > 1) return;
      started.open();
      await new Promise((resolve) => message.signal.addEventListener("abort", resolve));
      message.emit(out, { body: "late" });
    });
    await started.opened;
    await admin.seekGroup({ topic, name: "stage", to: "earliest" });
    await drained();
    await consumer.close();
    expect(await bodies(client, out)).toEqual(["attempt 2"]);
  });

  it("fails only the attempt whose message the broker refuses, with all that it emitted", async () => {
    const { options, topic, out, drained } = await stage(
      ["a", "missing", "queue", "b"].map((body) => ({ body, queue: 0 })),
      { maxAttempts: 2 },
    );
    const errors = new Set<string>();
    const onError = (error: Error, message?: Delivery) =>
      errors.add(`${message?.text()} ${(error as GantryError).code}`);
    const consumer = client.consume({ ...options, onError }, (message) => {
      const body = message.text();
      message.emit(out, { body });
      if (body === "missing") message.emit("no-such-topic", { body });
      if (body === "queue") message.emit(out, { body, queue: 3 });
    });
    await drained({ ...SETTLED, dead: 2 });
    await consumer.close();
    expect(await sorted(out)).toEqual(["a", "b"]);
    expect([...errors].sort()).toEqual(["missing TOPIC_NOT_FOUND", "queue INVALID_ARGUMENT"]);
    const letters = await all(admin.listDeadLetters({ topic, group: "stage" }));
    expect(letters.map(({ error }) => error).join()).toContain("no-such-topic");
  });

  it("emits once for the messages of a batch that run again ahead of an invalid body", async () => {
    const { options, out, drained } = await stage(["1", "2", "{", "3"].map((body) => ({ body, queue: 0 })));
    const schema = { "~standard": { version: 1 as const, vendor: "test", validate: (value: unknown) => ({ value }) } };
    const consumer = client.consumeBatches(options, (batch) => {
      for (const message of batch) message.emit(out, { body: String(message.json(schema)) });
    });
    await drained({ ...SETTLED, dead: 1 });
    await consumer.close();
    expect(await sorted(out)).toEqual(["1", "2", "3"]);
  });

  it("takes messages up to the limits, and refuses at once what is past them or too late", async () => {
    const { options, out, drained } = await stage(
      ["large", "large", "many", "many"].map((body) => ({ body, queue: 0 })),
    );
    const codes: string[] = [];
    const attempt = (emit: () => void) => {
      try {
        emit();
      } catch (error) {
        codes.push((error as GantryError).code);
      }
    };
    let last!: Delivery;
    const consumer = client.consume(options, (message) => {
      last = message;
      const [body, times] = message.text() === "large" ? [Buffer.alloc(4_000_000), 1] : ["", 10_000];
      for (const queue of range(times + 1)) attempt(() => message.emit(out, { body, queue: (queue + 1) % 3 }));
    });
    await drained();
    await consumer.close();
    attempt(() => last.emit(out, { body: "after the acknowledgement" }));
    expect(codes).toEqual([...Array(4).fill("LIMIT_EXCEEDED"), "INVALID_ARGUMENT"]);
    await expect.poll(async () => (await bodies(client, out)).length, PATIENT).toBe(20_002);
  });

  it("works from plain stubs, where a repeat or an ended lease stores nothing", async () => {
    const { topic, out } = await stage(range(3).map((queue) => ({ body: `in ${queue}`, queue })));
    const pull = plain.consumer.pull({ topic, group: "stage", maxMessages: 3 });
    const [a, b, c] = (await pull.take(3)).map(({ lease }) => lease) as [string, string, string];
    const messages = (...texts: string[]) => texts.map((text) => ({ body: bytesOf(text), orderKey: text }));
    await plain.consumer.nack({ leases: [b], delayMs: BigInt(HOUR_MS) });
    const refusalOf = (request: Parameters<typeof plain.consumer.ackAndSend>[0]) =>
      plain.consumer.ackAndSend(request).then(
        () => "",
        (error) => error.message,
      );
    expect(await refusalOf({ leases: [a, b], emissions: [{ topic: out, messages: messages("x") }] })).toContain(
      "sources",
    );
    expect(await refusalOf({ leases: [c], emissions: [{ topic: "nowhere", messages: messages("x") }] })).toContain(
      "nowhere",
    );
    const request = {
      leases: [a, b, c],
      emissions: [
        { topic: out, messages: messages("a1", "b", "a2", "c"), sources: [0, 1, 0, 2] },
        { topic: "nowhere", messages: messages("c"), sources: [2] },
      ],
    };
    for (const _ of range(2)) {
      const { staleLeases, refused } = await plain.consumer.ackAndSend(request);
      expect({ staleLeases, refused }).toMatchObject({
        staleLeases: [b],
        refused: [{ leases: [c], error: { code: "TOPIC_NOT_FOUND" } }],
      });
    }
    const stream = plain.consumer.settle();
    const value = { leases: [c], emissions: [{ topic: out, messages: messages("streamed") }] };
    stream.write({
      settlements: [
        { id: 1n, action: { case: "ackAndSend", value } },
        { id: 2n, action: { case: "release", value: { leases: [c] } } },
      ],
    });
    stream.end();
    const results = (await stream.rest()).flatMap((response) => response.results);
    expect(results.map(({ id, staleLeases }) => `${id} ${staleLeases.join()}`).sort()).toEqual(["1 ", `2 ${c}`]);
    pull.cancel();
    await expect.poll(() => sorted(out), PATIENT).toEqual(["a1", "a2", "streamed"]);
  });
});

describe("prepareAll", () => {
  const checkout = client.producer({ transactionGroup: "checkout", firstCheckMs: HOUR_MS });
  const orderOf = (orders: string, timeouts: string) => [
    ...range(3).map((queue) => ({ topic: orders, body: `placed ${queue}`, queue })),
    ...range(3).map((queue) => ({
      topic: timeouts,
      body: "unpaid?",
      queue,
      delayMs: HOUR_MS,
      lookupKeys: ["order-17"],
    })),
  ];

  it("shows nothing before the commit, and all of it on every shard after", async () => {
    const [orders, timeouts] = (await newTopics(2)) as [string, string];
    const dropped = await checkout.prepareAll(orderOf(orders, timeouts));
    await dropped.rollback();
    expect((await failure(dropped.commit())).code).toBe("TRANSACTION_CONFLICT");
    const transaction = await checkout.prepareAll(orderOf(orders, timeouts));
    expect([await bodies(client, orders), await delayedIn(timeouts)]).toEqual([[], 0]);
    expect(await all(admin.listTransactions({ topic: orders }))).toMatchObject([
      { id: transaction.id, others: { messages: 5, topics: [timeouts] } },
    ]);
    for (const _ of range(2)) {
      expect(await transaction.commit()).toMatchObject({ id: transaction.id, queue: 0, offset: 0 });
      expect([await sorted(orders), await delayedIn(timeouts)]).toEqual([["placed 0", "placed 1", "placed 2"], 3]);
    }
  });

  it("has its delayed messages cancelled by lookup key as soon as it is committed", async () => {
    const [orders, timeouts] = (await newTopics(2)) as [string, string];
    for (const messages of [orderOf(orders, timeouts), orderOf(orders, timeouts).reverse()]) {
      await (await checkout.prepareAll(messages)).commit();
      expect(await producer.cancelDelayed(timeouts, { lookupKey: "order-17" })).toBe(3);
      expect(await delayedIn(timeouts)).toBe(0);
    }
  });

  it("has them cancelled by the consumer of its first message, while they are still in the outbox", async () => {
    const [orders, timeouts] = (await newTopics(2)) as [string, string];
    const backup = createClient(Backup, server.address);
    let clusterId = "";
    for await (const { part } of backup.readMetadata({}))
      for (const { key, value } of part!.puts)
        if (key === "cluster") clusterId = fromBinary(ClusterRecordSchema, value).id;
    const hold = (release: boolean) =>
      Promise.all(range(3).map((shard) => backup.holdOutbox({ clusterId, shard, token: "test", release })));
    const transaction = await checkout.prepareAll(orderOf(orders, timeouts));
    await hold(false);
    const committing = transaction.commit();
    await client.consume({ topic: orders, group: "payments", limit: 1 }, () => {}).closed;
    const cancelling = producer.cancelDelayed(timeouts, { lookupKey: "order-17" });
    await setTimeout(100);
    await hold(true);
    backup.close();
    expect(await cancelling).toBe(3);
    await committing;
    expect(await delayedIn(timeouts)).toBe(0);
  });

  it("may begin with a delayed message, which keeps its id and is timed from the commit", async () => {
    const [orders, timeouts] = (await newTopics(2)) as [string, string];
    const transaction = await checkout.prepareAll(orderOf(orders, timeouts).reverse());
    const beforeMs = Date.now();
    const { id, offset } = await transaction.commit();
    const [found] = await all(admin.findMessages({ topic: timeouts, id }));
    expect([offset, found!.state]).toEqual([undefined, "delayed"]);
    expect(found!.dueAt!.getTime()).toBeGreaterThanOrEqual(beforeMs + HOUR_MS);
    expect(await checkout.cancelDelayed(timeouts, id)).toBe(true);
    expect(await delayedIn(timeouts)).toBe(2);
  });

  it("has one check-back, which sees every message", async () => {
    const [orders, timeouts] = (await newTopics(2)) as [string, string];
    const checks: (readonly PendingMessage[])[] = [];
    const answering = client.producer({
      transactionGroup: "answering",
      firstCheckMs: 0,
      checkIntervalMs: HOUR_MS,
      checkTransaction: (_, { messages }) => (checks.push(messages), "commit"),
    });
    const { id } = await answering.prepareAll(orderOf(orders, timeouts));
    await expect.poll(() => delayedIn(timeouts), PATIENT).toBe(3);
    await expect.poll(() => sorted(orders), PATIENT).toHaveLength(3);
    await answering.close();
    expect(checks).toHaveLength(1);
    expect(checks[0]!.map((one) => [one.id, one.topic, one.text(), one.delayMs])).toEqual(
      orderOf(orders, timeouts).map((one) => [id, one.topic, one.body, "delayMs" in one ? HOUR_MS : undefined]),
    );
  });

  it("runs the work of transactionAll once for an idempotency key", async () => {
    const [orders, audit] = (await newTopics(2)) as [string, string];
    const messages = [
      { topic: orders, body: "placed", idempotencyKey: "17" },
      { topic: audit, body: "noted" },
    ];
    expect(await checkout.transactionAll(messages, () => "done")).toMatchObject({ duplicate: false, result: "done" });
    expect(await checkout.transactionAll(messages, () => "again")).toMatchObject({
      duplicate: true,
      result: undefined,
    });
    expect([await bodies(client, orders), await bodies(client, audit)]).toEqual([["placed"], ["noted"]]);
  });

  it("stores nothing if any message is refused, and takes the largest that fits", async () => {
    const [orders] = (await newTopics(1)) as [string];
    const first = { topic: orders, body: "placed" };
    const large = { topic: orders, body: Buffer.alloc(4_000_000), queue: 2 };
    const refusals = [
      [],
      [first, { topic: "nowhere" }],
      [first, { topic: orders, queue: 3 }],
      [large, large],
      Array(1001).fill(first),
    ];
    const codes = await Promise.all(
      refusals.map(async (messages) => (await failure(checkout.prepareAll(messages))).code),
    );
    expect(codes).toEqual([
      "INVALID_ARGUMENT",
      "TOPIC_NOT_FOUND",
      "INVALID_ARGUMENT",
      "LIMIT_EXCEEDED",
      "LIMIT_EXCEEDED",
    ]);
    expect((await admin.describeTopic(orders)).status.undecided).toBe(0);
    await (await checkout.prepareAll([...Array(999).fill({ ...first, queue: 0 }), large])).commit();
    expect(await bodies(client, orders)).toHaveLength(1000);
  });

  it("commits the right messages when more are prepared than the broker keeps in memory", async () => {
    const [first, second] = (await newTopics(2)) as [string, string];
    const large = range(20).map((number) => String.fromCharCode(97 + number).repeat(480_000));
    const transactions = [];
    for (const body of large) {
      const messages = [first, second].map((topic) => ({ topic, queue: 0, body: topic === first ? body[0] : body }));
      transactions.push(await checkout.prepareAll(messages));
    }
    for (const transaction of transactions) await transaction.commit();
    expect((await bodies(client, first)).join("")).toBe("abcdefghijklmnopqrst");
    expect((await bodies(client, second)).map((body) => large.indexOf(body))).toEqual(range(20));
  });

  it("commits the rest when one of the other topics has been deleted", async () => {
    const [orders, timeouts] = (await newTopics(2)) as [string, string];
    const transaction = await checkout.prepareAll(orderOf(orders, timeouts));
    await admin.deleteTopic(timeouts);
    await admin.createTopic({ name: timeouts, queues: 3 });
    await transaction.commit();
    expect([(await bodies(client, orders)).length, await delayedIn(timeouts)]).toEqual([3, 0]);
  });

  it("works from plain stubs, where a numbered resend begins no second transaction", async () => {
    const topics = (await newTopics(2)).map((topic) => ({ topic, messages: [{ body: bytesOf(topic) }] }));
    const sequence = { producer: Buffer.alloc(16, 7), number: 1n, firstPending: 1n };
    const request = { topics, sequence, transaction: { group: "stubs", firstCheckMs: 0n } };
    const { id } = await plain.producer.prepareAll(request);
    expect((await plain.producer.prepareAll(request)).id).toBe(id);
    const checks = plain.producer.checkTransactions({ group: "stubs" });
    const { others } = await checks.until(({ transaction }) => transaction);
    checks.cancel();
    expect(others.map(({ topic, messages }) => [topic, textOf(messages[0])])).toEqual([
      [topics[1]!.topic, topics[1]!.topic],
    ]);
    await plain.producer.endTransaction({ id, outcome: Outcome.COMMIT });
    for (const { topic } of topics) expect(await bodies(client, topic)).toEqual([topic]);
  });
});
