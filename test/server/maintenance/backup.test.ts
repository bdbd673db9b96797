import fs from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { backUpData } from "../../../src/server/maintenance/backup-data.js";
import { repairData } from "../../../src/server/maintenance/repair-data.js";
import { verifyData } from "../../../src/server/maintenance/verify-data.js";
import { connect } from "../../../src/client/index.js";
import { runGantry, ServeProcess } from "../../support/gantry-process.js";
import { LocalCluster } from "../../support/local-cluster.js";
import { body, damageText, filesIn, readAll, useFolders, withServer } from "../disks/harness.js";

const folder = useFolders();

test("a busy server's backup holds all that was acknowledged, and each restore gives out new offsets and ids", async () => {
  const server = await ServeProcess.start({ args: ["--segment-size", "64KiB", "--shards", "2"] });
  onTestFinished(() => server.dispose());
  const client = connect(server.address);
  const producer = client.producer();
  await client.admin.createTopic({ name: "orders", queues: 2 });
  await client.admin.createTopic({ name: "churn", queues: 2, maxBytes: 100_000 });
  await client.admin.createGroup({ topic: "orders", name: "billing", maxAttempts: 7 });
  const receipts = [];
  let running = true;
  const load = (async () => {
    while (running && receipts.length < 5000) {
      const [receipt] = await Promise.all([
        producer.send("orders", { body: body("m", 200) }),
        producer.send("churn", { body: body("", 8000) }),
      ]);
      receipts.push(receipt);
    }
  })();
  await expect
    .poll(() => fs.readdirSync(join(server.data, "shards/0")).some((name) => name.endsWith(".removed")))
    .toBe(true);
  for (let count = 0; count < 3; count++)
    expect((await verifyData(await backUpData(server.data, folder()))).ok).toBe(true);
  const acknowledged = receipts.map(({ id }) => id);
  const backup = join(folder(), "new");
  const result = await runGantry(["backup", "--data", server.data, "--to", backup]);
  expect(result).toMatchObject({ code: 0, stdout: expect.stringContaining("Backed up to") });
  running = false;
  await load;
  receipts.push(await producer.send("orders", { body: "too late" }));
  await client.close();
  await server.kill();
  expect(filesIn(backup).filter((name) => (fs.statSync(join(backup, name)).mode & 0o77) !== 0)).toEqual([]);

  for (let restores = 0; restores < 2; restores++) {
    await withServer(folder(backup), async (restored) => {
      const { messages, gaps } = await readAll(restored);
      expect(messages.map(({ id }) => id)).toEqual(expect.arrayContaining(acknowledged));
      expect(gaps.map(({ error }) => error.code)).toEqual(["OFFSETS_JUMPED", "OFFSETS_JUMPED"]);
      expect(await restored.admin.listGroups({ topic: "orders" })).toMatchObject([{ name: "billing", maxAttempts: 7 }]);
      const next = await restored.producer().send("orders", { body: "next", queue: 0 });
      expect(
        receipts.filter(({ id, queue, offset }) => id === next.id || (queue === 0 && offset >= next.offset)),
      ).toEqual([]);
      receipts.push(next);
      // Epochs follow the clock's seconds.
      const epoch = parseInt(next.id.slice(4, 12), 16);
      await expect.poll(() => (Date.now() - Date.UTC(2026, 0, 1)) / 1000).toBeGreaterThan(epoch);
    });
  }
});

test("a backup goes only to an empty folder outside the data, and an unfinished one is refused", async () => {
  const data = folder();
  await withServer(data, (client) => client.producer().send("orders", { body: "m" }));
  await expect(backUpData(data, join(data, "copy"))).rejects.toThrow(/lies in the data directory/);
  await expect(backUpData(folder(), folder())).rejects.toThrow(/no Gantry data/);
  const backup = await backUpData(data, folder());
  await expect(backUpData(data, backup)).rejects.toThrow(/not empty/);
  fs.writeFileSync(join(backup, "unfinished-backup"), "");
  await expect(withServer(backup, readAll)).rejects.toThrow(/not finished/);
});

test("a restored replica catches up, and a cluster restored as a whole waits for a forced leader and jumps", async () => {
  const cluster = await LocalCluster.start(["a", "b"]);
  onTestFinished(() => cluster.close());
  const client = connect(cluster.nameServer.address);
  onTestFinished(() => client.close());
  const send = (text: string) => client.producer().send("orders", { body: text });
  const texts = async () => (await readAll(client)).messages.map((one) => one.text());
  await client.admin.createTopic({ name: "orders", queues: 1 });
  await send("before");
  const backups = new Map<string, string>();
  for (const name of ["a", "b", "nameserver"]) backups.set(name, await backUpData(join(cluster.root, name), folder()));
  const restore = (name: string) => {
    fs.rmSync(join(cluster.root, name), { recursive: true });
    fs.cpSync(backups.get(name)!, join(cluster.root, name), { recursive: true });
  };
  await send("after");
  await cluster.brokers.get("b")!.close();
  restore("b");
  await cluster.startBroker("b");
  expect(await send("later")).toMatchObject({ offset: 2 });
  expect(await texts()).toEqual(["before", "after", "later"]);

  await Promise.all([cluster.nameServer, ...cluster.brokers.values()].map((node) => node.close()));
  for (const name of backups.keys()) restore(name);
  await cluster.startNameServer();
  for (const name of ["a", "b"]) await cluster.startBroker(name);
  for (const { id } of (await cluster.status()).shards) {
    const force = () =>
      runGantry(["cluster", "force-leader", String(id), "--yes", "--server", cluster.nameServer.address]);
    await expect.poll(force).toMatchObject({ code: 0 });
  }
  expect((await send("restored")).offset).toBeGreaterThan(1e9);
  expect(await texts()).toEqual(["before", "restored"]);
});

test("a restored broker's single shard is repaired at once, and its other lone shard once it has run", async () => {
  const cluster = await LocalCluster.start(["a"]);
  onTestFinished(() => cluster.close());
  const client = connect(cluster.nameServer.address);
  onTestFinished(() => client.close());
  const send = (topic: string, text: string) => client.producer().send(topic, { body: body(text, 9000) });
  await client.admin.createTopic({ name: "local", queues: 1, routing: "single" });
  await client.admin.createTopic({ name: "spread", queues: 1 });
  for (const topic of ["local", "spread"]) for (const index of [0, 1, 2]) await send(topic, `${topic} ${index}.`);
  const data = join(cluster.root, "a");
  await cluster.brokers.get("a")!.close();
  const backup = await backUpData(data, folder());
  fs.rmSync(data, { recursive: true });
  fs.cpSync(backup, data, { recursive: true });
  for (const topic of ["local", "spread"]) damageText(data, `${topic} 1.`);

  const { done, left } = await repairData(await verifyData(data));
  expect([done[0], left]).toEqual([expect.stringContaining("Took "), [expect.stringContaining("run this again")]]);
  await cluster.startBroker("a");
  for (const topic of ["local", "spread"]) expect((await send(topic, "next")).offset).toBeGreaterThan(1e9);
  const texts = (await readAll(client, "local")).messages.map((one) => one.text().trimEnd());
  expect(texts).toEqual(expect.arrayContaining(["local 2.", "next"]));
  await cluster.brokers.get("a")!.close();
  expect((await repairData(await verifyData(data))).left).toEqual([]);
  expect((await verifyData(data)).ok).toBe(true);
});
