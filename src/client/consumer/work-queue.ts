import { Fifo } from "../../common/util/fifo.js";
import type { Lease, SequenceKey } from "./lease.js";

const NONE: Lease[] = [];

/** One call of a handler. It holds the sequences of its messages until it ends, even if their leases are lost. */
export class Job {
  leases: Lease[] = NONE;
  sequences: Sequence[] | undefined = undefined;
  /** Its place among the dispatcher's running jobs, or -1. */
  slot: number = -1;

  /** Most jobs have one message, and a first `push` would make room for 17. */
  add(lease: Lease): void {
    if (this.leases === NONE) this.leases = [lease];
    else this.leases.push(lease);
  }
}

interface Sequence {
  readonly key: SequenceKey;
  /** Undefined between two jobs. */
  job: Job | undefined;
  /** Reached while the sequence was held. */
  parked: Fifo<Lease> | undefined;
}

function isWaiting(lease: Lease): boolean {
  return lease.state === "waiting";
}

function firstWaiting(leases: Fifo<Lease> | undefined): Lease | undefined {
  while (leases && leases.size > 0 && !isWaiting(leases.at(0)!)) leases.shift();
  return leases?.at(0);
}

/** A retried message runs alone, so that if it is the bad one, the others of its batch fail only once. */
function fits({ leases }: Job, lease: Lease, sizeMax: number): boolean {
  if (leases.length === 0) return true;
  return leases.length < sizeMax && lease.attempt <= 1 && leases[0]!.attempt <= 1;
}

/** Chooses what runs next: messages in the order received, except that each waits for its own sequence. */
export class WorkQueue {
  private readonly arrived: Fifo<Lease> = new Fifo();
  /** Only those that a job holds, or that are in `freed`. */
  private readonly sequences: Map<SequenceKey, Sequence> = new Map();
  private readonly freed: Fifo<Sequence> = new Fifo();

  /** A lease that ends while it waits here is passed over. */
  add(lease: Lease): void {
    this.arrived.push(lease);
  }

  isHeld(key: SequenceKey | undefined): boolean {
    return key !== undefined && this.sequences.get(key)?.job !== undefined;
  }

  /** Up to `sizeMax` messages that may start now. */
  take(sizeMax: number): Job | undefined {
    if (this.arrived.size === 0 && this.freed.size === 0) return undefined;
    const job = new Job();
    if (this.takeFreed(job, sizeMax)) this.takeArrived(job, sizeMax);
    return job.leases.length > 0 ? job : undefined;
  }

  finish(job: Job): void {
    if (!job.sequences) return;
    for (const sequence of job.sequences) {
      sequence.job = undefined;
      if (firstWaiting(sequence.parked)) this.freed.push(sequence);
      else this.sequences.delete(sequence.key);
    }
  }

  /** Forgets the leases that ended while they waited. */
  compact(): void {
    this.arrived.replace(this.arrived.toArray().filter(isWaiting));
    for (const { parked } of this.sequences.values()) parked?.replace(parked.toArray().filter(isWaiting));
  }

  /** Returns whether the job may take more. */
  private takeFreed(job: Job, sizeMax: number): boolean {
    for (let sequence = this.freed.at(0); sequence; sequence = this.freed.at(0)) {
      let lease = firstWaiting(sequence.parked);
      if (lease && !fits(job, lease, sizeMax)) return false;
      this.freed.shift();
      if (lease) this.hold(job, sequence);
      else this.sequences.delete(sequence.key);
      for (; lease && fits(job, lease, sizeMax); lease = firstWaiting(sequence.parked)) {
        job.add(sequence.parked!.shift()!);
      }
    }
    return true;
  }

  private takeArrived(job: Job, sizeMax: number): void {
    while (job.leases.length < sizeMax) {
      const lease = firstWaiting(this.arrived);
      if (!lease || !fits(job, lease, sizeMax)) return;
      this.arrived.shift();
      const { key } = lease;
      const sequence = key === undefined ? undefined : this.sequences.get(key);
      if (sequence && (sequence.job !== job || firstWaiting(sequence.parked))) {
        (sequence.parked ??= new Fifo()).push(lease);
        continue;
      }
      job.add(lease);
      if (key === undefined || sequence) continue;
      const fresh = { key, job, parked: undefined };
      this.sequences.set(key, fresh);
      this.hold(job, fresh);
    }
  }

  private hold(job: Job, sequence: Sequence): void {
    sequence.job = job;
    if (job.sequences) job.sequences.push(sequence);
    else job.sequences = [sequence];
  }
}
