import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { SegmentRemoved } from "../../../gen/gantry/store/v1/records_pb.js";
import { SegmentsSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";
import { RangeSet } from "../../common/util/range-set.js";
import { byStart, firstEndingAfter, type Range } from "../../common/util/ranges.js";

/** There are as many spans as this many uses allow, if each topic is in each span. */
const USES_MAX = 16_384;
const SPANS_LIMIT = { min: 128, max: 1024 };

export interface Use {
  bytes: number;
  newestMs: number;
}

/** Neighbouring segments that are counted together: those whose bases lie in the range. */
export interface Span extends Range {
  /** By topic id. */
  readonly uses: Map<string, Use>;
}

export function isMerged({ start, end }: Span): boolean {
  return end > start + 1;
}

function addUse({ uses }: Span, topicId: string, bytes: number, newestMs: number): void {
  const use = uses.get(topicId);
  if (!use) return void uses.set(topicId, { bytes, newestMs });
  use.bytes += bytes;
  use.newestMs = Math.max(use.newestMs, newestMs);
}

function bytesOf({ uses }: Span): number {
  let bytes = 0;
  for (const use of uses.values()) bytes += use.bytes;
  return bytes;
}

/**
 * Which segments are removed, and how many bytes of the rest each topic's runs take. A short log has a span for each
 * segment. In a long one spans are merged, so that this does not grow with the log.
 */
export class SegmentUses {
  /** In order. They tell the compactor where to look. A segment with no run may be in none. */
  spans: Span[] = [];
  /** The positions whose removal is logged. Their files may still be there. */
  readonly removed: RangeSet = new RangeSet();
  /** Rises with each removal. Not stored. */
  removalCount: number = 0;
  /** By topic id: a repair has given up some of the messages that were stored until this time. */
  readonly lostThroughMs: Map<string, number> = new Map();

  spanOf(base: number): Span | undefined {
    const span = this.spans[firstEndingAfter(this.spans, base)];
    return span && span.start <= base ? span : undefined;
  }

  /** Returns whether this began a span. Segments come in order. */
  add(segment: number, topicId: string, bytes: number, storedAtMs: number): boolean {
    const { spans } = this;
    const isNew = segment >= (spans.at(-1)?.end ?? 0);
    if (isNew) spans.push({ start: segment, end: segment + 1, uses: new Map() });
    addUse(spans.at(-1)!, topicId, bytes, storedAtMs);
    return isNew;
  }

  /** If there are too many spans, merges the small ones, which leaves about two thirds of the limit at most. */
  bound(topics: ReadonlyMap<string, unknown>): void {
    const limit = Math.min(SPANS_LIMIT.max, Math.max(SPANS_LIMIT.min, USES_MAX / topics.size));
    if (this.spans.length <= limit) return;
    // The last may still grow.
    const open = this.spans.pop()!;
    for (const { uses } of this.spans) for (const id of uses.keys()) if (!topics.has(id)) uses.delete(id);
    const sizes = this.spans.map(bytesOf);
    const bytesMax = (3 * sizes.reduce((sum, bytes) => sum + bytes, 0)) / limit;
    const merged: Span[] = [];
    let bytes = Infinity;
    for (const [index, span] of this.spans.entries()) {
      bytes += sizes[index]!;
      if (bytes > bytesMax) {
        merged.push(span);
        bytes = sizes[index]!;
        continue;
      }
      const joined = { ...merged.pop()!, end: span.end };
      for (const [topicId, use] of span.uses) addUse(joined, topicId, use.bytes, use.newestMs);
      merged.push(joined);
    }
    this.spans = [...merged, open];
  }

  applyRemoved({ base, end, lostThroughMs, runBytes }: SegmentRemoved): void {
    this.removed.add(base, end);
    this.removalCount++;
    this.noteLosses(lostThroughMs);
    const span = this.spanOf(base);
    if (!span) return;
    if (this.removed.nextAbsent(span.start) >= span.end) return void this.spans.splice(this.spans.indexOf(span), 1);
    for (const [topicId, bytes] of Object.entries(runBytes)) {
      const use = span.uses.get(topicId);
      if (use && (use.bytes -= bytes) <= 0) span.uses.delete(topicId);
    }
  }

  save(): Uint8Array {
    // Format version 1 knows only `uses`.
    const isSingle = (span: Span): boolean => !isMerged(span) && span.uses.size > 0;
    const singles = this.spans.filter(isSingle);
    const section = {
      uses: singles.flatMap(({ start, uses }) =>
        [...uses].map(([topicId, use]) => ({ segment: start, topicId, ...use })),
      ),
      removed: this.removed.toPairs(),
      lostThroughMs: Object.fromEntries(this.lostThroughMs),
      spans: this.spans
        .filter((span) => !isSingle(span))
        .map(({ start, end, uses }) => ({
          start,
          end,
          topicIds: [...uses.keys()].join(),
          bytes: Array.from(uses.values(), ({ bytes }) => bytes),
          newestMs: Array.from(uses.values(), ({ newestMs }) => newestMs),
        })),
    };
    return toBinary(SegmentsSectionSchema, create(SegmentsSectionSchema, section));
  }

  restore(section: Uint8Array): void {
    const { uses, spans, removed, lostThroughMs } = fromBinary(SegmentsSectionSchema, section);
    for (const { segment, topicId, bytes, newestMs } of uses) this.add(segment, topicId, bytes, newestMs);
    for (const { start, end, topicIds, bytes, newestMs } of spans) {
      const span: Span = { start, end, uses: new Map() };
      const ids = topicIds.split(",");
      for (let at = 0; at < bytes.length; at++) addUse(span, ids[at]!, bytes[at]!, newestMs[at]!);
      this.spans.push(span);
    }
    this.spans.sort(byStart);
    this.removed.addPairs(removed);
    this.noteLosses(lostThroughMs);
  }

  private noteLosses(losses: Record<string, number>): void {
    for (const [topicId, timeMs] of Object.entries(losses))
      this.lostThroughMs.set(topicId, Math.max(timeMs, this.lostThroughMs.get(topicId) ?? 0));
  }
}
