import type { Figure } from "../figures.js";
import type { SystemId } from "./rows.js";

export interface Cell {
  figures: Figure[];
  /** Why it has no figures. */
  problem?: string;
  /** Some round ran out of time before the backlog's end. */
  isCutShort?: boolean;
}

/** What delivery.json holds. It is the plan of a run too, and is saved after every row. */
export interface Results {
  machine: string;
  rounds: number;
  /** The share of each row's messages that is sent. */
  scale: number;
  /** The longest that a backlog is drained in one round. */
  roundMs: number;
  systems: SystemId[];
  /** A built checkout of the release. */
  releaseRoot: string;
  cache: string;
  /** Where CPU profiles go. */
  profiles?: string | undefined;
  /** By row. */
  cells: Record<string, Partial<Record<SystemId, Cell>>>;
}
