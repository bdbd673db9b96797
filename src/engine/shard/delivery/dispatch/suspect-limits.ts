/**
 * Finds a message that crashes its consumers, by halving.
 *
 * All that a lost member held become suspects, and go out again at full speed. When a member is lost with n suspects,
 * each of them may from then on share a member with at most n / 2. A suspect that is lost alone is charged an attempt.
 *
 * Which messages are suspects is stored. Their limits are not: a restart of the shard only repeats the halving.
 */
export class SuspectLimits {
  /** By queue, then by offset. */
  private readonly limits: Map<number, Map<number, number>> = new Map();

  /** How many suspects a member may hold while it holds this one. */
  of(queue: number, offset: number): number {
    return this.limits.get(queue)?.get(offset) ?? Infinity;
  }

  /** These suspects were lost again, by a member that held `heldCount` suspects. */
  halve(queue: number, start: number, end: number, heldCount: number): void {
    const limits = this.limits.get(queue) ?? new Map<number, number>();
    this.limits.set(queue, limits);
    for (let offset = start; offset < end; offset++) limits.set(offset, Math.ceil(heldCount / 2));
  }

  forget(queue: number, start: number, end: number): void {
    const limits = this.limits.get(queue);
    if (!limits) return;
    for (let offset = start; offset < end; offset++) limits.delete(offset);
    if (limits.size === 0) this.limits.delete(queue);
  }

  forgetQueue(queue: number): void {
    this.limits.delete(queue);
  }
}
