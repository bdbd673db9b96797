import fs from "node:fs/promises";
import { join } from "node:path";
import { afterAll, expect, it } from "vitest";
import { type Client, connect, GiveUpError, type Message, RetryLaterError } from "../../../src/client/index.js";
import { backUpCluster } from "../../../src/server/maintenance/backup-cluster.js";
import { RemoteCluster } from "../../../src/server/maintenance/remote-cluster.js";
import { restoreTopic } from "../../../src/server/maintenance/restore-topic.js";
import { startServer } from "../../../src/server/server.js";
import { runGantry } from "../../support/gantry-process.js";
import { LocalCluster } from "../../support/local-cluster.js";
import { collect } from "../security/harness.js";

const soon = { timeout: 60_000, interval: 20 };
const DUE = new Date(Date.now() + 86_400_000);
let cluster: LocalCluster;
let client: Client;
let original: Awaited<ReturnType<typeof picture>>;

const gantry = (...words: string[]) => runGantry([...words, "--server", cluster.address("a")], { cwd: cluster.root });
const content = (message: Message) => {
  const { queue, orderKey, tag, lookupKeys, properties, idempotencyKey } = message;
  return { queue, orderKey, tag, lookupKeys, properties, idempotencyKey, text: message.text() };
};

/** All that a restore is to keep. */
async function picture(topic: string) {
  const { admin } = client;
  const { status, ...settings } = await admin.describeTopic(topic);
  const messages = (await collect(client.read({ topic }))).sort((a, b) => a.queue - b.queue || a.offset - b.offset);
  const letters = await collect(admin.listDeadLetters({ topic, group: "billing" }));
  const timers = await collect(admin.findMessages({ topic, delayed: true }));
  return {
    settings: { ...settings, name: "" },
    groups: (await admin.listGroups({ topic })).map((group) => ({ ...group, topic: "" })),
    messages: messages.map(content),
    letters: letters.map(({ message, error, blocking }) => [message.text(), error, blocking]).sort(),
    timers: timers.map(({ message, dueAt }) => [message.text(), message.orderKey, dueAt]).sort(),
    delayed: status.delayed,
  };
}

async function drain(topic: string, group: string, count: number, member?: string) {
  const texts: string[] = [];
  const consumer = client.consume({ topic, group, member }, (message) => void texts.push(message.text()));
  await expect.poll(() => texts.length, soon).toBeGreaterThanOrEqual(count);
  await consumer.close();
  return texts;
}

async function unsettled(topic: string, name: string) {
  const { queues } = (await client.admin.describeGroup({ topic, name })).status;
  return queues.reduce((sum, one) => sum + one.ready + one.blocked + one.inFlight + one.retrying, 0);
}

it("backs up a topic with keys, timers, failures and dead letters", async () => {
  cluster = await LocalCluster.start();
  client = connect(cluster.nameServer.address);
  const { admin } = client;
  const topic = "orders";
  await admin.createTopic({ name: topic, queues: 2, idempotencyWindowMs: 1 });
  await admin.updateTopic({ name: topic, queues: 3 });
  await admin.createGroup({ topic, name: "billing", maxAttempts: 5 });
  await admin.createGroup({ topic, name: "audit", paused: true, tags: ["paid"] });
  await admin.createGroup({ topic, name: "caches", mode: "broadcast" });
  const producer = client.producer({ transactionGroup: "shop" });
  const send = (body: string, fields = {}) => producer.send(topic, { body, ...fields });
  for (const body of ["a1", "a2 dies", "a3", "a4"]) await send(body, { orderKey: "a" });
  for (const body of ["b1", "b2"])
    await send(body, { orderKey: "b", tag: "paid", lookupKeys: [body], properties: { n: body } });
  for (const body of ["c1 dies", "c2 waits", "c3"]) await send(body, { queue: 2 });
  for (const body of ["d1", "d2"]) await send(body, { idempotencyKey: "reused" });
  await send("fired", { delayMs: 1, ttlMs: 3_600_000 });
  await admin.updateTopic({ name: topic, idempotencyWindowMs: 3_600_000 });
  await send("later", { orderKey: "a", deliverAt: DUE });
  await send("also later", { deliverAt: DUE });
  await producer.prepare(topic, { body: "half" });
  await drain(topic, "caches", 12, "one");
  let calls = 0;
  const consumer = client.consume({ topic, group: "billing", onError() {} }, (message) => {
    calls++;
    if (message.text().endsWith("dies")) throw new GiveUpError("declined");
    if (message.text().endsWith("waits")) throw new RetryLaterError(3_600_000);
  });
  await expect.poll(() => calls, soon).toBe(10);
  await consumer.close();
  await send("new");
  original = await picture(topic);
  expect(original.letters).toHaveLength(2);
  expect((await gantry("backup", "--to", "backups")).code).toBe(0);
}, 120_000);

afterAll(async () => {
  await client.close();
  await cluster.close();
});

async function expectRestored(topic: string) {
  expect(await picture(topic)).toEqual(original);
  expect((await drain(topic, "billing", 2)).sort()).toEqual(["c2 waits", "new"]);
  expect(await unsettled(topic, "billing")).toBe(2);
  await client.admin.redriveDeadLetters({ topic, group: "billing", orderKey: "a" });
  expect(await drain(topic, "billing", 3)).toEqual(["a2 dies", "a3", "a4"]);
  expect(await drain(topic, "caches", 1, "one")).toEqual(["new"]);
}

it("refuses a name that exists, and undoes a deletion from the last backup that has the topic", async () => {
  expect((await gantry("restore", "--from", "backups", "--topic", "orders")).stderr).toContain("--as NAME");
  expect(await picture("orders")).toEqual(original);
  await client.admin.deleteTopic("orders");
  expect((await gantry("backup", "--to", "backups")).code).toBe(0);
  const { stdout, stderr } = await gantry("restore", "--from", "backups", "--topic", "orders");
  expect(stdout, stderr).toMatch(/13 messages, 2 delayed messages, 3 groups and 2 dead letters.*1 half message/s);
  await expectRestored("orders");
  const fired = (await collect(client.read({ topic: "orders" }))).find((message) => message.text() === "fired")!;
  expect(fired.ttlMs, "what is left of its time to live").toBeLessThan(3_600_000);
}, 120_000);

/** Makes one call that changes something, loses its answer, and stops. Resolves to true once nothing was left to do. */
async function restoreUpTo(call: number, as: string) {
  const remote = new RemoteCluster({ addresses: [cluster.address("b")], timeoutMs: 30_000 });
  const channel = remote.channel(remote.address);
  const unary = channel.unary.bind(channel);
  let calls = 0;
  channel.unary = async (method, request) => {
    const response = await unary(method, request);
    if (/^(Create|Send|Import|Update)/.test(method.name) && ++calls >= call) throw new Error("interrupted");
    return response;
  };
  try {
    await restoreTopic(remote, join(cluster.root, "backups"), "orders", as);
    return true;
  } catch (error) {
    if ((error as Error).message !== "interrupted") throw error;
    return false;
  } finally {
    remote.close();
  }
}

it("gives the same topic when it is interrupted again and again", async () => {
  let runs = 1;
  // The count starts again for the timers, since a run then skips the earlier calls.
  const marks = async () => (await client.admin.listGroups({ topic: "copy" })).map(({ name }) => name).join();
  for (; !(await restoreUpTo(runs, "copy")) && !(await marks()).includes("-timers"); runs++);
  for (let call = 1; !(await restoreUpTo(call, "copy")); call++);
  expect(runs).toBeGreaterThan(10);
  await expectRestored("copy");
}, 120_000);

it("hands a consumer that joins meanwhile only what was pending, and ignores a backup of the half-restored topic", async () => {
  const topic = "orders";
  await client.admin.deleteTopic(topic);
  await restoreUpTo(7, topic);
  expect((await gantry("backup", "--to", "backups")).code).toBe(0);
  const texts = drain(topic, "billing", 2);
  const members = async () => (await client.admin.describeGroup({ topic, name: "billing" })).status.members;
  await expect.poll(members, soon).toHaveLength(1);
  await restoreUpTo(Infinity, topic);
  expect((await texts).sort()).toEqual(["c2 waits", "new"]);
  expect(await unsettled(topic, "billing")).toBe(2);
}, 120_000);

it("stops if another producer has sent to the topic meanwhile", async () => {
  await restoreUpTo(3, "disturbed");
  await client.producer().send("disturbed", { body: "early", orderKey: "a" });
  await expect(restoreUpTo(Infinity, "disturbed")).rejects.toThrow("Another producer");
});

it("fills a topic that was defined again with its group, but has had no message", async () => {
  await client.admin.createTopic({ name: "defined", queues: 8 });
  await expect(restoreUpTo(Infinity, "defined")).rejects.toThrow("its queues differ");
  await client.admin.deleteTopic("defined");
  await client.admin.createTopic({ name: "defined", queues: 2 });
  await client.admin.createGroup({ topic: "defined", name: "billing" });
  await restoreUpTo(Infinity, "defined");
  await expectRestored("defined");
}, 120_000);

it("creates nothing from a damaged backup", async () => {
  const [first] = (await fs.readdir(join(cluster.root, "backups"))).sort();
  const damaged = join(cluster.root, "damaged");
  await fs.cp(join(cluster.root, "backups", first!), damaged, { recursive: true });
  for (const name of (await fs.readdir(damaged, { recursive: true })).filter((one) => one.endsWith(".log"))) {
    const bytes = await fs.readFile(join(damaged, name));
    if (bytes.includes("c2 waits")) bytes[bytes.indexOf("c2 waits")]!++;
    await fs.writeFile(join(damaged, name), bytes);
  }
  expect((await gantry("restore", "--from", "damaged", "--topic", "orders", "--as", "torn")).stderr).toContain(
    "is damaged",
  );
  await expect(client.admin.describeTopic("torn")).rejects.toMatchObject({ code: "TOPIC_NOT_FOUND" });
}, 120_000);

it("brings back what retention had left only for one group, from the backup of a data directory", async () => {
  const server = await startServer({ data: join(cluster.root, "lone") });
  const lone = connect(server.address);
  const topic = "old";
  try {
    await lone.admin.createTopic({ name: topic, queues: 1, retentionMs: 60_000 });
    for (const name of ["billing", "audit"]) await lone.admin.createGroup({ topic, name });
    const producer = lone.producer();
    for (const [body, orderKey] of [["done"], ["dies"], ["waits", "k"], ["done"], ["behind", "k"], ["done"]])
      await producer.send(topic, { body, orderKey });
    let calls = 0;
    const audit = lone.consume({ topic, group: "audit" }, () => void calls++);
    const billing = lone.consume({ topic, group: "billing", onError() {} }, (message) => {
      calls++;
      if (message.text() === "dies") throw new GiveUpError("declined");
      if (message.text() === "waits") throw new RetryLaterError(86_400_000);
    });
    await expect.poll(() => calls, soon).toBe(11);
    await Promise.all([audit.close(), billing.close()]);
    await server.advanceClock(7_200_000);
    await expect.poll(async () => (await lone.admin.describeTopic(topic)).status.queues[0]!.messages, soon).toBe(0);
    const copied = await runGantry(["backup", "--data", "lone", "--to", "monday"], { cwd: cluster.root });
    expect(copied.code).toBe(0);
  } finally {
    await lone.close();
    await server.close();
  }
  expect((await gantry("restore", "--from", "monday", "--topic", topic)).stderr).toBe("");
  expect((await picture(topic)).letters).toEqual([["dies", "declined", false]]);
  expect(await drain(topic, "billing", 2)).toEqual(["waits", "behind"]);
  expect(await unsettled(topic, "audit")).toBe(0);
}, 120_000);

it("moves a single topic off a drained broker, and counts a transaction that began with another topic", async () => {
  const { admin } = client;
  await admin.createTopic({ name: "local", routing: "single", broker: "c", queues: 1 });
  await admin.createTopic({ name: "first", queues: 1 });
  const producer = client.producer({ transactionGroup: "checkout", checkTransaction: () => "unknown" });
  await producer.send("local", { body: "kept" });
  await producer.prepareAll([{ topic: "first" }, { topic: "local" }]);
  await producer.close();
  const folder = join(cluster.root, "single");
  const remote = new RemoteCluster({ addresses: [cluster.nameServer.address], timeoutMs: 60_000 });
  try {
    await backUpCluster(remote, folder);
    await admin.deleteTopic("local");
    await admin.drainBroker("c");
    expect(await restoreTopic(remote, folder, "local")).toMatchObject({ messages: 1, undecided: 1 });
  } finally {
    remote.close();
  }
  expect((await admin.describeTopic("local")).broker).toMatch(/^[ab]$/);
}, 120_000);
