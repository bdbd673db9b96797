import { create } from "@bufbuild/protobuf";
import { describe, expect, it } from "vitest";
import { GroupSchema } from "../../../gen/gantry/v1/group_pb.js";
import { TopicSchema } from "../../../gen/gantry/v1/topic_pb.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { openFileStore } from "../../../src/cluster/nameserver/store/file-store.js";
import { NameServer } from "../../../src/cluster/nameserver/name-server.js";
import { StoredMetadata } from "../../../src/cluster/nameserver/metadata/stored-metadata.js";
import { SimulatedDisk } from "../../support/simulated-disk.js";

const topicNamed = (name, queues = 2) => create(TopicSchema, { name, queues });
const groupNamed = (name) => create(GroupSchema, { name, topic: "orders" });

const nameServerOn = async (store) => new NameServer(await StoredMetadata.load(store), silentLogger, async () => []);

async function open(shards = [0, 1]) {
  const store = await openFileStore(new SimulatedDisk({ seed: 1 }), "/metadata", silentLogger);
  const nameServer = await nameServerOn(store);
  await nameServer.addShards(shards, "main");
  return { store, nameServer };
}

describe("the name server", () => {
  it("starts each topic on the next shard, and carries on from there when queues are added", async () => {
    const { nameServer } = await open([0, 1, 2]);
    const topics = await Promise.all(
      [..."abc"].map(async (name) => (await nameServer.createTopic(topicNamed(name))).topic),
    );
    expect(topics.map((topic) => topic.queueShards.join(""))).toEqual(["01", "12", "20"]);
    expect(await nameServer.updateTopic(topics[2], topicNamed("c", 4))).toMatchObject({
      version: 2,
      queueShards: [2, 0, 1, 2],
      keyQueues: 2,
    });
    expect(await nameServer.updateTopic(topics[2], topicNamed("c", 3))).toBeUndefined();
  });

  it("gives out rising epochs, above any in the log, and only to the leader", async () => {
    const { nameServer } = await open();
    const taken = await Promise.all([0, 0, 7, 0].map((inLog) => nameServer.takeEpoch(0, "main", inLog)));
    expect(taken.map(({ epoch }) => epoch)).toEqual([1, 2, 8, 9]);
    await expect(nameServer.takeEpoch(0, "other", 0)).rejects.toMatchObject({ code: "NOT_LEADER" });
  });

  it("keeps a tombstone until each shard has confirmed, and leaves nothing of the topic's groups", async () => {
    const { nameServer, store } = await open();
    const { topic } = await nameServer.createTopic(topicNamed("orders"));
    for (let index = 0; index < 120; index++) await nameServer.createGroup(topic.id, groupNamed(`g${index}`));
    await nameServer.deleteTopic(topic.id);
    await expect(nameServer.createGroup(topic.id, groupNamed("late"))).rejects.toMatchObject({
      code: "TOPIC_NOT_FOUND",
    });
    await nameServer.confirmDrop(topic.id, 0);
    const reopened = await nameServerOn(store);
    await reopened.restore({ topics: [topic], groups: [] });
    expect(reopened.assignment(0)).toEqual({ topics: [], groups: [], tombstones: [] });
    expect(reopened.assignment(1).tombstones).toMatchObject([{ id: topic.id, topic: true }]);
    await reopened.confirmDrop(topic.id, 1);
    expect((await store.list()).map(({ key }) => key)).toEqual(["shards/0", "shards/1"]);
  });

  it("agrees with another writer of the same store", async () => {
    const { nameServer, store } = await open();
    const both = [nameServer, await nameServerOn(store)];
    const [first, second] = await Promise.all(both.map((one) => one.createTopic(topicNamed("orders"))));
    expect([first.created, second.created, second.topic.id]).toEqual([true, false, first.topic.id]);
    const taken = await Promise.all(both.map((one) => one.takeEpoch(0, "main", 0)));
    expect(taken.map(({ epoch }) => epoch).sort()).toEqual([1, 2]);
  });

  it("keeps both when the shards hold two topics of one name", async () => {
    const held = [];
    for (let count = 0; count < 2; count++)
      held.push((await (await open()).nameServer.createTopic(topicNamed("orders"))).topic);
    const { nameServer } = await open();
    for (let round = 0; round < 2; round++) await nameServer.restore({ topics: held, groups: [] });
    expect(nameServer.topicNames()).toEqual(["orders", `orders.recovered-${held[1].id}`]);
  });
});
