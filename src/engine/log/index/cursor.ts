import { ENTRY_WORDS, precedes } from "./entries.js";

/** A place in sorted entries. The current one is at `words[at]`; with `at` at `end`, there are no more. */
export class Cursor {
  constructor(
    public words: Uint32Array,
    public at: number,
    public end: number,
  ) {}

  /** Called at `end`: moves to further entries, if there are any. Returns a promise only if it needs the disk. */
  refill(): Promise<void> | undefined {
    return undefined;
  }
}

/** Sorted entries that never change. */
export interface EntrySource {
  /** Higher for entries that were indexed later. A merged source takes the highest of its parts. */
  readonly serial: number;
  /**
   * A cursor at the first entry at or after `key`. It may be empty if that entry is of another term. Returns a promise
   * only if it needs the disk.
   */
  seek(key: Uint32Array): Cursor | Promise<Cursor>;
}

/** The first bits of the current entry, which decide most comparisons. */
function prefixOf({ words, at }: Cursor): number {
  return words[at]! >>> 2;
}

function isBefore(a: Cursor, b: Cursor): boolean {
  return precedes(a.words, a.at, b.words, b.at);
}

/** Walks several cursors as one sorted sequence. */
export class MergedCursors {
  /** A binary heap. */
  private readonly heap: Cursor[];
  /** The `prefixOf` each cursor in the heap. */
  private readonly prefixes: number[];

  constructor(cursors: readonly Cursor[]) {
    this.heap = cursors.filter((cursor: Cursor): boolean => cursor.at < cursor.end);
    this.prefixes = this.heap.map(prefixOf);
    for (let index = (this.heap.length >> 1) - 1; index >= 0; index--) this.sink(index);
  }

  /** The cursor with the least entry. */
  get first(): Cursor | undefined {
    return this.heap[0];
  }

  /** Steps past the least entry. Returns a promise only if it needs the disk. */
  advance(): Promise<void> | undefined {
    const cursor = this.heap[0]!;
    cursor.at += ENTRY_WORDS;
    const refilling = cursor.at < cursor.end ? undefined : cursor.refill();
    if (refilling) return refilling.then((): void => this.reorder());
    this.reorder();
    return undefined;
  }

  private reorder(): void {
    const { heap } = this;
    if (heap[0]!.at >= heap[0]!.end) {
      const last = heap.pop()!;
      if (heap.length === 0) return;
      heap[0] = last;
    }
    this.sink(0);
  }

  private sink(index: number): void {
    const { heap, prefixes } = this;
    const cursor = heap[index]!;
    const prefix = prefixOf(cursor);
    for (let child = 2 * index + 1; child < heap.length; child = 2 * index + 1) {
      if (child + 1 < heap.length) {
        const difference = prefixes[child + 1]! - prefixes[child]!;
        // Terms are hashes, so a branch on which is less would be mispredicted half of the time.
        child += difference === 0 ? Number(isBefore(heap[child + 1]!, heap[child]!)) : difference >>> 31;
      }
      if (prefixes[child]! > prefix || (prefixes[child] === prefix && !isBefore(heap[child]!, cursor))) break;
      heap[index] = heap[child]!;
      prefixes[index] = prefixes[child]!;
      index = child;
    }
    heap[index] = cursor;
    prefixes[index] = prefix;
  }
}
