// For more seeds: npx tsx test/system/simulation/run.ts 1-300 --atomic --rebalance
import { expect, it } from "vitest";
import { without } from "./mutants.js";
import { addCounts, simulate } from "./simulate.js";

const SLOW = { timeout: 600_000 };

it("stores what is emitted exactly once, and a transaction's messages all or none, under faults", SLOW, async () => {
  const totals: Record<string, number> = {};
  for (let seed = 1; seed <= 8; seed++) {
    const { counts } = await simulate(seed, { atomic: true, rebalances: seed % 2 === 0 }).catch((cause: Error) => {
      throw new Error(`Seed ${seed}: ${cause.message}`, { cause });
    });
    addCounts(totals, counts);
  }
  for (const name of ["emitted messages", "transactions of several", "rebalances", "failovers"])
    expect(totals[name], name).toBeGreaterThanOrEqual(3);
});

it("notices a shard that stores an outbox's resend", SLOW, () =>
  without("remembering-outboxes", async () => {
    let failure = "";
    for (let seed = 1; seed <= 50 && failure === ""; seed++)
      await simulate(seed, { atomic: true }).catch((error: Error) => (failure = error.message));
    expect(failure).toMatch(/^duplicated: /);
  }),
);
