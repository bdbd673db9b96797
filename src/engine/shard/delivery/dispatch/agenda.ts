import { Fifo } from "../../../../common/util/fifo.js";
import type { Boost, Parking, Sequence } from "./sequence.js";

/** A key whose next messages the lookahead should fetch. */
export interface BoostedKey<Backlog> {
  readonly backlog: Backlog;
  readonly sequence: Sequence;
  readonly boost: Boost;
}

/** The work of one priority, over all of a subscription's queues. */
export class Level<Backlog> {
  /** The queues with ready messages. */
  readonly ready: Set<Backlog> = new Set();
  /** How many messages are ready. Priority 0 also counts those that are withheld. */
  readyCount: number = 0;
  readonly boosts: Fifo<BoostedKey<Backlog>> = new Fifo();
}

/** Lists the queues of a subscription that have work, so that a round skips the others. It also sums up what they hold. */
export class Agenda<Backlog> {
  /** In the order of their turns. */
  readonly scans: Fifo<Backlog> = new Fifo();
  readonly withheld: Set<Backlog> = new Set();
  /** Leased sequences with waiting messages that their holder might take. */
  readonly flowing: Map<Sequence, Backlog> = new Map();
  readonly refills: Fifo<{ backlog: Backlog; sequence: Sequence; parking: Parking }> = new Fifo();
  /** Queues that may have urgent messages which the lookahead has not found. */
  readonly prioritized: Set<Backlog> = new Set();
  waitingCount: number = 0;
  /** Rises whenever a message becomes ready. */
  offerCount: number = 0;
  copyBytes: number = 0;
  readonly pausedRuns: { bytes: number } = { bytes: 0 };
  private readonly levels: (Level<Backlog> | undefined)[] = [];

  level(priority: number): Level<Backlog> {
    return (this.levels[priority] ??= new Level());
  }
}
