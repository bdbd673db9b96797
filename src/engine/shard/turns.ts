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
