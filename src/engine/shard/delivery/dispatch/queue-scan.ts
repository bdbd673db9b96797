/**
 * A subscription's way through one queue: the next offset to look at, and the runs that were read ahead of it.
 *
 * Every run that the reader supplies is released exactly once, and at most one request is open.
 */
import { Fifo } from "../../../../common/util/fifo.js";
import type { QueueProgress } from "../../../state/groups/queue-progress.js";
import { stretchesOf } from "../../../state/jumps.js";
import { type Run, runEnd } from "../../../state/records/run.js";
import type { QueueState } from "../../../state/topics.js";
import type { RunRequest, RunSupply } from "../../reader/run-feed.js";
import { type LoadedRun, loadRun } from "./run-layout.js";
import type { Scope } from "./scope.js";

export class QueueScan {
  /** Every offset below this is passed, leased or waiting. */
  next: number = 0;
  /** How far an earlier scan got. Until this one is there too, it may yet meet the first message of any sequence. */
  private readonly frontier: number;
  private readonly runs: Fifo<Run> = new Fifo();
  /** The runs are the scan's own copies, and not the reader's. */
  private ownsRuns: boolean = false;
  private front: LoadedRun | undefined;
  /** The reader has answered for every offset below this. */
  private suppliedTo: number = 0;
  private request: RunRequest | undefined;
  private stored: QueueProgress | undefined;
  private queueState: QueueState | undefined;

  constructor(
    private readonly scope: Scope,
    readonly queue: number,
    /** The size of the copies that all of the subscription's scans own. */
    private readonly owned: { bytes: number },
  ) {
    this.frontier = this.progress.passed.end;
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
    return this.next >= this.frontier;
  }

  requestRuns(): void {
    if (this.request || this.ownsRuns) return;
    this.request = { queue: this.queue, from: this.progress.passed.nextAbsent(Math.max(this.suppliedTo, this.next)) };
    this.scope.outbox.emit({ kind: "requestRuns", request: this.request });
  }

  /** False if the request is not the open one. The runs are then still the caller's to release. */
  supply({ request, runs, next }: RunSupply): boolean {
    if (request !== this.request) return false;
    this.request = undefined;
    for (const run of runs) this.runs.push(run);
    this.suppliedTo = next;
    return true;
  }

  /** Moves `next` to the first message that is not passed, and returns its run if that has been read. */
  peek(): LoadedRun | "damaged" | undefined {
    const { passed } = this.progress;
    for (;;) {
      const offset = (this.next = passed.nextAbsent(this.next));
      const run = this.runs.at(0);
      const readable = run ? run.firstOffset : this.suppliedTo;
      if (run && runEnd(run) <= offset) this.dropFront();
      else if (offset >= readable) return run && (this.front ??= loadRun(run));
      else if (!this.skipTo(Math.min(readable, passed.nextPresent(offset)))) return "damaged";
    }
  }

  /** The queue cannot move for now. It gives the reader its runs back, and keeps copies of as many as there is room for. */
  pause(): void {
    this.cancelRequest();
    if (this.ownsRuns) return;
    const copies: Run[] = [];
    const layout = this.front?.layout;
    for (const run of this.runs.toArray()) {
      if (this.owned.bytes + run.record.length > this.scope.budgetBytes / 2) {
        this.suppliedTo = Math.max(this.next, run.firstOffset);
        break;
      }
      this.owned.bytes += run.record.length;
      copies.push({ ...run, record: Buffer.from(run.record) });
    }
    while (this.runs.size > 0) this.dropFront();
    this.runs.replace(copies);
    this.ownsRuns = copies.length > 0;
    if (layout && copies[0]) this.front = { run: copies[0], layout };
  }

  /** Lets go of every run, and of the open request. */
  dropRuns(): void {
    this.cancelRequest();
    while (this.runs.size > 0) this.dropFront();
    this.suppliedTo = this.next;
  }

  private cancelRequest(): void {
    if (this.request) this.scope.outbox.emit({ kind: "cancelRequest", request: this.request });
    this.request = undefined;
  }

  private dropFront(): void {
    const run = this.runs.shift()!;
    this.front = undefined;
    if (!this.ownsRuns) return this.scope.outbox.emit({ kind: "releaseRun", run });
    this.owned.bytes -= run.record.length;
    this.ownsRuns = this.runs.size > 0;
  }

  /** Passes offsets that no run has. Those that the queue did not jump over are damaged. False if it must wait there. */
  private skipTo(until: number): boolean {
    const { scope, queue } = this;
    for (const { start, end, jump } of stretchesOf(this.source.jumps, this.next, until)) {
      if (!jump && !scope.mayPass({ queue, key: undefined, start, end })) {
        this.dropRuns();
        return false;
      }
      scope.outbox.pass(queue, start, end);
      if (!jump) scope.outbox.change(queue).miss(start, end);
      this.next = end;
    }
    return true;
  }
}
