/**
 * Tells which of a member's ended leases were acknowledged, so that a client can repeat an acknowledgement. It lists the
 * others, which are few, so an acknowledgement costs it nothing.
 */
import type { LeaseSpan } from "../../../../../common/model/ids.js";
import { RangeSet } from "../../../../../common/util/range-set.js";

/** Past this many ranges, the older half is forgotten. */
const RANGES_MAX = 4096;

export class LeaseHistory {
  /** One past the highest number that has ended. */
  private end: number = 0;
  /** Numbers that ended in another way, or that it has forgotten. Leases count from 1. */
  private readonly unacknowledged: RangeSet = new RangeSet();
  /** An upper bound on the number of ranges in `unacknowledged`. */
  rangeCount: number = 1;

  constructor() {
    this.unacknowledged.add(0, 1);
  }

  ended(from: number, until: number, isAcknowledged: boolean): void {
    this.end = Math.max(this.end, until);
    if (isAcknowledged) return;
    this.unacknowledged.add(from, until);
    if (++this.rangeCount <= RANGES_MAX) return;
    const ranges = this.unacknowledged.toRanges();
    this.rangeCount = Math.min(ranges.length, RANGES_MAX / 2);
    this.unacknowledged.add(0, ranges.at(-this.rangeCount)!.end);
  }

  /** The parts of a span that it does not know to be acknowledged. The member holds none of the span. */
  lostIn({ member, first, count }: LeaseSpan): LeaseSpan[] {
    const lost = new RangeSet();
    for (const { start, end } of this.unacknowledged.touching({ start: first, end: first + count }))
      lost.add(start, end);
    lost.add(this.end, Math.max(this.end, first + count));
    lost.remove(0, first);
    lost.remove(first + count, Math.max(first + count, lost.end));
    return lost.toRanges().map(({ start, end }) => ({ member, first: start, count: end - start }));
  }
}
