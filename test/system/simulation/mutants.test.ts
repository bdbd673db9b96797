import { describe, expect, it } from "vitest";
import { without } from "./mutants.js";
import { simulate } from "./simulate.js";

const SEEDS_MAX = 300;
const CHECKER = /^(lost|offset-reused|duplicated|phantom|redelivered-after-ack): /;

describe("the simulation fails when a safety rule is taken out", () => {
  // The search starts at a seed that has shown the fault. After a change to the product it may have to go further.
  it.each([
    ["waiting-for-followers", CHECKER, 37],
    ["showing-only-what-is-committed", CHECKER, 26],
    ["confirming-only-what-is-synced", /could lead shard/, 1],
    ["barring-a-wiped-replica", /could lead shard/, 155],
    ["repairing-damage", /is not fit|told of damage/, 99],
  ])("%s", { timeout: 600_000 }, (rule, symptom, firstSeed) =>
    without(rule, async () => {
      let failure = "";
      for (let seed = firstSeed; seed < firstSeed + SEEDS_MAX && !symptom.test(failure); seed++) {
        await simulate(seed, { checkerOnly: symptom === CHECKER }).catch((error: Error) => (failure = error.message));
      }
      expect(failure).toMatch(symptom);
    }),
  );
});
