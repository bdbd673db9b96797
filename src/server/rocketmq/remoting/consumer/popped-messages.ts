/** The leases of popped messages. A client settles one by its queue and offset, on the connection that brought it. */
import type { Allowance } from "./context.js";

export interface Popped {
  readonly lease: string;
  readonly attempt: number;
  /** By the monotonic clock. */
  endsAtMs: number;
}

export class PoppedMessages {
  private readonly byPlace: Map<string, Popped> = new Map();

  constructor(private readonly entries: Allowance) {}

  get(queue: number, offset: number): Popped | undefined {
    return this.byPlace.get(`${queue}:${offset}`);
  }

  add(queue: number, offset: number, popped: Popped): void {
    if (!this.get(queue, offset)) this.entries.add(1);
    this.byPlace.set(`${queue}:${offset}`, popped);
  }

  /** Does nothing if the message has come again since. */
  delete(queue: number, offset: number, popped: Popped): void {
    if (this.get(queue, offset) === popped && this.byPlace.delete(`${queue}:${offset}`)) this.entries.add(-1);
  }

  dropEnded(nowMs: number): void {
    for (const [place, { endsAtMs }] of this.byPlace)
      if (endsAtMs <= nowMs && this.byPlace.delete(place)) this.entries.add(-1);
  }

  clear(): void {
    this.dropEnded(Infinity);
  }
}
