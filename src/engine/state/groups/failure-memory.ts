/**
 * Accounts for the memory that failed messages and parked keys take, which also bounds their share of a snapshot. The
 * limit is for all the replicas of a broker together. The largest subscriptions pause first, so that one group's outage
 * does not stop the others.
 */
import { LIMITS } from "../../../common/model/limits.js";
import type { Footprint } from "../../../common/util/counted-map.js";

/** From these shares of the limit on, failures are spilled sooner, and the largest subscriptions pause. */
const SCARCE_FROM = 1 / 8;
const RATIONED_FROM = 7 / 8;

/** The sum over the subscriptions of one shard, or of one broker. */
export class FailureTotals {
  bytes: number = 0;
  /** How many subscriptions take any. */
  holders: number = 0;
  private broker: FailureTotals | undefined;

  /** The totals that the limit applies to. */
  get overall(): FailureTotals {
    return this.broker ?? this;
  }

  add(bytes: number, holders: number): void {
    this.bytes += bytes;
    this.holders += holders;
    this.broker?.add(bytes, holders);
  }

  /** Makes a shard count towards a broker's totals, or towards none. */
  countTowards(broker: FailureTotals | undefined): void {
    this.broker?.add(-this.bytes, -this.holders);
    (this.broker = broker)?.add(this.bytes, this.holders);
  }
}

/** What one subscription takes, in all of its queues. */
export class FailureMemory implements Footprint {
  private ownBytes: number = 0;

  constructor(private readonly shard: FailureTotals) {}

  get bytes(): number {
    return this.ownBytes;
  }

  set bytes(bytes: number) {
    this.shard.add(bytes - this.ownBytes, Number(bytes > 0) - Number(this.ownBytes > 0));
    this.ownBytes = bytes;
  }

  get isScarce(): boolean {
    return this.shard.overall.bytes >= LIMITS.failureBytes * SCARCE_FROM;
  }

  /** Why the subscription must pause, or "". */
  get shortage(): string {
    const { ownBytes } = this;
    if (ownBytes === 0) return "";
    const { bytes, holders } = this.shard.overall;
    const rationedBytes = LIMITS.failureBytes * RATIONED_FROM;
    return bytes >= LIMITS.failureBytes || (bytes >= rationedBytes && ownBytes >= rationedBytes / holders)
      ? "failed messages and held-up keys fill the memory that the broker has for them"
      : "";
  }

  /** The subscription is gone. */
  release(): void {
    this.bytes = 0;
  }
}
