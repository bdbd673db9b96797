import type { Clock } from "../../../common/util/clock.js";
import { TICK_MS } from "../../../common/model/cluster/cluster-timing.js";

/** A throttled feed tries again each tick, so up to two ticks of allowance are saved for it. */
const SAVED_MS = 2 * TICK_MS;

/** Limits how fast one broker feeds all the replicas that are catching up from it. */
export class Throttle {
  private allowanceBytes: number = 0;
  private countedAtMs: number = 0;

  /** A rate of 0 is no limit. */
  constructor(
    private readonly clock: Clock,
    private readonly bytesPerSecond: () => number,
  ) {}

  /** What may be sent now. A feed may overspend a little, and then waits longer. */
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
