// One round of one workload on one running system.
import { execFileSync } from "node:child_process";
import { tmpdir } from "node:os";
import { summarizeLatency } from "../../src/cli/commands/bench/latency.js";
import { measureCeiling } from "../ceiling/measure.js";
import type { Figures } from "../figures.js";
import type { Child } from "../processes.js";
import { ensure } from "../scenario.js";
import type { Driver, Outcome, Step } from "./driver.js";
import type { Running } from "./servers/stage.js";
import type { Workload } from "./workloads.js";

/** A step ends early at this many, so that a fast system does not fill the disk. */
const STEP_BYTES_MAX = 512 * 2 ** 20;
const STEP_MESSAGES_MAX = 3_000_000;
const FILL_MS_MAX = 180_000;

export function sum(brokers: Child[], read: (broker: Child) => number): number {
  return brokers.reduce((total, broker) => total + read(broker), 0);
}

function messagesMax({ settings, messages }: Workload, share: number): number {
  return Math.ceil(share * (messages ?? Math.min(STEP_MESSAGES_MAX, STEP_BYTES_MAX / settings.bodyBytes)));
}

/** Writes the backlog of a replay. */
export async function fill(driver: Driver, workload: Workload, share: number): Promise<void> {
  await driver.step("send", FILL_MS_MAX, messagesMax(workload, share));
}

/** Syncs the run's recent files and drops them from the page cache. Pages that a process has mapped stay. */
function evictFromPageCache(): void {
  const recent = [tmpdir(), "-ignore_readdir_race", "-type", "f", "-size", "+1024k", "-mmin", "-0.25"];
  const evict = ["dd", "of={}", "oflag=nocache", "conv=notrunc,nocreat,fdatasync", "count=0", "status=none"];
  execFileSync("find", [...recent, "-exec", ...evict, ";"], { stdio: "ignore" });
}

/** `share` shortens the round. */
export async function measureRound(
  driver: Driver,
  running: Running,
  workload: Workload,
  share: number,
  figures: Figures,
): Promise<void> {
  const { brokers } = running;
  const cpuMs = (): [number, number] => [sum(brokers, (broker) => broker.cpuMs()), driver.process.cpuMs()];
  const measure = async (step: Step, name: string = step): Promise<Outcome> => {
    await running.longestTurnMs?.();
    const before = cpuMs();
    const outcome = await driver.step(step, share * workload.ms, messagesMax(workload, share));
    const after = cpuMs();
    ensure(outcome.messages > 0 && outcome.seconds > 0, `the step ${step} moved no message`);
    if (running.longestTurnMs) {
      figures.add("longest turn", await running.longestTurnMs(), "ms");
      figures.add("peak memory", brokers[0]!.peakResidentMiB(), "MiB");
    }
    if (outcome.isCutShort) figures.add("cut short", 1, "rounds");
    if (step !== "send") figures.add("redelivered", outcome.redelivered, "messages");
    if (workload.kind === "latency") {
      const { p50Ms, p99Ms } = summarizeLatency(outcome.latenciesUs.map((micros) => micros / 1000));
      figures.add("p50", p50Ms, "ms");
      figures.add("p99", p99Ms, "ms");
      return outcome;
    }
    figures.add(name, outcome.messages / outcome.seconds, "messages/s");
    figures.add(`${name}: server CPU`, ((after[0] - before[0]) * 1000) / outcome.messages, "µs/message");
    figures.add(`${name}: client CPU`, ((after[1] - before[1]) * 1000) / outcome.messages, "µs/message");
    return outcome;
  };

  if (workload.kind === "both" || workload.kind === "latency") return void (await measure("both"));
  if (workload.kind === "replay") {
    await (running.canReplay ? driver.prepare() : fill(driver, workload, share));
    return void (await measure(running.canReplay ? "replay" : "consume", "consume"));
  }
  const { messages } = await measure("send");
  if (workload.kind === "send-then-consume") await measure("consume");
  if (workload.kind !== "cold-backlog") return;
  evictFromPageCache();
  const readBytes = (): number => sum(brokers, (broker) => broker.diskReadBytes());
  const readBefore = readBytes();
  await measure("catch-up", "drain");
  const bodyBytes = messages * workload.settings.bodyBytes;
  figures.add("read from disk", (100 * (readBytes() - readBefore)) / bodyBytes, "% of the bodies");
}

export async function measureCeilingRound(workload: Workload, share: number, figures: Figures): Promise<void> {
  const { inFlight, bodyBytes } = workload.settings;
  if (inFlight === 1) {
    const { oneAtATime } = await measureCeiling(bodyBytes, 20_000 * share, Math.ceil(3000 * share));
    return figures.add("send", oneAtATime, "messages/s");
  }
  const { send, read } = await measureCeiling(bodyBytes, messagesMax(workload, share), 1);
  figures.add("send", send, "messages/s");
  figures.add("consume", read, "messages/s");
}
