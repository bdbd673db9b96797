/**
 * The source text of each member of a JSON object that is known to be valid, repeats included. JSON.parse alone would
 * round long numbers and keep only the last of two members with one name.
 */
export function jsonMembers(object: string): [name: string, source: string][] {
  const members: [string, string][] = [];
  let depth = 0;
  let name: string | undefined;
  let valueStart = 0;
  for (let at = 0; at < object.length; at++) {
    const character = object[at];
    if (character === '"') {
      const end = closingQuote(object, at);
      if (name === undefined) name = parseString(object.slice(at, end + 1));
      at = end;
    } else if (character === "{" || character === "[") {
      depth++;
    } else if (depth > 1) {
      if (character === "}" || character === "]") depth--;
    } else if (character === ":") {
      valueStart = at + 1;
    } else if ((character === "," || character === "}") && name !== undefined) {
      members.push([name, object.slice(valueStart, at).trim()]);
      name = undefined;
    }
  }
  return members;
}

/** The value of a valid JSON string, given with its quotes. */
export function parseString(source: string): string {
  return source.includes("\\") ? (JSON.parse(source) as string) : source.slice(1, -1);
}

function closingQuote(text: string, opening: number): number {
  for (let at = text.indexOf('"', opening + 1); ; at = text.indexOf('"', at + 1)) {
    let backslashes = 0;
    while (text[at - 1 - backslashes] === "\\") backslashes++;
    if (backslashes % 2 === 0) return at;
  }
}
