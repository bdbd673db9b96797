// Has the release write the archives that stored-data.test.ts opens. Run it once for each release, and keep them all:
//   node scripts/release.js && npx tsx test/system/stored-data/write.ts
import { execFileSync } from "node:child_process";
import { mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { Client, ConsumeOptions, Delivery } from "../../../src/client/index.js";
import {
  freePort,
  makeTemporaryDirectory,
  type RunningProcess,
  runGantry,
  spawnGantry,
} from "../../support/gantry-process.js";
import { RELEASE_COMMAND, releaseSdk } from "../../support/release.js";
import { all, CLUSTER_KEY, type Manifest, takeInventory, TOPICS } from "./inventory.js";

const DAY_MS = 86_400_000;
const BROKERS = ["a", "b", "c"];
const { connect, GiveUpError, RetryLaterError } = await releaseSdk();

async function gantry(...args: string[]): Promise<string> {
  const { code, stdout, stderr } = await runGantry(args, { command: RELEASE_COMMAND });
  if (code !== 0) throw new Error(stderr);
  return stdout.trim();
}

async function until(holds: () => Promise<boolean> | boolean): Promise<void> {
  for (let tries = 0; !(await holds()); tries++) {
    if (tries === 600) throw new Error(`Gave up waiting for ${holds}`);
    await sleep(100);
  }
}

/** The release's processes over one folder, which has a data directory for each. */
class Site {
  client!: Client;
  private token = "";
  private processes: RunningProcess[] = [];

  constructor(
    readonly root: string,
    readonly brokers: string[],
  ) {
    writeFileSync(join(root, "key"), CLUSTER_KEY, { mode: 0o600 });
  }

  async start(segmentSize = "16MiB"): Promise<void> {
    const address = `127.0.0.1:${await freePort()}`;
    const key = ["--cluster-key", join(this.root, "key")];
    const hosting = ["--segment-size", segmentSize];
    const run = async (name: string, listen: string, words: string[]) => {
      const place = ["--data", join(this.root, name), "--listen", listen, ...key];
      this.processes.push(spawnGantry([...words, ...place], { command: RELEASE_COMMAND }));
      await this.processes.at(-1)!.waitFor("stdout", /listening on/);
    };
    if (this.brokers.length === 0) await run("server", address, ["serve", ...hosting]);
    else await run("nameserver", address, ["nameserver"]);
    for (const name of this.brokers)
      await run(name, "127.0.0.1:0", ["broker", "--name", name, "--nameserver", address, ...hosting]);
    this.token ||= await gantry("token", "bootstrap", "--server", address, ...key);
    this.client = connect(address, { token: this.token });
    const replicas = Math.max(1, this.brokers.length);
    await until(async () => {
      const { shards } = await this.client.admin.describeCluster();
      return shards.every(
        ({ single, lagBytes, inSync }) =>
          single || (inSync.length === replicas && Object.keys(lagBytes).length === replicas - 1),
      );
    });
  }

  async stop(signal: NodeJS.Signals): Promise<void> {
    await this.client.close();
    for (const process of this.processes.splice(0)) await process.end(signal);
  }

  /** Ends as a crash does, so that what came since the last start is replayed. */
  async archive(name: string): Promise<void> {
    const manifest: Manifest = {
      writtenAtMs: Date.now(),
      token: this.token,
      inventory: await takeInventory(this.client),
    };
    await this.stop("SIGKILL");
    writeFileSync(join(this.root, "manifest.json"), JSON.stringify(manifest));
    const folder = join(import.meta.dirname, await gantry("--version"));
    mkdirSync(folder, { recursive: true });
    const without = ["key", "reserve", "lock*"].map((pattern) => `--exclude=${pattern}`);
    const owner = ["--owner=0", "--group=0", "--numeric-owner"];
    execFileSync("tar", ["-czf", join(folder, `${name}.tar.gz`), ...owner, ...without, "."], { cwd: this.root });
    rmSync(this.root, { recursive: true });
  }
}

/** Has the cleaner free a segment, and carry a message and a timer out of it. */
async function churn({ client, root, brokers }: Site): Promise<void> {
  const producer = client.producer();
  await client.admin.configureCluster({ replaceAfterMs: DAY_MS, rebalanceAfterMs: 0 });
  await client.admin.createTopic({ name: "carried", queues: 3, retentionMs: 0 });
  await client.admin.createTopic({ name: "filler", queues: 3 });
  await producer.send("carried", { body: "old", orderKey: "old" });
  await producer.send("carried", { body: "old timer", delayMs: 300 * DAY_MS });
  for (let count = 0; count < 30; count++) await producer.send("filler", { body: "x".repeat(20_000) });
  await client.admin.deleteTopic("filler");
  const shard = join(root, brokers[0] ?? "server", "shards", "0");
  await until(() => !readdirSync(shard).some((name) => /^0+\.log$/.test(name)));
}

async function writeGroups(client: Client, topic: string): Promise<void> {
  const { admin } = client;
  const consume = (options: Omit<ConsumeOptions, "topic">, handle: (message: Delivery) => void = () => undefined) =>
    client.consume({ topic, onError: () => undefined, ...options }, handle).closed;
  const fail = (message: Delivery) => {
    if (/^(dead|skipped) 0/.test(message.text())) throw new GiveUpError("no such card");
    if (message.text() === "retried 0") throw new RetryLaterError(DAY_MS / 24);
  };
  await admin.createGroup({ topic, name: "billing", tags: ["order"], maxAttempts: 7, backoffMs: [10, 20] });
  await consume({ group: "billing", limit: 5 }, fail);
  await admin.skipMessages({ topic, group: "billing", orderKey: "skipped" });
  await admin.createGroup({ topic, name: "mail", filter: "step = '0'", onDeadLetter: "continue", maxIdleMs: DAY_MS });
  await consume({ group: "mail", limit: 4 }, fail);
  await admin.pauseGroup({ topic, name: "mail" });
  await consume({ group: "caches", mode: "broadcast", member: "east", tags: ["order"], limit: 8 });
  await admin.createGroup({ topic, name: "moved", order: "queue" });
  await admin.seekGroup({ topic, name: "moved", to: "latest" });
  await admin.createGroup({ topic, name: "deleted" });
  await admin.deleteGroup({ topic, name: "deleted" });
}

async function writeTransactions(client: Client, topic: string): Promise<void> {
  const options = { transactionGroup: "checkout", firstCheckMs: 1000, checkIntervalMs: 1000, maxChecks: 1 };
  const producer = client.producer({ ...options, checkTransaction: () => "unknown" });
  await (await producer.prepare(topic, { body: "committed" })).commit();
  await (await producer.prepare(topic, { body: "rolled back" })).rollback();
  await producer.prepare(topic, { body: "parked" });
  await until(async () => (await all(client.admin.listTransactions({ topic, parkedOnly: true }))).length === 1);
  await producer.close();
}

async function writeEverything(client: Client, topic: string, dueAt: Date): Promise<void> {
  const { admin, access } = client;
  const producer = client.producer();
  // First in its epoch, so that the two have the same serial and fire together.
  await producer.send("carried", {
    body: `with ${topic}`,
    deliverAt: dueAt,
    orderKey: "old",
    lookupKeys: ["together"],
  });
  await admin.createTopic({ name: topic, queues: 3, retentionMs: 0, maxBytes: 2 ** 30 });
  for (const step of ["0", "1"]) {
    for (const orderKey of ["done", "dead", "retried", "skipped"]) {
      const body = `${orderKey} ${step}`;
      await producer.send(topic, {
        body,
        orderKey,
        tag: "order",
        lookupKeys: [body],
        properties: { step, city: "Zürich" },
      });
    }
  }
  await producer.send(topic, { body: Uint8Array.of(0, 255, 128) });
  await producer.send(topic, { body: "once", idempotencyKey: "once" });
  await producer.send(topic, { body: "keyed once", orderKey: "once", idempotencyKey: "keyed once" });
  await producer.send(topic, { body: "fired", delayMs: 50 });
  await producer.send(topic, { body: "pending", deliverAt: dueAt, idempotencyKey: "pending" });
  await producer.cancelDelayed(topic, (await producer.send(topic, { body: "cancelled", deliverAt: dueAt })).id);
  await writeTransactions(client, topic);
  await writeGroups(client, topic);

  const [purged, deleted] = [`${topic}-purged`, `${topic}-deleted`];
  for (const name of [purged, deleted]) {
    await admin.createTopic({ name, queues: 1, replication: "async" });
    await admin.createGroup({ topic: name, name: "late" });
    await producer.send(name, { body: "gone" });
  }
  await admin.purgeTopic(purged);
  await admin.deleteTopic(deleted);

  await access.createPrincipal({ name: topic, rules: [{ right: "send", topic }] });
  await access.setQuota({ name: topic, messagesPerSecond: 100 });
  await access.createAccessKey({ principal: topic, note: "a note" });
  await access.addCertificate({ principal: topic, certificateName: `${topic}.example.com` });
}

async function writeWhole(name: string, brokers: string[]): Promise<void> {
  const site = new Site(await makeTemporaryDirectory(), brokers);
  const dueAt = new Date(Date.now() + DAY_MS / 12);
  await site.start("64KiB");
  await churn(site);
  if (brokers.length > 0) {
    await site.client.admin.createTopic({ name: "single", queues: 1, routing: "single", broker: "b", retentionMs: 0 });
    await site.client.producer().send("single", { body: "one copy" });
  }
  for (const topic of TOPICS) {
    await site.stop("SIGTERM");
    if (brokers.length === 0 && topic === TOPICS[1]) {
      // A restore makes the offsets jump.
      const [data, backup] = [join(site.root, "server"), join(site.root, "backup")];
      await gantry("backup", "--data", data, "--to", backup);
      rmSync(data, { recursive: true });
      renameSync(backup, data);
    }
    await site.start();
    await writeEverything(site.client, topic, dueAt);
  }
  await site.archive(name);
}

/** One of two timers is lost to a flipped bit, and the damage stays. */
async function writeDamaged(): Promise<void> {
  const site = new Site(await makeTemporaryDirectory(), []);
  await site.start();
  const producer = site.client.producer();
  await site.client.admin.createTopic({ name: "reminders", queues: 1, retentionMs: 0 });
  for (const body of ["lost".repeat(5000), "filler".repeat(5000), "kept"])
    await producer.send("reminders", { body, ...(!body.startsWith("filler") && { delayMs: DAY_MS }) });
  await site.stop("SIGTERM");
  const shard = join(site.root, "server", "shards", "0");
  const path = join(
    shard,
    readdirSync(shard).find((name) => name.endsWith(".log"))!,
  );
  const bytes = readFileSync(path);
  bytes[bytes.indexOf("lostlost") + 10_000]! ^= 1;
  writeFileSync(path, bytes);
  await site.start();
  await all(site.client.admin.findMessages({ topic: "reminders", delayed: true }));
  await until(async () => (await site.client.admin.describeTopic("reminders")).status.delayed === 1);
  await site.archive("damaged");
}

await writeWhole("lone", []);
await writeWhole("cluster", BROKERS);
await writeDamaged();
