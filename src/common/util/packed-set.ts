/** A growing set of whole numbers from 0. It keeps a bitmap for each partly filled block, and ranges of full ones. */
import { RangeSet } from "./range-set.js";

const BLOCK_BYTES = 512;
const BLOCK_NUMBERS = BLOCK_BYTES * 8;

/** What a RangeSet and a PackedSet both offer. */
export type NumberSet = Pick<
  RangeSet,
  "end" | "has" | "nextAbsent" | "nextPresent" | "countBelow" | "add" | "addPairs" | "toPairs"
>;

/** Stands for the numbers from `index` × 4,096 on, lowest bit first. */
export interface SavedBlock {
  readonly index: number;
  readonly bits: Uint8Array;
}

interface Block {
  readonly bits: Uint8Array;
  count: number;
}

function countBits(byte: number): number {
  let count = 0;
  for (let rest = byte; rest !== 0; rest &= rest - 1) count++;
  return count;
}

/** The first bit from `from` on that is set in `bits ^ flip`, or the block's size. */
function firstBit(bits: Uint8Array, from: number, flip: number): number {
  let mask = (0xff << (from & 7)) & 0xff;
  for (let at = from >> 3; at < BLOCK_BYTES; at++, mask = 0xff) {
    const byte = (bits[at]! ^ flip) & mask;
    if (byte !== 0) return at * 8 + 31 - Math.clz32(byte & -byte);
  }
  return BLOCK_NUMBERS;
}

function indexOf(value: number): number {
  return Math.floor(value / BLOCK_NUMBERS);
}

export class PackedSet implements NumberSet {
  /** One past the highest number, or 0. */
  end: number = 0;
  /** The indexes of the blocks that have every number, and of those that have any. */
  private readonly full: RangeSet = new RangeSet();
  private readonly used: RangeSet = new RangeSet();
  private readonly partial: Map<number, Block> = new Map();

  /** The size of its bitmaps. */
  get bytes(): number {
    return this.partial.size * BLOCK_BYTES;
  }

  has(value: number): boolean {
    return this.nextAbsent(value) !== value;
  }

  nextAbsent(value: number): number {
    for (let next = value; ;) {
      if (next >= this.end) return next;
      const index = this.full.nextAbsent(indexOf(next));
      const base = index * BLOCK_NUMBERS;
      const block = this.partial.get(index);
      if (!block) return Math.max(next, base);
      next = base + firstBit(block.bits, Math.max(0, next - base), 0xff);
      if (next < base + BLOCK_NUMBERS) return next;
    }
  }

  nextPresent(value: number): number {
    for (let next = value; next < this.end;) {
      const index = this.used.nextPresent(indexOf(next));
      const base = index * BLOCK_NUMBERS;
      const block = this.partial.get(index);
      if (!block) return Math.max(next, base);
      next = base + firstBit(block.bits, Math.max(0, next - base), 0);
      if (next < base + BLOCK_NUMBERS) return next;
    }
    return Infinity;
  }

  countBelow(end: number): number {
    const limit = Math.min(end, this.end);
    const [last, rest] = [indexOf(limit), limit % BLOCK_NUMBERS];
    let count = this.full.countBelow(last) * BLOCK_NUMBERS + (this.full.has(last) ? rest : 0);
    for (const [index, block] of this.partial) if (index < last) count += block.count;
    const bits = this.partial.get(last)?.bits;
    for (let bit = 0; bits && bit < rest; bit += 8)
      count += countBits(bits[bit >> 3]! & (0xff >> Math.max(0, bit + 8 - rest)));
    return count;
  }

  add(start: number, end: number): void {
    if (end <= start) return;
    this.end = Math.max(this.end, end);
    for (let next = start; next < end;) {
      const index = this.full.nextAbsent(indexOf(next));
      const base = index * BLOCK_NUMBERS;
      if (base >= end) return;
      this.fill(index, Math.max(0, next - base), Math.min(BLOCK_NUMBERS, end - base));
      next = base + BLOCK_NUMBERS;
      // A queue's offsets may jump by billions, so whole blocks are not visited one by one.
      if (indexOf(end) > index + 1) next = this.fillWhole(index + 1, indexOf(end));
    }
  }

  addPairs(pairs: readonly number[]): void {
    for (let index = 0; index < pairs.length; index += 2) this.add(pairs[index]!, pairs[index + 1]!);
  }

  toPairs(): number[] {
    const pairs: number[] = [];
    for (let start = this.nextPresent(0); start < Infinity; start = this.nextPresent(pairs.at(-1)!))
      pairs.push(start, this.nextAbsent(start));
    return pairs;
  }

  /** A copy. To restore it, add the pairs and the blocks to an empty set. */
  save(): { pairs: number[]; blocks: SavedBlock[] } {
    const blocks = [...this.partial].map(([index, { bits }]) => ({ index, bits: bits.slice() }));
    return {
      pairs: this.full.toPairs().map((index) => index * BLOCK_NUMBERS),
      blocks: blocks.sort((a, b) => a.index - b.index),
    };
  }

  addBlock({ index, bits }: SavedBlock): void {
    const base = index * BLOCK_NUMBERS;
    for (let start = firstBit(bits, 0, 0); start < BLOCK_NUMBERS;) {
      const end = firstBit(bits, start, 0xff);
      this.add(base + start, base + end);
      start = firstBit(bits, end, 0);
    }
  }

  /** Sets the bits `[from, until)` of a block that is not full. */
  private fill(index: number, from: number, until: number): void {
    let block = this.partial.get(index);
    if (!block) {
      this.partial.set(index, (block = { bits: new Uint8Array(BLOCK_BYTES), count: 0 }));
      this.used.add(index, index + 1);
    }
    const { bits } = block;
    for (let at = from >> 3; at * 8 < until; at++) {
      const added = (0xff << Math.max(0, from - at * 8)) & (0xff >> Math.max(0, at * 8 + 8 - until)) & ~bits[at]!;
      bits[at]! |= added;
      block.count += countBits(added);
    }
    if (block.count < BLOCK_NUMBERS) return;
    this.partial.delete(index);
    this.full.add(index, index + 1);
  }

  /** Fills the blocks `[from, until)`, and returns the number after them. */
  private fillWhole(from: number, until: number): number {
    for (let index = this.full.nextAbsent(from); index < until; index = this.full.nextAbsent(index + 1)) {
      index = this.used.nextPresent(index);
      if (index < until) this.partial.delete(index);
    }
    this.full.add(from, until);
    this.used.add(from, until);
    return until * BLOCK_NUMBERS;
  }
}
