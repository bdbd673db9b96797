/** A set of whole numbers from 0, kept as sorted, disjoint, half-open ranges. */
import type { Range } from "./ranges.js";

const NO_EDGES: number[] = [];

export class RangeSet {
  /** One past the highest number, or 0. Most calls concern only this, and then need not touch the array. */
  private top: number = 0;
  /** Undefined until it is needed: most of the sets of 10,000 queues stay empty. */
  private stored: number[] | undefined;

  get isEmpty(): boolean {
    return this.top === 0;
  }

  /** One past the highest number, or 0. */
  get end(): number {
    return this.top;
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
    return value < this.top && this.edgesUpTo(value) % 2 === 1;
  }

  /** The lowest number from `value` on that is not in the set. */
  nextAbsent(value: number): number {
    if (value >= this.top) return value;
    const index = this.edgesUpTo(value);
    return index % 2 === 1 ? this.edges[index]! : value;
  }

  /** The lowest number from `value` on that is in the set, or Infinity. */
  nextPresent(value: number): number {
    if (value >= this.top) return Infinity;
    const index = this.edgesUpTo(value);
    return index % 2 === 1 ? value : (this.edges[index] ?? Infinity);
  }

  countBelow(end: number): number {
    const { edges } = this;
    let count = 0;
    for (let index = 0; index < edges.length && edges[index]! < end; index += 2) {
      count += Math.min(edges[index + 1]!, end) - edges[index]!;
    }
    return count;
  }

  /** How many numbers of `range` are not in the set. */
  countOutside({ start, end }: Range): number {
    const { edges } = this;
    let count = end - start;
    for (let index = this.edgesUpTo(start) & ~1; index < edges.length && edges[index]! < end; index += 2) {
      count -= Math.min(edges[index + 1]!, end) - Math.max(edges[index]!, start);
    }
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
    if (start > 0 && start === this.top && end > start) this.top = end;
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

  /** start, end, start, end, … */
  private get edges(): readonly number[] {
    const { stored = NO_EDGES, top } = this;
    if (top > 0) stored[stored.length - 1] = top;
    return stored;
  }

  /** Drops the edges within [start, end], and puts one at either end where the outside has parity `opposite`. */
  private assign(start: number, end: number, opposite: 0 | 1): void {
    if (end <= start) return;
    const before = this.edgesUpTo(start - 1);
    const through = this.edgesUpTo(end);
    const added: number[] = [];
    if (before % 2 === opposite) added.push(start);
    if (through % 2 === opposite) added.push(end);
    if (this.stored) this.stored.splice(before, through - before, ...added);
    else this.stored = added.slice();
    this.top = this.stored.at(-1) ?? 0;
  }

  /** How many edges are at or below `value`. An odd count means that it is inside a range. */
  private edgesUpTo(value: number): number {
    const { edges } = this;
    let low = 0;
    let high = edges.length;
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (edges[middle]! <= value) low = middle + 1;
      else high = middle;
    }
    return low;
  }
}
