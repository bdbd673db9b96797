/**
 * Which client holds each locked queue. Only changes of the holder are logged, and not renewals. That is enough for a
 * new leader not to grant a lock which its holder still trusts.
 */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { type QueuesLocked, QueuesLockedSchema } from "../../../gen/gantry/store/v1/records_pb.js";
import { LocksSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";

export interface QueueLock {
  readonly topicId: string;
  readonly group: string;
  readonly queue: number;
  readonly client: string;
}

function keyOf(topicId: string, group: string, queue: number): string {
  return `${topicId}/${group}/${queue}`;
}

export class QueueLocks {
  private readonly locks: Map<string, QueueLock> = new Map();

  get size(): number {
    return this.locks.size;
  }

  all(): Iterable<QueueLock> {
    return this.locks.values();
  }

  get(topicId: string, group: string, queue: number): QueueLock | undefined {
    return this.locks.get(keyOf(topicId, group, queue));
  }

  apply({ topicId, group, queues, client }: QueuesLocked): void {
    for (const queue of queues) {
      if (client === "") this.locks.delete(keyOf(topicId, group, queue));
      else this.locks.set(keyOf(topicId, group, queue), { topicId, group, queue, client });
    }
  }

  save(): Uint8Array {
    const locks = [...this.all()].map(({ queue, ...lock }) => create(QueuesLockedSchema, { ...lock, queues: [queue] }));
    return toBinary(LocksSectionSchema, create(LocksSectionSchema, { locks }));
  }

  restore(section: Uint8Array): void {
    for (const locked of fromBinary(LocksSectionSchema, section).locks) this.apply(locked);
  }
}
