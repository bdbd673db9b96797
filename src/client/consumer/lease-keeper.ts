/**
 * Keeps a consumer's leases: renews them, settles them, and notices when they are lost. Whenever it fails or releases a
 * message, it has the work queue stop the rest of that sequence.
 */
import type { GantryError } from "../../common/model/errors.js";
import { Expiries } from "./expiries.js";
import { type Failure, failure } from "./handler-errors.js";
import {
  appendSpan,
  forEachIn,
  type LeasedRun,
  leaseLost,
  partsIn,
  RUNNING,
  type SequenceKey,
  type ShardMember,
  type Span,
  WAITING,
} from "./leased-run.js";
import type { Job, JobPart, WorkQueue } from "./work-queue.js";

/** Ample time to read all that piled up while the process was frozen. */
const CONFIRM_MS = 5000;
/** A lease is looked at after this share of its time, which leaves the rest for the renewal to arrive. */
const REVIEW_SHARE = 1 / 3;
/** A recall leaves the messages that have waited less than this, so that a fast member gives nothing back. */
const RECALL_WAIT_MS = 100;
const ENDED_RUNS_KEPT = 16;

export interface KeeperListener {
  /** More may be ready to start. */
  wake(): void;
  /** A running handler's lease is gone. */
  lost(run: LeasedRun, index: number, error: GantryError): void;
  runningJobs(): readonly Job[];
}

/** One member's runs, by rising lease number. Those that have ended are dropped now and then. */
class RunList {
  runs: LeasedRun[] = [];
  private compactAt: number = ENDED_RUNS_KEPT;

  add(run: LeasedRun): void {
    if (this.runs.length >= this.compactAt) this.compact();
    this.runs.push(run);
  }

  compact(): void {
    this.runs = this.runs.filter((run) => run.live > 0);
    this.compactAt = 2 * this.runs.length + ENDED_RUNS_KEPT;
  }

  /** The messages with lease numbers from `first` to before `end`. */
  find(first: number, end: number): Span[] {
    const { runs } = this;
    let low = 0;
    for (let high = runs.length; low < high;) {
      const middle = (low + high) >> 1;
      if (runs[middle]!.firstLease + runs[middle]!.count <= first) low = middle + 1;
      else high = middle;
    }
    const spans: Span[] = [];
    for (let run = runs[low]; run && run.firstLease < end; run = runs[++low]) {
      const { firstLease, count } = run;
      spans.push({ run, from: Math.max(0, first - firstLease), to: Math.min(count, end - firstLease) });
    }
    return spans;
  }
}

/** The sequences that one pass over some messages has broken so far. */
class BrokenSequences {
  private readonly keys: Map<ShardMember, Set<SequenceKey>> = new Map();

  constructor(private readonly queue: WorkQueue) {}

  includes(run: LeasedRun, index: number): boolean {
    return this.keys.get(run.member)?.has(run.keyOf(index)!) ?? false;
  }

  /** Does nothing for a message with no sequence, or one behind an earlier break. */
  breakAt(run: LeasedRun, index: number): void {
    const key = run.keyOf(index);
    if (key === undefined || this.includes(run, index)) return;
    this.keys.set(run.member, (this.keys.get(run.member) ?? new Set<SequenceKey>()).add(key));
    this.queue.breakSequence(run, index, key);
  }
}

function byMember(spans: readonly Span[]): Map<ShardMember, Span[]> {
  const groups = new Map<ShardMember, Span[]>();
  for (const span of spans) {
    if (!groups.has(span.run.member)) groups.set(span.run.member, []);
    groups.get(span.run.member)!.push(span);
  }
  return groups;
}

export class LeaseKeeper {
  /** The shortest timeout that any of the consumer's groups has had. */
  ackTimeoutMs: number = Infinity;
  readonly expiries: Expiries = new Expiries();
  private readonly members: Map<ShardMember, RunList> = new Map();
  /** When this process was last seen to run. `review` is called several times in each lease's time. */
  private awakeMs: number = performance.now();
  private confirmUntilMs: number = 0;
  /** Arrivals that wait for the broker's word that they are still alive, in the order received. */
  private readonly unconfirmed: LeasedRun[] = [];

  constructor(
    private readonly queue: WorkQueue,
    private readonly listener: KeeperListener,
  ) {}

  admit(run: LeasedRun): void {
    this.noteAwake(run.receivedMs);
    this.prolong(run, run.receivedMs);
    let list = this.members.get(run.member);
    if (!list) this.members.set(run.member, (list = new RunList()));
    list.add(run);
    if (run.slices[0]!.sentAtMs) this.expiries.add(run);
    if (run.receivedMs >= this.confirmUntilMs && this.unconfirmed.length === 0) this.queue.add(run);
    else if (this.unconfirmed.push(run) === 1) void this.confirmArrivals();
  }

  /** `ack`, `nack` and `release` skip the job's leases that have been lost. */
  ack(job: JobPart): void {
    // An iterator would cost more than the rest of this.
    for (let at = 0; at < job.spans.length; at++) {
      const { run, from, to } = job.spans[at]!;
      const { states } = run;
      for (let start = from, end = from; start < to; start = ++end) {
        while (end < to && states[end] === RUNNING) end++;
        if (end === start) continue;
        run.end(start, end);
        run.member.settler.ack(run, start, end, job.outcome);
      }
    }
  }

  /** Of several in one sequence only the first fails: the broker withdraws the others. */
  nack(job: JobPart, how: Failure): void {
    const broken = new BrokenSequences(this.queue);
    forEachIn(RUNNING, job.spans, (run, index) => {
      run.end(index, index + 1);
      if (broken.includes(run, index)) return;
      run.member.settler.nack(run, index, how, job.outcome);
      broken.breakAt(run, index);
    });
  }

  release(job: Job): void {
    this.releaseSpans(partsIn(RUNNING, job.spans), job);
  }

  releaseWaiting(): void {
    this.releaseSpans(partsIn(WAITING, this.liveSpans()));
  }

  /** Hands back the waiting messages whose time to live has passed. The broker then counts them as expired. */
  releaseExpired(nowMs: number): void {
    this.releaseSpans(this.expiries.take(nowMs));
  }

  /** Other members are idle: hands back what only waits for a free handler, in one topic if that is named. */
  recall(nowMs: number, topic?: string): void {
    const isBehindHandler = this.behindHandlerTest();
    const unwanted: Span[] = [];
    const old = this.liveSpans().filter(
      ({ run }) => nowMs - run.receivedMs >= RECALL_WAIT_MS && (topic ?? run.member.topic) === run.member.topic,
    );
    forEachIn(WAITING, old, (run, index) => {
      if (!isBehindHandler(run, index)) appendSpan(unwanted, run, index, index + 1);
    });
    this.releaseSpans(unwanted);
  }

  /** The broker has ended these leases. It names those behind them in their sequences too. */
  withdraw(member: ShardMember, first: number, count: number): void {
    this.drop(this.members.get(member)?.find(first, first + count) ?? []);
  }

  /** The member's stream has ended. */
  forget(member: ShardMember, error: GantryError): void {
    const spans = this.members.get(member)?.find(0, Infinity) ?? [];
    this.members.delete(member);
    this.queue.forget(member);
    forEachIn(RUNNING, spans, (run, index) => run.lose(index, error));
    forEachIn(WAITING, spans, (run, index) => run.end(index, index + 1));
  }

  /** Fails the job's leases that have surely run out. The broker may not have noticed yet, so it is told. */
  expire(job: Job, nowMs: number): void {
    const broken = new BrokenSequences(this.queue);
    let error: GantryError;
    forEachIn(RUNNING, job.spans, (run, index) => {
      if (broken.includes(run, index)) return run.lose(index, error);
      if (nowMs < run.deadlineMs) return;
      const { maxLeaseMs } = run.member.terms;
      const why =
        nowMs - run.receivedMs >= maxLeaseMs
          ? `the handler ran past the group's maxLeaseMs of ${maxLeaseMs} ms`
          : `it ran out ${Math.ceil(nowMs - run.deadlineMs)} ms ago, with the event loop blocked or the broker out of reach`;
      this.lose(run, index, (error = leaseLost(why)));
      run.member.settler.nack(run, index, failure(`The lease was lost: ${why}.`));
      broken.breakAt(run, index);
    });
  }

  /** Renews what runs and what waits behind it, and hands back what has waited too long for a free handler. */
  review(nowMs: number): void {
    this.noteAwake(nowMs);
    for (const job of this.listener.runningJobs()) if (isOverdue(job, nowMs)) this.expire(job, nowMs);
    const due = this.liveSpans().filter(({ run }) => nowMs >= Math.min(run.reviewMs, run.deadlineMs));
    const wanted = partsIn(RUNNING, due);
    const unwanted: Span[] = [];
    const isBehindHandler = this.behindHandlerTest();
    forEachIn(WAITING, due, (run, index) => {
      // The cap counts from delivery, so a message that has waited long would leave its handler little time.
      const hasTime = nowMs < run.deadlineMs && nowMs - run.receivedMs < run.member.terms.maxLeaseMs / 4;
      appendSpan(hasTime && isBehindHandler(run, index) ? wanted : unwanted, run, index, index + 1);
    });
    this.releaseSpans(unwanted);
    for (const [member, spans] of byMember(wanted)) void this.renew(member, spans);
    for (const list of this.members.values()) list.compact();
    this.queue.compact();
    this.expiries.compact();
  }

  private liveSpans(): Span[] {
    return [...this.members.values()].flatMap(({ runs }) => runs.filter((run) => run.live > 0).map((run) => run.all));
  }

  /** Tells whether a message's sequence is in a handler now. The handlers' keys are read only if it is asked. */
  private behindHandlerTest(): (run: LeasedRun, index: number) => boolean {
    let keys: Set<SequenceKey | undefined> | undefined;
    const readKeys = (): Set<SequenceKey | undefined> => {
      const found = new Set<SequenceKey | undefined>();
      for (const { run, from, to } of this.listener.runningJobs().flatMap((job) => job.spans)) {
        for (let index = from; index < to; index++) found.add(run.keyOf(index));
      }
      found.delete(undefined);
      return found;
    };
    return (run, index) => (keys ??= readKeys()).has(run.keyOf(index));
  }

  /** The spans hold live leases only, each sequence's in order. */
  private releaseSpans(spans: readonly Span[], job?: Job): void {
    for (const span of spans) {
      span.run.end(span.from, span.to);
      span.run.member.settler.release(span, job?.outcome);
    }
    this.breakSequences(spans);
  }

  private breakSequences(spans: readonly Span[]): void {
    const broken = new BrokenSequences(this.queue);
    for (const { run, from, to } of spans) for (let index = from; index < to; index++) broken.breakAt(run, index);
  }

  /** For leases that the broker has ended. */
  private drop(spans: readonly Span[]): void {
    let error: GantryError | undefined;
    forEachIn(WAITING, spans, (run, index) => run.end(index, index + 1));
    forEachIn(RUNNING, spans, (run, index) => {
      this.lose(run, index, (error ??= leaseLost("the broker withdrew it, as after its deadline or a seek")));
    });
  }

  private lose(run: LeasedRun, index: number, error: GantryError): void {
    run.lose(index, error);
    this.listener.lost(run, index, error);
  }

  private noteAwake(nowMs: number): void {
    if (nowMs - this.awakeMs >= this.ackTimeoutMs) this.confirmUntilMs = nowMs + CONFIRM_MS;
    this.awakeMs = nowMs;
  }

  /** What arrives after a freeze may have lain in the socket past its deadline, with its withdrawal still behind it. */
  private async confirmArrivals(): Promise<void> {
    const { unconfirmed } = this;
    while (unconfirmed.length > 0) {
      const asked = unconfirmed.map((run) => run.all);
      const answers = await Promise.all([...byMember(asked)].map(([member, spans]) => member.settler.extend(spans)));
      this.drop(answers.flat());
      for (const run of unconfirmed.splice(0, asked.length)) this.queue.add(run);
      this.listener.wake();
    }
  }

  private prolong(run: LeasedRun, nowMs: number): void {
    const { ackTimeoutMs, maxLeaseMs } = run.member.terms;
    run.deadlineMs = Math.min(nowMs + ackTimeoutMs, run.receivedMs + maxLeaseMs);
    run.reviewMs = nowMs + ackTimeoutMs * REVIEW_SHARE;
  }

  /** `spans` hold all the live leases of their runs. */
  private async renew(member: ShardMember, spans: readonly Span[]): Promise<void> {
    for (const { run } of spans) run.reviewMs = Infinity;
    const stale = await member.settler.extend(spans);
    const nowMs = performance.now();
    for (const { run } of spans) this.prolong(run, nowMs);
    // The withdrawal of these, and of those behind them, is still on its way.
    const unheard = [...partsIn(RUNNING, stale), ...partsIn(WAITING, stale)];
    this.drop(unheard);
    this.breakSequences(unheard);
  }
}

export function isOverdue({ spans }: Job, nowMs: number): boolean {
  for (let at = 0; at < spans.length; at++) if (spans[at]!.run.deadlineMs <= nowMs) return true;
  return false;
}
