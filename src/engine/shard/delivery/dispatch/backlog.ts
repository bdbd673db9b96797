import { type Failure, FailureState } from "../../../../../gen/gantry/store/v1/records_pb.js";
import { Order } from "../../../../../gen/gantry/v1/group_pb.js";
import { DueHeap } from "../../../../common/util/due-heap.js";
import { Fifo } from "../../../../common/util/fifo.js";
import type { Subscription } from "../../../state/groups/groups.js";
import { ProgressDraft, type QueueDraft } from "../../../state/groups/progress-draft.js";
import { afterFailedAttempt, isSequenced, type FailedAttempt } from "../../../state/groups/retry-policy.js";
import { detach, type StoredMessage } from "../../../state/records/run.js";
import type { Needs } from "../../parts.js";
import type { GroupCounts } from "../../queries/counters.js";
import { Entry, type Parking, Sequence } from "./entry.js";
import type { Feed } from "./feed.js";

/** Past either count, a key's further messages are parked in the log, or the scan waits for a moment. */
const SEQUENCE_WAITING_MAX = 1024;
const WAITING_MAX = 16_384;
/** A sequence that moves faster than this is waited for. A slower one is parked, so that the scan gets past it. */
export const PATIENCE_MS = 250;
/** The fewer messages a key has waiting, the more of the log a refill reads for each, and the longer it is waited for. */
const PATIENCE_MS_MAX = 4000;

export interface BacklogListener {
  /** Something in this feed was settled, so its scan may be able to go on. */
  moved(feed: Feed): void;
  wantsRefill(sequence: Sequence, parking: Parking): void;
  exhausted(queue: number, offset: number): void;
}

/**
 * The messages that a subscription's scan has taken up and that are not settled: which wait for what, and what each
 * change to them means for the stored progress.
 */
export class Backlog {
  /** Entries that may go out. An entry that no longer may is dropped when it reaches the front. */
  readonly ready: Fifo<Entry> = new Fifo();
  readonly suspects: Fifo<Entry> = new Fifo();
  /** Leased sequences with messages waiting that their member might take. */
  readonly flowing: Set<Sequence> = new Set();
  private readonly retries: DueHeap<Entry> = new DueHeap((entry: Entry, dueMs: number): boolean => {
    return !isOut(entry) && entry.dueMs === dueMs;
  });
  heldBytes: number = 0;
  /** How many times an entry has been listed. */
  offers: number = 0;
  private waitingCount: number = 0;
  private readonly deps: Needs<"journal" | "clock" | "counters"> & { budgetBytes(): number };
  private readonly counts: GroupCounts;
  private readonly subscription: Subscription;
  private readonly listener: BacklogListener;
  private readonly draft: ProgressDraft;
  private readonly exhausted: Entry[] = [];

  constructor(deps: Backlog["deps"], subscription: Subscription, listener: BacklogListener) {
    this.deps = deps;
    this.subscription = subscription;
    this.listener = listener;
    this.counts = deps.counters.ofGroup(subscription.group);
    this.draft = new ProgressDraft(subscription.group.id, subscription.member);
  }

  get isCrowded(): boolean {
    return this.waitingCount >= WAITING_MAX || this.heldBytes >= this.deps.budgetBytes() / 2;
  }

  /** When the next backoff ends by the wall clock, or Infinity. */
  get nextRetryAtMs(): number {
    return this.retries.nextDueMs;
  }

  draftOf(feed: Feed): QueueDraft {
    return this.draft.of(feed.queue);
  }

  /** Writes what has been decided. Until then, stored progress lags behind the entries. */
  write(): void {
    this.deps.journal.write(this.draft.take());
    for (const { feed, offset } of this.exhausted.splice(0)) this.listener.exhausted(feed.queue, offset);
  }

  /** The key that a message's sequence goes by, if it is in one. */
  sequenceKey(orderKey: string): string | undefined {
    const { settings } = this.subscription.group;
    if (!isSequenced(settings, orderKey)) return undefined;
    return settings.order === Order.QUEUE ? "" : orderKey;
  }

  /** Takes up what stored progress says is pending in a new feed. */
  restore(feed: Feed): void {
    const { parked, failures } = feed.progress;
    for (const { key, from, through } of parked.values()) {
      this.sequenceOf(feed, key).parking = { next: from, through, entries: 0, refilling: false };
    }
    for (const offset of [...failures.keys()].sort((a, b) => a - b)) this.reconcile(feed, offset);
  }

  /** Adds a waiting entry. The caller leases it, or calls `offer`. */
  admit(feed: Feed, offset: number, orderKey: string, sequence?: Sequence): Entry {
    const entry = new Entry(feed, offset, orderKey);
    const { suspects } = feed.progress;
    entry.suspect = !suspects.isEmpty && suspects.has(offset);
    const key = sequence ? undefined : this.sequenceKey(orderKey);
    (key === undefined ? sequence : this.sequenceOf(feed, key))?.add(entry);
    this.waitingCount++;
    return entry;
  }

  /** Keeps a waiting entry's message, if there is room or it is `needed` now. */
  hold(entry: Entry, message: StoredMessage, needed: boolean = false): void {
    const bytes = message.end - message.start;
    if (entry.message || (!needed && this.heldBytes + bytes > this.deps.budgetBytes())) return;
    entry.message = detach(message);
    this.heldBytes += bytes;
  }

  /** A waiting entry is being leased. */
  leave(entry: Entry): void {
    this.unhold(entry);
    entry.sequence?.advance();
    this.waitingCount--;
    this.writeIfFull();
  }

  /** Puts a scanned message behind its key. False if the scan should rather wait for that key to move. */
  holdBack(sequence: Sequence, message: StoredMessage, nowMs: number): boolean {
    const { feed, key, parking, firstWaiting, head } = sequence;
    const { offset } = message;
    let parks: boolean;
    if (parking) parks = offset > parking.through;
    else if (head!.failure && !head!.member) parks = true;
    else {
      parks = firstWaiting !== undefined && (this.isCrowded || sequence.waitingCount >= SEQUENCE_WAITING_MAX);
      const patienceMs = Math.min((PATIENCE_MS * SEQUENCE_WAITING_MAX) / sequence.waitingCount, PATIENCE_MS_MAX);
      if (parks && nowMs - firstWaiting!.sinceMs < patienceMs) return false;
    }
    if (parks) {
      (sequence.parking ??= { next: offset, through: offset, entries: 0, refilling: false }).through = offset;
      this.draftOf(feed).park(key, offset);
      this.considerRefill(sequence);
      this.writeIfFull();
      return true;
    }
    const entry = this.admit(feed, offset, key, sequence);
    entry.sinceMs = nowMs;
    this.hold(entry, message);
    if (entry.isFirst) this.offer(entry);
    return true;
  }

  /** Lists a waiting entry as ready, now or when its backoff ends, if nothing is ahead of it. */
  offer(entry: Entry): void {
    if (entry.listed || isOut(entry) || !entry.isFirst) return;
    const { failure } = entry;
    if (failure && failure.state !== FailureState.RETRYING) return;
    if (failure && failure.retryAtMs > this.deps.clock.wallMs()) {
      if (entry.dueMs !== failure.retryAtMs) this.retries.push((entry.dueMs = failure.retryAtMs), entry);
      return;
    }
    entry.dueMs = Infinity;
    entry.listed = true;
    this.offers++;
    (entry.suspect ? this.suspects : this.ready).push(entry);
  }

  offerRetries(): void {
    const wallMs = this.deps.clock.wallMs();
    for (let entry = this.retries.takeDue(wallMs); entry; entry = this.retries.takeDue(wallMs)) {
      entry.dueMs = Infinity;
      this.offer(entry);
    }
  }

  /** The first entry of a list that may still go out. */
  front(list: Fifo<Entry>): Entry | undefined {
    for (let entry = list.at(0); entry; entry = list.at(0)) {
      if (!isOut(entry) && entry.isFirst) return entry;
      list.shift()!.listed = false;
    }
    return undefined;
  }

  /** The entry's member has acknowledged it. It is first in its sequence. */
  acknowledge(entry: Entry): void {
    const member = entry.member!;
    this.counts.acknowledged++;
    member.takeBack(entry, "settled");
    if (entry.next?.member) member.heads++;
    this.settle(entry);
    this.remove(entry, false);
    this.writeIfFull();
  }

  /** Counts a failed attempt of a leased entry that is first in its sequence. */
  fail(entry: Entry, failedAttempt: FailedAttempt, how: "settled" | "withdrawn", lost: boolean = false): void {
    const { feed } = entry;
    const failure = afterFailedAttempt(
      this.subscription.group.settings,
      entry,
      entry.failure,
      failedAttempt,
      this.deps.clock.wallMs(),
    );
    this.counts.failed++;
    this.takeBack(entry, how);
    if (!entry.failure) this.pass(entry);
    if (!lost) this.clearSuspect(entry);
    this.draftOf(feed).setFailure(failure);
    entry.failure = failure;
    feed.failed.set(entry.offset, entry);
    if (failure.state === FailureState.EXHAUSTED) this.exhausted.push(entry);
    this.offer(entry);
    if (entry.sequence) this.review(entry.sequence);
    this.listener.moved(feed);
    this.writeIfFull();
  }

  /** Ends an entry's lease at no cost in attempts. */
  recall(entry: Entry, how: "released" | "withdrawn"): void {
    this.takeBack(entry, how);
    this.offer(entry);
  }

  markSuspect(entry: Entry): void {
    entry.suspect = true;
    this.draftOf(entry.feed).suspected.add(entry.offset, entry.offset + 1);
  }

  /** Drops a waiting entry whose message is gone. A trim has counted its own; damage is counted here. */
  lose(entry: Entry, cause: "trimmed" | "damaged"): void {
    if (cause === "damaged") {
      this.settle(entry);
      this.draftOf(entry.feed).miss(entry.offset, entry.offset + 1);
    }
    this.remove(entry, true);
  }

  /** Drops what a trim has taken from a feed's sequences, so that nothing new waits behind it. */
  dropTrimmed(feed: Feed): void {
    for (const sequence of [...feed.sequences.values()]) {
      const { parking } = sequence;
      const gone: Entry[] = [];
      for (let entry = sequence.firstWaiting; entry && feed.isTrimmed(entry.offset); entry = entry.next) {
        if (entry.isTrimmed) gone.push(entry);
      }
      if (parking && feed.isTrimmed(parking.through)) {
        sequence.parking = { ...parking, next: parking.through + 1 };
        this.review(sequence);
      }
      for (const entry of gone) this.lose(entry, "trimmed");
    }
  }

  /** Follows a change that an operator, a trim or a burial made to a stored failure. */
  reconcile(feed: Feed, offset: number): void {
    const failure: Failure | undefined = feed.progress.failures.get(offset);
    let entry = feed.failed.get(offset);
    if (entry?.member) return;
    if (!failure) return entry && this.remove(entry, true);
    if (!entry) feed.failed.set(offset, (entry = this.admit(feed, offset, failure.orderKey)));
    entry.failure = failure;
    entry.suspect = feed.progress.suspects.has(offset);
    this.offer(entry);
  }

  /** Forgets everything of these feeds, whose leases have been recalled. */
  discard(feeds: ReadonlySet<Feed>): void {
    if (feeds.size === 0) return;
    const forget = (entry: Entry): void => {
      if (entry.gone || !feeds.has(entry.feed)) return;
      entry.gone = true;
      this.unhold(entry);
      this.waitingCount--;
    };
    for (const list of [this.ready, this.suspects])
      for (let index = 0; index < list.size; index++) forget(list.at(index)!);
    for (const { failed, sequences } of feeds) {
      failed.forEach(forget);
      for (const sequence of sequences.values()) {
        for (let entry = sequence.head; entry; entry = entry.next) forget(entry);
        this.flowing.delete(sequence);
      }
    }
  }

  /** Does whatever a sequence needs after it has changed. */
  review(sequence: Sequence): void {
    const { feed, key, head } = sequence;
    if (head?.failure && !head.member && head.next) this.shed(sequence, head, head.next);
    const { parking } = sequence;
    if (parking && parking.entries === 0 && parking.next > parking.through) {
      sequence.parking = undefined;
      this.draftOf(feed).unpark(key, parking.next, 0, false);
      // One record cannot say that a key's parking ended and then began again.
      this.write();
      if (feed.state === "paused") this.listener.moved(feed);
    }
    this.considerRefill(sequence);
    if (!head) {
      if (!sequence.parking) feed.sequences.delete(key);
    } else if (!head.member) this.offer(head);
    else if (sequence.firstWaiting && head.member.options.keepsSequence) this.flowing.add(sequence);
  }

  private writeIfFull(): void {
    if (this.draft.isFull) this.write();
  }

  private considerRefill(sequence: Sequence): void {
    const { parking, feed, head, waitingCount } = sequence;
    if (!parking || parking.refilling || parking.next > parking.through || !feed.caughtUp) return;
    if (head?.failure || waitingCount > (this.isCrowded ? 0 : SEQUENCE_WAITING_MAX / 2)) return;
    parking.refilling = true;
    this.listener.wantsRefill(sequence, parking);
  }

  /** Parks the entries behind a failed one. They may wait for hours, and others need the room. */
  private shed(sequence: Sequence, head: Entry, first: Entry): void {
    const { feed, key, parking } = sequence;
    const behind: Entry[] = [];
    for (let entry: Entry | undefined = first; entry; entry = entry.next) behind.push(entry);
    for (const entry of behind) this.unhold(entry);
    // A parked stretch can hold only messages of one key that are all still to come, and in the queue.
    if (key === "" || !feed.caughtUp || behind.some(({ failure }) => failure) || first.isTrimmed) return;
    for (const entry of behind) {
      if (!entry.parked) this.draftOf(feed).park(key, entry.offset);
      entry.gone = true;
    }
    this.waitingCount -= behind.length;
    sequence.cutAfter(head);
    const through = Math.max(parking?.through ?? 0, behind.at(-1)!.offset);
    sequence.parking = { next: first.offset, through, entries: 0, refilling: false };
  }

  private sequenceOf(feed: Feed, key: string): Sequence {
    let sequence = feed.sequences.get(key);
    if (!sequence) feed.sequences.set(key, (sequence = new Sequence(feed, key)));
    return sequence;
  }

  /** Ends an entry's lease, and those behind it in its sequence. They all wait again. */
  private takeBack(entry: Entry, how: "settled" | "released" | "withdrawn"): void {
    const member = entry.member!;
    const nowMs = this.deps.clock.monotonicMs();
    let count = 0;
    for (let at: Entry | undefined = entry; at?.member; at = at.next, count++) {
      member.takeBack(at, at === entry ? how : "withdrawn");
      at.sinceMs = nowMs;
    }
    entry.sequence?.rewind(entry, count);
    this.waitingCount += count;
  }

  private settle(entry: Entry): void {
    if (entry.failure) this.draftOf(entry.feed).resolved.push(entry.offset);
    else this.pass(entry);
    this.clearSuspect(entry);
  }

  /** Takes it out of the scan's care, or its parked key's. */
  private pass(entry: Entry): void {
    if (entry.parked) this.draftOf(entry.feed).unpark(entry.orderKey, entry.offset + 1, 1, false);
    else this.draft.pass(entry.feed.queue, entry.offset);
    this.unpark(entry);
  }

  private unpark(entry: Entry): void {
    if (entry.parked) entry.sequence!.parking!.entries--;
    entry.parked = false;
  }

  private clearSuspect(entry: Entry): void {
    if (entry.suspect) this.draftOf(entry.feed).trusted.add(entry.offset, entry.offset + 1);
    entry.suspect = false;
  }

  private unhold(entry: Entry): void {
    if (entry.message) this.heldBytes -= entry.message.end - entry.message.start;
    entry.message = undefined;
  }

  private remove(entry: Entry, wasWaiting: boolean): void {
    const { feed, sequence } = entry;
    entry.gone = true;
    this.unhold(entry);
    this.unpark(entry);
    if (wasWaiting) this.waitingCount--;
    if (entry.failure) feed.failed.delete(entry.offset);
    sequence?.remove(entry, wasWaiting);
    if (sequence) this.review(sequence);
    if (feed.state === "paused") this.listener.moved(feed);
  }
}

function isOut(entry: Entry): boolean {
  return entry.gone || entry.member !== undefined;
}
