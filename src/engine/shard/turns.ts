/** Runs steps one at a time, in the order of the calls. A step that need not wait runs at once. */
export class Turns {
  private last: Promise<unknown> | undefined;

  run<Result>(step: () => Result | Promise<Result>): Result | Promise<Result> {
    const result = this.last ? this.last.then(step) : step();
    if (!(result instanceof Promise)) return result;
    const done = (): void => {
      if (this.last === last) this.last = undefined;
    };
    const last: Promise<void> = result.then(done, done);
    this.last = last;
    return result;
  }
}

/** Like `Turns`, but a step waits only for the earlier steps that have one of its keys. */
export class KeyedTurns {
  private readonly lasts: Map<string, Promise<void>> = new Map();

  /** `keysOf` is not called while no step is waiting. */
  run<Result>(keysOf: () => readonly string[], step: () => Result | Promise<Result>): Result | Promise<Result> {
    const { lasts } = this;
    const known = lasts.size > 0 ? keysOf() : undefined;
    const earlier = known?.flatMap((key: string) => lasts.get(key) ?? []);
    const result = earlier?.length ? Promise.all(earlier).then(step) : step();
    if (!(result instanceof Promise)) return result;
    const keys = known ?? keysOf();
    const done = (): void => {
      for (const key of keys) if (lasts.get(key) === last) lasts.delete(key);
    };
    const last: Promise<void> = result.then(done, done);
    for (const key of keys) lasts.set(key, last);
    return result;
  }
}
