import { posix } from "node:path";
import { describe, expect, it } from "vitest";
import { baseOf } from "../../system/simulation/cluster.js";
import type { Machine } from "../../system/simulation/machine.js";
import { type Stage, story } from "../../system/simulation/stage.js";

const firstBase = ({ shard }: Stage, machine: Machine) => baseOf(machine.files(shard, ".log")[0]!);

/**
 * `b` stops with all the messages. Then `a` purges them and deletes their segments, with no snapshot since. `c` is wiped
 * and installs that snapshot, but gets none of the log after it before `a` is lost.
 */
async function installBeforeRemoval(stage: Stage): Promise<void> {
  const { a, b, c, cluster, network, shard, topic, world } = stage;
  await stage.fill(60);
  for (let count = 0; count < 2; count++) await a.replica(shard)!.engine!.capture()();
  const { snapshotPosition } = stage.logOf(a);
  b.kill();
  await stage.inSync(a, c);
  await stage.client.retry(shard, (api) => api.purgeTopic(topic));
  await world.until("the first segment to go", () => firstBase(stage, a) > 0);
  expect(stage.logOf(a).snapshotPosition).toBe(snapshotPosition);

  cluster.guarding = false;
  c.cutPower();
  c.wipe();
  const hasInstalled = () => c.replica(shard)?.engine?.log.endPosition === snapshotPosition;
  network.stall(({ from, step }) => from === a.name && step === "bytes" && hasInstalled());
  c.start();
  await world.until("c to install the snapshot", hasInstalled);
  expect(firstBase(stage, c)).toBeGreaterThan(0);
  a.cutPower();
  await world.sleep(3000);
}

describe("a replica whose snapshot is older than the removal of its segments", () => {
  it(
    "fetches them again from a forced leader that has kept them",
    story(async (stage) => {
      const { b, c, world } = stage;
      await installBeforeRemoval(stage);
      b.start();
      await world.sleep(3000);
      await stage.force(b.name);
      await stage.inSync(b, c);
      expect(firstBase(stage, c)).toBe(0);
      await b.leave();
      b.start();
      await stage.ledBy(c);
      expect(await stage.stored()).toEqual(Array.from({ length: 20 }, (_, number) => `fill-${number}`));
    }),
  );
});

describe("a replica from before a forced leader", () => {
  it(
    "keeps every segment that it has moved aside, though a crash interrupts the move",
    story(async (stage) => {
      const { a, b, c, shard, world } = stage;
      c.kill();
      await stage.inSync(a, b);
      await stage.fill(60);
      for (const machine of [a, b]) machine.kill();
      c.start();
      await world.sleep(3000);
      await stage.force();
      await stage.send("after");

      const segments = a.files(shard, ".log").map((path) => posix.basename(path));
      const movedAside = () =>
        a.disk
          .paths()
          .filter((path) => path.includes(`/${shard}.superseded-`) && path.endsWith(".log"))
          .map((path) => posix.basename(path));
      a.onDiskChange = () => void (movedAside().length > 0 && a.kill());
      a.start();
      await world.until("the crash", () => !a.process, 60_000);
      expect(movedAside().length).toBeLessThan(segments.length);
      a.onDiskChange = () => undefined;
      a.start();
      await stage.inSync(a, c);
      expect(movedAside()).toEqual(expect.arrayContaining(segments));
    }),
  );
});
