/** The longest that an acknowledgement waits for others. */
export const LINGER_MS = 10;
const MEASURE_MS = 50;
const SETTLEMENTS_PER_MEASURE = 8;

/**
 * How many acknowledgements are worth a settlement. Each one costs as much as a hundred messages, and a sync.
 * The number follows the recent rate, so a slow consumer's go at once, and it stays far below the prefetch.
 */
export class AckPace {
  private enough: number = 1;
  private sinceMs: number = 0;
  private count: number = 0;

  constructor(private readonly prefetch: number) {}

  sent(count: number): void {
    this.count += count;
  }

  batchSize(nowMs: number): number {
    const elapsedMs = nowMs - this.sinceMs;
    if (elapsedMs >= MEASURE_MS) {
      this.enough = Math.min(this.prefetch / 4, (this.count * MEASURE_MS) / elapsedMs / SETTLEMENTS_PER_MEASURE);
      this.sinceMs = nowMs;
      this.count = 0;
    }
    return Math.max(1, Math.floor(this.enough));
  }
}
