import { atLimit } from "../../../common/model/at-limit.js";
import type { Clock } from "../../../common/util/clock.js";

const MIB = 1024 * 1024;
/** When this much is held, streams stop reading. */
const STREAM_PAUSE_BYTES = 32 * MIB;
/** A paused stream may still receive one batch. If very many streams do so at once, batches past this are refused. */
const STREAM_REFUSAL_BYTES = 256 * MIB;
/** A unary send cannot be paused, so past this it is refused, unless its connection has less than its share. */
const UNARY_REFUSAL_BYTES = 64 * MIB;
/** What a connection may have waiting, whatever the others have. */
export const ASSURED_BYTES: number = 64 * 1024;
/** Each stream that is woken may read a whole batch, so only a few are woken in one turn of the event loop. */
const WAKES_PER_TURN = 4;
/** Roughly what a batch and a message hold in memory beside their bytes, until they are answered. */
const BATCH_OVERHEAD_BYTES = 2048;
const MESSAGE_OVERHEAD_BYTES = 256;

export function costOf(bytes: number, messages: number): number {
  return bytes + BATCH_OVERHEAD_BYTES + messages * MESSAGE_OVERHEAD_BYTES;
}

/** Bounds the memory of the sends that a server has read and not yet stored. `client` is a connection's HOST:PORT. */
export class SendBudget {
  private readonly byClient: Map<string, number> = new Map();
  protected usedBytes: number = 0;

  constructor(private readonly refusalBytes: number = UNARY_REFUSAL_BYTES) {}

  heldBy(client: string): number {
    return this.byClient.get(client) ?? 0;
  }

  /** Holds the bytes until `work` has ended. `work` starts before this returns. Rejects if there is no room. */
  async holding<Result>(client: string, bytes: number, work: () => Promise<Result>): Promise<Result> {
    this.take(client, bytes);
    try {
      return await work();
    } finally {
      this.giveBack(client, bytes);
    }
  }

  /** Throws if there is no room. */
  take(client: string, bytes: number): void {
    const held = this.heldBy(client) + bytes;
    if (this.usedBytes >= this.refusalBytes && held > ASSURED_BYTES) {
      const shareBytes = this.refusalBytes / (this.byClient.size + 1);
      if (held > shareBytes || this.usedBytes >= 2 * this.refusalBytes) {
        const hint = "Try again shortly, with fewer sends at once. A SendStream slows down by itself.";
        throw atLimit("bytes of sends waiting for the disk", this.refusalBytes, hint);
      }
    }
    this.byClient.set(client, held);
    this.usedBytes += bytes;
  }

  giveBack(client: string, bytes: number): void {
    const held = this.heldBy(client) - bytes;
    if (held > 0) this.byClient.set(client, held);
    else this.byClient.delete(client);
    this.usedBytes -= bytes;
  }
}

/**
 * The budget of streams, which wait for it in line. It is apart from that of unary sends, so neither starves the other.
 */
export class StreamBudget extends SendBudget {
  private readonly waiters: Set<() => void> = new Set();
  private waking: boolean = false;

  constructor(private readonly clock: Clock) {
    super(STREAM_REFUSAL_BYTES);
  }

  /** A stream that would read now must wait in line. */
  get contended(): boolean {
    return this.usedBytes >= STREAM_PAUSE_BYTES || this.waiters.size > 0;
  }

  override giveBack(client: string, bytes: number): void {
    super.giveBack(client, bytes);
    if (!this.waking) this.wakeSome();
  }

  /** Calls `turn` once, when the stream may read a batch. */
  wait(turn: () => void): void {
    this.waiters.add(turn);
  }

  stopWaiting(turn: () => void): void {
    this.waiters.delete(turn);
  }

  private wakeSome(): void {
    this.waking = this.waiters.size > 0 && this.usedBytes < STREAM_PAUSE_BYTES;
    if (!this.waking) return;
    let woken = 0;
    for (const turn of this.waiters) {
      if (woken++ === WAKES_PER_TURN) break;
      this.waiters.delete(turn);
      turn();
    }
    this.clock.after(0, (): void => this.wakeSome());
  }
}
