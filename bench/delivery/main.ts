// `npm run bench -- delivery`: measures consuming on real traffic, beside the release and other brokers.
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { Argument, Command } from "commander";
import { buildRelease, DEFAULT_CACHE, describeMachine, parseCount, pick } from "../options.js";
import { install } from "../peers/install.js";
import { runIsolated } from "../peers/namespaces.js";
import { Child } from "../processes.js";
import { formatReport } from "./report.js";
import type { Results } from "./results.js";
import { ROWS, type SystemId } from "./rows.js";

const MEASURE = fileURLToPath(new URL("measure.js", import.meta.url));
const SYSTEMS: { id: SystemId }[] = [{ id: "gantry" }, { id: "release" }, { id: "rocketmq" }, { id: "kafka" }];
const QUICK_SCALE = 0.05;

interface Options {
  rows?: string;
  systems: string;
  rounds?: number;
  seconds: number;
  quick?: boolean;
  release?: string;
  cache: string;
  out?: string;
  cpuProf?: string;
}

async function main(_: string, options: Options): Promise<void> {
  const systems = pick(program, SYSTEMS, options.systems, "system").map(({ id }) => id);
  const rows = pick(program, ROWS, options.rows, "row");
  const cache = resolve(options.cache);
  const out = resolve(options.out ?? join(cache, "results"));
  const peers = systems.filter((system) => system === "rocketmq" || system === "kafka");
  for (const peer of peers) install(peer, cache);
  const plan: Results = {
    machine: describeMachine(),
    rounds: options.rounds ?? (options.quick ? 1 : 3),
    scale: options.quick ? QUICK_SCALE : 1,
    roundMs: options.seconds * 1000,
    systems,
    releaseRoot: systems.includes("release") ? resolve(options.release ?? buildRelease()) : "",
    cache,
    profiles: options.cpuProf && resolve(options.cpuProf),
    cells: Object.fromEntries(rows.map(({ id }) => [id, {}])),
  };
  const file = join(out, "delivery.json");
  mkdirSync(out, { recursive: true });
  writeFileSync(file, JSON.stringify(plan));
  if (peers.length > 0) await runIsolated([MEASURE, file]);
  else {
    const child = new Child([MEASURE, file]);
    // It cleans up when its input ends, and a kill would leave its brokers running.
    interrupt = (): Promise<void> => child.endInput();
    for await (const line of child.lines()) console.error(line);
    await child.endInput();
    if (child.stderr) console.error(child.stderr);
  }
  const results = JSON.parse(readFileSync(file, "utf8")) as Results;
  const report = formatReport(results);
  console.log(report);
  writeFileSync(join(out, "delivery.md"), report);
  console.error(`The results are in ${out}.`);
  const isMeasured = (system: SystemId): boolean =>
    rows.every(({ id, targets }) => {
      const isPlanned = system in targets || !peers.some((peer) => peer === system);
      return !isPlanned || (results.cells[id]?.[system]?.figures.length ?? 0) > 0;
    });
  if (!systems.every(isMeasured)) process.exitCode = 1;
}

let interrupt = (): Promise<void> => Promise.resolve();
for (const [signal, code] of [
  ["SIGINT", 130],
  ["SIGTERM", 143],
] as const)
  process.on(signal, () => void interrupt().then(() => process.exit(code)));

const program: Command = new Command("npm run bench --")
  .description(
    "Measures consuming beside the release: see docs/benchmarks.md. TMPDIR needs a real disk with 10 GiB free.",
  )
  .addArgument(new Argument("<suite>").choices(["delivery"]))
  .option("--rows <ids>", `only these, with commas: ${ROWS.map(({ id }) => id).join(", ")}`)
  .option("--systems <ids>", "with commas, of gantry, release, rocketmq and kafka", "gantry,release")
  .option("--rounds <n>", "how often to measure each figure (default: 3, or 1 with --quick)", parseCount)
  .option("--seconds <n>", "the longest that a round drains a backlog", parseCount, 4)
  .option("--quick", "a twentieth of the messages, to see that everything runs")
  .option("--release <dir>", "a built checkout to compare with (default: the last release, built from the history)")
  .option("--cache <dir>", "where the peers are installed", DEFAULT_CACHE)
  .option("--out <dir>", "where the results go (default: results, in the cache)")
  .option("--cpu-prof <dir>", "write a CPU profile of each Gantry broker and client to this directory")
  .action(main);
await program.parseAsync();
