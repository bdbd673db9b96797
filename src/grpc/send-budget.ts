import type { Send } from "../api/producer-api.js";
import { GantryError } from "../model/errors.js";

const MIB = 1024 * 1024;
/** At this, streams stop reading. */
const IN_FLIGHT_BYTES_MAX = 32 * MIB;
/** A unary send cannot be paused, so past this it is refused. */
const UNARY_REFUSAL_BYTES = 2 * IN_FLIGHT_BYTES_MAX;
/** Roughly what a batch and a message hold in memory beside their bytes, until they are answered. */
const BATCH_OVERHEAD_BYTES = 2048;
const MESSAGE_OVERHEAD_BYTES = 256;

export function costOf(request: Buffer, send: Send): number {
  return request.length + BATCH_OVERHEAD_BYTES + send.messages.length * MESSAGE_OVERHEAD_BYTES;
}

/** Bounds the memory of all sends that a server has read and not yet stored. */
export class SendBudget {
  private usedBytes: number = 0;
  private readonly waiters: Set<() => void> = new Set();

  get spent(): boolean {
    return this.usedBytes >= IN_FLIGHT_BYTES_MAX;
  }

  admitUnary(): void {
    if (this.usedBytes < UNARY_REFUSAL_BYTES) return;
    throw new GantryError("BROKER_BUSY", "The broker has more sends waiting for its disk than it can hold.", {
      hint: "Try again shortly, or use SendStream, which slows down by itself.",
      retryable: true,
    });
  }

  take(bytes: number): void {
    this.usedBytes += bytes;
  }

  giveBack(bytes: number): void {
    this.usedBytes -= bytes;
    if (this.spent || this.waiters.size === 0) return;
    const waiters = [...this.waiters];
    this.waiters.clear();
    for (const wake of waiters) wake();
  }

  /** Calls `wake` once, when the budget is no longer spent. */
  wait(wake: () => void): void {
    this.waiters.add(wake);
  }

  stopWaiting(wake: () => void): void {
    this.waiters.delete(wake);
  }
}
