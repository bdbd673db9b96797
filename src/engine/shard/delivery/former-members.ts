/**
 * The lease histories of members that have left. A broken connection takes the answer to an acknowledgement and the pull
 * with it, so the acknowledgement is repeated after its member has gone.
 */
import type { LeaseHistory } from "./dispatch/members/lease-history.js";

/** The oldest are forgotten while there are more ranges than this. A member counts as a few more. */
const RANGES_MAX = 65_536;
const RANGES_PER_MEMBER = 16;

export class FormerMembers {
  /** By handle, the oldest first. */
  private readonly histories: Map<string, LeaseHistory> = new Map();
  private rangeCount: number = 0;

  historyOf(handle: string): LeaseHistory | undefined {
    return this.histories.get(handle);
  }

  add(handle: string, history: LeaseHistory): void {
    this.histories.set(handle, history);
    this.rangeCount += RANGES_PER_MEMBER + history.rangeCount;
    for (const [oldest, { rangeCount }] of this.histories) {
      if (this.rangeCount <= RANGES_MAX) return;
      this.histories.delete(oldest);
      this.rangeCount -= RANGES_PER_MEMBER + rangeCount;
    }
  }
}
