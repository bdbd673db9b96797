import type { Clock, Timer } from "../../common/util/clock.js";

/** Runs a shard's own work. Work that fails takes the shard down with it, since nobody else would hear of it. */
export class Background {
  private readonly clock: Clock;
  private readonly onError: (caught: unknown) => void;
  private readonly tasks: Set<Promise<void>> = new Set();
  private readonly timers: Set<Timer> = new Set();
  private stopped: boolean = false;

  constructor(clock: Clock, onError: (caught: unknown) => void) {
    this.clock = clock;
    this.onError = onError;
  }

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
    return new Promise((resolve) => this.clock.after(0, resolve));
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

/** One timer, for whichever comes first of the times that it is set to. */
export class Alarm {
  private readonly deps: { clock: Clock; background: Background };
  private readonly work: () => Promise<void> | void;
  private timer: Timer | undefined;
  private dueMs: number = Infinity;

  constructor(deps: Alarm["deps"], work: () => Promise<void> | void) {
    this.deps = deps;
    this.work = work;
  }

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

  /** Rings at least every second until then, because the wall clock may step. */
  atWallTime(dueMs: number): void {
    if (dueMs < Infinity) this.within(Math.min(dueMs - this.deps.clock.wallMs(), 1000));
  }

  cancel(): void {
    this.timer?.cancel();
    this.dueMs = Infinity;
  }
}
