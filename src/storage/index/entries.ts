import type { IndexEntry, RecordRef } from "../log-store.js";

/**
 * An entry is eight u32 words: the term (2), the rank's 96 bits (3), the position (2) and the record's size (1).
 * The more significant word comes first, so entries sort by comparing words in turn.
 */
export const ENTRY_WORDS = 8;
export const ENTRY_BYTES: number = ENTRY_WORDS * 4;
/** The words of term and rank. */
export const KEY_WORDS = 5;
const ORDER_WORDS = 7;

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

function majorAt(words: Uint32Array, at: number): number {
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

export function copyEntry(from: Uint32Array, atFrom: number, to: Uint32Array, atTo: number): void {
  for (let word = 0; word < ENTRY_WORDS; word++) to[atTo + word] = from[atFrom + word]!;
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

/** A sorted copy of the entries that start at the words in `order`, which is used up. */
export function sortEntries(words: Uint32Array, order: Int32Array): Uint32Array {
  const count = order.length;
  let from: Int32Array = order;
  let to: Int32Array = new Int32Array(count);
  for (let width = 1; width < count; width *= 2) {
    for (let start = 0; start < count; start += 2 * width) {
      mergeHalves(words, from, to, start, Math.min(start + width, count), Math.min(start + 2 * width, count));
    }
    [from, to] = [to, from];
  }
  const sorted = new Uint32Array(count * ENTRY_WORDS);
  for (let index = 0; index < count; index++) copyEntry(words, from[index]!, sorted, index * ENTRY_WORDS);
  return sorted;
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
  while (left < middle && right < end) {
    to[out++] = precedes(words, from[right]!, words, from[left]!) ? from[right++]! : from[left++]!;
  }
  while (left < middle) to[out++] = from[left++]!;
  while (right < end) to[out++] = from[right++]!;
}
