/** Finds the prefetched messages whose time to live has passed, by their broker's clock. */
import { deliveryOptionsIn, expiryOf } from "../../common/model/encoding/delivery-options.js";
import { appendSpan, type LeasedRun, type ShardMember, type Span, WAITING } from "./leased-run.js";

/** Clocks drift and step, so a reading of a broker's clock is trusted for this long. */
const READING_MS = 10_000;

/** How far a broker's wall clock is ahead of `performance.now()`, at least. */
interface Reading {
  readonly aheadMs: number;
  readonly atMs: number;
}

/** When each message of a run expires, and the first that still waits, by `performance.now()`. */
interface RunExpiries {
  readonly each: readonly number[];
  nextMs: number;
}

export class Expiries {
  /** No waiting message expires before this. */
  nextMs: number = Infinity;
  /** In the order received. */
  private readonly runs: Map<LeasedRun, RunExpiries> = new Map();
  private readonly readings: WeakMap<ShardMember, Reading> = new WeakMap();
  private compactAt: number = 0;

  /** For a run that says when it was sent. Such a run is one slice. */
  add(run: LeasedRun): void {
    const { bytes, start, end, storedAtMs } = run.slices[0]!;
    const aheadMs = this.readClock(run);
    const each = deliveryOptionsIn(bytes, start, end).map((options) => expiryOf(options, storedAtMs) - aheadMs);
    const nextMs = each.reduce((a, b) => Math.min(a, b));
    if (this.runs.size >= this.compactAt) this.compact();
    this.runs.set(run, { each, nextMs });
    this.nextMs = Math.min(this.nextMs, nextMs);
  }

  /** The waiting messages that have expired, each sequence's in order. */
  take(nowMs: number): Span[] {
    const expired: Span[] = [];
    this.nextMs = Infinity;
    for (const [run, expiries] of this.runs) {
      if (expiries.nextMs <= nowMs) {
        expiries.nextMs = Infinity;
        for (const [index, expiryMs] of expiries.each.entries()) {
          if (run.states[index] !== WAITING) continue;
          if (expiryMs <= nowMs) appendSpan(expired, run, index, index + 1);
          else expiries.nextMs = Math.min(expiries.nextMs, expiryMs);
        }
      }
      if (expiries.nextMs === Infinity) this.runs.delete(run);
      this.nextMs = Math.min(this.nextMs, expiries.nextMs);
    }
    return expired;
  }

  /** Lets go of the runs whose leases have all ended. */
  compact(): void {
    for (const run of this.runs.keys()) if (run.live === 0) this.runs.delete(run);
    this.compactAt = 2 * this.runs.size + 1;
  }

  /**
   * A run takes time to arrive, so its time stamp makes the broker's clock seem behind. The run that arrived quickest
   * gives the best reading. With that reading, a message never expires here before it does at the broker, and a message
   * that waited in the socket is not taken to be fresh.
   */
  private readClock({ member, slices, receivedMs }: LeasedRun): number {
    const aheadMs = slices[0]!.sentAtMs! - receivedMs;
    const best = this.readings.get(member);
    if (best && best.aheadMs > aheadMs && receivedMs - best.atMs < READING_MS) return best.aheadMs;
    this.readings.set(member, { aheadMs, atMs: receivedMs });
    return aheadMs;
  }
}
