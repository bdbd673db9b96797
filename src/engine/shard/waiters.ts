import { Fifo } from "../../common/util/fifo.js";
import type { GantryError } from "../../common/model/errors.js";

interface Waiter {
  readonly position: number;
  readonly promise: Promise<void>;
  readonly settle: (error?: GantryError) => void;
}

/** Calls that wait for the log to reach a position. Positions must come in rising order. */
export class Waiters {
  private readonly waiting: Fifo<Waiter> = new Fifo();

  at(position: number): Promise<void> {
    const last = this.waiting.at(this.waiting.size - 1);
    if (last?.position === position) return last.promise;
    let settle!: Waiter["settle"];
    const promise = new Promise<void>((resolve, reject) => {
      settle = (error?: GantryError): void => (error ? reject(error) : resolve());
    });
    // A caller may take a few ticks to start waiting.
    promise.catch(() => undefined);
    this.waiting.push({ position, promise, settle });
    return promise;
  }

  reach(position: number): void {
    while ((this.waiting.at(0)?.position ?? Infinity) <= position) this.waiting.shift()!.settle();
  }

  fail(error: GantryError): void {
    while (this.waiting.size > 0) this.waiting.shift()!.settle(error);
  }
}
