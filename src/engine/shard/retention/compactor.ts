/**
 * Frees mostly dead segments: appends ("carries") their live records again, then logs the segment's removal. The
 * removal follows the copies in the log, so no crash loses a live record. The Sweeper deletes the files.
 */
import { livePart } from "../../state/records/liveness.js";
import { carriedCopy, type EventInit, isRun } from "../../state/records/records.js";
import { readRun } from "../../state/records/run.js";
import type { LogStore, SegmentInfo, Space } from "../../log/log-store.js";
import type { ClockWatch } from "./clock-watch.js";
import type { Needs } from "../parts.js";
import type { Retention } from "./retention.js";

/** A segment is freed once no more than this share of it is live. So a byte is copied at most once for each it frees. */
const LIVE_SHARE_MAX = 0.5;
/** A segment that turns out to be mostly live is left alone for a while, and twice as long each time. */
const RECHECK_MS_MIN = 5_000;
const RECHECK_MS_MAX = 60 * 60 * 1000;
/** Decoding this many events takes about a millisecond. Yielding after them keeps timers and replies on time. */
const EVENTS_PER_SLICE = 256;
/** Damage may have hit a timer, a half message or a dead letter. An operator has this long to repair it. */
const DAMAGE_KEPT_MS = 7 * 24 * 60 * 60 * 1000;
const SEGMENTS_PER_ROUND = 256;

interface Postponement {
  readonly untilMs: number;
  readonly waitMs: number;
  readonly estimateBytes: number;
}

export class Compactor {
  private readonly postponed: Map<number, Postponement> = new Map();

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "background" | "logger"> & {
      store: Pick<LogStore, "segments" | "readSegment" | "openSegment">;
      space: Space;
      clockWatch: Pick<ClockWatch, "expiryMs">;
      retention: Pick<Retention, "oldestMsOf">;
    },
  ) {}

  /** Forgets postponements. Call this when many records have died at once, as in a purge. */
  lookAgain(): void {
    this.postponed.clear();
  }

  async round(): Promise<void> {
    const { state, store, space, clock } = this.deps;
    const sealed = store
      .segments()
      .filter(({ base }) => base !== store.openSegment && !state.segments.removed.has(base));
    if (sealed.length === 0) return;
    const estimates = await this.estimateLiveBytes();
    const nowMs = clock.monotonicMs();
    const candidates = sealed
      .map((segment) => ({ segment, estimateBytes: estimates.get(segment.base) ?? 0 }))
      .filter(({ segment: { base, end }, estimateBytes }) => {
        const postponed = this.postponed.get(base);
        if (postponed && nowMs < postponed.untilMs && estimateBytes >= postponed.estimateBytes / 2) return false;
        return estimateBytes <= (end - base) * LIVE_SHARE_MAX;
      })
      .sort((a, b) => (space.spaceShortage ? a.estimateBytes - b.estimateBytes : 0))
      .slice(0, SEGMENTS_PER_ROUND);
    for (const { segment, estimateBytes } of candidates) await this.free(segment, estimateBytes);
  }

  /** Counts runs only, and assumes that what is dead in a topic is spread evenly. `free` looks at every record. */
  private async estimateLiveBytes(): Promise<Map<number, number>> {
    const { state, retention } = this.deps;
    const topics = new Map<string, { oldestMs: number; liveBytes: number; usedBytes: number }>();
    for (const topic of [...state.topics.byId.values()]) {
      topics.set(topic.id, { oldestMs: await retention.oldestMsOf(topic), liveBytes: topic.bytes, usedBytes: 0 });
    }
    const uses = [...state.segments.bySegment].flatMap(([segment, byTopic]) =>
      [...byTopic].flatMap(([topicId, { bytes, newestMs }]) => {
        const topic = topics.get(topicId);
        return topic && state.time.credited(newestMs, this.deps.clock.wallMs()) >= topic.oldestMs
          ? [{ segment, topic, bytes }]
          : [];
      }),
    );
    for (const { topic, bytes } of uses) topic.usedBytes += bytes;
    const estimates = new Map<number, number>();
    for (const { segment, topic, bytes } of uses) {
      estimates.set(segment, (estimates.get(segment) ?? 0) + bytes * Math.min(1, topic.liveBytes / topic.usedBytes));
    }
    return estimates;
  }

  private async free(segment: SegmentInfo, estimateBytes: number): Promise<void> {
    const { base, end } = segment;
    const { space } = this.deps;
    let liveBytes = 0;
    const damagedBytes = await this.visitLive(base, (records) => {
      for (const record of records) liveBytes += record.length;
    });
    // Keep a damaged segment, so that it can still be repaired from a backup.
    if (damagedBytes > 0 && (await this.mayHaveLostLive(base))) return this.postpone(base, estimateBytes);
    if (liveBytes > 0 && liveBytes > Math.min((end - base) * LIVE_SHARE_MAX, space.freeBytes / 2)) {
      return this.postpone(base, estimateBytes, liveBytes <= (end - base) * LIVE_SHARE_MAX);
    }
    if (liveBytes > 0 && (await this.carry(base)) > damagedBytes) return this.postpone(base, estimateBytes);
    this.logRemoval(segment, liveBytes, damagedBytes);
  }

  /** For a repair: frees a segment whatever it holds. `isCounted` says that replay has seen all of its runs. */
  async evacuate(segment: SegmentInfo, isCounted: boolean): Promise<void> {
    const { state, clock } = this.deps;
    const losses = isCounted
      ? await this.lossesIn(segment.base)
      : [...state.topics.byId.keys()].map((id) => [id, state.time.stamp(clock.wallMs())] as const);
    await this.carry(segment.base);
    this.remove(segment, true, Object.fromEntries(losses));
  }

  private remove({ base, end }: SegmentInfo, isDamaged: boolean, lostThroughMs: Record<string, number> = {}): void {
    const { state, journal } = this.deps;
    // The damaged segment is the only sign that history entries may be missing, so log that before it is removed.
    const gap: EventInit[] = isDamaged && state.keepsHistory ? [{ case: "historyKept", value: false }] : [];
    journal.write([...gap, { case: "segmentRemoved", value: { base, end, lostThroughMs } }]);
  }

  /** The topics that have damaged runs in a segment, each with the time of its newest run there. */
  private async lossesIn(base: number): Promise<Map<string, number>> {
    const { state, store } = this.deps;
    const intactBytes = new Map<string, number>();
    for await (const items of store.readSegment(base)) {
      for (const { topicId, record } of items.flatMap((item) =>
        "record" in item && isRun(item.record) ? readRun(item.record) : [],
      ))
        intactBytes.set(topicId, (intactBytes.get(topicId) ?? 0) + record.length);
    }
    const losses = new Map<string, number>();
    for (const [topicId, { bytes, newestMs }] of state.segments.bySegment.get(base) ?? [])
      if (state.topics.byId.has(topicId) && bytes > (intactBytes.get(topicId) ?? 0)) losses.set(topicId, newestMs);
    return losses;
  }

  private async mayHaveLostLive(base: number): Promise<boolean> {
    const { state, retention } = this.deps;
    const { segments, topics, timers, transactions, groups } = state;
    // Replay counts no runs in a segment that it cannot read.
    if (!segments.bySegment.has(base) && segments.removed.end <= base) return true;
    for (const [topicId, newestMs] of await this.lossesIn(base)) {
      const topic = topics.byId.get(topicId);
      if (!topic) continue;
      const holdsExpired = [...topic.queues.values()].some(({ heldFrom, earliest }) => heldFrom < earliest);
      if (holdsExpired || newestMs >= (await retention.oldestMsOf(topic))) return true;
    }
    const holdsOthers =
      timers.hasPending ||
      transactions.size > 0 ||
      [...groups.byId.values()].some(({ deadLetters }) => !deadLetters.isEmpty);
    return holdsOthers && this.deps.clock.wallMs() - this.newestMsIn(base) < DAMAGE_KEPT_MS;
  }

  private newestMsIn(base: number): number {
    const uses = this.deps.state.segments.bySegment.get(base)?.values() ?? [];
    return [...uses].reduce((newest, { newestMs }) => Math.max(newest, newestMs), 0);
  }

  private carry(base: number): Promise<number> {
    const { journal } = this.deps;
    return this.visitLive(base, async (records: Buffer[]): Promise<void> => {
      journal.writeInParts(records.map(carriedCopy));
      await journal.committed();
    });
  }

  private logRemoval(segment: SegmentInfo, carriedBytes: number, damagedBytes: number): void {
    const { state, logger } = this.deps;
    const { base } = segment;
    // Once this is committed, so is every record that made the rest of the segment dead.
    this.remove(segment, damagedBytes > 0);
    this.postponed.delete(base);
    const fields = { shard: state.shard, segment: base, carriedBytes };
    if (damagedBytes > 0) logger.warn({ ...fields, damagedBytes }, "Freed a damaged segment that is no longer needed");
    else logger.debug(fields, "Freed a segment");
  }

  /**
   * Visits the live records that are not carried yet, and returns how many bytes are damaged. Records are carried in
   * order, so any that an interrupted attempt carried come first. One search usually shows that there are none.
   */
  private async visitLive(base: number, visit: (records: Buffer[]) => Promise<void> | void): Promise<number> {
    const { state, journal, reader, store, background } = this.deps;
    let looked = 0;
    let damagedBytes = 0;
    let mayBeCarried = true;
    for await (const items of store.readSegment(base)) {
      if (journal.stopped) throw journal.stopped;
      const nowMs = this.deps.clockWatch.expiryMs();
      const live: Buffer[] = [];
      for (const item of items) {
        if (!("record" in item)) {
          damagedBytes += item.end - item.start;
          continue;
        }
        if (!isRun(item.record) && ++looked % EVENTS_PER_SLICE === 0) await background.yieldTurn();
        const record = livePart(state, item.record, nowMs);
        if (!record) continue;
        mayBeCarried &&= await reader.hasLaterCopy(record, item.ref.position);
        if (!mayBeCarried) live.push(record);
      }
      await visit(live);
    }
    return damagedBytes;
  }

  private postpone(base: number, estimateBytes: number, lacksRoom: boolean = false): void {
    const waitMs = lacksRoom
      ? RECHECK_MS_MIN
      : Math.min((this.postponed.get(base)?.waitMs ?? RECHECK_MS_MIN / 2) * 2, RECHECK_MS_MAX);
    this.postponed.set(base, { untilMs: this.deps.clock.monotonicMs() + waitMs, waitMs, estimateBytes });
  }
}
