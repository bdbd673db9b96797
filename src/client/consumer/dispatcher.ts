import { performance } from "node:perf_hooks";
import type { GantryError } from "../../common/model/errors.js";
import { LeaseBook } from "./lease-book.js";
import type { Lease } from "./lease.js";
import { type Deferred, deferred } from "../waiting.js";
import { type Job, WorkQueue } from "./work-queue.js";

/** Handlers that never wait for I/O would otherwise starve renewals, acknowledgements and withdrawals. */
const SLICE_MS = 5;
const REVIEW_MS = { min: 5, max: 1000 };
const REVIEWS_PER_LEASE = 6;

/** Runs jobs, in one of the SDK's three styles. */
export interface Worker {
  readonly concurrency: number;
  readonly batchSize: number;
  /** Whether it would take a job now. */
  wantsWork(): boolean;
  /** It must settle the job's leases and call `finish`, now or later. */
  start(job: Job, dispatcher: Dispatcher): void;
}

/** Starts jobs as handlers come free, and frees what hung handlers hold. */
export class Dispatcher {
  readonly book: LeaseBook;
  /** Resolves once it starts no more jobs, and none is running. */
  readonly drained: Deferred<void> = deferred();
  private readonly worker: Worker;
  private readonly queue: WorkQueue = new WorkQueue();
  /** Each job knows its slot here, so that ending one needs no search and no hashing. */
  private readonly jobs: Job[] = [];
  private readonly onLimit: () => void;
  /** How many more messages may start. */
  private left: number;
  private handingBack: boolean = false;
  private pumping: boolean = false;
  /** The time, if a job has just read it and no handler has run since. */
  private finishedAtMs: number | undefined;
  private sliceEndMs: number = 0;
  private turn: NodeJS.Immediate | undefined;
  private reviewer: NodeJS.Timeout | undefined;
  private reviewMs: number = Infinity;

  constructor(worker: Worker, limit: number, onLimit: () => void, lost: (lease: Lease, error: GantryError) => void) {
    this.worker = worker;
    this.left = limit;
    this.onLimit = onLimit;
    this.book = new LeaseBook(this.queue, { wake: (): void => this.wake(), lost });
  }

  setTimeouts(ackTimeoutMs: number, maxLeaseMs: number): void {
    this.book.ackTimeoutMs = ackTimeoutMs;
    this.book.maxLeaseMs = maxLeaseMs;
    const reviewMs = Math.min(REVIEW_MS.max, Math.max(REVIEW_MS.min, ackTimeoutMs / REVIEWS_PER_LEASE));
    if (reviewMs >= this.reviewMs) return;
    this.reviewMs = reviewMs;
    clearInterval(this.reviewer);
    this.reviewer = setInterval((): void => this.review(), reviewMs);
  }

  /** Starts jobs in the next turn of the event loop, by when withdrawals that have already arrived are known. */
  wake(): void {
    this.turn ??= setImmediate((): void => {
      this.turn = undefined;
      this.sliceEndMs = performance.now() + SLICE_MS;
      if (this.handingBack) this.book.releaseWaiting();
      else this.pump();
    });
  }

  /** Starts jobs now, unless the event loop is due a turn. */
  pump(nowMs?: number): void {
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
    if (isOverdue(job, nowMs))
      this.book.expire(
        job.leases.filter((lease: Lease) => lease.deadlineMs <= nowMs),
        nowMs,
      );
    return nowMs;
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

  stopStarting(): void {
    this.left = 0;
    if (this.jobs.length === 0) this.drained.resolve();
  }

  /** Releases whatever waits or still arrives, so that other members need not wait for our running handlers. */
  handBack(): void {
    this.handingBack = true;
    this.book.releaseWaiting();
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
      const nowMs = this.finishedAtMs ?? performance.now();
      this.finishedAtMs = undefined;
      if (nowMs > this.sliceEndMs) return this.wake();
      const job = this.queue.take(Math.min(worker.batchSize, this.left));
      if (!job) return;
      if (isOverdue(job, nowMs)) this.putBack(job, nowMs);
      else this.start(job);
    }
  }

  private start(job: Job): void {
    for (const lease of job.leases) lease.state = "running";
    job.slot = this.jobs.push(job) - 1;
    this.left -= job.leases.length;
    const isLast = this.left === 0;
    this.worker.start(job, this);
    if (isLast) this.onLimit();
  }

  /** The event loop was blocked past the job's leases, and most likely past others. */
  private putBack(job: Job, nowMs: number): void {
    this.book.release(job.leases);
    this.queue.finish(job);
    this.book.review(nowMs);
  }

  private review(): void {
    const nowMs = performance.now();
    this.book.review(nowMs);
    // A handler that ignores its signal keeps its slot and its sequence for one more lease's time.
    const lostBeforeMs = nowMs - this.book.ackTimeoutMs;
    for (const job of this.running()) {
      const isHung = job.leases.every((lease: Lease) =>
        lease.lost !== undefined ? lease.lostMs < lostBeforeMs : lease.state === "ended",
      );
      if (isHung) this.finish(job);
    }
  }
}

function isOverdue({ leases }: Job, nowMs: number): boolean {
  for (const lease of leases) if (lease.deadlineMs <= nowMs) return true;
  return false;
}
