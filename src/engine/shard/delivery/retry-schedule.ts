/**
 * When one subscription's failed messages are due again. The dispatch core takes them from here, in bounded batches.
 * Those that were spilled are here as their pages, which have to be loaded first.
 */
import { type Failure, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { DueHeap } from "../../../common/util/due-heap.js";
import type { Page } from "../../state/groups/failure-pages.js";
import type { Subscription } from "../../state/groups/groups.js";
import type { DueRetry } from "./dispatch/dispatch-core.js";

interface Place {
  readonly queue: number;
  readonly offset: number;
}

export interface PagePlace {
  readonly queue: number;
  readonly position: number;
}

export class RetrySchedule {
  private readonly heap: DueHeap<Place> = new DueHeap((place, dueMs) => this.stored(place)?.retryAtMs === dueMs);
  private readonly pages: DueHeap<PagePlace> = new DueHeap((place, dueMs) => this.page(place)?.dueAtMs === dueMs);
  /** One that blocks a sequence is added several times in a row, and would take as many entries. */
  private lastAdded: Failure | undefined;

  constructor(private readonly subscription: Subscription) {
    for (const [queue, { failures, spilled }] of subscription.queues) {
      for (const failure of failures.values()) if (failure.state === FailureState.RETRYING) this.add(queue, failure);
      for (const { position } of spilled.all()) this.addPage({ queue, position });
    }
  }

  /** By the wall clock, or Infinity. */
  get nextDueMs(): number {
    return this.heap.nextDueMs;
  }

  get nextPageDueMs(): number {
    return this.pages.nextDueMs;
  }

  /** The failure must be stored by now. Adding it twice is harmless. */
  add(queue: number, failure: Failure): void {
    if (failure !== this.lastAdded) this.heap.push(failure.retryAtMs, { queue, offset: failure.offset });
    this.lastAdded = failure;
  }

  /** Call it for a new page, and whenever failures were taken from one. */
  addPage(place: PagePlace): void {
    const page = this.page(place);
    if (page) this.pages.push(page.dueAtMs, place);
  }

  /** The failures are as they are stored at this moment. */
  takeDue(wallMs: number, countMax: number): DueRetry[] {
    const due: DueRetry[] = [];
    this.lastAdded = undefined;
    while (due.length < countMax) {
      const place = this.heap.takeDue(wallMs);
      if (!place) break;
      due.push({ queue: place.queue, failure: this.stored(place)! });
    }
    return due;
  }

  /** A page that is due before every failure in memory. So pages are loaded no faster than they are worked off. */
  takeDuePage(wallMs: number): PagePlace | undefined {
    return this.pages.nextDueMs < this.heap.nextDueMs ? this.pages.takeDue(wallMs) : undefined;
  }

  private stored({ queue, offset }: Place): Failure | undefined {
    const failure = this.subscription.queue(queue).failures.get(offset);
    return failure?.state === FailureState.RETRYING ? failure : undefined;
  }

  private page({ queue, position }: PagePlace): Page | undefined {
    return this.subscription.queue(queue).spilled.get(position);
  }
}
