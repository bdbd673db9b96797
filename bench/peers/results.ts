import type { Figure } from "../figures.js";

/** One system under one workload. */
export interface Cell {
  figures: Figure[];
  /** Why it has no figures, or not those of every round. */
  problem?: { kind: "not supported" | "failed" | "timed out" | "not run"; reason: string };
  note?: string;
}

export interface SystemResult {
  id: string;
  title: string;
  durability: string;
  synced: boolean;
  client: string;
  versions: string[];
  /** Of the whole system: start-up and memory. */
  figures: Figure[];
  /** By workload. */
  cells: Record<string, Cell>;
}

/** What results.json holds. It is the plan of a run too, and is saved after every cell. */
export interface Results {
  format: 1;
  suite: "peers" | "gateway";
  machine: string;
  date: string;
  rounds: number;
  quick: boolean;
  /** How long the run may take, and how long it has taken. */
  secondsMax: number;
  seconds: number;
  workloads: { id: string; title: string }[];
  systems: SystemResult[];
}

/** The workload "" stands for the system's own figures. */
export function figureOf(results: Results, system: string, workload: string, name: string): Figure | undefined {
  const found = results.systems.find(({ id }) => id === system);
  return (workload ? found?.cells[workload] : found)?.figures.find((figure) => figure.name === name);
}
