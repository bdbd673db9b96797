import type { Clock } from "../../../common/util/clock.js";
import { TICK_MS } from "../../../common/model/cluster-timing.js";

/** Waiting feeds look again each tick, so the allowance of a little more than one is kept for them. */
const SAVED_MS = 2 * TICK_MS;

/** Limits how fast one broker feeds all the copies that are catching up from it. */
export class Throttle {
  private readonly clock: Clock;
  private readonly bytesPerSecond: () => number;
  private allowanceBytes: number = 0;
  private countedAtMs: number = 0;

  /** A rate of 0 is no limit. */
  constructor(clock: Clock, bytesPerSecond: () => number) {
    this.clock = clock;
    this.bytesPerSecond = bytesPerSecond;
  }

  /** What may be sent now. A little more is paid off by waiting. */
  availableBytes(): number {
    const perMs = this.bytesPerSecond() / 1000;
    const nowMs = this.clock.monotonicMs();
    const earned = this.allowanceBytes + (nowMs - this.countedAtMs) * perMs;
    this.allowanceBytes = perMs === 0 ? Infinity : Math.min(earned, SAVED_MS * perMs);
    this.countedAtMs = nowMs;
    return Math.floor(this.allowanceBytes);
  }

  spend(bytes: number): void {
    this.allowanceBytes -= bytes;
  }
}
