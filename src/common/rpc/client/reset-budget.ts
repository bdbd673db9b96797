/** Half of what nghttp2 allows, which leaves room for resets that the client does not count. */
const BURST = 500;
const PER_SECOND = 30;

/**
 * Counts the calls that a client cancels on one connection. A server on Node 20 drops the connection, with all its other
 * calls, after about 1,000 in quick succession, and proxies have such limits too.
 */
export class ResetBudget {
  private left: number = BURST;
  private countedAtMs: number = performance.now();

  /** False once the budget is used up. */
  spend(): boolean {
    const nowMs = performance.now();
    this.left = Math.min(BURST, this.left + ((nowMs - this.countedAtMs) / 1000) * PER_SECOND) - 1;
    this.countedAtMs = nowMs;
    return this.left > 0;
  }
}
