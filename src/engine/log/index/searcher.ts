/**
 * Searches many sources as one. Ranks need not rise with position, so any source may hold the next entry. But sources
 * never change: for recently searched terms it remembers up to which serial they had nothing past a rank. A reader at
 * the end of a term therefore touches only what is new.
 */
import { type IndexEntry, type Rank, RANK_MAX, type Term } from "../log-store.js";
import type { RangeSet } from "../../../common/util/range-set.js";
import { type Cursor, MergedCursors, type EntrySource } from "./cursor.js";
import { ENTRY_WORDS, entryAt, hasTerm, KEY_WORDS, precedes, putKey } from "./entries.js";

const SLOT_BITS = 13;

/** The least possible entry of a term at or after a rank. Undefined if no rank is that high. */
export function searchKey(term: Term, from: Rank): Uint32Array | undefined {
  const [major, minor] = from.minor > RANK_MAX ? [from.major + 1, 0] : [from.major, Math.max(0, from.minor)];
  if (major > RANK_MAX) return undefined;
  const key = new Uint32Array(ENTRY_WORDS);
  if (major < 0) putKey(key, 0, term.high, term.low, 0, 0);
  else putKey(key, 0, term.high, term.low, major, minor);
  return key;
}

export interface Query {
  readonly key: Uint32Array;
  readonly limit: number;
  readonly throughMajor: number;
}

export class Searcher {
  private readonly exhaustedKeys: Uint32Array = new Uint32Array(2 ** SLOT_BITS * ENTRY_WORDS);
  private readonly exhaustedSerials: Float64Array = new Float64Array(2 ** SLOT_BITS);

  constructor(private readonly removed: RangeSet) {}

  /** `sources` and `unsorted` must be all there is, with no serial above `lastSerial`. */
  async search(
    { key, limit, throughMajor }: Query,
    sources: readonly EntrySource[],
    unsorted: Cursor | undefined,
    lastSerial: number,
  ): Promise<IndexEntry[]> {
    const slot = Math.imul(key[0]! ^ Math.imul(key[1]!, 0x85ebca6b), 0x9e3779b1) >>> (32 - SLOT_BITS);
    const at = slot * ENTRY_WORDS;
    const known = hasTerm(this.exhaustedKeys, at, key) && !precedes(key, 0, this.exhaustedKeys, at);
    const skipThrough = known ? this.exhaustedSerials[slot]! : 0;
    const searched = sources.filter((source: EntrySource): boolean => source.serial > skipThrough);
    const seeks = searched.map((source: EntrySource): Cursor | Promise<Cursor> => seekSafely(source, key));
    const reads: Promise<unknown>[] = [];
    seeks.forEach((seek: Cursor | Promise<Cursor>, index: number): void => {
      if (seek instanceof Promise) reads.push(seek.then((cursor: Cursor): Cursor => (seeks[index] = cursor)));
    });
    if (reads.length > 0) await Promise.all(reads);

    const cursors = unsorted ? [unsorted] : [];
    let exhaustedSerial = lastSerial;
    for (let index = 0; index < seeks.length; index++) {
      const cursor = seeks[index] as Cursor;
      if (cursor.at >= cursor.end || !hasTerm(cursor.words, cursor.at, key)) continue;
      cursors.push(cursor);
      exhaustedSerial = Math.min(exhaustedSerial, searched[index]!.serial - 1);
    }
    if (exhaustedSerial > skipThrough) {
      this.exhaustedKeys.set(key.subarray(0, KEY_WORDS), at);
      this.exhaustedSerials[slot] = exhaustedSerial;
    }

    const entries: IndexEntry[] = [];
    const merged = new MergedCursors(cursors);
    for (let cursor = merged.first; cursor && hasTerm(cursor.words, cursor.at, key); cursor = merged.first) {
      const entry = entryAt(cursor.words, cursor.at);
      if (entry.major > throughMajor) break;
      const last = entries.length >= limit ? entries.at(-1)! : undefined;
      if (last && (entry.major !== last.major || entry.minor !== last.minor)) break;
      if (!this.removed.has(entry.position)) entries.push(entry);
      const waiting = merged.advance();
      if (waiting) await waiting;
    }
    return entries;
  }
}

/** Turns a throw into a rejection. Otherwise the seeks started before it could reject unhandled. */
function seekSafely(source: EntrySource, key: Uint32Array): Cursor | Promise<Cursor> {
  try {
    return source.seek(key);
  } catch (caught) {
    return Promise.reject(caught instanceof Error ? caught : new Error(String(caught)));
  }
}
