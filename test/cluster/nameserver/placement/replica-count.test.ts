import { create } from "@bufbuild/protobuf";
import { expect, it, onTestFinished } from "vitest";
import { ClusterRecordSchema, ShardRecordSchema } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { Catalog, encodeItem, keyOf } from "../../../../src/cluster/nameserver/store/catalog.js";
import { recordReplicaCount, replicaCount } from "../../../../src/cluster/nameserver/placement/replica-count.js";
import { LocalCluster } from "../../../support/local-cluster.js";

it("keeps the number of replicas when a name server starts without it, and lowers it only when told to", async () => {
  const settings: { replicas?: number } = { replicas: Infinity };
  const cluster = await LocalCluster.start(["a", "b", "c", "d"], settings);
  onTestFinished(() => cluster.close());
  const restart = async (replicas: number | undefined) => {
    await cluster.nameServer.close();
    settings.replicas = replicas;
    await cluster.startNameServer();
  };
  const replicas = async () => [...new Set((await cluster.status()).shards.map(({ replicas }) => replicas.length))];

  await restart(undefined);
  await cluster.startBroker("e");
  await expect.poll(replicas, { timeout: 30_000 }).toEqual([5]);
  await cluster.settled(5);
  await restart(4);
  await expect.poll(replicas, { timeout: 30_000 }).toEqual([4]);
}, 90_000);

it("keeps the replicas of a cluster that has never stored the number, and stores none until it is upgraded", () => {
  const items = [
    create(ClusterRecordSchema, { id: "c" }),
    create(ShardRecordSchema, { id: 0, replicas: ["a", "b", "c", "d", "e"] }),
  ];
  const catalog = new Catalog(items.map((item) => ({ key: keyOf(item), value: encodeItem(item), revision: 1 })));
  expect(replicaCount(catalog, undefined)).toBe(5);
  expect(recordReplicaCount(catalog, 5)).toEqual([]);
  expect(replicaCount(new Catalog([]), undefined)).toBe(3);
});
