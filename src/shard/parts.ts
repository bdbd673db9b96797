import type { ShardState } from "../messaging/shard-state.js";
import type { Clock } from "../model/clock.js";
import type { Logger } from "../model/logger.js";
import type { Background } from "./background.js";
import type { Journal } from "./journal.js";
import type { LogReader } from "./log-reader.js";
import type { Tally } from "./tally.js";

interface Basics {
  readonly state: ShardState;
  readonly journal: Journal;
  readonly reader: LogReader;
  readonly background: Background;
  readonly clock: Clock;
  readonly logger: Logger;
  readonly tally: Tally;
}

/** Each part of a shard names the few basics that it needs. */
export type Needs<Name extends keyof Basics> = Pick<Basics, Name>;
