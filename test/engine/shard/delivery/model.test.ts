import { test } from "vitest";
import { simulate } from "./simulation.js";

/** For a longer run: GANTRY_MODEL_SEEDS=3000 npx vitest run test/engine/shard/delivery/model */
const SEEDS = Number(process.env.GANTRY_MODEL_SEEDS ?? 25);

test(
  "on a whole shard, random steps keep order, budgets and counts, and lose nothing",
  { timeout: SEEDS * 5000 },
  async () => {
    for (let seed = 0; seed < SEEDS; seed++) await simulate(seed);
  },
);
