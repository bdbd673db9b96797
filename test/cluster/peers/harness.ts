import { afterAll, beforeEach, expect, onTestFinished } from "vitest";
import { Edge } from "../../../gen/gantry/v1/message_pb.js";
import { LocalCluster } from "../../support/local-cluster.js";
import { bytesOf, type PlainClient, plainClient } from "../../support/plain-client.js";

export const group = "billing";
export const LATEST = { place: { case: "edge", value: Edge.LATEST } } as const;
export const leasesOf = (messages: { lease: string }[]) => messages.map((message) => message.lease);

let topics = 0;

export function connectTo(address: string): PlainClient {
  const client = plainClient(address);
  onTestFinished(() => client.close());
  return client;
}

export async function ownCluster(names?: string[]) {
  const cluster = await LocalCluster.start(names, { segmentBytes: 1024 * 1024 });
  onTestFinished(() => cluster.close());
  await serving(cluster);
  return cluster;
}

/** One cluster for a file's tests, which keep apart by their topics. */
export function sharedCluster(names?: string[]) {
  const shared = { cluster: undefined as unknown as LocalCluster, at };
  // Not beforeAll: starting a cluster polls, which only a test may do.
  beforeEach(async () => {
    if (shared.cluster) return;
    shared.cluster = await LocalCluster.start(names, { segmentBytes: 4 * 1024 * 1024 });
    await serving(shared.cluster);
  });
  afterAll(() => shared.cluster?.close());
  function at(node: string) {
    return connectTo(node === "the name server" ? shared.cluster.nameServer.address : shared.cluster.address(node));
  }
  return shared;
}

/** Resolves once every node reaches a leader for every shard. */
export async function serving(cluster: LocalCluster) {
  for (const { address } of [cluster.nameServer, ...cluster.brokers.values()]) {
    const client = plainClient(address);
    await expect.poll(() => client.admin.listTransactions()).toBeDefined();
    client.close();
  }
}

/** A new topic with three queues, which a cluster of three puts on three shards. */
export async function newTopic({ admin, producer, nameServer }: PlainClient, settings = {}) {
  const topic = `orders-${++topics}`;
  await admin.createTopic({ topic: { name: topic, queues: 3, ...settings } });
  const { route } = await nameServer.getRoute({ topic });
  return {
    topic,
    route: route!,
    queueLedBy: (broker: string) =>
      route!.queueShards.indexOf(route!.shards.find(({ leader }) => leader === broker)!.id),
    /** `each` messages into each queue, with bodies such as "2/0" for queue 2. */
    async fill(each = 1, { queues = [0, 1, 2], bytes = 0 } = {}) {
      const messages = queues.flatMap((queue) =>
        Array.from({ length: each }, (_, index) => ({ queue, body: bytesOf(`${queue}/${index}`.padEnd(bytes)) })),
      );
      const { results } = await producer.send({ topic, messages });
      expect(results.filter(({ error }) => error)).toEqual([]);
      return results;
    },
    /** One count of the group's status, added up over its queues. */
    async count(field: "ready" | "inFlight" | "retrying" | "dead" | "skipped") {
      const { status } = await admin.describeGroup({ topic, group });
      return status!.queues.reduce((sum, queue) => sum + Number(queue[field]), 0);
    },
  };
}
