import { create } from "@bufbuild/protobuf";
import { expect, it, vi } from "vitest";
import { SeekSchema } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { FindMessagesRequestSchema } from "../../../gen/gantry/v1/admin_pb.js";
import { DeliveryState } from "../../../gen/gantry/v1/group_pb.js";
import { Edge } from "../../../gen/gantry/v1/message_pb.js";
import { Replication } from "../../../gen/gantry/v1/topic_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { FollowerFeed } from "../../../src/cluster/replica/leader/follower-feed.js";
import { Producer } from "../../system/simulation/producer.js";
import { story } from "../../system/simulation/stage.js";
import { incoming } from "../../support/shard-harness.js";

const MIB = 1024 * 1024;

it(
  "a commit that is repeated at a new leader stores nothing, and a rollback there is refused",
  story(async (stage) => {
    const { a, b, c, client, shard, topic } = stage;
    const [id] = await new Producer(stage, shard).send(topic, [[{ value: "half" }]], true);
    const end = (outcome: Outcome) => client.retry(shard, (api) => api.endTransaction(id!, outcome));
    stage.history.commit("half");
    const answers = await Promise.all([end(Outcome.COMMIT), end(Outcome.COMMIT)]);
    a.cutPower();
    await stage.ledBy(b, c);
    await expect(end(Outcome.ROLLBACK)).rejects.toMatchObject({ code: "TRANSACTION_CONFLICT" });
    expect([...answers, await end(Outcome.COMMIT)]).toMatchObject(Array(3).fill({ queue: 0, offset: 0n }));
    expect(await stage.verdict()).toEqual(["half"]);
  }),
);

it(
  "10,000 timers that fire through a stop, a kill and a power cut of leaders come once each, and none early",
  story(
    async (stage) => {
      const { client, cluster, shard, topic, world } = stage;
      // It keeps what has fired for the verdict.
      await cluster.group(topic, { name: "billing" });
      const drafts = Array.from({ length: 10_000 }, (_, index) => ({
        value: `t${index}`,
        delayMs: 500 * (1 + Math.floor(index / 167)),
      }));
      await new Producer(stage, shard).send(topic, [drafts]);
      const sentAtMs = world.nowMs;
      const pending = async () => Number((await client.retry(shard, (api) => api.describeTopic(topic))).delayed);
      for (const end of ["stop", "kill", "cutPower"] as const) {
        await world.sleep(world.between(2000, 4000));
        expect(await pending()).toSatisfy((count) => count > 0 && count < drafts.length);
        const old = stage.leader;
        await old[end]();
        await stage.ledBy(...cluster.brokers.filter((machine) => machine !== old));
        const ahead = drafts.filter(({ delayMs }) => sentAtMs + delayMs > world.nowMs).length;
        await world.sleep(500);
        expect(await pending()).toBeLessThanOrEqual(ahead);
        old.start();
        await cluster.healthy();
      }
      await world.sleep(sentAtMs + 30_500 - world.nowMs);
      expect(await stage.verdict()).toEqual(drafts.map(({ value }) => value));
    },
    { segmentBytes: MIB, topic: { retentionMs: 5000n } },
  ),
);

it(
  "a paused follower is sent a bounded amount, and an async producer is held back until it goes on",
  story(
    async (stage) => {
      const { a, client, cluster, network, shard, topic, world } = stage;
      await stage.send("before");
      const frames = vi.spyOn(FollowerFeed.prototype, "send" as never);
      const release = network.stall(({ step }) => step === "bytes");
      const batch = { topic, messages: [incoming(topic, { body: Buffer.alloc(MIB) })] };
      let answered = 0;
      const sending = (async () => {
        for (; answered < 20; answered++) await client.call(a, shard, (api) => api.send(batch), 10_000);
      })();
      await world.sleep(1000);
      const sentBytes = frames.mock.calls.reduce((sum, [bytes]) => sum + (bytes?.length ?? 0), 0);
      frames.mockRestore();
      expect(answered).toBe(15);
      expect(sentBytes).toSatisfy((bytes) => bytes > MIB && bytes < 10 * MIB);
      release();
      await sending;
      await cluster.converged();
    },
    { brokers: 2, segmentBytes: 4 * MIB, topic: { replication: Replication.ASYNC } },
  ),
);

it(
  "a new leader knows that a seek passed a message",
  story(async (stage) => {
    const { a, b, c, client, cluster, shard, topic } = stage;
    const { group } = await cluster.group(topic, { name: "billing" });
    await client.retry(shard, (api) => api.defineGroup({ topic, group }));
    await stage.send("passed");
    const version = group.version + 1;
    const seek = create(SeekSchema, { version, to: { place: { case: "edge", value: Edge.LATEST } } });
    await client.retry(shard, (api) => api.defineGroup({ topic, group: { ...group, version, seek } }));
    a.cutPower();
    await stage.ledBy(b, c);
    const request = create(FindMessagesRequestSchema, { by: { case: "at", value: {} } });
    const { messages } = await client.retry(shard, (api) => api.find(topic, request, { size: 1, token: "" }));
    expect(messages[0]!.standings).toMatchObject([{ state: DeliveryState.PASSED_BY_SEEK }]);
  }),
);
