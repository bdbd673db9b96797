import type { Subscription } from "../../../state/groups/groups.js";
import type { TopicState } from "../../../state/topics.js";
import type { LeaseSpan } from "../../../../common/model/ids.js";
import type { Settlement } from "../../../../common/model/shard-api.js";
import { Alarm } from "../../background.js";
import type { Needs } from "../../parts.js";
import { Backlog, PATIENCE_MS } from "./backlog.js";
import type { Entry, Parking, Sequence } from "./entry.js";
import { Feed } from "./feed.js";
import { Handout } from "./handout.js";
import { abandonLeases, expireLeases, type LeaseContext, settleLeases } from "./leases.js";
import type { Member } from "./member.js";
import { ReadAhead } from "./read-ahead.js";
import { Rereader } from "./rereader.js";
import { Roster } from "./roster.js";

/** Finding expired leases looks at all of a member's, so it is not done for each one. */
const EXPIRY_INTERVAL_MS = 10;

export type DispatcherDeps = Needs<"journal" | "reader" | "clock" | "background" | "logger" | "counters"> & {
  /** What one dispatcher may keep in read-ahead, and as much again for waiting messages. */
  budgetBytes(): number;
  exhausted(subscription: Subscription, queue: number, offset: number): void;
};

/**
 * Delivers one subscription's messages while it has members. Everything here can be rebuilt from stored progress, and
 * is: when the last member leaves, the dispatcher is thrown away.
 */
export class Dispatcher {
  readonly topic: TopicState;
  readonly subscription: Subscription;
  readonly roster: Roster = new Roster();
  private readonly deps: DispatcherDeps;
  private readonly feeds: Map<number, Feed> = new Map();
  private readonly backlog: Backlog;
  private readonly readAhead: ReadAhead;
  private readonly rereader: Rereader;
  private readonly handout: Handout;
  private readonly alarm: Alarm;
  private state: "resting" | "woken" | "closed" = "resting";

  constructor(deps: DispatcherDeps, topic: TopicState, subscription: Subscription) {
    this.deps = deps;
    this.topic = topic;
    this.subscription = subscription;
    const { group } = subscription;
    const backlog = (this.backlog = new Backlog(deps, subscription, {
      moved: (feed: Feed): void => this.handout.list(feed),
      wantsRefill: (sequence: Sequence, parking: Parking): void => this.rereader.wantRefill(sequence, parking),
      exhausted: (queue: number, offset: number): void => deps.exhausted(subscription, queue, offset),
    }));
    const readAhead = (this.readAhead = new ReadAhead(deps, topic, {
      feedOf: (queue: number): Feed | undefined => this.feeds.get(queue),
      supplied: (feed: Feed): void => {
        this.handout.list(feed);
        this.readAhead.review(feed);
      },
      wake: (): void => this.wake(),
    }));
    const rereader = (this.rereader = new Rereader(deps, { topic, group, backlog }, () => this.conclude()));
    this.handout = new Handout({ group, backlog, roster: this.roster, readAhead, rereader });
    this.alarm = new Alarm(deps, () => this.tick());
    for (const queue of topic.queues.keys()) this.feed(queue);
  }

  /** Hands out what it can, once the current step is over. */
  wake(): void {
    if (this.state !== "resting") return;
    this.state = "woken";
    queueMicrotask(() => this.deps.background.run(() => this.handOut()));
  }

  grew(queue: number): void {
    this.readAhead.review(this.feed(queue));
    this.wake();
  }

  settle(member: Member, spans: readonly LeaseSpan[], settlement: Settlement): LeaseSpan[] {
    const stale = settleLeases(this.context(), member, spans, settlement);
    this.conclude();
    return stale;
  }

  remove(member: Member, lost: boolean): void {
    this.roster.remove(member);
    abandonLeases(this.backlog, member, lost);
    this.conclude();
  }

  /** Stored failures were changed from outside. */
  reconcile(queue: number, offsets?: readonly number[]): void {
    const feed = this.feed(queue);
    for (const offset of offsets ?? [...feed.failed.keys()]) this.backlog.reconcile(feed, offset);
    this.handout.list(feed);
    this.conclude();
  }

  /** Voids the leases of messages that a trim has removed. */
  trimmed(queues: readonly number[]): void {
    for (const entry of this.leased()) if (entry.isTrimmed) this.backlog.recall(entry, "withdrawn");
    for (const queue of queues) {
      const feed = this.feed(queue);
      for (const offset of [...feed.failed.keys()]) this.backlog.reconcile(feed, offset);
      this.backlog.dropTrimmed(feed);
      this.handout.list(feed);
    }
    this.conclude();
  }

  /** The group has a new definition, which may have moved it in these queues. */
  redefined(movedQueues: readonly number[]): void {
    const moved = new Set(movedQueues.flatMap((queue) => this.feeds.get(queue) ?? []));
    for (const entry of this.leased()) if (moved.has(entry.feed)) this.backlog.recall(entry, "withdrawn");
    this.backlog.discard(moved);
    for (const feed of moved) {
      this.closeFeed(feed);
      this.feed(feed.queue);
    }
    for (const { sink } of [...this.roster.members]) sink.changed(this.subscription.group.settings);
    for (const [queue, { failed }] of this.feeds) if (failed.size > 0) this.reconcile(queue);
    this.conclude();
  }

  /** Every leased entry. One that is recalled on the way is not visited. */
  *leased(): Generator<Entry> {
    for (const member of this.roster.members) yield* member.leases.values();
  }

  /** Messages below this have met the group's filter. */
  scannedTo(queue: number): number {
    return this.feeds.get(queue)?.next ?? 0;
  }

  isLeasedFailure(queue: number, offset: number): boolean {
    return this.feeds.get(queue)?.failed.get(offset)?.member !== undefined;
  }

  /** How many messages in memory are behind a failed one, and are neither failures nor counted under its parked key. */
  waitingBehind(queue: number, offset: number): number {
    let count = 0;
    for (let entry = this.feeds.get(queue)?.failed.get(offset)?.next; entry; entry = entry.next)
      if (!entry.parked && !entry.failure) count++;
    return count;
  }

  close(): void {
    this.state = "closed";
    this.alarm.cancel();
    for (const feed of [...this.feeds.values()]) this.closeFeed(feed);
  }

  private feed(queue: number): Feed {
    let feed = this.feeds.get(queue);
    if (feed) return feed;
    this.feeds.set(queue, (feed = new Feed(this.topic, this.subscription, queue)));
    this.backlog.restore(feed);
    this.handout.list(feed);
    return feed;
  }

  private closeFeed(feed: Feed): void {
    feed.state = "closed";
    this.feeds.delete(feed.queue);
    this.readAhead.review(feed);
  }

  private context(): LeaseContext {
    return { backlog: this.backlog, settings: this.subscription.group.settings, nowMs: this.deps.clock.monotonicMs() };
  }

  /** Ends a step: writes what it decided, tells the members, and looks for more to do. */
  private conclude(): void {
    if (this.state === "closed") return;
    this.backlog.write();
    this.roster.flush();
    this.wake();
  }

  private tick(): void {
    const context = this.context();
    for (const member of this.roster.members) expireLeases(context, member);
    this.backlog.offerRetries();
    for (const feed of this.handout.impatient) this.handout.list(feed);
    this.handout.impatient.clear();
    this.conclude();
  }

  private handOut(): void {
    if (this.state === "closed") return;
    this.state = "resting";
    const nowMs = this.deps.clock.monotonicMs();
    if (!this.subscription.group.settings.paused) {
      if (this.handout.round(nowMs)) this.wake();
      this.backlog.write();
      this.readAhead.start();
      this.rereader.startRefills();
    }
    const deadlineMs = Math.min(
      this.roster.deadlineMs,
      this.handout.impatient.size > 0 ? nowMs + PATIENCE_MS / 2 : Infinity,
    );
    if (deadlineMs < Infinity) this.alarm.within(Math.max(deadlineMs - nowMs, EXPIRY_INTERVAL_MS));
    this.alarm.atWallTime(this.backlog.nextRetryAtMs);
    this.roster.flush();
  }
}
