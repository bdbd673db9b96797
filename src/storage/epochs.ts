export interface EpochStart {
  readonly epoch: number;
  /** Of its first record. */
  readonly position: number;
}

export const EPOCH_MAX: number = 2 ** 32 - 1;

/** A replica that is further behind than this many leaders starts again from a snapshot. */
const EPOCHS_KEPT_MAX = 4096;

/** The epochs that have records in the log, in order. Snapshots carry the list past retention. */
export class EpochList {
  private readonly starts: EpochStart[];

  constructor(starts: readonly EpochStart[]) {
    this.starts = [...starts];
  }

  get last(): number {
    return this.starts.at(-1)?.epoch ?? 0;
  }

  note(epoch: number, position: number): void {
    if (epoch <= this.last) return;
    this.starts.push({ epoch, position });
    if (this.starts.length > EPOCHS_KEPT_MAX) this.starts.shift();
  }

  /** Those with a record below `position`. */
  below(position: number): EpochStart[] {
    return this.starts.filter((start: EpochStart): boolean => start.position < position);
  }
}
