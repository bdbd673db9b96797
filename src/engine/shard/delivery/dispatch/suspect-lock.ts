/**
 * One shard's view of a subscription's suspect lock.
 *
 * A shard sees only its own leases. A member that is lost with one suspect here may have crashed on a suspect of another
 * shard. So a suspect is charged an attempt only if this shard had the lock during the suspect's whole lease, which means
 * that no other shard had a suspect leased. A suspect that must go out alone waits for the lock. Other suspects do not
 * need the lock, and wait only while another shard has it or asks for it.
 */
import type { TopicState } from "../../../state/topics.js";

export class SuspectLock {
  /** The shards that were promised that no suspect goes out here. */
  readonly promisedTo: Set<number> = new Set();
  /** A suspect has needed the lock since the driver last cleared this. */
  isWanted: boolean = false;
  /** When a member was last lost with suspects. Like the times below, by the monotonic clock. */
  lostAtMs: number = -Infinity;
  private heldSinceMs: number = Infinity;
  private heldUntilMs: number = -Infinity;

  /** Whether a suspect with this limit may go out. Call this only for a real suspect, since it may ask for the lock. */
  admits(topic: TopicState, limit: number, nowMs: number): boolean {
    if (!spansShards(topic)) return true;
    this.isWanted ||= limit === 1;
    return this.promisedTo.size === 0 && (limit > 1 || this.isHeld(nowMs));
  }

  /** Whether no other shard can have had a suspect leased from `sinceMs` until now. */
  covers(topic: TopicState, sinceMs: number, nowMs: number): boolean {
    return !spansShards(topic) || (this.isHeld(nowMs) && this.heldSinceMs <= sinceMs);
  }

  isHeld(nowMs: number): boolean {
    return nowMs < this.heldUntilMs;
  }

  /** Every other shard has no suspect leased, and will lease none before `untilMs`. */
  hold(nowMs: number, untilMs: number): void {
    if (!this.isHeld(nowMs)) this.heldSinceMs = nowMs;
    this.heldUntilMs = untilMs;
  }

  drop(): void {
    this.heldUntilMs = -Infinity;
  }
}

function spansShards({ ownQueues, definition }: TopicState): boolean {
  return ownQueues.length < definition.queueShards.length;
}
