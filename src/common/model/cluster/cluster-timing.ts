import type { Clock, Timer } from "../../util/clock.js";

/**
 * Timeouts are counted in ticks, not read off a clock: a process that was itself frozen or busy sees one tick go by,
 * and does not blame its peers for the silence. Timing only ever affects progress, never safety.
 */
export const TICK_MS = 100;
export const HEARTBEAT_TICKS = 3;
/** A peer that is silent for this long, or makes no progress, is given up on. */
export const SILENCE_TICKS = 30;
/** A peer whose connection broke has this long to dial again. */
export const REDIAL_TICKS = 3;

/** Calls `tick` every TICK_MS until it is cancelled. */
export function startTicking(clock: Clock, tick: () => void): Timer {
  let timer: Timer;
  const schedule = (): void => {
    timer = clock.after(TICK_MS, (): void => {
      schedule();
      tick();
    });
  };
  schedule();
  return { cancel: (): void => timer.cancel() };
}
