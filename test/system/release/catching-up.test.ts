// A follower returns after its leader has freed segments, while the cluster is half upgraded.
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
    await client.admin.createTopic({ name, queues: 3 });
    for (let count = 0; count < 36; count++) await client.producer().send(name, { body: Buffer.alloc(30_000) });
  };
  await fill("history");
  const { shard } = (await client.admin.describeTopic("history")).status.queues[0]!;
  await away.stop();
  await cluster.without(away);
  await fill("scratch");
  const mostSegments = async () => Math.max((await a.segments(shard)).length, (await b.segments(shard)).length);
  const full = await mostSegments();
  await client.admin.deleteTopic("scratch");
  await expect.poll(mostSegments, PATIENT).toBeLessThan(full - 2);
  await away.start();
  await cluster.inSync();
  await client.close();
  expect(away.log).toContain("started afresh");
  const digests = async () => new Set(await Promise.all(cluster.brokers.map((node) => node.logDigest(shard))));
  await expect.poll(async () => (await digests()).size, PATIENT).toBe(1);
});
