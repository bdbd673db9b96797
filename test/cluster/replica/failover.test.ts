import { create } from "@bufbuild/protobuf";
import { describe, expect, it } from "vitest";
import { TopicCalls } from "../../../gen/gantry/peer/v1/topic_calls_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import type { Receipt } from "../../../src/common/model/encoding/send-results.js";
import type { ShardApi } from "../../../src/common/model/shard-api.js";
import { OnDeadLetter } from "../../../gen/gantry/v1/group_pb.js";
import { Replication } from "../../../gen/gantry/v1/topic_pb.js";
import type { Shard } from "../../support/lone-shard.js";
import { bodyOf, RecordingMember } from "../../support/shard-harness.js";
import { readFrom } from "../../system/simulation/client.js";
import { Producer } from "../../system/simulation/producer.js";
import { story } from "../../system/simulation/stage.js";

const UNKNOWN = { outcomeUnknown: true };

describe("a failover", () => {
  it(
    "leaves a leader that is cut off unable to confirm, and later makes its log match",
    story(async (stage) => {
      const { a, b, c, network, cluster } = stage;
      await stage.send("before");
      const heal = network.isolate(a.name);
      const atOld = stage.offer(a, "at the old leader", 20_000);
      const leader = await stage.ledBy(b, c);
      expect(await stage.offer(a, "there again")).toBeInstanceOf(Error);
      expect(await stage.offer(leader, "at the new leader")).toMatchObject({ offset: 1 });
      expect(await atOld).toMatchObject(UNKNOWN);
      heal();
      expect(await stage.verdict()).toEqual(["before", "at the new leader"]);
      expect(cluster.count("cut a tail")).toBeGreaterThan(0);
    }),
  );

  it(
    "has no replaced leader deny an id that its successor has given",
    story(async (stage) => {
      const { a, b, c, client, network, shard, topic } = stage;
      await stage.send("before");
      await stage.world.sleep(500);
      network.isolate(a.name);
      const leader = await stage.ledBy(b, c);
      const id = (await stage.offer(leader, "at the new leader")) as Receipt;
      const askAt = (machine: typeof a, id: Receipt) => {
        const reply = create(TopicCalls.method.storeReply.input, { id });
        const calls: ((api: ShardApi) => Promise<unknown>)[] = [
          (api) => api.cancelDelayed(topic, id),
          (api) => api.endTransaction(id, Outcome.COMMIT),
          (api) => api.administer(TopicCalls.method.storeReply, { topic }, reply),
        ];
        return Promise.all(calls.map((call) => client.call(machine, shard, call, 500).catch(({ code }) => code)));
      };
      expect(await askAt(a, id)).toEqual(["TIMEOUT", "TIMEOUT", "TIMEOUT"]);
      const unknown = ["MESSAGE_NOT_FOUND", "TRANSACTION_NOT_FOUND", "MESSAGE_NOT_FOUND"];
      expect(await askAt(leader, { ...id, epoch: id.epoch + 1 })).toEqual(unknown);
    }),
  );

  it(
    "gives no offset to two messages when the leader and the name server lose power together",
    story(async (stage) => {
      const { a, ns } = stage;
      await stage.send("before");
      const release = await stage.strand(a, "unconfirmed");
      const unsynced = stage.offer(a, "in flight");
      await stage.world.sleep(1.5);
      for (const machine of [a, ns]) machine.cutPower();
      release();
      for (const machine of [a, ns]) machine.start();
      await stage.send("after");
      expect(await unsynced).toMatchObject(UNKNOWN);
      expect((await stage.verdict()).filter((value) => /before|after/.test(value))).toEqual(["before", "after"]);
    }),
  );

  it("never brings back a tail that was truncated, at whichever step the power goes", async () => {
    for (const changes of [1, 2, 3, 4, 5, 6, 7, 8, 10]) {
      await story(async (stage) => {
        const { a, b, c, world } = stage;
        await stage.send("before");
        await stage.strand(a, "discarded");
        a.cutPower();
        await stage.ledBy(b, c);
        await stage.send("kept");
        let count = 0;
        a.onDiskChange = (path) => {
          if ((count > 0 || path.includes(".torn")) && ++count === changes) world.after(0.5, () => a.cutPower());
        };
        a.start();
        await world.until("the power cut", () => !a.powered);
        a.start();
        stage.network.heal();
        await stage.handTo(a);
        await stage.send("after");
        expect(await stage.verdict()).toEqual(["before", "kept", "after"]);
      })();
    }
  });

  it(
    "carries over the topic, a group's progress, an open transaction and a timer",
    story(async (stage) => {
      const { a, b, c, client, cluster, shard, topic, world } = stage;
      const ref = await cluster.group(topic, { name: "billing" });
      const join = (maxMessages: number) =>
        client.retry(shard, async (api) => {
          const member = new RecordingMember(api as Shard, { maxMessages });
          member.membership = await api.join(ref, { id: "m", name: "", concurrency: 0, keepsSequence: false }, member);
          member.membership.wake();
          return member;
        });
      await stage.send("1", "2", "3", "4");
      const producer = new Producer(stage, shard);
      const [half] = await producer.send(topic, [[{ value: "half" }]], true);
      await producer.send(topic, [[{ value: "delayed", delayMs: 8000 }]]);
      const first = await join(2);
      await world.until("two deliveries", () => first.held.size === 2);
      await client.call(a, shard, () => first.ack());
      a.cutPower();

      await stage.ledBy(b, c);
      expect(await client.retry(shard, (api) => api.describeTopic(topic))).toMatchObject({
        delayed: 1n,
        undecided: 1n,
      });
      stage.history.commit("half");
      await client.retry(shard, (api) => api.endTransaction(half!, Outcome.COMMIT));
      const second = await join(10);
      await world.until("the timer", () => second.received.length >= 4);
      expect(second.received.map(bodyOf)).toEqual(["3", "4", "half", "delayed"]);
      await stage.verdict();
    }),
  );

  it(
    "answers a resend at the new leader with the first receipt",
    story(async (stage) => {
      const { a, client, world, shard } = stage;
      await stage.send("before");
      const { epoch } = stage.cluster.record(shard);
      client.lostReplyChance = 1;
      const sent = stage.send("once");
      await world.sleep(200);
      a.cutPower();
      client.lostReplyChance = 0;
      expect(await sent).toMatchObject([{ epoch, offset: 1 }]);
      expect(stage.cluster.record(shard).epoch).toBe(epoch + 1);
      expect(await stage.verdict()).toEqual(["before", "once"]);
    }),
  );

  it(
    "keeps a confirmed message that the followers never heard was committed",
    story(async (stage) => {
      const { a, b, c, network, shard, world } = stage;
      await stage.send("before");
      await world.sleep(100);
      const sent = stage.offer(a, "confirmed");
      const end = stage.logOf(a).endPosition;
      network.stall(
        ({ from, to }) =>
          from === a.name && [b.name, c.name].includes(to) && stage.logOf(stage.cluster.machine(to)).endPosition > end,
      );
      expect(await sent).toMatchObject({ offset: 1 });
      for (const follower of [b, c]) expect(follower.replica(shard)!.engine!.committed).toBe(end);
      network.heal();
      for (const machine of [a, b, c]) machine.cutPower();
      for (const machine of [b, c]) machine.start();
      await stage.ledBy(b, c);
      expect(await stage.verdict()).toEqual(["before", "confirmed"]);
    }),
  );

  it(
    "ends with identical logs after leaders that each wrote what nobody else got, or nothing",
    story(
      async (stage) => {
        const { a, b, network, cluster, shard, world } = stage;
        await stage.send("before");
        await stage.strand(a, "stranded");
        // From here on each leader's epoch record reaches no other replica.
        network.stall(({ method }) => method === "follow");
        const { epoch } = cluster.record(shard);
        for (const [turn, [from, to]] of (
          [
            [a, b],
            [b, a],
            [a, b],
            [b, a],
          ] as const
        ).entries()) {
          from.kill();
          to.start();
          const isEmpty = turn === 2;
          const release = network.stall(({ step }) => isEmpty && step === "swapAnswer");
          await world.until("the next epoch", () => cluster.record(shard).epoch === epoch + turn + 1);
          await world.sleep(100);
          expect([stage.leader.name, stage.logOf(to).lastEpoch === epoch + turn + 1]).toEqual([to.name, !isEmpty]);
          if (isEmpty) to.kill();
          release();
        }
        network.heal();
        b.start();
        await stage.send("after");
        expect(await stage.verdict()).toEqual(["before", "stranded", "after"]);
        expect(cluster.count("cut a tail")).toBeGreaterThan(0);
      },
      { brokers: 2 },
    ),
  );

  it(
    "loses nothing when both followers are cut off in turn and then the leader loses power",
    story(async (stage) => {
      const { a, b, c, network } = stage;
      network.isolate(c.name);
      await stage.send("without c");
      await stage.inSync(a, b);
      network.isolate(b.name);
      expect(await stage.offer(a, "alone", 10_000)).toMatchObject(UNKNOWN);
      a.cutPower();
      network.heal();
      await stage.ledBy(b);
      await stage.send("after");
      expect((await stage.verdict()).filter((value) => value !== "alone")).toEqual(["without c", "after"]);
    }),
  );

  it.each([
    ["is killed", 2000, (machine) => machine.kill()],
    ["freezes", 5000, (machine) => machine.process.freeze()],
    ["has a disk that hangs", 8000, (machine) => machine.hangDisk()],
  ])("lets sends resume soon after a leader %s", (_, limitMs, injectFault) =>
    story(async (stage) => {
      await stage.send("before");
      const startMs = stage.world.nowMs;
      injectFault(stage.a);
      const waiting = stage.send("waiting");
      // That producer picks at random among those who claim the shard, and would be timed by its luck.
      const successor = () => stage.client.servers(stage.shard).find((machine) => machine !== stage.a);
      while (!successor()) await stage.world.sleep(10);
      expect(await stage.offer(successor()!, "after")).toHaveProperty("offset");
      expect(stage.world.nowMs - startMs).toBeLessThan(limitMs);
      await waiting;
      stage.a.kill();
      expect((await stage.verdict()).sort()).toEqual(["after", "before", "waiting"]);
    })(),
  );
});

describe("a dead letter", () => {
  it(
    "lets the next message of its key go only once it is committed",
    story(async (stage) => {
      const { client, cluster, network, shard, topic, world } = stage;
      const ref = await cluster.group(topic, { name: "billing", onDeadLetter: OnDeadLetter.CONTINUE });
      const drafts = ["poison", "next"].map((value) => ({ value, orderKey: "k" }));
      await new Producer(stage, shard).send(topic, [drafts]);
      const member = await client.retry(shard, async (api) => {
        const joined = new RecordingMember(api as Shard, { maxMessages: 2 });
        joined.membership = await api.join(ref, { id: "m", name: "", concurrency: 0, keepsSequence: false }, joined);
        joined.membership.wake();
        return joined;
      });
      await world.until("a delivery", () => member.held.size === 1);
      const release = network.stall(({ step }) => step === "bytes");
      const failed = member.nack(member.holding, { giveUp: true });
      member.membership.wake();
      await world.sleep(500);
      expect(member.received.map(bodyOf)).toEqual(["poison"]);
      release();
      await failed;
      await world.until("the next message", () => member.received.length === 2);
    }),
  );
});

describe("an async topic", () => {
  const topic = { replication: Replication.ASYNC };

  it(
    "can lose what only the leader had to a failover, but nothing that a reader saw",
    story(
      async (stage) => {
        const { a, b, c, network, history, client, world } = stage;
        await stage.send("copied");
        await world.sleep(100);
        network.isolate(a.name);
        expect(await stage.offer(a, "only at the leader")).toMatchObject({ offset: 1 });
        const seen = await client.readAll(stage.topic);
        for (const message of seen) history.read("orders", message);
        expect(seen.map(({ value }) => value)).toEqual(["copied"]);
        await stage.ledBy(b, c);
        a.kill();
        history.failover();
        expect(await stage.send("after")).toMatchObject([{ offset: 1 }]);
        network.heal();
        expect(await stage.verdict()).toEqual(["copied", "after"]);
      },
      { topic },
    ),
  );

  it(
    "loses nothing to a power cut that the leader comes back from as leader",
    story(
      async (stage) => {
        const { a, network } = stage;
        await stage.send("copied");
        network.stall(({ step }) => step === "bytes");
        expect(await stage.offer(a, "only at the leader")).toMatchObject({ offset: 1 });
        a.cutPower();
        a.start();
        network.heal();
        expect(await stage.verdict()).toEqual(["copied", "only at the leader"]);
      },
      { topic },
    ),
  );

  it(
    "confirms no timer or half message before every in-sync replica has it",
    story(
      async (stage) => {
        const { network, shard, world } = stage;
        await stage.send("before");
        const release = network.stall(({ step }) => step === "bytes");
        let confirmed = 0;
        const sends = [
          new Producer(stage, shard).send(stage.topic, [[{ value: "delayed", delayMs: 60_000 }]]),
          new Producer(stage, shard).send(stage.topic, [[{ value: "half" }]], true),
        ].map((sent) => sent.then(() => confirmed++));
        await world.sleep(500);
        expect(confirmed).toBe(0);
        release();
        await Promise.all(sends);
      },
      { topic },
    ),
  );
});

describe("a follower's own replica", () => {
  it(
    "is read up to the commit point, and no further",
    story(async (stage) => {
      const { a, b, c, network, shard, topic, world } = stage;
      const readAtB = async () => {
        const values: string[] = [];
        for await (const some of readFrom(b.roles!.broker!.replicaReader(shard, topic)!, topic)) {
          values.push(...some.map(({ value }) => value));
        }
        return values;
      };
      await stage.send("committed");
      const release = network.isolate(c.name);
      expect(await stage.offer(a, "not yet")).toMatchObject(UNKNOWN);
      expect(stage.logOf(b).syncedPosition).toBe(stage.logOf(a).endPosition);
      expect(await readAtB()).toEqual(["committed"]);
      release();
      await world.sleep(200);
      expect(await readAtB()).toEqual(["committed", "not yet"]);
    }),
  );
});
