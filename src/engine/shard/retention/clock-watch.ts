/**
 * Protects a shard from a wall clock that is wrong for a while. A step forward expires nothing until it has lasted an
 * hour. After a step back, waits keep their length.
 */
import { type LastStep, STEP_WAITED_OUT_MS } from "../../state/stored-time.js";
import type { Clock } from "../../../common/util/clock.js";
import type { Needs } from "../parts.js";

/** A step forward of more than this may be a mistake. */
const FORWARD_STEP_MIN_MS = 60_000;
/** Expiry ignores a step forward until it has lasted this long. */
const FORWARD_STEP_IGNORED_MS = 60 * 60 * 1000;

export class ClockWatch {
  /** A clock whose wall time is `expiryMs`, for code that only decides what has expired. */
  readonly expiryClock: Clock = {
    wallMs: () => this.expiryMs(),
    monotonicMs: () => this.deps.clock.monotonicMs(),
    after: (delayMs: number, action: () => void) => this.deps.clock.after(delayMs, action),
  };
  /** The latest time that a wait may have been counted from. */
  private seenMs: number;
  private seenStep: LastStep | undefined;
  /** Wall time minus monotonic time, when the wall clock was last trusted. */
  private trustedOffsetMs: number;
  private ignoredSinceMs: number | undefined;

  /** `earlierMs` is the latest time that the log knew of before this leader began. */
  constructor(
    private readonly deps: Needs<"state" | "journal" | "clock" | "logger">,
    earlierMs: number,
    private readonly steppedBack: (byMs: number) => Promise<void>,
  ) {
    this.seenMs = Math.max(earlierMs, deps.clock.wallMs());
    this.seenStep = deps.state.time.lastStep;
    this.trustedOffsetMs = deps.clock.wallMs() - deps.clock.monotonicMs();
  }

  /** The time that decides what is removed for good: the wall time, minus a step forward that is still ignored. */
  expiryMs(): number {
    const { clock, logger, state } = this.deps;
    const wallMs = clock.wallMs();
    const monotonicMs = clock.monotonicMs();
    const leapMs = wallMs - monotonicMs - this.trustedOffsetMs;
    if (leapMs > FORWARD_STEP_MIN_MS) {
      if (this.ignoredSinceMs === undefined)
        logger.warn(
          { shard: state.shard, leapMs },
          "The clock has jumped ahead. Expiry will use the new time in an hour",
        );
      this.ignoredSinceMs ??= monotonicMs;
      if (monotonicMs - this.ignoredSinceMs < FORWARD_STEP_IGNORED_MS) return wallMs - leapMs;
    }
    this.ignoredSinceMs = undefined;
    this.trustedOffsetMs = wallMs - monotonicMs;
    return wallMs;
  }

  /**
   * Logs a step back even if nothing is sent, and shortens the waits that were set before it to their original length.
   */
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
