export interface ErrorTally {
  readonly error: string;
  readonly count: bigint;
}

const ERRORS_MAX = 100;

/** Adds up the counts of each error, and keeps the commonest. */
export function commonestErrors(counts: readonly ErrorTally[]): ErrorTally[] {
  const byError = new Map<string, bigint>();
  for (const { error, count } of counts) byError.set(error, (byError.get(error) ?? 0n) + count);
  return [...byError]
    .map(([error, count]): ErrorTally => ({ error, count }))
    .sort((a, b) => Number(b.count - a.count))
    .slice(0, ERRORS_MAX);
}
