/**
 * Serves consumers that keep their own place in each queue, and commit it. Their first deliveries bypass the dispatcher.
 * Their members still join it, so that they count as present, and it leases them the retries.
 */
import { equals } from "@bufbuild/protobuf";
import type {
  CommitRequest,
  Fetched,
  FetchRequest,
  QueueRead,
  ReadQueueRequest,
  SendBackRequest,
} from "../../../../gen/gantry/peer/v1/offsets_pb.js";
import { type Filter, FilterSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { groupNotFound } from "../../../common/model/names.js";
import { type MessageFilter, messageFilter, passAll } from "../../state/filter/message-filter.js";
import type { GroupState, Subscription } from "../../state/groups/groups.js";
import { ProgressDraft } from "../../state/groups/progress-draft.js";
import type { TopicState } from "../../state/topics.js";
import type { OpenGroup } from "../definitions.js";
import { logDamage } from "../delivery/damage-log.js";
import type { GroupLimits } from "../delivery/flow/group-limits.js";
import type { Memberships } from "../delivery/memberships.js";
import type { Needs } from "../parts.js";
import { CursorPool, type TakenCursor } from "./cursor-pool.js";
import { Fetch, type FetchRules } from "./fetch.js";
import { OffsetProgress } from "./offset-progress.js";
import { mixedMembers } from "./refusals.js";
import { sendBack, type SendBackDeps } from "./send-back.js";

/** A forwarded call cannot be withdrawn, so it does not wait long. */
const WAIT_MS_MAX = 5000;
/** A push consumer commits with each pull. While it has something to commit, it is made to pull this often. */
const COMMIT_WAIT_MS = { usual: 500, capped: 20 };
/** Enough for a call to the group's limiter and its call back. */
const PERMIT_WAIT_MS = 100;

export type OffsetDeps = SendBackDeps &
  Needs<"runs" | "background"> & { readonly memberships: Memberships; readonly limits: GroupLimits };

export class OffsetDelivery {
  readonly cursors: CursorPool;
  private readonly filters: WeakMap<TakenCursor, { filter: Filter; passes: MessageFilter }> = new WeakMap();

  constructor(private readonly deps: OffsetDeps) {
    this.cursors = new CursorPool(deps);
  }

  async fetch(open: OpenGroup, { read, commit, isPush }: FetchRequest): Promise<Fetched> {
    const { topic, group } = open;
    const { queue, offset, member, waitMs } = read!;
    const progress = this.progressOf(open);
    const { subscription } = progress;
    this.checkGroup(subscription);
    progress.commit(queue, commit, isPush);
    const taken = this.cursors.take(topic, group, member, queue);
    const wake = (): void => taken.cursor.wake?.();
    const commitWaitMs = group.settings.maxInFlight ? COMMIT_WAIT_MS.capped : COMMIT_WAIT_MS.usual;
    const waitMsMax = isPush && offset > progress.committed(queue) ? commitWaitMs : WAIT_MS_MAX;
    let restsOnProgress = false;
    const rules: FetchRules = {
      movedTo: (next: number): number | undefined => {
        this.checkGroup(subscription);
        return progress.admit(queue, offset, next, isPush) ? undefined : progress.committed(queue);
      },
      isPaused: (): boolean => group.settings.paused || subscription.queue(queue).stalled !== "",
      skip: (from: number): number => {
        const next = isPush ? subscription.queue(queue).passed.nextAbsent(from) : from;
        restsOnProgress ||= next > from;
        return next;
      },
      takesAllUntil: (from: number): number => {
        if (group.passes !== passAll || progress.permits) return from;
        return isPush ? subscription.queue(queue).passed.nextPresent(from) : Infinity;
      },
      wants: (message): boolean => group.passes(message),
      permits: (at: number): boolean => progress.permits?.take(queue, at, wake) ?? true,
      permitWaitMs: Math.min(PERMIT_WAIT_MS, waitMsMax),
      expired: (offsets: readonly number[]): void => progress.expire(queue, offsets),
      passesDamage: (start: number, end: number): boolean => this.passesDamage(topic, subscription, queue, start, end),
    };
    // The consumer has not got what lies from here on.
    progress.permits?.keep(queue, progress.committed(queue), offset);
    const running = this.run(topic, taken, read!, rules, Math.min(waitMs, waitMsMax));
    const fetched = await running.finally(() => progress.permits?.fetchEnded(queue));
    if (!fetched.isMoved) {
      progress.noteFetched(queue, member, fetched.next);
      const last = fetched.runs.at(-1);
      if (!isPush) progress.noteTail(queue, last ? last.firstOffset + last.count : offset, fetched.next);
    }
    // The consumer will commit past what was skipped, so a failover must not undo the reason for skipping it.
    if (restsOnProgress) await this.deps.journal.committed();
    return fetched;
  }

  readQueue(topic: TopicState, { read, filter }: ReadQueueRequest): Promise<Fetched> {
    const { queue, offset, member, waitMs } = read!;
    const taken = this.cursors.take(topic, topic, member, queue);
    let compiled: MessageFilter | undefined;
    const passes = (): MessageFilter => (compiled ??= this.filterOf(taken, filter));
    const rules: FetchRules = {
      // The consumer's offset is from another topic of this name, or from another broker.
      movedTo: (): number | undefined => (offset > topic.queue(queue).next ? topic.queue(queue).earliest : undefined),
      isPaused: (): boolean => false,
      permits: (): boolean => true,
      permitWaitMs: 0,
      skip: (from: number): number => from,
      takesAllUntil: (from: number): number => (passes() === passAll ? Infinity : from),
      wants: (message): boolean => passes()(message),
      expired: (): void => undefined,
      passesDamage: (start: number, end: number): boolean => {
        const place = { topic: topic.name, queue, from: start, through: end - 1 };
        this.deps.logger.error(place, "Damaged messages are passed over for a consumer without a group");
        return true;
      },
    };
    return this.run(topic, taken, read!, rules, Math.min(waitMs, WAIT_MS_MAX));
  }

  commit(open: OpenGroup, { queue, offset, isPush, mayRewind }: CommitRequest): void {
    const progress = this.progressOf(open);
    this.checkGroup(progress.subscription);
    if (mayRewind && progress.rewind(queue, offset)) return this.deps.memberships.groupChanged(open.group, [queue]);
    progress.commit(queue, offset, isPush);
    progress.flush();
  }

  startOf(open: OpenGroup, queue: number): number {
    const progress = this.progressOf(open);
    progress.flush();
    progress.follow(queue);
    return progress.committed(queue);
  }

  sendBack(open: OpenGroup, request: SendBackRequest): Promise<void> {
    const { subscription } = this.progressOf(open);
    return sendBack(this.deps, open.topic, subscription, request, () => this.checkGroup(subscription));
  }

  private async run(
    topic: TopicState,
    taken: TakenCursor,
    read: QueueRead,
    rules: FetchRules,
    waitMs: number,
  ): Promise<Fetched> {
    try {
      return await new Fetch(this.deps.clock, topic, taken.cursor, read, rules).run(waitMs);
    } finally {
      this.cursors.putBack(taken);
    }
  }

  /** A filter is compiled once for each cursor, and not for each call. */
  private filterOf(taken: TakenCursor, filter: Filter | undefined): MessageFilter {
    if (!filter) return passAll;
    const known = this.filters.get(taken);
    if (known && (known.filter === filter || equals(FilterSchema, known.filter, filter))) return known.passes;
    return this.filters.set(taken, { filter, passes: messageFilter(filter) }).get(taken)!.passes;
  }

  private progressOf({ topic, group }: OpenGroup): OffsetProgress {
    if (group.isBroadcast) throw notShared(group);
    const subscription = group.subscriptions.get("")!;
    const { offsets } = this.deps.memberships;
    let progress = offsets.get(subscription);
    if (progress) return progress;
    offsets.set(
      subscription,
      (progress = new OffsetProgress(this.deps, topic, subscription, () => this.cursors.wake(group))),
    );
    return progress;
  }

  private checkGroup(subscription: Subscription): void {
    const { group } = subscription;
    if (!this.deps.state.groups.byId.has(group.id)) throw groupNotFound(group.settings.topic, group.settings.name);
    if (this.deps.memberships.kindOf(subscription) === "leases") throw mixedMembers(group, "leases");
  }

  /** As in the dispatcher: a group that blocks on dead letters waits at damage, and any other counts it as missed. */
  private passesDamage(
    topic: TopicState,
    subscription: Subscription,
    queue: number,
    start: number,
    end: number,
  ): boolean {
    const { journal, logger, memberships } = this.deps;
    const { group, member } = subscription;
    const { passed } = subscription.queue(queue);
    const from = passed.nextAbsent(start);
    if (from >= end) return true;
    const damage = { queue, key: undefined, start: from, end };
    const verdict = memberships.softStateOf(topic, subscription).damage.meet(damage);
    if (verdict !== "held") logDamage(logger, subscription, damage, verdict === "new");
    if (verdict !== "pass") return false;
    const draft = new ProgressDraft(group.id, member);
    for (let at = from, until; at < end; at = passed.nextAbsent(until))
      draft.of(queue).miss(at, (until = Math.min(end, passed.nextPresent(at))));
    draft.pass(queue, from, end);
    journal.write(draft.take());
    return true;
  }
}

function notShared({ settings }: GroupState): GantryError {
  const reason = `Group ${quote(settings.name)} is a broadcast group, and this consumer shares its messages with others.`;
  return new GantryError("GROUP_MISMATCH", reason, { hint: "Use another group." });
}
