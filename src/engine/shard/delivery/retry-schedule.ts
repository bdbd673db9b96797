/**
 * When one subscription's failed messages are due again. The dispatch core takes them from here, in bounded batches.
 * Those that were spilled are here as their pages, which have to be loaded first.
 */
import type { Failure } from "../../../../gen/gantry/store/v1/records_pb.js";
import { DueHeap } from "../../../common/util/due-heap.js";
import type { Page } from "../../state/groups/failure-pages.js";
import type { Subscription } from "../../state/groups/groups.js";
import { dueTimeOf, isSequenced } from "../../state/groups/retry-policy.js";
import type { DueRetry } from "./dispatch/dispatch-core.js";

interface Place {
  readonly queue: number;
  readonly offset: number;
}

export interface PagePlace {
  readonly queue: number;
  readonly position: number;
}

/** What is scheduled at one priority. */
interface Timetable {
  readonly priority: number;
  readonly failures: DueHeap<Place>;
  readonly pages: DueHeap<PagePlace>;
}

export class RetrySchedule {
  /** Highest priority first, so that an urgent retry never waits behind others that are due. Mostly there is one. */
  private readonly timetables: Timetable[] = [];
  /** A failure that blocks a sequence is added several times in a row. Only the first time makes an entry. */
  private lastAdded: Failure | undefined;

  constructor(
    private readonly subscription: Subscription,
    /** How many due retries of a priority the core would take now. */
    private readonly roomFor: (priority: number) => number,
  ) {
    const { settings } = subscription.group;
    for (const [queue, { failures, spilled }] of subscription.queues) {
      // The core schedules those that block a sequence when it opens their queue.
      for (const failure of failures.values())
        if (dueTimeOf(failure) < Infinity && !isSequenced(settings, failure.orderKey)) this.add(queue, failure);
      for (const { position } of spilled.all()) this.addPage({ queue, position });
    }
  }

  /** When the next failure, or page, is due that there is room for. By the wall clock, or Infinity. */
  nextDueMs(withPages: boolean): number {
    let dueMs = Infinity;
    for (const { priority, failures, pages } of this.timetables)
      if (this.roomFor(priority) > 0)
        dueMs = Math.min(dueMs, failures.nextDueMs, withPages ? pages.nextDueMs : Infinity);
    return dueMs;
  }

  /** The failure must be stored by now. Adding it twice is harmless. */
  add(queue: number, failure: Failure): void {
    const { priority, retryAtMs, offset } = failure;
    if (failure !== this.lastAdded) this.timetableOf(priority).failures.push(retryAtMs, { queue, offset });
    this.lastAdded = failure;
  }

  /** Call it for a new page, and whenever failures were taken from one. */
  addPage(place: PagePlace): void {
    const page = this.page(place);
    if (page) this.timetableOf(page.priority).pages.push(page.dueAtMs, place);
  }

  /** As many as there is room for. The failures are as they are stored at this moment. */
  takeDue(wallMs: number): DueRetry[] {
    const due: DueRetry[] = [];
    this.lastAdded = undefined;
    for (const { priority, failures } of this.timetables) {
      for (let room = this.roomFor(priority); room > 0; room--) {
        const place = failures.takeDue(wallMs);
        if (!place) break;
        due.push({ queue: place.queue, failure: this.stored(place)! });
      }
    }
    return due;
  }

  /**
   * A page that is due before every failure of its priority in memory. That rule loads pages no faster than their
   * failures are retried.
   */
  takeDuePage(wallMs: number): PagePlace | undefined {
    for (const { priority, failures, pages } of this.timetables) {
      const page = this.roomFor(priority) > 0 && pages.nextDueMs < failures.nextDueMs && pages.takeDue(wallMs);
      if (page) return page;
    }
    return undefined;
  }

  private timetableOf(priority: number): Timetable {
    let timetable = this.timetables.find((one) => one.priority === priority);
    if (timetable) return timetable;
    timetable = {
      priority,
      failures: new DueHeap((place, dueMs) => this.stored(place)?.retryAtMs === dueMs),
      pages: new DueHeap((place, dueMs) => this.page(place)?.dueAtMs === dueMs),
    };
    this.timetables.push(timetable);
    this.timetables.sort((a, b) => b.priority - a.priority);
    return timetable;
  }

  private stored({ queue, offset }: Place): Failure | undefined {
    const failure = this.subscription.queue(queue).failures.get(offset);
    return failure && dueTimeOf(failure) < Infinity ? failure : undefined;
  }

  private page({ queue, position }: PagePlace): Page | undefined {
    return this.subscription.queue(queue).spilled.get(position);
  }
}
