import type { ShardState } from "../state/shard-state.js";
import type { Clock } from "../../common/util/clock.js";
import type { Logger } from "../../common/util/logger.js";
import type { Background } from "./background.js";
import type { Journal } from "./journal.js";
import type { RecordFinder } from "./record-finder.js";
import type { RunReader } from "./reader/run-reader.js";
import type { Counters } from "./queries/counters.js";

/** What the parts of a shard share. */
export interface Basics {
  readonly state: ShardState;
  readonly journal: Journal;
  readonly reader: RecordFinder;
  readonly runs: RunReader;
  readonly background: Background;
  readonly clock: Clock;
  readonly logger: Logger;
  readonly counters: Counters;
}

/** Each part of a shard names the few basics that it needs. */
export type Needs<Name extends keyof Basics> = Pick<Basics, Name>;
