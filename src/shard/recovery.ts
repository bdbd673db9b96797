import type { EventInit } from "../messaging/records.js";
import { ShardState } from "../messaging/shard-state.js";
import type { QueueState } from "../messaging/topics.js";
import type { Damage, RecordRef, Replayer, SnapshotSections } from "../storage/log-store.js";

/** Rebuilds a shard's state from a snapshot and the records after it. */
export class Recovery implements Replayer {
  readonly state: ShardState;
  private damagedBytes: number = 0;
  /** For each queue with a run after some damage: how much damage there had been by then. */
  private readonly seen: Map<QueueState, number> = new Map();

  constructor(shard: number) {
    this.state = new ShardState(shard);
  }

  restore(sections: SnapshotSections): void {
    this.state.restore(sections);
  }

  replay(record: Buffer, _ref: RecordRef, segment: number): void {
    const added = this.state.apply(record, segment);
    if (added && this.damagedBytes > 0) this.seen.set(added.queue, this.damagedBytes);
  }

  skip({ start, end }: Damage): void {
    this.damagedBytes += end - start;
  }

  /**
   * A run names its offsets, so a queue with one after the damage goes on correctly. Any other may have had its last
   * messages in there, at a byte each at the least, and must not give their offsets out again.
   */
  jumps(): EventInit[] {
    if (this.damagedBytes === 0) return [];
    return [...this.state.topics.byId.values()].flatMap((topic): EventInit[] => {
      const next: Record<number, number> = {};
      // Damage may also have taken the definition that names a queue.
      for (const number of new Set([...topic.ownQueues, ...topic.queues.keys()])) {
        const queue = topic.queue(number);
        const unseenBytes = this.damagedBytes - (this.seen.get(queue) ?? 0);
        if (unseenBytes > 0) next[number] = queue.next + unseenBytes;
      }
      return Object.keys(next).length > 0 ? [{ case: "offsetsJumped", value: { topicId: topic.id, next } }] : [];
    });
  }
}
