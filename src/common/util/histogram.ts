/** The buckets' upper bounds. */
export const DURATION_BOUNDS_MS: readonly number[] = [0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000, 5000];

/** Counts durations in fixed buckets, for the metrics page. */
export class Histogram {
  /** One for each bound, and one for all that is longer. */
  readonly counts: number[] = new Array<number>(DURATION_BOUNDS_MS.length + 1).fill(0);
  sumMs: number = 0;

  add(durationMs: number): void {
    let bucket = 0;
    while (durationMs > (DURATION_BOUNDS_MS[bucket] ?? Infinity)) bucket++;
    this.counts[bucket]!++;
    this.sumMs += durationMs;
  }
}
