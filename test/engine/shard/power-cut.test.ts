import assert, { AssertionError } from "node:assert/strict";
import { expect, test } from "vitest";
import { verifyShard } from "../../../src/engine/offline/verify-shard.js";
import { SHARD_ID, ShardHarness } from "../../support/shard-harness.js";
import { seededRandom } from "../../support/simulated-disk.js";
import { files, range } from "./helpers.js";
import { countCopies, describeState, recoveredState } from "./inspect.js";
import { type Call, Workload } from "./workload.js";

/** For a long run: GANTRY_SEEDS=3000 GANTRY_FIRST_SEED=100 npx vitest run test/engine/shard/power-cut */
const SEEDS = range(Number(process.env.GANTRY_SEEDS ?? 24), Number(process.env.GANTRY_FIRST_SEED ?? 0));
const CUTS_PER_SEED = 6;

const reached = {
  cuts: 0,
  cutsWhileStarting: 0,
  cutsWhileCarrying: 0,
  cutsBeforeDeleting: 0,
  unanswered: 0,
  carried: 0,
};

/** Returns the calls that the power cut left without an answer. */
async function attempt(h: ShardHarness, calls: Call[], again: boolean): Promise<Call[]> {
  const results = await Promise.allSettled(calls.map((call) => call(again)));
  for (const result of results) {
    if (result.status === "rejected" && (!h.simulated.isOff || result.reason instanceof AssertionError))
      throw result.reason;
  }
  return calls.filter((_, index) => results[index]!.status === "rejected");
}

async function workUntilCut(h: ShardHarness, workload: Workload): Promise<Call[]> {
  // Half of the cuts are aimed at the shard's own work, which takes few of the disk's operations.
  const aimed = workload.below(2) === 0;
  if (!aimed) h.simulated.cutAtOperation(1 + workload.below(300));
  for (let steps = 4 + workload.below(20); ; steps--) {
    const calls = workload.nextCalls();
    if (!aimed && workload.below(4) === 0) h.clock.tick(workload.below(1200));
    const open = await attempt(h, calls, false);
    if (h.simulated.isOff) return open;
    if (aimed && steps <= 0) h.simulated.cutAtOperation(1 + workload.below(40));
    if (aimed ? steps <= 0 : workload.below(6) === 0) await h.clock.advance(1000 + workload.below(2000));
    if (h.simulated.isOff) return [];
  }
}

async function inspect(h: ShardHarness): Promise<void> {
  const disk = h.simulated;
  const state = await recoveredState(disk);
  const replayed = await recoveredState(disk, files(disk, ".snapshot").slice(-1));
  assert.equal(describeState(state), describeState(replayed), "a snapshot differs from the replay of its records");
  const { findings } = await verifyShard({ disk, directory: h.directory, id: SHARD_ID });
  assert.deepEqual(
    findings.filter(({ severity }) => severity === "damage"),
    [],
  );
  if ((await countCopies(disk, state, h.clock.wallMs())).doubled > 0) reached.cutsWhileCarrying++;
  if (files(disk, ".log").some((path) => state.segments.removed.has(Number(/\d+/.exec(path)![0]))))
    reached.cutsBeforeDeleting++;
}

async function recover(h: ShardHarness, workload: Workload, calls: Call[]): Promise<void> {
  for (let open = calls; h.simulated.isOff;) {
    reached.cuts++;
    reached.unanswered += open.length;
    await h.cutPower();
    await inspect(h);
    if (workload.below(4) === 0) h.simulated.cutAtOperation(1 + workload.below(70));
    try {
      await h.start();
    } catch (caught) {
      if (!h.simulated.isOff) throw caught;
      reached.cutsWhileStarting++;
      continue;
    }
    h.failures.length = 0;
    open = await attempt(h, open, true);
    h.simulated.cutAtOperation(Infinity);
  }
}

test.each(SEEDS)("a shard keeps its promises through repeated power cuts: seed %i", async (seed) => {
  const h = await ShardHarness.open({ seed, segmentBytes: 8192 * (1 + (seed % 4)) });
  const workload = new Workload(h, seededRandom(seed));
  await workload.setUp();
  for (let cuts = 0; cuts < CUTS_PER_SEED; cuts++) {
    await recover(h, workload, await workUntilCut(h, workload));
    await workload.check();
    if (workload.below(8) === 0) await h.restart();
  }
  await workload.finish();
  expect(h.failures).toEqual([]);
  await h.stop();
  const { carried, doubled } = await countCopies(h.simulated, await recoveredState(h.simulated), h.clock.wallMs());
  reached.carried += carried;
  expect(doubled).toBe(0);
  expect(h.simulated.openFileCount).toBe(0);
});

test("those cuts struck open calls, start-up, carrying forward and deleting", () => {
  if (process.env.GANTRY_SEEDS) console.info(reached);
  for (const [what, count] of Object.entries(reached)) expect(count, what).toBeGreaterThan(SEEDS.length / 10);
});
