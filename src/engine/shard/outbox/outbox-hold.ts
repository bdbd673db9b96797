/**
 * Keeps a shard's outbox still while a backup fixes the ends of all logs. With every outbox held, a batch that its shard
 * has stored is in the sender's copy too, and one that is logged as sent is in the receiver's.
 */
import type { Clock, Timer } from "../../../common/util/clock.js";

/** The backup may die before it releases the hold. */
const HOLD_MS_MAX = 3000;

export class OutboxHold {
  private current: { readonly token: string; readonly timer: Timer } | undefined;
  private waiting: (() => void)[] = [];

  constructor(private readonly clock: Clock) {}

  /** Ends any earlier hold. */
  begin(token: string): void {
    this.end();
    this.current = { token, timer: this.clock.after(HOLD_MS_MAX, (): void => this.end()) };
  }

  /** False if the hold with this token had ended already. */
  release(token: string): boolean {
    if (this.current?.token !== token) return false;
    this.end();
    return true;
  }

  end(): void {
    this.current?.timer.cancel();
    this.current = undefined;
    for (const resume of this.waiting.splice(0)) resume();
  }

  /** Resolves at a moment when there is no hold. */
  async over(): Promise<void> {
    while (this.current) await new Promise<void>((resolve) => this.waiting.push(resolve));
  }
}
