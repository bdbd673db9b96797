/**
 * One member's leases. Each message has a lease number, and numbers rise in the order of delivery. Messages with
 * consecutive numbers and offsets share one `Lease`, which is split only when a part of it is treated differently.
 */
import type { Failure } from "../../../../../../gen/gantry/store/v1/records_pb.js";
import { invariant } from "../../../../../common/model/errors.js";
import type { RunLayout } from "../run-layout.js";

/** Why these messages are not ordinary first deliveries. */
export interface LeaseTerms {
  /** Set for a retry, which is always a lease of one message. */
  readonly failure: Failure | undefined;
  /** Stored progress lists the message under its parked key. */
  readonly isParked: boolean;
  /** For suspects, how many suspects their member may hold. 0 for other messages. */
  readonly suspectLimit: number;
  /** The member may start it before earlier leases of a lower priority. It never rises along a sequence. */
  readonly priority: number;
}

export const FIRST_DELIVERY: LeaseTerms = { failure: undefined, isParked: false, suspectLimit: 0, priority: 0 };

/** The leases `[first, end)`. They are over when `first === end`. */
export class Lease {
  constructor(
    readonly queue: number,
    readonly layout: RunLayout,
    readonly terms: LeaseTerms,
    public first: number,
    public end: number,
    /** A lease's number plus this is its message's offset. */
    readonly offsetShift: number,
    readonly sinceMs: number,
    public deadlineMs: number,
  ) {}

  offsetOf(number: number): number {
    return number + this.offsetShift;
  }
}

const COMPACT_LEASES_MIN = 64;

export class LeaseTable {
  /** How many messages are leased. */
  size: number = 0;
  /** In rising order. Those that are over stay until they are half of all, so that ending one moves no others. */
  private leases: Lease[] = [];
  private overCount: number = 0;
  /** Every lease below this index is over. */
  private oldestIndex: number = 0;

  get oldest(): Lease | undefined {
    const { leases } = this;
    while (this.oldestIndex < leases.length && isOver(leases[this.oldestIndex]!)) this.oldestIndex++;
    return leases[this.oldestIndex];
  }

  /** A copy of the list, so that leases can be ended on the way through it. */
  all(): Lease[] {
    return this.leases.filter((lease) => !isOver(lease));
  }

  add(lease: Lease): void {
    invariant(lease.first >= (this.leases.at(-1)?.end ?? 0) && !isOver(lease), "a lease is empty or out of order");
    this.leases.push(lease);
    this.size += lease.end - lease.first;
  }

  /** Adds the next numbers to the newest lease. */
  lengthen(lease: Lease, count: number): void {
    lease.end += count;
    this.size += count;
  }

  /** The first lease that has a number in `[from, until)`. */
  firstIn(from: number, until: number): Lease | undefined {
    const { leases, oldest } = this;
    if (!oldest || oldest.end > from) return oldest && oldest.first < until ? oldest : undefined;
    for (let index = this.indexAbove(from); index < leases.length && leases[index]!.first < until; index++) {
      if (!isOver(leases[index]!)) return leases[index];
    }
    return undefined;
  }

  get(number: number): Lease {
    const lease = this.firstIn(number, number + 1);
    invariant(lease, "a lease is missing");
    return lease;
  }

  /** Makes `[from, until)` of a lease into a lease of its own. */
  isolate(lease: Lease, from: number, until: number): Lease {
    if (until < lease.end) this.split(lease, until);
    return from > lease.first ? this.split(lease, from) : lease;
  }

  /** Ends `[from, until)` of a lease. */
  remove(lease: Lease, from: number, until: number): void {
    invariant(lease.first <= from && from < until && until <= lease.end, "a lease was ended twice");
    this.size -= until - from;
    if (from === lease.first) lease.first = until;
    else {
      if (until < lease.end) this.split(lease, until);
      lease.end = from;
    }
    if (!isOver(lease)) return;
    this.overCount++;
    if (this.size > 0 && (this.overCount < COMPACT_LEASES_MIN || this.overCount * 2 < this.leases.length)) return;
    this.leases = this.all();
    this.overCount = this.oldestIndex = 0;
  }

  /** Returns the part from `number` on. */
  private split(lease: Lease, number: number): Lease {
    const { queue, layout, terms, end, offsetShift, sinceMs, deadlineMs } = lease;
    const rest = new Lease(queue, layout, terms, number, end, offsetShift, sinceMs, deadlineMs);
    this.leases.splice(this.indexAbove(lease.first) + 1, 0, rest);
    lease.end = number;
    return rest;
  }

  /** The index of the first lease that ends above `number`. */
  private indexAbove(number: number): number {
    let low = this.oldestIndex;
    let high = this.leases.length;
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (this.leases[middle]!.end <= number) low = middle + 1;
      else high = middle;
    }
    return low;
  }
}

function isOver({ first, end }: Lease): boolean {
  return first === end;
}
