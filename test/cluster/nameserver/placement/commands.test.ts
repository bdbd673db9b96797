import { readdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { connect } from "../../../../src/client/index.js";
import { PATIENT, SLOW } from "../../process-cluster.js";
import { connectTo, ownCluster } from "../../peers/harness.js";
import { runGantry } from "../../../support/gantry-process.js";
import { LocalCluster } from "../../../support/local-cluster.js";
import { bytesOf } from "../../../support/plain-client.js";

function tools(cluster: LocalCluster) {
  const client = connect(cluster.nameServer.address, { timeoutMs: PATIENT.timeout });
  onTestFinished(() => client.close({ timeoutMs: 0 }));
  return {
    client,
    admin: client.admin,
    run: (words: string) =>
      runGantry(["cluster", ...words.split(" "), "-s", cluster.nameServer.address], { input: "" }),
    risks: async () => (await client.admin.describeCluster()).risks.map(({ kind }) => kind),
    async bodies(topic: string) {
      const all = [];
      for await (const message of client.read({ topic })) all.push(message.text());
      return all;
    },
  };
}

it("gives shards their replicas as brokers join, and says at each size what would not be survived", SLOW, async () => {
  const cluster = await LocalCluster.start([], { replicas: Infinity });
  onTestFinished(() => cluster.close());
  const { admin, risks, run } = tools(cluster);
  const steps = [
    ["a", "east", ["one-copy", "one-name-server"]],
    ["b", "east", ["two-copies", "one-name-server"]],
    ["c", "east", ["one-zone", "one-name-server"]],
    ["d", "west", ["one-zone", "one-name-server"]],
    ["e", "north", ["one-name-server"]],
  ] as const;
  for (const [name, zone, expected] of steps) {
    await cluster.startBroker(name, { zone } as never);
    await cluster.settled();
    expect(await risks(), name).toEqual(expected);
  }
  await admin.createTopic({ name: "solo", routing: "single", broker: "e" });
  await admin.createTopic({ name: "fast", replication: "async" });
  const { stdout } = await run("status");
  expect(stdout).toMatch(
    /would not survive:\n- There is one name server.*\n- Topic "solo".*broker "e".*\n- Topic "fast"/,
  );
});

it("drains, undrains and removes a broker, with its single topic", SLOW, async () => {
  const cluster = await ownCluster();
  const { client, admin, run, bodies } = tools(cluster);
  const solo = { name: "solo", queues: 1, routing: "single", broker: "a" } as const;
  await admin.createTopic(solo);
  const producer = client.producer();
  await Promise.all(Array.from({ length: 100 }, () => producer.send("solo", { body: "x".repeat(10_000) })));

  expect((await run("configure --copy-rate 1KiB/s --replace-after never")).stdout).toMatch(/1KiB\/s\n.*never\n.*10s/);
  await expect(admin.configureCluster({ copyBytesPerSecond: 5 })).rejects.toThrow("copy_bytes_per_second");
  await expect(admin.drainBroker("nobody")).rejects.toMatchObject({ code: "BROKER_NOT_FOUND" });
  await admin.drainBroker("a");
  const drainOfA = async () => (await admin.describeCluster()).brokers[0]!.drain;
  await expect.poll(drainOfA, PATIENT).toMatchObject({ leaders: 1, copies: 1, bytes: expect.toSatisfy((n) => n > 0) });
  expect((await run("status")).stdout).toMatch(
    /^a .* draining[^]*Draining a: 1 leader and 1 replica left, .* to copy/m,
  );
  await expect(admin.removeBroker("a")).rejects.toMatchObject({ code: "CLUSTER_CONFLICT" });
  await expect(admin.createTopic({ ...solo, name: "other" })).rejects.toThrow("is draining");

  expect(await run("undrain a")).toMatchObject({ code: 0 });
  await admin.configureCluster({ copyBytesPerSecond: 0 });
  const replicas = async () =>
    (await admin.describeCluster()).shards.map(({ replicas, inSync }) => [replicas.length, inSync.length].join());
  await expect.poll(replicas, PATIENT).toEqual(["3,3", "3,3", "3,3", "1,1"]);

  expect(await run("remove a")).toMatchObject({ code: 2, stderr: expect.stringContaining("with two replicas") });
  expect(await run("remove a --yes")).toMatchObject({
    code: 0,
    stdout: "Removed broker a.\n",
    stderr: expect.stringContaining("Draining a"),
  });
  const files = await readdir(join(cluster.root, "a", "shards"), { recursive: true });
  expect(files.filter((name) => !/^\d+$/.test(name))).toEqual([]);
  await cluster.brokers.get("a")!.close();
  expect(await runGantry(["verify", "--data", join(cluster.root, "a")])).toMatchObject({ code: 0 });
  await cluster.startBroker("a");
  const { brokers, shards } = await admin.describeCluster();
  expect([brokers.map(({ name }) => name), shards.length]).toEqual([["b", "c"], 4]);
  expect(await bodies("solo")).toHaveLength(100);
  expect(await admin.createTopic(solo)).toMatchObject({ created: false, broker: shards[3]!.leader });

  await admin.drainBroker("b");
  await expect(admin.drainBroker("c")).rejects.toThrow("No other broker");
});

it("forces a leader only when told twice, and its producer and its group go on", SLOW, async () => {
  const cluster = await ownCluster(["a"]);
  const { client, admin, run, risks, bodies } = tools(cluster);
  await admin.createTopic({ name: "solo", queues: 1, routing: "single", broker: "a" });
  const producer = client.producer();
  const seen: [string, number][] = [];
  client.consume(
    { topic: "solo", group: "g", onError() {} },
    (message) => void seen.push([message.text(), message.offset]),
  );
  for (const body of ["one", "two"]) await producer.send("solo", { body });
  await expect.poll(() => seen.length, PATIENT).toBe(2);
  expect(await run("force-leader 1 --yes")).toMatchObject({ code: 1, stderr: expect.stringContaining("still has") });

  await cluster.brokers.get("a")!.close();
  await rm(join(cluster.root, "a", "shards", "1"), { recursive: true });
  await cluster.startBroker("a");
  await expect.poll(() => admin.previewForcedLeader({ shard: 1 }), PATIENT).toMatchObject({ topics: ["solo"] });
  const sending = producer.send("solo", { body: "three" });
  expect(await run("force-leader 1")).toMatchObject({
    code: 2,
    stderr: expect.stringContaining("All of them are lost"),
  });
  await expect(admin.forceLeader({ shard: 1, broker: "a", epoch: 99 })).rejects.toThrow("not 99");
  expect(await risks()).toContain("shard-down");
  expect(await run("force-leader 1 --yes")).toMatchObject({ code: 0, stdout: "Broker a leads shard 1.\n" });

  const { offset } = await sending;
  expect(offset).toBeGreaterThan(1);
  await expect.poll(() => seen.slice(2), PATIENT).toEqual([["three", offset]]);
  expect(await bodies("solo")).toEqual(["three"]);
});

it("fails and reorders no send of a generated client while brokers restart in turn", SLOW, async () => {
  const cluster = await ownCluster();
  const { admin, bodies } = tools(cluster);
  await admin.createTopic({ name: "orders", queues: 3 });
  const { producer } = connectTo(cluster.nameServer.address);
  let [sent, sending] = [0, true];
  // One connection takes its calls in order, so these overlap and yet have an order to keep.
  const lanes = Array.from({ length: 6 }, async () => {
    while (sending) {
      const number = sent++;
      const messages = [0, 1, 2].map((queue) => ({ queue, body: bytesOf(`${queue} ${number}`) }));
      expect((await producer.send({ topic: "orders", messages })).results.flatMap(({ error }) => error ?? [])).toEqual(
        [],
      );
    }
  });
  const restarts = async () => {
    for (const name of ["a", "b", "c"]) {
      const before = sent;
      await cluster.brokers.get(name)!.close();
      await expect.poll(() => sent, PATIENT).toBeGreaterThan(before + 12);
      await cluster.startBroker(name);
      await cluster.settled();
    }
  };
  await Promise.all([...lanes, restarts().finally(() => (sending = false))]);
  const stored = await bodies("orders");
  for (const queue of [0, 1, 2]) {
    const expected = Array.from({ length: sent }, (_, number) => `${queue} ${number}`);
    expect(stored.filter((body) => body.startsWith(`${queue} `))).toEqual(expected);
  }
});
