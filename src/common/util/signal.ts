import type { Clock } from "./clock.js";

/** Wakes one loop. If it is raised while the loop is not waiting, the loop's next wait returns at once. */
export class Signal {
  private raised: boolean = false;
  private wake: (() => void) | undefined;

  constructor(private readonly clock: Clock) {}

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
