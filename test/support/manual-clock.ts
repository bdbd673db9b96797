import type { Clock, Timer } from "../../src/common/util/clock.js";

const nextTurn = () => new Promise<void>((resolve) => setImmediate(resolve));

/** Time that moves only when a test says so. A delay of 0 runs on the event loop's next turn, as on the real clock. */
export class ManualClock implements Clock {
  private nowMs = 0;
  private wallAheadMs: number;
  /** In the order in which they were set, which breaks ties. */
  private readonly timers = new Set<{ dueMs: number; action: () => void }>();
  private readonly immediates = new Set<NodeJS.Immediate>();

  constructor(wallMs = Date.UTC(2030, 0, 1)) {
    this.wallAheadMs = wallMs;
  }

  get timerCount(): number {
    return this.timers.size;
  }

  monotonicMs(): number {
    return this.nowMs;
  }

  wallMs(): number {
    return this.nowMs + this.wallAheadMs;
  }

  after(delayMs: number, action: () => void): Timer {
    if (delayMs > 0) {
      const timer = { dueMs: this.nowMs + Math.ceil(delayMs), action };
      this.timers.add(timer);
      return { cancel: () => void this.timers.delete(timer) };
    }
    const immediate = setImmediate(() => {
      this.immediates.delete(immediate);
      action();
    });
    this.immediates.add(immediate);
    return {
      cancel: () => {
        this.immediates.delete(immediate);
        clearImmediate(immediate);
      },
    };
  }

  /** Steps the wall clock alone, either way. */
  stepWall(byMs: number): void {
    this.wallAheadMs += byMs;
  }

  /** Resolves when only timers and real I/O are left. On a simulated disk, that is when nothing more will happen. */
  async idle(): Promise<void> {
    do await nextTurn();
    while (this.immediates.size > 0);
  }

  /** Moves both clocks, stopping at each timer and letting its work finish. For hours or days, use `jump`. */
  async advance(byMs: number): Promise<void> {
    const untilMs = this.nowMs + byMs;
    await this.idle();
    while (this.fireNext(untilMs)) await this.idle();
    this.nowMs = Math.max(this.nowMs, untilMs);
  }

  /** Moves both clocks at once, like a machine that was suspended: a repeating timer fires only once. */
  jump(byMs: number): Promise<void> {
    this.nowMs += byMs;
    return this.advance(0);
  }

  /** Moves both clocks and fires what is due, without waiting for the work that this starts. */
  tick(byMs: number): void {
    this.nowMs += byMs;
    while (this.fireNext(this.nowMs));
  }

  private fireNext(untilMs: number): boolean {
    let first;
    for (const timer of this.timers)
      if (timer.dueMs <= untilMs && timer.dueMs < (first?.dueMs ?? Infinity)) first = timer;
    if (!first) return false;
    this.timers.delete(first);
    this.nowMs = Math.max(this.nowMs, first.dueMs);
    first.action();
    return true;
  }
}
