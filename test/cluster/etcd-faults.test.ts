import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { WORKLOADS } from "../system/crash/workloads.js";
import { EtcdCluster } from "../support/etcd-cluster.js";
import { freePort, makeTemporaryDirectory } from "../support/gantry-process.js";
import { describeWith } from "../support/outside-programs.js";
import { BROKERS, Node, PATIENT, ProcessCluster, SLOW } from "./process-cluster.js";
import { Trial } from "./trial.js";

describeWith(["etcd"], "a cluster on etcd under load", () => {
  it("outlives its active name server, a member of etcd, and etcd's quorum", SLOW, async () => {
    const etcd = await EtcdCluster.start();
    onTestFinished(() => etcd.dispose());
    const root = await makeTemporaryDirectory();
    const ports = new Set<number>();
    while (ports.size < 5) ports.add(await freePort());
    const addresses = [...ports].map((port) => `127.0.0.1:${port}`);
    const nameServers = addresses
      .splice(3)
      .map((address, index) => new Node(`ns${index}`, address, "", ["nameserver", "--etcd", etcd.flag]));
    const both = nameServers.map(({ address }) => address);
    const brokers = BROKERS.map(
      (name, index) =>
        new Node(name, addresses[index]!, join(root, name), ["broker", "--name", name, "--nameserver", both.join()]),
    );
    const cluster = ProcessCluster.of(root, nameServers[0]!, brokers, [nameServers[1]!]);
    await Promise.all(cluster.nodes.map((node) => node.start()));
    await cluster.inSync();
    // The load is given one name server, which is lost in its turn.
    const trial = await Trial.on(cluster, both[0]!, WORKLOADS);
    const { admin } = cluster.connect(both);
    let changes = 0;
    const takesChanges = () =>
      expect.poll(() => admin.createTopic({ name: `change-${changes++}`, queues: 1 }), PATIENT).toBeDefined();
    const active = async () => {
      let found: Node | undefined;
      const look = async () => {
        const address = (await admin.describeCluster()).nameServers.find((one) => one.active)?.address;
        return (found = nameServers.find((node) => node.address === address));
      };
      await expect.poll(look, PATIENT).toBeDefined();
      return found!;
    };

    const killed = await active();
    await Promise.all([killed.kill(), etcd.members[0]!.kill()]);
    await trial.progress();
    await takesChanges();
    await Promise.all([killed.start(), etcd.members[0]!.start()]);

    // A whole machine freezes, and only the other name server can fail its broker over.
    const frozen = [await active(), etcd.members[1]!, await cluster.busiest()] as const;
    for (const one of frozen) one.freeze();
    trial.recording.history.failover();
    const counting = async () =>
      (await admin.describeCluster()).shards.filter(({ inSync }) => inSync.includes(frozen[2].name));
    await expect.poll(counting, PATIENT).toEqual([]);
    await trial.progress();
    for (const one of frozen) one.thaw();
    await cluster.inSync();

    // So that no leader is in the middle of a handover, which would have to wait for etcd.
    await expect.poll(() => admin.configureCluster({ rebalanceAfterMs: 0 }), PATIENT).toBeDefined();
    await trial.progress(2);
    const majority = etcd.members.slice(1);
    await Promise.all(majority.map((member) => member.kill()));
    await expect(admin.createTopic({ name: "without-quorum" }, { timeoutMs: 1000 })).rejects.toMatchObject({
      retryable: true,
    });
    const noneActive = async () => (await admin.describeCluster()).nameServers.every((one) => !one.active);
    await expect.poll(noneActive, PATIENT).toBe(true);
    await trial.progress(8);
    await Promise.all(majority.map((member) => member.start()));
    await takesChanges();

    await trial.judge();
  });
});
