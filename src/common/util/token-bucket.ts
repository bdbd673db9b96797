/** Tokens are handed out in portions of this much time, since a timer for each token would cost too much. */
const PORTION_MS = 10;
/** A taker that is late by up to this catches up, so that slow timers and disks do not lower the rate. */
const CATCH_UP_MS = 200;
/** One that is later than this was idle, and starts again with one portion. */
const IDLE_MS = 400;

/** Paces work evenly. Unlike the usual bucket, it saves up no burst while it is idle. */
export class TokenBucket {
  /** Negative after more were taken than there were. */
  private tokens: number;
  private idleFromMs: number = -Infinity;

  /** `perSecond` may be changed at any time. */
  constructor(
    public perSecond: number,
    private filledAtMs: number,
  ) {
    this.tokens = this.portion;
  }

  /** Whole tokens, as of the last `refill`. */
  get count(): number {
    return Math.floor(this.tokens);
  }

  /** How long it is until there is a portion. */
  get waitMs(): number {
    return Math.max(0, ((this.portion - this.tokens) * 1000) / this.perSecond);
  }

  /** Returns for how long the bucket has overflowed since the last call. */
  refill(nowMs: number): number {
    const perMs = this.perSecond / 1000;
    const elapsedMs = Math.max(0, nowMs - this.filledAtMs);
    const earned = this.tokens + elapsedMs * perMs;
    this.filledAtMs += elapsedMs;
    this.tokens = Math.min(earned, this.portion + (nowMs < this.idleFromMs ? CATCH_UP_MS * perMs : 0));
    return Math.min(elapsedMs, (earned - this.tokens) / perMs);
  }

  take(count: number): void {
    this.tokens -= count;
    this.idleFromMs = this.filledAtMs + this.waitMs + IDLE_MS;
  }

  giveBack(count: number): void {
    this.tokens += count;
  }

  private get portion(): number {
    return Math.max(1, Math.floor((this.perSecond * PORTION_MS) / 1000));
  }
}
