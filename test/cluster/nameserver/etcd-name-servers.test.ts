import { mkdir, readFile, readdir, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { moveMetadata } from "../../../src/server/maintenance/move-metadata.js";
import { rebuildMetadata } from "../../../src/server/maintenance/rebuild-metadata.js";
import { startBroker, startEtcdNameServer, startNameServer, startNode } from "../../../src/server/node/start-node.js";
import { connect } from "../../../src/client/index.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { randomId } from "../../../src/common/model/ids.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { PATIENT, SLOW } from "../process-cluster.js";
import { EtcdCluster } from "../../support/etcd-cluster.js";
import { freePort, makeTemporaryDirectory, runGantry } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";

const real = { disk: nodeDisk, clock: systemClock };

describeWith(["etcd", "etcdctl"], "name servers on etcd", () => {
  let members: EtcdCluster;
  beforeAll(async () => void (members = await EtcdCluster.start({ members: 1 })), SLOW.timeout);
  afterAll(() => members.dispose());

  async function setting() {
    const root = await makeTemporaryDirectory();
    const etcd = { etcd: members.endpoints, etcdPrefix: `/test/${randomId()}` };
    const opened = [];
    onTestFinished(async () => {
      await Promise.all(opened.map((one) => one.close()));
      await rm(root, { recursive: true, force: true });
    });
    const keep = (one) => (opened.push(one), one);
    return {
      root,
      etcd,
      keep,
      client: ({ address }) => keep(connect(address, { timeoutMs: PATIENT.timeout })),
      nameServer: async (listen?) => keep(await startEtcdNameServer({ ...real, etcd, listen })),
      broker: async (name, nameServer, listen?) =>
        keep(await startBroker({ ...real, name, data: join(root, name), nameServers: [nameServer.address], listen })),
    };
  }

  async function bodies(client, topic) {
    const all = [];
    for await (const message of client.read({ topic, from: "earliest" })) all.push(message.text());
    return all.sort();
  }

  it("take over from gantry serve, whose directory goes on as a broker", SLOW, async () => {
    const { root, etcd, keep, client, nameServer, broker } = await setting();
    const data = join(root, "main");
    const listen = `127.0.0.1:${await freePort()}`;
    const serve = keep(await startNode({ ...real, data, listen }));
    await broker("b", serve);
    const sender = client(serve);
    await sender.producer().send("orders", { body: "before" });
    await sender.admin.createGroup({ name: "billing", topic: "orders" });
    await expect(moveMetadata(data, etcd)).rejects.toMatchObject({ code: "DIRECTORY_LOCKED" });
    await serve.close();

    // One that was started too early has made a cluster of its own, which gives way.
    const early = await nameServer();
    const flags = ["--data", data, "--etcd", `http://${members.flag}/`, "--etcd-prefix", etcd.etcdPrefix];
    const moved = await runGantry(["metadata", "move", ...flags]);
    expect(moved, moved.stderr).toMatchObject({ code: 0, stdout: expect.stringContaining("broker --name main") });
    expect(await readdir(data)).toContain("metadata.moved");
    for (const start of [startNode, startNameServer])
      await expect(start({ ...real, data })).rejects.toThrow(/has been moved to etcd at .* gantry broker --name main/);
    await expect(moveMetadata(data, etcd)).rejects.toThrow("has been moved already");

    const second = await nameServer();
    await (await broker("main", second, listen)).close();
    // The hint for a damaged file says to do this. A copy that was set aside must not count as a foreign file.
    await rm(join(data, "identity"));
    await mkdir(join(data, "shards/0.damaged"));
    for (const start of [startNode, startNameServer])
      await expect(start({ ...real, data })).rejects.toThrow(/has been moved to etcd\..* gantry broker/);
    await broker("main", second, listen);
    // Broker b knows only the old address, and is sent on from there.
    const { admin } = client(early);
    const live = async () => (await admin.describeCluster()).shards.map(({ lagBytes }) => Object.keys(lagBytes).length);
    await expect.poll(live, PATIENT).toEqual([1, 1]);
    await sender.producer().send("orders", { body: "after" });
    expect(await bodies(sender, "orders")).toEqual(["after", "before"]);
    expect(await admin.describeTopic("orders")).toMatchObject({ name: "orders" });
    expect(await admin.listGroups()).toMatchObject([{ name: "billing" }]);
  });

  it("each take any call, and hand over with no change to any shard", SLOW, async () => {
    const { client, nameServer, broker } = await setting();
    const first = await nameServer();
    const second = await nameServer();
    await broker("a", second);
    await broker("b", first);
    const { admin } = client(second);
    const shards = async () => (await admin.describeCluster()).shards.map(({ lagBytes: _, ...shard }) => shard);
    await expect.poll(async () => (await shards()).map(({ inSync }) => inSync.length), PATIENT).toEqual([2, 2]);
    await admin.createTopic({ name: "orders" });
    expect(await client(first).admin.listTopics()).toMatchObject([{ name: "orders" }]);
    const status = await runGantry(["cluster", "status", "--server", second.address]);
    expect(status.stdout).toMatch(/NAME SERVER +STATE +PROTOCOL\n/);
    expect(status.stdout.match(/ (active|standby) +2/g)).toHaveLength(2);
    await admin.configureCluster({ rebalanceAfterMs: 0 });
    const before = await shards();
    await first.close();
    await admin.createTopic({ name: "later" });
    const heard = async () =>
      (await admin.describeCluster()).shards.map(({ lagBytes }) => Object.keys(lagBytes).length);
    await expect.poll(heard, PATIENT).toEqual([1, 1]);
    expect(await shards()).toEqual(before);
  });

  it.each([
    ["etcd", "lost", "kept running"],
    ["etcd", "lost", "restarted"],
    ["a file", "old", "kept running"],
    ["a file", "lost", "restarted without one"],
  ])("rebuild a store in %s that is %s, from brokers that %s", SLOW, async (store, harm, fate) => {
    const { root, etcd, keep, client, nameServer, broker } = await setting();
    const listen = `127.0.0.1:${await freePort()}`;
    const data = join(root, "nameserver");
    const errors = [];
    const logger = { ...silentLogger, error: (_, text) => void errors.push(text) };
    const start = async () =>
      store === "etcd" ? nameServer(listen) : keep(await startNameServer({ ...real, data, listen, logger }));
    let server = await start();
    const brokers = [await broker("a", server), await broker("b", server), await broker("c", server)];
    const { admin } = client(server);
    const replicaCounts = async () => (await admin.describeCluster()).shards.map(({ inSync }) => inSync.length);
    await expect.poll(replicaCounts, PATIENT).toEqual([3, 3, 3]);
    const backup = store === "etcd" ? undefined : await readFile(join(data, "metadata"));
    await admin.createTopic({ name: "orders", queues: 3 });
    await admin.createTopic({ name: "local", queues: 1, routing: "single", broker: "b" });
    await admin.createGroup({ name: "billing", topic: "orders", maxAttempts: 7 });
    const sent = [..."012345"];
    const producer = client(server).producer();
    const receipts = await Promise.all(sent.map((body) => producer.send("orders", { body, orderKey: "one" })));
    await producer.send("local", { body: "alone" });
    const before = (await admin.describeCluster()).shards;

    await server.close();
    if (store === "etcd") await members.control("del", "--prefix", `${etcd.etcdPrefix}/`);
    else if (harm === "lost") await rm(data, { recursive: true });
    else {
      await writeFile(join(data, "metadata"), backup);
      server = await start();
      await expect.poll(() => errors.join(), PATIENT).toMatch(/is older than what .*gantry metadata rebuild/);
      await expect(admin.createTopic({ name: "refused" })).rejects.toMatchObject({ code: "DATA_DAMAGED" });
      await server.close();
    }
    const without = fate.includes("without") ? ["c"] : [];
    const names = [..."abc"].filter((name) => !without.includes(name));
    if (fate !== "kept running") await Promise.all(brokers.map((one) => one.close()));
    const starting = fate === "kept running" ? [] : names.map((name) => broker(name, server));
    const options = { ...real, data, listen, etcd: store === "etcd" ? etcd : undefined };
    if (harm === "old") await expect(rebuildMetadata({ ...options, brokers: ["a"] })).rejects.toThrow(/"[bc]"/);
    const rebuilt = await rebuildMetadata({ ...options, brokers: names, without });
    expect(rebuilt).toEqual({ brokers: names.length, shards: 4, topics: 2 });

    const after = client(await start());
    await Promise.all(starting);
    const { offset } = await after.producer().send("orders", { body: "6", orderKey: "one" });
    expect(offset > receipts.at(-1).offset + 1, "the offsets jump").toBe(without.length > 0);
    await expect.poll(() => bodies(after, "orders"), PATIENT).toEqual([...sent, "6"]);
    await expect.poll(() => bodies(after, "local"), PATIENT).toEqual(["alone"]);
    expect(await after.admin.listGroups()).toMatchObject([{ name: "billing", maxAttempts: 7 }]);
    const { shards } = await after.admin.describeCluster();
    expect(shards.map(({ single }) => single)).toEqual([false, false, false, true]);
    if (fate === "kept running") expect(shards.map(({ epoch }) => epoch)).toEqual(before.map(({ epoch }) => epoch));
  });
});
