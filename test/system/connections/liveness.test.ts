// The intervals that count silence are moved by hand. Sockets, processes and lease deadlines are real.
import { once } from "node:events";
import { type AddressInfo, connect, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { afterEach, beforeEach, expect, it, onTestFinished, vi } from "vitest";
import { DEFAULTS } from "../../../src/common/model/limits.js";
import { backlog, clientOf, SETTLED, setUp } from "../../client/harness.js";
import { PROJECT_ROOT, RunningProcess } from "../../support/gantry-process.js";

const group = { topic: "t", name: "g" };

beforeEach(() => void vi.useFakeTimers({ toFake: ["setInterval", "clearInterval"] }));
afterEach(() => void vi.useRealTimers());

/** `between` gives the peers their chance to answer. */
async function tick(count: number, between: () => Promise<unknown>) {
  for (let done = 0; done < count; done++) {
    vi.advanceTimersByTime(DEFAULTS.heartbeatMs);
    await between();
  }
}

async function until(condition: () => Promise<boolean>) {
  while (!(await condition())) await sleep(20);
}

/** A consumer whose first handler blocks its event loop until it gets a line of input. */
async function blockedConsumer() {
  const server = await setUp({ shards: 1 });
  await server.admin.createGroup({ ...group, ackTimeoutMs: 300_000, backoffMs: [0] });
  await server.producer.send("t", { body: "first" });
  const script = `
    import { readSync, writeSync } from "node:fs";
    import { connect } from "gantrymq";
    connect("${server.address}").consume({ topic: "t", group: "g" }, (message) => {
      writeSync(1, message.text() + "." + message.attempt + "\\n");
      if (message.text() === "first") readSync(0, Buffer.alloc(1));
    });
  `;
  const consumer = new RunningProcess(process.execPath, ["--input-type=module", "-e", script], { cwd: PROJECT_ROOT });
  onTestFinished(async () => void (await consumer.end("SIGKILL")));
  await consumer.waitFor("stdout", /first/);
  const members = async () => (await server.admin.describeGroup(group)).status.members.length;
  await tick(12, members);
  return { ...server, consumer, members };
}

it("a consumer that is blocked for a minute keeps its lease, and gets nothing new until it is back", async () => {
  const { client, producer, consumer, members } = await blockedConsumer();
  await producer.send("t", { body: "second" });
  expect(await backlog(client, group)).toMatchObject({ inFlight: 1, ready: 1 });
  consumer.child.stdin.write("\n");
  await until(async () => (await backlog(client, group)).inFlight === 0);
  await tick(1, members);
  await consumer.waitFor("stdout", /second/);
  await expect.poll(() => backlog(client, group)).toEqual(SETTLED);
  expect(consumer).toMatchObject({ stdout: "first.1\nsecond.1\n", stderr: "" });
});

it("a blocked consumer is dropped once its lease has run out", async () => {
  const { client, advanceClock, members } = await blockedConsumer();
  expect(await members()).toBe(1);
  await advanceClock(300_000);
  await until(async () => (await backlog(client, group)).inFlight === 0);
  await tick(1, members);
  await until(async () => (await members()) === 0);
});

it("a blocked consumer that is killed is missed at once", async () => {
  const { client, consumer, members } = await blockedConsumer();
  await consumer.end("SIGKILL");
  await until(async () => (await members()) === 0);
  expect(await backlog(client, group)).toMatchObject({ inFlight: 0, ready: 1 });
});

it("a silent client's renewed leases last for the group's timeout, and not for its longest lease", async () => {
  const { address, admin, client, producer } = await setUp({ shards: 1 });
  await admin.createGroup({ ...group, ackTimeoutMs: 60_000 });
  await producer.send("t", { body: "first" });
  const script = `
    import { readSync, writeSync } from "node:fs";
    import { Consumer, createClient } from "gantrymq/v1";
    const pull = createClient(Consumer, "${address}").pull({ topic: "t", group: "g", renewLeases: true });
    for await (const { messages } of pull) if (messages.length > 0) writeSync(1, "first"), readSync(0, Buffer.alloc(1));
  `;
  const consumer = new RunningProcess(process.execPath, ["--input-type=module", "-e", script], { cwd: PROJECT_ROOT });
  onTestFinished(async () => void (await consumer.end("SIGKILL")));
  await consumer.waitFor("stdout", /first/);
  const members = async () => (await admin.describeGroup(group)).status.members.length;
  await tick(10, members);
  expect(await backlog(client, group)).toMatchObject({ inFlight: 1 });
  await tick(8, members);
  await expect.poll(() => backlog(client, group)).toMatchObject({ inFlight: 0, ready: 1 });
});

/** Forwards to `target`. Once it is slowed, replies pass only as `pass` lets them. */
async function slowLink(target: string) {
  let allowedBytes = Infinity;
  let flush = () => {};
  const link = { connections: 0, address: "", slow: () => void (allowedBytes = 0), pass };
  async function pass(bytes: number) {
    allowedBytes += bytes;
    flush();
    await until(async () => allowedBytes === 0 || allowedBytes === Infinity);
    await sleep(20);
  }
  const server = createServer((client) => {
    link.connections++;
    const upstream = connect(Number(target.split(":")[1]), "127.0.0.1");
    for (const socket of [client, upstream]) {
      socket.on("error", () => undefined).on("close", () => [client, upstream].map((each) => each.destroy()));
    }
    flush = () => {
      for (
        let bytes;
        allowedBytes > 0 && (bytes = upstream.read(Math.min(allowedBytes, upstream.readableLength || 1)));
      ) {
        allowedBytes -= bytes.length;
        client.write(bytes);
      }
    };
    client.pipe(upstream.on("readable", flush));
  }).listen(0, "127.0.0.1");
  onTestFinished(() => void server.close());
  await once(server, "listening");
  link.address = `127.0.0.1:${(server.address() as AddressInfo).port}`;
  return link;
}

it("a message that takes a minute to arrive breaks no stream of its connection", async () => {
  const { address, admin, producer } = await setUp({ shards: 1 });
  const link = await slowLink(address);
  const client = clientOf(link.address, { direct: false });
  const seen: unknown[] = [];
  const onError = (error: Error) => seen.push(error);
  await admin.createGroup({ ...group, ackTimeoutMs: 300_000 });
  await client.consume({ topic: "t", group: "g", onError }, ({ attempt }) => seen.push(attempt)).ready;
  await client.consume({ topic: "quiet", group: "g", onError }, () => undefined).ready;
  link.slow();
  await producer.send("t", { body: Buffer.alloc(4_000_000) });
  await tick(12, () => link.pass(300_000));
  expect(seen).toEqual([]);
  await link.pass(Infinity);
  await expect.poll(() => seen).toEqual([1]);
  expect(link.connections).toBe(1);
});

it("messages that take longer to arrive than their leases last are renewed on the way", async () => {
  const { address, admin, client: direct, producer, advanceClock } = await setUp({ shards: 1 });
  const link = await slowLink(address);
  const attempts: number[] = [];
  await admin.createGroup({ ...group, ackTimeoutMs: 60_000, backoffMs: [0] });
  const client = clientOf(link.address, { direct: false });
  await client.consume({ topic: "t", group: "g" }, ({ attempt }) => attempts.push(attempt)).ready;
  link.slow();
  await producer.sendBatch("t", Array(3).fill({ body: Buffer.alloc(4_000_000) }));
  for (let beat = 0; beat < 17; beat++) {
    await tick(1, () => link.pass(450_000));
    await advanceClock(DEFAULTS.heartbeatMs);
  }
  await link.pass(Infinity);
  await expect.poll(() => backlog(direct, group)).toEqual(SETTLED);
  expect(attempts).toEqual([1, 1, 1]);
});

it("a connection on which nothing comes back is replaced", async () => {
  const { address } = await setUp({ shards: 1 });
  const link = await slowLink(address);
  const producer = clientOf(link.address, { direct: false }).producer();
  await producer.send("t", {});
  link.slow();
  const sending = producer.send("t", {});
  await until(() => tick(1, () => sleep(20)).then(() => link.connections > 1));
  await link.pass(Infinity);
  await expect(sending).resolves.toHaveProperty("id");
});
