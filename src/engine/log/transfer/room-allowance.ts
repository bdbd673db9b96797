/**
 * Decides how much of the leader's log a follower takes when its disk is full.
 *
 * Messages never spend the disk's reserve, with one exception. Before the leader logs a segment's removal, it carries
 * the segment's live records forward. A follower that refused those would never reach the removal that frees its disk.
 * So a few carried records are taken, up to a bound that starts again with each segment that is removed.
 */
import type { LogStoreOptions } from "../log-store.js";
import type { ReplicatedRecord } from "./log-transfer.js";

const CARRIED_BYTES_MAX = 256 * 1024;

export class RoomAllowance {
  private carriedBytes: number = 0;

  constructor(private readonly options: Pick<LogStoreOptions, "holdsMessages" | "isCarried">) {}

  /** The first record that has to be refused. If there is none, the allowance is spent on all of them. */
  take(records: readonly ReplicatedRecord[]): ReplicatedRecord | undefined {
    const { holdsMessages, isCarried } = this.options;
    let { carriedBytes } = this;
    for (const item of records) {
      if (!holdsMessages?.(item.record)) continue;
      carriedBytes += item.record.length;
      if (!isCarried?.(item.record) || carriedBytes > CARRIED_BYTES_MAX) return item;
    }
    this.carriedBytes = carriedBytes;
    return undefined;
  }

  segmentRemoved(): void {
    this.carriedBytes = 0;
  }
}
