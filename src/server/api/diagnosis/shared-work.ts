import type { Clock } from "../../../common/util/clock.js";

/** After a run, the rest lasts this many times as long as the work took. */
const REST_PER_WORK = 9;
const REST_MS_MAX = 15_000;
/** A run that starts early adds its rest to a debt. While that debt is above this, no run starts early. */
const OWED_MS_MAX = 30_000;

export interface Work<Result> {
  readonly result: Result;
  readonly workMs: number;
}

/**
 * Shares one run's result among callers, and rests after it in proportion to the work. A change cuts the rest short, so
 * that an operator sees what they have just done. Constant changes at most double the share of time that runs take.
 */
export class SharedWork<Result> {
  private latest: Promise<Result> | undefined;
  /** Infinity during a run. */
  private restsUntilMs: number = 0;
  private owesUntilMs: number = 0;
  /** How many changes there have been, and how many of them came before the latest run began. */
  private changes: number = 0;
  private changesSeen: number = 0;

  constructor(
    private readonly clock: Clock,
    private readonly work: () => Promise<Work<Result>>,
  ) {}

  noteChange(): void {
    this.changes++;
  }

  async result(): Promise<Result> {
    const needed = this.changes;
    const wantsNewer = (): boolean =>
      this.changesSeen < needed && this.owesUntilMs - this.clock.monotonicMs() <= OWED_MS_MAX;
    while (this.restsUntilMs === Infinity && wantsNewer()) await this.latest;
    const isResting = this.clock.monotonicMs() < this.restsUntilMs;
    if (!this.latest || !isResting || wantsNewer()) this.latest = this.run(isResting);
    return this.latest;
  }

  private async run(isEarly: boolean): Promise<Result> {
    this.changesSeen = this.changes;
    this.restsUntilMs = Infinity;
    let restMs = 0;
    try {
      const { result, workMs } = await this.work();
      restMs = Math.min(REST_MS_MAX, REST_PER_WORK * workMs);
      return result;
    } finally {
      const nowMs = this.clock.monotonicMs();
      this.restsUntilMs = nowMs + restMs;
      if (isEarly) this.owesUntilMs = Math.max(this.owesUntilMs, nowMs) + restMs;
    }
  }
}
