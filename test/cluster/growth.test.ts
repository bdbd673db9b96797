import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { WORKLOADS } from "../system/crash/workloads.js";
import { EtcdCluster } from "../support/etcd-cluster.js";
import { freePort, makeTemporaryDirectory, runGantry } from "../support/gantry-process.js";
import { describeWith } from "../support/outside-programs.js";
import { BROKERS, Node, PATIENT, ProcessCluster, SLOW } from "./process-cluster.js";
import { Trial } from "./trial.js";

describeWith(["etcd"], "one gantry serve under load", () => {
  it("grows to three brokers on etcd, is restarted in turn and leaves, and no send fails", SLOW, async () => {
    const root = await makeTemporaryDirectory();
    const ports = new Set<number>();
    while (ports.size < 6) ports.add(await freePort());
    const [own, ...addresses] = [...ports].map((port) => `127.0.0.1:${port}`) as [string, ...string[]];
    const serve = new Node("serve", own, join(root, "main"), ["serve"]);
    const main = new Node("main", own, serve.data, ["broker", "--name", "main"]);
    const brokers = BROKERS.map(
      (name) => new Node(name, addresses.pop()!, join(root, name), ["broker", "--name", name]),
    );
    const nameServers = addresses.map((address, index) => new Node(`ns${index}`, address, "", ["nameserver"]));
    const cluster = ProcessCluster.of(root, nameServers[0]!, brokers, [serve, main, nameServers[1]!]);

    await serve.start();
    const trial = await Trial.on(cluster, own, WORKLOADS);
    const { admin } = trial.recording.client;
    const replicas = async () => (await admin.describeCluster()).shards.map(({ inSync }) => inSync.length);
    const allInSync = () => expect.poll(replicas, PATIENT).toEqual([3, 3, 3, 3]);

    await Promise.all(brokers.map((broker) => broker.start("--nameserver", own)));
    await allInSync();
    await trial.progress();

    const etcd = await EtcdCluster.start();
    onTestFinished(() => etcd.dispose());
    await serve.stop();
    // With no name server at all.
    await trial.progress();
    expect(await runGantry(["metadata", "move", "--data", serve.data, "--etcd", etcd.flag])).toMatchObject({ code: 0 });
    await Promise.all(nameServers.map((node) => node.start("--etcd", etcd.flag)));
    await main.start("--nameserver", addresses.join());
    await allInSync();

    for (const broker of [main, ...brokers]) {
      await broker.stop();
      await trial.progress(2);
      await broker.start("--nameserver", addresses.join());
      await allInSync();
    }

    expect(await cluster.run("cluster remove main --yes")).toMatchObject({ code: 0 });
    await main.stop();
    expect(await main.segments(0)).toEqual([]);
    await trial.progress();
    await cluster.inSync();
    expect((await cluster.run("cluster status")).stdout).toContain("survives the loss of any one");
    expect(serve.log).toContain("A shard was handed over");
    await trial.judge();
  });
});
