// The intervals that count silence are moved by hand. Sockets and lease deadlines are real.
import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { afterEach, beforeEach, expect, it, onTestFinished, vi } from "vitest";
import { DEFAULTS } from "../../../src/common/model/limits.js";
import { backlog, setUp } from "../../client/harness.js";
import { freePort } from "../../support/gantry-process.js";
import { RawClient } from "./raw-client.js";

const group = { topic: "t", name: "workers" };
const PUSH = { autoRenew: true, invisibleDuration: undefined };
/** Longer than the gateway waits before it takes a closed Telemetry stream for a lost client. */
const PAST_GRACE_MS = 600;

beforeEach(() => void vi.useFakeTimers({ toFake: ["setInterval", "clearInterval"] }));
afterEach(() => void vi.useRealTimers());

/** Forwards to `target`. While it is frozen, the client behind it answers nothing, as if its event loop were blocked. */
async function freezableLink(target: string) {
  const pairs: [Socket, Socket][] = [];
  const server = createServer((client) => {
    const upstream = connect(Number(target.split(":")[1]), "127.0.0.1");
    for (const socket of [client, upstream]) {
      socket.on("error", () => undefined).on("close", () => [client, upstream].map((each) => each.destroy()));
    }
    client.pipe(upstream).pipe(client);
    pairs.push([client, upstream]);
  }).listen(0, "127.0.0.1");
  onTestFinished(() => void server.close());
  await once(server, "listening");
  return {
    address: `127.0.0.1:${(server.address() as AddressInfo).port}`,
    freeze: () => pairs.forEach(([client, upstream]) => client.unpipe(upstream)),
    thaw: () => pairs.forEach(([client, upstream]) => client.pipe(upstream)),
    cut: () => pairs.forEach(([client]) => client.destroy()),
    isOpen: () => pairs.some(([, upstream]) => !upstream.destroyed),
  };
}

/** A consumer that holds one message, has a poll open for the next, and has been silent for a minute. */
async function silentConsumer(kind: object, pollsAgain = false) {
  const rocketmq = `127.0.0.1:${await freePort()}`;
  const server = await setUp({ shards: 1, rocketmq });
  await server.admin.createGroup({ ...group, maxLeaseMs: 600_000, backoffMs: [0] });
  await server.producer.send("t", { body: "first" });
  const link = await freezableLink(rocketmq);
  const raw = new RawClient(link.address);
  onTestFinished(() => raw.close());
  await raw.telemetry({ clientType: "PUSH_CONSUMER", subscription: { group: { name: "workers" } } });
  const { messages } = await raw.receive("t", kind);
  const nextPoll = pollsAgain ? raw.receive("t", kind) : undefined;
  // A call that is answered shows that the poll before it has arrived.
  await raw.call("Heartbeat", {});
  link.freeze();
  const tick = async (count: number) => {
    for (let done = 0; done < count; done++) {
      vi.advanceTimersByTime(DEFAULTS.heartbeatMs);
      await backlog(server.client, group);
    }
  };
  await tick(12);
  await sleep(PAST_GRACE_MS);
  const until = async (inFlight: number) => {
    while ((await backlog(server.client, group)).inFlight !== inFlight) await sleep(20);
  };
  return { ...server, link, raw, messages, nextPoll, tick, until };
}

it.each([
  ["push", PUSH],
  ["simple", {}],
])("a silent %s consumer keeps its lease, and can acknowledge when it is back", async (_, kind) => {
  const { client, link, raw, messages } = await silentConsumer(kind);
  expect(await backlog(client, group)).toMatchObject({ inFlight: 1, ready: 0 });
  link.thaw();
  expect((await raw.ack(...messages)).status.code).toBe("OK");
  expect(await backlog(client, group)).toMatchObject({ inFlight: 0, ready: 0 });
});

it("a silent consumer's open poll is given no message", async () => {
  const { client, producer, nextPoll } = await silentConsumer(PUSH, true);
  await producer.send("t", { body: "second" });
  expect((await nextPoll!).messages).toEqual([]);
  while ((await backlog(client, group)).inFlight > 1) await sleep(20);
  expect(await backlog(client, group)).toMatchObject({ inFlight: 1, ready: 1 });
});

it("a silent consumer is dropped once its lease has run out", async () => {
  const { link, advanceClock, tick, until } = await silentConsumer(PUSH);
  expect(link.isOpen()).toBe(true);
  await advanceClock(600_000);
  await until(0);
  while (link.isOpen()) await tick(1);
});

it("a silent push consumer whose connection breaks loses its lease at once", async () => {
  const { client, link, until } = await silentConsumer(PUSH);
  link.cut();
  await until(0);
  expect(await backlog(client, group)).toMatchObject({ ready: 1 });
});
