/**
 * For a group in key order, counts messages in the log where stored progress has no exact number: a parked key's
 * messages after a trim or a change of filter, and a blocked key's messages that are not parked yet.
 */
import type { Failure, ParkedKey } from "../../../../gen/gantry/store/v1/records_pb.js";
import type { Subscription } from "../../state/groups/groups.js";
import { isUntried } from "../../state/groups/retry-policy.js";
import type { MessageFilter } from "../../state/filter/message-filter.js";
import type { TopicState } from "../../state/topics.js";
import type { Needs } from "../parts.js";

/** How many reads of the log one report may cost. A longer count goes on in the next report. */
const READS_PER_REPORT = 2048;
const READS_AT_ONCE = 128;
/** Queues, failures and parked keys that a report works through between two turns of the event loop. */
export const ROWS_AT_ONCE = 8192;

/** A count of one key's messages from offset `from`, which has got as far as `next`. */
interface Count {
  readonly from: number;
  /** The count holds only for this filter. */
  readonly passes: MessageFilter;
  next: number;
  found: number;
}

interface Recount extends Count {
  readonly heldFrom: number;
  /** The parked stretch when the recount began. */
  readonly until: number;
  readonly stored: number;
}

interface Job {
  readonly count: Count;
  readonly queue: number;
  readonly key: string;
  readonly until: number;
  includes(offset: number): boolean;
}

/** An entry lasts as long as the stored state that it is about, so these maps need no bound of their own. */
const recounts: WeakMap<ParkedKey, Recount> = new WeakMap();
const tails: WeakMap<Failure, Count> = new WeakMap();

/** The first failed message of each order key in a queue. */
export function blockingFailures(subscription: Subscription, queue: number): Map<string, Failure> {
  const blocking = new Map<string, Failure>();
  for (const failure of subscription.queue(queue).failures.values()) {
    const { orderKey, offset } = failure;
    if (!isUntried(failure) && orderKey !== "" && offset < (blocking.get(orderKey)?.offset ?? Infinity))
      blocking.set(orderKey, failure);
  }
  return blocking;
}

/** As many as one report can start. Those that are furthest behind go first, so that each has its turn in time. */
function mostUrgent(jobs: Job[]): Job[] {
  return jobs.sort((a, b) => a.count.next - b.count.next).slice(0, READS_PER_REPORT);
}

export class KeyCounts {
  private readsLeft: number = READS_PER_REPORT;

  /** Make one for each report. */
  constructor(
    private readonly deps: Needs<"reader" | "background">,
    private readonly topic: TopicState,
  ) {}

  /** Reads what `parked` and `unparkedBehind` need to be exact. */
  async refresh(subscription: Subscription): Promise<void> {
    let jobs: Job[] = [];
    let rows = 0;
    for (const [queue, { heldCount }] of subscription.queues) {
      if (rows >= ROWS_AT_ONCE) {
        rows = 0;
        await this.deps.background.yieldTurn();
      }
      rows += heldCount;
      for (const job of this.jobsOf(subscription, queue))
        if (job.count.next < job.until && jobs.push(job) === 2 * READS_PER_REPORT) jobs = mostUrgent(jobs);
    }
    for (const { count, queue, key, until, includes } of mostUrgent(jobs)) {
      while (count.next < until && this.readsLeft-- > 0) {
        // A read that memory answers gives no other work its turn.
        if (this.readsLeft % READS_AT_ONCE === 0) await this.deps.background.yieldTurn();
        const from = count.next;
        if (from >= until) break;
        const { messages, next } = await this.deps.reader.messagesOfKey(this.topic, queue, key, {
          from,
          until,
          limit: Infinity,
        });
        // Another report may have counted this stretch meanwhile.
        if (count.next !== from) continue;
        count.next = next;
        count.found += messages.filter((message) => includes(message.offset) && count.passes(message)).length;
      }
    }
  }

  /** How many messages of a parked key the group will still get. */
  parked(subscription: Subscription, queue: number, parked: ParkedKey): number {
    const recount = this.recountOf(subscription, queue, parked);
    if (!recount || recount.next < recount.until) return parked.count;
    // What has been parked or settled since changes the stored count and the true one alike.
    return Math.max(0, parked.count - recount.stored + recount.found);
  }

  /** How many parked messages were removed. Stored progress counts them as missed only when their key is unparked. */
  cutFromParked(subscription: Subscription, queue: number): number {
    let count = 0;
    for (const parked of subscription.queue(queue).parked.values())
      if (parked.cut) count += Math.max(0, parked.count - this.parked(subscription, queue, parked));
    return count;
  }

  /** How many messages wait behind a failed one, past those that are parked. */
  unparkedBehind(subscription: Subscription, queue: number, failure: Failure): number {
    return this.tailOf(subscription, queue, failure).found;
  }

  private *jobsOf(subscription: Subscription, queue: number): Generator<Job> {
    const progress = subscription.queue(queue);
    const { heldFrom, committedNext } = this.topic.queue(queue);
    for (const parked of progress.parked.values()) {
      if (!parked.cut && !parked.refiltered) continue;
      const { key, from, through, count: stored } = parked;
      const { passes } = subscription.group;
      const count = this.recountOf(subscription, queue, parked) ?? {
        ...{ from, passes, next: from, found: 0 },
        ...{ heldFrom, until: through + 1, stored },
      };
      recounts.set(parked, count);
      yield { count, queue, key, until: count.until, includes: () => true };
    }
    if (progress.failures.size === 0) return;
    for (const [key, failure] of blockingFailures(subscription, queue)) {
      const count = this.tailOf(subscription, queue, failure);
      count.next = progress.passed.nextAbsent(count.next);
      yield { count, queue, key, until: committedNext, includes: (offset) => !progress.passed.has(offset) };
    }
  }

  private recountOf({ group }: Subscription, queue: number, parked: ParkedKey): Recount | undefined {
    const recount = recounts.get(parked);
    const { heldFrom } = this.topic.queue(queue);
    return recount?.passes === group.passes && recount.heldFrom === heldFrom ? recount : undefined;
  }

  private tailOf(subscription: Subscription, queue: number, failure: Failure): Count {
    const { passes } = subscription.group;
    const through = subscription.queue(queue).parked.get(failure.orderKey)?.through ?? 0;
    const from = Math.max(Math.max(failure.offset, through) + 1, this.topic.queue(queue).heldFrom);
    let count = tails.get(failure);
    if (count?.from !== from || count.passes !== passes)
      tails.set(failure, (count = { from, passes, next: from, found: 0 }));
    return count;
  }
}
