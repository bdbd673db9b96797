// The run itself, in namespaces of its own: node isolated.js RESULTS_FILE CACHE. It fills in the cells of that file.
import { execFileSync } from "node:child_process";
import { readFileSync, renameSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { Figures, formatNumber } from "../figures.js";
import { withDirectory } from "../processes.js";
import { Driver } from "./driver.js";
import { type Cell, figureOf, type Results, type SystemResult } from "./results.js";
import { type Bench, measureCeilingUnder, measureWorkload, sum, warmUp } from "./rounds.js";
import { type Running, Stage } from "./servers/stage.js";
import { SUITES, type System } from "./systems.js";
import { WARM_UP_TOPIC, type Workload } from "./workloads.js";

const QUICK_SCALE = 0.1;
/** The share of the whole run that a system may borrow from those after it. */
const BORROWED_SHARE = 0.05;
const NO_RATE: Cell = {
  figures: [],
  problem: { kind: "not run", reason: "Its rate comes from the workload 1k on rocketmq-sync, which has no figure." },
};

const [file = "", cache = ""] = process.argv.slice(2);
const results = JSON.parse(readFileSync(file, "utf8")) as Results;
const suite = SUITES[results.suite];
const scale = results.quick ? QUICK_SCALE : 1;
/** A quick run must also get through on a busy machine. */
const commandMsMax = results.quick ? 300_000 : 60_000;
const warmUpWith = results.quick ? ["1k"] : ["1k", "100b", "single", "keyed-1k", "latency-10000"];

class Timeout extends Error {}

function save(result: SystemResult, workload: Workload, cell: Cell): void {
  result.cells[workload.id] = { ...cell, note: result.cells[workload.id]?.note };
  results.seconds = Math.round(performance.now() / 1000);
  writeFileSync(`${file}.new`, JSON.stringify(results, undefined, 2));
  renameSync(`${file}.new`, file);
  const shown = cell.figures.filter(({ name }) => /^(send|consume|both|drain|p99)$/.test(name));
  const summary = shown.map(({ name, median }) => `${name} ${formatNumber(median)}`).join(", ");
  const outcome = cell.problem ? `${cell.problem.kind}: ${cell.problem.reason}` : summary;
  console.log(`${results.seconds} s: ${result.id}, ${workload.id}: ${outcome}`);
}

function failure(error: unknown): Cell {
  const reason = (error instanceof Error ? error.message : String(error)).slice(0, 1000);
  return { figures: [], problem: { kind: error instanceof Timeout ? "timed out" : "failed", reason } };
}

function within<T>(work: Promise<T>, deadlineMs: number): Promise<T> {
  const ms = Math.max(0, Math.min(commandMsMax, deadlineMs - performance.now()));
  const reason = ms < commandMsMax ? "The system's share of the run's time ended." : `A step took over ${ms / 1000} s.`;
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Timeout(reason)), ms);
    void work.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

function rateOf({ rate }: Workload): number {
  if (rate !== "half-of-rocketmq") return rate;
  return Math.round((figureOf(results, "rocketmq-sync", "1k", "send")?.median ?? NaN) / 2);
}

/** Takes workloads off `pending` until one fails, since the server's state is then unknown. */
async function runOnce(system: System, result: SystemResult, pending: Workload[], deadlineMs: number): Promise<void> {
  const measureOn = async (stage: Stage, { brokers, startDriver, createTopics }: Running): Promise<void> => {
    const startSeconds = (performance.now() - stage.startedMs) / 1000;
    const idleMiB = sum(brokers, (broker) => broker.residentMiB());
    let anonymousMiB = 0;
    const afterStep = (): void => {
      const figures = new Figures();
      anonymousMiB = Math.max(
        anonymousMiB,
        sum(brokers, (broker) => broker.anonymousMiB()),
      );
      figures.add("start-up", startSeconds, "s");
      figures.add("idle memory", idleMiB, "MiB");
      figures.add(
        "peak memory",
        sum(brokers, (broker) => broker.peakResidentMiB()),
        "MiB",
      );
      figures.add("peak without mapped files", anonymousMiB, "MiB");
      result.figures = figures.summarize();
    };
    const inTime = <T>(work: Promise<T>): Promise<T> => within(work, deadlineMs);
    const warming = suite.workloads.filter(({ id }) => warmUpWith.includes(id) && (system.only?.includes(id) ?? true));
    const topics = [...warming.map((_, index) => `${WARM_UP_TOPIC}-${index}`), ...pending.map(({ id }) => id)];
    if (createTopics) await inTime(createTopics(topics));
    const bench: Bench = {
      driver: new Driver(startDriver()),
      brokers,
      rounds: results.rounds,
      scale,
      inTime,
      afterStep,
    };
    await warmUp(bench, warming, system.warmUpSeconds);
    for (let workload; (workload = pending.shift());) {
      const [rate, figures] = [rateOf(workload), new Figures()];
      try {
        if (!Number.isNaN(rate)) await measureWorkload(bench, workload, rate, figures);
        save(result, workload, Number.isNaN(rate) ? NO_RATE : { figures: figures.summarize() });
      } catch (error) {
        // A slow system keeps the rounds that it finished. One that gave a wrong answer keeps none.
        return save(result, workload, {
          ...failure(error),
          ...(error instanceof Timeout && { figures: figures.summarize() }),
        });
      }
    }
  };
  await withDirectory(async (directory: string) => {
    const stage = new Stage(cache, directory);
    // A client must not outlive its server, or it would hold up the server's end.
    const thenEnd = async (work: Promise<void> | undefined): Promise<void> => {
      try {
        await work;
      } finally {
        await stage.end();
      }
    };
    await thenEnd(system.run?.(stage, (running) => thenEnd(measureOn(stage, running))));
  });
}

async function runSystem(system: System, result: SystemResult, deadlineMs: number): Promise<void> {
  const pending = suite.workloads.filter(({ id }) => result.cells[id]?.problem?.kind === "not run");
  try {
    while (pending[0]) {
      if (performance.now() > deadlineMs) throw new Timeout("The system's share of the run's time had ended.");
      // What the previous system left unwritten must not be written on this one's time.
      execFileSync("sync", ["--file-system", tmpdir()]);
      if (system.run) await runOnce(system, result, pending, deadlineMs);
      else {
        const figures = await within(measureCeilingUnder(pending[0], results.rounds, scale), deadlineMs);
        save(result, pending[0], { figures });
        pending.shift();
      }
    }
  } catch (error) {
    for (const workload of pending) save(result, workload, failure(error));
  }
}

// This is the first process of its namespace, so all others end with it.
process.stdin.on("end", () => process.exit(1)).resume();
process.on("SIGINT", () => process.exit(130));

const rank = ({ id }: System): number => (suite.runFirst.includes(id) ? suite.runFirst.indexOf(id) : Infinity);
const chosen = suite.systems.filter(({ id }) => results.systems.some((result) => result.id === id));
const allShares = chosen.reduce((total, { seconds }) => total + seconds, 0);
let usedShares = 0;
for (const system of chosen.toSorted((a, b) => rank(a) - rank(b) || 0)) {
  usedShares += system.seconds;
  const deadlineMs = results.secondsMax * 1000 * Math.min(1, usedShares / allShares + BORROWED_SHARE);
  await runSystem(system, results.systems.find(({ id }) => id === system.id) as SystemResult, deadlineMs);
}
process.exit();
