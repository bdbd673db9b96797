/** The runs that have been read and are still in memory, by queue and offset. All consumers of a topic share them. */
import { type Run, runEnd } from "../../state/records/run.js";

/** What a cached run takes on the heap, beside its record. */
export const RUN_OVERHEAD_BYTES = 320;

/** The runs of one read. They share buffers, so they are charged and freed together. */
export class Block {
  readonly runs: CachedRun[] = [];
  bytes: number = 0;
  /** How many times its runs are held by consumers. */
  pins: number = 0;
  /** Runs that no consumer has been handed yet. */
  untakenRuns: number = 0;
  /** Runs that some consumer may still come for. */
  awaitedRuns: number = 0;
  isCached: boolean = true;

  /** `usedAtMs` is when it was read, or a run of it was last handed out. */
  constructor(public usedAtMs: number) {}
}

export class CachedRun implements Run {
  readonly record: Buffer;
  readonly hasKeys: boolean;
  readonly count: number;
  readonly queue: number;
  readonly topicId: string;
  readonly firstOffset: number;
  readonly storedAtMs: number;
  readonly epoch: number;
  readonly firstSerial: number;
  isTaken: boolean = false;
  isCached: boolean = true;

  /** `takersLeft` is how many consumers may still come for it. */
  constructor(
    run: Run,
    readonly block: Block,
    readonly home: QueueCache,
    public takersLeft: number,
  ) {
    this.record = run.record;
    this.hasKeys = run.hasKeys;
    this.count = run.count;
    this.queue = run.queue;
    this.topicId = run.topicId;
    this.firstOffset = run.firstOffset;
    this.storedAtMs = run.storedAtMs;
    this.epoch = run.epoch;
    this.firstSerial = run.firstSerial;
  }
}

/** One queue's cached runs. */
export class QueueCache {
  /** In the order of their offsets. */
  readonly runs: CachedRun[] = [];
  /** How many times a run was dropped before anybody took it. Reading further ahead for this queue is then wasted. */
  overruns: number = 0;

  /** The index of the run that has this offset, or -1. */
  indexOf(offset: number): number {
    const index = this.firstEndingAbove(offset);
    return index < this.runs.length && this.runs[index]!.firstOffset <= offset ? index : -1;
  }

  /** Does nothing if the run is here already. */
  add(run: Run, block: Block, takers: number): void {
    const { runs } = this;
    const index = this.firstEndingAbove(run.firstOffset);
    if (index < runs.length && runs[index]!.firstOffset < runEnd(run)) return;
    const cached = new CachedRun(run, block, this, takers);
    if (index === runs.length) runs.push(cached);
    else runs.splice(index, 0, cached);
    block.runs.push(cached);
    block.untakenRuns++;
    block.awaitedRuns++;
  }

  /** Removes the run, and those of its block that follow it. */
  remove({ firstOffset, block }: CachedRun): void {
    const { runs } = this;
    const start = this.firstEndingAbove(firstOffset);
    let end = start;
    for (; end < runs.length && runs[end]!.block === block; end++) {
      runs[end]!.isCached = false;
      if (!runs[end]!.isTaken) this.overruns++;
    }
    if (end - start === runs.length) runs.length = 0;
    else runs.splice(start, end - start);
  }

  private firstEndingAbove(offset: number): number {
    const { runs } = this;
    let low = 0;
    let high = runs.length;
    if (high === 0 || runEnd(runs[high - 1]!) <= offset) return high;
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (runEnd(runs[middle]!) > offset) high = middle;
      else low = middle + 1;
    }
    return low;
  }
}
