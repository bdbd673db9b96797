import { describe, expect, it } from "vitest";
import { baseOf } from "../../system/simulation/cluster.js";
import { type Stage, story } from "../../system/simulation/stage.js";

/** Each makes `a` the only other replica with the log, while the record that `c` sees still has two live ones in sync. */
const HAZARDS: Record<string, (stage: Stage) => Promise<() => void>> = {
  "its view of the record is stale": async ({ b, c, ns, network }) => {
    const release = network.stall(({ from, to }) => from === ns.name && to === c.name);
    b.cutPower();
    b.wipe();
    return () => (release(), b.start());
  },
  "an in-sync replica was wiped": async ({ a, b, network, shard, world }) => {
    const release = network.stall(({ from, to, method }) => from === a.name && to === b.name && method === "follow");
    b.cutPower();
    b.wipe();
    b.start();
    await world.until("b to be back", () => b.replica(shard)?.engine !== undefined);
    await world.sleep(300);
    return release;
  },
};

describe("an outdated replica with no room for its leader's snapshot", () => {
  it.each(Object.keys(HAZARDS))("keeps its log while %s, and deletes it once two others hold it", (hazard) =>
    story(
      async (stage) => {
        const { a, b, c, cluster, network, shard, world } = stage;
        const logged = (text: string) =>
          cluster.logs.some(
            (line) => line.machine === c.name && line.fields.shard === shard && line.text.includes(text),
          );
        await stage.send("first");
        c.kill();
        await stage.inSync(a, b);
        await stage.fill(100);
        await world.until("the first segment to go", () => baseOf(a.files(shard, ".log")[0]!) > 0);
        const letSnapshotThrough = network.stall(({ step }) => step === "seed");
        c.onDiskChange = (path) => void (path.includes(".seed") && c.disk.failNextWrite(/\.seed/, "ENOSPC"));
        c.start();
        await world.until("c to open its log", () => c.replica(shard)?.engine !== undefined);
        const { endPosition } = stage.logOf(c);

        const endHazard = await HAZARDS[hazard]!(stage);
        letSnapshotThrough();
        await world.until("the snapshot to fail", () => logged("cannot follow") || logged("was deleted"));
        await world.sleep(10_000);
        expect(c.replica(shard)!.record.inSync.toSorted()).toEqual([a.name, b.name].sort());
        expect(logged("was deleted")).toBe(false);
        expect(stage.logOf(c).endPosition).toBe(endPosition);

        endHazard();
        await world.until("the log to be deleted", () => logged("was deleted"), 60_000);
        c.onDiskChange = () => undefined;
        c.disk.clearFaults();
        await stage.verdict();
      },
      { topic: { maxAgeMs: 500n } },
    )(),
  );
});
