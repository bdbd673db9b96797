/**
 * Decides which messages are removed, and logs that as a trim of each queue. Only `maxAgeMs`, `maxBytes` and a purge
 * remove a message that a group still needs. The Compactor frees the space later.
 */
import type { Subscription } from "../../state/groups/groups.js";
import { messagesBetween } from "../../state/jumps.js";
import { terms } from "../../state/records/terms.js";
import type { QueueState, TopicState } from "../../state/topics.js";
import type { IndexEntry, Rank } from "../../log/log-store.js";
import { enforceIdleLimits } from "./absences.js";
import type { ClockWatch } from "./clock-watch.js";
import { rankAfter } from "../record-finder.js";
import type { Memberships } from "../delivery/memberships.js";
import type { Needs } from "../parts.js";

const SCAN_ENTRIES = 1024;
/** Queues that are looked at side by side, with a turn of the event loop after them. */
const QUEUES_AT_ONCE = 128;
/** The most index entries that one search for a topic's oldest bytes holds. The rest waits for the next round. */
const OLDEST_ENTRIES_MAX = 65_536;

interface QueueTrim {
  readonly queue: number;
  /** The earliest offset when this was worked out. */
  readonly from: number;
  readonly earliest: number;
  readonly bytes: number;
  /** Messages below this offset are removed even if a group needs them. */
  readonly forced: number;
}

export class Retention {
  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "logger" | "background"> & {
      clockWatch: Pick<ClockWatch, "expiryMs">;
      memberships: Pick<Memberships, "trimmed">;
    },
  ) {}

  async round(): Promise<void> {
    enforceIdleLimits(this.deps);
    for (const topic of [...this.deps.state.topics.byId.values()]) await this.trim(topic);
  }

  /** Returns how many messages it removed. */
  purge(topic: TopicState): number {
    const trims = [...topic.queues.values()]
      .filter(({ earliest, next }) => earliest < next)
      .map(({ number, earliest, next, bytes }) => ({
        queue: number,
        from: earliest,
        earliest: next,
        bytes,
        forced: next,
      }));
    const count = trims.reduce(
      (sum, { queue, from, earliest }) => sum + messagesBetween(topic.queue(queue).jumps, from, earliest),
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
    const { state, clockWatch, background } = this.deps;
    const { retentionMs = 0n, maxAgeMs = 0n, maxBytes = 0n } = topic.definition.settings!;
    const { version } = topic.definition;
    const nowMs = clockWatch.expiryMs();
    const expiredBeforeMs = retentionMs > 0n ? nowMs - Number(retentionMs) : 0;
    const forcedBeforeMs = maxAgeMs > 0n ? nowMs - Number(maxAgeMs) : 0;
    // Each shard keeps to its queues' share, so that the whole topic keeps to the limit.
    const share = topic.ownQueues.length / topic.definition.queueShards.length;
    const excessBytes = maxBytes > 0n ? topic.bytes - Number(maxBytes) * share : 0;
    const afterExcess = excessBytes > 0 ? await this.offsetsAfterOldest(topic, excessBytes) : undefined;
    const holders = (): Subscription[] => state.groups.subscriptionsOf(topic.id).filter((one) => !one.isIdle(nowMs));
    const floorOf = (subscriptions: Subscription[], queue: number): number =>
      subscriptions.reduce((floor, subscription) => Math.min(floor, subscription.queue(queue).floor), Infinity);
    const before = holders();
    const trims: QueueTrim[] = [];
    const consider = async (queue: QueueState): Promise<void> => {
      const { number, earliest: from } = queue;
      const oldestMs = queue.oldestMs ?? (await this.findOldestMs(topic, queue));
      const forced = Math.max(
        oldestMs < forcedBeforeMs ? await this.firstUnexpired(topic, number, forcedBeforeMs, nowMs) : from,
        afterExcess?.get(number) ?? from,
      );
      const floor = oldestMs < expiredBeforeMs ? floorOf(before, number) : from;
      const earliest =
        floor > forced
          ? Math.max(forced, Math.min(floor, await this.firstUnexpired(topic, number, expiredBeforeMs, nowMs)))
          : forced;
      if (earliest > from)
        trims.push({ queue: number, from, earliest, forced, bytes: await this.bytesOf(topic, number, from, earliest) });
    };
    const isDue = (queue: QueueState): boolean =>
      queue.earliest < queue.committedNext &&
      (afterExcess !== undefined || (queue.oldestMs ?? -1) < Math.max(expiredBeforeMs, forcedBeforeMs));
    const due = [...topic.queues.values()].filter(isDue);
    for (let first = 0; first < due.length; first += QUEUES_AT_ONCE) {
      if (first > 0) await background.yieldTurn();
      await Promise.all(due.slice(first, first + QUEUES_AT_ONCE).map(consider));
    }
    // Meanwhile the settings may have changed, a group may have been made or moved back, or the topic purged.
    if (topic.definition.version !== version || !state.topics.byId.has(topic.id)) return;
    const after = holders();
    this.write(
      topic,
      trims.filter(
        ({ queue, from, earliest, forced }) =>
          topic.queue(queue).earliest === from && earliest <= Math.max(forced, floorOf(after, queue)),
      ),
    );
  }

  private async firstUnexpired(topic: TopicState, queue: number, cutoffMs: number, nowMs: number): Promise<number> {
    const { state, reader } = this.deps;
    const offset = await reader.offsetAt(topic, queue, cutoffMs);
    const sinceStepMs = state.time.cutoffSinceStep(cutoffMs, nowMs);
    if (sinceStepMs === cutoffMs) return offset;
    const stepOffset = topic.queue(queue).clockSteps.at(-1) ?? 0;
    return Math.min(offset, Math.max(stepOffset, await reader.offsetAt(topic, queue, sinceStepMs)));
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

  /** Where each queue would start without the topic's oldest `bytes`, or without as many as one search covers. */
  private async offsetsAfterOldest(topic: TopicState, bytes: number): Promise<Map<number, number>> {
    const { reader } = this.deps;
    const queues = [...topic.queues.values()].filter(({ earliest, committedNext }) => earliest < committedNext);
    const limit = Math.ceil(OLDEST_ENTRIES_MAX / Math.max(1, queues.length));
    const oldest: { queue: number; turn: number; entry: IndexEntry }[] = [];
    let horizonMs = Infinity;
    for (const { number: queue, earliest, committedNext } of queues) {
      const from = { major: earliest, minor: 0 };
      const entries = await reader.scan(terms.offset(topic.id, queue), from, limit, committedNext - 1);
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
    const queues = trims.map(({ queue, earliest, bytes }) => ({ queue, earliest, bytes }));
    journal.write([{ case: "trim", value: { topicId: topic.id, queues } }]);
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
