/** A shorter interval would give noise, and a longer one says nothing about now. */
const INTERVAL_MS_MIN = 1000;
const INTERVAL_MS_MAX = 60_000;
/** A counter that rises by this much reflects a jump in the offsets, not traffic, so it gives no rate. */
const JUMP_OFFSETS_MIN = 1e8;

interface Reading {
  readonly count: number;
  readonly timeMs: number;
  readonly perSecond: number | undefined;
}

/** Turns the counters of successive surveys into rates. It remembers only those of the last survey. */
export class Rates {
  private before: Map<string, Reading> = new Map();
  private now: Map<string, Reading> = new Map();
  private timeMs: number = 0;

  begin(timeMs: number): void {
    [this.before, this.now, this.timeMs] = [this.now, new Map<string, Reading>(), timeMs];
  }

  of(id: string, count: number): number | undefined {
    const { timeMs } = this;
    const last = this.before.get(id);
    const elapsedMs = timeMs - (last?.timeMs ?? -Infinity);
    const isUsable = last && elapsedMs <= INTERVAL_MS_MAX && count - last.count < JUMP_OFFSETS_MIN;
    const perSecond = isUsable ? Math.max(0, ((count - last.count) * 1000) / elapsedMs) : undefined;
    const reading = last && elapsedMs < INTERVAL_MS_MIN ? last : { count, timeMs, perSecond };
    this.now.set(id, reading);
    return reading.perSecond;
  }
}
