/** Looks into a stopped shard's files. */
import { RangeSet } from "../../../src/common/util/range-set.js";
import { livePart } from "../../../src/engine/state/records/liveness.js";
import { carriedCopy, isCarried } from "../../../src/engine/state/records/records.js";
import type { ShardState } from "../../../src/engine/state/shard-state.js";
import { INDEXER_VERSION, indexRecord } from "../../../src/engine/state/records/terms.js";
import { Recovery } from "../../../src/engine/shard/recovery.js";
import { openLogStore } from "../../../src/engine/log/open-log-store.js";
import { verifyLogStore } from "../../../src/engine/offline/verify-log.js";
import { ManualClock } from "../../support/manual-clock.js";
import { SHARD_ID } from "../../support/shard-harness.js";
import type { SimulatedDisk } from "../../support/simulated-disk.js";
import { copyOf, SEGMENT } from "./helpers.js";

const place = { directory: "/shard", shard: SHARD_ID, indexer: indexRecord, indexerVersion: INDEXER_VERSION };
const ignore = () => undefined;

/** The state that a start would recover, were these files missing. */
export async function recoveredState(disk: SimulatedDisk, without: readonly string[] = []): Promise<ShardState> {
  const replayer = new Recovery(SHARD_ID);
  const logger = { debug: ignore, info: ignore, warn: ignore, error: ignore };
  const options = { disk: await copyOf(disk, without), clock: new ManualClock(), segmentBytes: SEGMENT };
  await (await openLogStore({ ...place, ...options, logger, replayer })).close();
  return replayer.state;
}

/** Every field in memory, so that one which snapshots forget shows too. */
export function describeState(state: ShardState): string {
  return JSON.stringify(state, (key, value: unknown) => {
    if (key === "$typeName" || (key === "group" && typeof value === "object")) return undefined;
    if (key === "oldestMs") return undefined; // A cache of what the Index says.
    if (key === "removalCount") return undefined; // Counts from the start of the process.
    if (value instanceof RangeSet) return value.toRanges();
    if (typeof value === "bigint") return String(value);
    if (value instanceof Set) return [...(value as Set<unknown>)];
    if (!(value instanceof Map)) return value;
    const entries = [...(value as Map<unknown, unknown>)];
    return key === "pendingByTopic" || key === "byOwner" ? entries.sort() : entries;
  });
}

/** Counts the carried records, and the live ones of which a segment that is to stay holds a second copy. */
export async function countCopies(disk: SimulatedDisk, state: ShardState, nowMs: number) {
  const seen = new Set<string>();
  const counts = { carried: 0, doubled: 0 };
  await verifyLogStore({
    ...place,
    disk,
    onRecord(record, { position }) {
      if (isCarried(record)) counts.carried++;
      if (state.segments.removed.has(position) || !livePart(state, record, nowMs)) return;
      const bytes = carriedCopy(record).toString("latin1");
      if (seen.has(bytes)) counts.doubled++;
      seen.add(bytes);
    },
  });
  return counts;
}

export async function forEachRecord(disk: SimulatedDisk, visit: (record: Buffer) => unknown): Promise<void> {
  await verifyLogStore({ ...place, disk, onRecord: (record) => void visit(record) });
}
