import { readFile, rm, writeFile } from "node:fs/promises";
import { expect, it } from "vitest";
import { bodyOf, type Recording } from "../system/crash/recording.js";
import { type StartWorkload, WORKLOADS } from "../system/crash/workloads.js";
import { type Node, PATIENT, SLOW } from "./process-cluster.js";
import { Trial } from "./trial.js";

/** Fills segments that stay, and then only trickles. */
const kept: StartWorkload = async (recording: Recording) => {
  const topic = "kept";
  await recording.createTopic({ name: topic, queues: 1 });
  const producer = recording.client.producer();
  return {
    lanes: 4,
    step(number) {
      const value = `${topic}-${number}`;
      const body = bodyOf(value, number < 60 ? 10_000 : 50);
      return recording.settle(recording.history.send({ topic, value }), producer.send(topic, { body }));
    },
    verify: () => undefined,
  };
};

it("fills a far-behind broker from a snapshot, and a leader that comes back wiped", SLOW, async () => {
  const trial = await Trial.start(WORKLOADS, "--segment-size", "256KiB");
  const { cluster } = trial;
  const { id, leader } = await cluster.shardOf("expiring");
  const behind = cluster.brokers.find(({ name }) => name !== leader)!;
  const bases = async (node: Node) => (await node.segments(id)).map((path) => Number(/(\d+)\.log$/.exec(path)![1]));

  await behind.kill();
  const last = Math.max(...(await bases(behind)));
  const others = cluster.brokers.filter((broker) => broker !== behind);
  // The segment that it would go on with has been removed everywhere.
  const isGone = async (node: Node) => {
    const held = await bases(node);
    return !held.includes(last) && held.at(-1)! > last;
  };
  await expect.poll(() => Promise.all(others.map(isGone)), PATIENT).toEqual([true, true]);
  await behind.start();
  await cluster.inSync();
  expect(behind.log).toContain(`started afresh from its leader's snapshot shard=${id}`);

  // It may be back before it is missed, and still be named as the leader of what it has lost.
  const wiped = await cluster.busiest();
  await wiped.kill();
  await rm(wiped.data, { recursive: true });
  await wiped.start();
  await trial.progress();
  await trial.judge();
});

it("repairs a flipped bit from another replica, though the damaged one is needed at once", SLOW, async () => {
  const trial = await Trial.start([kept], "--segment-size", "64KiB");
  const { cluster } = trial;
  const { id, leader } = await cluster.shardOf("kept");
  const follower = cluster.brokers.find(({ name }) => name !== leader)!;
  await expect.poll(async () => (await follower.segments(id)).length, PATIENT).toBeGreaterThan(6);

  await follower.stop();
  const path = (await follower.segments(id))[2]!;
  const intact = await readFile(path);
  const damaged = Buffer.from(intact);
  damaged[20_000]! ^= 0x10;
  await writeFile(path, damaged);
  expect(await follower.verify()).toMatchObject({ code: 1, stdout: expect.stringContaining(path) });

  await follower.start();
  await cluster.inSync();
  await cluster.broker(leader).kill();
  await trial.progress();
  await expect.poll(async () => intact.equals(await readFile(path)), PATIENT).toBe(true);
  expect(follower.log).toContain("Damage was repaired from another replica");
  await cluster.broker(leader).start();
  await trial.judge();
});
