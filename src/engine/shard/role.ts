import type { ShardState } from "../state/shard-state.js";
import type { Clock } from "../../common/util/clock.js";
import { GantryError } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import type { LogTransfer } from "../log/transfer/log-transfer.js";
import type { RecordRef } from "../log/log-store.js";
import { Background } from "./background.js";
import { Journal, type Writer } from "./journal.js";
import { RecordFinder } from "./record-finder.js";
import type { ShardMeasures } from "./queries/measures.js";
import type { Needs } from "./parts.js";
import { Snapshots } from "./snapshots.js";
import { Sweeper } from "./retention/sweeper.js";
import { Counters } from "./queries/counters.js";

const SWEEP_INTERVAL_MS = 1000;

export interface RoleParts {
  readonly log: LogTransfer;
  readonly state: ShardState;
  readonly committed: number;
  readonly clock: Clock;
  readonly logger: Logger;
  readonly segmentBytes: number;
  fail(error: GantryError): void;
}

/** One stretch of leading or following: a journal, and the upkeep that every copy does for itself. */
export class Role {
  readonly basics: Needs<"state" | "journal" | "reader" | "background" | "clock" | "logger" | "counters">;
  readonly snapshots: Snapshots;
  /** Ends the streams that the journal does not know of. */
  endStreams: (error: GantryError) => void = () => undefined;
  /** Set once a leader takes calls. */
  measure: (() => Promise<ShardMeasures>) | undefined;

  constructor(parts: RoleParts, writer: Writer | undefined, mayRemove: () => boolean) {
    const { log, state, committed, clock, logger, segmentBytes } = parts;
    const counters = new Counters(state);
    const journal = new Journal(log, state, committed, writer, counters, (error) => parts.fail(error));
    const background = new Background(clock, (caught: unknown): void => parts.fail(GantryError.from(caught)));
    const reader = new RecordFinder(
      {
        scan: log.scan.bind(log),
        readOnward: log.readOnward.bind(log),
        // Damage that another copy may mend ends the duty, and must not be taken for a loss.
        read: async (refs: readonly RecordRef[]) => {
          const records = await log.read(refs);
          if (journal.stopped && records.includes("damaged")) throw journal.stopped;
          return records;
        },
      },
      (storedAtMs: number): number => state.time.credited(storedAtMs, clock.wallMs()),
    );
    this.basics = { state, journal, background, clock, logger, reader, counters };
    const snapshots = (this.snapshots = new Snapshots({ ...this.basics, store: log, segmentBytes }));
    const sweeper = new Sweeper({ ...this.basics, store: log, snapshots, mayRemove });
    background.repeat(SWEEP_INTERVAL_MS, () => sweeper.round());
  }

  /** Takes no more calls. What has been written may still commit. */
  stop(error: GantryError): void {
    this.basics.background.stop();
    this.basics.journal.stop(error);
    this.endStreams(error);
  }

  /** Also fails those who wait for a commit. */
  abandon(error: GantryError): void {
    this.stop(error);
    this.basics.journal.abandon(error);
  }
}
