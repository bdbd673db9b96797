import { setTimeout as sleep } from "node:timers/promises";
import { onTestFinished } from "vitest";
import type { Workload } from "./workloads.js";

/** Keeps every lane of every workload busy until it is stopped. */
export class Load {
  /** For each workload, the steps that have ended. */
  readonly finished: number[];
  /** Rejects as soon as a step does. */
  readonly lanes: Promise<unknown>;
  private stopped = false;

  constructor(workloads: Workload[], pauseMs: number) {
    this.finished = workloads.map(() => 0);
    this.lanes = Promise.all(
      workloads.flatMap((workload, index) => {
        let next = 0;
        return Array.from({ length: workload.lanes }, async () => {
          while (!this.stopped) {
            await workload.step(next++);
            this.finished[index]!++;
            await sleep(pauseMs);
          }
        });
      }),
    );
    onTestFinished(() => void (this.stopped = true));
  }

  async stop(): Promise<void> {
    this.stopped = true;
    await this.lanes;
  }
}
