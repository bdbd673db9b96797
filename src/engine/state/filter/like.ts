/** Stands for `_` among the code points of a piece. */
const ANY = -1;
/** Up to this length the engine's own search is used: its worst case is the product of the two lengths. */
const NATIVE_SEARCH_CHARACTERS_MAX = 16;

type Piece = readonly number[];

/** The pieces between a pattern's `%` signs. */
export type LikePattern = readonly Piece[];

/** Returns where the first occurrence at or after `from` ends, or -1. */
type Search = (text: string, from: number) => number;

/** Undefined if `escape` is followed by anything but `%`, `_` or itself. */
export function parseLike(pattern: string, escape: string | undefined): LikePattern | undefined {
  let piece: number[] = [];
  const pieces = [piece];
  let escaped = false;
  for (const character of pattern) {
    if (escaped) {
      if (character !== "%" && character !== "_" && character !== escape) return undefined;
      piece.push(codePointOf(character));
      escaped = false;
    } else if (character === escape) escaped = true;
    else if (character === "%") pieces.push((piece = []));
    else piece.push(character === "_" ? ANY : codePointOf(character));
  }
  return escaped ? undefined : pieces;
}

/** Never backtracks: the ends are anchored, and each piece between them takes its first occurrence. */
export function compileLike(pattern: LikePattern): (text: string) => boolean {
  const first = pattern[0] ?? [];
  if (pattern.length === 1) return (text: string): boolean => matchAt(first, text, 0) === text.length;
  const last = pattern.at(-1) ?? [];
  const searches = pattern
    .slice(1, -1)
    .filter((piece: Piece): boolean => piece.length > 0)
    .map(compileSearch);
  return (text: string): boolean => {
    let index = matchAt(first, text, 0);
    for (const search of searches) if (index >= 0) index = search(text, index);
    if (index < 0) return false;
    const lastStart = stepBack(text, last.length);
    return lastStart >= index && matchAt(last, text, lastStart) === text.length;
  };
}

export function compileContains(needle: string): (text: string) => boolean {
  const search = compileSearch(Array.from(needle, codePointOf));
  return (text: string): boolean => search(text, 0) >= 0;
}

function codePointOf(character: string): number {
  return character.codePointAt(0) ?? 0;
}

function unitsOf(codePoint: number): number {
  return codePoint > 0xffff ? 2 : 1;
}

/** Where `piece` ends if it stands at `start`, or -1. */
function matchAt(piece: Piece, text: string, start: number): number {
  let index = start;
  for (const wanted of piece) {
    const found = text.codePointAt(index);
    if (found === undefined || (wanted !== ANY && wanted !== found)) return -1;
    index += unitsOf(found);
  }
  return index;
}

/** Where the last `count` code points begin. Negative if there are fewer. */
function stepBack(text: string, count: number): number {
  let index = text.length;
  for (let step = 0; step < count && index >= 0; step++) index -= unitsOf(text.codePointAt(index - 2) ?? 0);
  return index;
}

function compileSearch(piece: Piece): Search {
  if (piece.length > NATIVE_SEARCH_CHARACTERS_MAX || piece.includes(ANY)) return compileShiftAnd(piece);
  const needle = String.fromCodePoint(...piece);
  return (text: string, from: number): number => {
    const start = text.indexOf(needle, from);
    return start < 0 ? -1 : start + needle.length;
  };
}

/** The shift-and search: bit i of the state says that the last i + 1 code points match the start of the piece. */
function compileShiftAnd(piece: Piece): Search {
  const words = Math.ceil(piece.length / 32);
  const setBit = (mask: Int32Array, bit: number): void => {
    mask[bit >>> 5] = (mask[bit >>> 5] ?? 0) | (1 << (bit & 31));
  };
  const wildcards = new Int32Array(words);
  for (const [bit, codePoint] of piece.entries()) if (codePoint === ANY) setBit(wildcards, bit);
  const masks = new Map<number, Int32Array>();
  for (const [bit, codePoint] of piece.entries()) {
    const mask = masks.get(codePoint) ?? wildcards.slice();
    setBit(mask, bit);
    masks.set(codePoint, mask);
  }
  const wholePiece = 1 << ((piece.length - 1) & 31);
  const state = new Int32Array(words);
  return (text: string, from: number): number => {
    state.fill(0);
    for (let index = from; index < text.length;) {
      const codePoint = text.codePointAt(index) ?? 0;
      index += unitsOf(codePoint);
      const mask = masks.get(codePoint) ?? wildcards;
      let carry = 1;
      for (let word = 0; word < words; word++) {
        const bits = state[word] ?? 0;
        state[word] = ((bits << 1) | carry) & (mask[word] ?? 0);
        carry = bits >>> 31;
      }
      if ((state[words - 1] ?? 0) & wholePiece) return index;
    }
    return -1;
  };
}
