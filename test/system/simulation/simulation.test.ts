// SIMULATION_SEEDS=from-to picks other seeds. To replay one with its log: npx tsx test/system/simulation/run.ts SEED --trace
import { describe, expect, it } from "vitest";
import { addCounts, parseSeeds, simulate } from "./simulate.js";

const SEEDS = parseSeeds(process.env.SIMULATION_SEEDS ?? "1-300");
const SEEDS_PER_TEST = 25;
/** With fewer seeds than this, a rare milestone may well be missed. */
const SEEDS_FOR_COVERAGE = 300;

describe("a simulated cluster", () => {
  it("keeps its promises, and its leaders, when nothing goes wrong", async () => {
    for (let seed = 1; seed <= 10; seed++) {
      const { counts } = await simulate(seed, { strikes: 0 });
      expect(counts).toMatchObject({ failovers: 0, cuts: 0, transfers: 0, repairs: 0, pauses: 0, reopenings: 0 });
      expect(counts["confirmed sends"]).toBeGreaterThan(10);
    }
  });

  it("gives one trace for one seed, whatever ran before", async () => {
    const traceOf = async (seed: number) => {
      const lines: string[] = [];
      const { fingerprint } = await simulate(seed, { print: (line) => lines.push(line) });
      return { fingerprint, lines };
    };
    const first = [];
    for (const seed of [1, 2, 3, 4]) first.push(await traceOf(seed));
    for (const seed of [4, 3, 2, 1]) expect(await traceOf(seed)).toEqual(first[seed - 1]);
    expect(new Set(first.map(({ fingerprint }) => fingerprint)).size).toBe(4);
  });

  const totals: Record<string, number> = {};
  for (let at = 0; at < SEEDS.length; at += SEEDS_PER_TEST) {
    const seeds = SEEDS.slice(at, at + SEEDS_PER_TEST);
    it(`keeps its promises and recovers under the faults of seeds ${seeds[0]} to ${seeds.at(-1)}`, async () => {
      for (const seed of seeds) {
        const { counts } = await simulate(seed).catch((cause: Error) => {
          throw new Error(`Seed ${seed}: ${cause.message}`, { cause });
        });
        addCounts(totals, counts);
      }
    });
  }

  if (SEEDS.length < SEEDS_FOR_COVERAGE) return;
  it("was taken by those seeds through every kind of recovery", () => {
    const recoveries = ["failovers", "cuts", "transfers", "repairs", "swaps", "pauses", "reopenings"];
    const ambushes = ["cut", "transfer", "repair"].map((step) => `power cut during a ${step}`);
    for (const name of [...recoveries, ...ambushes, "wipes", "follower reads", "dead letters", "failure pages"]) {
      expect(totals[name], name).toBeGreaterThanOrEqual(5);
    }
  });
});
