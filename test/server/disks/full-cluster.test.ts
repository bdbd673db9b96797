import { expect, test } from "vitest";
import { BROKERS, Node, PATIENT, ProcessCluster, SLOW } from "../../cluster/process-cluster.js";
import { freePort } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { body, readAll, useFolders } from "./harness.js";
import { mountSmallDisk } from "./small-disk.js";

const folder = useFolders();

/** Each broker has a file system of its own, of this many MiB. */
async function onSmallDisks(...sizes: number[]) {
  const disks = sizes.map((size) => mountSmallDisk(folder(), `size=${size}m`));
  const address = async () => `127.0.0.1:${await freePort()}`;
  const root = folder();
  const nameServer = new Node("nameserver", await address(), root, ["nameserver"]);
  const brokers: Node[] = [];
  for (const [index, name] of BROKERS.entries()) {
    const words = ["broker", "--name", name, "--nameserver", nameServer.address, "--segment-size", "1MiB"];
    brokers.push(new Node(name, await address(), disks[index]!.data, words));
  }
  const cluster = ProcessCluster.of(root, nameServer, brokers);
  await Promise.all(cluster.nodes.map((node) => node.start()));
  await cluster.inSync();
  const { client } = cluster;
  await client.admin.createTopic({ name: "orders", queues: 6 });
  const producer = client.producer();
  const confirmed: string[] = [];
  let count = 0;
  /** Sends to every queue at once, and returns the errors. */
  const round = async (timeoutMs: number, bytes = 100_000) => {
    const outcomes = [0, 1, 2, 3, 4, 5].map((queue) => {
      const text = `m${count++}`;
      const sending = producer.send("orders", { body: body(text, bytes), queue }, { timeoutMs });
      return sending.then(
        () => (confirmed.push(text), []),
        (error) => [error],
      );
    });
    return (await Promise.all(outcomes)).flat();
  };
  const expectAllStored = async () => {
    const texts = (await readAll(client)).messages.map((message) => message.text().trimEnd());
    expect(texts).toEqual(expect.arrayContaining(confirmed));
    expect(new Set(texts).size).toBe(texts.length);
  };
  return { cluster, client, disks, round, expectAllStored };
}

describeWith(["root", "mount"], "a cluster with really full disks", () => {
  test("goes on without one broker, which keeps its reserve and comes back", SLOW, async () => {
    const { cluster, disks, round, expectAllStored } = await onSmallDisks(48, 200, 200);
    const reserveBytes = disks[0]!.reserveBytes();
    disks[0]!.fillUp();
    for (let count = 0; count < 5; count++) expect(await round(PATIENT.timeout)).toEqual([]);
    await cluster.without(cluster.broker("a"));
    expect(disks[0]!.reserveBytes()).toBeGreaterThan(reserveBytes / 2);
    disks[0]!.free();
    await cluster.inSync();
    await expectAllStored();
  });

  test("refuses sends while no second replica has room, and a purge frees every replica", SLOW, async () => {
    const { cluster, client, disks, round, expectAllStored } = await onSmallDisks(48, 48, 200);
    for (let count = 0; count < 20; count++) expect(await round(PATIENT.timeout)).toEqual([]);
    for (const disk of disks.slice(0, 2)) disk.fillUp();
    const refusals = async () => (await round(1000)).filter(({ code }) => code === "DISK_FULL");
    await expect.poll(refusals, PATIENT).toHaveLength(6);
    await expectAllStored();
    disks[2]!.fillUp();
    await client.admin.purgeTopic("orders");
    await expect.poll(() => round(1000, 100), PATIENT).toEqual([]);
    await cluster.inSync();
  });

  test("frees a full follower that was away during a purge and the sends after it", SLOW, async () => {
    const { cluster, client, disks, round } = await onSmallDisks(200, 200, 48);
    for (let count = 0; count < 20; count++) expect(await round(PATIENT.timeout)).toEqual([]);
    await cluster.inSync();
    const away = cluster.broker("c");
    await away.stop();
    disks[2]!.fillUp();
    await client.admin.purgeTopic("orders");
    const segmentCounts = () =>
      Promise.all([0, 1, 2].map(async (shard) => (await cluster.broker("a").segments(shard)).length));
    await expect.poll(segmentCounts, PATIENT).toSatisfy((counts: number[]) => counts.every((count) => count <= 2));
    expect(await round(PATIENT.timeout, 100)).toEqual([]);
    await away.start();
    await cluster.inSync();
  });

  test(
    "refills a replica whose own log has filled its smaller disk, once the others have room again",
    SLOW,
    async () => {
      const { cluster, client, round } = await onSmallDisks(16, 200, 200);
      for (let count = 0; count < 50; count++) expect(await round(PATIENT.timeout)).toEqual([]);
      await cluster.without(cluster.broker("a"));
      await client.admin.purgeTopic("orders");
      await cluster.inSync();
    },
  );
});
