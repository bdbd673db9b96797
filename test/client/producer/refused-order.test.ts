import { describe, expect, it, onTestFinished } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { start, topic } from "../../server/grpc/harness.js";
import { bytesOf, textOf } from "../../support/plain-client.js";
import { bodies, failure, range, setUp } from "../harness.js";

const YEAR_MS = 366 * 24 * 3600 * 1000;

describe.each([
  ["a tag that is too long", { tag: "t".repeat(300) }, "LIMIT_EXCEEDED"],
  ["a time that is too far off", { deliverAtMs: BigInt(Date.now() + 2 * YEAR_MS) }, "LIMIT_EXCEEDED"],
  ["a queue of its own", { queue: 0 }, "INVALID_ARGUMENT"],
])("behind a message with %s", (_, fault, code) => {
  const messages = [
    { body: "create", orderKey: "a" },
    { body: "pay", orderKey: "a", ...fault },
    { body: "other", orderKey: "b" },
    { body: "ship", orderKey: "a" },
    { body: "unkeyed" },
  ].map((message) => ({ ...message, body: bytesOf(message.body) }));
  const codes = [undefined, code, undefined, "EARLIER_SEND_FAILED", undefined];

  it("Send and SendStream store none of its order key", async () => {
    const { producer, readAll } = await start();
    const stream = producer.sendStream();
    stream.write({ topic, messages });
    for (const { results } of [await stream.next(), await producer.send({ topic, messages })]) {
      expect(results.map(({ error }) => error?.code)).toEqual(codes);
    }
    expect([...new Set((await readAll()).map(textOf))].sort()).toEqual(["create", "other", "unkeyed"]);
  });

  it("nor does the HTTP port", async () => {
    const server = await startServer({ http: "127.0.0.1:0" });
    onTestFinished(() => server.close());
    const json = messages.map((message) => ({ ...message, body: message.body.toString("base64") }));
    const body = JSON.stringify({ topic, messages: json }, (_, value) =>
      typeof value === "bigint" ? `${value}` : value,
    );
    const headers = { "content-type": "application/json" };
    const response = await fetch(`${server.url}/api/gantry.v1.Producer/Send`, { method: "POST", headers, body });
    expect((await response.json()).results.map(({ error }) => error?.code)).toEqual(codes);
  });
});

describe("the SDK", () => {
  it.each([
    ["its time", { deliverAt: new Date(Date.now() + 2 * YEAR_MS) }],
    ["its idempotency key", { idempotencyKey: "undecided" }],
  ])("stores nothing of a later frame behind a send that is refused for %s", async (_, fault) => {
    const { client, producer } = await setUp();
    await client.producer({ transactionGroup: "shop" }).prepare("t", { orderKey: "a", idempotencyKey: "undecided" });
    await producer.send("t", { body: "create", orderKey: "a" });
    const pay = failure(producer.send("t", { body: "pay", orderKey: "a", ...fault }));
    const later = await Promise.all(
      range(3000).map(() => failure(producer.send("t", { body: "ship", orderKey: "a" }))),
    );
    expect((await pay).outcomeUnknown).toBe(false);
    expect(new Set(later.map(({ code, outcomeUnknown }) => `${code} ${outcomeUnknown}`))).toEqual(
      new Set(["EARLIER_SEND_FAILED false"]),
    );
    expect(await bodies(client, "t")).toEqual(["create"]);
  });

  it("keeps the order of many sends that each have an idempotency key", async () => {
    const { client, producer } = await setUp();
    const texts = range(3000).map(String);
    await Promise.all(texts.map((body) => producer.send("t", { body, orderKey: "a", idempotencyKey: body })));
    expect(await bodies(client, "t")).toEqual(texts);
  });

  it.each(["orderKey", "idempotencyKey"])("refuses an empty %s", async (field) => {
    const sending = (await setUp()).producer.send("t", { [field]: "" });
    expect(await failure(sending)).toMatchObject({ code: "INVALID_ARGUMENT", reason: `${field} is empty.` });
  });
});
