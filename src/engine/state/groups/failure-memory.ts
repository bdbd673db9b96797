/**
 * Accounts for the memory that failed messages and parked keys take, which also bounds their share of a snapshot. Each
 * subscription has a limit, and so have all those of a shard together. The largest pause first, so that one group's
 * outage does not stop the others.
 */
import { LIMITS } from "../../../common/model/limits.js";
import type { Footprint } from "../../../common/util/counted-map.js";

/** The sum over the subscriptions of one shard. */
export interface ShardFailureMemory {
  bytes: number;
  /** How many subscriptions take any. */
  holders: number;
}

/** What one subscription takes, in all of its queues. */
export class FailureMemory implements Footprint {
  private ownBytes: number = 0;

  constructor(private readonly shard: ShardFailureMemory) {}

  get bytes(): number {
    return this.ownBytes;
  }

  set bytes(bytes: number) {
    this.shard.bytes += bytes - this.ownBytes;
    this.shard.holders += Number(bytes > 0) - Number(this.ownBytes > 0);
    this.ownBytes = bytes;
  }

  /** Why the subscription must pause, or "". */
  get shortage(): string {
    const { ownBytes, shard } = this;
    if (ownBytes === 0) return "";
    if (ownBytes >= LIMITS.failureBytes) return "the group's failed messages fill the memory that they may take";
    const sharedFromBytes = LIMITS.failureBytesPerShard / 2;
    const isOverShare = shard.bytes >= sharedFromBytes && ownBytes >= sharedFromBytes / shard.holders;
    return isOverShare || shard.bytes >= LIMITS.failureBytesPerShard
      ? "the failed messages of the shard's groups together fill the memory that they may take"
      : "";
  }

  /** The subscription is gone. */
  release(): void {
    this.bytes = 0;
  }
}
