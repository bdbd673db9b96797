/** What queries and operators' actions may ask about a subscription's deliveries. Asking changes nothing. */
import type { Backlogs } from "./backlogs.js";
import type { Member } from "./members/member.js";
import type { Roster } from "./members/roster.js";

/** The leased messages of one queue. */
export interface LeasedCounts {
  all: number;
  failures: number;
  /** Those behind a failed message that is being tried again, by the sequence's key. */
  readonly behindRetry: Map<string, number>;
}

export class DispatchView {
  constructor(
    private readonly roster: Roster,
    private readonly backlogs: Backlogs,
  ) {}

  get members(): readonly Member[] {
    return this.roster.members;
  }

  hasQueue(queue: number): boolean {
    return this.backlogs.find(queue) !== undefined;
  }

  /** The queue has an urgent message that its scan has not reached. */
  hasUrgentAhead(queue: number): boolean {
    const scan = this.backlogs.find(queue)?.scan;
    return scan !== undefined && (scan.source.priorityEnds?.[0] ?? 0) > scan.next;
  }

  /** Messages below this may have met the group's filter. */
  scannedTo(queue: number): number {
    return this.backlogs.find(queue)?.scan.reach ?? 0;
  }

  *leasedRanges(): Generator<{ queue: number; start: number; end: number }> {
    for (const member of this.members) {
      for (const { queue, first, end, offsetShift } of member.leases.all())
        yield { queue, start: first + offsetShift, end: end + offsetShift };
    }
  }

  leasedByQueue(): Map<number, LeasedCounts> {
    const byQueue = new Map<number, LeasedCounts>();
    for (const { queue, start, end } of this.leasedRanges()) {
      let counts = byQueue.get(queue);
      if (!counts) {
        const { retrying } = this.backlogs.find(queue)!;
        byQueue.set(queue, (counts = { all: 0, failures: retrying.size, behindRetry: new Map() }));
        for (const sequence of retrying.values())
          if (sequence) counts.behindRetry.set(sequence.key, sequence.leased.size - 1);
      }
      counts.all += end - start;
    }
    return byQueue;
  }

  isLeasedFailure(queue: number, offset: number): boolean {
    return this.backlogs.find(queue)?.retrying.has(offset) ?? false;
  }

  /** The failure is leased, or about to be. So it must stay in memory. */
  usesFailure(queue: number, offset: number): boolean {
    const backlog = this.backlogs.find(queue);
    return backlog !== undefined && (backlog.waiting.has(offset) || backlog.retrying.has(offset));
  }

  /** How many messages in memory are behind a failed one, and are neither failures nor counted under its parked key. */
  waitingBehind(queue: number, offset: number): number {
    const backlog = this.backlogs.find(queue);
    const retried = backlog?.retrying.get(offset);
    const sequence = retried ?? backlog?.waiting.get(offset)?.sequence;
    if (!sequence) return 0;
    const leased = retried ? retried.leased.toArray().map((number) => retried.holder!.leases.get(number).terms) : [];
    const waiting = sequence.waiting.toArray().filter((message) => retried || message.offset > offset);
    return [...leased, ...waiting].filter(({ failure, isParked }) => !failure && !isParked).length;
  }
}
