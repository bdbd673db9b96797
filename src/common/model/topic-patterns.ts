/** The topics of one consumer: names, and patterns as in access rules. */
import { tooLarge } from "./at-limit.js";
import { GantryError, quote } from "./errors.js";
import { LIMITS } from "./limits.js";
import { checkName, isName } from "./names.js";

export function isPattern(text: string): boolean {
  return text.includes("*");
}

export class TopicPatterns {
  readonly names: ReadonlySet<string>;
  /** Each pattern without its "*". */
  readonly prefixes: readonly string[];

  /** Throws unless each is a name or a pattern. */
  constructor(list: readonly string[]) {
    const patterns = list.filter(isPattern);
    const hint = "Use patterns that cover more, or several consumers.";
    if (list.length > LIMITS.topicsPerPull) throw tooLarge("topics", list.length, LIMITS.topicsPerPull, "names", hint);
    if (patterns.length > LIMITS.patternsPerPull)
      throw tooLarge("topics", patterns.length, LIMITS.patternsPerPull, "patterns", hint);
    this.names = new Set(list.filter((text) => !isPattern(text)));
    for (const name of this.names) checkName("topic", name);
    this.prefixes = patterns.map((pattern: string): string => {
      const prefix = pattern.slice(0, -1);
      if (prefix === "" || isName(prefix)) return prefix;
      throw new GantryError("INVALID_ARGUMENT", `${quote(pattern)} is not a pattern of topics.`, {
        hint: 'Write the start of their names and one "*" at the end, such as "orders.*".',
        field: "topic",
      });
    });
  }

  matches(name: string): boolean {
    return this.names.has(name) || this.prefixes.some((prefix) => name.startsWith(prefix));
  }
}
