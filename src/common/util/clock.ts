export interface Timer {
  cancel(): void;
}

/** Time is handed in, so that tests can step it, skew it and replay it. */
export interface Clock {
  /** Never steps. For deadlines that live in memory. */
  monotonicMs(): number;
  /** Milliseconds since 1970. May step either way. For times that are stored or shown. */
  wallMs(): number;
  /** Runs `action` once, after `delayMs` of monotonic time. A delay of 0 means "once pending I/O has been handled". */
  after(delayMs: number, action: () => void): Timer;
}

/** Node fires a longer timeout at once. */
const TIMEOUT_MS_MAX = 2 ** 31 - 1;

export const systemClock: Clock = {
  monotonicMs: (): number => performance.now(),
  wallMs: (): number => Date.now(),
  after(delayMs: number, action: () => void): Timer {
    if (delayMs <= 0) {
      const immediate = setImmediate(action);
      return { cancel: (): void => clearImmediate(immediate) };
    }
    let timeout: NodeJS.Timeout;
    const wait = (leftMs: number): void => {
      timeout =
        leftMs > TIMEOUT_MS_MAX
          ? setTimeout(() => wait(leftMs - TIMEOUT_MS_MAX), TIMEOUT_MS_MAX)
          : setTimeout(action, Math.ceil(leftMs));
    };
    wait(delayMs);
    return { cancel: (): void => clearTimeout(timeout) };
  },
};

export function sleep(clock: Clock, delayMs: number): Promise<void> {
  return new Promise((resolve) => clock.after(delayMs, resolve));
}

/** The result, or undefined if it takes longer. The work goes on. */
export function within<Result>(clock: Clock, limitMs: number, work: Promise<Result>): Promise<Result | undefined> {
  return new Promise((resolve, reject): void => {
    const timer = clock.after(limitMs, () => resolve(undefined));
    void work.then(resolve, reject).finally(() => timer.cancel());
  });
}
