import type { Clock, Timer } from "../model/clock.js";
import type { LogStore } from "../storage/log-store.js";

const PAUSE_MS = 500;

/** Reads the sealed segments once, slowly, so that damage is met while other copies can still mend it. */
export function scrub(
  log: Pick<LogStore, "segments" | "readSegment" | "openSegment">,
  clock: Clock,
  done: () => void,
): Timer {
  const bases = log.segments().flatMap(({ base }) => (base === log.openSegment ? [] : [base]));
  let timer: Timer | undefined;
  let cancelled = false;
  const step = async (): Promise<void> => {
    // Small segments go several at a time, so that the pace is in bytes.
    for (let bytes = 0; bytes < 8 * 1024 * 1024 && !cancelled;) {
      const base = bases.pop();
      if (base === undefined) return done();
      for await (const items of log.readSegment(base))
        for (const item of items) if ("record" in item) bytes += item.record.length;
    }
    schedule();
  };
  // A failed read is met again by whoever needs those bytes.
  const schedule = (): void => {
    if (!cancelled) timer = clock.after(PAUSE_MS, (): void => void step().catch(schedule));
  };
  schedule();
  return {
    cancel: (): void => {
      cancelled = true;
      timer?.cancel();
    },
  };
}
