import { describe, expect, it } from "vitest";
import { baseOf } from "../simulation/cluster.js";
import type { Machine } from "../simulation/machine.js";
import { type Stage, story } from "../simulation/stage.js";

const REPAIRED = "Damage was repaired";
const SEEDED = "started afresh";
const CUT = "cut a";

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

describe.each(["stop", "leave"] as const)("a damaged copy, after a %s,", (halt) => {
  it.each([
    ["an old segment", () => 4000],
    ["its last segment", (end: number) => end - 1000],
  ])("with a flipped bit in %s is repaired, and no sound copy is cut", (_, place) =>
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
      expect([...logged(stage, SEEDED), ...logged(stage, CUT).filter((name) => name !== b.name)]).toEqual([]);
    })(),
  );

  it(
    "and another mend each other, with no leader and no name server",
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
      expect(logged(stage, SEEDED)).toEqual([]);
    }),
  );

  it(
    "serves the rest when every copy has the same damage",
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
      expect(logged(stage, "No copy can repair").length).toBeGreaterThan(0);
      await expect(client.insist(shard, (api) => api.describeTopic(topic))).resolves.toBeDefined();
    }),
  );
});

describe("a damaged copy", () => {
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
      expect(logged(stage, SEEDED)).toEqual([a.name]);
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
      await stage.world.until("both seeds", () => [b, c].every((one) => one.replica(stage.shard)?.isWhole));
      a.kill();
      expect(await stage.send("at a seeded copy")).toMatchObject([{ offset: 5 }]);
    }),
  );
});

describe("a copy that has lost its log", () => {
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
    "or is far behind, is seeded while the leader serves",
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
        expect(logged(stage, SEEDED)).toEqual([]);
        release();
        await stage.inSync(a, b, c);
        expect(logged(stage, SEEDED)).toEqual([c.name]);
        await stage.handTo(c);
        expect(await stage.send("at the seeded copy")).toMatchObject([{ offset: 44 }]);
        await stage.verdict();
      },
      { topic: { maxAgeMs: 500n } },
    ),
  );

  it(
    "and has no room for a seed does not keep its leader from deleting segments",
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
        await world.until("a seed to fail", () => logged(stage, "cannot follow").length > 0);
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
