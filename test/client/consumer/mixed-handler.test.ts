import { setImmediate as turn } from "node:timers/promises";
import { expect, it } from "vitest";
import { backlog, quiet, random, range, SETTLED, setUp } from "../harness.js";

it.each([1, 8])("keeps order when a handler returns, waits and throws by turns, %i at once", async (concurrency) => {
  const { client, admin, producer } = await setUp();
  const group = { topic: "orders", name: "billing" };
  await admin.createTopic({ name: "orders", queues: 2 });
  await admin.createGroup({ ...group, backoffMs: [1] });
  await Promise.all(range(3000).map((n) => producer.send("orders", { body: `${n}`, orderKey: `${n % 10}` })));
  const next = random(concurrency);
  const done: number[][] = range(10).map(() => []);
  client.consume({ topic: "orders", group: "billing", concurrency, ...quiet }, (message) => {
    const finish = () => void done[Number(message.orderKey)]!.push(Number(message.text()));
    const draw = next();
    if (draw < 0.002 && message.attempt === 1) throw new Error("Not now");
    return draw < 0.02 ? turn().then(finish) : finish();
  });
  await expect.poll(() => backlog(client, group)).toEqual(SETTLED);
  expect(done).toEqual(range(10).map((key) => range(300).map((n) => 10 * n + key)));
});
