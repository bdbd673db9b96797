/** One setting in which a request and an existing topic or group disagree, with both values as text. */
export interface Difference {
  readonly field: string;
  readonly existing: string;
  readonly asked: string;
}

/** Nothing if the request leaves the setting out (`asked` is undefined) or agrees. */
export function differ<Value>(
  field: string,
  existing: Value,
  asked: Value | undefined,
  show: (value: Value) => string = String,
  same: (a: Value, b: Value) => boolean = Object.is,
): Difference[] {
  return asked === undefined || same(existing, asked) ? [] : [{ field, existing: show(existing), asked: show(asked) }];
}

export function describeDifferences(differences: readonly Difference[]): string {
  return differences
    .map(({ field, existing, asked }: Difference) => `${field} is ${existing}, not ${asked}`)
    .join("; ");
}
