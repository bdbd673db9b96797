import { rm } from "node:fs/promises";
import { expect, it } from "vitest";
import { ATOMIC_WORKLOADS } from "../system/crash/atomic-workloads.js";
import { bodyOf } from "../system/crash/recording.js";
import { type StartWorkload, WORKLOADS } from "../system/crash/workloads.js";
import { type Node, PATIENT, SLOW } from "./process-cluster.js";
import { Trial } from "./trial.js";

/** Its receipts may come to nothing at a failover. What its readers saw may not. */
const asynchronous: StartWorkload = async (recording) => {
  const topic = "asynchronous";
  await recording.client.admin.createTopic({ name: topic, queues: 3, replication: "async" });
  recording.history.topic(topic, { async: true });
  await recording.createGroup({ name: "asynchronous-by-hand", topic });
  recording.consumeByHand("asynchronous-by-hand", "asynchronous-member");
  const producer = recording.client.producer();
  return {
    lanes: 6,
    step(number) {
      const value = `${topic}-${number}`;
      const orderKey = `key-${number % 12}`;
      const operation = recording.history.send({ topic, value, orderKey });
      return recording.settle(operation, producer.send(topic, { body: bodyOf(value), orderKey }));
    },
    verify: () => expect(recording.history.finalReads.get(topic)!.messages).not.toEqual([]),
  };
};

const FAULTS = {
  kill: { strike: (node: Node) => node.kill(), heal: (node: Node) => node.start() },
  freeze: { strike: (node: Node) => node.freeze(), heal: (node: Node) => node.thaw() },
};

it("keeps its promises while leaders, followers and the name server are killed, frozen and wiped", SLOW, async () => {
  const trial = await Trial.start([...WORKLOADS, ...ATOMIC_WORKLOADS, asynchronous], "--segment-size", "1MiB");
  const { cluster } = trial;
  const { history } = trial.recording;

  for (const { strike, heal } of Object.values(FAULTS)) {
    // A broker that comes back leads nothing, so its second fault is a follower's.
    const broker = await cluster.busiest();
    for (const role of ["leader", "follower"]) {
      const led = (await cluster.shards()).filter(({ leader }) => leader === broker.name);
      if (role === "leader") expect(led).not.toEqual([]);
      await strike(broker);
      await cluster.without(broker);
      history.failover();
      await trial.progress();
      for (const { id, epoch } of led) {
        const epochNow = async () => (await cluster.shards()).find((shard) => shard.id === id)!.epoch;
        await expect.poll(epochNow, PATIENT).toBeGreaterThan(epoch);
      }
      await heal(broker);
      await cluster.inSync();
    }

    await strike(cluster.nameServer);
    await trial.progress(8);
    await heal(cluster.nameServer);
    await cluster.inSync();
  }

  // Nobody can be elected until the name server is back.
  const leader = await cluster.busiest();
  await cluster.nameServer.kill();
  await leader.kill();
  await cluster.nameServer.start();
  await cluster.without(leader);
  history.failover();
  await trial.progress();

  await rm(leader.data, { recursive: true });
  await leader.start();
  await cluster.inSync();
  // With another broker gone, nothing is acknowledged without the refilled one.
  const other = await cluster.busiest();
  await other.kill();
  await cluster.without(other);
  history.failover();
  await trial.progress();
  await other.start();

  await trial.judge();
});
