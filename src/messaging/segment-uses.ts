import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { SegmentsSectionSchema } from "../../gen/gantry/store/v1/snapshot_pb.js";

export interface Use {
  bytes: number;
  newestMs: number;
}

/** How much of each segment each topic's runs take. It only tells the cleaner where to look. */
export class SegmentUses {
  /** By segment, then by topic id. */
  readonly bySegment: Map<number, Map<string, Use>> = new Map();

  add(segment: number, topicId: string, bytes: number, storedAtMs: number): void {
    let uses = this.bySegment.get(segment);
    if (!uses) this.bySegment.set(segment, (uses = new Map<string, Use>()));
    let use = uses.get(topicId);
    if (!use) uses.set(topicId, (use = { bytes: 0, newestMs: 0 }));
    use.bytes += bytes;
    use.newestMs = Math.max(use.newestMs, storedAtMs);
  }

  save(): Uint8Array {
    const uses = [...this.bySegment].flatMap(([segment, byTopic]) =>
      [...byTopic].map(([topicId, use]) => ({ segment, topicId, ...use })),
    );
    return toBinary(SegmentsSectionSchema, create(SegmentsSectionSchema, { uses }));
  }

  restore(section: Uint8Array): void {
    for (const { segment, topicId, bytes, newestMs } of fromBinary(SegmentsSectionSchema, section).uses) {
      this.add(segment, topicId, bytes, newestMs);
    }
  }
}
