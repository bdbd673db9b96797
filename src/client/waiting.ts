import { systemClock } from "../common/util/clock.js";

export interface Deferred<Value> {
  readonly promise: Promise<Value>;
  resolve(value: Value): void;
  reject(error: unknown): void;
}

export function ignore(): void {}

/** A promise that nobody has to await: its rejection is never reported as unhandled. */
export function deferred<Value = void>(): Deferred<Value> {
  let resolve!: Deferred<Value>["resolve"];
  let reject!: Deferred<Value>["reject"];
  const promise = new Promise<Value>((onValue: typeof resolve, onError: typeof reject): void => {
    resolve = onValue;
    reject = onError;
  });
  promise.catch(ignore);
  return { promise, resolve, reject };
}

/** Resolves when `work` settles, the time is up or a signal aborts, whichever is first. True if it was the work. */
export function within(
  work: Promise<unknown> | undefined,
  timeoutMs: number,
  ...signals: (AbortSignal | undefined)[]
): Promise<boolean> {
  return new Promise((resolve: (done: boolean) => void): void => {
    const finish = (done: boolean): void => {
      timer.cancel();
      for (const signal of signals) signal?.removeEventListener("abort", giveUp);
      resolve(done);
    };
    const giveUp = (): void => finish(false);
    const succeed = (): void => finish(true);
    const timer = systemClock.after(timeoutMs, giveUp);
    for (const signal of signals) signal?.addEventListener("abort", giveUp);
    if (signals.some((signal: AbortSignal | undefined) => signal?.aborted)) giveUp();
    work?.then(succeed, succeed);
  });
}
