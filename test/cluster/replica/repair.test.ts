import { describe, expect, it } from "vitest";
import { readFrom } from "../../system/simulation/client.js";
import { baseOf } from "../../system/simulation/cluster.js";
import type { Machine } from "../../system/simulation/machine.js";
import { type Stage, story } from "../../system/simulation/stage.js";

const REPAIRED = "Damage was repaired";
const INSTALLED = "started afresh";
const CUT = "cut a";
const WAITS = "A damaged replica waits";

function flipAt({ shard }: Stage, machine: Machine, position: number): void {
  const path = machine.files(shard, ".log").findLast((one) => baseOf(one) <= position)!;
  machine.disk.flipBit(path, (position - baseOf(path)) * 8);
}

/** The other shards fail over too, and may cut a tail for reasons of their own. */
function logged({ cluster, shard }: Stage, text: string): string[] {
  const isOurs = ({ directory }: Record<string, unknown>) =>
    typeof directory !== "string" || directory.endsWith(`/${shard}`);
  return cluster.logs.filter((line) => line.text.includes(text) && isOurs(line.fields)).map(({ machine }) => machine);
}

describe.each(["stop", "leave"] as const)("a damaged replica, after a %s,", (halt) => {
  it.each([
    ["an old segment", () => 4000],
    ["its last segment", (end: number) => end - 1000],
  ])("with a flipped bit in %s is repaired, and no intact replica is truncated", (_, place) =>
    story(async (stage) => {
      const { a, b, c, world } = stage;
      await stage.fill(60);
      c.kill();
      await stage.inSync(a, b);
      const end = stage.logOf(b).endPosition;
      await b[halt]();
      flipAt(stage, b, place(end));
      a.kill();
      b.start();
      await world.sleep(3000);
      expect(stage.client.servers(stage.shard)).toEqual([]);
      c.start();
      a.start();
      await stage.verdict();
      expect(logged(stage, REPAIRED)).toEqual([b.name]);
      expect([...logged(stage, INSTALLED), ...logged(stage, CUT).filter((name) => name !== b.name)]).toEqual([]);
    })(),
  );

  it(
    "and another repair each other, with no leader and no name server",
    story(async (stage) => {
      const { a, b, c, ns, network, world } = stage;
      await stage.fill(12);
      c.kill();
      await stage.inSync(a, b);
      await Promise.all([a[halt](), b[halt]()]);
      flipAt(stage, a, 2000);
      flipAt(stage, b, 10_000);
      const release = network.stall(({ method }) => method === "repair");
      for (const machine of [a, b]) machine.start();
      await world.until("both to register", () => a.roles && b.roles);
      ns.kill();
      release();
      await world.until("both repairs", () => logged(stage, REPAIRED).length === 2);
      expect(stage.client.servers(stage.shard)).toEqual([]);
      await stage.verdict();
      expect(logged(stage, INSTALLED)).toEqual([]);
    }),
  );

  it(
    "serves the rest when every replica has the same damage",
    story(async (stage) => {
      const { cluster, client, shard, topic } = stage;
      await stage.fill(12);
      await Promise.all(cluster.brokers.map((machine) => machine[halt]()));
      for (const machine of cluster.brokers) {
        flipAt(stage, machine, 2000);
        machine.start();
      }
      const [receipt] = await stage.send("after");
      expect(receipt!.offset).toBeGreaterThanOrEqual(4);
      expect(logged(stage, "No replica can repair").length).toBeGreaterThan(0);
      await expect(client.retry(shard, (api) => api.describeTopic(topic))).resolves.toBeDefined();
    }),
  );
});

describe("a damaged replica", () => {
  it(
    "that leads gives way, if its damage runs into a tail that nobody else has",
    story(async (stage) => {
      const { a, b, c, network } = stage;
      await stage.send("confirmed");
      const committed = stage.logOf(a).endPosition;
      await stage.strand(a, "stranded");
      a.cutPower();
      for (const position of [committed - 20, committed + 20]) flipAt(stage, a, position);
      a.start();
      await stage.ledBy(b, c);
      network.heal();
      expect(await stage.verdict()).toEqual(["confirmed"]);
      expect(logged(stage, INSTALLED)).toEqual([a.name]);
    }),
  );

  it(
    "that is all that is left fills empty ones, with no snapshot to start from",
    story(async (stage) => {
      const { a, b, c, cluster } = stage;
      await stage.fill(12);
      for (const machine of cluster.brokers) machine.kill();
      flipAt(stage, a, 2000);
      for (const machine of [b, c]) machine.wipe();
      for (const machine of cluster.brokers) machine.start();
      expect(await stage.send("after")).toMatchObject([{ offset: 4 }]);
      await stage.inSync(a, b, c);
      await stage.world.until("both snapshots", () => [b, c].every((one) => one.replica(stage.shard)?.isComplete));
      a.kill();
      expect(await stage.send("at a refilled replica")).toMatchObject([{ offset: 5 }]);
    }),
  );
});

describe("two damaged replicas, each with an epoch that the other lacks,", () => {
  /** Leaves both down, and the third replica without any message. Returns where their logs end. */
  async function part(stage: Stage): Promise<number[]> {
    const { a, b, c, world } = stage;
    c.kill();
    await stage.inSync(a, b);
    await stage.fill(12);
    await stage.send("confirmed");
    const epoch = stage.logOf(a).lastEpoch;
    const ends: number[] = [];
    a.kill();
    for (const machine of [b, a]) {
      machine.start();
      await world.until("a new epoch", () => (machine.replica(stage.shard)?.engine?.log.lastEpoch ?? 0) > epoch);
      await world.sleep(500);
      ends.unshift(stage.logOf(machine).endPosition);
      machine.kill();
    }
    return ends;
  }

  it(
    "repair each other where their logs are the same",
    story(async (stage) => {
      const { a, b } = stage;
      await part(stage);
      flipAt(stage, a, 2000);
      flipAt(stage, b, 10_000);
      expect(await stage.verdict()).toEqual(["confirmed"]);
      expect([logged(stage, REPAIRED).length, logged(stage, INSTALLED)]).toEqual([2, []]);
    }),
  );

  it(
    "wait if the damage is in those epochs, until a leader is forced",
    story(async (stage) => {
      const { a, b, cluster, world } = stage;
      const [endOfA, endOfB] = await part(stage);
      flipAt(stage, a, endOfA! - 5);
      flipAt(stage, b, endOfB! - 5);
      for (const machine of cluster.brokers) machine.start();
      await world.sleep(3000);
      expect(stage.client.servers(stage.shard)).toEqual([]);
      expect(logged(stage, WAITS)).toContain(stage.leader.name);
      await stage.force();
      const [receipt] = await stage.send("after");
      expect(receipt!.offset).toBeGreaterThan(1e9);
      await stage.inSync(...cluster.brokers);
      expect(await stage.stored()).toEqual(expect.arrayContaining(["fill-0", "confirmed", "after"]));
    }),
  );
});

describe("a leader whose only in-sync follower is gone for good", () => {
  it(
    "can be forced to go on without what is damaged",
    story(async (stage) => {
      const { a, b, c, world } = stage;
      c.kill();
      await stage.inSync(a, b);
      await stage.fill(12);
      await stage.send("intact");
      await world.sleep(500);
      for (const machine of [a, b]) machine.kill();
      flipAt(stage, a, 2000);
      for (const machine of [a, c]) machine.start();
      await world.sleep(3000);
      expect(stage.client.servers(stage.shard)).toEqual([]);
      expect(await stage.force()).toMatchObject({ after: { leader: a.name } });
      await stage.send("after");
      await stage.inSync(a, c);
      const start = { place: { case: "offsets" as const, value: { queues: { 0: 1n } } } };
      const values: string[] = [];
      for await (const some of readFrom(a.replica(stage.shard)!.api, stage.topic, { start }))
        values.push(...some.map(({ value }) => value));
      expect(values).toEqual(["fill-1", "fill-2", "fill-3", "intact", "after"]);
    }),
  );

  it(
    "can be replaced by force if its replica cannot be opened",
    story(
      async (stage) => {
        const { a, b, c, shard, world } = stage;
        await stage.fill(60);
        await world.until("the first segment to go", () => baseOf(a.files(shard, ".log")[0]!) > 0);
        c.kill();
        await stage.inSync(a, b);
        for (const machine of [a, b]) machine.kill();
        for (const path of a.files(shard, ".snapshot")) a.disk.flipBit(path, 400);
        for (const machine of [a, c]) machine.start();
        await world.sleep(3000);
        expect(await stage.force()).toMatchObject({ after: { leader: c.name } });
        await stage.send("after");
        await stage.inSync(a, c);
      },
      { topic: { maxAgeMs: 500n } },
    ),
  );
});

describe("a replica that has lost its log", () => {
  it(
    "is not elected, even as the only one left, and is filled again",
    story(async (stage) => {
      const { a, b, c, world } = stage;
      await stage.send("confirmed");
      for (const machine of [a, b, c]) machine.cutPower();
      a.wipe();
      a.start();
      await world.sleep(15_000);
      expect(stage.cluster.record(stage.shard).epoch).toBe(1);
      expect(await stage.verdict()).toEqual(["confirmed"]);
      await stage.handTo(a);
      expect(await stage.verdict()).toEqual(["confirmed"]);
    }),
  );

  it(
    "or is far behind, gets a snapshot while the leader serves",
    story(
      async (stage) => {
        const { a, b, c, shard, network, world } = stage;
        c.kill();
        await stage.inSync(a, b);
        await stage.fill(100);
        await world.until("the first segment to go", () => baseOf(a.files(shard, ".log")[0]!) > 0);
        const release = network.stall(({ step }) => step === "seed");
        c.start();
        for (let count = 0; count < 10; count++) {
          await world.sleep(100);
          expect(await stage.offer(a, `meanwhile ${count}`)).toHaveProperty("offset");
        }
        expect(logged(stage, INSTALLED)).toEqual([]);
        release();
        await stage.inSync(a, b, c);
        expect(logged(stage, INSTALLED)).toEqual([c.name]);
        await stage.handTo(c);
        expect(await stage.send("at the refilled replica")).toMatchObject([{ offset: 44 }]);
        await stage.verdict();
      },
      { topic: { maxAgeMs: 500n } },
    ),
  );

  it(
    "and has no room for a snapshot does not keep its leader from deleting segments",
    story(
      async (stage) => {
        const { a, b, c, shard, world } = stage;
        const oldest = () => baseOf(a.files(shard, ".log")[0]!);
        c.kill();
        await stage.inSync(a, b);
        await stage.fill(100);
        await world.until("the first segment to go", () => oldest() > 0);
        c.onDiskChange = (path) => void (path.includes(".seed") && c.disk.failNextWrite(/\.seed/, "ENOSPC"));
        c.start();
        await world.until("a snapshot to fail", () => logged(stage, "cannot follow").length > 0);
        const end = stage.logOf(a).endPosition;
        await stage.fill(100);
        await world.until("newer segments to go", () => oldest() > end);
        c.onDiskChange = () => undefined;
        c.disk.clearFaults();
        await stage.verdict();
      },
      { topic: { maxAgeMs: 500n } },
    ),
  );
});
