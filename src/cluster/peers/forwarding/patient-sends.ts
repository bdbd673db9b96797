import type { Clock, Timer } from "../../../common/util/clock.js";
import { GantryError } from "../../../common/model/errors.js";
import type { SendOutcome } from "../../../common/model/encoding/send-results.js";
import type { SendBatch } from "../../../common/model/shard-api.js";

const RETRY_MS = 20;

export interface PatientSendsOptions {
  readonly clock: Clock;
  /** Names the shard's leader and epoch. */
  term(): string;
  /** How long a refused send is worth holding. 0 if nothing will change soon. */
  patienceMs(): number;
  send(batch: SendBatch): Promise<SendOutcome[]>;
}

interface Waiting {
  readonly number: number;
  readonly batch: SendBatch;
  readonly sinceMs: number;
  resolve(outcomes: SendOutcome[]): void;
  reject(error: unknown): void;
}

/**
 * Carries one shard's sends across a change of its leader, for clients that do not resend. Only a send that was refused
 * is tried again, so none is stored twice. A new leader gets one at a time until it takes one, so they keep their order.
 * The send budget bounds what waits here.
 */
export class PatientSends {
  private readonly options: PatientSendsOptions;
  /** By number. */
  private held: Waiting[] = [];
  private inFlight: number = 0;
  private lastNumber: number = 0;
  private lastTaken: number = 0;
  /** The term that has taken a send, and refused none since. */
  private proven: string | undefined;
  private pause: Timer | undefined;

  constructor(options: PatientSendsOptions) {
    this.options = options;
  }

  get isIdle(): boolean {
    return this.inFlight === 0 && this.held.length === 0;
  }

  send(batch: SendBatch): Promise<SendOutcome[]> {
    return new Promise((resolve, reject): void => {
      this.held.push({ number: ++this.lastNumber, batch, sinceMs: this.options.clock.monotonicMs(), resolve, reject });
      this.release();
    });
  }

  private release(): void {
    if (this.pause || this.held.length === 0) return;
    const term = this.options.term();
    const count = term === this.proven ? this.held.length : this.inFlight === 0 ? 1 : 0;
    for (const waiting of this.held.splice(0, count)) void this.attempt(waiting, term);
  }

  private async attempt(waiting: Waiting, term: string): Promise<void> {
    const isProbe = term !== this.proven;
    this.inFlight++;
    try {
      waiting.resolve(await this.options.send(waiting.batch));
      this.lastTaken = Math.max(this.lastTaken, waiting.number);
      if (isProbe) this.proven = term;
    } catch (caught) {
      this.failed(waiting, caught);
    }
    this.inFlight--;
    this.release();
  }

  private failed(waiting: Waiting, caught: unknown): void {
    const { clock } = this.options;
    const { code, outcomeUnknown } = GantryError.from(caught);
    const wasRefused = !outcomeUnknown && (code === "NOT_LEADER" || code === "UNAVAILABLE");
    // Behind one that has been stored, it would be out of order.
    if (!wasRefused || waiting.number < this.lastTaken) return waiting.reject(caught);
    this.proven = undefined;
    const place = this.held.findIndex(({ number }: Waiting): boolean => number > waiting.number);
    this.held.splice(place < 0 ? this.held.length : place, 0, waiting);
    const oldestMs = clock.monotonicMs() - this.options.patienceMs();
    for (const { sinceMs, reject } of this.held) if (sinceMs <= oldestMs) reject(caught);
    this.held = this.held.filter(({ sinceMs }: Waiting): boolean => sinceMs > oldestMs);
    if (this.held.length === 0) return;
    this.pause ??= clock.after(RETRY_MS, (): void => {
      this.pause = undefined;
      this.release();
    });
  }
}
