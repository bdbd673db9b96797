/** The positions `[start, end)`. */
export interface Range {
  readonly start: number;
  readonly end: number;
}

export function overlap(a: Range, b: Range): boolean {
  return a.start < b.end && b.start < a.end;
}

export function byStart(a: Range, b: Range): number {
  return a.start - b.start;
}

/** In sorted, disjoint ranges: the index of the first that ends after `position`. */
export function firstEndingAfter(ranges: readonly Range[], position: number): number {
  let low = 0;
  for (let high = ranges.length; low < high;) {
    const middle = (low + high) >>> 1;
    if (ranges[middle]!.end <= position) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** A set of positions, kept as sorted ranges that do not touch. */
export class PositionSet {
  /** How often it has been added to. */
  additions: number = 0;
  private readonly ranges: Range[] = [];

  get all(): readonly Range[] {
    return this.ranges;
  }

  get end(): number {
    return this.ranges.at(-1)?.end ?? 0;
  }

  has(position: number): boolean {
    const range = this.ranges[firstEndingAfter(this.ranges, position)];
    return range !== undefined && range.start <= position;
  }

  /** The ranges that overlap `range` or border on it. */
  touching(range: Range): Range[] {
    const first = firstEndingAfter(this.ranges, range.start - 1);
    let last = first;
    while (last < this.ranges.length && this.ranges[last]!.start <= range.end) last++;
    return this.ranges.slice(first, last);
  }

  /** What `range` would become part of, if added. */
  joined(range: Range): Range {
    const touching = this.touching(range);
    return {
      start: Math.min(range.start, touching[0]?.start ?? Infinity),
      end: Math.max(range.end, touching.at(-1)?.end ?? 0),
    };
  }

  add(range: Range): void {
    this.additions++;
    this.ranges.splice(firstEndingAfter(this.ranges, range.start - 1), this.touching(range).length, this.joined(range));
  }

  /** How many positions of `range` are not in the set. */
  countOutside(range: Range): number {
    let count = range.end - range.start;
    for (const { start, end } of this.touching(range)) count -= Math.min(end, range.end) - Math.max(start, range.start);
    return count;
  }
}
