import { Order } from "../../../../../gen/gantry/v1/group_pb.js";
import type { Subscription } from "../../../state/groups/groups.js";
import { isSequenced } from "../../../state/groups/retry-policy.js";
import type { TopicState } from "../../../state/topics.js";
import { type Damage, DamageHolds } from "./damage-holds.js";
import { type Awaited, MovedKeys } from "./moved-keys.js";
import type { RunLayout } from "./run-layout.js";
import { type Now, StepOutput } from "./steps.js";
import { SuspectLimits } from "./suspect-limits.js";
import { SuspectLock } from "./suspect-lock.js";

/** What a core has found out and does not store. It outlives the core, which ends with the subscription's last member. */
export class SoftState {
  readonly suspectLimits: SuspectLimits = new SuspectLimits();
  readonly suspectLock: SuspectLock = new SuspectLock();
  readonly damage: DamageHolds;
  readonly moved: MovedKeys;
  /** The members fetch first deliveries by their offsets, so no queue is scanned. Set before a core is made. */
  retriesOnly: boolean = false;

  constructor(subscription: Subscription) {
    this.damage = new DamageHolds(subscription);
    this.moved = new MovedKeys(subscription);
  }
}

/** What all parts of one subscription's core share. They read the topic and the subscription, and never change them. */
export class Scope {
  readonly output: StepOutput;
  /** The time of the current step. */
  now: Now = { monotonicMs: 0, wallMs: 0 };
  /** How many bytes of messages the core may keep outside the reader's budget. */
  budgetBytes: number = 0;
  /** A group's order never changes. */
  readonly order: Order;

  constructor(
    readonly topic: TopicState,
    readonly subscription: Subscription,
    readonly softState: SoftState,
  ) {
    this.output = new StepOutput(subscription);
    this.order = subscription.group.settings.order;
  }

  /** No lease lasts longer, however it is extended or renewed. */
  get leaseMsMax(): number {
    const { maxLeaseMs, ackTimeoutMs } = this.subscription.group.settings;
    return Math.max(Number(maxLeaseMs), Number(ackTimeoutMs));
  }

  /** Whether some messages go before others. Nothing overtakes in a queue that is one sequence. */
  get hasPriorities(): boolean {
    return this.topic.hasPriorities && this.order !== Order.QUEUE;
  }

  priorityAt(layout: RunLayout, offset: number): number {
    return this.order === Order.QUEUE ? 0 : layout.priorityAt(offset);
  }

  hasExpired(layout: RunLayout, offset: number): boolean {
    return layout.expiryAt(offset) <= this.now.wallMs;
  }

  /** Whether the group may go past damaged messages. If so, the caller must count them as missed. */
  mayPass(damage: Damage): boolean {
    const verdict = this.softState.damage.meet(damage);
    if (verdict !== "held") this.output.emit({ kind: "damaged", damage, isHeld: verdict === "new" });
    return verdict === "pass";
  }

  admitsSuspect(limit: number): boolean {
    return this.softState.suspectLock.admits(this.topic, limit, this.now.monotonicMs);
  }

  /** The keys that may not start in this queue yet, because they are unfinished in the queue that they have moved from. */
  awaitedIn(queue: number): Awaited {
    return this.softState.moved.ofQueue(this.topic, queue);
  }

  /** The name of the sequence that a message with this order key is in, if any. A whole queue's is "". */
  sequenceKey(orderKey: string): string | undefined {
    if (!isSequenced(this.subscription.group.settings, orderKey)) return undefined;
    return this.order === Order.QUEUE ? "" : orderKey;
  }

  /** Whether any message of the run may be in a sequence. */
  hasSequences(layout: RunLayout): boolean {
    return this.order === Order.QUEUE || (this.order === Order.KEY && layout.hasKeys);
  }

  sequenceKeyAt(layout: RunLayout, offset: number): string | undefined {
    if (this.order === Order.KEY) return layout.orderKeyAt(offset) || undefined;
    return this.order === Order.QUEUE ? "" : undefined;
  }
}
