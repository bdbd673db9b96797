import { randomBytes } from "node:crypto";
import { open, readdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { afterAll, afterEach, beforeAll, expect, it, vi } from "vitest";
import { type Client, connect } from "../../../src/client/index.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { backUpCluster } from "../../../src/server/maintenance/backup-cluster.js";
import { readCatalog } from "../../../src/server/maintenance/backup-folder.js";
import { BackupReader } from "../../../src/server/maintenance/backup-reader.js";
import { RemoteCluster } from "../../../src/server/maintenance/remote-cluster.js";
import { startBroker, startNameServer, startNode } from "../../../src/server/node/start-node.js";
import { backlog, SETTLED } from "../../client/harness.js";
import { makeTemporaryDirectory, runGantry, spawnGantry } from "../../support/gantry-process.js";
import { LocalCluster } from "../../support/local-cluster.js";
import { Clients, collect, writeClusterKey } from "../security/harness.js";

const base = { disk: nodeDisk, clock: systemClock, segmentBytes: 256 * 1024 };
const soon = { timeout: 60_000, interval: 20 };
const opened: { close(): Promise<void> }[] = [];
const keep = <Thing extends (typeof opened)[0]>(thing: Thing) => (opened.push(thing), thing);
let root: string;

beforeAll(async () => void (root = await makeTemporaryDirectory()));
afterEach(async () => void (await Promise.all(opened.splice(0).map((thing) => thing.close()))));
afterAll(() => rm(root, { recursive: true }));

async function gantry(...words: string[]) {
  const { code, stdout, stderr } = await runGantry([...words, "--json"], { cwd: root });
  expect(code, stderr).toBe(0);
  return JSON.parse(stdout);
}

async function fill(client: Client, topic: string, count: number) {
  const producer = client.producer();
  const ids: string[] = [];
  while (ids.length < count) {
    const sends = Array.from({ length: 20 }, () => producer.send(topic, { body: randomBytes(5000) }));
    ids.push(...(await Promise.all(sends)).map(({ id }) => id));
  }
  return ids;
}

const idsIn = async (client: Client, topic: string) =>
  (await collect(client.read({ topic }))).map(({ id }) => id).sort();

it("backs a cluster up, copies only what is new, survives a kill, and restores a cluster that runs beside it", async () => {
  const cluster = keep(await LocalCluster.start(undefined, { segmentBytes: base.segmentBytes }));
  const client = keep(connect(cluster.nameServer.address));
  await client.admin.createTopic({ name: "orders" });
  await client.admin.createTopic({ name: "local", routing: "single", broker: "b" });
  const [orders, local] = [await fill(client, "orders", 600), await fill(client, "local", 20)];
  const words = ["backup", "--server", cluster.address("a"), "--to", "all"];
  const first = await gantry(...words);
  expect(first.copiedBytes).toBeGreaterThan(3_000_000);

  const killed = spawnGantry(words, { cwd: root });
  await expect.poll(() => readdir(join(root, "all")), { ...soon, interval: 1 }).toContain("unfinished");
  killed.signal("SIGKILL");
  await killed.exited;
  expect((await gantry("verify", "--data", first.data)).ok).toBe(true);

  orders.push(...(await fill(client, "orders", 20)));
  const second = await gantry(...words);
  expect(second.copiedBytes).toBeLessThan(150_000);
  expect((await gantry("verify", "--data", first.data)).shards).toEqual(first.shards);
  const lost = await client.producer().send("orders", { body: "lost", queue: 0 });

  // Each node by itself, as on a machine of its own.
  await gantry("restore", "--from", "all", "--to", "ns", "--nameserver");
  const nameServer = keep(await startNameServer({ ...base, data: join(root, "ns") }));
  for (const name of ["a", "b", "c"]) {
    await gantry("restore", "--from", "all", "--to", name, "--broker", name);
    keep(await startBroker({ ...base, name, data: join(root, name), nameServers: [nameServer.address] }));
  }
  const restored = keep(connect(nameServer.address));
  const inSync = async () => (await restored.admin.describeCluster()).shards.map(({ inSync }) => inSync.length);
  await expect.poll(inSync, soon).toEqual([3, 3, 3, 1]);
  expect(await idsIn(restored, "orders")).toEqual(orders.sort());
  expect(await idsIn(restored, "local")).toEqual(local.sort());
  expect((await restored.producer().send("orders", { queue: 0 })).offset).toBeGreaterThan(lost.offset!);
  expect(await idsIn(client, "orders")).toEqual([...orders, lost.id].sort());
  const third = await gantry("backup", "--server", nameServer.address, "--to", "all");
  expect(third).toMatchObject({ base: second.data, copiedBytes: expect.toSatisfy((bytes) => bytes < 50_000) });
  expect((await runGantry(["restore", "--from", "all", "--to", "a"], { cwd: root })).stderr).toContain("not empty");
}, 120_000);

it("needs the cluster key, skips what it has after segments were removed, and does not pass damage on", async () => {
  const clusterKey = await writeClusterKey(root);
  const node = keep(await startNode({ ...base, clusterKey, data: join(root, "lone") }));
  const clients = keep(new Clients(node.address));
  const { token } = await clients.principal("ops", { right: "admin", cluster: true });
  const words = ["backup", "--server", node.address, "--to", "lone-backups"];
  expect((await runGantry(words, { cwd: root, env: { GANTRY_TOKEN: token } })).stderr).toContain("--cluster-key");
  words.push("--cluster-key", clusterKey);
  const kept = await fill(clients.root, "kept", 600);
  await gantry(...words);

  await fill(clients.root, "gone", 400);
  await clients.root.admin.deleteTopic("gone");
  const files = () => readdir(join(root, "lone/shards/0"));
  await expect.poll(async () => (await files()).some((name) => name.endsWith(".removed")), soon).toBe(true);
  kept.push(...(await fill(clients.root, "kept", 20)));
  const second = await gantry(...words);
  expect(second.copiedBytes).toBeLessThan(2_800_000);

  const segment = await open(join(second.data, "shards/0/0000000000000000.log"), "r+");
  await segment.write("rot", 50_000);
  await segment.close();
  expect((await gantry(...words)).ok).toBe(true);
  expect((await gantry("restore", "--from", "lone-backups", "--to", "again")).nodes).toMatchObject([{ role: "serve" }]);
  const again = keep(await startNode({ ...base, clusterKey, data: join(root, "again") }));
  expect(await idsIn(keep(connect(again.address, { token })), "kept")).toEqual(kept.sort());
}, 120_000);

it("keeps a timer whose segment is cleaned while the last step transfers a snapshot", async () => {
  let afterSnapshotRead: (() => Promise<void>) | undefined;
  const disk: typeof nodeDisk = {
    ...nodeDisk,
    async open(path, mode) {
      const file = await nodeDisk.open(path, mode);
      if (!afterSnapshotRead || !path.endsWith(".snapshot")) return file;
      const [close, then] = [file.close.bind(file), afterSnapshotRead];
      afterSnapshotRead = undefined;
      return Object.assign(file, { close: () => close().then(then) });
    },
  };
  const data = join(root, "cleaned");
  const first = keep(await startNode({ ...base, data }));
  const client = keep(connect(first.address));
  await fill(client, "going", 100);
  await client.producer().send("kept", { body: "later", delayMs: 3_600_000 });
  await fill(client, "going", 100);
  await fill(client, "kept", 100);
  // A clean stop leaves a snapshot at the end of the log.
  await first.close();
  const { address } = keep(await startNode({ ...base, disk, data, listen: first.address }));
  const clean = async () => {
    await client.admin.deleteTopic("going");
    const segments = async () => (await readdir(join(data, "shards/0"))).filter((name) => name.endsWith(".log")).length;
    await expect.poll(segments, soon).toBeLessThanOrEqual(4);
  };
  const remote = new RemoteCluster({ addresses: [address], timeoutMs: 30_000 });
  const stream = remote.stream.bind(remote);
  let ranges = 0;
  remote.stream = async function* (address, method, request) {
    if (request.what?.case === "range" && ++ranges === 2) {
      // As if the leader had removed these bytes.
      afterSnapshotRead = clean;
      return;
    }
    yield* stream(address, method, request);
    if (ranges === 1) await client.producer().send("other", {});
  };
  const { findings } = await backUpCluster(remote, join(root, "cleaned-backups")).finally(() => remote.close());
  expect(findings).toEqual([]);
  expect(await client.admin.listTopics()).toMatchObject([{ name: "kept" }, { name: "other" }]);
  const words = ["--from", "cleaned-backups", "--topic", "kept", "--as", "back", "--server", address];
  expect(await gantry("restore", ...words)).toMatchObject({ messages: 100, delayed: 1 });
}, 120_000);

it("cuts no atomic step in two, however far apart the shards answer", async () => {
  const cluster = keep(await LocalCluster.start());
  const client = keep(connect(cluster.nameServer.address));
  for (const name of ["in", "out"]) await client.admin.createTopic({ name, queues: 3 });
  const inputs = Array.from({ length: 1500 }, (_, number) => String(number));
  await client.producer().sendBatch(
    "in",
    inputs.map((body) => ({ body })),
  );
  const pipe = (from: Client, pauseMs: number) =>
    from.consume({ topic: "in", group: "stage", concurrency: 6 }, async (message) => {
      if (pauseMs > 0) await sleep(pauseMs);
      for (const queue of [0, 1, 2]) message.emit("out", { body: `${message.text()} ${queue}`, queue });
    });
  const consumer = pipe(client, 20);
  await expect.poll(() => idsIn(client, "out"), soon).not.toEqual([]);

  const remote = new RemoteCluster({ addresses: [cluster.nameServer.address], timeoutMs: 60_000 });
  const channel = remote.channel.bind(remote);
  remote.channel = (address) =>
    new Proxy(channel(address), {
      get: (real, name: "unary") =>
        name === "unary"
          ? (...call: Parameters<typeof real.unary>) =>
              sleep(100 * (call[1] as { shard: number }).shard).then(() => real.unary(...call))
          : (real[name] as () => void).bind(real),
    });
  await backUpCluster(remote, join(root, "steps")).finally(() => remote.close());
  await consumer.close();

  await gantry("restore", "--from", "steps", "--to", "piped");
  const nameServer = keep(await startNameServer({ ...base, data: join(root, "piped/nameserver") }));
  for (const name of ["a", "b", "c"]) {
    const data = join(root, `piped/broker-${name}`);
    keep(await startBroker({ ...base, name, data, nameServers: [nameServer.address] }));
  }
  const restored = keep(connect(nameServer.address));
  pipe(restored, 0);
  const group = { topic: "in", name: "stage" };
  await expect.poll(() => backlog(restored, group), soon).toEqual(SETTLED);
  await expect.poll(async () => (await restored.admin.describeGroup(group)).status.outbox, soon).toBe(0);
  const outputs = (await collect(restored.read({ topic: "out" }))).map((message) => message.text());
  expect([outputs.length, new Set(outputs).size]).toEqual([3 * inputs.length, 3 * inputs.length]);
}, 120_000);

it.each([
  { how: "once", changes: 1 },
  { how: "at every try", changes: Infinity },
])(
  "has the metadata for all that its shards hold, if queues are added $how meanwhile",
  async ({ changes }) => {
    const server = keep(await startNode({ ...base, data: join(root, `growing-${changes}`), shards: 2 }));
    const { admin } = keep(connect(server.address));
    let queues = 1;
    await admin.createTopic({ name: "orders", queues });
    const { cut } = BackupReader.prototype;
    const spy = vi.spyOn(BackupReader.prototype, "cut").mockImplementation(async function (this: BackupReader, ids) {
      if (queues <= changes) await admin.updateTopic({ name: "orders", queues: ++queues });
      return cut.call(this, ids);
    });
    const remote = new RemoteCluster({ addresses: [server.address], timeoutMs: 60_000 });
    const { data } = await backUpCluster(remote, join(root, `grown-${changes}`)).finally(() => {
      spy.mockRestore();
      remote.close();
    });
    expect((await readCatalog(data))!.topics.get("orders")!.queueShards).toHaveLength(queues);
  },
  120_000,
);
