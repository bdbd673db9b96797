/**
 * Decides which messages are removed, and logs that as a trim of each queue. Only `maxAgeMs`, `maxBytes` and a purge
 * remove a message that a group still needs: a trim that goes past a failed or parked one leaves it held. The
 * Compactor frees the space later.
 */
import type { Subscription } from "../../state/groups/groups.js";
import { missedEntries } from "../../state/groups/history.js";
import { messagesBetween } from "../../state/jumps.js";
import { terms } from "../../state/records/terms.js";
import type { QueueState, TopicState } from "../../state/topics.js";
import type { IndexEntry, Rank } from "../../log/log-store.js";
import { enforceIdleLimits } from "./absences.js";
import type { ClockWatch } from "./clock-watch.js";
import { HeldSizes } from "./held-sizes.js";
import { rankAfter } from "../record-hits.js";
import type { Memberships } from "../delivery/memberships.js";
import type { Needs } from "../parts.js";

const SCAN_ENTRIES = 1024;
/** Queues that are looked at side by side, with a turn of the event loop after them. */
const QUEUES_AT_ONCE = 128;
/** The most index entries that one search for a topic's oldest bytes holds. The rest waits for the next round. */
const OLDEST_ENTRIES_MAX = 65_536;

interface QueueSpan {
  readonly queue: number;
  readonly start: number;
  readonly end: number;
}

interface QueueTrim {
  readonly queue: number;
  /** The earliest offset when this was worked out. */
  readonly from: number;
  readonly earliest: number;
  readonly bytes: number;
  /** Messages below this offset are removed even if a group needs them. */
  readonly heldFrom: number;
}

export class Retention {
  private readonly heldSizes: HeldSizes;

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "logger" | "background"> & {
      clockWatch: Pick<ClockWatch, "expiryMs">;
      memberships: Pick<Memberships, "trimmed">;
    },
  ) {
    this.heldSizes = new HeldSizes(deps);
  }

  async round(): Promise<void> {
    this.heldSizes.beginRound();
    enforceIdleLimits(this.deps);
    const endSlice = this.deps.background.slicer();
    for (const topic of [...this.deps.state.topics.byId.values()]) {
      await this.trim(topic);
      await endSlice();
    }
  }

  /** Returns how many messages it removed. */
  purge(topic: TopicState): number {
    const trims = [...topic.queues.values()]
      .filter(({ heldFrom, next }) => heldFrom < next)
      .map(({ number, earliest, next, bytes }) => ({
        queue: number,
        from: earliest,
        earliest: next,
        bytes,
        heldFrom: next,
      }));
    const count = trims.reduce(
      (sum, { queue, from, earliest }) =>
        sum + topic.queue(queue).held.messages + messagesBetween(topic.queue(queue).jumps, from, earliest),
      0,
    );
    this.write(topic, trims);
    return count;
  }

  /** When the topic's oldest message was stored, or Infinity. */
  async oldestMsOf(topic: TopicState): Promise<number> {
    let oldestMs = Infinity;
    for (const queue of [...topic.queues.values()]) {
      if (queue.earliest < queue.next)
        oldestMs = Math.min(oldestMs, queue.oldestMs ?? (await this.findOldestMs(topic, queue)));
    }
    return oldestMs;
  }

  private async findOldestMs(topic: TopicState, queue: QueueState): Promise<number> {
    const { number, earliest } = queue;
    const timeMs = await this.deps.reader.timeAt(topic, number, earliest);
    if (timeMs < Infinity && queue.earliest === earliest) queue.oldestMs = timeMs;
    return timeMs;
  }

  private async trim(topic: TopicState): Promise<void> {
    const { state, journal, clockWatch, background } = this.deps;
    const { retentionMs = 0n, maxAgeMs = 0n, maxBytes = 0n } = topic.definition.settings!;
    const { version } = topic.definition;
    const nowMs = clockWatch.expiryMs();
    const expiredBeforeMs = retentionMs > 0n ? nowMs - Number(retentionMs) : 0;
    const forcedBeforeMs = maxAgeMs > 0n ? nowMs - Number(maxAgeMs) : 0;
    await this.heldSizes.refresh(topic);
    // Each shard keeps to its queues' share, so that the whole topic keeps to the limit.
    const share = topic.ownQueues.length / topic.definition.queueShards.length;
    const excessBytes = maxBytes > 0n ? topic.bytes - Number(maxBytes) * share : 0;
    const afterExcess = excessBytes > 0 ? await this.offsetsAfterExcess(topic, excessBytes) : undefined;
    const holders = (): Subscription[] => state.groups.subscriptionsOf(topic.id).filter((one) => !one.isIdle(nowMs));
    const floorOf = (subscriptions: Subscription[], queue: number): number =>
      subscriptions.reduce((floor, subscription) => Math.min(floor, subscription.queue(queue).floor), Infinity);
    // In format version 1 nothing can be held below the earliest offset.
    const limitOf = (subscriptions: Subscription[], queue: number): number =>
      journal.allowsFormat(2)
        ? subscriptions.reduce((limit, one) => Math.min(limit, one.queue(queue).passed.nextAbsent(0)), Infinity)
        : floorOf(subscriptions, queue);
    const before = holders();
    const trims: QueueTrim[] = [];
    const consider = async (queue: QueueState): Promise<void> => {
      const { number, earliest: from, heldFrom } = queue;
      const oldestMs = queue.oldestMs ?? (await this.findOldestMs(topic, queue));
      const mayBeTooOld = oldestMs < forcedBeforeMs || (forcedBeforeMs > 0 && heldFrom < from);
      const forced = Math.max(
        mayBeTooOld ? await this.firstUnexpired(topic, number, forcedBeforeMs, nowMs) : heldFrom,
        afterExcess?.get(number) ?? heldFrom,
      );
      const kept = Math.max(from, forced);
      const limit = oldestMs < expiredBeforeMs ? limitOf(before, number) : from;
      const earliest =
        limit > kept
          ? Math.max(kept, Math.min(limit, await this.firstUnexpired(topic, number, expiredBeforeMs, nowMs)))
          : kept;
      const bytes = earliest > from ? await this.bytesOf(topic, number, from, earliest) : 0;
      if (earliest > heldFrom) trims.push({ queue: number, from, earliest, heldFrom: forced, bytes });
    };
    const isDue = (queue: QueueState): boolean =>
      queue.heldFrom < queue.earliest ||
      (queue.earliest < queue.committedNext &&
        (afterExcess !== undefined || (queue.oldestMs ?? -1) < Math.max(expiredBeforeMs, forcedBeforeMs)));
    const due = [...topic.queues.values()].filter(isDue);
    for (let first = 0; first < due.length; first += QUEUES_AT_ONCE) {
      if (first > 0) await background.yieldTurn();
      await Promise.all(due.slice(first, first + QUEUES_AT_ONCE).map(consider));
    }
    // Meanwhile the settings may have changed, a group may have been made or moved back, or the topic purged.
    if (topic.definition.version !== version || !state.topics.byId.has(topic.id)) return;
    const after = holders();
    const decided = trims.flatMap((trim): QueueTrim[] => {
      const { queue, from, earliest, heldFrom: forced } = trim;
      const now = topic.queue(queue);
      if (now.earliest !== from || earliest > Math.max(from, forced, limitOf(after, queue))) return [];
      const heldFrom = Math.max(now.heldFrom, forced, Math.min(earliest, floorOf(after, queue)));
      return earliest > from || heldFrom > now.heldFrom ? [{ ...trim, heldFrom }] : [];
    });
    this.write(topic, decided);
  }

  private async firstUnexpired(topic: TopicState, queue: number, cutoffMs: number, nowMs: number): Promise<number> {
    const { state, reader } = this.deps;
    const offset = await reader.offsetAt(topic, queue, cutoffMs, "heldFrom");
    const sinceStepMs = state.time.cutoffSinceStep(cutoffMs, nowMs);
    if (sinceStepMs === cutoffMs) return offset;
    const stepOffset = topic.queue(queue).clockSteps.at(-1) ?? 0;
    return Math.min(offset, Math.max(stepOffset, await reader.offsetAt(topic, queue, sinceStepMs, "heldFrom")));
  }

  /** The size of the runs that end within `[from, until)`. */
  private async bytesOf(topic: TopicState, queue: number, from: number, until: number): Promise<number> {
    let bytes = 0;
    for (let rank: Rank = { major: from, minor: 0 }; ;) {
      const entries = distinct(
        await this.deps.reader.scan(terms.offset(topic.id, queue), rank, SCAN_ENTRIES, until - 1),
      );
      if (entries.length === 0) return bytes;
      for (const { byteLength } of entries) bytes += byteLength;
      rank = rankAfter(entries.at(-1)!);
    }
  }

  /** Where each queue would start without the topic's `excess` bytes. Held messages have expired, so they go first. */
  private async offsetsAfterExcess(topic: TopicState, excess: number): Promise<Map<number, number>> {
    const queues = [...topic.queues.values()];
    const held = queues.map(({ number, heldFrom, earliest }) => ({ queue: number, start: heldFrom, end: earliest }));
    const rest = queues.map(({ number, earliest, committedNext }) => ({
      queue: number,
      start: earliest,
      end: committedNext,
    }));
    const heldBytes = queues.reduce((sum, queue) => sum + queue.held.bytes, 0);
    // A run may be larger than what is held of it, so this can take several rounds.
    if (excess <= heldBytes) return this.offsetsAfterOldest(topic, held, excess);
    const afterRest = await this.offsetsAfterOldest(topic, rest, excess - heldBytes);
    return new Map([...held.map(({ queue, end }) => [queue, end] as const), ...afterRest]);
  }

  /** Where each span would start without the oldest `bytes` of them all, or without as many as one search covers. */
  private async offsetsAfterOldest(
    topic: TopicState,
    spans: readonly QueueSpan[],
    bytes: number,
  ): Promise<Map<number, number>> {
    const { reader } = this.deps;
    const queues = spans.filter(({ start, end }) => start < end);
    const limit = Math.ceil(OLDEST_ENTRIES_MAX / Math.max(1, queues.length));
    const oldest: { queue: number; turn: number; entry: IndexEntry }[] = [];
    let horizonMs = Infinity;
    for (const { queue, start, end } of queues) {
      const from = { major: start, minor: 0 };
      const entries = await reader.scan(terms.offset(topic.id, queue), from, limit, end - 1);
      if (entries.length >= limit) horizonMs = Math.min(horizonMs, entries.at(-1)!.minor);
      for (const [turn, entry] of distinct(entries).entries()) oldest.push({ queue, turn, entry });
    }
    // Any number of runs can share one time: while a step back of the clock is waited out, all do.
    oldest.sort((a, b) => a.entry.minor - b.entry.minor || a.turn - b.turn);
    const offsets = new Map<number, number>();
    let left = bytes;
    for (const { queue, entry } of oldest) {
      if (left <= 0 || entry.minor > horizonMs) break;
      left -= entry.byteLength;
      offsets.set(queue, entry.major + 1);
    }
    return offsets;
  }

  private write(topic: TopicState, trims: readonly QueueTrim[]): void {
    const { state, journal, logger, memberships } = this.deps;
    if (trims.length === 0) return;
    const subscriptions = state.groups.subscriptionsOf(topic.id);
    const missedBy = (subscription: Subscription): number =>
      trims.reduce((sum, { queue }) => sum + subscription.queue(queue).missed, 0);
    const missedBefore = subscriptions.map(missedBy);
    const queues = trims.map(({ queue, earliest, bytes, heldFrom }) => ({
      queue,
      earliest,
      bytes,
      ...(heldFrom < earliest && { heldFrom }),
    }));
    // A held message can still be looked up, and must not look acknowledged in an idle group that has missed it.
    const history = trims
      .filter(({ heldFrom, earliest }) => heldFrom < earliest)
      .flatMap(({ queue, earliest }) => subscriptions.flatMap((one) => missedEntries(one, queue, earliest)));
    journal.writeInParts([...history, { case: "trim", value: { topicId: topic.id, queues } }]);
    memberships.trimmed(
      topic,
      trims.map(({ queue }) => queue),
    );
    for (const [index, subscription] of subscriptions.entries()) {
      const missed = missedBy(subscription) - missedBefore[index]!;
      const place = { topic: topic.name, group: subscription.group.settings.name, missed };
      if (missed > 0) logger.warn(place, "Messages were removed before a group had acknowledged them");
    }
  }
}

/** A run has two entries while the compactor moves it. */
function distinct(entries: IndexEntry[]): IndexEntry[] {
  return entries.filter((entry, index) => entry.major !== entries[index - 1]?.major);
}
