/**
 * The damaged messages that an ordered group does not go past, so that "ship" never runs without "pay". A hold ends when
 * the messages can be read again, or when an operator skips them.
 *
 * Holds are not stored. After a restart the same damage is met again, as soon as the group has a member.
 */
import { OnDeadLetter, Order } from "../../../../../gen/gantry/v1/group_pb.js";
import type { Subscription } from "../../../state/groups/groups.js";

export const DAMAGE_ERROR = "The message is damaged on disk. To list the damage, run: gantry verify";

/** Some or all of the messages in `[start, end)` cannot be read. */
export interface Damage {
  readonly queue: number;
  /** The sequence that they are in. Undefined if their keys were lost with them, so that the whole queue must wait. */
  readonly key: string | undefined;
  readonly start: number;
  readonly end: number;
}

export class DamageHolds {
  /** By queue and key. */
  private readonly holds: Map<string, Damage> = new Map();
  private readonly skipped: Map<string, Damage> = new Map();

  constructor(private readonly subscription: Subscription) {}

  get isEmpty(): boolean {
    return this.holds.size === 0;
  }

  /** The holds whose messages the group still needs. */
  list(): Damage[] {
    for (const [id, { queue, key = "", start }] of this.holds) {
      const progress = this.subscription.queue(queue);
      if (!this.isBlocking || !(progress.isQueued(key, start) || progress.failures.has(start))) this.holds.delete(id);
    }
    return [...this.holds.values()];
  }

  /** Whether the group may go past this damage. If not, it is held: "new" for the first time, and "held" after that. */
  meet(damage: Damage): "pass" | "new" | "held" {
    const id = idOf(damage);
    const skipped = this.skipped.get(id);
    // A long stretch of damage is met piece by piece, and one skip covers it all.
    if (skipped && damage.start >= skipped.start && damage.start <= skipped.end)
      this.skipped.set(id, { ...skipped, end: Math.max(skipped.end, damage.end) });
    else if (this.isBlocking) {
      const isNew = this.holds.get(id)?.start !== damage.start;
      this.holds.set(id, damage);
      return isNew ? "new" : "held";
    }
    return "pass";
  }

  skip(damage: Damage): void {
    this.holds.delete(idOf(damage));
    this.skipped.set(idOf(damage), damage);
  }

  private get isBlocking(): boolean {
    const { order, onDeadLetter } = this.subscription.group.settings;
    return order !== Order.NONE && onDeadLetter !== OnDeadLetter.CONTINUE;
  }
}

function idOf({ queue, key }: Damage): string {
  return key === undefined ? `${queue}` : `${queue}:${key}`;
}
