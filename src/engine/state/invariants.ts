/**
 * What every record that a leader writes must keep true. The journal checks an append before it reaches the log, so a
 * bug in a decision is refused, and is never stored or replicated.
 *
 * Replay and followers do not check these. They may have skipped damaged records, and must go on from what is left.
 */
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { invariant } from "../../common/model/errors.js";
import { type Event, isCarried } from "./records/records.js";
import { readRun } from "./records/run.js";
import type { ShardState } from "./shard-state.js";

/** `event` is absent for a run or a carried copy. `state` is the state before the append that holds the record. */
export function assertWritable(state: ShardState, record: Buffer, event: Event | undefined): void {
  if (event) return assertEvent(state, event);
  if (isCarried(record)) return;
  const { topicId, queue, firstOffset } = readRun(record);
  const next = state.topics.byId.get(topicId)?.queue(queue).next ?? 0;
  if (firstOffset < next) invariant(false, "an offset must name one message", { topicId, queue, firstOffset, next });
}

function assertEvent({ topics, groups, timers, transactions }: ShardState, { case: kind, value }: Event): void {
  switch (kind) {
    case "trim":
      for (const { queue, earliest, heldFrom = earliest } of value.queues) {
        const { earliest: before = 0, heldFrom: heldBefore = 0 } = topics.byId.get(value.topicId)?.queue(queue) ?? {};
        const holds = earliest >= before && heldFrom >= heldBefore && heldFrom <= earliest;
        invariant(holds, "a trim must not bring messages back", { queue, earliest, before, heldFrom, heldBefore });
      }
      return;
    case "offsetsJumped":
      for (const [queue, next] of Object.entries(value.next)) {
        const before = topics.byId.get(value.topicId)?.queue(Number(queue)).next ?? 0;
        invariant(next >= before, "offsets must jump forward", { queue, next, before });
      }
      return;
    case "deadLetter": {
      const { number } = value;
      const last = groups.byId.get(value.groupId)?.lastDeadLetter ?? 0;
      return invariant(number > last, "a number must name one dead letter", { number, last });
    }
    case "delayed": {
      const { wheel, dueAtMs } = value.slot!;
      const firedToMs = timers.wheels.get(wheel)?.cursor.dueAtMs ?? 0;
      return invariant(dueAtMs >= firedToMs, "a timer must not be set behind its cursor", { dueAtMs, firedToMs });
    }
    case "timersFired": {
      const { wheel, dueAtMs, number } = value.through!;
      // A record that enqueues nothing may only retire a wheel.
      const holds = Object.keys(value.enqueued).length === 0 || timers.isAhead(value.through!);
      return invariant(holds, "a timer must fire once", { wheel, dueAtMs, number });
    }
    case "transactionStep": {
      const { epoch, serial } = value.id!;
      const holds = value.outcome === Outcome.UNSPECIFIED || transactions.get(value.id!) !== undefined;
      return invariant(holds, "a transaction must have one outcome", { epoch, serial });
    }
    default:
  }
}
