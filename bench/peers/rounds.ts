// One workload on one running system.
import { execFileSync } from "node:child_process";
import { tmpdir } from "node:os";
import { summarizeLatency } from "../../src/cli/commands/bench/latency.js";
import { measureCeiling } from "../ceiling/measure.js";
import { type Figure, Figures } from "../figures.js";
import type { Child } from "../processes.js";
import { ensure } from "../scenario.js";
import type { Driver, Outcome, Step } from "./driver.js";
import { type Settings, WARM_UP_TOPIC, type Workload } from "./workloads.js";

/** A step ends early at this many, so that a fast system does not fill the disk. */
const STEP_BYTES_MAX = 768 * 2 ** 20;
const STEP_MESSAGES_MAX = 3_000_000;
/** The length of the round that is thrown away, as a share of the others. */
const FIRST_ROUND_SHARE = 0.3;

export interface Bench {
  driver: Driver;
  brokers: Child[];
  rounds: number;
  /** Shortens every round. */
  scale: number;
  /** Rejects if the work takes too long. */
  inTime<T>(work: Promise<T>): Promise<T>;
  afterStep(): void;
}

export function sum(brokers: Child[], read: (broker: Child) => number): number {
  return brokers.reduce((total, broker) => total + read(broker), 0);
}

function settingsOf(workload: Workload, topic: string, rate: number): Settings {
  const { queues, bodyBytes, keys, inFlight, connections, transactions } = workload;
  return { topic, queues, bodyBytes, keys, inFlight, connections, rate, transactions };
}

/** Syncs the run's recent files and drops them from the page cache. Pages that a process has mapped stay. */
function evictFromPageCache(): void {
  const recent = [tmpdir(), "-ignore_readdir_race", "-type", "f", "-size", "+1024k", "-mmin", "-0.25"];
  const evict = ["dd", "of={}", "oflag=nocache", "conv=notrunc,nocreat,fdatasync", "count=0", "status=none"];
  execFileSync("find", [...recent, "-exec", ...evict, ";"], { stdio: "ignore" });
}

async function round(bench: Bench, workload: Workload, share: number, figures: Figures): Promise<void> {
  const { driver, brokers } = bench;
  const messagesMax = share * Math.min(STEP_MESSAGES_MAX, STEP_BYTES_MAX / workload.bodyBytes);
  const cpuMs = (): [number, number] => [sum(brokers, (broker) => broker.cpuMs()), driver.process.cpuMs()];
  const measure = async (step: Step, name: string = step): Promise<Outcome> => {
    const before = cpuMs();
    const outcome = await bench.inTime(driver.step(step, share * workload.ms, messagesMax));
    const after = cpuMs();
    ensure(outcome.messages > 0 && outcome.seconds > 0, `the step ${step} moved no message`);
    figures.add(name, outcome.messages / outcome.seconds, "messages/s");
    figures.add(`${name}: server CPU`, ((after[0] - before[0]) * 1000) / outcome.messages, "µs/message");
    figures.add(`${name}: client CPU`, ((after[1] - before[1]) * 1000) / outcome.messages, "µs/message");
    if (step !== "send") figures.add("redelivered", outcome.redelivered, "messages");
    if (outcome.latenciesUs.length > 0) {
      const { p50Ms, p99Ms, p999Ms } = summarizeLatency(outcome.latenciesUs.map((micros) => micros / 1000));
      for (const [label, ms] of Object.entries({ p50: p50Ms, p99: p99Ms, "p99.9": p999Ms }))
        figures.add(label, ms, "ms");
    }
    bench.afterStep();
    return outcome;
  };

  if (workload.kind === "both" || workload.kind === "latency") return void (await measure("both"));
  const { messages } = await measure("send");
  if (workload.kind === "send-then-consume") return void (await measure("consume"));
  evictFromPageCache();
  const readBytes = (): number => sum(brokers, (broker) => broker.diskReadBytes());
  const readBefore = readBytes();
  await measure("catch-up", "drain");
  figures.add(
    "read from disk",
    (100 * (readBytes() - readBefore)) / (messages * workload.bodyBytes),
    "% of the bodies",
  );
}

/** Adds to `figures` as it goes, so that a failure leaves those of the steps before it. */
export async function measureWorkload(bench: Bench, workload: Workload, rate: number, figures: Figures): Promise<void> {
  if (workload.kind === "latency") figures.add("offered", rate, "messages/s");
  await bench.inTime(bench.driver.setUp("open", settingsOf(workload, workload.id, rate)));
  await round(bench, workload, FIRST_ROUND_SHARE * bench.scale, new Figures());
  for (let index = 0; index < bench.rounds; index++) await round(bench, workload, bench.scale, figures);
  await bench.inTime(bench.driver.close());
}

/** Runs the workloads in short rounds, for an equal time each, so that a JIT compiler has seen their paths. */
export async function warmUp(bench: Bench, workloads: Workload[], seconds: number): Promise<void> {
  for (const [index, workload] of workloads.entries()) {
    const untilMs = performance.now() + (seconds * 1000 * bench.scale) / workloads.length;
    const rate = typeof workload.rate === "number" ? workload.rate : 0;
    await bench.inTime(bench.driver.setUp("open", settingsOf(workload, `${WARM_UP_TOPIC}-${index}`, rate)));
    do await round(bench, workload, (500 / workload.ms) * bench.scale, new Figures());
    while (performance.now() < untilMs);
    await bench.inTime(bench.driver.close());
  }
}

export async function measureCeilingUnder(workload: Workload, rounds: number, scale: number): Promise<Figure[]> {
  const figures = new Figures();
  const single = workload.inFlight === 1;
  const messages = single ? 20_000 : Math.min(STEP_MESSAGES_MAX, (512 * 2 ** 20) / workload.bodyBytes);
  for (let index = 0; index < rounds; index++) {
    const ceiling = await measureCeiling(workload.bodyBytes, messages * scale, single ? Math.ceil(3000 * scale) : 1);
    figures.add("send", single ? ceiling.oneAtATime : ceiling.send, "messages/s");
    if (!single) figures.add("consume", ceiling.read, "messages/s");
  }
  return figures.summarize();
}
