import type { GantryError } from "../model/errors.js";
import type { Receipt } from "./types.js";
import { type Deferred, deferred } from "./waiting.js";

/** About what a pending send costs beside its bytes: this object, its promise and their closures. */
const OVERHEAD_BYTES = 256;
const SLAB_BYTES = { min: 4 * 1024, max: 256 * 1024 };
const NO_BYTES = Buffer.alloc(0);

/** Hands out room for encoded messages, side by side so that a frame is a few long copies. */
export class Arena {
  slab: Buffer = NO_BYTES;
  private used: number = 0;

  /** Returns a position in `slab`. */
  reserve(bytes: number): number {
    if (this.used + bytes > this.slab.length) {
      const grown = Math.min(SLAB_BYTES.max, Math.max(SLAB_BYTES.min, 2 * this.slab.length));
      this.slab = Buffer.allocUnsafeSlow(
        bytes > grown / 4 && grown === SLAB_BYTES.max ? bytes : Math.max(bytes, grown),
      );
      this.used = 0;
    }
    this.used += bytes;
    return this.used - bytes;
  }
}

/** The sends made between two calls of `flush`. */
interface Cohort {
  pending: number;
  done: Deferred<void> | undefined;
}

/** One `send` call, from the call to its result. */
export class PendingSend {
  /** The encoded entry is `bytes[start, end)`. */
  bytes: Buffer = NO_BYTES;
  start: number = 0;
  end: number = 0;
  orderKey: string = "";
  keyHash: number = -1;
  queue: number = -1;
  deadlineMs: number = Infinity;
  signal: AbortSignal | undefined = undefined;
  /** The broker's reason, while the route is checked for being the cause. */
  refusal: GantryError | undefined = undefined;
  settled: boolean = false;
  readonly cohort: Cohort;
  readonly resolve: (receipt: Receipt) => void;
  readonly reject: (error: GantryError) => void;

  constructor(cohort: Cohort, resolve: (receipt: Receipt) => void, reject: (error: GantryError) => void) {
    this.cohort = cohort;
    this.resolve = resolve;
    this.reject = reject;
  }
}

export function isPending(send: PendingSend): boolean {
  return !send.settled;
}

/** Counts one producer's pending sends: their memory, their signals, and who waits for them. */
export class SendLedger {
  pendingBytes: number = 0;
  cohort: Cohort = { pending: 0, done: undefined };
  private readonly bufferBytes: number;
  private readonly onAbort: () => void;
  /** One listener serves all the sends that share a signal. */
  private readonly signals: Map<AbortSignal, number> = new Map();
  private room: Deferred<void> | undefined;
  private flushed: Promise<void> = Promise.resolve();

  constructor(bufferBytes: number, onAbort: () => void) {
    this.bufferBytes = bufferBytes;
    this.onAbort = onAbort;
  }

  open(send: PendingSend): void {
    this.pendingBytes += send.end - send.start + OVERHEAD_BYTES;
    send.cohort.pending++;
    if (!send.signal) return;
    const count = this.signals.get(send.signal) ?? 0;
    if (count === 0) send.signal.addEventListener("abort", this.onAbort);
    this.signals.set(send.signal, count + 1);
  }

  succeed(send: PendingSend, receipt: Receipt): void {
    if (send.settled) return;
    send.resolve(receipt);
    this.settle(send);
  }

  fail(send: PendingSend, error: GantryError): void {
    if (send.settled) return;
    send.reject(error);
    this.settle(send);
  }

  waitForRoom(): Promise<void> {
    if (this.pendingBytes < this.bufferBytes) return Promise.resolve();
    return (this.room ??= deferred()).promise;
  }

  flush(): Promise<void> {
    if (this.cohort.pending > 0) {
      const { promise } = (this.cohort.done = deferred());
      this.flushed = this.flushed.then((): Promise<void> => promise);
      this.cohort = { pending: 0, done: undefined };
    }
    return this.flushed;
  }

  private settle(send: PendingSend): void {
    send.settled = true;
    this.pendingBytes -= send.end - send.start + OVERHEAD_BYTES;
    if (--send.cohort.pending === 0) send.cohort.done?.resolve();
    if (this.room && this.pendingBytes < this.bufferBytes) {
      this.room.resolve();
      this.room = undefined;
    }
    if (!send.signal) return;
    const count = this.signals.get(send.signal)! - 1;
    if (count > 0) return void this.signals.set(send.signal, count);
    this.signals.delete(send.signal);
    send.signal.removeEventListener("abort", this.onAbort);
  }
}
