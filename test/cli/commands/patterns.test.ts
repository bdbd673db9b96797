import { expect, it } from "vitest";
import { startHarness } from "../harness.js";

const { producer, run, text, json } = await startHarness();

it("consumes a pattern, and answers a request in it", async () => {
  await producer.send("refunds", { body: "plain" });
  const asking = text("request quotes.eu sku-1 -H region=eu --wait 5m");
  const got = await json("consume quotes.*,refunds --group prices --count 2");
  expect(got.map(({ topic }) => topic).sort()).toEqual(["quotes.eu", "refunds"]);
  const { id } = got.find(({ replyBy }) => replyBy);
  expect(await text(`reply quotes.eu ${id} 9.99`)).toBe(`Replied to ${id}.\n`);
  expect(await asking).toBe("9.99\n");
  expect(await run("consume quotes.*")).toMatchObject({ code: 2, stderr: expect.stringContaining("need --group") });
});

it("finds and cancels timers by key", async () => {
  await producer.send("timeouts", { lookupKeys: ["order-17"], delayMs: 3_600_000 });
  expect(await json("find timeouts --lookup-key order-17 --delayed")).toMatchObject([{ state: "delayed" }]);
  expect(await text("cancel timeouts --lookup-key order-17 --yes")).toBe("Cancelled 1 delayed message.\n");
  expect((await run("cancel timeouts --lookup-key order-17 --yes")).code).toBe(1);
});
