import type { Group } from "../../../gen/gantry/v1/group_pb.js";
import { TokenBucket } from "../../common/util/token-bucket.js";

/** A little faster than the broker, so that what has piled up is worked off. */
const RATE_SLACK = 1.01;

/**
 * Holds one consumer to its group's limits. The broker enforces them on deliveries, but it cannot see messages pile up
 * while this process is blocked, nor a handler go on after its lease was lost.
 */
export class StartLimits {
  private readonly bucket: TokenBucket | undefined;
  private readonly jobsMax: number;
  private timer: NodeJS.Timeout | undefined;

  constructor(
    readonly limits: Pick<Group, "rateLimit" | "maxInFlight">,
    private readonly wake: () => void,
  ) {
    this.bucket = limits.rateLimit ? new TokenBucket(limits.rateLimit * RATE_SLACK, performance.now()) : undefined;
    this.jobsMax = limits.maxInFlight || Infinity;
  }

  /** If the rate forbids it, `wake` is called once it no longer does. */
  mayStart(runningJobs: number, nowMs: number): boolean {
    const { bucket } = this;
    if (runningJobs >= this.jobsMax) return false;
    bucket?.refill(nowMs);
    if (!bucket || bucket.count > 0) return true;
    this.timer ??= setTimeout((): void => {
      this.timer = undefined;
      this.wake();
    }, Math.ceil(bucket.waitMs)).unref();
    return false;
  }

  /** A batch goes whole, and the next one waits for longer. */
  started(messages: number): void {
    this.bucket?.take(messages);
  }
}
