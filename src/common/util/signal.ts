import type { Clock } from "./clock.js";

/** Wakes one loop. A call that comes while it is not waiting is kept for its next wait. */
export class Signal {
  private readonly clock: Clock;
  private raised: boolean = false;
  private wake: (() => void) | undefined;

  constructor(clock: Clock) {
    this.clock = clock;
  }

  raise(): void {
    this.raised = true;
    this.wake?.();
  }

  async wait(timeoutMs: number = Infinity): Promise<void> {
    if (!this.raised) {
      const timer = timeoutMs < Infinity ? this.clock.after(timeoutMs, () => this.wake?.()) : undefined;
      await new Promise<void>((resolve) => (this.wake = resolve));
      timer?.cancel();
      this.wake = undefined;
    }
    this.raised = false;
  }
}
