import type { Clock, Timer } from "../../../common/util/clock.js";
import type { Logger } from "../../../common/util/logger.js";
import type { ShardEngine } from "../../../engine/shard/shard-engine.js";

const START_MS = 250;
const BYTES_PER_SECOND = 4 * 1024 * 1024;
/** A fraction of a millisecond of work, so that it does not show in the latency of calls. */
const STEP_BYTES = 100 * 1024;
const PAUSE_MS = 6 * 60 * 60 * 1000;
const PAUSE_AFTER_FAILURE_MS = 60 * 1000;

/** Reads a replica's files slowly, again and again, so that damage is found while it can still be repaired. */
export function scrub(engine: Pick<ShardEngine, "check">, clock: Clock, logger: Logger, shard: number): Timer {
  let pass: AsyncGenerator<number> | undefined;
  let cancelled = false;
  /** Returns how long to wait. */
  const step = async (): Promise<number> => {
    pass ??= engine.check();
    let bytes = 0;
    while (bytes < STEP_BYTES && !cancelled) {
      const next = await pass.next();
      if (next.done) {
        pass = undefined;
        return PAUSE_MS;
      }
      bytes += next.value;
    }
    return (1000 * bytes) / BYTES_PER_SECOND;
  };
  const failed = (err: unknown): number => {
    pass = undefined;
    if (!cancelled) logger.error({ shard, err }, "The scrub could not read a shard's files, and will try again");
    return PAUSE_AFTER_FAILURE_MS;
  };
  const run = (): void =>
    void step()
      .catch(failed)
      .then((waitMs: number): void => void (cancelled || (timer = clock.after(waitMs, run))));
  let timer: Timer = clock.after(START_MS, run);
  return {
    cancel: (): void => {
      cancelled = true;
      timer.cancel();
      pass?.return(undefined).catch((): void => undefined);
    },
  };
}
