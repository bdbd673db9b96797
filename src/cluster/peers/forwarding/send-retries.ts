/**
 * Retries one shard's sends across a change of leader, for clients that do not resend. Only a send that was refused is
 * retried, so none is stored twice. A new leader gets one send at a time until it accepts one, so sends keep their
 * order. The send budget bounds what waits here.
 */
import type { Clock, Timer } from "../../../common/util/clock.js";
import { GantryError } from "../../../common/model/errors.js";
import type { SendOutcome } from "../../../common/model/encoding/send-results.js";
import type { SendBatch } from "../../../common/model/shard-api.js";

const RETRY_MS = 20;

export interface SendRetriesOptions {
  readonly clock: Clock;
  /** Names the shard's leader and epoch. */
  leaderEpoch(): string;
  /** How long to hold a refused send. 0 if nothing will change soon. */
  waitLimitMs(): number;
  send(batch: SendBatch): Promise<SendOutcome[]>;
}

interface Waiting {
  readonly number: number;
  readonly batch: SendBatch;
  readonly sinceMs: number;
  resolve(outcomes: SendOutcome[]): void;
  reject(error: unknown): void;
}

export class SendRetries {
  /** By number. */
  private held: Waiting[] = [];
  private inFlight: number = 0;
  private lastNumber: number = 0;
  private lastAccepted: number = 0;
  /** The leader and epoch that last accepted a send, if none has been refused since. */
  private accepting: string | undefined;
  private pause: Timer | undefined;

  constructor(private readonly options: SendRetriesOptions) {}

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
    const current = this.options.leaderEpoch();
    const count = current === this.accepting ? this.held.length : this.inFlight === 0 ? 1 : 0;
    for (const waiting of this.held.splice(0, count)) void this.attempt(waiting, current);
  }

  private async attempt(waiting: Waiting, leaderEpoch: string): Promise<void> {
    const isProbe = leaderEpoch !== this.accepting;
    this.inFlight++;
    try {
      waiting.resolve(await this.options.send(waiting.batch));
      this.lastAccepted = Math.max(this.lastAccepted, waiting.number);
      if (isProbe) this.accepting = leaderEpoch;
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
    // If a later send has been stored, a retry of this one would be out of order.
    if (!wasRefused || waiting.number < this.lastAccepted) return waiting.reject(caught);
    this.accepting = undefined;
    const place = this.held.findIndex(({ number }: Waiting): boolean => number > waiting.number);
    this.held.splice(place < 0 ? this.held.length : place, 0, waiting);
    const oldestMs = clock.monotonicMs() - this.options.waitLimitMs();
    for (const { sinceMs, reject } of this.held) if (sinceMs <= oldestMs) reject(caught);
    this.held = this.held.filter(({ sinceMs }: Waiting): boolean => sinceMs > oldestMs);
    if (this.held.length === 0) return;
    this.pause ??= clock.after(RETRY_MS, (): void => {
      this.pause = undefined;
      this.release();
    });
  }
}
