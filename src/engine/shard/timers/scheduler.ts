/**
 * Enqueues delayed messages in due order, and cancels them. The messages and the wheel's new cursor are written in one
 * append, so each timer fires exactly once.
 */
import type { Delayed } from "../../../../gen/gantry/store/v1/records_pb.js";
import { enqueuedKeysRecords } from "../../state/records/idempotency.js";
import { heldMessage } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import { terms } from "../../state/records/terms.js";
import type { Slot } from "../../state/timers.js";
import type { TopicState } from "../../state/topics.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { formatMessageId, type MessageId } from "../../../common/model/ids.js";
import type { LogStore, Rank, Space } from "../../log/log-store.js";
import { Alarm } from "../background.js";
import { Enqueuing } from "../send/enqueuing.js";
import { type Hit, pendingTimerIn } from "../record-finder.js";
import type { Needs } from "../parts.js";
import { dropLostTimers } from "./timer-count.js";
import { Turns } from "../turns.js";

const FIRE_MESSAGES_MAX = 512;
const FIRE_BYTES_MAX = 1024 * 1024;
const DISK_FULL_WAIT_MS = 1000;

function after({ dueAtMs, number }: Slot): Rank {
  return { major: dueAtMs, minor: number + 1 };
}

export class TimerScheduler {
  /** Firing and cancelling each read first and decide after, so they take turns. */
  private readonly turns: Turns = new Turns();
  private readonly alarm: Alarm;
  /** The earliest timer that the running search can have missed. */
  private addedDueAtMs: number = Infinity;
  /** No waiting timer is due before this. */
  private earliestDueAtMs: number = 0;
  /** The earliest timer added since the running round began. */
  private addedInRoundDueAtMs: number = Infinity;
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
    if (this.deps.state.timers.wheels.size > 0) this.alarm.within(0);
    else this.earliestDueAtMs = Infinity;
  }

  /** Corrects the counts of timers, if there is new damage. */
  async recount(): Promise<void> {
    const { store, state } = this.deps;
    const isNew = this.counted ? this.counted !== store.damage : store.damage.length > 0;
    this.counted = store.damage;
    if (isNew && state.timers.hasPending) await this.turns.run(() => dropLostTimers(this.deps));
  }

  added(dueAtMs: number): void {
    this.addedDueAtMs = Math.min(this.addedDueAtMs, dueAtMs);
    this.addedInRoundDueAtMs = Math.min(this.addedInRoundDueAtMs, dueAtMs);
    this.earliestDueAtMs = Math.min(this.earliestDueAtMs, dueAtMs);
    this.alarm.atWallTime(dueAtMs);
  }

  /** Whether a message of the topic may be due, and not yet enqueued. */
  isBehind(topic: TopicState, wallMs: number): boolean {
    return this.earliestDueAtMs <= wallMs && this.deps.state.timers.pending(topic.id) > 0;
  }

  /** Cancels a delayed message. Returns false if it is already enqueued. */
  async cancel(topic: TopicState, id: MessageId): Promise<boolean> {
    const { state, journal, reader, clock } = this.deps;
    return this.turns.run(async (): Promise<boolean> => {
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
      const value = { topicId: topic.id, id: delayed.held.id!, slot: delayed.slot!, timeMs: clock.wallMs() };
      journal.write([{ case: "delayCancelled", value }]);
      return true;
    });
  }

  private async fireSome(): Promise<void> {
    const { journal, space, clock } = this.deps;
    if (space.spaceShortage || this.firing) return this.alarm.within(this.firing ? 5 : DISK_FULL_WAIT_MS);
    this.firing = true;
    try {
      this.addedInRoundDueAtMs = Infinity;
      const [first, second] = await this.nextOfEachWheel();
      this.earliestDueAtMs = Math.min(first?.dueAtMs ?? Infinity, this.addedInRoundDueAtMs);
      if (!first) return;
      // Stops where another wheel's turn comes, so that due order holds across wheels.
      const throughMs = Math.min(Math.floor(clock.wallMs()), second?.dueAtMs ?? Infinity);
      if (first.dueAtMs <= throughMs) {
        await this.turns.run(() => this.fire(first.wheel, throughMs));
        await journal.committed();
      }
      this.alarm.atWallTime(first.dueAtMs);
    } finally {
      this.firing = false;
    }
  }

  private async fire(wheel: number, throughMs: number): Promise<void> {
    const { state, journal, reader, clock } = this.deps;
    const cursor = state.timers.wheels.get(wheel)?.cursor;
    if (!cursor) return;
    this.addedDueAtMs = Infinity;
    const found = await reader.search({
      term: terms.timer(wheel),
      from: after(cursor),
      limit: FIRE_MESSAGES_MAX,
      bytesMax: FIRE_BYTES_MAX,
      throughMajor: throughMs,
    });
    // The clock is read again, since it may have stepped back during the search.
    const nowMs = clock.wallMs();
    const hits = found.filter(({ major }) => major <= Math.min(this.addedDueAtMs, nowMs));
    const last = hits.at(-1);
    if (!last) return;
    const enqueuing = new Enqueuing(this.deps.journal.stamp(nowMs));
    const byTopic = new Map<string, StoredMessage[]>();
    for (const { held } of hits.flatMap((hit) => this.pendingIn(hit))) {
      const topic = state.topics.byId.get(held!.topicId);
      if (!topic) continue;
      const message = heldMessage(held!);
      if (!byTopic.has(topic.id)) byTopic.set(topic.id, []);
      byTopic.get(topic.id)!.push({ ...message, offset: enqueuing.addHeld(topic, message) });
    }
    const enqueued = Object.fromEntries([...byTopic].map(([topicId, { length }]) => [topicId, length]));
    const keys = [...byTopic].flatMap(([topicId, messages]) =>
      enqueuedKeysRecords(topicId, state.shard, nowMs, messages),
    );
    const through = { wheel, dueAtMs: last.major, number: last.minor };
    journal.write([...enqueuing.records(), ...keys, { case: "timersFired", value: { through, enqueued } }]);
  }

  private pendingIn(hit: Hit): Delayed[] {
    const delayed = pendingTimerIn(hit);
    if (hit.damaged && hit.records.length === 0) {
      const fields = { shard: this.deps.state.shard, dueAtMs: hit.major };
      this.deps.logger.error(fields, "A delayed message is damaged, and is not delivered");
    }
    return delayed ? [delayed] : [];
  }

  /** The next timer of each wheel, earliest first. Retires the old wheels that have none. */
  private async nextOfEachWheel(): Promise<Slot[]> {
    const { state, journal, reader } = this.deps;
    const wheels = [...state.timers.wheels.values()];
    const slots: Slot[] = [];
    for (const one of wheels) {
      const { wheel } = one.cursor;
      const [next] = await reader.scan(terms.timer(wheel), after(one.cursor), 1);
      if (next) slots.push({ wheel, dueAtMs: next.major, number: next.minor });
      // Only the newest wheel gains timers, so an older one that the search finds empty stays so.
      else if (one !== wheels.at(-1)) {
        journal.write([{ case: "timersFired", value: { through: { wheel, dueAtMs: one.lastDueAtMs + 1 } } }]);
      }
    }
    return slots.sort((a, b) => a.dueAtMs - b.dueAtMs);
  }
}
