// A suite is a few systems that run at the same time and take turns, and what the first of them should reach.
import type { System } from "./systems.js";
import type { Workload } from "./workloads.js";

/** The least ratio of the first system's figure to another system's. For a latency, of the other's to the first's. */
export type Target = [workload: string, figure: string, system: string, ratio: number];

export interface Suite {
  id: string;
  title: string;
  systems: System[];
  workloads: Workload[];
  targets: Target[];
}
