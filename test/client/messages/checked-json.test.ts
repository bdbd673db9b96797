import { expect, expectTypeOf, it } from "vitest";
import { z } from "zod";
import { type Client, InvalidBodyError, type Message } from "../../../src/client/index.js";
import { all, backlog, quiet, SETTLED, setUp } from "../harness.js";

const order = z.object({ id: z.coerce.number(), lines: z.array(z.string()).default([]) });
const slowOrder = order.refine(async ({ id }) => id > 0, "No such order");
const GROUP = { topic: "orders", name: "billing" };
const JOIN = { topic: "orders", group: "billing", ...quiet };

async function withBodies(bodies: string[], settings = {}) {
  const { client, admin, producer } = await setUp();
  await admin.createTopic({ name: "orders", queues: 1 });
  await admin.createGroup({ ...GROUP, ...settings });
  await Promise.all(bodies.map((body) => producer.send("orders", { body, orderKey: "a" })));
  return client;
}

async function deadLetters(client: Client) {
  const letters = await all(client.admin.listDeadLetters({ topic: "orders", group: "billing" }));
  return letters.map(({ message, attempts, error }) => ({ body: message.text(), attempts, error }));
}

it("gives a reader the schema's output, or an error that names the field and not the body", async () => {
  const client = await withBodies(['\ufeff{"id":"7"}', '{"id":1,"lines":[1,2,3,4,5,6,7]}', "secret"]);
  const [good, wrong, broken] = (await all(client.read({ topic: "orders" }))) as [Message, Message, Message];
  expect(good.json(order)).toEqual({ id: 7, lines: [] });
  expectTypeOf(good.json(order)).toEqualTypeOf<{ id: number; lines: string[] }>();
  expect(() => wrong.json(order)).toThrow(/^The body does not fit the schema: lines\.0: .*; and 2 more\.$/);
  expect(() => broken.json(order)).toThrow(/^The body is not JSON\.$/);
  expect(() => broken.json(order)).toThrow(InvalidBodyError);
  expect(() => broken.json()).toThrow(SyntaxError);
  expect(() => good.json({} as never)).toThrow(/must be a Standard Schema/);
  expect(await Promise.resolve(good.json(slowOrder))).toEqual({ id: 7, lines: [] });
  expect(() => good.json(slowOrder).id).toThrow(/await message\.json/);
  expect(() => ({ ...good.json(slowOrder) })).toThrow(/await message\.json/);
});

it("makes a dead letter at once, also by an async schema", async () => {
  const client = await withBodies(["{", '{"id":0}', '{"id":1}'], { onDeadLetter: "continue" });
  const seen: number[] = [];
  client.consume(JOIN, async (message) => seen.push((await Promise.resolve(message.json(slowOrder))).id));
  await expect.poll(() => backlog(client, GROUP)).toEqual({ ...SETTLED, dead: 2 });
  expect(seen).toEqual([1]);
  expect(await deadLetters(client)).toEqual([
    { body: "{", attempts: 1, error: "The body is not JSON." },
    { body: '{"id":0}', attempts: 1, error: "The body does not fit the schema: No such order." },
  ]);
});

it.each([
  ["key", "continue", [1, 2, 4, 6]],
  ["queue", "continue", [1, 2, 4, 6]],
  ["none", "continue", [1, 2, 4, 6]],
  ["key", "block", [1, 2]],
  ["queue", "block", [1, 2]],
])("spares the rest of a batch, in %s order with %s", async (groupOrder, onDeadLetter, expected) => {
  const bodies = ['{"id":1}', '{"id":2}', "3", '{"id":4}', "5", '{"id":6}'];
  const client = await withBodies(bodies, { order: groupOrder, onDeadLetter, maxAttempts: 1 });
  const seen: number[] = [];
  client.consumeBatches(JOIN, (batch) => void seen.push(...batch.map((message) => message.json(order).id)));
  await expect.poll(() => (groupOrder === "none" ? seen.toSorted() : seen), { timeout: 5000 }).toEqual(expected);
  const dead = onDeadLetter === "block" ? ["3"] : ["3", "5"];
  await expect.poll(async () => (await deadLetters(client)).map(({ body }) => body)).toEqual(dead);
});

it("retries a message whose handler checked another one's body", async () => {
  const client = await withBodies(["0"]);
  await client.producer().send("other", { body: "{" });
  const [other] = await all(client.read({ topic: "other" }));
  await client.consume({ ...JOIN, limit: 1 }, () => other!.json(order)).closed;
  expect(await backlog(client, GROUP)).toMatchObject({ dead: 0 });
});

it("makes a dead letter in a loop, by nack or by leaving it", async () => {
  const client = await withBodies(["1", "2"], { onDeadLetter: "continue" });
  const loop = async () => {
    for await (const message of client.messages(JOIN)) {
      try {
        message.json(order);
      } catch (error) {
        if (message.text() === "2") throw error;
        await message.nack({ error: error as Error });
      }
    }
  };
  await expect(loop()).rejects.toThrow(InvalidBodyError);
  await expect.poll(() => deadLetters(client)).toMatchObject([{ attempts: 1 }, { attempts: 1 }]);
});
