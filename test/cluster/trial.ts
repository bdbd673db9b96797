// A cluster under load through the SDK, and the judgement on it afterwards.
import { expect, onTestFinished } from "vitest";
import { Load } from "../system/crash/load.js";
import { Recording, TODAYS_SDK } from "../system/crash/recording.js";
import { isImpatient, type StartWorkload, type Workload } from "../system/crash/workloads.js";
import { check } from "../support/checker.js";
import { PATIENT, ProcessCluster } from "./process-cluster.js";

/** Bounds the load, and with it the history, on a fast machine. */
const LANE_PAUSE_MS = 40;
/** With this many steps of each workload, every case in it has come up. */
const STEPS_MIN = 60;

export class Trial {
  private readonly load: Load;

  private constructor(
    readonly cluster: ProcessCluster,
    readonly recording: Recording,
    private readonly workloads: Workload[],
    pauseMs: number,
  ) {
    this.load = new Load(workloads, pauseMs);
  }

  static async start(starters: StartWorkload[], ...brokerFlags: string[]): Promise<Trial> {
    const cluster = await ProcessCluster.start(...brokerFlags);
    return Trial.on(cluster, cluster.nameServer.address, starters);
  }

  /** The load is given only `address`. */
  static async on(
    cluster: ProcessCluster,
    address: string,
    starters: StartWorkload[],
    { pauseMs = LANE_PAUSE_MS, nowMs = Date.now, sdk = TODAYS_SDK } = {},
  ): Promise<Trial> {
    const recording = new Recording(address, nowMs, sdk);
    onTestFinished(() => recording.client.close({ timeoutMs: 0 }));
    const workloads: Workload[] = [];
    for (const start of starters) workloads.push(await start(recording));
    const trial = new Trial(cluster, recording, workloads, pauseMs);
    await trial.progress();
    return trial;
  }

  /**
   * Resolves once every workload has finished `steps` more steps in each of its lanes, on average. A shard that stands
   * still soon holds up every lane of the keyed workloads, so this does not pass by the other shards alone.
   */
  async progress(steps = 4): Promise<void> {
    const before = [...this.load.finished];
    const slowest = () =>
      Math.min(...this.workloads.map(({ lanes }, index) => (this.load.finished[index]! - before[index]!) / lanes));
    await Promise.race([this.load.lanes, expect.poll(slowest, PATIENT).toBeGreaterThanOrEqual(steps)]);
  }

  /** Drains, compares the replicas, asks the checker, and has `gantry verify` look at every directory. */
  async judge(expectedCodes: string[] = []): Promise<void> {
    const { cluster, recording, workloads } = this;
    await expect.poll(() => Math.min(...this.load.finished), PATIENT).toBeGreaterThanOrEqual(STEPS_MIN);
    await this.load.stop();
    for (const workload of workloads) await workload.finish?.();
    await recording.drain();
    await cluster.recordReplicas(recording.history);

    expect(check(recording.history)).toEqual([]);
    for (const workload of workloads) await workload.verify();
    // The SDK rides through everything but these.
    const unexpected = recording.errors.filter(({ kind, value, code }) => {
      if (expectedCodes.includes(code)) return false;
      if (kind === "send") return !(isImpatient(value) && ["TIMEOUT", "UNAVAILABLE", "NOT_LEADER"].includes(code));
      return code !== { ack: "LEASE_LOST", commit: "TRANSACTION_CONFLICT" }[kind as string];
    });
    expect(unexpected).toEqual([]);
    await recording.client.close();
    await cluster.stopAndVerify();
  }
}
