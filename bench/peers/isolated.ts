// The run itself, in namespaces of its own: node isolated.js RESULTS_FILE CACHE. It fills in the cells of that file.
// All systems of a suite are up at once and take turns within each round, so that the machine's drift hits them alike.
import { execFileSync } from "node:child_process";
import { readFileSync, renameSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { jsonBodies } from "../../src/cli/commands/bench/realistic.js";
import { formatNumber } from "../figures.js";
import { Entrant, Host } from "./entrant.js";
import type { Cell, Results, SystemResult } from "./results.js";
import { sum } from "./rounds.js";
import type { Server } from "./servers/stage.js";
import { SUITES } from "./suites.js";
import { JSON_BODIES, type Workload } from "./workloads.js";

const QUICK_SCALE = 0.1;
/** The length of the round that is thrown away, as a share of the others. */
const FIRST_ROUND_SHARE = 0.5;
const WARM_UP_WITH = ["1k", "100b", "single", "each-1k", "keyed-1k"];
/** The machine counts as idle when all processes together took at most `busyMs` of CPU in one look. */
const IDLE = { lookMs: 100, busyMs: 20, looksMax: 20 };

const [file = "", cache = ""] = process.argv.slice(2);
const results = JSON.parse(readFileSync(file, "utf8")) as Results;
const suite = SUITES.find(({ id }) => id === results.suite)!;
const hosts = new Map<Server, Host>();

function enter(result: SystemResult): Entrant {
  const system = suite.systems.find(({ id }) => id === result.id)!;
  const { server, only } = system;
  if (server && !hosts.has(server)) hosts.set(server, new Host(server, cache, results));
  const warmUpWith = suite.workloads.filter(({ id }) => WARM_UP_WITH.includes(id) && (only?.includes(id) ?? true));
  const host = server && hosts.get(server);
  return new Entrant(system, host, results.quick || system.isFresh ? [] : warmUpWith, results.quick ? QUICK_SCALE : 1);
}

const entrants = new Map(results.systems.map((result) => [result, enter(result)]));

/** What one system left unwritten or unfinished must not be done on the next one's time. */
async function untilIdle(): Promise<void> {
  if (results.quick) return;
  execFileSync("sync", ["--file-system", tmpdir()]);
  const processes = [...new Set([...entrants.values()].flatMap(({ processes }) => processes))];
  const cpuMs = (): number => sum(processes, (child) => (child.ended ? 0 : child.cpuMs()));
  for (let look = 0; look < IDLE.looksMax; look++) {
    const before = cpuMs();
    await sleep(IDLE.lookMs);
    if (cpuMs() - before <= IDLE.busyMs) return;
  }
}

function save(result: SystemResult, workload: Workload, cell: Cell): void {
  result.cells[workload.id] = cell;
  result.figures = entrants.get(result)?.host?.figures() ?? [];
  results.seconds = Math.round(performance.now() / 1000);
  writeFileSync(`${file}.new`, JSON.stringify(results, undefined, 2));
  renameSync(`${file}.new`, file);
  const shown = cell.figures.filter(({ name }) => /^(send|consume|both|drain|p99)$/.test(name));
  const summary = shown.map(({ name, median }) => `${name} ${formatNumber(median)}`).join(", ");
  const outcome = cell.problem ? `${cell.problem.kind}: ${cell.problem.reason}` : summary;
  console.log(`${results.seconds} s: ${result.id}, ${workload.id}: ${outcome}`);
}

async function measure(workload: Workload): Promise<void> {
  const field = [...entrants].filter(([{ cells }]) => cells[workload.id]?.problem?.kind === "not run");
  for (const [, entrant] of field) await entrant.begin(workload);
  for (const [, entrant] of field) await entrant.round(workload, FIRST_ROUND_SHARE, false);
  for (let round = 0; round < results.rounds; round++) {
    // Each round has another system go first.
    for (const turn of field.keys()) {
      await untilIdle();
      await field[(round + turn) % field.length]![1].round(workload, 1, true);
    }
  }
  for (const [result, entrant] of field) save(result, workload, await entrant.finish());
}

// This is the first process of its namespace, so all others end with it.
process.stdin.on("end", () => process.exit(1)).resume();
process.on("SIGINT", () => process.exit(130));

writeFileSync(JSON_BODIES, jsonBodies().join("\n"));
for (const workload of suite.workloads) await measure(workload);
if (results.profiles) for (const host of hosts.values()) await host.stop();
process.exit();
