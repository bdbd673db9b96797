import { expect, it, onTestFinished } from "vitest";
import type { Delivery } from "../../../src/client/index.js";
import * as v1 from "../../../src/client/v1/index.js";
import { all, backlog, clientOf, failure, gate, quiet, range, SETTLED, setUp } from "../harness.js";

const PRICES = { topic: "quotes", group: "prices" };
/** On a busy machine, the first tries may time out before the request is stored. */
async function timeoutOnceStored(request: () => Promise<unknown>) {
  for (;;) {
    const error = await failure(request());
    if (error.code !== "TIMEOUT" || error.storedId) return error;
  }
}

const bytes = (text: string) => Buffer.from(text);

it("brings each requester its own reply, from a handler, a batch or a loop, and makes no topic for that", async () => {
  const { client, admin, producer } = await setUp();
  const answer = (message: Delivery) => void message.reply({ body: `${message.text()}!`, properties: { a: "b" } });
  client.consume({ topic: "one", group: "g", concurrency: 8 }, answer);
  client.consumeBatches({ topic: "batch", group: "g" }, async (messages) => messages.forEach(answer));
  void (async () => {
    for await (const message of client.messages({ topic: "loop", group: "g" })) {
      answer(message);
      void message.ack();
    }
  })();
  for (const topic of ["one", "batch", "loop"]) {
    await producer.send(topic, { body: "no request" });
    const replies = await Promise.all(range(30).map((n) => client.request(topic, { body: `${n}` })));
    expect(replies.map((reply) => reply.text())).toEqual(range(30).map((n) => `${n}!`));
    expect(replies[0]).toMatchObject({ topic, properties: { a: "b" } });
    await expect.poll(() => backlog(client, { topic, name: "g" })).toEqual(SETTLED);
  }
  expect((await admin.listTopics()).map(({ name }) => name)).toEqual(["batch", "loop", "one"]);
});

it("says whether a request that timed out is stored, and gives a repeat the late reply", async () => {
  const { address, client, stop } = await setUp();
  await client.admin.createTopic({ name: "quotes" });
  const message = { body: "sku-1", idempotencyKey: "quote-1" };
  const error = await timeoutOnceStored(() => client.request("quotes", message, { timeoutMs: 300 }));
  const [stored] = await all(client.read({ topic: "quotes" }));
  expect(error).toMatchObject({ code: "TIMEOUT", storedId: stored!.id, outcomeUnknown: true });
  expect(stored!.replyBy).toBeInstanceOf(Date);

  expect(await client.reply(stored!, { body: "first" })).toEqual({ duplicate: false });
  expect(await client.reply(stored!, { body: "second" })).toEqual({ duplicate: true });
  expect((await client.request("quotes", message)).text()).toBe("first");
  expect(await all(client.read({ topic: "quotes" }))).toHaveLength(1);

  await stop();
  const refused = await failure(clientOf(address).request("quotes", {}, { timeoutMs: 200 }));
  expect([refused.storedId, refused.outcomeUnknown]).toEqual([undefined, false]);
});

it("refuses a request that has the idempotency key of a message that is no request", async () => {
  const { client, producer } = await setUp();
  for (const [idempotencyKey, delay] of Object.entries({ plain: {}, delayed: { delayMs: 3_600_000 } })) {
    const { id } = await producer.send("quotes", { idempotencyKey, ...delay });
    expect(await failure(client.request("quotes", { idempotencyKey }))).toMatchObject({
      code: "INVALID_ARGUMENT",
      message: expect.stringContaining(id),
    });
  }
  const half = await client.producer({ transactionGroup: "g" }).prepare("quotes", {});
  expect((await failure(client.reply({ topic: "quotes", id: half.id }, {}))).code).toBe("INVALID_ARGUMENT");
});

it("does not say that a request is stored when its key is another message's", async () => {
  const { address, producer } = await setUp();
  const stub = v1.createClient(v1.Producer, address);
  onTestFinished(() => stub.close());
  const { id } = await producer.send("quotes", { idempotencyKey: "k", delayMs: 3_600_000 });
  const error = await failure(stub.request({ topic: "quotes", message: { idempotencyKey: "k" } }));
  expect(error.message).toContain(`The idempotency key belongs to message ${id}`);
  expect([error.storedId, error.outcomeUnknown]).toEqual([undefined, false]);
});

it("keeps a waiting request, and a reply that nobody has fetched, through a restart", async () => {
  const { client, restart } = await setUp();
  const seen = gate<Delivery>();
  const restarted = gate();
  client.consume({ ...PRICES, ...quiet }, async (message) => {
    seen.open(message);
    await restarted.opened;
    await message.reply({ body: "9.99" });
  });
  const waiting = client.request("quotes", { idempotencyKey: "k" });
  await seen.opened;
  await restart();
  restarted.open();
  expect((await waiting).text()).toBe("9.99");
  await restart();
  expect((await client.request("quotes", { idempotencyKey: "k" })).text()).toBe("9.99");
});

it("serves plain stubs, refuses what is no request, and bounds the requests that wait", async () => {
  const { address, client, producer } = await setUp();
  const [stub, consumer] = [v1.createClient(v1.Producer, address), v1.createClient(v1.Consumer, address)];
  onTestFinished(() => [stub, consumer].forEach((one) => one.close()));
  const responder = client.consume(PRICES, (message) => message.reply({ body: "9.99" }));
  const { id, reply } = await stub.request({ topic: "quotes", message: { body: bytes("sku-1") } });
  expect([reply!.id, Buffer.from(reply!.body).toString()]).toEqual([id, "9.99"]);
  await responder.close();
  const late = await timeoutOnceStored(() => stub.request({ topic: "quotes", message: {}, timeoutMs: 300n }));
  expect(late).toMatchObject({ code: "TIMEOUT", storedId: expect.stringMatching(/^\w{24}$/) });

  const plain = await producer.send("quotes", {});
  const codes = [
    consumer.reply({ topic: "quotes", id: plain.id }),
    consumer.reply({ topic: "quotes", id: `${plain.id.slice(0, -4)}ffff` }),
    consumer.reply({ topic: "quotes", id, message: { delayMs: 1n } }),
    stub.request({ topic: "quotes" }),
    stub.request({ topic: "quotes", message: {}, timeoutMs: 3_600_001n }),
  ].map(async (call) => (await failure(call)).code);
  expect(await Promise.all(codes)).toEqual([
    "INVALID_ARGUMENT",
    "MESSAGE_NOT_FOUND",
    "INVALID_ARGUMENT",
    "INVALID_ARGUMENT",
    "LIMIT_EXCEEDED",
  ]);

  const large = { topic: "large", message: { body: Buffer.alloc(4_000_000) }, timeoutMs: 600_000n };
  const calls = range(9).map(() => failure(stub.request(large)));
  expect(await Promise.race(calls)).toMatchObject({ code: "BROKER_BUSY", outcomeUnknown: false });
  client.consume(PRICES, (message) => message.reply({}));
  await client.request("quotes", {});
  await expect.poll(async () => (await all(client.read({ topic: "large" }))).length).toBe(8);
  await client.admin.deleteTopic("large");
  const ends = await Promise.all(calls);
  expect(ends.filter(({ code, storedId }) => code === "TOPIC_NOT_FOUND" && storedId)).toHaveLength(8);
});
