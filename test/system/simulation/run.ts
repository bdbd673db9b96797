// Runs any range of seeds:   npx tsx test/system/simulation/run.ts 1-10000
// Replays one with its log:  npx tsx test/system/simulation/run.ts 42 --trace
// --changes has brokers join, drain, leave and restart meanwhile (see changes.ts).
// --rebalance adds a keyed topic that is rebalanced meanwhile (see rebalancing.ts).
// --atomic adds a pipeline whose handlers emit and transactions of several messages (see atomic-steps.ts), and a
// consumer of a pattern (see pattern-consumer.ts).
// --calm leaves the faults out; --without RULE takes a safety rule out (see mutants.ts).
import { parseArgs } from "node:util";
import { simulateChanges } from "./changes.js";
import { MUTANTS } from "./mutants.js";
import { addCounts, parseSeeds, simulate } from "./simulate.js";

const { positionals, values } = parseArgs({
  allowPositionals: true,
  options: {
    trace: { type: "boolean" },
    changes: { type: "boolean" },
    rebalance: { type: "boolean" },
    atomic: { type: "boolean" },
    calm: { type: "boolean" },
    without: { type: "string" },
    "checker-only": { type: "boolean" },
  },
});
const seeds = positionals.flatMap(parseSeeds);
const totals: Record<string, number> = {};
const failed = new Set<number>();
let current = 0;

function report(error: unknown): void {
  failed.add(current);
  const text = error instanceof Error ? error.stack! : String(error);
  console.log(`seed ${current} failed: ${values.trace ? text : text.split("\n").slice(0, 3).join("\n")}`);
}

if (values.without) MUTANTS[values.without]!();
// Stacks are costly, and a replay gives them.
if (!values.trace) Error.stackTraceLimit = 0;
process.on("unhandledRejection", report);
for (current of seeds) {
  const options = {
    print: values.trace ? console.log : undefined,
    strikes: values.calm ? 0 : undefined,
    rebalances: values.rebalance,
    atomic: values.atomic,
    checkerOnly: values["checker-only"],
  };
  await (values.changes ? simulateChanges : simulate)(current, options).then(
    ({ counts }) => addCounts(totals, counts),
    report,
  );
  if (current % 500 === 0) console.log(`at seed ${current}, ${failed.size} failed`);
}
const { user, system } = process.cpuUsage();
console.log(JSON.stringify(totals));
console.log(`${seeds.length} seeds, ${Math.round((user + system) / 1000 / seeds.length)} ms of CPU each`);
console.log(failed.size > 0 ? `failed: ${[...failed].join(" ")}` : "none failed");
process.exitCode = failed.size > 0 ? 1 : 0;
