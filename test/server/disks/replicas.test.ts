import { describe, expect, test } from "vitest";
import { type Stage, story } from "../../system/simulation/stage.js";

const HARMS: Record<string, (bytes: Buffer) => Buffer | undefined> = {
  missing: () => undefined,
  empty: () => Buffer.alloc(0),
  halved: (bytes) => bytes.subarray(0, bytes.length >> 1),
  flipped: (bytes) => bytes.map((byte, at) => (at === bytes.length >> 1 ? byte ^ 4 : byte)) as Buffer,
};

/** The follower `c` ends up with its leader's sealed segments, byte for byte, whether or not anybody reads them. */
function repaired({ a, c, shard, world }: Stage): Promise<void> {
  const differs = (path: string) =>
    !c.disk.paths().includes(path) || !c.disk.getFile(path).equals(a.disk.getFile(path));
  return world.until("the segments to be repaired", () => !a.files(shard, ".log").slice(0, -1).some(differs));
}

describe("a replica", () => {
  test.each([
    ["first segment", ".log", 0],
    ["last segment", ".log", -1],
    ["index file", ".index", 0],
    ["snapshot", ".snapshot", -1],
    ["synced mark", "/synced", 0],
    ["replica mark", "/copy", 0],
  ])("whose %s is missing, empty, halved or flipped loses nothing, and can lead", (_, ending, at) =>
    story(async (stage) => {
      const { a, b, c, shard } = stage;
      await stage.fill(45);
      for (const harm of Object.values(HARMS)) {
        await stage.cluster.converged();
        await c.stop();
        const path = c.files(shard, ending).at(at)!;
        const bytes = harm(c.disk.getFile(path));
        if (bytes) c.disk.setFile(path, bytes);
        else await c.disk.remove(path);
        c.start();
        await stage.fill(18);
        await repaired(stage);
        await stage.inSync(a, b, c);
      }
      await stage.handTo(c);
      await stage.send("last");
      expect(await stage.verdict()).toEqual(["last"]);
    })(),
  );

  test.each([".log", ".index", ".snapshot", "/synced"])("whose sync of a %s file fails loses nothing", (ending) =>
    story(async (stage) => {
      for (const machine of [stage.c, stage.a]) {
        machine.disk.failNextSync(new RegExp(`/${stage.shard}(/.*)?${ending}`));
        await stage.fill(75);
        expect(machine.disk["faults"], "the fault struck").toEqual([]);
        machine.cutPower();
        await stage.verdict();
      }
    })(),
  );
});
