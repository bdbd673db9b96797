/** The runs that have been read and are still in memory, by queue and offset. All consumers of a topic share them. */
import { type Run, runEnd } from "../../state/records/run.js";

/** What a cached run takes on the heap, beside its record. */
export const RUN_OVERHEAD_BYTES = 320;
const SPARE_SLOTS_MAX = 32;

/** The runs of one read. They share buffers, so they are charged and freed together. */
export class Block {
  readonly runs: CachedRun[] = [];
  bytes: number = 0;
  /** Goes back to the pool when the block is freed. Undefined if some consumer may go on using the bytes. */
  buffer: Buffer | undefined;
  /** How many times its runs are held by consumers. */
  pins: number = 0;
  /** Runs that no consumer has been handed yet. */
  untakenRuns: number = 0;
  /** Runs that some consumer may still come for. */
  awaitedRuns: number = 0;
  /** Runs that their queues' caches list. */
  listedRuns: number = 0;
  isCached: boolean = true;
  /** The block was read for messages that a consumer had gone past. Nothing says when such a block is no longer needed. */
  isReread: boolean = false;

  /** `usedAtMs` is when the block was read, or when one of its runs was last handed out. */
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
  /** Its queue's cache lists it. */
  isCached: boolean = false;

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
  /** How many times a run was dropped before anybody took it. Reading further ahead for this queue is then wasted. */
  overruns: number = 0;
  /** `runs[head, tail)`, in the order of their offsets. Emptying an array would cost a new one for the next run. */
  private runs: (CachedRun | undefined)[] = [undefined];
  private head: number = 0;
  private tail: number = 0;
  /** No run ends above this offset. */
  private end: number = 0;

  allRuns(): CachedRun[] {
    return this.runs.slice(this.head, this.tail) as CachedRun[];
  }

  has(offset: number): boolean {
    return this.indexOf(offset) >= 0;
  }

  /** The run that has `from`, and those that follow it with no gap, up to `until` or about `bytesMax`. */
  runsFrom(from: number, until: number, bytesMax: number): CachedRun[] | undefined {
    let index = this.indexOf(from);
    if (index < 0) return undefined;
    let last = this.runs[index]!;
    const found = [last];
    for (let bytes = 0; ++index < this.tail; found.push((last = this.runs[index]!))) {
      bytes += last.record.length + RUN_OVERHEAD_BYTES;
      if (bytes >= bytesMax || runEnd(last) >= until || this.runs[index]!.firstOffset !== runEnd(last)) break;
    }
    return found;
  }

  overlaps(run: Run): boolean {
    const index = this.firstEndingAbove(run.firstOffset);
    return index < this.tail && this.runs[index]!.firstOffset < runEnd(run);
  }

  /** The run must overlap no run in the cache. */
  add(run: CachedRun): void {
    const index = this.firstEndingAbove(run.firstOffset);
    if (index === this.tail) this.runs[index] = run;
    else this.runs.splice(index, 0, run);
    this.tail++;
    this.end = Math.max(this.end, runEnd(run));
    run.isCached = true;
    run.block.listedRuns++;
  }

  /** Removes the run, and those of its block that follow it. */
  remove(run: CachedRun): void {
    const { runs, head, tail } = this;
    const start = runs[head] === run ? head : this.firstEndingAbove(run.firstOffset);
    let end = start;
    for (; end < tail && runs[end]!.block === run.block; end++) {
      runs[end]!.isCached = false;
      if (!runs[end]!.isTaken) this.overruns++;
      runs[end] = undefined;
    }
    if (start === head) this.head = end;
    else this.tail -= runs.splice(start, end - start).length;
    const size = this.tail - this.head;
    if (size === 0) this.head = this.tail = this.end = 0;
    if (runs.length <= 2 * size + SPARE_SLOTS_MAX) return;
    this.runs = this.allRuns();
    this.head = 0;
    this.tail = size;
  }

  /** The index of the run that has this offset, or -1. */
  private indexOf(offset: number): number {
    const index = this.firstEndingAbove(offset);
    return index < this.tail && this.runs[index]!.firstOffset <= offset ? index : -1;
  }

  private firstEndingAbove(offset: number): number {
    if (offset >= this.end) return this.tail;
    const { runs } = this;
    let low = this.head;
    let high = this.tail;
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (runEnd(runs[middle]!) > offset) high = middle;
      else low = middle + 1;
    }
    return low;
  }
}
