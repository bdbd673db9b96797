/**
 * Counts each queue's held messages, for reports and for `maxBytes`. They have to be read for that, so a count may take
 * many rounds. Until it is complete it is too low, which removes no message too early.
 */
import { heldIn, holdersOf } from "../../state/held-messages.js";
import { framedBytes, runEnd } from "../../state/records/run.js";
import { NOTHING_HELD, type QueueState, type TopicState } from "../../state/topics.js";
import type { Needs } from "../parts.js";

/** What one round may read, for all topics. A read costs at least `min`, even if it finds nothing. */
const ROUND_BYTES = 32 * 1024 * 1024;
const READ_BYTES = { min: 16 * 1024, max: 256 * 1024 };
const QUEUES_PER_TURN = 128;

/** A count that has got as far as `next`, while the holds that start below `next` added up to `mark`. */
interface Count {
  readonly next: number;
  readonly mark: number;
}

export class HeldSizes {
  private readonly counts: WeakMap<QueueState, Count> = new WeakMap();
  private bytesLeft: number = 0;

  constructor(private readonly deps: Needs<"state" | "reader" | "background">) {}

  beginRound(): void {
    this.bytesLeft = ROUND_BYTES;
  }

  async refresh(topic: TopicState): Promise<void> {
    const holding = [...topic.queues.values()].filter(({ heldFrom, earliest }) => heldFrom < earliest);
    for (const [index, queue] of holding.entries()) {
      if (index > 0 && index % QUEUES_PER_TURN === 0) await this.deps.background.yieldTurn();
      await this.count(topic, queue);
    }
  }

  private async count(topic: TopicState, queue: QueueState): Promise<void> {
    const { state, reader, background } = this.deps;
    for (let from = this.resume(topic, queue); from < queue.earliest && this.bytesLeft > 0;) {
      const { runs, next } = await reader.runs(topic, queue.number, from, queue.earliest, READ_BYTES.max);
      if (this.resume(topic, queue) !== from) return;
      let { messages, bytes } = queue.held;
      for (const run of runs) {
        const held = heldIn(state, topic, run);
        messages += held.filter(({ offset }) => offset >= from && offset < next).length;
        // A run that ends above the earliest offset is in the queue's own size.
        if (runEnd(run) > from && runEnd(run) <= next) bytes += held.reduce((sum, one) => sum + framedBytes(one), 0);
      }
      queue.held = { messages, bytes };
      this.counts.set(queue, { next, mark: this.markBelow(topic, queue, next) });
      this.bytesLeft -= runs.reduce((sum, { record }) => sum + record.length, READ_BYTES.min);
      from = next;
      await background.yieldTurn();
    }
  }

  /** Where the count goes on. It starts again if a message that it has counted may have been released. */
  private resume(topic: TopicState, queue: QueueState): number {
    const count = this.counts.get(queue);
    if (count && count.next > queue.heldFrom && count.mark === this.markBelow(topic, queue, count.next))
      return count.next;
    this.counts.delete(queue);
    queue.held = NOTHING_HELD;
    return queue.heldFrom;
  }

  /** Falls whenever a message below `end` is released, because its failure ends or its parked key moves on. */
  private markBelow(topic: TopicState, queue: QueueState, end: number): number {
    let mark = 0;
    for (const { failures, spilled, parked } of holdersOf(this.deps.state, topic, queue.number)) {
      mark += spilled.countBelow(end, "held");
      for (const { offset, deadLetter } of failures.values()) if (deadLetter === 0 && offset < end) mark++;
      for (const { from } of parked.values()) mark += 2 * Math.max(0, end - from);
    }
    return mark;
  }
}
