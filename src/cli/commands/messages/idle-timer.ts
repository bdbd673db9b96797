/** Fires once the command has waited this long for a message. Time spent writing to a slow reader does not count. */
export class IdleTimer {
  private timer: NodeJS.Timeout | undefined;
  private waitingSinceMs: number | undefined;

  constructor(
    private readonly idleMs: number | undefined,
    private readonly onIdle: () => void,
  ) {}

  /** The wait starts now. Cheap enough to call for every message. */
  restart(): void {
    if (this.idleMs === undefined) return;
    this.waitingSinceMs = performance.now();
    if (!this.timer) this.check(this.idleMs);
  }

  pause(): void {
    this.waitingSinceMs = undefined;
    clearTimeout(this.timer);
    this.timer = undefined;
  }

  private check(leftMs: number): void {
    this.timer = setTimeout(
      () => {
        const stillMs = this.waitingSinceMs! + this.idleMs! - performance.now();
        if (stillMs > 0) this.check(stillMs);
        else this.onIdle();
      },
      // Node fires a longer timeout at once.
      Math.min(leftMs, 2 ** 31 - 1),
    );
  }
}
