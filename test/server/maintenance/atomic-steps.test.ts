// Backups of a running server, taken while messages are on their way between its shards.
import { expect, it, onTestFinished, vi } from "vitest";
import { type Client, connect, type OutgoingMessage } from "../../../src/client/index.js";
import { ShardBackup } from "../../../src/engine/offline/backup-shard.js";
import { Definitions } from "../../../src/engine/shard/definitions.js";
import { Emitter } from "../../../src/engine/shard/outbox/emitter.js";
import { OutboxHold } from "../../../src/engine/shard/outbox/outbox-hold.js";
import { OutboxRelay } from "../../../src/engine/shard/outbox/outbox-relay.js";
import { backUpData } from "../../../src/server/maintenance/backup-data.js";
import { RemoteCluster } from "../../../src/server/maintenance/remote-cluster.js";
import { restoreTopic } from "../../../src/server/maintenance/restore-topic.js";
import { verifyData } from "../../../src/server/maintenance/verify-data.js";
import { startServer } from "../../../src/server/server.js";
import { all, backlog, bodies, quiet, range, SETTLED } from "../../client/harness.js";
import { readAll, SEGMENT_BYTES, useFolders, withServer } from "../disks/harness.js";

const folder = useFolders();
const PATIENT = { timeout: 60_000, interval: 10 };
const HOUR_MS = 3_600_000;
const group = { topic: "in", name: "stage" };
const inOutbox = async (client: Client) => (await client.admin.describeGroup(group)).status.outbox;

async function serve() {
  const data = folder();
  const server = await startServer({ data, shards: 3, segmentBytes: SEGMENT_BYTES });
  const client = connect(server.address);
  onTestFinished(async () => {
    vi.restoreAllMocks();
    await client.close({ timeoutMs: 0 });
    await server.close();
  });
  return { data, client, address: server.address };
}

it.each([
  { keys: "stay", isRebalanced: false },
  { keys: "have moved", isRebalanced: true },
])("cuts no step in two, where the keys $keys", { timeout: 120_000 }, async ({ isRebalanced }) => {
  const { data, client } = await serve();
  await client.admin.createTopic({ name: "in", queues: 3 });
  await client.admin.createTopic({ name: "out", queues: isRebalanced ? 1 : 3 });
  if (isRebalanced) await client.admin.rebalanceTopic({ name: "out", queues: 3 });
  await client.admin.createGroup(group);
  const inputs = range(120).map((number) => ({ body: String(number), queue: number % 3 }));
  await client.producer().sendBatch("in", inputs);
  const pipe = (from: Client, limit?: number) =>
    from.consume({ topic: "in", group: "stage", limit }, (message) => {
      for (const key of range(6))
        message.emit("out", { body: `${message.text()} ${key}`.padEnd(1000), orderKey: `key-${key}` });
    });

  // Steps complete between any two readings of the logs, and fill new segments.
  const { readTail } = ShardBackup.prototype;
  let readings = 0;
  vi.spyOn(ShardBackup.prototype, "readTail").mockImplementation(async function (this: ShardBackup) {
    if (++readings <= 6) await pipe(client, 12).closed;
    return readTail.call(this);
  });
  const backup = await backUpData(data, folder());
  expect((await verifyData(backup)).ok).toBe(true);

  await withServer(backup, async (restored) => {
    expect((await readAll(restored, "out")).messages).not.toEqual([]);
    pipe(restored);
    await expect.poll(() => backlog(restored, group), PATIENT).toEqual(SETTLED);
    await expect.poll(() => inOutbox(restored), PATIENT).toBe(0);
    const outputs = (await readAll(restored, "out")).messages.map((message) => message.text());
    expect([outputs.length, new Set(outputs).size]).toEqual([6 * inputs.length, 6 * inputs.length]);
  });
});

it.each([
  { window: "a window", idempotencyWindowMs: HOUR_MS, waited: ["keyed", "new key", "last"] },
  // Without a window, a key is still a duplicate within its own batch.
  { window: "no window", idempotencyWindowMs: 0, waited: ["keyed", "used key", "new key", "last", "next step"] },
])("restores what waited in an outbox, with $window", { timeout: 120_000 }, async (row) => {
  const { idempotencyWindowMs, waited } = row;
  const { data, client, address } = await serve();
  const { admin } = client;
  for (const name of ["in", "out"]) await admin.createTopic({ name, queues: 1, idempotencyWindowMs });
  const shardOf = async (topic: string) => (await admin.describeTopic(topic)).status.queues[0]!.shard;
  expect(await shardOf("in")).not.toBe(await shardOf("out"));
  for (const topic of ["in", "out"]) await admin.createGroup({ topic, name: "stage" });
  await client.producer().send("out", { body: "first", idempotencyKey: "used" });
  await client.consume({ topic: "out", group: "stage", limit: 1 }, () => {}).closed;
  const steps: OutgoingMessage[][] = [
    [{ body: "arrived" }],
    [
      { body: "keyed", orderKey: "k", tag: "t", properties: { p: "q" } },
      { body: "used key", idempotencyKey: "used" },
      { body: "new key", idempotencyKey: "new" },
      { body: "duplicate", idempotencyKey: "new" },
      { body: "timer", delayMs: HOUR_MS, lookupKeys: ["order-17"] },
      { body: "last" },
    ],
    [{ body: "next step", idempotencyKey: "new" }],
  ];
  client.consume({ topic: "in", group: "stage", concurrency: 3, ...quiet }, (message) => {
    for (const output of steps[Number(message.text())]!) message.emit("out", output);
  });

  // The first batch is stored but stays in the outbox. The others never leave.
  vi.spyOn(OutboxRelay.prototype as unknown as { finish(): void }, "finish").mockReturnValue();
  await client.producer().send("in", { body: "0" });
  await expect.poll(() => bodies(client, "out"), PATIENT).toEqual(["first", "arrived"]);
  vi.spyOn(OutboxHold.prototype, "over").mockReturnValue(new Promise(() => {}));
  const beforeMs = Date.now();
  await client.producer().send("in", { body: "1" });
  await expect.poll(() => inOutbox(client), PATIENT).toBe(7);
  await client.producer().send("in", { body: "2" });
  await expect.poll(() => inOutbox(client), PATIENT).toBe(8);
  // A send is answered once all before it in the log is written.
  await client.producer().send("in", { delayMs: HOUR_MS });
  const backup = await backUpData(data, folder());

  const remote = new RemoteCluster({ addresses: [address], timeoutMs: 60_000 });
  const result = await restoreTopic(remote, backup, "out", "copy").finally(() => remote.close());
  expect(result).toMatchObject({ messages: 2 + waited.length, delayed: 1 });
  const { messages } = await readAll(client, "copy");
  expect(messages.map((message) => message.text())).toEqual(["first", "arrived", ...waited]);
  expect(messages[2]).toMatchObject({ orderKey: "k", tag: "t", properties: { p: "q" } });
  expect(messages.find((message) => message.text() === "new key")).toMatchObject({ idempotencyKey: "new" });
  expect(await backlog(client, { topic: "copy", name: "stage" })).toEqual({ ...SETTLED, ready: 1 + waited.length });
  const [timer] = await all(admin.findMessages({ topic: "copy", lookupKey: "order-17", delayed: true }));
  expect(timer!.dueAt!.getTime() - HOUR_MS).toSatisfy((ms: number) => ms >= beforeMs && ms <= Date.now());
});

it.each(["before", "during"])(
  "restores what waited for queues that were added %s the backup, and that their shards had not logged",
  { timeout: 120_000 },
  async (when) => {
    const { data, client, address } = await serve();
    const { admin } = client;
    for (const name of ["in", "out"]) await admin.createTopic({ name, queues: 1 });
    await admin.createGroup(group);
    const queues = range(6);
    const { topic: define } = Definitions.prototype;
    vi.spyOn(Definitions.prototype, "topic").mockImplementation(function (this: Definitions, definition) {
      return definition.version > 1 && definition.settings!.name === "out"
        ? (undefined as never)
        : define.call(this, definition);
    });
    // Every message goes into the outbox, and stays there.
    vi.spyOn(Emitter.prototype as unknown as { mayStoreNow(): boolean }, "mayStoreNow").mockReturnValue(false);
    vi.spyOn(OutboxHold.prototype, "over").mockReturnValue(new Promise(() => {}));
    const growAndEmit = async () => {
      await admin.updateTopic({ name: "out", queues: queues.length });
      await client.producer().send("in", {});
      client.consume({ topic: "in", group: "stage", ...quiet }, (message) => {
        for (const queue of queues) message.emit("out", { body: `${queue}`, queue });
      });
      await expect.poll(() => inOutbox(client), PATIENT).toBe(queues.length);
    };
    const { hold } = ShardBackup.prototype;
    if (when === "before") await growAndEmit();
    else {
      vi.spyOn(ShardBackup.prototype, "hold").mockImplementationOnce(async function (this: ShardBackup) {
        await growAndEmit();
        return hold.call(this);
      });
    }
    const backup = await backUpData(data, folder());

    const remote = new RemoteCluster({ addresses: [address], timeoutMs: 60_000 });
    await restoreTopic(remote, backup, "out", "copy").finally(() => remote.close());
    const { messages } = await readAll(client, "copy");
    expect(messages.map((message) => [message.queue, Number(message.text())]).sort()).toEqual(
      queues.map((queue) => [queue, queue]),
    );
  },
);
