// For more seeds: npx tsx test/system/simulation/run.ts 1-300 --rebalance
import { expect, it } from "vitest";
import { addCounts, simulate } from "./simulate.js";

it("keeps its promises while a keyed topic is rebalanced under faults", { timeout: 600_000 }, async () => {
  const totals: Record<string, number> = {};
  for (let seed = 1; seed <= 20; seed++) {
    const { counts } = await simulate(seed, { rebalances: true }).catch((cause: Error) => {
      throw new Error(`Seed ${seed}: ${cause.message}`, { cause });
    });
    addCounts(totals, counts);
  }
  for (const name of ["rebalances", "relayed sends", "staying keys", "repeats of a moved key", "failovers"])
    expect(totals[name], name).toBeGreaterThanOrEqual(3);
});
