export interface EpochStart {
  readonly epoch: number;
  /** The position of the epoch's first byte, where the previous append or seal ended. */
  readonly position: number;
}

export const EPOCH_MAX: number = 2 ** 32 - 1;

/** A replica that is further behind than this many leaders starts again from a snapshot. */
const EPOCHS_KEPT_MAX = 4096;

/** The epochs that have bytes in the log, in order. Snapshots carry the list past retention. */
export class EpochList {
  private readonly starts: EpochStart[];

  /** `end` is where the log that `starts` describes ends. */
  constructor(
    starts: readonly EpochStart[],
    private end: number,
  ) {
    this.starts = [...starts];
  }

  get last(): number {
    return this.starts.at(-1)?.epoch ?? 0;
  }

  /**
   * The log goes on in `epoch`, up to `end` if an append or a seal ends there. Where damage hides a start, it is put
   * too early and never too late: two logs may then seem to share less than they do, but never more.
   */
  note(epoch: number, end: number | undefined): void {
    if (epoch > this.last) this.starts.push({ epoch, position: this.end });
    if (this.starts.length > EPOCHS_KEPT_MAX) this.starts.shift();
    this.end = end ?? this.end;
  }

  /** The epochs that have a byte below `position`. */
  below(position: number): EpochStart[] {
    return this.starts.filter((start: EpochStart): boolean => start.position < position);
  }
}
