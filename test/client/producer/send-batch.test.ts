import { describe, expect, it } from "vitest";
import { GantryError, type Receipt, SendBatchError } from "../../../src/client/index.js";
import { all, bodies, failure, range, setUp } from "../harness.js";

const YEAR_MS = 366 * 24 * 3600 * 1000;

function codesOf(error: GantryError) {
  expect(error).toBeInstanceOf(SendBatchError);
  return (error as SendBatchError).results.map((result) => (result instanceof GantryError ? result.code : "stored"));
}

describe("sendBatch", () => {
  it("gives each message its own receipt, in order, over many frames and shards", async () => {
    const { client, producer } = await setUp({ shards: 3 });
    const messages = range(12_000).map((n) => ({ body: `${n}`, ...(n % 50 < 3 && { orderKey: `key-${n % 7}` }) }));
    const receipts = await producer.sendBatch("orders", messages);
    const read = await all(client.read({ topic: "orders" }));
    const stored = new Map<string, Receipt>(
      read.map((one) => [one.text(), { id: one.id, queue: one.queue, offset: one.offset, duplicate: false }]),
    );
    expect(read).toHaveLength(messages.length);
    expect(receipts).toEqual(messages.map(({ body }) => stored.get(body)));
    const ofKey = receipts.filter((_, n) => messages[n]!.orderKey === "key-1").map(({ offset }) => offset!);
    expect(ofKey).toEqual(ofKey.toSorted((a, b) => a - b));
    expect(await producer.sendBatch("orders", [])).toEqual([]);
  });

  it("sends nothing if a message is invalid, and fails the sends behind it with its keys", async () => {
    const { client, producer } = await setUp();
    await producer.send("orders", { body: "first" });
    const batch = producer.sendBatch("orders", [{ body: "a", orderKey: "k" }, { tag: "t".repeat(300) }, { body: "c" }]);
    const behind = failure(producer.send("orders", { body: "d", orderKey: "k" }));
    const error = await failure(batch);
    expect(error).toMatchObject({ code: "LIMIT_EXCEEDED", outcomeUnknown: false, retryable: false });
    expect(error.message).toMatch(/^messages\[1\] failed: .* None of the batch is stored/);
    expect(codesOf(error)).toEqual(["EARLIER_SEND_FAILED", "LIMIT_EXCEEDED", "EARLIER_SEND_FAILED"]);
    expect((await behind).code).toBe("EARLIER_SEND_FAILED");
    expect((await failure(producer.sendBatch("orders", { body: "a" } as never))).code).toBe("INVALID_ARGUMENT");
    expect(await bodies(client, "orders")).toEqual(["first"]);
  });

  it("says which are stored when the broker refuses one", async () => {
    const { client, producer } = await setUp();
    const tooLate = { body: "b", orderKey: "k", deliverAt: new Date(Date.now() + 2 * YEAR_MS) };
    const messages = [
      { body: "a", orderKey: "k" },
      tooLate,
      { body: "c" },
      { body: "d", orderKey: "k" },
      { queue: 99 },
    ];
    const error = await failure(producer.sendBatch("orders", messages));
    expect(error).toMatchObject({ code: "LIMIT_EXCEEDED", outcomeUnknown: true, retryable: false });
    expect(codesOf(error)).toEqual(["stored", "LIMIT_EXCEEDED", "stored", "EARLIER_SEND_FAILED", "INVALID_ARGUMENT"]);
    expect((await bodies(client, "orders")).sort()).toEqual(["a", "c"]);
  });

  it("refuses a batch that a producer could never hold", async () => {
    const { client } = await setUp();
    const messages = range(100).map(() => ({ body: "x".repeat(1000) }));
    const error = await failure(client.producer({ bufferBytes: 1000 }).sendBatch("orders", messages));
    expect(error).toMatchObject({ code: "LIMIT_EXCEEDED", outcomeUnknown: false, retryable: false });
  });

  it("can be cancelled", async () => {
    const { client, producer } = await setUp();
    await producer.send("orders", { body: "first" });
    const controller = new AbortController();
    const batch = producer.sendBatch("orders", [{ body: "a" }, { body: "b" }], { signal: controller.signal });
    controller.abort();
    expect(codesOf(await failure(batch))).toEqual(["CANCELLED", "CANCELLED"]);
    await producer.flush();
    expect(await bodies(client, "orders")).toEqual(["first"]);
  });
});
