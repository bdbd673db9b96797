/** A principal's rights, as far as a shard must judge them itself: only it knows whose a transaction is. */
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
