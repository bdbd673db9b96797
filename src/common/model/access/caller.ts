/** The part of a principal's rights that a shard checks itself, because only the shard knows who owns a transaction. */
export interface Caller {
  readonly name: string;
  /** Patterns of the topics on which it may settle its own transactions, and on which it may settle anyone's. */
  readonly sendTopics: string[];
  readonly adminTopics: string[];
}

/** A pattern is a name, or a prefix followed by "*". */
export function matchesPattern(pattern: string, name: string): boolean {
  return pattern.endsWith("*") ? name.startsWith(pattern.slice(0, -1)) : pattern === name;
}
