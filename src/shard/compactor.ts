import { isLive } from "../messaging/liveness.js";
import { carriedCopy } from "../messaging/records.js";
import type { LogStore, SegmentInfo } from "../storage/log-store.js";
import type { Needs } from "./parts.js";
import type { Retention } from "./retention.js";

/** A segment is freed once no more than this share of it is live. So a byte is copied at most once for each it frees. */
const LIVE_SHARE_MAX = 0.5;
/** A segment that turns out to be mostly live is left alone for a while, and twice as long each time. */
const RECHECK_MS_MIN = 5_000;
const RECHECK_MS_MAX = 60 * 60 * 1000;
/** About a millisecond of decoding. A segment of small records would otherwise make timers and replies late. */
const RECORDS_PER_SLICE = 256;
const SEGMENTS_PER_ROUND = 256;

interface Postponement {
  readonly untilMs: number;
  readonly waitMs: number;
  readonly estimateBytes: number;
}

/** Frees mostly dead segments: appends their live records again and logs their removal. The sweeper deletes them. */
export class Compactor {
  private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "background" | "logger"> & {
    store: Pick<LogStore, "segments" | "readSegment" | "openSegment" | "spaceShortage">;
    retention: Pick<Retention, "oldestMsOf">;
  };
  private readonly postponed: Map<number, Postponement> = new Map();

  constructor(deps: Compactor["deps"]) {
    this.deps = deps;
  }

  /** Much has died at once, so what was mostly live may be so no longer. */
  lookAgain(): void {
    this.postponed.clear();
  }

  async round(): Promise<void> {
    const { state, store, clock } = this.deps;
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
        return topic && newestMs >= topic.oldestMs ? [{ segment, topic, bytes }] : [];
      }),
    );
    for (const { topic, bytes } of uses) topic.usedBytes += bytes;
    const estimates = new Map<number, number>();
    for (const { segment, topic, bytes } of uses) {
      estimates.set(segment, (estimates.get(segment) ?? 0) + bytes * Math.min(1, topic.liveBytes / topic.usedBytes));
    }
    return estimates;
  }

  private async free({ base, end }: SegmentInfo, estimateBytes: number): Promise<void> {
    const { state, journal, store, logger } = this.deps;
    let liveBytes = 0;
    const intact = await this.visitLive(base, (records) => {
      for (const record of records) liveBytes += record.length;
    });
    // A damaged segment stays, for an operator to see. On a full disk, only what needs next to no room is moved.
    const shareMax = store.spaceShortage ? LIVE_SHARE_MAX / 8 : LIVE_SHARE_MAX;
    if (!intact || liveBytes > (end - base) * shareMax) return this.postpone(base, estimateBytes);
    const carry = async (records: Buffer[]): Promise<void> => {
      journal.write(records.map(carriedCopy));
      await journal.committed();
    };
    if (liveBytes > 0 && !(await this.visitLive(base, carry))) return this.postpone(base, estimateBytes);
    // Once this is committed, so is every record that made the rest of the segment dead.
    journal.write([{ case: "segmentRemoved", value: { base, end } }]);
    this.postponed.delete(base);
    logger.debug({ shard: state.shard, segment: base, carriedBytes: liveBytes }, "Freed a segment");
  }

  /**
   * Visits the live records that have yet to be carried, and returns false if the segment has damage. Records are
   * carried in order, so those that an interrupted try has dealt with come first: one search usually shows there are none.
   */
  private async visitLive(base: number, visit: (records: Buffer[]) => Promise<void> | void): Promise<boolean> {
    const { state, journal, reader, store, clock, background } = this.deps;
    let looked = 0;
    let mayBeCarried = true;
    for await (const items of store.readSegment(base)) {
      if (journal.stopped) throw journal.stopped;
      const nowMs = clock.wallMs();
      const live: Buffer[] = [];
      for (const item of items) {
        if (!("record" in item)) return false;
        if (++looked % RECORDS_PER_SLICE === 0) await background.breathe();
        if (!isLive(state, item.record, nowMs)) continue;
        mayBeCarried &&= await reader.hasLaterCopy(item.record, item.ref.position);
        if (!mayBeCarried) live.push(item.record);
      }
      await visit(live);
    }
    return true;
  }

  private postpone(base: number, estimateBytes: number): void {
    const waitMs = Math.min((this.postponed.get(base)?.waitMs ?? RECHECK_MS_MIN / 2) * 2, RECHECK_MS_MAX);
    this.postponed.set(base, { untilMs: this.deps.clock.monotonicMs() + waitMs, waitMs, estimateBytes });
  }
}
