/**
 * A shard's record holds an offset that none of its queues has reached, and its leader raises that well ahead of need. A
 * forced leader goes on above it. So no offset is used twice, whatever its own log lacks and whatever the clocks say.
 */
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { Catalog } from "../store/catalog.js";
import type { Decision } from "../metadata/metadata.js";

/** Half of this is always left: over five hours without a name server, at 250,000 messages a second in one queue. */
const RESERVED_OFFSETS = 1e10;

export function offsetCeilingOf({ offsetCeiling }: ShardRecord): number {
  return offsetCeiling || RESERVED_OFFSETS;
}

export function isNearCeiling(record: ShardRecord, highestOffset: number): boolean {
  return highestOffset + RESERVED_OFFSETS / 2 > offsetCeilingOf(record);
}

/** The result is false if the epoch is over: a forced leader may have gone on from the ceiling as it is. */
export function raiseCeiling({ shards }: Catalog, id: number, epoch: number, highestOffset: number): Decision<boolean> {
  const record = shards.get(id);
  if (record?.epoch !== epoch) return { result: false };
  // The record keeps its version, which is about who leads and who is in sync.
  const raised = { ...record, offsetCeiling: highestOffset + RESERVED_OFFSETS };
  return { result: true, put: isNearCeiling(record, highestOffset) ? [raised] : [] };
}
