/** A Bloom filter over terms, in the part of a leaf parent that its entries leave free. */
import { ENTRY_WORDS } from "./entries.js";
import { CONTENT_WORDS, LEAF_PARENT_ENTRIES } from "./index-file-format.js";

const FIRST_WORD = LEAF_PARENT_ENTRIES * ENTRY_WORDS;
/** At least eight for each term, which lets about one absent term in fifty through. */
const BITS = (CONTENT_WORDS - FIRST_WORD) * 32;
const PROBES = 5;
const MULTIPLIER = 0x9e3779b1;

function hashTerm(words: Uint32Array, at: number): number {
  return Math.imul(words[at]!, MULTIPLIER) ^ words[at + 1]!;
}

export function rehash(hash: number): number {
  return Math.imul(hash ^ (hash >>> 15), MULTIPLIER);
}

function bitOf(hash: number): number {
  return ((hash >>> 16) * BITS) >>> 16;
}

/** Adds the term of the entry at `words[at]`. */
export function addTerm(leafParent: Uint32Array, words: Uint32Array, at: number): void {
  for (let probe = 0, hash = hashTerm(words, at); probe < PROBES; probe++) {
    const bit = bitOf((hash = rehash(hash)));
    leafParent[FIRST_WORD + (bit >>> 5)]! |= 1 << bit;
  }
}

/** False only if no leaf below `leafParent` has the term that `key` starts with. */
export function mayHaveTerm(leafParent: Uint32Array, key: Uint32Array): boolean {
  for (let probe = 0, hash = hashTerm(key, 0); probe < PROBES; probe++) {
    const bit = bitOf((hash = rehash(hash)));
    if ((leafParent[FIRST_WORD + (bit >>> 5)]! & (1 << bit)) === 0) return false;
  }
  return true;
}
