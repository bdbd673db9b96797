import { GantryError } from "../../common/model/errors.js";
import type { Clock } from "../../common/util/clock.js";
import type { Logger } from "../../common/util/logger.js";
import type { RecordRef } from "../log/log-store.js";
import type { LogTransfer } from "../log/transfer/log-transfer.js";
import type { ShardState } from "../state/shard-state.js";
import { Background } from "./background.js";
import { type CommitPoint, Journal, type Writer } from "./journal.js";
import type { Basics } from "./parts.js";
import { Counters } from "./queries/counters.js";
import { DeliveryBudget } from "./reader/delivery-budget.js";
import { RunReader } from "./reader/run-reader.js";
import { RecordFinder } from "./record-finder.js";

export interface BasicsOptions {
  readonly log: LogTransfer;
  readonly state: ShardState;
  readonly commitPoint: CommitPoint;
  /** Undefined for a follower. */
  readonly writer: Writer | undefined;
  readonly clock: Clock;
  readonly logger: Logger;
  /** The broker's. A shard that is opened by itself gets its own. */
  readonly budget?: DeliveryBudget | undefined;
  /** Stops the shard. */
  fail(error: GantryError): void;
}

/** Each role, as leader or as follower, gets its own basics, so that the work of an earlier role can be stopped. */
export function createBasics(options: BasicsOptions): Basics {
  const { log, state, commitPoint, writer, clock, logger, fail, budget = new DeliveryBudget(clock) } = options;
  const counters = new Counters(state);
  const journal = new Journal(log, state, commitPoint, writer, counters, fail);
  const background = new Background(clock, (caught) => fail(GantryError.from(caught)));
  const reader = new RecordFinder(
    {
      scan: log.scan.bind(log),
      mayHave: log.mayHave.bind(log),
      readOnward: log.readOnward.bind(log),
      get hasUnindexedDamage(): boolean {
        return log.hasUnindexedDamage;
      },
      // Damage that another replica may repair stops the journal, and must not be reported as a loss.
      read: async (refs: readonly RecordRef[]) => {
        const records = await log.read(refs);
        if (journal.stopped && records.includes("damaged")) throw journal.stopped;
        return records;
      },
    },
    (storedAtMs: number): number => state.time.credited(storedAtMs, clock.wallMs()),
  );
  const runs = new RunReader({ budget, reader, journal, background });
  return { state, journal, background, clock, logger, reader, runs, counters };
}
