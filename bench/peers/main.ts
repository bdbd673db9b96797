// `npm run bench -- peers` and `npm run bench -- gateway`: installs, runs in isolation, and reports.
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { Argument, Command, InvalidArgumentError } from "commander";
import { DEFAULT_CACHE, describeMachine, parseCount, pick } from "../options.js";
import { drawChart } from "./chart.js";
import { install } from "./install.js";
import { runIsolated } from "./namespaces.js";
import { formatReport } from "./report.js";
import type { Cell, Results, SystemResult } from "./results.js";
import { SUITES, type System } from "./systems.js";
import type { Workload } from "./workloads.js";

const ISOLATED = fileURLToPath(new URL("isolated.js", import.meta.url));
const ROUNDS = 3;

interface Options {
  systems?: string;
  workloads?: string;
  rounds?: number;
  minutes?: number;
  quick?: boolean;
  cache: string;
  out?: string;
  report?: boolean;
}

function parseMinutes(text: string): number {
  if (!(Number(text) > 0 && Number(text) <= 1440)) throw new InvalidArgumentError("Give a number up to 1440.");
  return Number(text);
}

/** Installs a system, and lays out its cells. */
function prepare(system: System, workloads: Workload[], cache: string): SystemResult {
  let versions: string[] = [];
  let problem: Cell["problem"] = { kind: "not run", reason: "The run ended before it." };
  try {
    versions = system.parts.map((part) => install(part, cache));
  } catch (error) {
    problem = { kind: "failed", reason: (error as Error).message };
    console.error(`${system.title} cannot be installed: ${problem.reason}`);
  }
  const cells: Record<string, Cell> = {};
  for (const { id } of workloads.filter(({ id }) => system.only?.includes(id) ?? true)) {
    const reason = system.lacks?.[id];
    cells[id] = {
      figures: [],
      problem: reason ? { kind: "not supported", reason } : problem,
      note: system.notes?.[id],
    };
  }
  const { id, title, durability, synced, client } = system;
  return { id, title, durability, synced, client, versions, figures: [], cells };
}

function plan(name: Results["suite"], options: Options, cache: string): Results {
  const systems = pick(program, SUITES[name].systems, options.systems, "system");
  const workloads = pick(program, SUITES[name].workloads, options.workloads, "workload");
  const rounds = options.rounds ?? (options.quick ? 1 : ROUNDS);
  const seconds = systems.reduce((total, system) => total + system.seconds, 0) * Math.max(1, rounds / ROUNDS);
  return {
    format: 1,
    suite: name,
    machine: describeMachine(),
    date: new Date().toISOString().slice(0, 10),
    rounds,
    quick: options.quick ?? false,
    secondsMax: options.minutes ? options.minutes * 60 : seconds,
    seconds: 0,
    workloads: workloads.map(({ id, title }) => ({ id, title })),
    systems: systems.map((system) => prepare(system, workloads, cache)),
  };
}

async function main(name: Results["suite"], options: Options): Promise<void> {
  const cache = resolve(options.cache);
  const out = resolve(options.out ?? join(cache, "results"));
  const file = join(out, `${name}.json`);
  if (!options.report) {
    const planned = plan(name, options, cache);
    mkdirSync(out, { recursive: true });
    writeFileSync(file, JSON.stringify(planned, undefined, 2));
    await runIsolated([ISOLATED, file, cache]);
  }
  const results = JSON.parse(readFileSync(file, "utf8")) as Results;
  const report = formatReport(results);
  console.log(report);
  writeFileSync(join(out, `${name}.md`), report);
  if (name === "peers") {
    install("chart", cache);
    writeFileSync(join(out, "peers.svg"), drawChart(results, join(cache, "chart/package.json")));
  }
  console.error(`The results are in ${out}.`);
  const cells = results.systems.flatMap((system) => Object.values(system.cells));
  if (cells.some(({ problem }) => problem && problem.kind !== "not supported")) process.exitCode = 1;
}

// Exiting ends the namespaces and removes their directory.
process.on("SIGINT", () => process.exit(130)).on("SIGTERM", () => process.exit(143));

const program: Command = new Command("npm run bench --")
  .description(
    "Measures Gantry beside other brokers: see docs/benchmarks.md. TMPDIR needs a real disk with 20 GiB free.",
  )
  .addArgument(new Argument("<suite>").choices(Object.keys(SUITES)))
  .option("--systems <ids>", "only these, with commas")
  .option("--workloads <ids>", "only these, with commas")
  .option("--rounds <n>", "how often to measure each figure (default: 3, or 1 with --quick)", parseCount)
  .option(
    "--minutes <n>",
    "the time for the whole run (default: under 30 for peers, under 8 for gateway)",
    parseMinutes,
  )
  .option("--quick", "hardly any warm-up, and a tenth of each round, to see that everything runs")
  .option("--cache <dir>", "where the peers are installed", DEFAULT_CACHE)
  .option("--out <dir>", "where the results go (default: results, in the cache)")
  .option("--report", "measure nothing, and write the tables and the chart from the saved results")
  .action(main);
await program.parseAsync();
