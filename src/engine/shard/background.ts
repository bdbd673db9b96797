import { type Clock, type Timer, sleep } from "../../common/util/clock.js";

const SLICE_MS = 5;

/** Runs a shard's background work. A failure stops the shard, since there is no caller to report it to. */
export class Background {
  private readonly tasks: Set<Promise<void>> = new Set();
  private readonly timers: Set<Timer> = new Set();
  private stopped: boolean = false;

  constructor(
    private readonly clock: Clock,
    private readonly onError: (caught: unknown) => void,
  ) {}

  run(work: () => Promise<void> | void): void {
    if (this.stopped) return;
    try {
      const task = work()
        ?.catch((caught: unknown): void => this.report(caught))
        .finally(() => this.tasks.delete(task!));
      if (task) this.tasks.add(task);
    } catch (caught) {
      this.report(caught);
    }
  }

  after(delayMs: number, work: () => Promise<void> | void): Timer {
    if (this.stopped) return { cancel: (): void => undefined };
    const timer = this.clock.after(delayMs, () => {
      this.timers.delete(timer);
      this.run(work);
    });
    this.timers.add(timer);
    return {
      cancel: (): void => {
        timer.cancel();
        this.timers.delete(timer);
      },
    };
  }

  /** Runs `round` again and again, with a pause before each. */
  repeat(pauseMs: number, round: () => Promise<void>): void {
    this.after(pauseMs, () => round().then(() => this.repeat(pauseMs, round)));
  }

  /** Lets pending I/O be handled, between slices of long work. */
  yieldTurn(): Promise<void> {
    return sleep(this.clock, 0);
  }

  /**
   * For a long loop whose awaits may all be answered from memory, and then give no other work a turn. Await the result
   * after each step: it yields once the loop has run for a slice.
   */
  slicer(): () => Promise<void> {
    let sinceMs = this.clock.monotonicMs();
    return async (): Promise<void> => {
      if (this.clock.monotonicMs() - sinceMs < SLICE_MS) return;
      await this.yieldTurn();
      sinceMs = this.clock.monotonicMs();
    };
  }

  stop(): void {
    this.stopped = true;
    for (const timer of this.timers) timer.cancel();
    this.timers.clear();
  }

  async settled(): Promise<void> {
    await Promise.all(this.tasks);
  }

  private report(caught: unknown): void {
    if (!this.stopped) this.onError(caught);
  }
}

/** A timer that may be set many times, and fires at the earliest of those times. */
export class Alarm {
  private timer: Timer | undefined;
  private dueMs: number = Infinity;

  constructor(
    private readonly deps: { clock: Clock; background: Background },
    private readonly work: () => Promise<void> | void,
  ) {}

  within(delayMs: number): void {
    const dueMs = this.deps.clock.monotonicMs() + delayMs;
    if (dueMs >= this.dueMs) return;
    this.cancel();
    this.dueMs = dueMs;
    this.timer = this.deps.background.after(delayMs, () => {
      this.dueMs = Infinity;
      return this.work();
    });
  }

  /** Fires at least every second until then, because the wall clock may step. */
  atWallTime(dueMs: number): void {
    if (dueMs < Infinity) this.within(Math.min(dueMs - this.deps.clock.wallMs(), 1000));
  }

  cancel(): void {
    this.timer?.cancel();
    this.dueMs = Infinity;
  }
}
