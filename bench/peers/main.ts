// `npm run bench -- SUITE`, for the suites whose systems take turns: installs, runs in isolation, and reports.
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { Argument, Command } from "commander";
import { buildRelease, DEFAULT_CACHE, describeMachine, parseCount, pick } from "../options.js";
import { drawChart } from "./chart.js";
import { install } from "./install.js";
import { runIsolated } from "./namespaces.js";
import { formatReport } from "./report.js";
import type { Cell, Results, SystemResult } from "./results.js";
import type { Suite } from "./suite.js";
import { SERIES, SUITES } from "./suites.js";
import type { System } from "./systems.js";
import type { Workload } from "./workloads.js";

const ISOLATED = fileURLToPath(new URL("isolated.js", import.meta.url));
const ROUNDS = 3;

interface Options {
  systems?: string;
  workloads?: string;
  rounds?: number;
  quick?: boolean;
  release?: string;
  cache: string;
  out?: string;
  report?: boolean;
  cpuProf?: string;
}

/** Installs a system, and lays out its cells. */
function prepare({ id, title, parts, only }: System, workloads: Workload[], cache: string): SystemResult {
  let versions: string[] = [];
  let problem: Cell["problem"] = { kind: "not run", reason: "The run ended before it." };
  try {
    versions = parts.map((part) => install(part, cache));
  } catch (error) {
    problem = { kind: "failed", reason: (error as Error).message };
    console.error(`${title} cannot be installed: ${problem.reason}`);
  }
  const planned = workloads.filter((workload) => only?.includes(workload.id) ?? true);
  const cells = Object.fromEntries(planned.map((workload) => [workload.id, { figures: [], problem }]));
  return { id, title, versions, figures: [], cells };
}

function plan(suite: Suite, systems: System[], workloads: Workload[], options: Options): Results {
  return {
    suite: suite.id,
    machine: describeMachine(),
    date: new Date().toISOString().slice(0, 10),
    rounds: options.rounds ?? (options.quick ? 1 : ROUNDS),
    quick: options.quick ?? false,
    releaseRoot: systems.some(({ id }) => id === "release") ? resolve(options.release ?? buildRelease()) : "",
    profiles: options.cpuProf ? resolve(options.cpuProf) : "",
    seconds: 0,
    workloads: workloads.map(({ id, title }) => ({ id, title })),
    systems: systems.map((system) => prepare(system, workloads, resolve(options.cache))),
  };
}

async function main(name: string, options: Options): Promise<void> {
  const suites = SERIES[name] ?? SUITES.filter(({ id }) => id === name);
  const cache = resolve(options.cache);
  const out = resolve(options.out ?? join(cache, "results"));
  const systems = pick(
    program,
    suites.flatMap((suite) => suite.systems),
    options.systems,
    "system",
  );
  const workloads = pick(
    program,
    suites.flatMap((suite) => suite.workloads),
    options.workloads,
    "workload",
  );
  mkdirSync(out, { recursive: true });
  for (const suite of suites) {
    const file = join(out, `${suite.id}.json`);
    if (!options.report) {
      const ownSystems = suite.systems.filter((system) => systems.includes(system));
      const ownWorkloads = suite.workloads.filter((workload) => workloads.includes(workload));
      if (ownWorkloads.length === 0) continue;
      writeFileSync(file, JSON.stringify(plan(suite, ownSystems, ownWorkloads, options), undefined, 2));
      await runIsolated([ISOLATED, file, cache]);
    }
    const results = JSON.parse(readFileSync(file, "utf8")) as Results;
    const report = formatReport(suite, results);
    console.log(report);
    writeFileSync(join(out, `${suite.id}.md`), report);
    if (suite.id === "synced") {
      install("chart", cache);
      writeFileSync(join(out, "peers.svg"), drawChart(results, join(cache, "chart/package.json")));
    }
    if (results.systems.some(({ cells }) => Object.values(cells).some(({ problem }) => problem))) process.exitCode = 1;
  }
  console.error(`The results are in ${out}.`);
}

// Exiting ends the namespaces and removes their directory.
process.on("SIGINT", () => process.exit(130)).on("SIGTERM", () => process.exit(143));

const program: Command = new Command("npm run bench --")
  .description("Measures systems in turns: see docs/benchmarks.md. TMPDIR needs a real disk with 40 GiB free.")
  .addArgument(new Argument("<suite>").choices([...Object.keys(SERIES), ...SUITES.map(({ id }) => id)]))
  .option("--systems <ids>", "only these, with commas")
  .option("--workloads <ids>", "only these, with commas")
  .option("--rounds <n>", "how often to measure each figure (default: 3, or 1 with --quick)", parseCount)
  .option("--quick", "no warm-up, and a tenth of each round, to see that everything runs")
  .option("--release <dir>", "a built checkout to compare with (default: the last release, built from the history)")
  .option("--cache <dir>", "where the peers are installed", DEFAULT_CACHE)
  .option("--out <dir>", "where the results go (default: results, in the cache)")
  .option("--cpu-prof <dir>", "write a CPU profile of each Gantry broker and SDK client under this directory")
  .option("--report", "measure nothing, and write the tables and the chart from the saved results")
  .action(main);
await program.parseAsync();
