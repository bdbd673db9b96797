/** Records which messages a log really holds, to compare them with what its state expects. */
import type { ParkedKey } from "../../../gen/gantry/store/v1/records_pb.js";
import { unpackOffsets } from "../state/groups/packed-offsets.js";
import type { QueueProgress } from "../state/groups/queue-progress.js";
import { stretchesOf } from "../state/jumps.js";
import { RangeSet } from "../../common/util/range-set.js";
import { decodeEvent, isIndexedEvent, isRun } from "../state/records/records.js";
import { holdersOf } from "../state/held-messages.js";
import { denseRuns, readRun, runEnd } from "../state/records/run.js";
import type { ShardState } from "../state/shard-state.js";
import { timersIn } from "../state/records/delayed.js";
import type { Slot } from "../state/timers.js";
import type { TopicState } from "../state/topics.js";
import { serialKey } from "../state/transactions.js";
import { quote } from "../../common/model/errors.js";
import { formatMessageId } from "../../common/model/ids.js";

function getOrAdd<Key, Value>(map: Map<Key, Value>, key: Key, make: () => Value): Value {
  return map.get(key) ?? map.set(key, make()).get(key)!;
}

export function topicLabel({ id, name }: Pick<TopicState, "id" | "name">): string {
  return name === "" ? `the topic with id ${id}` : `topic ${quote(name)}`;
}

export class MessageAudit {
  /** By topic id, then queue. */
  readonly offsets: Map<string, Map<number, RangeSet>> = new Map();
  /** By number. */
  private readonly timers: Map<number, { topicId: string; slot: Slot }> = new Map();
  private readonly cancelled: Set<number> = new Set();
  private readonly halves: Set<string> = new Set();
  private readonly outboxBatches: Set<string> = new Set();
  /** By group id. */
  private readonly letters: Map<string, RangeSet> = new Map();

  note(record: Buffer): void {
    if (isRun(record)) {
      const run = readRun(record);
      const queues = getOrAdd(this.offsets, run.topicId, () => new Map<number, RangeSet>());
      const offsets = getOrAdd(queues, run.queue, () => new RangeSet());
      for (const part of denseRuns(run)) offsets.add(part.firstOffset, runEnd(part));
      return;
    }
    if (!isIndexedEvent(record)) return;
    const { case: kind, value } = decodeEvent(record);
    if (kind === "delayed") {
      for (const { held, slot } of timersIn(value))
        this.timers.set(slot!.number, { topicId: held!.topicId, slot: slot! });
    } else if (kind === "delayCancelled") this.cancelled.add(value.slot!.number);
    else if (kind === "half") this.halves.add(serialKey(value.held!.id!));
    else if (kind === "outboxBatch") this.outboxBatches.add(serialKey(value.id!));
    else if (kind === "deadLetter")
      getOrAdd(this.letters, value.groupId, () => new RangeSet()).add(value.number, value.number + 1);
  }

  /** How many of each topic's timers are there and still to fire. */
  pendingTimers(state: ShardState): Map<string, number> {
    const counts = new Map<string, number>();
    for (const [number, { topicId, slot }] of this.timers) {
      if (state.timers.isAhead(slot) && !this.cancelled.has(number))
        counts.set(topicId, (counts.get(topicId) ?? 0) + 1);
    }
    return counts;
  }

  /** A sentence for each thing that the state expects and the log lacks. */
  *losses(state: ShardState): Generator<string> {
    const timers = this.pendingTimers(state);
    for (const topic of state.topics.byId.values()) {
      yield* this.lostOffsets(topic);
      yield* this.lostHeld(state, topic);
      const count = state.timers.pending(topic.id) - (timers.get(topic.id) ?? 0);
      if (count > 0) yield `Delayed messages lost in ${topicLabel(topic)}: ${count}.`;
      for (const { id, deadLetters, settings } of state.groups.ofTopic(topic.id)) {
        const lost = new RangeSet();
        lost.addPairs(deadLetters.toPairs());
        lost.removePairs(this.letters.get(id)?.toPairs() ?? []);
        if (!lost.isEmpty)
          yield `Dead letters lost in group ${quote(settings.name)} of ${topicLabel(topic)}: ${lost.size}.`;
      }
    }
    const labelOf = (id: string): string => topicLabel(state.topics.byId.get(id) ?? { id, name: "" });
    for (const half of state.transactions.all()) {
      if (this.halves.has(serialKey(half))) continue;
      const id = formatMessageId({ ...half, shard: state.shard });
      yield `The half message ${id} in ${labelOf(half.topicId)} is lost: it can only be rolled back.`;
    }
    for (const { id, topicId, count } of state.outbox.all()) {
      if (this.outboxBatches.has(serialKey(id!))) continue;
      yield `Messages lost in the outbox, on their way to ${labelOf(topicId)}: ${count}.`;
    }
  }

  /** Progress names only the last of a key's parked messages, and their number. So this may find fewer than are lost. */
  private *lostHeld(state: ShardState, topic: TopicState): Generator<string> {
    for (const { number, heldFrom, earliest } of topic.queues.values()) {
      const present = this.offsets.get(topic.id)?.get(number) ?? new RangeSet();
      const isGone = (offset: number): boolean => offset < earliest && !present.has(offset);
      const isShort = ({ from, through, count, cut, refiltered }: ParkedKey): boolean =>
        from < earliest &&
        !cut &&
        !refiltered &&
        (isGone(through) || present.countBelow(through + 1) - present.countBelow(from) < count);
      const lacks = ({ failures, spilled, parked }: Readonly<QueueProgress>): boolean =>
        spilled.all().some(({ offsets, redriven }) => !redriven && unpackOffsets(offsets).some(isGone)) ||
        [...failures.values()].some(({ offset, deadLetter }) => deadLetter === 0 && isGone(offset)) ||
        [...parked.values()].some(isShort);
      if (heldFrom < earliest && holdersOf(state, topic, number).some(lacks))
        yield `Failed or blocked messages below offset ${earliest} of queue ${number} in ${topicLabel(topic)} are lost.`;
    }
  }

  private *lostOffsets(topic: TopicState): Generator<string> {
    for (const { number, earliest, next, jumps } of topic.queues.values()) {
      const lost = new RangeSet();
      for (const { start, end, jump } of stretchesOf(jumps, earliest, next)) if (!jump) lost.add(start, end);
      lost.removePairs(this.offsets.get(topic.id)?.get(number)?.toPairs() ?? []);
      for (const { start, end } of lost.toRanges())
        yield `Offsets ${start} to ${end - 1} of queue ${number} in ${topicLabel(topic)} are lost.`;
    }
  }
}
