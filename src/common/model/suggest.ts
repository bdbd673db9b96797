/** Matches a name that a person typed against the known names. */
import { distance } from "fastest-levenshtein";

const NAME_CHARACTERS_MAX = 100;

export function foldName(name: string): string {
  return name.toLowerCase().replace(/[\s_-]/g, "");
}

/** The known name that differs only in letter case and separators: `segment-size` is `segmentSize`. */
export function matchName<Name extends string>(typed: string, known: readonly Name[]): Name | undefined {
  const folded = foldName(typed);
  return known.find((name) => foldName(name) === folded);
}

/** The closest known name, if a typing mistake explains the difference. */
export function nearName<Name extends string>(typed: string, known: readonly Name[]): Name | undefined {
  const folded = foldName(typed.slice(0, NAME_CHARACTERS_MAX));
  return known
    .map((name) => ({ name, edits: distance(folded, foldName(name)) }))
    .filter(({ name, edits }) => edits <= Math.max(2, name.length / 3))
    .sort((a, b) => a.edits - b.edits)[0]?.name;
}

/** A sentence that leads from a wrong name to the right one. */
export function suggestName(typed: string, known: readonly string[]): string {
  const folded = foldName(typed);
  const overlaps = (name: string): boolean => folded.startsWith(foldName(name)) || foldName(name).startsWith(folded);
  const guess = nearName(typed, known) ?? (folded.length >= 3 ? known.find(overlaps) : undefined);
  return guess ? `Did you mean "${guess}"?` : `Use one of: ${known.join(", ")}.`;
}
