import { describe, expect, it } from "vitest";
import { baseOf } from "../../system/simulation/cluster.js";
import type { Machine } from "../../system/simulation/machine.js";
import { type Stage, story } from "../../system/simulation/stage.js";

const PRECIOUS = "only the outdated replica has this";

function segmentAt({ shard }: Stage, machine: Machine, position: number): string {
  return machine.files(shard, ".log").findLast((path) => baseOf(path) <= position)!;
}

function flipAt(stage: Stage, machine: Machine, position: number): void {
  const path = segmentAt(stage, machine, position);
  machine.disk.flipBit(path, (position - baseOf(path)) * 8);
}

function holds({ shard }: Stage, machine: Machine): boolean {
  return machine.files(shard, ".log").some((path) => Buffer.from(machine.disk.getFile(path)).includes(PRECIOUS));
}

/** Returns a position inside the message. */
async function sendPrecious(stage: Stage): Promise<number> {
  await stage.send(PRECIOUS);
  const path = stage.a.files(stage.shard, ".log").at(-1)!;
  const position = baseOf(path) + Buffer.from(stage.a.disk.getFile(path)).indexOf(PRECIOUS);
  await stage.fill(9);
  return position;
}

/** While `c` is away, the other two get the same damage and give it up as lost. */
async function loseWithout(stage: Stage, halt: "stop" | "kill", damage: (machine: Machine) => void): Promise<void> {
  const { a, b, cluster, world } = stage;
  await Promise.all([a[halt](), b[halt]()]);
  for (const machine of [a, b]) {
    damage(machine);
    machine.start();
  }
  await world.until("the damage to be given up", () => cluster.count("No replica can repair") >= 2);
  await world.sleep(2000);
  await stage.send("after");
}

async function expectRestored(stage: Stage): Promise<void> {
  const { a, b, c, cluster, world } = stage;
  c.start();
  await world.until("a snapshot", () => cluster.count("started afresh") > 0);
  await stage.inSync(a, b, c);
  expect(holds(stage, c)).toBe(true);
  await world.until("every replica to have it again", () => holds(stage, a) && holds(stage, b));
  await stage.send("at the end");
}

describe.each(["stop", "kill"] as const)("bytes that the in-sync replicas gave up after a %s", (halt) => {
  it(
    "come back from an outdated replica that needs a snapshot to get past other damage",
    story(async (stage) => {
      const { a, b, c } = stage;
      const precious = await sendPrecious(stage);
      c.kill();
      await stage.inSync(a, b);
      await stage.fill(30);
      const later = stage.logOf(a).endPosition - 2000;
      await stage.fill(30);
      await loseWithout(stage, halt, (machine) => [precious, later].forEach((at) => flipAt(stage, machine, at)));
      await expectRestored(stage);
    }),
  );

  it(
    "come back from an outdated replica that asks for a snapshot because of damage of its own",
    story(async (stage) => {
      const { a, b, c, network, world } = stage;
      const precious = await sendPrecious(stage);
      // Only `c` gets this tail, so no other replica can repair it.
      await stage.handTo(c);
      await stage.cluster.converged();
      const shared = stage.logOf(c).endPosition;
      await stage.strand(c, "stranded");
      c.cutPower();
      await stage.ledBy(a, b);
      network.heal();
      await stage.inSync(a, b);
      await world.sleep(500);
      for (const position of [shared - 20, shared + 20]) flipAt(stage, c, position);
      await loseWithout(stage, halt, (machine) => flipAt(stage, machine, precious));
      await expectRestored(stage);
      expect(await stage.verdict()).toEqual([PRECIOUS, "after", "at the end"]);
    }),
  );

  it(
    "stay on an outdated replica that has only the start of a lost segment",
    story(async (stage) => {
      const { a, b, c, cluster, world } = stage;
      await stage.fill(18);
      const precious = await sendPrecious(stage);
      c.kill();
      await stage.inSync(a, b);
      await stage.fill(60);
      await loseWithout(stage, halt, (machine) => {
        const path = segmentAt(stage, machine, precious);
        void machine.disk.remove(path);
      });
      c.start();
      await world.until("a snapshot", () => cluster.count("started afresh") > 0);
      await stage.inSync(a, b, c);
      expect(holds(stage, c)).toBe(true);
    }),
  );
});

it(
  "does not bring back segments that the leader has removed",
  story(
    async (stage) => {
      const { a, b, c, cluster, shard, world } = stage;
      await sendPrecious(stage);
      const end = stage.logOf(c).endPosition;
      c.kill();
      await stage.inSync(a, b);
      await stage.fill(100);
      await world.until("its segments to go", () => baseOf(a.files(shard, ".log")[0]!) > end);
      const created: string[] = [];
      c.onDiskChange = (path) => void created.push(path);
      c.start();
      await world.until("a snapshot", () => cluster.count("started afresh") > 0);
      const received = created.filter((path) => path.endsWith(".log.seed.tmp"));
      expect(Math.min(...received.map((path) => baseOf(path.replace(".seed.tmp", ""))))).toBeGreaterThan(end);
      expect(holds(stage, c)).toBe(false);
      await stage.verdict();
    },
    { topic: { maxAgeMs: 500n } },
  ),
);
