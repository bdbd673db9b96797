import type { Broker } from "./broker.js";

/** The defaults of `gantry bench`. */
export const IN_FLIGHT = 4096;
export const CONCURRENCY = 64;

export interface Context {
  /** A small scale that only shows that the scenario runs. */
  readonly quick: boolean;
  /** How long a scenario runs that is bounded by time. */
  readonly minutes: number;
  /** Runs `measure` once for each round. */
  eachRound(measure: () => Promise<void>): Promise<void>;
  withBroker<T>(use: (broker: Broker) => Promise<T>, serveFlags?: readonly string[]): Promise<T>;
  /** Adds one round's value to the figure of this name. */
  record(name: string, value: number, unit: string): void;
}

export interface Scenario {
  /** What is measured, and how. It is printed above the figures. */
  readonly method: string;
  run(context: Context): Promise<void>;
}

/** A figure is worth nothing if the broker got the answer wrong. */
export function ensure(holds: boolean, problem: string): asserts holds {
  if (!holds) throw new Error(`Wrong result: ${problem}.`);
}

export function formatCount(count: number): string {
  return count.toLocaleString("en-US");
}

export function formatBodySize(bytes: number): string {
  return bytes % 1024 === 0 ? `${bytes / 1024} KiB` : `${bytes} B`;
}
