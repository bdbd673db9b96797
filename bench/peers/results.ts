import { type Figure, Figures } from "../figures.js";

/** One system under one workload. */
export interface Cell {
  figures: Figure[];
  /** Why it has no figures, or not those of every round. */
  problem?: { kind: "failed" | "timed out" | "not run"; reason: string };
}

export interface SystemResult {
  id: string;
  title: string;
  versions: string[];
  /** Of the whole system: start-up and memory. */
  figures: Figure[];
  /** By workload. One that the system does not run is absent. */
  cells: Record<string, Cell>;
}

/** What a suite's JSON file holds. It is the plan of a run too, and is saved after every workload. */
export interface Results {
  suite: string;
  machine: string;
  date: string;
  rounds: number;
  quick: boolean;
  /** A built checkout of the last release, if a system needs it. */
  releaseRoot: string;
  /** Where CPU profiles go, if any are wanted. */
  profiles: string;
  seconds: number;
  workloads: { id: string; title: string }[];
  systems: SystemResult[];
}

export function figureOf(system: SystemResult | undefined, workload: string, name: string): Figure | undefined {
  return system?.cells[workload]?.figures.find((figure) => figure.name === name);
}

/**
 * The first system's figure over the other's, round by round, and the inverse for a latency. The two of one round are seconds apart, so the machine's
 * drift cancels. Rounds that were cut short have not been checked, and give no ratio.
 */
export function ratioOf(results: Results, other: string, workload: string, name: string): Figure | undefined {
  const pair = [results.systems[0], results.systems.find(({ id }) => id === other)];
  const [ours, theirs] = pair.map((system) => figureOf(system, workload, name));
  if (!ours || !theirs || pair.some((system) => system?.cells[workload]?.problem)) return undefined;
  const ratios = new Figures();
  const exponent = ours.unit === "ms" ? -1 : 1;
  ours.values.forEach((value, round) => ratios.add(name, (value / (theirs.values[round] ?? NaN)) ** exponent, "×"));
  return ratios.summarize()[0];
}
