import { describe, expect, it } from "vitest";
import { without } from "./mutants.js";
import { simulate } from "./simulate.js";

const SEEDS_MAX = 300;
const CHECKER = /^(lost|offset-reused|duplicated|phantom|redelivered-after-ack): /;

describe("the simulation fails when a safety rule is taken out", () => {
  it.each([
    ["waiting-for-followers", CHECKER],
    ["showing-only-what-is-committed", CHECKER],
    ["confirming-only-what-is-synced", /could lead shard/],
    ["barring-a-wiped-copy", /could lead shard/],
    ["mending-damage", /is not fit|told of damage/],
  ])("%s", (rule, symptom) =>
    without(rule, async () => {
      let failure = "";
      for (let seed = 1; seed <= SEEDS_MAX && !symptom.test(failure); seed++) {
        await simulate(seed, { checkerOnly: symptom === CHECKER }).catch((error: Error) => (failure = error.message));
      }
      expect(failure).toMatch(symptom);
    }),
  );
});
