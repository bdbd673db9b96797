import { performance } from "node:perf_hooks";
import type { Group } from "../../../gen/gantry/v1/group_pb.js";
import { isOverdue, LeaseKeeper, type KeeperListener } from "./lease-keeper.js";
import { ENDED } from "./leased-run.js";
import { StartLimits } from "./start-limits.js";
import { type Deferred, deferred } from "../waiting.js";
import { type Job, WorkQueue } from "./work-queue.js";

/**
 * Jobs start for this long, and then the event loop gets a turn. Handlers that never wait for I/O would otherwise starve
 * renewals, acknowledgements and withdrawals. With a longer slice, they would use up most of the prefetch before the
 * broker heard of it, and consumer and broker would wait for each other in turn.
 */
const SLICE_MS = 1;
const REVIEW_MS = { min: 5, max: 1000 };
const REVIEWS_PER_LEASE = 6;
/** No job starts while this much of what handlers have emitted is unanswered. */
const EMITTED_BYTES_MAX = 32 * 1024 * 1024;

/** Runs jobs, in one of the SDK's three styles. */
export interface Worker {
  readonly concurrency: number;
  readonly batchSize: number;
  /** Whether it would take a job now. */
  wantsWork(): boolean;
  /** It must settle the job's leases and call `finish`, now or later. */
  start(job: Job, scheduler: Scheduler): void;
}

/** Starts jobs as handlers come free, and frees what hung handlers hold. */
export class Scheduler {
  readonly leases: LeaseKeeper;
  /** Resolves once it starts no more jobs, and none is running. */
  readonly drained: Deferred<void> = deferred();
  private readonly queue: WorkQueue;
  /** Each job knows its slot here, so that ending one needs no search and no hashing. */
  private readonly jobs: Job[] = [];
  /** How many more messages may start. */
  private left: number;
  private emittedBytes: number = 0;
  /** Undefined for a group without limits. */
  private limits: StartLimits | undefined;
  private handingBack: boolean = false;
  private pumping: boolean = false;
  /** The time, if a job has just read it and no handler has run since. Otherwise NaN. */
  private finishedAtMs: number = NaN;
  private sliceEndMs: number = 0;
  private turn: NodeJS.Immediate | undefined;
  private reviewer: NodeJS.Timeout | undefined;
  private reviewMs: number = Infinity;

  constructor(
    private readonly worker: Worker,
    limit: number,
    private readonly onLimit: () => void,
    lost: KeeperListener["lost"],
  ) {
    const wake = (): void => this.wake();
    this.left = limit;
    this.queue = new WorkQueue(wake);
    this.leases = new LeaseKeeper(this.queue, { wake, lost, runningJobs: (): Job[] => this.jobs });
  }

  /** One of its groups has this timeout. */
  expectTimeout(ackTimeoutMs: number): void {
    this.leases.ackTimeoutMs = Math.min(ackTimeoutMs, this.leases.ackTimeoutMs);
    const reviewMs = Math.min(REVIEW_MS.max, Math.max(REVIEW_MS.min, ackTimeoutMs / REVIEWS_PER_LEASE));
    if (reviewMs >= this.reviewMs) return;
    this.reviewMs = reviewMs;
    clearInterval(this.reviewer);
    this.reviewer = setInterval((): void => this.review(), reviewMs);
  }

  setLimits(group: Group): void {
    const { rateLimit, maxInFlight } = group;
    if (this.limits && this.limits.limits.rateLimit === rateLimit && this.limits.limits.maxInFlight === maxInFlight)
      return;
    this.limits = rateLimit || maxInFlight ? new StartLimits(group, (): void => this.wake()) : undefined;
    this.wake();
  }

  /** Starts jobs in the next turn of the event loop, by when withdrawals that have already arrived are known. */
  wake(): void {
    this.turn ??= setImmediate((): void => {
      this.turn = undefined;
      this.sliceEndMs = performance.now() + SLICE_MS;
      if (this.handingBack) this.leases.releaseWaiting();
      else this.pump();
    });
  }

  /** Starts jobs now, unless the event loop is due a turn. */
  pump(nowMs: number = NaN): void {
    this.finishedAtMs = nowMs;
    if (this.pumping) return;
    this.pumping = true;
    try {
      this.startJobs();
    } finally {
      this.pumping = false;
    }
  }

  /** Fails the job's leases that have surely run out, so that nothing behind them starts. Returns the time. */
  expire(job: Job): number {
    const nowMs = performance.now();
    if (isOverdue(job, nowMs)) this.leases.expire(job, nowMs);
    return nowMs;
  }

  /**
   * Acknowledges a job whose handler has returned. True if the job now holds the next message, which its worker must
   * start: that costs a fraction of a new job.
   */
  succeed(job: Job, mayReuse: boolean): boolean {
    const nowMs = this.expire(job);
    this.leases.ack(job);
    const isQuiet = nowMs <= this.sliceEndMs && nowMs < this.leases.expiries.nextMs;
    if (mayReuse && !this.limits && this.left > 1 && isQuiet && this.queue.refill(job, nowMs)) {
      this.left--;
      return true;
    }
    this.finish(job, nowMs);
    return false;
  }

  finish(job: Job, nowMs?: number): void {
    if (job.slot < 0) return;
    const last = this.jobs.pop()!;
    if (last !== job) this.jobs[(last.slot = job.slot)] = last;
    job.slot = -1;
    this.queue.finish(job);
    if (this.left > 0) this.pump(nowMs);
    else if (this.jobs.length === 0) this.drained.resolve();
  }

  /** Counts the bytes of emitted messages that wait for the broker's answer. They are negative when it has come. */
  countEmitted(bytes: number): void {
    if (bytes < 0 && this.emittedBytes >= EMITTED_BYTES_MAX) this.wake();
    this.emittedBytes += bytes;
  }

  stopStarting(): void {
    this.left = 0;
    if (this.jobs.length === 0) this.drained.resolve();
  }

  /** Releases whatever waits or still arrives, so that other members need not wait for our running handlers. */
  handBack(): void {
    this.handingBack = true;
    this.leases.releaseWaiting();
  }

  running(): Job[] {
    return [...this.jobs];
  }

  close(): void {
    this.left = 0;
    clearInterval(this.reviewer);
    this.drained.resolve();
  }

  private startJobs(): void {
    const { worker, jobs } = this;
    while (this.left > 0 && jobs.length < worker.concurrency && worker.wantsWork()) {
      if (this.emittedBytes >= EMITTED_BYTES_MAX) return;
      const nowMs = Number.isNaN(this.finishedAtMs) ? performance.now() : this.finishedAtMs;
      this.finishedAtMs = NaN;
      if (nowMs > this.sliceEndMs) return this.wake();
      if (nowMs >= this.leases.expiries.nextMs) this.leases.releaseExpired(nowMs);
      if (this.limits?.mayStart(jobs.length, nowMs) === false) return;
      const job = this.queue.take(Math.min(worker.batchSize, this.left));
      if (!job) return;
      if (isOverdue(job, nowMs)) this.putBack(job, nowMs);
      else this.start(job);
    }
  }

  private start(job: Job): void {
    job.slot = this.jobs.push(job) - 1;
    this.left -= job.size;
    this.limits?.started(job.size);
    const isLast = this.left === 0;
    this.worker.start(job, this);
    if (job.slot >= 0 && this.worker.concurrency > 1) this.queue.holdSequences(job);
    if (isLast) this.onLimit();
  }

  /** The event loop was blocked past the job's leases, and most likely past others. */
  private putBack(job: Job, nowMs: number): void {
    this.leases.release(job);
    this.queue.finish(job);
    this.leases.review(nowMs);
  }

  private review(): void {
    const nowMs = performance.now();
    this.leases.review(nowMs);
    // A handler that ignores its signal keeps its slot and its sequence for one more lease's time.
    for (const job of this.running()) if (isHung(job, nowMs)) this.finish(job);
  }
}

function isHung({ spans }: Job, nowMs: number): boolean {
  for (const { run, from, to } of spans) {
    const lostBeforeMs = nowMs - run.member.terms.ackTimeoutMs;
    for (let index = from; index < to; index++) {
      if (run.states[index] !== ENDED || (run.lossOf(index)?.atMs ?? -Infinity) >= lostBeforeMs) return false;
    }
  }
  return true;
}
