/**
 * Rebuilds a shard's state at its start, and measures what damage in the log may hide. Queues then jump past every
 * offset that a lost message may have had, so no offset is used twice.
 */
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { JumpCause } from "../../../gen/gantry/v1/topic_pb.js";
import type { EventInit } from "../state/records/records.js";
import { ShardState } from "../state/shard-state.js";
import { estimateSnapshotBytes } from "../state/snapshot-size.js";
import type { QueueState } from "../state/topics.js";
import type { Damage, RecordRef, Replayer, SnapshotSections } from "../log/log-store.js";

/** Rebuilds a shard's state from a snapshot and the records after it. */
export class Recovery implements Replayer {
  readonly state: ShardState;
  private damagedBytes: number = 0;
  /** For each queue with a run after some damage: how much damage there had been by then. */
  private readonly damageBeforeLastRun: Map<QueueState, number> = new Map();

  constructor(shard: number) {
    this.state = new ShardState(shard);
  }

  restore(sections: SnapshotSections): void {
    this.state.restore(sections);
  }

  replay(record: Buffer, _ref: RecordRef, segment: number): void {
    const added = this.state.apply(record, segment);
    if (added && this.damagedBytes > 0) this.damageBeforeLastRun.set(added.queue, this.damagedBytes);
  }

  estimateSnapshotBytes(): number {
    return estimateSnapshotBytes(this.state);
  }

  skip({ start, end }: Damage): void {
    this.damagedBytes += end - start;
  }

  /**
   * How many offsets the damage may hide in a queue. A run names its offsets, so damage before the queue's last run hides
   * none. Damage after it may have held messages of at least one byte each, and their offsets must not be reused.
   */
  hiddenOffsets(queue: QueueState | undefined): number {
    return this.damagedBytes - ((queue && this.damageBeforeLastRun.get(queue)) ?? 0);
  }

  get metDamage(): boolean {
    return this.damagedBytes > 0;
  }
}

/**
 * The records that move each queue on by its `distance`. A loss may have taken a whole topic too, so `assigned` says
 * which topics the name server has on this shard.
 */
export function jumpRecords(
  { topics, droppedIds, shard }: ShardState,
  assigned: readonly TopicDefinition[],
  why: { cause: JumpCause; timeMs: number },
  distance: (queue: QueueState | undefined) => number,
): EventInit[] {
  const unlogged = assigned.filter(
    ({ id, version }) => !droppedIds.has(id) && version > (topics.byId.get(id)?.definition.version ?? 0),
  );
  const definitions = [...[...topics.byId.values()].map(({ definition }) => definition), ...unlogged];
  const jumps = [...new Map(definitions.map((one) => [one.id, one])).values()].flatMap(
    ({ id, queueShards }): EventInit[] => {
      const used = topics.byId.get(id)?.queues ?? new Map<number, QueueState>();
      const next: Record<number, number> = {};
      for (const number of [...queueShards.flatMap((on, queue) => (on === shard ? [queue] : [])), ...used.keys()]) {
        const queue = used.get(number);
        if (distance(queue) > 0) next[number] = (queue?.next ?? 0) + distance(queue);
      }
      return Object.keys(next).length > 0 ? [{ case: "offsetsJumped", value: { topicId: id, next, ...why } }] : [];
    },
  );
  return [...unlogged.map((value): EventInit => ({ case: "topicDefined", value })), ...jumps];
}
