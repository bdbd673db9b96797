// A cluster that the release started is upgraded under load, one process at a time.
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { BROKERS, Node, PATIENT, ProcessCluster, SLOW } from "../../cluster/process-cluster.js";
import { Trial } from "../../cluster/trial.js";
import { WORKLOADS } from "../crash/workloads.js";
import { EtcdCluster } from "../../support/etcd-cluster.js";
import { freePort, GANTRY_COMMAND, makeTemporaryDirectory, runGantry } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { plainClient } from "../../support/plain-client.js";
import { RELEASE_COMMAND, releaseSdk } from "../../support/release.js";

const runRelease = (...args: string[]) => runGantry(args, { command: RELEASE_COMMAND });

async function startRelease(cluster: ProcessCluster): Promise<void> {
  for (const node of cluster.nodes) node.command = RELEASE_COMMAND;
  await cluster.start();
}

/** As docs/operations.md says to. */
async function restart(trial: Trial, node: Node, command = GANTRY_COMMAND): Promise<void> {
  await node.stop();
  node.command = command;
  await node.start();
  await trial.cluster.inSync();
  await trial.progress(2);
}

/** As a broker has it, which may lag the name server's by a moment. */
async function formatAt(cluster: ProcessCluster, node: Node): Promise<number> {
  const client = cluster.connect(node.address, { direct: false });
  const { formatVersion } = await client.admin.describeCluster();
  await client.close();
  return formatVersion;
}

it("upgrades the name server first, under the release's SDK, and then keeps the release out", SLOW, async () => {
  const cluster = await ProcessCluster.plan("--segment-size", "1MiB");
  const [a, b, c] = cluster.brokers as [Node, Node, Node];
  await startRelease(cluster);
  const trial = await Trial.on(cluster, cluster.nameServer.address, WORKLOADS, { sdk: await releaseSdk() });

  for (const node of [cluster.nameServer, a, b]) await restart(trial, node);
  expect((await cluster.run("cluster status")).stdout).toContain("version 1. It rises once these are upgraded: c.");
  const early = { code: "FORMAT_UNSUPPORTED" };
  const limited = { topic: "paced", name: "partner", rateLimit: 5 };
  await expect(cluster.client.admin.createGroup(limited)).rejects.toMatchObject(early);
  const stub = plainClient(a.address);
  await expect(stub.consumer.defer({ delayMs: 1n })).rejects.toMatchObject(early);
  const urgent = { topic: "urgent", messages: [{ priority: 9 }] };
  await expect(stub.producer.send(urgent).finally(() => stub.close())).rejects.toMatchObject(early);
  // The release must be able to follow, and to take over from, leaders that run today's code.
  await a.kill();
  await cluster.without(a);
  await trial.progress(2);
  await a.start();
  await cluster.inSync();
  await restart(trial, c);
  await expect.poll(() => formatAt(cluster, a), PATIENT).toBe(2);
  await trial.progress();

  const newcomer = ["--name", "d", "--data", `${a.data}-d`, "--listen", "127.0.0.1:0"];
  expect(await runRelease("broker", ...newcomer, "--nameserver", cluster.nameServer.address)).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/stores format version 2, and broker "d" knows only version 1\.\s+.*Upgrade/),
  });
  await trial.judge();

  const refusal = { code: 1, stderr: expect.stringContaining("has format version 2") };
  const asBroker = ["broker", "--name", "c", "--nameserver", cluster.nameServer.address];
  expect(await runRelease(...asBroker, "--data", c.data, "--listen", c.address)).toMatchObject(refusal);
  const { data, address } = cluster.nameServer;
  expect(await runRelease("nameserver", "--data", data, "--listen", address)).toMatchObject(refusal);
  for (const tool of ["verify", "repair"]) expect(await runRelease(tool, "--data", a.data)).toMatchObject(refusal);
});

describeWith(["etcd"], "a cluster on etcd", () => {
  it("upgrades its brokers first, can go back until the last node, and then keeps the release out", SLOW, async () => {
    const etcd = await EtcdCluster.start({ members: 1 });
    onTestFinished(() => etcd.dispose());
    const root = await makeTemporaryDirectory();
    const ports = new Set<number>();
    while (ports.size < 5) ports.add(await freePort());
    const addresses = [...ports].map((port) => `127.0.0.1:${port}`);
    const both = addresses.splice(3);
    const [first, second] = both.map(
      (address, index) => new Node(`ns${index}`, address, "", ["nameserver", "--etcd", etcd.flag]),
    ) as [Node, Node];
    const brokers = BROKERS.map(
      (name, index) =>
        new Node(name, addresses[index]!, join(root, name), ["broker", "--name", name, "--nameserver", both.join()]),
    );
    const cluster = ProcessCluster.of(root, first, brokers, [second]);
    await startRelease(cluster);
    const trial = await Trial.on(cluster, both.join(), WORKLOADS);

    for (const node of [...brokers, first]) await restart(trial, node);
    expect(await formatAt(cluster, first)).toBe(1);
    await restart(trial, brokers[0]!, RELEASE_COMMAND);
    await restart(trial, second);
    expect(await formatAt(cluster, first)).toBe(1);
    await restart(trial, brokers[0]!);
    await expect.poll(() => formatAt(cluster, first), PATIENT).toBe(2);

    const startOld = () => runRelease("nameserver", "--etcd", etcd.flag, "--listen", "127.0.0.1:0");
    expect(await startOld()).toMatchObject({ code: 1, stderr: expect.stringContaining("knows only version 1") });
    await trial.progress(2);
    await second.stop();
    await trial.judge();
    // With nobody else running it is elected, and reads etcd itself.
    expect(await startOld()).toMatchObject({ code: 1, stderr: expect.stringContaining("has format 2") });
  });
});
