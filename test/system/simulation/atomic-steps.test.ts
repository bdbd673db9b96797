// For more seeds: npx tsx test/system/simulation/run.ts 1-300 --atomic --rebalance
import { expect, it } from "vitest";
import { without } from "./mutants.js";
import { addCounts, simulate } from "./simulate.js";

const SLOW = { timeout: 600_000 };

it("keeps emits, transactions of several and a pattern's consumer right under faults", SLOW, async () => {
  const totals: Record<string, number> = {};
  for (let seed = 1; seed <= 8; seed++) {
    const { counts } = await simulate(seed, { atomic: true, rebalances: seed % 2 === 0 }).catch((cause: Error) => {
      throw new Error(`Seed ${seed}: ${cause.message}`, { cause });
    });
    addCounts(totals, counts);
  }
  for (const name of [
    "emitted messages",
    "transactions of several",
    "later topics",
    "resumed pulls",
    "rebalances",
    "failovers",
  ])
    expect(totals[name], name).toBeGreaterThanOrEqual(3);
});

// The search starts at a seed that has shown the fault. After a change to the product it may have to go further.
it.each([
  ["remembering-outboxes", /^duplicated: /, 2],
  ["starting-a-later-topic-at-its-first-message", /^undelivered: event-/, 2],
  ["sharing-one-budget", /over its budget/, 2],
])("fails without %s", SLOW, (rule, symptom, firstSeed) =>
  without(rule, async () => {
    let failure = "";
    for (let seed = firstSeed; seed < firstSeed + 100 && failure === ""; seed++)
      await simulate(seed, { atomic: true }).catch((error: Error) => (failure = error.message));
    expect(failure).toMatch(symptom);
  }),
);
