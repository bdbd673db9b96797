/** Runs tasks one at a time, in the order given. */
export class Serial {
  private last: Promise<unknown> = Promise.resolve();

  run<T>(task: () => Promise<T>): Promise<T> {
    const result = this.last.then(task);
    this.last = result.catch((): void => undefined);
    return result;
  }

  /** Resolves once the tasks given so far have ended. */
  idle(): Promise<void> {
    return this.run((): Promise<void> => Promise.resolve());
  }
}
