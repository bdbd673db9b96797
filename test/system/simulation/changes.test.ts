// More seeds, or one with its log: npx tsx test/system/simulation/run.ts --changes 1-1000 [--trace]
import { expect, it } from "vitest";
import { simulateChanges } from "./changes.js";
import { addCounts, parseSeeds } from "./simulate.js";

it("keeps its promises while brokers join, drain, leave and restart under faults", { timeout: 600_000 }, async () => {
  const totals: Record<string, number> = {};
  for (const seed of parseSeeds("1-30")) {
    const { counts } = await simulateChanges(seed).catch((cause: Error) => {
      throw new Error(`Seed ${seed}: ${cause.message}`, { cause });
    });
    addCounts(totals, counts);
  }
  const changes = ["joins", "removals", "drains undone", "rolling restarts", "single shards moved"];
  for (const name of [...changes, "handovers", "deletions", "faults"])
    expect(totals[name], name).toBeGreaterThanOrEqual(3);
});
