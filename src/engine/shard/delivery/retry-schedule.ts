/** When one subscription's failed messages are due again. The dispatch core takes them from here, in bounded batches. */
import { type Failure, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { DueHeap } from "../../../common/util/due-heap.js";
import type { Subscription } from "../../state/groups/groups.js";
import type { DueRetry } from "./dispatch/dispatch-core.js";

export class RetrySchedule {
  private readonly heap: DueHeap<DueRetry> = new DueHeap((retry, dueMs) => this.stored(retry)?.retryAtMs === dueMs);

  constructor(private readonly subscription: Subscription) {
    for (const [queue, { failures }] of subscription.queues)
      for (const failure of failures.values()) if (failure.state === FailureState.RETRYING) this.add(queue, failure);
  }

  /** By the wall clock, or Infinity. */
  get nextDueMs(): number {
    return this.heap.nextDueMs;
  }

  /** The failure must be stored by now. Adding it twice is harmless. */
  add(queue: number, failure: Failure): void {
    this.heap.push(failure.retryAtMs, { queue, failure });
  }

  /** The failures are as they are stored at this moment. */
  takeDue(wallMs: number, countMax: number): DueRetry[] {
    const due: DueRetry[] = [];
    while (due.length < countMax) {
      const retry = this.heap.takeDue(wallMs);
      if (!retry) break;
      due.push({ queue: retry.queue, failure: this.stored(retry)! });
    }
    return due;
  }

  private stored({ queue, failure: { offset } }: DueRetry): Failure | undefined {
    const failure = this.subscription.queue(queue).failures.get(offset);
    return failure?.state === FailureState.RETRYING ? failure : undefined;
  }
}
