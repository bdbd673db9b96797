/** A set of whole numbers from 0, kept as sorted, disjoint, half-open ranges. */
import type { Range } from "./ranges.js";

export class RangeSet {
  /** start, end, start, end, … */
  private readonly edges: number[] = [];

  get isEmpty(): boolean {
    return this.edges.length === 0;
  }

  /** One past the highest number, or 0. */
  get end(): number {
    return this.edges.at(-1) ?? 0;
  }

  get size(): number {
    return this.countBelow(Infinity);
  }

  toRanges(): Range[] {
    return this.touching({ start: 0, end: Infinity });
  }

  /** The ranges as a flat list of pairs. */
  toPairs(): number[] {
    return this.edges.slice();
  }

  has(value: number): boolean {
    return this.edgesUpTo(value) % 2 === 1;
  }

  /** The lowest number from `value` on that is not in the set. */
  nextAbsent(value: number): number {
    const index = this.edgesUpTo(value);
    return index % 2 === 1 ? this.edges[index]! : value;
  }

  /** The lowest number from `value` on that is in the set, or Infinity. */
  nextPresent(value: number): number {
    const index = this.edgesUpTo(value);
    return index % 2 === 1 ? value : (this.edges[index] ?? Infinity);
  }

  countBelow(end: number): number {
    let count = 0;
    for (let index = 0; index < this.edges.length && this.edges[index]! < end; index += 2) {
      count += Math.min(this.edges[index + 1]!, end) - this.edges[index]!;
    }
    return count;
  }

  /** How many numbers of `range` are not in the set. */
  countOutside(range: Range): number {
    let count = range.end - range.start;
    for (const { start, end } of this.touching(range)) count -= Math.min(end, range.end) - Math.max(start, range.start);
    return count;
  }

  /** The ranges that overlap `range` or border on it. */
  touching({ start, end }: Range): Range[] {
    const { edges } = this;
    const found: Range[] = [];
    for (let index = this.edgesUpTo(start - 1) & ~1; index < edges.length && edges[index]! <= end; index += 2) {
      found.push({ start: edges[index]!, end: edges[index + 1]! });
    }
    return found;
  }

  /** The range that `range` would become part of, if it were added. */
  joined(range: Range): Range {
    const touching = this.touching(range);
    return {
      start: Math.min(range.start, touching[0]?.start ?? Infinity),
      end: Math.max(range.end, touching.at(-1)?.end ?? 0),
    };
  }

  add(start: number, end: number): void {
    const last = this.edges.length - 1;
    if (last > 0 && this.edges[last] === start && end > start) this.edges[last] = end;
    else this.assign(start, end, 0);
  }

  remove(start: number, end: number): void {
    this.assign(start, end, 1);
  }

  addPairs(pairs: readonly number[]): void {
    for (let index = 0; index < pairs.length; index += 2) this.add(pairs[index]!, pairs[index + 1]!);
  }

  removePairs(pairs: readonly number[]): void {
    for (let index = 0; index < pairs.length; index += 2) this.remove(pairs[index]!, pairs[index + 1]!);
  }

  /** Drops the edges within [start, end], and puts one at either end where the outside has parity `opposite`. */
  private assign(start: number, end: number, opposite: 0 | 1): void {
    if (end <= start) return;
    const before = this.edgesUpTo(start - 1);
    const through = this.edgesUpTo(end);
    const added: number[] = [];
    if (before % 2 === opposite) added.push(start);
    if (through % 2 === opposite) added.push(end);
    this.edges.splice(before, through - before, ...added);
  }

  /** How many edges are at or below `value`. An odd count means that it is inside a range. */
  private edgesUpTo(value: number): number {
    let low = 0;
    let high = this.edges.length;
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (this.edges[middle]! <= value) low = middle + 1;
      else high = middle;
    }
    return low;
  }
}
