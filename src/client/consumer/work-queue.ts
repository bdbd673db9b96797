/** Chooses what runs next: messages by priority and then in the order received, except that each waits for its own sequence. */
import { Order } from "../../../gen/gantry/v1/group_pb.js";
import { FairShare } from "../../common/util/fair-share.js";
import { Fifo } from "../../common/util/fifo.js";
import type { Deferred } from "../waiting.js";
import { Fences } from "./fences.js";
import {
  appendSpan,
  type LeasedRun,
  partsIn,
  RUNNING,
  type SequenceKey,
  type ShardMember,
  type Span,
  WAITING,
} from "./leased-run.js";

const NO_SPANS: Span[] = [];

/** One call of a handler. It holds the sequences of its messages until it ends, even if their leases are lost. */
export class Job {
  spans: Span[] = NO_SPANS;
  size: number = 0;
  sequences: Sequence[] | undefined = undefined;
  /** Its place among the scheduler's running jobs, or -1. */
  slot: number = -1;
  /** Set if a caller wants to hear how settling it went. */
  outcome: Deferred<void> | undefined = undefined;

  constructor(private sizeMax: number) {}

  get isFull(): boolean {
    return this.size >= this.sizeMax;
  }

  /** How many messages of the run it can take. A retried one runs alone, so that a bad one fails a batch only once. */
  roomFor(run: LeasedRun): number {
    if (run.attempt <= 1) return this.sizeMax - this.size;
    return this.size === 0 ? 1 : 0;
  }

  /** Takes the waiting messages from `from` on, as far as they are consecutive and fit. Returns where it stopped. */
  take(run: LeasedRun, from: number, until: number): number {
    const { states } = run;
    const limit = Math.min(until, from + this.roomFor(run));
    let to = from;
    while (to < limit && states[to] === WAITING) states[to++] = RUNNING;
    // Most jobs have one span, and a first `push` would make room for 17.
    if (this.size === 0) this.spans = [{ run, from, to }];
    else appendSpan(this.spans, run, from, to);
    this.size += to - from;
    if (run.attempt > 1) this.sizeMax = 1;
    return to;
  }
}

/** A job, or some of its messages. */
export interface JobPart {
  readonly spans: readonly Span[];
  readonly outcome?: Deferred<void> | undefined;
}

interface Sequence {
  readonly key: SequenceKey;
  /** Undefined between two jobs. */
  job: Job | undefined;
  /** Messages that were reached while the sequence was held. */
  parked: Fifo<Span> | undefined;
}

/** Drops the leases at the front that ended while they waited, and returns the span that then starts with a live one. */
function firstWaiting(spans: Fifo<Span> | undefined): Span | undefined {
  for (let span = spans?.at(0); span; span = spans!.at(0)) {
    const { states, live } = span.run;
    while (live > 0 && span.from < span.to && states[span.from] !== WAITING) span.from++;
    if (live > 0 && span.from < span.to) return span;
    spans!.shift();
  }
  return undefined;
}

function park(sequence: Sequence, run: LeasedRun, from: number, to: number): void {
  const parked = (sequence.parked ??= new Fifo());
  const last = parked.size > 0 ? parked.at(parked.size - 1) : undefined;
  if (last?.run === run && last.to === from) last.to = to;
  else parked.push({ run, from, to });
}

export class WorkQueue {
  /** The runs of priority 0. */
  private readonly arrived: Fifo<Span> = new Fifo();
  /** The others, highest first. The broker never gives a run more priority than one ahead of it in a sequence. */
  private readonly urgent: { readonly priority: number; readonly arrived: Fifo<Span> }[] = [];
  private readonly fairShare: FairShare = new FairShare();
  private arrivals: number = 0;
  /** Only those that a job holds, or that are in `freed`. */
  private readonly sequences: Map<SequenceKey, Sequence> = new Map();
  private readonly freed: Fifo<Sequence> = new Fifo();
  private readonly fences: Fences;

  constructor(onReady: () => void) {
    this.fences = new Fences((key: SequenceKey, spans: Span[]): void => {
      this.readmit(key, spans);
      onReady();
    });
  }

  /** A lease that ends while it waits here is passed over. */
  add(run: LeasedRun): void {
    const { priority } = run.slices[0]!;
    run.arrival = this.arrivals++;
    if (!priority) return this.arrived.push(run.all);
    let level = this.urgent.find((one) => one.priority === priority);
    if (!level) {
      this.urgent.push((level = { priority, arrived: new Fifo() }));
      this.urgent.sort((a, b) => b.priority - a.priority);
    }
    level.arrived.push(run.all);
  }

  /** Up to `sizeMax` messages that may start now. They count as running from here on. */
  take(sizeMax: number): Job | undefined {
    if (this.arrived.size === 0 && this.freed.size === 0 && this.urgent.length === 0) return undefined;
    const job = new Job(sizeMax);
    if (this.urgent.length > 0 && !this.takeUrgent(job)) return job;
    if (this.freed.size === 0 || this.takeFreed(job)) this.takeArrived(job, this.arrived);
    return job.size > 0 ? job : undefined;
  }

  /** Moves a job of one message on to the next of its run, if `take` would choose that and its lease is still good. */
  refill(job: Job, nowMs: number): boolean {
    if (this.sequences.size > 0 || !this.fences.isEmpty || this.urgent.length > 0) return false;
    const span = job.spans[0]!;
    const { run, to: next } = span;
    const waiting = this.arrived.at(0);
    if (waiting?.run !== run || waiting.from !== next || next === waiting.to) return false;
    if (run.states[next] !== WAITING || run.deadlineMs <= nowMs) return false;
    run.states[next] = RUNNING;
    span.from = next;
    span.to = waiting.from = next + 1;
    return true;
  }

  /**
   * Call it before another job is taken while this one runs. If each job ends before the next, the order received is
   * enough, and no key is read.
   */
  holdSequences(job: Job): void {
    for (const { run, from, to } of job.spans) {
      for (let index = from; index < (run.order === Order.KEY ? to : from + 1); index++) {
        const key = run.keyOf(index);
        if (key === undefined || this.sequences.has(key)) continue;
        const sequence = { key, job, parked: undefined };
        this.sequences.set(key, sequence);
        this.hold(job, sequence);
      }
    }
  }

  finish(job: Job): void {
    if (!job.sequences) return;
    for (const sequence of job.sequences) {
      sequence.job = undefined;
      if (firstWaiting(sequence.parked)) this.freed.push(sequence);
      else this.sequences.delete(sequence.key);
    }
  }

  /** This message has been failed or released, so the later ones of its sequence must not start on their leases. */
  breakSequence(run: LeasedRun, index: number, key: SequenceKey): void {
    const parked = this.sequences.get(key)?.parked;
    const lease = run.firstLease + index;
    const followers: Span[] = [];
    const others: Span[] = [];
    for (const span of parked ? partsIn(WAITING, parked.toArray()) : NO_SPANS) {
      const follows = span.run.member === run.member && span.run.firstLease + span.from > lease;
      (follows ? followers : others).push(span);
    }
    parked?.replace(others);
    this.fences.raise(run, index, key, followers);
  }

  /** The member's stream has ended. */
  forget(member: ShardMember): void {
    this.fences.forget(member);
  }

  /** Lets go of the runs whose leases all ended while they waited. */
  compact(): void {
    const isLive = ({ run }: Span): boolean => run.live > 0;
    for (const arrived of this.allArrived()) arrived.replace(arrived.toArray().filter(isLive));
    for (const { parked } of this.sequences.values()) parked?.replace(parked.toArray().filter(isLive));
  }

  private readmit(key: SequenceKey, spans: readonly Span[]): void {
    let sequence = this.sequences.get(key);
    if (!sequence) {
      this.sequences.set(key, (sequence = { key, job: undefined, parked: undefined }));
      this.freed.push(sequence);
    }
    for (const { run, from, to } of spans) park(sequence, run, from, to);
  }

  private allArrived(): Fifo<Span>[] {
    return [this.arrived, ...this.urgent.map(({ arrived }) => arrived)];
  }

  /** Returns whether the job may take more. If not, the job is not empty. */
  private takeUrgent(job: Job): boolean {
    const { fairShare } = this;
    if (fairShare.owed > 0 && this.takeOldest(job)) {
      fairShare.paid(job.size);
      return false;
    }
    while (this.urgent.length > 0 && this.takeArrived(job, this.urgent[0]!.arrived)) this.urgent.shift();
    if (job.size === 0 || (this.urgent.length <= 1 && this.arrived.size + this.freed.size === 0)) fairShare.reset();
    else fairShare.overtook(job.size, performance.now());
    return this.urgent.length === 0 && !job.isFull;
  }

  /** Takes what has waited longest, whatever its priority. Nothing can be ahead of that. Returns whether there was any. */
  private takeOldest(job: Job): boolean {
    this.takeFreed(job);
    const [oldest] = this.allArrived()
      .flatMap((arrived) => firstWaiting(arrived) ?? [])
      .sort((a, b) => a.run.arrival - b.run.arrival);
    const alone = new Fifo<Span>();
    if (oldest) alone.push(oldest);
    if (job.size === 0) this.takeArrived(job, alone);
    return job.size > 0;
  }

  /** Returns whether the job may take more. */
  private takeFreed(job: Job): boolean {
    for (let sequence = this.freed.at(0); sequence; sequence = this.freed.at(0)) {
      let span = firstWaiting(sequence.parked);
      if (span && job.roomFor(span.run) === 0) return false;
      this.freed.shift();
      if (span) this.hold(job, sequence);
      else this.sequences.delete(sequence.key);
      for (; span && job.roomFor(span.run) > 0; span = firstWaiting(sequence.parked)) {
        span.from = job.take(span.run, span.from, span.to);
      }
    }
    return true;
  }

  /** Returns whether `arrived` is empty afterwards. */
  private takeArrived(job: Job, arrived: Fifo<Span>): boolean {
    while (!job.isFull) {
      const span = firstWaiting(arrived);
      if (!span || job.roomFor(span.run) === 0) return !span;
      const { run } = span;
      const mayWait = this.sequences.size > 0 || !this.fences.isEmpty;
      const key = mayWait ? run.keyOf(span.from) : undefined;
      if (key !== undefined) this.takeInSequence(job, span, key);
      else span.from = job.take(run, span.from, mayWait && run.order === Order.KEY ? span.from + 1 : span.to);
    }
    return false;
  }

  /** Moves the first message of the span on, or in queue order as many as can go together. */
  private takeInSequence(job: Job, span: Span, key: SequenceKey): void {
    const { run, from } = span;
    span.from++;
    if (!this.fences.isEmpty && this.fences.holds(run, from, key)) return;
    const sequence = this.sequences.get(key);
    const to = run.order === Order.QUEUE && this.fences.isEmpty ? span.to : from + 1;
    if (sequence && (sequence.job !== job || firstWaiting(sequence.parked))) {
      span.from = to;
      return park(sequence, run, from, to);
    }
    span.from = job.take(run, from, to);
  }

  private hold(job: Job, sequence: Sequence): void {
    sequence.job = job;
    if (job.sequences) job.sequences.push(sequence);
    else job.sequences = [sequence];
  }
}
