/**
 * The record of one unanswered send, and a producer's count of them. The count is what `flush`, `waitForRoom` and the
 * limit on buffered bytes are decided from.
 */
import type { GantryError } from "../../common/model/errors.js";
import { NO_SLAB, type Slab, SpareBuffers } from "./arena.js";
import type { SendTopic } from "./send-topic.js";
import type { Receipt } from "../types.js";
import { type Deferred, deferred } from "../waiting.js";

/** About what a pending send costs beside its bytes: this object, its promise and their closures. */
export const OVERHEAD_BYTES = 256;

/** The sends made between two calls of `flush`. */
interface Cohort {
  pending: number;
  done: Deferred<void> | undefined;
}

/** One message, from the call to its result. */
export class PendingSend {
  /** The encoded entry is `slab.bytes[start, end)`. */
  slab: Slab = NO_SLAB;
  start: number = 0;
  end: number = 0;
  orderKey: string = "";
  /** The broker may refuse it, and store the rest of its frame. */
  mayBeRefused: boolean = false;
  keyHash: number = -1;
  queue: number = -1;
  deadlineMs: number = 0;
  signal: AbortSignal | undefined = undefined;
  /** The broker's refusal, kept while the SDK checks whether a stale route caused it. */
  refusal: GantryError | undefined = undefined;
  settled: boolean = false;

  constructor(
    readonly topic: SendTopic,
    readonly cohort: Cohort,
    readonly resolve: (receipt: Receipt, place: number) => void,
    readonly reject: (error: GantryError, place: number) => void,
    /** Among the messages of its call. */
    readonly place: number,
  ) {}
}

export function isPending(send: PendingSend): boolean {
  return !send.settled;
}

/** Counts one producer's pending sends: their memory, their signals, and who waits for them. */
export class SendLedger {
  readonly spares: SpareBuffers = new SpareBuffers();
  pendingBytes: number = 0;
  cohort: Cohort = { pending: 0, done: undefined };
  /** One listener serves all the sends that share a signal. */
  private readonly signals: Map<AbortSignal, number> = new Map();
  private room: Deferred<void> | undefined;
  private flushed: Promise<void> = Promise.resolve();

  constructor(
    private readonly bufferBytes: number,
    private readonly onAbort: () => void,
  ) {}

  open(send: PendingSend): void {
    this.pendingBytes += send.end - send.start + OVERHEAD_BYTES;
    send.cohort.pending++;
    send.topic.pendingSends++;
    if (!send.signal) return;
    const count = this.signals.get(send.signal) ?? 0;
    if (count === 0) send.signal.addEventListener("abort", this.onAbort);
    this.signals.set(send.signal, count + 1);
  }

  succeed(send: PendingSend, receipt: Receipt): void {
    if (send.settled) return;
    send.resolve(receipt, send.place);
    this.settle(send);
  }

  fail(send: PendingSend, error: GantryError): void {
    if (send.settled) return;
    if (error.outcomeUnknown) send.topic.isPinned = true;
    send.reject(error, send.place);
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
    send.topic.pendingSends--;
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
