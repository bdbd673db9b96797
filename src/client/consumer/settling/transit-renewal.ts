/**
 * A lease starts when the broker sends its message, which on a slow link may be long before it arrives. A member's
 * leases are numbered in order, so those that are still on their way can be renewed unseen.
 */
import { formatLease } from "../../../common/model/ids.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { Settler } from "./settler.js";

const RENEWALS_PER_LEASE = 3;
const INTERVAL_MS_MIN = 100;

export class TransitRenewal {
  /** By member handle: the first lease that has not arrived. */
  private readonly nextLeases: Map<string, number> = new Map();
  private timer: NodeJS.Timeout | undefined;
  private hadHeartbeat: boolean = false;
  private hadMessages: boolean = false;

  constructor(private readonly settler: Pick<Settler, "extendUnseen">) {}

  setTimeout(ackTimeoutMs: number): void {
    this.close();
    const intervalMs = Math.max(INTERVAL_MS_MIN, ackTimeoutMs / RENEWALS_PER_LEASE);
    this.timer = setInterval((): void => this.renew(), intervalMs).unref();
  }

  joined(handle: string): void {
    this.nextLeases.set(handle, 1);
  }

  arrived(handle: string, nextLease: number): void {
    this.nextLeases.set(handle, nextLease);
    this.hadMessages = true;
  }

  heartbeat(): void {
    this.hadHeartbeat = true;
  }

  close(): void {
    clearInterval(this.timer);
  }

  private renew(): void {
    // Only a stream with nothing on its way brings heartbeats alone.
    const isIdle = this.hadHeartbeat && !this.hadMessages;
    this.hadHeartbeat = this.hadMessages = false;
    if (isIdle || this.nextLeases.size === 0) return;
    const count = LIMITS.pullMessages;
    this.settler.extendUnseen(
      [...this.nextLeases].map(([handle, next]) => ({ first: formatLease(handle, next), count })),
    );
  }
}
