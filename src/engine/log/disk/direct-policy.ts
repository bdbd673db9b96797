/** Faster than a broker delivers messages, so on such a disk readers do not need the page cache. */
const FAST_BYTES_PER_MS = 600_000;
/** A busy event loop makes any transfer look slow, so one fast transfer among this many shows that the disk is fast. */
const SLOW_IN_A_ROW_MAX = 512;
const PAUSE_MS = 10 * 60_000;

/**
 * Decides when to bypass the page cache: only on a disk that is measured as fast. A slow disk needs the cache for
 * reads.
 */
export class DirectPolicy {
  /** Reads bypass the cache only after a direct write has shown that the disk is fast. */
  readsDirectly: boolean = false;
  private slowInARow: number = 0;
  private pausedUntilMs: number = 0;

  writesDirectly(nowMs: number): boolean {
    return nowMs >= this.pausedUntilMs;
  }

  transferred(bytes: number, startedMs: number, nowMs: number): void {
    if (bytes >= FAST_BYTES_PER_MS * (nowMs - startedMs)) {
      this.slowInARow = 0;
      this.readsDirectly = this.writesDirectly(nowMs);
    } else if (++this.slowInARow >= SLOW_IN_A_ROW_MAX) {
      this.slowInARow = 0;
      this.readsDirectly = false;
      this.pausedUntilMs = nowMs + PAUSE_MS;
    }
  }
}
