import { expect, it } from "vitest";
import { startHarness } from "../harness.js";

const { admin, producer, run, succeed, text, json, stored } = await startHarness();
const bodies = async (topic: string) => (await stored(topic)).map((message) => message.text()).sort();

it("prepares a file of messages for several topics as one transaction, or none of them", async () => {
  const prepare = "transaction prepare --transaction-group checkout";
  const lines =
    '\ufeff{"topic":"orders","body":"placed"}\r\n\r\n{"Topic":"timeouts","body":"unpaid?","delayMs":3600000}\r\n';
  const bad = await run(prepare, { input: `${lines}{"body":"lost"}\n` });
  expect(bad).toMatchObject({ code: 1, stderr: expect.stringMatching(/line 4 .*"topic".*Nothing was prepared/s) });
  const [{ id }] = await json(prepare, { input: lines });
  expect(await text("transaction list")).toContain("orders, timeouts (2 messages)");
  await succeed(`transaction commit ${id}`);
  expect([await bodies("orders"), (await admin.describeTopic("timeouts")).status.delayed]).toEqual([["placed"], 1]);
});

it("emits a copy of each message that it acknowledges", async () => {
  await producer.sendBatch(
    "source",
    ["a", "b", "c"].map((body) => ({ body, orderKey: body, tag: "t" })),
  );
  await succeed("consume source --group mover --emit copies --count 3");
  expect(await bodies("copies")).toEqual(["a", "b", "c"]);
  expect((await stored("copies"))[0]).toMatchObject({ tag: "t" });
  expect(await text("group describe mover --topic source")).toMatch(/Emitted .* 3/);
  expect((await run("consume source --emit copies")).code).toBe(2);
});
