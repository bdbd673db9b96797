/** The whole numbers `[start, end)`. */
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
