import { describe, expect, it } from "vitest";
import { ElectedCluster } from "../../system/simulation/election.js";
import { story } from "../../system/simulation/stage.js";
import { World } from "../../system/simulation/world.js";

/** Longer than any wait for a broker. */
const DRAIN_MS = 12_000;
const DOWN = "A broker is down";
const FAILOVER = "A shard has a new leader";

describe("a name server that is stopping", () => {
  it(
    "does not give a shard back to its own broker when the successor is slow to start",
    story(
      async (stage) => {
        const { ns, b, c, cluster, network } = stage;
        expect(stage.a).toBe(ns);
        await stage.send("before");
        const release = network.stall(({ step }) => step === "hello");
        ns.drainMs = DRAIN_MS;
        await ns.leave();
        expect(cluster.count("Stopping before these shards were handed over")).toBe(1);
        expect([b, c]).toContain(stage.leader);
        expect([cluster.count(DOWN), cluster.count(FAILOVER)]).toEqual([0, 0]);
        release();
        expect(await stage.verdict()).toEqual(["before"]);
      },
      { combined: true },
    ),
  );

  it(
    "does not take its own closed port for the loss of its brokers",
    story(async ({ ns, cluster }) => {
      ns.drainMs = DRAIN_MS;
      await ns.leave();
      expect(cluster.count(DOWN)).toBe(0);
    }),
  );

  it("on etcd marks no broker down either", () => {
    const world = new World(1);
    return world.run(async () => {
      const cluster = new ElectedCluster(world);
      await cluster.start();
      const active = cluster.active!;
      active.drainMs = DRAIN_MS;
      await active.leave();
      expect(cluster.logs.filter(({ machine, text }) => machine === active.name && text === DOWN)).toEqual([]);
      active.start();
      await cluster.healthy();
    });
  });
});

describe("a broker that is stopping", () => {
  it(
    "is passed over in a failover, though its log is the longest",
    story(async (stage) => {
      const { a, b, c, network, world } = stage;
      network.stall(({ to, step }) => to === c.name && step === "bytes");
      await stage.offer(a, "not on every replica");
      // Its leader never hears that it is leaving, so it stays in the in-sync set.
      network.stall(({ from, step }) => from === b.name && step === "confirm");
      b.drainMs = DRAIN_MS;
      const left = b.leave();
      await world.sleep(500);
      a.kill();
      await world.until("a failover", () => stage.leader !== a);
      expect(stage.leader.name).toBe(c.name);
      network.heal();
      await left;
      await stage.verdict();
    }),
  );
});
