/** Between the spans that a consumer holds and the lease ranges that the broker knows them by. */
import { formatLease, parseLease } from "../../../common/model/ids.js";
import { appendSpan, type Span } from "../leased-run.js";

export interface NamedRange {
  readonly first: string;
  count: number;
}

/** By member and rising number, with neighbours joined. */
export function toRanges(spans: readonly Span[]): NamedRange[] {
  // Leases mostly end in the order received, so neighbours are joined first, and only what is left is sorted.
  type Stretch = { handle: string; first: number; end: number };
  const join = (stretches: Stretch[], handle: string, first: number, end: number): void => {
    const last = stretches[stretches.length - 1];
    if (last?.handle === handle && last.end === first) last.end = end;
    else stretches.push({ handle, first, end });
  };
  const unsorted: Stretch[] = [];
  for (const { run, from, to } of spans) {
    join(unsorted, run.member.handle, run.firstLease + from, run.firstLease + to);
  }
  unsorted.sort((a, b) => (a.handle === b.handle ? a.first - b.first : a.handle < b.handle ? -1 : 1));
  const sorted: Stretch[] = [];
  for (const { handle, first, end } of unsorted) join(sorted, handle, first, end);
  return sorted.map(({ handle, first, end }) => ({ first: formatLease(handle, first), count: end - first }));
}

/** Returns a function that gives the parts of a span that these ranges name. */
export function partsInRanges(ranges: readonly NamedRange[]): (span: Span) => Span[] {
  const named = new Map<string, Set<number>>();
  for (const { first, count } of ranges) {
    const start = parseLease(first);
    if (!start) continue;
    const numbers = named.get(start.member) ?? new Set();
    named.set(start.member, numbers);
    for (let index = 0; index < count; index++) numbers.add(start.number + index);
  }
  return ({ run, from, to }: Span): Span[] => {
    const numbers = named.get(run.member.handle);
    const parts: Span[] = [];
    for (let index = from; numbers && index < to; index++) {
      if (numbers.has(run.firstLease + index)) appendSpan(parts, run, index, index + 1);
    }
    return parts;
  };
}
