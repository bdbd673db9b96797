/**
 * A subscription's way through one queue: the next offset to look at, and the runs that were read ahead of it.
 *
 * Every run that the reader supplies is released exactly once, and at most one request is open.
 */
import { Fifo } from "../../../../common/util/fifo.js";
import { PackedSet } from "../../../../common/util/packed-set.js";
import type { QueueProgress } from "../../../state/groups/queue-progress.js";
import { stretchesOf } from "../../../state/jumps.js";
import { type Run, runEnd } from "../../../state/records/run.js";
import type { QueueState } from "../../../state/topics.js";
import type { RunRequest, RunSupply } from "../../reader/run-feed.js";
import { type LoadedRun, loadRun, type RunLayout } from "./run-layout.js";
import type { Scope } from "./scope.js";

export class QueueScan {
  /** Every offset below this is passed, leased or waiting. */
  next: number = 0;
  /** How far an earlier scan got. Below this offset, the scan may still meet the first message of any sequence. */
  private readonly frontier: number;
  /** The offsets that the lookahead has taken. They too are passed, leased or waiting. */
  private ahead: PackedSet | undefined;
  /** The first run, and those after it. Most of 10,000 queues never have two, and then never touch the list. */
  private run: Run | undefined;
  private laterRuns: Fifo<Run> | undefined;
  /** The runs are the scan's own copies, and not the reader's. */
  ownsRuns: boolean = false;
  private front: LoadedRun | undefined;
  /** The layout of the first few runs, once the scan has reached them. */
  private layout: RunLayout | undefined;
  /** The reader has answered for every offset below this. */
  private suppliedTo: number = 0;
  private request: RunRequest | undefined;
  /** Where the open request goes on. */
  private requestAt: number = 0;
  private stored: QueueProgress | undefined;
  private queueState: QueueState | undefined;

  constructor(
    private readonly scope: Scope,
    readonly queue: number,
    /** The size of the copies that all of the subscription's scans own. */
    private readonly owned: { bytes: number },
  ) {
    const { passed, parked, isPacked } = this.progress;
    // Urgent messages are passed far ahead of any scan, but only a scan parks a key.
    this.frontier = isPacked
      ? [...parked.values()].reduce((end, { through }) => Math.max(end, through + 1), 0)
      : passed.end;
  }

  get progress(): Readonly<QueueProgress> {
    const { subscription } = this.scope;
    return (this.stored ??= subscription.queues.get(this.queue)) ?? subscription.queue(this.queue);
  }

  get source(): Readonly<QueueState> {
    const { topic } = this.scope;
    return (this.queueState ??= topic.queues.get(this.queue)) ?? topic.queue(this.queue);
  }

  get isCaughtUp(): boolean {
    return this.next >= this.frontier || this.scope.softState.retriesOnly;
  }

  /** Neither the scan nor the lookahead has taken the message yet. */
  isOpen(offset: number): boolean {
    return offset >= this.next && this.nextOpen(offset) === offset;
  }

  /** The first offset from `from` on that is neither passed nor taken ahead. */
  nextOpen(from: number): number {
    const { ahead } = this;
    const { passed } = this.progress;
    let offset = passed.nextAbsent(from);
    while (ahead?.has(offset)) offset = passed.nextAbsent(ahead.nextAbsent(offset));
    return offset;
  }

  /** The first offset from `from` on that is passed or taken ahead, or Infinity. */
  nextClosed(from: number): number {
    return Math.min(this.progress.passed.nextPresent(from), this.ahead?.nextPresent(from) ?? Infinity);
  }

  /** The scan is to skip this open message. */
  takeAhead(offset: number): void {
    if (!this.ahead && !this.progress.isPacked) this.scope.output.change(this.queue).packsPassed = true;
    (this.ahead ??= new PackedSet()).add(offset, offset + 1);
    // This frees the bitmaps that the scan has left behind.
    this.ahead.add(this.ahead.nextAbsent(0), this.next);
  }

  /** No message from here on has met the group's filter. */
  get reach(): number {
    return Math.max(this.next, this.ahead?.end ?? 0);
  }

  /** Opens a request, or moves the open one past messages that need no reading. */
  requestRuns(): void {
    if (this.ownsRuns) return;
    const from = this.nextOpen(Math.max(this.suppliedTo, this.next));
    if (this.request && from <= this.requestAt) return;
    this.cancelRequest();
    this.request = { queue: this.queue, from, mayStayOpen: true };
    this.requestAt = from;
    this.scope.output.emit({ kind: "requestRuns", request: this.request });
  }

  /** False if the request is not the open one. The runs are then still the caller's to release. */
  supply({ request, runs, next, staysOpen }: RunSupply): boolean {
    if (request !== this.request) return false;
    if (!staysOpen) this.request = undefined;
    for (const run of runs) this.push(run);
    this.suppliedTo = this.requestAt = next;
    return true;
  }

  /** Moves `next` to the first message that is not passed, and returns its run if that has been read. */
  peek(): LoadedRun | "damaged" | undefined {
    for (;;) {
      const offset = (this.next = this.nextOpen(this.next));
      const { run } = this;
      const readable = run ? run.firstOffset : this.suppliedTo;
      if (run && runEnd(run) <= offset) this.dropFront();
      else if (offset >= readable) return run && (this.front ??= this.load(run));
      else if (!this.skipTo(Math.min(readable, this.nextClosed(offset)))) return "damaged";
    }
  }

  /** The queue cannot move for now. It gives the reader its runs back, and keeps copies of as many as there is room for. */
  pause(): void {
    this.cancelRequest();
    if (this.ownsRuns) return;
    const copies: Run[] = [];
    const layout = this.front?.layout;
    for (const run of this.run ? [this.run, ...(this.laterRuns?.toArray() ?? [])] : []) {
      if (this.owned.bytes + run.record.length > this.scope.budgetBytes / 2) {
        this.suppliedTo = Math.max(this.next, run.firstOffset);
        break;
      }
      this.owned.bytes += run.record.length;
      copies.push({ ...run, record: Buffer.from(run.record) });
    }
    while (this.run) this.dropFront();
    for (const copy of copies) this.push(copy);
    this.ownsRuns = copies.length > 0;
    if (layout && copies[0]) this.front = { run: copies[0], layout };
  }

  /** Lets go of every run, and of the open request. */
  dropRuns(): void {
    this.cancelRequest();
    while (this.run) this.dropFront();
    this.suppliedTo = this.next;
  }

  private load(run: Run): LoadedRun {
    return { run, layout: (this.layout ??= loadRun(run, this.laterRuns).layout) };
  }

  private cancelRequest(): void {
    if (this.request) this.scope.output.emit({ kind: "cancelRequest", request: this.request });
    this.request = undefined;
  }

  private push(run: Run): void {
    if (this.run) (this.laterRuns ??= new Fifo()).push(run);
    else this.run = run;
  }

  private dropFront(): void {
    const run = this.run!;
    this.run = this.laterRuns?.shift();
    if (!this.run) this.laterRuns = undefined;
    this.front = undefined;
    if (this.layout && this.layout.end <= runEnd(run)) this.layout = undefined;
    if (!this.ownsRuns) return this.scope.output.emit({ kind: "releaseRun", run });
    this.owned.bytes -= run.record.length;
    this.ownsRuns = this.run !== undefined;
  }

  /** Passes offsets that no run has. Those that the queue did not jump over are damaged. False if the scan must wait. */
  private skipTo(until: number): boolean {
    const { scope, queue } = this;
    for (const { start, end, jump } of stretchesOf(this.source.jumps, this.next, until)) {
      if (!jump && !scope.mayPass({ queue, key: undefined, start, end })) {
        this.dropRuns();
        return false;
      }
      scope.output.pass(queue, start, end);
      if (!jump) scope.output.change(queue).miss(start, end);
      this.next = end;
    }
    return true;
  }
}
