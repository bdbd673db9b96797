// Matches a name that a person typed against the known ones.
import { distance } from "fastest-levenshtein";

const NAME_CHARACTERS_MAX = 100;

function fold(name: string): string {
  return name.toLowerCase().replace(/[\s_-]/g, "");
}

/** The known name that differs only in letter case and separators: `segment-size` is `segmentSize`. */
export function matchName<Name extends string>(typed: string, known: readonly Name[]): Name | undefined {
  const folded = fold(typed);
  return known.find((name) => fold(name) === folded);
}

/** The known name that is a slip of the hand away. */
export function nearName<Name extends string>(typed: string, known: readonly Name[]): Name | undefined {
  const folded = fold(typed.slice(0, NAME_CHARACTERS_MAX));
  return known
    .map((name) => ({ name, edits: distance(folded, fold(name)) }))
    .filter(({ name, edits }) => edits <= Math.max(2, name.length / 3))
    .sort((a, b) => a.edits - b.edits)[0]?.name;
}

/** A sentence that leads from a wrong name to the right one. */
export function suggestName(typed: string, known: readonly string[]): string {
  const folded = fold(typed);
  const overlaps = (name: string): boolean => folded.startsWith(fold(name)) || fold(name).startsWith(folded);
  const guess = nearName(typed, known) ?? (folded.length >= 3 ? known.find(overlaps) : undefined);
  return guess ? `Did you mean "${guess}"?` : `Use one of: ${known.join(", ")}.`;
}
