// A follower returns after its leader has freed segments, while the cluster is half upgraded.
import { basename } from "node:path";
import { expect, it } from "vitest";
import { type Node, PATIENT, ProcessCluster, SLOW } from "../../cluster/process-cluster.js";
import { RELEASE_COMMAND } from "../../support/release.js";

it.each(["follower", "leader"])("gives a follower its leader's bytes if the %s is the release", SLOW, async (old) => {
  const cluster = await ProcessCluster.plan("--segment-size", "64KiB");
  const [a, b, away] = cluster.brokers as [Node, Node, Node];
  for (const node of [cluster.nameServer, ...(old === "follower" ? [away] : [a, b])]) node.command = RELEASE_COMMAND;
  await cluster.start();
  const client = cluster.connect(cluster.nameServer.address);
  const fill = async (name: string) => {
    for (let count = 0; count < 24; count++) await client.producer().send(name, { body: Buffer.alloc(30_000) });
  };
  for (const name of ["history", "scratch"]) {
    await client.admin.createTopic({ name, queues: 3 });
    await fill(name);
  }
  const { shard } = (await client.admin.describeTopic("history")).status.queues[0]!;
  await away.stop();
  await cluster.without(away);
  await fill("scratch");
  await client.admin.deleteTopic("scratch");
  // While the segment where the follower's log ends is there, the leader can go on from it with bytes in its memory.
  const names = async (node: Node) => (await node.segments(shard)).map((path) => basename(path));
  const lastTwo = (await names(away)).slice(-2);
  const kept = async () => [...(await names(a)), ...(await names(b))].filter((name) => lastTwo.includes(name));
  await expect.poll(kept, PATIENT).toEqual([]);
  await away.start();
  await cluster.inSync();
  await client.close();
  expect(away.log).toContain("started afresh");
  const digests = async () => new Set(await Promise.all(cluster.brokers.map((node) => node.logDigest(shard))));
  await expect.poll(async () => (await digests()).size, PATIENT).toBe(1);
});
