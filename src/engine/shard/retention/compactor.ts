/**
 * Frees mostly dead segments: appends ("carries") their live records again, then logs the segment's removal. The
 * removal follows the copies in the log, so no crash loses a live record. The Sweeper deletes the files.
 */
import { livePart } from "../../state/records/liveness.js";
import { carriedCopy, type EventInit, isRun } from "../../state/records/records.js";
import { readRun } from "../../state/records/run.js";
import { isMerged, type Span } from "../../state/segment-uses.js";
import type { Range } from "../../../common/util/ranges.js";
import { LIMITS } from "../../../common/model/limits.js";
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

interface TopicUse {
  readonly oldestMs: number;
  readonly liveBytes: number;
  usedBytes: number;
}

/** By topic id: messages that were stored until this time may be lost. */
type Losses = Map<string, number>;

interface Candidate {
  readonly segment: SegmentInfo;
  readonly estimateBytes: number;
}

/** Adds a run's size to its topic's. */
function countRun(runBytes: Map<string, number>, record: Buffer): void {
  const { topicId } = readRun(record);
  runBytes.set(topicId, (runBytes.get(topicId) ?? 0) + record.length);
}

export class Compactor {
  private readonly postponed: Map<number, Postponement> = new Map();
  /** By base, for damaged segments whose runs are unknown: when that was noticed. None of the runs is newer. */
  private readonly unknownSinceMs: Map<number, number> = new Map();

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
    this.unknownSinceMs.clear();
    this.deps.journal.steps.clear();
  }

  async round(): Promise<void> {
    const { store, space, journal } = this.deps;
    if (store.openSegment === 0) return;
    for (const base of journal.steps.keys()) {
      if (this.liveStepBytes(base) > 0) break;
      journal.steps.delete(base);
    }
    const candidates: Candidate[] = [];
    for (const candidate of this.candidates(await this.liveBytesEstimator())) {
      if (candidates.push(candidate) >= SEGMENTS_PER_ROUND && !space.spaceShortage) break;
    }
    if (space.spaceShortage) candidates.sort((a, b) => a.estimateBytes - b.estimateBytes);
    for (const { segment, estimateBytes } of candidates.slice(0, SEGMENTS_PER_ROUND))
      await this.free(segment, estimateBytes);
  }

  /** The segments that seem mostly dead, in order. It passes over a mostly live span without a look at its segments. */
  private *candidates(liveBytesOf: (span: Span) => number): Generator<Candidate> {
    const { state, store } = this.deps;
    const { spans, removed } = state.segments;
    let start = 0;
    for (const span of spans) {
      yield* this.dueIn({ start, end: span.start }, 0);
      start = span.end;
      const lastBase = span.end - 1;
      const [last] = removed.has(lastBase) ? [] : store.segments({ start: lastBase, end: span.end });
      const liveShare = liveBytesOf(span) / removed.countOutside({ start: span.start, end: last?.end ?? lastBase });
      if (liveShare <= LIVE_SHARE_MAX) yield* this.dueIn(span, liveShare);
    }
    yield* this.dueIn({ start, end: Infinity }, 0);
  }

  private *dueIn(bases: Range, liveShare: number): Generator<Candidate> {
    const { state, store, clock } = this.deps;
    const nowMs = clock.monotonicMs();
    for (const segment of store.segments(bases)) {
      const { base, end } = segment;
      if (base === store.openSegment || state.segments.removed.has(base)) continue;
      const estimateBytes = (end - base) * liveShare;
      // By its runs alone, each segment of transactions looks half dead, and would be read again and again in vain.
      if (estimateBytes + this.liveStepBytes(base) > (end - base) * LIVE_SHARE_MAX) continue;
      const postponed = this.postponed.get(base);
      if (!postponed || nowMs >= postponed.untilMs || estimateBytes < postponed.estimateBytes / 2)
        yield { segment, estimateBytes };
    }
  }

  /** 0 if it is not known. */
  private liveStepBytes(base: number): number {
    const { journal, clockWatch } = this.deps;
    const steps = journal.steps.get(base);
    return steps && clockWatch.expiryMs() - steps.firstMs < LIMITS.outcomeMs ? steps.bytes : 0;
  }

  /** Counts runs only, and assumes that what is dead in a topic is spread evenly. `free` looks at every record. */
  private async liveBytesEstimator(): Promise<(span: Span) => number> {
    const { state, retention, clock } = this.deps;
    const topics = new Map<string, TopicUse>();
    for (const topic of [...state.topics.byId.values()]) {
      topics.set(topic.id, { oldestMs: await retention.oldestMsOf(topic), liveBytes: topic.bytes, usedBytes: 0 });
    }
    const nowMs = clock.wallMs();
    const sumUnexpired = ({ uses }: Span, weigh: (topic: TopicUse, bytes: number) => number): number => {
      let sum = 0;
      uses.forEach(({ bytes, newestMs }, topicId): void => {
        const topic = topics.get(topicId);
        if (topic && state.time.credited(newestMs, nowMs) >= topic.oldestMs) sum += weigh(topic, bytes);
      });
      return sum;
    };
    for (const span of state.segments.spans) sumUnexpired(span, (topic, bytes) => (topic.usedBytes += bytes));
    return (span) => sumUnexpired(span, (topic, bytes) => bytes * Math.min(1, topic.liveBytes / topic.usedBytes));
  }

  private async free(segment: SegmentInfo, estimateBytes: number): Promise<void> {
    const { base, end } = segment;
    const { space } = this.deps;
    let liveBytes = 0;
    const runBytes = new Map<string, number>();
    const count = (records: Buffer[]): void => {
      for (const record of records) liveBytes += record.length;
    };
    const damagedBytes = await this.visitLive(base, count, runBytes);
    // Keep a damaged segment, so that it can still be repaired from a backup.
    if (damagedBytes > 0 && (await this.mayHaveLostLive(base, runBytes))) return this.postpone(base, estimateBytes);
    if (liveBytes > 0 && liveBytes > Math.min((end - base) * LIVE_SHARE_MAX, space.freeBytes / 2)) {
      return this.postpone(base, estimateBytes, liveBytes <= (end - base) * LIVE_SHARE_MAX);
    }
    if (liveBytes > 0 && (await this.carry(base)) > damagedBytes) return this.postpone(base, estimateBytes);
    this.logRemoval(segment, liveBytes, damagedBytes, runBytes);
  }

  /** For a repair: frees segments whatever they hold. `isCounted` says that replay has seen all of their runs. */
  async evacuate(segments: readonly SegmentInfo[], isCounted: boolean): Promise<void> {
    const { state, clock } = this.deps;
    const lossesBySpan = new Map<Span | undefined, Losses>();
    for (const segment of segments) {
      const span = state.segments.spanOf(segment.base);
      const losses = isCounted
        ? (lossesBySpan.get(span) ?? this.lossesIn(span, await this.intactBytesIn(span)))
        : this.lossesOfAll(state.time.stamp(clock.wallMs()));
      lossesBySpan.set(span, losses);
      const runBytes = new Map<string, number>();
      await this.carry(segment.base, runBytes);
      this.remove(segment, true, runBytes, losses);
    }
  }

  private remove(
    { base, end }: SegmentInfo,
    isDamaged: boolean,
    runBytes: Map<string, number>,
    losses: Losses = new Map(),
  ): void {
    const { state, journal } = this.deps;
    // The damaged segment is the only sign that history entries may be missing, so log that before it is removed.
    const gap: EventInit[] = isDamaged && state.keepsHistory ? [{ case: "historyKept", value: false }] : [];
    const span = state.segments.spanOf(base);
    const details = {
      lostThroughMs: Object.fromEntries(losses),
      runBytes: span && isMerged(span) ? Object.fromEntries(runBytes) : {},
    };
    journal.write([...gap, { case: "segmentRemoved", value: { base, end, ...details } }]);
  }

  /** The size of the span's intact runs, by topic id. It reads the whole span, which only a repair has time for. */
  private async intactBytesIn(span: Span | undefined): Promise<Map<string, number>> {
    const { state, store } = this.deps;
    const intactBytes = new Map<string, number>();
    for (const { base } of span ? store.segments(span) : []) {
      if (state.segments.removed.has(base)) continue;
      for await (const items of store.readSegment(base)) {
        for (const item of items) if ("record" in item && isRun(item.record)) countRun(intactBytes, item.record);
      }
    }
    return intactBytes;
  }

  /** The topics that have more in the span than is known to be intact. */
  private lossesIn(span: Span | undefined, intactBytes: Map<string, number>): Losses {
    const losses: Losses = new Map();
    for (const [topicId, { bytes, newestMs }] of span?.uses ?? [])
      if (this.deps.state.topics.byId.has(topicId) && bytes > (intactBytes.get(topicId) ?? 0))
        losses.set(topicId, newestMs);
    return losses;
  }

  private lossesOfAll(throughMs: number): Losses {
    return new Map([...this.deps.state.topics.byId.keys()].map((id) => [id, throughMs]));
  }

  /** `intactBytes` are the segment's own. So in a merged span, any topic of the span may have lost some. */
  private async mayHaveLostLive(base: number, intactBytes: Map<string, number>): Promise<boolean> {
    const { state, retention } = this.deps;
    const { segments, topics, timers, transactions, outbox, groups } = state;
    const span = segments.spanOf(base);
    // Replay counts no runs in a segment that it cannot read, though a merged span may come to cover it.
    const isUnknown = !span || (isMerged(span) && intactBytes.size === 0);
    if (isUnknown && segments.removed.end <= base) return true;
    if (isUnknown && !this.unknownSinceMs.has(base)) this.unknownSinceMs.set(base, state.knownAtMs);
    const unknownMs = isUnknown ? this.unknownSinceMs.get(base) : undefined;
    const losses = unknownMs === undefined ? this.lossesIn(span, intactBytes) : this.lossesOfAll(unknownMs);
    for (const [topicId, newestMs] of losses) {
      const topic = topics.byId.get(topicId);
      if (!topic) continue;
      const holdsExpired = [...topic.queues.values()].some(({ heldFrom, earliest }) => heldFrom < earliest);
      if (holdsExpired || newestMs >= (await retention.oldestMsOf(topic))) return true;
    }
    const holdsOthers =
      timers.hasPending ||
      transactions.size > 0 ||
      outbox.size > 0 ||
      [...groups.byId.values()].some(({ deadLetters }) => !deadLetters.isEmpty);
    return holdsOthers && this.deps.clock.wallMs() - (unknownMs ?? this.newestMsIn(base)) < DAMAGE_KEPT_MS;
  }

  private newestMsIn(base: number): number {
    const uses = this.deps.state.segments.spanOf(base)?.uses.values() ?? [];
    return [...uses].reduce((newest, { newestMs }) => Math.max(newest, newestMs), 0);
  }

  private carry(base: number, runBytes?: Map<string, number>): Promise<number> {
    const { journal } = this.deps;
    return this.visitLive(
      base,
      async (records: Buffer[]): Promise<void> => {
        journal.writeInParts(records.map(carriedCopy));
        await journal.committed();
      },
      runBytes,
    );
  }

  private logRemoval(
    segment: SegmentInfo,
    carriedBytes: number,
    damagedBytes: number,
    runBytes: Map<string, number>,
  ): void {
    const { state, logger } = this.deps;
    const { base } = segment;
    // Once this is committed, so is every record that made the rest of the segment dead.
    this.remove(segment, damagedBytes > 0, runBytes);
    this.postponed.delete(base);
    this.unknownSinceMs.delete(base);
    const fields = { shard: state.shard, segment: base, carriedBytes };
    if (damagedBytes > 0) logger.warn({ ...fields, damagedBytes }, "Freed a damaged segment that is no longer needed");
    else logger.debug(fields, "Freed a segment");
  }

  /**
   * Visits the live records that are not carried yet, and returns how many bytes are damaged. Records are carried in
   * order, so any that an interrupted attempt carried come first. One search usually shows that there are none.
   * All runs, live or dead, are added to `runBytes`.
   */
  private async visitLive(
    base: number,
    visit: (records: Buffer[]) => Promise<void> | void,
    runBytes?: Map<string, number>,
  ): Promise<number> {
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
        if (runBytes && isRun(item.record)) countRun(runBytes, item.record);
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
