/**
 * A group's progress when its members commit offsets. A commit adds all that is below it to the passed ranges, so the
 * stored progress is the same as with leases. What has been fetched, and commits that are yet to be logged, are in memory.
 *
 * A consumer does not know of a seek, and its next commit would undo it. So the seek marks the queue as moved, in the log,
 * and commits are ignored until a consumer has come back to the group's offset.
 */
import { OffsetUse } from "../../../../gen/gantry/store/v1/records_pb.js";
import type { Subscription } from "../../state/groups/groups.js";
import { changeEntries } from "../../state/groups/history.js";
import { ProgressDraft } from "../../state/groups/progress-draft.js";
import type { EventInit } from "../../state/records/records.js";
import type { TopicState } from "../../state/topics.js";
import { Alarm } from "../background.js";
import { isLimited } from "../delivery/dispatch/members/permit.js";
import type { GroupLimits } from "../delivery/flow/group-limits.js";
import type { Needs } from "../parts.js";
import { FetchPermits } from "./fetch-permits.js";

/** Every pull brings a commit. They are logged together, this often. */
const COMMIT_INTERVAL_MS = 50;

/** Messages that a member has fetched and not committed. */
export interface FetchedRange {
  readonly member: string;
  readonly count: number;
}

export class OffsetProgress {
  /** By queue: where the last fetch ended. */
  private readonly fetched: Map<number, { readonly member: string; readonly end: number }> = new Map();
  private readonly pending: Map<number, number> = new Map();
  /**
   * By queue: the offsets after a pull consumer's last message that its fetches have passed over, as for a filter. It
   * commits only what it was given, so they would stay in flight, and hold back retention, until its next message.
   */
  private readonly tails: Map<number, { readonly start: number; readonly end: number }> = new Map();
  /**
   * For queues that were moved, or first used, under this leader: the furthest fetch since. A push consumer that is
   * beyond it has missed the move, or has its offset from a deleted group or topic of the same name.
   */
  private readonly reached: Map<number, number> = new Map();
  private readonly alarm: Alarm;
  private limited: FetchPermits | undefined;

  /** `changed` is called when calls that wait should look again. */
  constructor(
    private readonly deps: Needs<"state" | "journal" | "clock" | "background" | "counters"> & {
      readonly limits: GroupLimits;
    },
    private readonly topic: TopicState,
    readonly subscription: Subscription,
    readonly changed: () => void,
  ) {
    this.alarm = new Alarm(deps, () => this.flush());
  }

  /** Undefined unless the group has a limit. */
  get permits(): FetchPermits | undefined {
    const { group } = this.subscription;
    if (!isLimited(group.settings)) return undefined;
    const { limits, background } = this.deps;
    const isCapped = (): boolean => Boolean(group.settings.maxInFlight);
    return (this.limited ??= new FetchPermits(limits.gateOf({ topic: this.topic, group }), background, isCapped));
  }

  /** The first offset that is neither settled nor sent back. */
  committed(queue: number): number {
    return this.subscription.queue(queue).passed.nextAbsent(this.pending.get(queue) ?? 0);
  }

  /** How many offsets of the queue are fetched, and have no commit in the log. */
  inFlight(queue: number): number {
    const end = this.fetched.get(queue)?.end ?? 0;
    return end - this.subscription.queue(queue).passed.countBelow(end);
  }

  isInFlight(queue: number, offset: number): boolean {
    return offset < (this.fetched.get(queue)?.end ?? 0) && !this.subscription.queue(queue).passed.has(offset);
  }

  /** By queue. */
  ranges(): Map<number, FetchedRange> {
    return new Map([...this.fetched].map(([queue, { member }]) => [queue, { member, count: this.inFlight(queue) }]));
  }

  noteFetched(queue: number, member: string, end: number): void {
    this.fetched.set(queue, { member, end });
    if (end > (this.reached.get(queue) ?? Infinity)) this.reached.set(queue, end);
  }

  /** A pull consumer's fetch had nothing for it in `[start, end)`. That is committed once all before it is. */
  noteTail(queue: number, start: number, end: number): void {
    if (start >= end) return;
    const before = this.tails.get(queue);
    this.tails.set(queue, { start: before?.end === start ? before.start : start, end });
    this.commitTail(queue);
  }

  /** What the member had fetched waits for another. */
  memberLeft(member: string): void {
    for (const [queue, last] of this.fetched) if (last.member === member) this.forgetFetched(queue);
  }

  /** From now on, a seek marks the queue as moved. */
  follow(queue: number): void {
    if (this.subscription.queue(queue).offsetUse === OffsetUse.UNSPECIFIED) this.startFollowing(queue);
  }

  /** Whether a consumer may go on with a fetch from `offset`, which has got to `next`. If not, it has to start again. */
  admit(queue: number, offset: number, next: number, isPush: boolean): boolean {
    const { offsetUse } = this.subscription.queue(queue);
    if (offsetUse === OffsetUse.MOVED && next !== this.committed(queue)) return false;
    if (offsetUse !== OffsetUse.FOLLOWING) this.startFollowing(queue);
    return this.isPossible(queue, offset, isPush);
  }

  commit(queue: number, offset: number, isPush: boolean): void {
    if (offset <= this.committed(queue) || !this.takesCommit(queue, offset, isPush)) return;
    this.pending.set(queue, offset);
    this.limited?.keep(queue, offset, Infinity);
    this.alarm.within(COMMIT_INTERVAL_MS);
    this.commitTail(queue);
  }

  /** Moves the group back in one queue, and says whether it did. It does not if that would drop failed messages. */
  rewind(queue: number, offset: number): boolean {
    const { topic, subscription } = this;
    const { group } = subscription;
    const to = Math.max(offset, topic.queue(queue).earliest);
    if (to >= this.committed(queue) || !this.takesCommit(queue, to, false)) return false;
    if (subscription.queue(queue).holdsAny) return false;
    const starts = { [queue]: to };
    this.deps.journal.write([
      ...changeEntries(topic, group, group.definition, starts, () => 0),
      { case: "groupDefined", value: { definition: group.definition, starts, timeMs: this.deps.clock.wallMs() } },
      this.following(queue),
    ]);
    return true;
  }

  /** Settles messages whose time to live has passed. */
  expire(queue: number, offsets: readonly number[]): void {
    const { journal } = this.deps;
    const { group, member } = this.subscription;
    const draft = new ProgressDraft(group.id, member);
    for (const offset of offsets) {
      if (this.subscription.queue(queue).passed.has(offset)) continue;
      draft.of(queue).passed.add(offset, offset + 1);
      draft.of(queue).expire(offset);
      if (draft.isFull) journal.write(draft.take());
    }
    journal.write(draft.take());
  }

  /** Logs the pending commits. */
  flush(): void {
    const { state, journal, counters } = this.deps;
    const { group, member } = this.subscription;
    const draft = new ProgressDraft(group.id, member);
    let count = 0;
    for (const [queue, end] of this.pending) {
      const { passed, suspects } = this.subscription.queue(queue);
      const start = passed.nextAbsent(0);
      if (start >= end) continue;
      count += end - passed.countBelow(end);
      draft.pass(queue, start, end);
      if (!suspects.isEmpty) draft.of(queue).trusted.add(start, end);
    }
    this.pending.clear();
    if (count === 0 || journal.stopped || !state.groups.byId.has(group.id)) return;
    journal.write(draft.take());
    counters.ofGroup(group).acknowledged += count;
  }

  /** The group has a new definition, which may have moved it in these queues. */
  redefined(movedQueues: readonly number[]): void {
    for (const queue of movedQueues) {
      this.pending.delete(queue);
      this.reached.delete(queue);
      this.forgetFetched(queue);
    }
    this.changed();
  }

  private commitTail(queue: number): void {
    const tail = this.tails.get(queue);
    if (tail && tail.start <= this.committed(queue)) this.commit(queue, tail.end, false);
  }

  private forgetFetched(queue: number): void {
    this.tails.delete(queue);
    this.fetched.delete(queue);
    this.limited?.keep(queue, 0, 0);
  }

  private takesCommit(queue: number, offset: number, isPush: boolean): boolean {
    const { offsetUse } = this.subscription.queue(queue);
    // A push consumer commits only what it has pulled.
    if (offsetUse === OffsetUse.MOVED || (isPush && offsetUse === OffsetUse.UNSPECIFIED)) return false;
    return this.isPossible(queue, offset, isPush);
  }

  private isPossible(queue: number, offset: number, isPush: boolean): boolean {
    if (offset > this.topic.queue(queue).next) return false;
    return !isPush || offset <= Math.max(this.reached.get(queue) ?? Infinity, this.committed(queue));
  }

  private startFollowing(queue: number): void {
    this.reached.set(queue, this.committed(queue));
    this.deps.journal.write([this.following(queue)]);
  }

  private following(queue: number): EventInit {
    const { group, member } = this.subscription;
    return {
      case: "progress",
      value: { groupId: group.id, member, queues: [{ queue, offsetUse: OffsetUse.FOLLOWING }] },
    };
  }
}
