/** Grants locks on queues, and lets them run out. A lock outlasts its client's connection, since the client trusts it. */
import type { LockRequest } from "../../../../gen/gantry/peer/v1/offsets_pb.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { QueueLock } from "../../state/queue-locks.js";
import type { EventInit } from "../../state/records/records.js";
import type { TopicState } from "../../state/topics.js";
import { ownQueues } from "../delivery/positions.js";
import type { Needs } from "../parts.js";
import { atShardLimit } from "./refusals.js";

/** Clients renew a lock every 20 s, and trust it for 30 s. */
const LOCK_MS = 60_000;

export class LockKeeper {
  private readonly renewedAtMs: WeakMap<QueueLock, number> = new WeakMap();
  /** The last leader may have renewed any lock until now. */
  private readonly startedAtMs: number;

  constructor(private readonly deps: Needs<"state" | "journal" | "clock">) {
    this.startedAtMs = deps.clock.monotonicMs();
  }

  /** Returns the queues that the client holds afterwards. */
  lock(topic: TopicState, { groupName: group, client, queues: asked, release }: LockRequest): number[] {
    const { state, journal, clock } = this.deps;
    const queues = asked.length > 0 ? ownQueues(topic, asked) : [];
    const lockOf = (queue: number): QueueLock | undefined => state.locks.get(topic.id, group, queue);
    const isOwn = (queue: number): boolean => lockOf(queue)?.client === client;
    const changed = queues.filter((queue) => (release ? isOwn(queue) : !isOwn(queue) && this.isFree(lockOf(queue))));
    if (changed.length > 0) {
      if (!release && state.locks.size + changed.length > LIMITS.queueLocks)
        throw atShardLimit(state.shard, LIMITS.queueLocks, "locked queues");
      const value = { topicId: topic.id, group, queues: changed, client: release ? "" : client };
      journal.write([{ case: "queuesLocked", value }]);
    }
    const held = queues.filter(isOwn);
    for (const queue of held) this.renewedAtMs.set(lockOf(queue)!, clock.monotonicMs());
    return held;
  }

  /** Logs the end of the locks that have run out, or each new leader would keep them for another term. */
  sweep(): void {
    const { state, journal } = this.deps;
    const records = [...state.locks.all()]
      .filter((lock) => this.isFree(lock))
      .map(({ topicId, group, queue }): EventInit => {
        return { case: "queuesLocked", value: { topicId, group, queues: [queue] } };
      });
    if (records.length > 0 && !journal.stopped) journal.writeInParts(records);
  }

  private isFree(lock: QueueLock | undefined): boolean {
    return !lock || this.deps.clock.monotonicMs() - (this.renewedAtMs.get(lock) ?? this.startedAtMs) >= LOCK_MS;
  }
}
