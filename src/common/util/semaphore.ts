/** Runs at most `width` tasks at a time, first come, first served. A task that need not wait starts within the call. */
export class Semaphore {
  private running: number = 0;
  private readonly waiting: (() => void)[] = [];

  constructor(private readonly width: number) {}

  async run<T>(task: () => Promise<T>): Promise<T> {
    if (this.running < this.width) this.running++;
    else await new Promise<void>((resolve: () => void): void => void this.waiting.push(resolve));
    try {
      return await task();
    } finally {
      const next = this.waiting.shift();
      if (next) next();
      else this.running--;
    }
  }

  /** With a width of 1: resolves once the tasks given so far have ended. */
  idle(): Promise<void> {
    return this.run((): Promise<void> => Promise.resolve());
  }
}
