/** Faster than a broker can hand messages out, so readers lose nothing by what the page cache no longer holds. */
const FAST_BYTES_PER_MS = 600_000;
/** A busy event loop makes any transfer look slow, so one fast one among this many is proof. */
const SLOW_IN_A_ROW_MAX = 512;
const PAUSE_MS = 10 * 60_000;

/** Says when to go past the page cache: only on a disk that is seen to be fast. A slow one needs the cache for reads. */
export class DirectPolicy {
  /** Writes find out how fast the disk is. Reads wait for their word. */
  readsPay: boolean = false;
  private slowInARow: number = 0;
  private pausedUntilMs: number = 0;

  writesPay(nowMs: number): boolean {
    return nowMs >= this.pausedUntilMs;
  }

  transferred(bytes: number, startedMs: number, nowMs: number): void {
    if (bytes >= FAST_BYTES_PER_MS * (nowMs - startedMs)) {
      this.slowInARow = 0;
      this.readsPay = this.writesPay(nowMs);
    } else if (++this.slowInARow >= SLOW_IN_A_ROW_MAX) {
      this.slowInARow = 0;
      this.readsPay = false;
      this.pausedUntilMs = nowMs + PAUSE_MS;
    }
  }
}
