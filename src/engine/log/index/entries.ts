/**
 * An entry is eight u32 words: the term (2), the rank's 96 bits (3), the position (2) and the record's size (1).
 * The more significant word comes first, so entries sort by comparing words in turn.
 */
import type { IndexEntry, RecordRef } from "../log-store.js";

export const ENTRY_WORDS = 8;
export const ENTRY_BYTES: number = ENTRY_WORDS * 4;
/** The words of term and rank. */
export const KEY_WORDS = 5;
const ORDER_WORDS = 7;
const KINDS = 16;
const HASH_BITS = 28;
const HASHES = 1 << HASH_BITS;

export function putKey(words: Uint32Array, at: number, high: number, low: number, major: number, minor: number): void {
  words[at] = high;
  words[at + 1] = low;
  words[at + 2] = major / 2 ** 16;
  words[at + 3] = (major << 16) | (minor / 2 ** 32);
  words[at + 4] = minor;
}

export function putEntry(
  words: Uint32Array,
  at: number,
  high: number,
  low: number,
  major: number,
  minor: number,
  ref: RecordRef,
): void {
  putKey(words, at, high, low, major, minor);
  words[at + 5] = ref.position / 2 ** 32;
  words[at + 6] = ref.position;
  words[at + 7] = ref.byteLength;
}

export function majorAt(words: Uint32Array, at: number): number {
  return words[at + 2]! * 2 ** 16 + (words[at + 3]! >>> 16);
}

export function positionAt(words: Uint32Array, at: number): number {
  return words[at + 5]! * 2 ** 32 + words[at + 6]!;
}

export function entryAt(words: Uint32Array, at: number): IndexEntry {
  return {
    major: majorAt(words, at),
    minor: (words[at + 3]! & 0xffff) * 2 ** 32 + words[at + 4]!,
    position: positionAt(words, at),
    byteLength: words[at + 7]!,
  };
}

/** Whether an entry is of the term that `key` starts with. */
export function hasTerm(words: Uint32Array, at: number, key: Uint32Array): boolean {
  return words[at] === key[0] && words[at + 1] === key[1];
}

export function precedes(a: Uint32Array, atA: number, b: Uint32Array, atB: number): boolean {
  for (let word = 0; word < ORDER_WORDS; word++) {
    const left = a[atA + word]!;
    const right = b[atB + word]!;
    if (left !== right) return left < right;
  }
  return false;
}

/** Written out, because V8 does not unroll loops. */
export function copyEntry(from: Uint32Array, atFrom: number, to: Uint32Array, atTo: number): void {
  to[atTo] = from[atFrom]!;
  to[atTo + 1] = from[atFrom + 1]!;
  to[atTo + 2] = from[atFrom + 2]!;
  to[atTo + 3] = from[atFrom + 3]!;
  to[atTo + 4] = from[atFrom + 4]!;
  to[atTo + 5] = from[atFrom + 5]!;
  to[atTo + 6] = from[atFrom + 6]!;
  to[atTo + 7] = from[atFrom + 7]!;
}

/** In the sorted words `[start, end)`: where the first entry at or after `key` is. */
export function lowerBound(words: Uint32Array, start: number, end: number, key: Uint32Array): number {
  let low = start / ENTRY_WORDS;
  for (let high = end / ENTRY_WORDS; low < high;) {
    const middle = (low + high) >>> 1;
    if (precedes(words, middle * ENTRY_WORDS, key, 0)) low = middle + 1;
    else high = middle;
  }
  return low * ENTRY_WORDS;
}

/** A term's top four bits. The rest is a hash. */
export function kindOf(high: number): number {
  return high >>> HASH_BITS;
}

/** Each kind has as many buckets as entries, and its hashes spread them evenly. So little is left to compare. */
function bucketOf(high: number, kindStarts: Int32Array): number {
  const start = kindStarts[kindOf(high)]!;
  const share = (high & (HASHES - 1)) / HASHES;
  return start + (((kindStarts[kindOf(high) + 1]! - start) * share) | 0);
}

/** Turns each count into the sum of the counts up to it. */
function accumulate(counts: Int32Array): void {
  for (let index = 1; index < counts.length; index++) counts[index]! += counts[index - 1]!;
}

/** A sorted copy of the entries that start at the words in `order`, which is used up. */
export function sortEntries(words: Uint32Array, order: Int32Array): Uint32Array {
  const count = order.length;
  const kindStarts = new Int32Array(KINDS + 1);
  for (let index = 0; index < count; index++) kindStarts[kindOf(words[order[index]!]!) + 1]!++;
  accumulate(kindStarts);
  const bucketEnds = new Int32Array(count + 1);
  for (let index = 0; index < count; index++) bucketEnds[bucketOf(words[order[index]!]!, kindStarts) + 1]!++;
  accumulate(bucketEnds);
  const bucketed = new Int32Array(count);
  for (let index = 0; index < count; index++) {
    const at = order[index]!;
    bucketed[bucketEnds[bucketOf(words[at]!, kindStarts)]!++] = at;
  }

  const sorted = new Uint32Array(count * ENTRY_WORDS);
  for (let start = 0; start < count;) {
    const end = bucketEnds[bucketOf(words[bucketed[start]!]!, kindStarts)]!;
    const bucket = mergeSort(words, bucketed, order, start, end);
    for (; start < end; start++) copyEntry(words, bucket[start]!, sorted, start * ENTRY_WORDS);
  }
  return sorted;
}

/** Sorts `from[first, end)`, and returns which of the two arrays holds the result. */
function mergeSort(words: Uint32Array, from: Int32Array, to: Int32Array, first: number, end: number): Int32Array {
  for (let width = 1; width < end - first; width *= 2) {
    for (let start = first; start < end; start += 2 * width) {
      mergeHalves(words, from, to, start, Math.min(start + width, end), Math.min(start + 2 * width, end));
    }
    const merged = to;
    to = from;
    from = merged;
  }
  return from;
}

function mergeHalves(
  words: Uint32Array,
  from: Int32Array,
  to: Int32Array,
  start: number,
  middle: number,
  end: number,
): void {
  let left = start;
  let right = middle;
  let out = start;
  const inOrder = right === end || !precedes(words, from[right]!, words, from[right - 1]!);
  while (!inOrder && left < middle && right < end) {
    to[out++] = precedes(words, from[right]!, words, from[left]!) ? from[right++]! : from[left++]!;
  }
  while (left < middle) to[out++] = from[left++]!;
  while (right < end) to[out++] = from[right++]!;
}
