/**
 * Enqueues delayed messages in due order, and cancels them. The messages and the wheel's new cursor are written in one
 * append, so each timer fires exactly once. Wheels with due timers take turns, so no topic waits for another's backlog.
 */
import type { CancelByKeyRequest } from "../../../../gen/gantry/peer/v1/topic_calls_pb.js";
import type { Delayed } from "../../../../gen/gantry/store/v1/records_pb.js";
import { enqueuedKeysRecords } from "../../state/records/idempotency.js";
import { lookupKeysOf } from "../../state/records/message-fields.js";
import { type EventInit, heldMessage } from "../../state/records/records.js";
import { markDelayed, type StoredMessage } from "../../state/records/run.js";
import { terms } from "../../state/records/terms.js";
import type { Due, Slot, Wheel } from "../../state/timers.js";
import type { TopicState } from "../../state/topics.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { formatMessageId, type MessageId } from "../../../common/model/ids.js";
import { topicNotFound } from "../../../common/model/names.js";
import { DueHeap } from "../../../common/util/due-heap.js";
import type { LogStore, Rank, Space } from "../../log/log-store.js";
import { Alarm } from "../background.js";
import { Enqueuing } from "../send/enqueuing.js";
import { type Hit, pendingTimerIn } from "../record-hits.js";
import type { Needs } from "../parts.js";
import { walkPendingTimers } from "./pending-timers.js";
import { dropLostTimers } from "./timer-count.js";
import { Turns } from "../turns.js";

/** For one wheel's turn. */
const FIRE_MESSAGES_MAX = 1024;
const FIRE_BYTES_MAX = 1024 * 1024;
/** Other work runs after this much. */
const ROUND = { turns: 64, messages: 4096, bytes: 4 * 1024 * 1024 };
const DISK_FULL_WAIT_MS = 1000;
const CANCELS_PER_PAGE = 256;

function cancellationOf({ held, slot, hasOwnWheel }: Delayed, timeMs: number): EventInit {
  const lookupKeys = hasOwnWheel ? lookupKeysOf(heldMessage(held!)) : [];
  return { case: "delayCancelled", value: { topicId: held!.topicId, id: held!.id!, slot: slot!, timeMs, lookupKeys } };
}

function rankAfterSlot({ dueAtMs, number }: Slot): Rank {
  return { major: dueAtMs, minor: number + 1 };
}

export class TimerScheduler {
  /** Firing and cancelling each read first and decide after, so they take turns. */
  private readonly turns: Turns = new Turns();
  private readonly alarm: Alarm;
  /** By wheel: none of its timers is due before this. A wheel with no timers is absent. */
  private readonly nextDueMs: Map<number, number> = new Map();
  private readonly waiting: DueHeap<number> = new DueHeap((wheel, dueMs) => this.nextDueMs.get(wheel) === dueMs);
  /** The wheels that are due, in the order of their turns. */
  private readonly due: Set<number> = new Set();
  /** The wheel whose turn it is, and the earliest of its timers that a search in this turn can have missed. */
  private turn: { readonly wheel: number; addedDueAtMs: number } | undefined;
  /** The commit of the last round. One more round may be written meanwhile. */
  private lastCommit: Promise<unknown> | undefined;
  private firing: boolean = false;
  /** The damage list that the timer counts already reflect. The store replaces its list whenever it changes. */
  private counted: LogStore["damage"] | undefined;

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "background" | "logger"> & {
      store: Pick<LogStore, "damage">;
      space: Space;
    },
  ) {
    this.alarm = new Alarm(deps, () => this.fireSome());
  }

  start(): void {
    for (const wheel of this.deps.state.timers.wheels.keys()) this.expect(wheel, 0);
  }

  /** Corrects the counts of timers, if there is new damage. */
  async recount(): Promise<void> {
    const { store, state } = this.deps;
    const isNew = this.counted ? this.counted !== store.damage : store.damage.length > 0;
    this.counted = store.damage;
    if (isNew && state.timers.hasPending) await this.turns.run(() => dropLostTimers(this.deps));
  }

  /** Call it with the earliest of an append's new timers on each wheel. */
  added({ wheel, dueAtMs }: Due): void {
    const { timers } = this.deps.state;
    if (this.turn?.wheel === wheel) this.turn.addedDueAtMs = Math.min(this.turn.addedDueAtMs, dueAtMs);
    if (dueAtMs < (this.nextDueMs.get(wheel) ?? Infinity)) this.expect(wheel, dueAtMs);
    // A wheel that this one replaces needs one more turn, to be retired.
    for (const other of timers.wheelsOf(timers.wheels.get(wheel)!.owner))
      if (!timers.gainsTimers(other) && !this.nextDueMs.has(other.cursor.wheel)) this.expect(other.cursor.wheel, 0);
  }

  /** Whether a message of the topic may be due, and not yet enqueued. */
  isBehind(topic: TopicState, wallMs: number): boolean {
    const { timers } = this.deps.state;
    return timers.pending(topic.id) > 0 && timers.wheelsOf(topic.id).some((wheel) => this.nextDueOf(wheel) <= wallMs);
  }

  /** Cancels a delayed message. Returns false if it is already enqueued. */
  async cancel(topic: TopicState, id: MessageId): Promise<boolean> {
    const { state, journal, reader, clock } = this.deps;
    return this.turns.run(async (): Promise<boolean> => {
      journal.proveLeadFor(id);
      const { enqueued, events } = await reader.byId(id);
      if (enqueued?.topicId === topic.id) return false;
      if (events.some((event) => event.case === "delayCancelled" && event.value.topicId === topic.id)) return true;
      const delayed = events.find((event) => event.case === "delayed")?.value;
      if (delayed?.held!.topicId !== topic.id || !state.timers.isAhead(delayed.slot!)) {
        const reason = `Topic ${quote(topic.name)} has no delayed message ${formatMessageId(id)}.`;
        throw new GantryError("MESSAGE_NOT_FOUND", reason, {
          hint: "Check the id; the message may also have expired.",
        });
      }
      journal.write([cancellationOf(delayed, clock.wallMs())]);
      return true;
    });
  }

  /** Cancels one page of the pending messages that have the key. */
  async cancelByKey(
    topic: TopicState,
    { lookupKey, pageToken: token }: CancelByKeyRequest,
  ): Promise<{ count: number; nextPageToken: string }> {
    const { state, journal, clock } = this.deps;
    return this.turns.run(async () => {
      const records: EventInit[] = [];
      const take = (timer: Delayed): boolean =>
        records.length < CANCELS_PER_PAGE && records.push(cancellationOf(timer, clock.wallMs())) > 0;
      const nextPageToken = await walkPendingTimers(this.deps, topic, { lookupKey, token }, take);
      if (!state.topics.byId.has(topic.id)) throw topicNotFound(topic.name);
      if (records.length > 0) journal.write(records);
      return { count: records.length, nextPageToken };
    });
  }

  private expect(wheel: number, dueAtMs: number): void {
    this.nextDueMs.set(wheel, dueAtMs);
    this.waiting.push(dueAtMs, wheel);
    if (!this.firing) this.alarm.atWallTime(dueAtMs);
  }

  private nextDueOf({ cursor }: Wheel): number {
    return this.nextDueMs.get(cursor.wheel) ?? Infinity;
  }

  private async fireSome(): Promise<void> {
    const { journal, space } = this.deps;
    if (this.firing) return;
    if (space.spaceShortage) return this.alarm.within(DISK_FULL_WAIT_MS);
    this.firing = true;
    try {
      const { endPosition } = journal;
      for (let turns = 0, count = 0; turns < ROUND.turns && count < ROUND.messages; turns++) {
        const wheel = journal.endPosition - endPosition < ROUND.bytes ? this.takeDue() : undefined;
        if (wheel === undefined) break;
        count += await this.turns.run(() => this.takeTurn(wheel));
      }
      const { lastCommit } = this;
      // If a commit fails, the shard stops, and this with it.
      this.lastCommit = journal.committed().catch(() => undefined);
      await lastCommit;
    } finally {
      this.firing = false;
    }
    this.alarm.atWallTime(this.due.size > 0 ? 0 : this.waiting.nextDueMs);
  }

  private takeDue(): number | undefined {
    const nowMs = this.deps.clock.wallMs();
    while (this.waiting.nextDueMs <= nowMs) this.due.add(this.waiting.takeDue(nowMs)!);
    const [wheel] = this.due;
    if (wheel !== undefined) this.due.delete(wheel);
    return wheel;
  }

  /** Fires some of a wheel's timers, finds when its next is due, and returns how many it has passed. */
  private async takeTurn(number: number): Promise<number> {
    const { state, journal, reader, clock } = this.deps;
    const wheel = state.timers.wheels.get(number);
    if (!wheel) return this.forget(number);
    const turn = (this.turn = { wheel: number, addedDueAtMs: Infinity });
    const gainsTimers = state.timers.gainsTimers(wheel);
    const term = terms.timer(number);
    const search = { term, from: rankAfterSlot(wheel.cursor), limit: FIRE_MESSAGES_MAX, bytesMax: FIRE_BYTES_MAX };
    const found = await reader.search({ ...search, throughMajor: this.throughMsOf(wheel) });
    // The clock is read again, since it may have stepped back during the search.
    const throughMs = Math.min(turn.addedDueAtMs, clock.wallMs());
    if (!state.timers.wheels.has(number)) return this.forget(number);
    const hits = found.filter(({ major }) => major <= throughMs);
    if (hits.length > 0) this.fire(number, hits);
    const [next] = await reader.scan(term, rankAfterSlot(wheel.cursor), 1);
    const dueAtMs = Math.min(next?.major ?? Infinity, turn.addedDueAtMs);
    if (dueAtMs < Infinity) this.expect(number, dueAtMs);
    else this.forget(number);
    // An older wheel that the search finds empty stays so.
    if (!next && !gainsTimers)
      journal.write([{ case: "timersFired", value: { through: { wheel: number, dueAtMs: wheel.lastDueAtMs + 1 } } }]);
    return hits.length;
  }

  private forget(wheel: number): 0 {
    this.nextDueMs.delete(wheel);
    return 0;
  }

  /** A wheel stops where the turn of another with the same topic comes, so that due order holds across them. */
  private throughMsOf(wheel: Wheel): number {
    let throughMs = Math.floor(this.deps.clock.wallMs());
    for (const other of this.deps.state.timers.wheelsOf(wheel.owner)) {
      const isOlder = other.cursor.wheel < wheel.cursor.wheel;
      if (other !== wheel) throughMs = Math.min(throughMs, this.nextDueOf(other) - Number(isOlder));
    }
    return Math.max(0, throughMs);
  }

  private fire(wheel: number, hits: readonly Hit[]): void {
    const { state, journal, clock, logger } = this.deps;
    const nowMs = clock.wallMs();
    const enqueuing = new Enqueuing(journal.stamp(nowMs));
    const sharesRuns = journal.allowsFormat(2);
    const byTopic = new Map<string, StoredMessage[]>();
    for (const hit of hits) {
      if (hit.damaged && hit.records.length === 0)
        logger.error({ shard: state.shard, dueAtMs: hit.major }, "A delayed message is damaged, and is not delivered");
      const held = pendingTimerIn(hit)?.held;
      const topic = held && state.topics.byId.get(held.topicId);
      if (!topic) continue;
      const message = heldMessage(held);
      const offset = sharesRuns
        ? enqueuing.add(topic, held.queue, message, message, true)
        : enqueuing.addHeld(topic, message);
      if (!byTopic.has(topic.id)) byTopic.set(topic.id, []);
      byTopic.get(topic.id)!.push(Object.assign(message, { offset }));
    }
    const enqueued = Object.fromEntries([...byTopic].map(([topicId, { length }]) => [topicId, length]));
    const keys = [...byTopic].flatMap(([topicId, messages]) =>
      enqueuedKeysRecords(topicId, state.shard, nowMs, messages),
    );
    const runs = enqueuing.records();
    if (sharesRuns) runs.forEach(markDelayed);
    const { major: dueAtMs, minor: number } = hits.at(-1)!;
    journal.write([
      ...runs,
      ...keys,
      { case: "timersFired", value: { through: { wheel, dueAtMs, number }, enqueued } },
    ]);
  }
}
