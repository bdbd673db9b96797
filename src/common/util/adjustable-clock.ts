import type { Clock, Timer } from "./clock.js";

interface Pending {
  readonly dueMs: number;
  readonly action: () => void;
  timer: Timer;
}

/** Runs with the clock under it, and can be moved ahead of it. Timers that a move makes due fire at once. */
export class AdjustableClock implements Clock {
  private readonly pending: Set<Pending> = new Set();
  private aheadMs: number = 0;

  constructor(private readonly base: Clock) {}

  monotonicMs(): number {
    return this.base.monotonicMs() + this.aheadMs;
  }

  wallMs(): number {
    return this.base.wallMs() + this.aheadMs;
  }

  after(delayMs: number, action: () => void): Timer {
    if (delayMs <= 0) return this.base.after(0, action);
    const entry: Pending = {
      dueMs: this.monotonicMs() + delayMs,
      action: (): void => {
        this.pending.delete(entry);
        action();
      },
      timer: this.base.after(delayMs, () => entry.action()),
    };
    this.pending.add(entry);
    return {
      cancel: (): void => {
        this.pending.delete(entry);
        entry.timer.cancel();
      },
    };
  }

  advance(byMs: number): void {
    this.aheadMs += byMs;
    for (const entry of [...this.pending].sort((a: Pending, b: Pending): number => a.dueMs - b.dueMs)) {
      entry.timer.cancel();
      entry.timer = this.base.after(entry.dueMs - this.monotonicMs(), entry.action);
    }
  }
}
