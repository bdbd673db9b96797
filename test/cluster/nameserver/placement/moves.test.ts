import { describe, expect, it } from "vitest";
import { Replication, Routing } from "../../../../gen/gantry/v1/topic_pb.js";
import { GantryError } from "../../../../src/common/model/errors.js";
import { Operator } from "../../../system/simulation/changes.js";
import type { Machine } from "../../../system/simulation/machine.js";
import { type Stage, story } from "../../../system/simulation/stage.js";

const SINGLE = { topic: { routing: Routing.SINGLE, broker: "a" } };
const changesOf = ({ ns }: Stage) => ns.roles!.nameServer.changes;
const leadersOf = ({ cluster }: Stage) => cluster.records.map(({ leader }) => leader).sort();
const replicasOf = ({ cluster, shard }: Stage) => cluster.record(shard).replicas.toSorted();

/** Whether the broker has a segment of the shard, wherever it keeps it. */
const keeps = (machine: Machine, text: string) =>
  machine.disk.paths().some((path) => path.endsWith(".log") && Buffer.from(machine.disk.getFile(path)).includes(text));

describe("a broker that joins", () => {
  it(
    "from a new zone takes a replica of each shard that had two in one zone",
    story(
      async (stage) => {
        const { cluster, world } = stage;
        const operator = new Operator(cluster);
        await changesOf(stage).configure({ rebalanceAfterMs: 500 });
        await stage.send("early");
        for (const zone of ["east", "east", "east", "west", "north"]) await operator.join(zone);
        await operator.remove(stage.a);
        const zonesOf = (names: string[]) => names.map((name) => cluster.machine(name).options.zone).sort();
        const isSpread = () => cluster.records.every(({ replicas }) => zonesOf(replicas).join() === "east,north,west");
        await world.until("three zones for every shard", isSpread);
        await operator.atRest();
        const before = cluster.records.map(({ replicas }) => replicas);
        await world.sleep(3000);
        expect(cluster.records.map(({ replicas }) => replicas)).toEqual(before);
        expect(await stage.verdict()).toEqual(["early"]);
      },
      { brokers: 1 },
    ),
  );
});

describe("a drain", () => {
  it(
    "replicates at the set rate while sends go on, keeps three replicas in sync throughout, and outlives the name server",
    story(async (stage) => {
      const { a, cluster, world, shard, ns } = stage;
      const operator = new Operator(cluster);
      await changesOf(stage).configure({ copyBytesPerSecond: 20 * 1024, rebalanceAfterMs: 0 });
      await stage.fill(120);
      const d = await operator.join();
      await cluster.healthy();
      const startMs = world.nowMs;
      await changesOf(stage).drain(a.name);
      await world.sleep(1000);
      ns.kill();
      ns.start();
      while (replicasOf(stage).includes(a.name)) {
        // More than the rate, which must not keep the new replica from catching up.
        await stage.fill(6);
        await world.sleep(200);
        expect(cluster.record(shard).inSync.length).toBeGreaterThanOrEqual(3);
        expect(world.nowMs - startMs).toBeLessThan(9000);
      }
      // 120 KiB at 20 KiB/s plus the 30 KiB/s that are being sent. The last stretch is not throttled.
      expect(world.nowMs - startMs).toBeGreaterThan(2400);
      expect(replicasOf(stage)).toContain(d.name);
      await operator.remove(a);
      await world.until("its files to go", () => !a.disk.paths().some((path) => path.includes("/shards/")));
      expect(cluster.count("A shard has a new leader")).toBe(0);
      await stage.verdict();
    }),
  );

  it(
    "of a single shard goes on serving when the new broker dies, and moves it once that is back",
    story(
      async (stage) => {
        const { a, cluster, world, network, shard } = stage;
        const b = cluster.machine("b");
        await stage.send("before");
        const release = network.stall(
          ({ from, step }) =>
            from === a.name &&
            step === "swap" &&
            replicasOf(stage).length === 2 &&
            cluster.record(shard).inSync.length === 2,
        );
        await changesOf(stage).drain(a.name);
        await stage.inSync(a, b);
        b.kill();
        release();
        await world.until("an end of the move", () => cluster.record(shard).inSync.length === 1 || stage.leader === b);
        await stage.send("meanwhile");
        b.start();
        await new Operator(cluster).remove(a);
        expect(replicasOf(stage)).toEqual(["b"]);
        b.kill();
        expect(await stage.verdict()).toEqual(["before", "meanwhile"]);
      },
      { ...SINGLE, brokers: 2 },
    ),
  );

  it(
    "is undone through a broker that has yet to hear of it",
    story(async (stage) => {
      const { a, b, ns, network, world } = stage;
      const release = network.stall(({ from, to }) => from === ns.name && to === b.name);
      await changesOf(stage).drain(a.name);
      world.after(200, release);
      await b.roles!.nameServer.changes.undrain(a.name);
      expect(ns.roles!.nameServer.broker(a.name)!.draining).toBe(false);
    }),
  );

  it(
    "frees a shard that waits for its dead second replica",
    story(
      async (stage) => {
        const { a, b, cluster } = stage;
        await stage.send("before");
        b.cutPower();
        await stage.world.sleep(8000);
        expect(await stage.offer(a, "refused")).toBeInstanceOf(GantryError);
        await new Operator(cluster).remove(b);
        await stage.send("after");
        expect(await stage.verdict()).toEqual(["before", "after"]);
      },
      { brokers: 2 },
    ),
  );
});

describe("a broker that stays dead", () => {
  it(
    "is replaced once another is free, and deletes its replica on its return only while the shard has a leader",
    story(async (stage) => {
      const { a, b, c, cluster, world, shard } = stage;
      await changesOf(stage).configure({ replaceAfterMs: 2000, rebalanceAfterMs: 0 });
      await stage.send("before");
      c.kill();
      await world.sleep(4000);
      expect(replicasOf(stage)).toContain(c.name);
      const d = await new Operator(cluster).join();
      await world.until("the dead replica to be dropped", () => !replicasOf(stage).includes(c.name));
      await stage.inSync(a, b, d);

      for (const machine of [a, b, d]) machine.kill();
      await world.sleep(1000);
      c.start();
      await world.sleep(1000);
      expect(keeps(c, "before")).toBe(true);
      for (const machine of [a, b, d]) machine.start();
      await world.until("its replica to be deleted", () => c.files(shard).length === 0);
      expect(await stage.verdict()).toEqual(["before"]);
    }),
  );
});

describe("a broker that is told to stop", () => {
  it(
    "hands over, loses no async send, is not waited for, and leads again once it is back",
    story(
      async (stage) => {
        const { a, b, c, cluster, world, network, ns } = stage;
        const before = leadersOf(stage);
        const release = network.stall(({ from, step }) => from === a.name && step === "bytes");
        expect(await stage.offer(a, "only on the leader")).toMatchObject({ offset: 0 });
        world.after(200, release);
        await a.leave();
        expect(cluster.records.flatMap(({ inSync }) => inSync)).not.toContain(a.name);
        // So nothing is left for a name server to do, which matters when it stops with the broker.
        ns.kill();
        await stage.ledBy(b, c);
        expect(await stage.offer(stage.leader, "at once")).toMatchObject({ offset: 1 });
        for (const machine of [ns, a]) machine.start();
        await world.until("leaders to spread out", () => leadersOf(stage).join() === before.join());
        expect(await stage.verdict()).toEqual(["only on the leader", "at once"]);
        expect(cluster.count("A shard has a new leader")).toBe(0);
      },
      { topic: { replication: Replication.ASYNC } },
    ),
  );

  it.each([
    ["the name server is down", 500, ({ ns }: Stage) => ns.kill()],
    ["the name server is frozen", 6000, ({ ns }: Stage) => ns.process!.freeze()],
    ["its followers' disks hang", 7000, ({ b, c }: Stage) => [b, c].forEach((one) => one.hangDisk())],
  ])("stops all the same if %s", (_, limitMs, injectFault) =>
    story(async (stage) => {
      injectFault(stage);
      await stage.offer(stage.a, "last");
      const startMs = stage.world.nowMs;
      await stage.a.leave();
      expect(stage.world.nowMs - startMs).toBeLessThan(limitMs);
    })(),
  );
});

describe("a forced leader", () => {
  it(
    "is refused while an in-sync replica lives, and never comes by itself; replicas that return are kept aside and refilled",
    story(async (stage) => {
      const { a, b, c, cluster, world, shard } = stage;
      await stage.send("kept");
      c.kill();
      await stage.inSync(a, b);
      const [lost] = await stage.send("given up");
      a.kill();
      await world.sleep(1000);
      await expect(stage.force()).rejects.toMatchObject({ code: "CLUSTER_CONFLICT" });
      b.kill();
      c.start();
      await world.sleep(15_000);
      expect(stage.client.servers(shard)).toEqual([]);

      expect(await stage.force()).toMatchObject({
        after: { leader: c.name },
        newestKeptAtMs: expect.toSatisfy((ms) => ms > 0),
      });
      const [next] = await stage.send("after");
      expect(next!.offset).toBeGreaterThan(lost!.offset);
      for (const machine of [a, b]) machine.start();
      await cluster.converged();
      expect([a, b].map((machine) => keeps(machine, "given up"))).toEqual([true, true]);
      c.kill();
      expect(await stage.send("later")).toMatchObject([{ offset: next!.offset + 1 }]);
      expect(await stage.stored()).toEqual(["kept", "after", "later"]);
    }),
  );

  it(
    "gets a wiped broker's single shard going again, each time past all earlier offsets",
    story(async (stage) => {
      const { a, world, shard } = stage;
      let [last] = await stage.send("first");
      for (const value of ["second", "third"]) {
        a.kill();
        a.wipe();
        a.start();
        await world.sleep(5000);
        expect(stage.client.servers(shard)).toEqual([]);
        await stage.force();
        const [receipt] = await stage.send(value);
        expect(receipt!.offset).toBeGreaterThan(last!.offset);
        expect(await stage.stored()).toEqual([value]);
        last = receipt;
      }
    }, SINGLE),
  );

  it(
    "on an empty replica passes two earlier ones, made seconds before",
    story(async (stage) => {
      const { a, b, c, cluster, world } = stage;
      let last = 0;
      for (const [wiped, leader] of [
        [cluster.brokers, a],
        [[a, b], c],
        [cluster.brokers, c],
      ] as const) {
        await stage.inSync(a, b, c);
        await world.sleep(500);
        c.kill();
        await stage.inSync(a, b);
        for (const machine of [a, b]) machine.kill();
        for (const machine of wiped) machine.wipe();
        for (const machine of cluster.brokers) machine.start();
        await world.sleep(4000);
        await stage.force(leader.name);
        const [receipt] = await stage.send(`after ${last}`);
        expect(receipt!.offset).toBeGreaterThan(last);
        last = receipt!.offset;
      }
    }),
  );

  it(
    "passes all earlier offsets whatever the clocks say",
    story(async (stage) => {
      const { a, world } = stage;
      let [last] = await stage.send("first");
      for (const stepDays of [365, 0, -1, 200 * 365, -20 * 365, 0, 0]) {
        a.kill();
        a.wipe();
        world.wallStepMs = stepDays * 86_400_000;
        a.start();
        await world.sleep(5000);
        await stage.force();
        const [receipt] = await stage.send(`after ${last!.offset}`);
        expect(receipt!.offset).toBeGreaterThan(last!.offset);
        last = receipt;
      }
    }, SINGLE),
  );

  it(
    "on another broker leaves a dead broker's single shard on its disk",
    story(async (stage) => {
      const { a, world, cluster } = stage;
      await stage.send("given up");
      a.kill();
      await world.sleep(1000);
      await stage.force("b");
      await stage.send("after");
      a.start();
      await cluster.converged();
      await world.sleep(3000);
      expect([keeps(a, "given up"), replicasOf(stage), await stage.stored()]).toEqual([true, ["b"], ["after"]]);
    }, SINGLE),
  );
});
