import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import { describe, expect, it, onTestFinished } from "vitest";
import { GroupDefinitionSchema, TopicDefinitionSchema } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { BrokerRecordSchema, ShardRecordSchema } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { GroupSchema } from "../../../gen/gantry/v1/group_pb.js";
import { Routing, TopicSchema } from "../../../gen/gantry/v1/topic_pb.js";
import { newGroup } from "../../../src/server/api/admin/group-settings.js";
import { newTopic as topicSettings } from "../../../src/server/api/admin/topic-settings.js";
import { readIdentity } from "../../../src/server/data/data-directory.js";
import { randomId } from "../../../src/common/model/ids.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { scanMessage } from "../../../src/common/model/encoding/message-scan.js";
import { topicNotFound } from "../../../src/common/model/names.js";
import type { ShardApi } from "../../../src/common/model/shard-api.js";
import { ClusterShards } from "../../../src/cluster/peers/cluster-shards.js";
import { TOPIC_SLOTS } from "../../../src/cluster/peers/forwarding/forward-protocol.js";
import { forwardingService } from "../../../src/cluster/peers/forwarding/forwarding-service.js";
import { CreditSink } from "../../../src/cluster/routing/credit-sink.js";
import { Listener } from "../../../src/common/rpc/server/listener.js";
import { RpcServer } from "../../../src/common/rpc/server/rpc-server.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { ManualClock } from "../../support/manual-clock.js";
import { TcpProxy } from "../../support/tcp-proxy.js";
import { connectTo, group, LATEST, leasesOf, newTopic, ownCluster, sharedCluster } from "./harness.js";
import { encodeDelivery } from "../../../src/common/model/encoding/pull-responses.js";

const defined = (queues = 1) => {
  const settings = topicSettings(create(TopicSchema, { name: randomId(), queues }));
  const queueShards = Array(queues).fill(0);
  return create(TopicDefinitionSchema, { id: randomId(), version: 1, settings, queueShards, keyQueues: queues });
};
const batchFor = (topic) => ({ topic, messages: [scanMessage(Buffer.alloc(0), 0, 0)] });

describe("a node that forwards to a real leader through a proxy", () => {
  const shared = sharedCluster(["a"]);

  /** Its clock stands still until a test moves it, and so it sends no heartbeats by itself. */
  async function forwarder(clusterId?: string) {
    const { cluster } = shared;
    const proxy = await TcpProxy.start(cluster.address("a"));
    const clock = new ManualClock();
    const record = create(ShardRecordSchema, { leader: "a", replicas: ["a", "b"], epoch: 1 });
    const broker = create(BrokerRecordSchema, { name: "a", address: proxy.address, live: true });
    let changed!: () => void;
    const watchCluster = (listener) => ((changed = listener), () => undefined);
    const shards = new ClusterShards({
      clusterId: clusterId ?? (await readIdentity(nodeDisk, join(cluster.root, "a")))!.clusterId,
      directory: { shard: () => record, shards: () => [record], broker: () => broker, watchCluster },
      ...{ broker: undefined, local: undefined, clock, logger: silentLogger },
    });
    onTestFinished(() => (shards.close(), proxy.close()));
    return { shards, shard: shards.shard(0)!, proxy, clock, record, broker, changed };
  }

  it("is refused if it is of another cluster", async () => {
    const { shard, proxy } = await forwarder(randomId());
    await expect(shard.send(batchFor(defined()))).rejects.toMatchObject({
      code: "UNAVAILABLE",
      outcomeUnknown: false,
      message: expect.stringMatching(new RegExp(`"a" at ${proxy.address}.*another cluster.*--advertise`)),
    });
  });

  it("knows a send that never left from one whose answer was lost, and tries a broker that is marked down", async () => {
    const { shard, proxy, broker } = await forwarder();
    const topic = defined();
    proxy.refuse();
    broker.live = false;
    const failure = { code: "UNAVAILABLE", retryable: true, message: expect.stringContaining(proxy.address) };
    await expect(shard.send(batchFor(topic))).rejects.toMatchObject({ ...failure, outcomeUnknown: false });
    proxy.restore();
    expect(await shard.send(batchFor(topic))).toMatchObject([{ offset: 0 }]);
    proxy.dropReplies();
    const lost = shard.send(batchFor(topic));
    const direct = (await forwarder()).shard;
    await expect.poll(async () => (await direct.describeTopic(topic)).queues[0].nextOffset).toBe(2n);
    proxy.cut();
    await expect(lost).rejects.toMatchObject({ ...failure, outcomeUnknown: true });
  });

  it("fails calls and streams to a silent leader as soon as the epoch changes, or else after a bound", async () => {
    for (const cause of ["NOT_LEADER", "UNAVAILABLE"]) {
      const { shard, proxy, clock, record, changed } = await forwarder();
      const topic = defined();
      await shard.defineTopic(topic);
      proxy.dropReplies();
      const results = Promise.allSettled([
        shard.send(batchFor(topic)),
        shard.describeTopic(topic),
        new Promise((_, end) => shard.watchTransactions("g", "", { hasRoom: () => true, deliver() {}, end })),
      ]);
      if (cause === "UNAVAILABLE") await clock.advance(3000);
      else {
        record.epoch++;
        changed();
      }
      const reasons = [true, false, false].map((outcomeUnknown) => ({ code: cause, retryable: true, outcomeUnknown }));
      expect(await results).toMatchObject(reasons.map((reason) => ({ reason })));
    }
  });

  it("sends a topic's definition once, and again after many other topics", async () => {
    const { shard, proxy } = await forwarder();
    const wide = defined(16_384);
    let bytes = 0;
    const server = (proxy as unknown as { server: import("node:net").Server }).server;
    server.on("connection", (socket) => socket.on("data", (chunk) => (bytes += chunk.length)));
    await Promise.all(Array.from({ length: 50 }, () => shard.send(batchFor(wide))));
    expect(bytes).toBeGreaterThan(16_384);
    expect(bytes).toBeLessThan(2 * 16_384);

    const topics = Array.from({ length: TOPIC_SLOTS + 5 }, () => defined());
    for (const offset of [0, 1]) {
      const outcomes = await Promise.all(topics.map((topic) => shard.send(batchFor(topic))));
      expect(outcomes.flat()).toMatchObject(topics.map(() => ({ offset })));
    }
  });

  it("starts a group, and a seek, at 0 in queues that came after them, however late the shard hears", async () => {
    const { shard } = await forwarder();
    const topic = defined(2);
    for (const queue of [0, 1]) await shard.send({ topic, messages: [{ ...batchFor(topic).messages[0], queue }] });
    for (const seek of [undefined, { version: 1, to: LATEST, topicQueues: 1 }]) {
      const settings = newGroup(create(GroupSchema, { topic: topic.settings!.name, name: randomId(), start: LATEST }));
      const fields = { id: randomId(), version: 1, topicId: topic.id, settings, seek, topicQueues: 1 };
      const { queues } = await shard.describeGroup({ topic, group: create(GroupDefinitionSchema, fields) });
      expect(queues.map(({ ready }) => ready)).toEqual([0n, 1n]);
    }
  });

  // The first loss makes the message a suspect, and the second costs it an attempt.
  it.each([
    ["its client is lost", "lost", 1n],
    ["it dies", "dies", 1n],
    ["it freezes", "freezes", 1n],
    ["it ends the stream itself", "stopped", 0n],
    ["it shuts down", "closes", 0n],
  ])("has its member counted as lost or stopped when %s", async (_, fate, retrying) => {
    const topic = defined();
    const settings = newGroup(create(GroupSchema, { topic: topic.settings!.name, name: group, backoffMs: [60_000n] }));
    const ref = {
      topic,
      group: create(GroupDefinitionSchema, { id: randomId(), version: 1, topicId: topic.id, settings }),
    };
    const status = async () => {
      const { shard, shards } = await forwarder();
      return shard.describeGroup(ref).finally(() => shards.close());
    };
    for (const how of ["lost", fate]) {
      const { shards, shard, proxy, clock } = await forwarder();
      if (!(await shard.describeTopic(topic)).queues[0].nextOffset) await shard.send(batchFor(topic));
      let leased = 0;
      const account = { report: (report) => (leased += report.leased.messages), changed() {}, end() {} };
      const options = { id: randomId(), name: "", concurrency: 0, keepsSequence: false };
      const membership = await shard.join(ref, options, new CreditSink(account, clock, encodeDelivery));
      membership.remoteCredit!.grant({ messages: 1, bytes: 1 });
      await expect.poll(() => leased).toBe(1);
      if (how === "lost" || how === "stopped") membership.leave(how);
      else if (how === "dies") proxy.cut();
      else if (how === "closes") shards.close();
      await expect.poll(async () => (await status()).members, { interval: 200 }).toEqual([]);
    }
    expect((await status()).queues[0].retrying).toBe(retrying);
  });
});

describe("a leader whose sends hang", () => {
  async function start() {
    const clock = new ManualClock();
    const finishes: (() => void)[] = [];
    const hanging = {
      id: 0,
      dropTopic: () => Promise.reject(topicNotFound("t")),
      send: () => new Promise((resolve) => finishes.push(() => resolve([]))),
    } as unknown as ShardApi;
    const local = { shard: (id: number) => (id === 0 ? hanging : undefined) };
    const listener = await Listener.bind("127.0.0.1:0");
    const common = { clusterId: "c", clock, logger: silentLogger };
    const server = new RpcServer(listener, [forwardingService({ ...common, local })], silentLogger);
    const directory = {
      shard: (id: number) => create(ShardRecordSchema, { id, leader: "a" }),
      shards: () => [],
      broker: () => create(BrokerRecordSchema, { name: "a", address: listener.address, live: true }),
      watchCluster: () => () => undefined,
    };
    const shards = new ClusterShards({ ...common, directory, broker: undefined, local: undefined });
    onTestFinished(() => (shards.close(), listener.close(), server.close()));
    const send = (id = 0) => shards.shard(id)!.send(batchFor(defined()));
    const first = Promise.allSettled([send()]);
    await expect.poll(() => finishes.length).toBe(1);
    return { clock, shards, server, send, first, finishes };
  }

  it("has them time out, and forwards nothing that it does not lead", async () => {
    const { clock, shards, send, first } = await start();
    await expect(send(1)).rejects.toMatchObject({ code: "NOT_LEADER", retryable: true, outcomeUnknown: false });
    for (let second = 0; second < 30; second++) {
      await clock.advance(1000);
      // An answer on the same connection shows that each end has heard the other.
      await expect(shards.shard(0)!.dropTopic("t")).rejects.toMatchObject({ code: "TOPIC_NOT_FOUND" });
    }
    expect(await first).toMatchObject([{ reason: { code: "TIMEOUT", retryable: true, outcomeUnknown: true } }]);
  });

  it("refuses new ones while it shuts down, and answers those that it has begun", async () => {
    const { server, send, first, finishes } = await start();
    const closed = server.close();
    await expect(send()).rejects.toMatchObject({ code: "UNAVAILABLE", retryable: true, outcomeUnknown: false });
    finishes[0]();
    expect(await first).toMatchObject([{ status: "fulfilled" }]);
    await closed;
  });
});

describe("when a broker goes", () => {
  it("definitions wait for the failover, a pull that names its shards ends retryably, and the change is pushed", async () => {
    const cluster = await ownCluster();
    const client = connectTo(cluster.address("a"));
    const { topic, fill, count } = await newTopic(client);
    await fill();
    const pull = client.consumer.pull({ topic, group, maxMessages: 3, shards: [0, 1, 2] });
    await pull.take(3);
    const watch = client.nameServer.watchCluster();
    const before = (await watch.next()).shards[1];
    expect(before.leader).toBe("b");

    await cluster.brokers.get("b")!.close();
    await expect(pull.rest()).rejects.toMatchObject({ status: "UNAVAILABLE", retryable: true });
    await client.admin.updateGroup({ group: { topic, name: group, maxAttempts: 3 } });
    const { shards } = await watch.until((response) => response.shards[1]?.epoch > before.epoch);
    expect(shards[1].version).toBeGreaterThan(before.version);
    await expect.poll(() => count("ready")).toBe(3);
    await fill();
  });

  it("its single topics name it, check-backs go on without it, and both resume", async () => {
    const cluster = await ownCluster();
    const client = connectTo(cluster.nameServer.address);
    const { producer, consumer } = client;
    const checks = producer.checkTransactions({ group });
    await checks.next();
    const asksAbout = async (topic: string) => {
      const { results } = await producer.send({ topic, messages: [{}], transaction: { group, firstCheckMs: 0n } });
      await checks.until(({ transaction }) => transaction?.id === results[0].id);
    };
    const onB = await newTopic(client, { routing: Routing.SINGLE, broker: "b" });
    const onC = await newTopic(client, { routing: Routing.SINGLE, broker: "c" });
    await asksAbout(onC.topic);
    const leases: string[] = [];
    for (const { topic, fill } of [onB, onC]) {
      await fill(1, { queues: [0] });
      leases.push(...leasesOf(await consumer.pull({ topic, group }).take(1)));
    }

    await cluster.brokers.get("c")!.close();
    await expect(onC.fill()).rejects.toMatchObject({
      code: "UNAVAILABLE",
      retryable: true,
      outcomeUnknown: false,
      message: expect.stringContaining(`Broker "c" at ${cluster.address("c")}, which holds the only replica`),
    });
    await expect(consumer.ack({ leases })).rejects.toMatchObject({ code: "UNAVAILABLE", outcomeUnknown: true });
    expect(await onB.count("inFlight")).toBe(0);
    await asksAbout(onB.topic);

    await cluster.startBroker("c");
    await expect.poll(() => onC.fill()).toHaveLength(3);
    await asksAbout(onC.topic);
  });

  it("a group at the latest message misses nothing while its topic spreads, and calls outlive the name server", async () => {
    const cluster = await ownCluster();
    const [a, b] = ["a", "b"].map((name) => connectTo(cluster.address(name)));
    const { topic, fill } = await newTopic(a, { queues: 1 });
    await a.admin.createGroup({ group: { topic, name: group, start: LATEST } });
    await a.admin.seekGroup({ topic, group, to: LATEST });
    const grown = b.admin.updateTopic({ topic: { name: topic, queues: 3 } });
    await expect.poll(() => fill(1, { queues: [1, 2] }), { interval: 1 }).toHaveLength(2);
    await grown;

    await cluster.nameServer.close();
    await fill();
    expect(await b.consumer.pull({ topic, group, maxMessages: 10 }).take(5)).toHaveLength(5);
  });
});
