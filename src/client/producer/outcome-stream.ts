/**
 * Carries a steady flow of outcomes to one shard on a SendStream, where a frame costs far less than a call. It retries
 * nothing: an outcome is safe to repeat, so at any trouble its caller makes the ordinary call.
 */
import {
  type EndTransactionRequest,
  type EndTransactionResult,
  Producer,
  SendStreamRequestSchema,
  SendStreamResponseSchema,
} from "../../../gen/gantry/v1/producer_pb.js";
import type { ClientStream } from "../../common/rpc/client/channel.js";
import { decode, encode } from "../../common/rpc/codec.js";
import type { Connection } from "../connection/connection.js";

/** How long an answer may take, and how long the stream stays open without work. */
export const PATIENCE_MS = 1000;
/** After trouble, outcomes go by calls for this long. */
const PAUSE_MS = 5000;

interface Waiter {
  readonly sentAtMs: number;
  readonly resolve: (results: EndTransactionResult[] | undefined) => void;
}

export class OutcomeStream {
  private stream: ClientStream | undefined;
  private readonly waiters: Waiter[] = [];
  private timer: NodeJS.Timeout | undefined;
  private usedAtMs: number = -Infinity;
  private pausedUntilMs: number = 0;

  constructor(
    private readonly connection: Connection,
    private readonly shard: number,
  ) {}

  /** Undefined at once if nothing was sent. The promise gives undefined if the outcomes may or may not be stored. */
  trySend(transactions: EndTransactionRequest[]): Promise<EndTransactionResult[] | undefined> | undefined {
    const sentAtMs = performance.now();
    const isSteady = sentAtMs - this.usedAtMs < PATIENCE_MS;
    this.usedAtMs = sentAtMs;
    if (!this.stream && !(isSteady && sentAtMs >= this.pausedUntilMs && this.open())) return undefined;
    return new Promise((resolve: Waiter["resolve"]): void => {
      this.waiters.push({ sentAtMs, resolve });
      this.stream!.write(encode(SendStreamRequestSchema, { outcomes: { transactions } }));
    });
  }

  private open(): boolean {
    try {
      const channel = this.connection.channelFor(this.shard);
      const stream: ClientStream = channel.duplexRaw(Producer.method.sendStream, {
        message: (bytes: Buffer): void => {
          if (this.stream !== stream) return;
          this.connection.noteAnswer(channel);
          const { outcomes } = decode(SendStreamResponseSchema, bytes);
          if (outcomes) this.waiters.shift()?.resolve(outcomes.results);
          else this.giveUp();
        },
        end: (): void => {
          if (this.stream === stream) this.giveUp();
        },
      });
      this.stream = stream;
    } catch {
      // The call will meet the same error, and knows what to do about it.
      return false;
    }
    this.reviewIn(PATIENCE_MS);
    return true;
  }

  private reviewIn(delayMs: number): void {
    this.timer = setTimeout((): void => this.review(), delayMs).unref();
  }

  private review(): void {
    const leftMs = (this.waiters[0]?.sentAtMs ?? this.usedAtMs) + PATIENCE_MS - performance.now();
    if (leftMs > 0) this.reviewIn(leftMs);
    else if (this.waiters.length > 0) this.giveUp();
    else this.detach()?.end();
  }

  private giveUp(): void {
    this.pausedUntilMs = performance.now() + PAUSE_MS;
    this.detach()?.cancel();
    for (const { resolve } of this.waiters.splice(0)) resolve(undefined);
  }

  private detach(): ClientStream | undefined {
    const { stream } = this;
    clearTimeout(this.timer);
    this.stream = undefined;
    return stream;
  }
}
