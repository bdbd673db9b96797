// ELECTION_SEEDS=from-to picks other seeds.
import { describe, expect, it } from "vitest";
import { ElectedCluster } from "./election.js";
import { parseSeeds, simulate } from "./simulate.js";
import { World } from "./world.js";

const SEEDS = parseSeeds(process.env.ELECTION_SEEDS ?? "1-30");
const ELECTED = "This name server is the active one";

function withCluster(seed: number, tell: (cluster: ElectedCluster, world: World) => Promise<void>) {
  const world = new World(seed);
  return world.run(async () => {
    const cluster = new ElectedCluster(world);
    await cluster.start();
    cluster.guard();
    await world.sleep(world.between(0, 1000));
    await tell(cluster, world);
  });
}

describe("a change of the active name server", () => {
  it.each(Object.keys(new ElectedCluster(new World(0)).strikes()))("moves no shard when it was %s", async (name) => {
    for (const [seed, lastingMs] of [2900, 3300, 12_000].entries()) {
      await withCluster(seed, async (cluster, world) => {
        const before = cluster.records;
        const end = await cluster.strikes()[name]!(cluster.active!);
        await world.sleep(lastingMs);
        end();
        await cluster.healthy();
        await world.sleep(5000);
        expect(cluster.records).toEqual(before);
        expect(cluster.count("A broker is down")).toBe(0);
        if (lastingMs > 10_000) expect(cluster.count(ELECTED)).toBeGreaterThan(1);
      });
    }
  });

  it("moves no shard though the brokers are slow to find the next, and come one by one", () =>
    withCluster(1, async (cluster, world) => {
      const before = cluster.records;
      const arrivals = cluster.brokers.map(({ name }) => cluster.network.isolate(name, ["ns", "ns2", "ns3"]));
      await cluster.active!.stop();
      for (const [at, arrive] of arrivals.entries()) {
        await world.sleep([5000, 2500, 1200][at]!);
        arrive();
      }
      await world.sleep(5000);
      expect([cluster.records, cluster.count("A broker is down")]).toEqual([before, 0]);
    }));

  it("fails over a broker that was lost with it, also at a name server that brokers were not given", () =>
    withCluster(1, async (cluster, world) => {
      for (const machine of cluster.nameServers.slice(0, 2)) machine.cutPower();
      const lost = cluster.leaderOf(0);
      lost.cutPower();
      await world.until("another leader", () => cluster.leaderOf(0).replica(0)?.report().serving, 8000);
      expect(cluster.active!.name).toBe("ns3");
    }));

  it("leaves the old one unable to write, though it has not noticed", () =>
    withCluster(1, async (cluster) => {
      const { etcd, active } = cluster;
      etcd.keys.delete("/election/active");
      await expect(active!.roles!.nameServer.addShards([99], "a")).rejects.toMatchObject({ outcomeUnknown: false });
      expect([etcd.fenced, cluster.record(99)]).toEqual([1, undefined]);
      await cluster.healthy();
    }));

  it("breaks no promise amid other faults", { timeout: 600_000 }, async () => {
    const totals = { elections: 0, repeats: 0, failovers: 0 };
    // Any change to the code changes which faults a seed meets, so spare seeds run until each kind has been met enough.
    const spares = SEEDS.map((_, index) => SEEDS.at(-1)! + index + 1);
    for (const seed of [...SEEDS, ...spares]) {
      if (spares.includes(seed) && Math.min(...Object.values(totals)) > SEEDS.length / 3) break;
      let cluster!: ElectedCluster;
      const { counts } = await simulate(seed, {
        newCluster: (world, options) => (cluster = new ElectedCluster(world, options)),
        beside: () => cluster.unsettle(),
      }).catch((cause: Error) => {
        throw new Error(`Seed ${seed}: ${cause.message}`, { cause });
      });
      totals.elections += cluster.count(ELECTED) - 1;
      totals.repeats += cluster.etcd.repeats;
      totals.failovers += counts.failovers!;
    }
    for (const [name, total] of Object.entries(totals)) expect(total, name).toBeGreaterThan(SEEDS.length / 3);
  });
});
