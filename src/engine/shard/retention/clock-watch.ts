/** Keeps a wall clock that is wrong for a while from doing lasting harm to a shard. */
import { type LastStep, STEP_WAITED_OUT_MS } from "../../state/stored-time.js";
import type { Clock } from "../../../common/util/clock.js";
import type { Needs } from "../parts.js";

/** A leap ahead of more than this may be a mistake. */
const LEAP_MIN_MS = 60_000;
/** Nothing expires on the strength of a leap until it has stood for this long. */
const LEAP_DOUBTED_MS = 60 * 60 * 1000;

export class ClockWatch {
  /** For whoever only asks the time to see what has expired. */
  readonly expiryClock: Clock = {
    wallMs: () => this.expiryMs(),
    monotonicMs: () => this.deps.clock.monotonicMs(),
    after: (delayMs: number, action: () => void) => this.deps.clock.after(delayMs, action),
  };
  private readonly deps: Needs<"state" | "journal" | "clock" | "logger">;
  private readonly steppedBack: (byMs: number) => Promise<void>;
  /** The latest time that a wait may have been counted from. */
  private seenMs: number;
  private seenStep: LastStep | undefined;
  /** The wall clock less the monotonic one, as last believed. */
  private trustedOffsetMs: number;
  private doubtedSinceMs: number | undefined;

  /** `earlierMs` is the latest time that the log knew of before this leader began. */
  constructor(deps: ClockWatch["deps"], earlierMs: number, steppedBack: ClockWatch["steppedBack"]) {
    this.deps = deps;
    this.steppedBack = steppedBack;
    this.seenMs = Math.max(earlierMs, deps.clock.wallMs());
    this.seenStep = deps.state.time.lastStep;
    this.trustedOffsetMs = deps.clock.wallMs() - deps.clock.monotonicMs();
  }

  /** The time by which things are removed for good: the wall clock's, less a leap ahead that is still in doubt. */
  expiryMs(): number {
    const { clock, logger, state } = this.deps;
    const wallMs = clock.wallMs();
    const monotonicMs = clock.monotonicMs();
    const leapMs = wallMs - monotonicMs - this.trustedOffsetMs;
    if (leapMs > LEAP_MIN_MS) {
      if (this.doubtedSinceMs === undefined)
        logger.warn({ shard: state.shard, leapMs }, "The clock has leapt ahead. Expiry follows it in an hour");
      this.doubtedSinceMs ??= monotonicMs;
      if (monotonicMs - this.doubtedSinceMs < LEAP_DOUBTED_MS) return wallMs - leapMs;
    }
    this.doubtedSinceMs = undefined;
    this.trustedOffsetMs = wallMs - monotonicMs;
    return wallMs;
  }

  /** Logs a step back although nothing is sent, and has the waits that were set before it cut to their length. */
  async round(): Promise<void> {
    const { state, journal, clock, logger } = this.deps;
    const wallMs = clock.wallMs();
    journal.stamp(wallMs);
    const step = state.time.lastStep;
    const isNew = step && (step.fromMs !== this.seenStep?.fromMs || step.toMs !== this.seenStep.toMs);
    const byMs = Math.max(this.seenMs, isNew ? step.fromMs : 0) - wallMs;
    this.seenStep = step;
    this.seenMs = wallMs;
    if (byMs <= STEP_WAITED_OUT_MS) return;
    logger.warn({ shard: state.shard, byMs }, "The clock has stepped back");
    await this.steppedBack(byMs);
  }
}
