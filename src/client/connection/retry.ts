/**
 * How the SDK tries again after a failure. A call uses `retry`. A long-lived stream, which reconnects from callbacks,
 * keeps a `Backoff`. No other code chooses a delay between tries.
 */
import { GantryError } from "../../common/model/errors.js";
import { within } from "../waiting.js";

const FIRST_DELAY_MS = 20;
/** Short, so that a new leader is found soon. */
const DELAY_MS_MAX = 400;

/** The state of one outage: how long it has lasted, and how long to wait before the next try. */
export class Backoff {
  private count: number = 0;
  private startMs: number = performance.now();
  private lastReason: string | undefined;

  /** Failures since the last reset. */
  get failures(): number {
    return this.count;
  }

  get elapsedMs(): number {
    return performance.now() - this.startMs;
  }

  /** Counts a failure. The delay doubles each time, with jitter so that clients do not all return at once. */
  nextDelayMs(): number {
    return Math.min(DELAY_MS_MAX, FIRST_DELAY_MS * 2 ** this.count++) * (0.5 + Math.random() / 2);
  }

  /** Counts a failure, and waits for its delay or until a signal aborts. */
  async wait(...signals: (AbortSignal | undefined)[]): Promise<void> {
    await within(undefined, this.nextDelayMs(), ...signals);
  }

  /** False if the user would read the same as for the previous error, so that an outage is reported once. */
  isNew({ reason }: GantryError): boolean {
    const isNew = reason !== this.lastReason;
    this.lastReason = reason;
    return isNew;
  }

  /** The outage goes on, but there is reason to expect success: the delays start again from the shortest. */
  resetDelay(): void {
    this.count = 0;
  }

  /** Ends the outage. The next one is timed from now. */
  reset(): void {
    this.count = 0;
    this.startMs = performance.now();
    this.lastReason = undefined;
  }
}

export interface RetryPolicy {
  /** Asked after each failure, with the time since the first try began. */
  shouldRetry(error: GantryError, elapsedMs: number): boolean;
  /** No try starts later than this after the first. Default: no limit. */
  timeoutMs?: number;
  /** No try follows a failure once one of these has aborted. */
  signals?: readonly (AbortSignal | undefined)[];
}

/** Runs `attempt` until it succeeds or the policy ends the tries. Then it throws the last try's error. */
export async function retry<Value>(attempt: () => Promise<Value>, policy: RetryPolicy): Promise<Value> {
  const { timeoutMs = Infinity, signals = [] } = policy;
  const backoff = new Backoff();
  const hasEnded = (): boolean => backoff.elapsedMs >= timeoutMs || signals.some((signal) => signal?.aborted);
  for (;;) {
    try {
      return await attempt();
    } catch (caught) {
      const error = GantryError.from(caught);
      if (!policy.shouldRetry(error, backoff.elapsedMs) || hasEnded()) throw error;
      await backoff.wait(...signals);
      if (hasEnded()) throw error;
    }
  }
}
