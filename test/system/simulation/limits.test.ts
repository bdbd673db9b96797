// A group's limits over three shards, in simulated time. LIMIT_SEEDS=from-to picks other seeds for the faults.
import { describe, expect, it } from "vitest";
import { GantryError } from "../../../src/common/model/errors.js";
import { Cluster } from "./cluster.js";
import { Faults } from "./faults.js";
import { LimitedGroup } from "./limited-group.js";
import { parseSeeds } from "./simulate.js";
import { World } from "./world.js";

const WINDOW_MS = 10_000;
const NO_LEADER = new GantryError("UNAVAILABLE", "The shard has no leader.", { retryable: true });

function onCluster(seed: number, tell: (cluster: Cluster, world: World) => Promise<void>): Promise<void> {
  const world = new World(seed);
  return world.run(async () => {
    const cluster = new Cluster(world, { segmentBytes: 256 * 1024 });
    await cluster.start();
    await tell(cluster, world);
  });
}

/** 5%, or the one message that the edges of a window decide. */
const slack = (count: number) => Math.max(1, count * 0.05);

function expectRate(group: LimitedGroup, rate: number, fromMs: number, untilMs: number): void {
  const { least, most } = group.startsIn(WINDOW_MS, fromMs, untilMs);
  expect(least).toBeGreaterThanOrEqual(10 * rate - slack(10 * rate));
  expect(most).toBeLessThanOrEqual(10 * rate + slack(10 * rate));
}

describe.each([1, 50, 200])("a rate limit of %i a second", (rateLimit) => {
  it("holds with retries, while the backlog lies on one shard, moves to another, and spreads to all", () =>
    onCluster(rateLimit, async (cluster, world) => {
      const group = await LimitedGroup.start(cluster, { rateLimit });
      group.failureChance = 0.1;
      await group.send(2, 8 * rateLimit);
      const fromMs = world.nowMs;
      await world.sleep(5000);
      await group.send(1, 5 * rateLimit);
      await world.sleep(6000);
      const spreadAtMs = world.nowMs;
      for (const queue of [0, 1, 2]) await group.send(queue, 4 * rateLimit);
      await world.sleep(7000);
      expectRate(group, rateLimit, fromMs, world.nowMs);
      const shards = group.starts.filter(({ atMs }) => atMs > spreadAtMs).map(({ shard }) => shard);
      for (const id of group.shards)
        expect(shards.filter((one) => one === id).length).toBeGreaterThan(shards.length / 5);
    }));

  it("builds up no burst while the group is idle, or while its handlers stall", () =>
    onCluster(rateLimit, async (cluster, world) => {
      const group = await LimitedGroup.start(cluster, { rateLimit }, { members: 2, concurrency: 1 });
      await group.send(0, 1);
      await world.sleep(5000);
      for (const queue of [0, 1, 2]) await group.send(queue, 4 * rateLimit);
      await world.sleep(2000);
      const thawMs = world.nowMs + 4000;
      group.handlerMs = () => Math.max(0, thawMs - world.nowMs);
      await world.sleep(7000);
      expect(group.startsIn(1000, 0, world.nowMs).most).toBeLessThanOrEqual(1.3 * rateLimit + 1);
      expect(group.startsIn(1000, thawMs + 1000, world.nowMs).least).toBeGreaterThanOrEqual(0.9 * rateLimit - 1);
    }));
});

describe("a cap on messages in flight", () => {
  it("of 1 goes round three shards in turn", () =>
    onCluster(1, async (cluster, world) => {
      const group = await LimitedGroup.start(cluster, { maxInFlight: 1 });
      group.handlerMs = () => 20;
      await Promise.all([0, 1, 2].map((queue) => group.send(queue, 40)));
      await world.until("all messages", () => group.starts.length === 120, 10_000);
      expect(group.inFlightMax).toBe(1);
      for (let at = 10; at < 100; at++)
        expect(new Set(group.starts.slice(at, at + 4).map(({ shard }) => shard)).size).toBe(3);
    }));

  it("goes to members with a free handler, whichever shard keeps the others busy", () =>
    onCluster(2, async (cluster, world) => {
      const group = await LimitedGroup.start(cluster, { maxInFlight: 3 }, { members: 3, concurrency: 1 });
      group.handlerMs = () => 500;
      await Promise.all([0, 1, 2].map((queue) => group.send(queue, 30)));
      await world.sleep(11_000);
      expect(group.inFlightMax).toBe(3);
      expect(group.starts.length).toBeGreaterThanOrEqual(60);
    }));

  it("comes back from a shard that goes down for good with all of it", () =>
    onCluster(3, async (cluster, world) => {
      const group = await LimitedGroup.start(cluster, { maxInFlight: 1 });
      group.handlerMs = () => (group.starts.length === 1 ? 60_000 : 100);
      await group.send(1, 1);
      await world.until("the first message", () => group.starts.length === 1);
      await group.send(0, 50);
      for (const machine of cluster.brokers) {
        const broker = machine.roles!.broker!;
        const others = broker.otherShards!;
        broker.otherShards = {
          ...others,
          findShard: (id) => (id === group.shards[1] ? undefined : others.findShard(id)),
        };
      }
      cluster.leaderOf(group.shards[1]!).replica(group.shards[1]!)!.engine!.stepDown(NO_LEADER);
      const count = group.starts.length;
      await world.sleep(9000);
      expect(group.starts.length).toBe(count);
      await world.sleep(3000);
      expect(group.starts.length).toBeGreaterThan(count + 5);
    }));
});

it("neither limit is exceeded under faults, and the group drains after them", { timeout: 600_000 }, async () => {
  let failovers = 0;
  for (const seed of parseSeeds(process.env.LIMIT_SEEDS ?? "1-8")) {
    await onCluster(seed, async (cluster, world) => {
      const [rateLimit, maxInFlight] = [world.pick([0, 10, 10]), world.pick([1, 3])];
      const group = await LimitedGroup.start(cluster, { rateLimit, maxInFlight });
      group.handlerMs = () => world.pick([0, 50, 400]);
      group.failureChance = 0.1;
      await Promise.all([0, 1, 2].map((queue) => group.send(queue, 30)));
      await new Faults(cluster, world.pick(group.shards), () => undefined).run(world.integer(2, 6));
      await cluster.healthy();
      for (const dueMs = world.nowMs + 60_000; (await group.backlog()) > 0; await world.sleep(1000))
        expect(world.nowMs, "the group drains").toBeLessThan(dueMs);
      expect(group.inFlightMax).toBeLessThanOrEqual(maxInFlight);
      if (rateLimit > 0) expect(group.startsIn(WINDOW_MS, 0, world.nowMs + WINDOW_MS).most).toBeLessThanOrEqual(105);
      failovers += cluster.count("A shard has a new leader");
    }).catch((cause: Error) => {
      throw new Error(`Seed ${seed}: ${cause.message}`, { cause });
    });
  }
  expect(failovers).toBeGreaterThanOrEqual(3);
});
