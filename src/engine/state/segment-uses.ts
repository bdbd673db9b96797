import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { SegmentRemoved } from "../../../gen/gantry/store/v1/records_pb.js";
import { SegmentsSectionSchema } from "../../../gen/gantry/store/v1/snapshot_pb.js";
import { RangeSet } from "../../common/util/range-set.js";

export interface Use {
  bytes: number;
  newestMs: number;
}

/** Which segments are removed, and how many bytes of each remaining segment each topic's runs take. */
export class SegmentUses {
  /** By segment, then by topic id. It only tells the compactor where to look. */
  readonly bySegment: Map<number, Map<string, Use>> = new Map();
  /** The positions whose removal is logged. Their files may still be there. */
  readonly removed: RangeSet = new RangeSet();
  /** By topic id: a repair has given up some of the messages that were stored until this time. */
  readonly lostThroughMs: Map<string, number> = new Map();

  add(segment: number, topicId: string, bytes: number, storedAtMs: number): void {
    let uses = this.bySegment.get(segment);
    if (!uses) this.bySegment.set(segment, (uses = new Map<string, Use>()));
    let use = uses.get(topicId);
    if (!use) uses.set(topicId, (use = { bytes: 0, newestMs: 0 }));
    use.bytes += bytes;
    use.newestMs = Math.max(use.newestMs, storedAtMs);
  }

  applyRemoved({ base, end, lostThroughMs }: SegmentRemoved): void {
    this.bySegment.delete(base);
    this.removed.add(base, end);
    this.noteLosses(lostThroughMs);
  }

  save(): Uint8Array {
    const uses = [...this.bySegment].flatMap(([segment, byTopic]) =>
      [...byTopic].map(([topicId, use]) => ({ segment, topicId, ...use })),
    );
    const section = { uses, removed: this.removed.toPairs(), lostThroughMs: Object.fromEntries(this.lostThroughMs) };
    return toBinary(SegmentsSectionSchema, create(SegmentsSectionSchema, section));
  }

  restore(section: Uint8Array): void {
    const { uses, removed, lostThroughMs } = fromBinary(SegmentsSectionSchema, section);
    for (const { segment, topicId, bytes, newestMs } of uses) this.add(segment, topicId, bytes, newestMs);
    this.removed.addPairs(removed);
    this.noteLosses(lostThroughMs);
  }

  private noteLosses(losses: Record<string, number>): void {
    for (const [topicId, timeMs] of Object.entries(losses))
      this.lostThroughMs.set(topicId, Math.max(timeMs, this.lostThroughMs.get(topicId) ?? 0));
  }
}
