import { expect, it, onTestFinished } from "vitest";
import { startNode } from "../../src/server/node/start-node.js";
import { AdjustableClock } from "../../src/common/util/adjustable-clock.js";
import { systemClock } from "../../src/common/util/clock.js";
import { nodeDisk } from "../../src/engine/log/disk/node-disk.js";
import { temporaryDirectory } from "../server/grpc/harness.js";
import { backlog, bodies, clientOf, gate, range, SETTLED, setUp } from "./harness.js";

const HOUR_MS = 3_600_000;
const group = { topic: "t", name: "g" };
const joining = { topic: "t", group: "g" };

it.each([false, true])(
  "a group from the latest that comes before its topic misses nothing (restart: %s)",
  async (restart) => {
    const server = await setUp();
    const first = server.client.consume({ ...joining, from: "latest" }, () => undefined);
    await first.ready;
    await first.close();
    await Promise.all(range(16).map((index) => server.producer.send("t", { body: `${index}` })));
    if (restart) await server.restart();
    const seen: number[] = [];
    server.client.consume({ ...joining, from: "latest" }, (message) => seen.push(Number(message.text())));
    await expect.poll(() => seen.toSorted((a, b) => a - b)).toEqual(range(16));
  },
);

it.each([HOUR_MS, -HOUR_MS])("delays and leases keep to a broker whose clock is off by %i ms", async (skewMs) => {
  const clock = new AdjustableClock({
    monotonicMs: () => systemClock.monotonicMs(),
    wallMs: () => systemClock.wallMs() + skewMs,
    after: (delayMs, action) => systemClock.after(delayMs, action),
  });
  const node = await startNode({ data: await temporaryDirectory(), disk: nodeDisk, clock });
  onTestFinished(() => node.close());
  const client = clientOf(node.address);
  const producer = client.producer();
  await producer.send("t", { body: "delayed", delayMs: HOUR_MS / 2, orderKey: "k" });
  clock.advance(HOUR_MS / 4);
  await producer.send("t", { body: "plain", orderKey: "k" });
  expect(await bodies(client, "t")).toEqual(["plain"]);
  clock.advance(HOUR_MS / 4);

  const seen: unknown[] = [];
  const onError = (error: Error) => seen.push(error);
  client.consume({ ...joining, onError }, (message) => seen.push([message.text(), message.attempt]));
  await expect
    .poll(() => seen)
    .toEqual([
      ["plain", 1],
      ["delayed", 1],
    ]);
  await expect.poll(() => backlog(client, group)).toEqual(SETTLED);
});

it("a consumer that goes just as a message arrives costs it no attempt and no wait", async () => {
  const { admin, client, producer } = await setUp();
  await admin.createGroup({ ...group, ackTimeoutMs: 600_000, maxAttempts: 1 });
  const never = gate().opened;
  for (const index of range(8)) {
    const leaver = client.consume(joining, () => never);
    await leaver.ready;
    // Before, during and after the message's way to the disk.
    const sent = producer.send("t", { body: `${index}` });
    await (index < 7 ? new Promise((resolve) => setTimeout(resolve, index)) : sent);
    await Promise.all([leaver.close({ timeoutMs: 0 }), sent]);
    const attempts: number[] = [];
    const next = client.consume(joining, (message) => attempts.push(message.attempt));
    await expect.poll(() => attempts, { interval: 5 }).toEqual([1]);
    await next.close();
  }
  expect(await backlog(client, group)).toEqual(SETTLED);
});
