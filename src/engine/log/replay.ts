import type { DamageList } from "./segments/damage-list.js";
import type { EpochList } from "./segments/epochs.js";
import { SEGMENT_HEADER_BYTES } from "./segments/fragments.js";
import type { LogIndex } from "./index/log-index.js";
import type { Replayer } from "./log-store.js";
import type { Range } from "../../common/util/ranges.js";
import { SegmentScanner } from "./segments/segment-scanner.js";
import type { ShardDirectory } from "./shard-directory.js";

export interface ReplayParts {
  readonly directory: ShardDirectory;
  readonly index: LogIndex;
  readonly epochs: EpochList;
  readonly damage: DamageList;
  readonly replayer: Replayer;
  /** Where the snapshot ends, or 0. */
  readonly from: number;
}

/** In one pass: indexes the segments that have no index file, and replays the records after the snapshot. */
export async function replayLog(parts: ReplayParts, sealed: readonly Range[], open: Range): Promise<void> {
  const { index } = parts;
  for (const segment of sealed) {
    const indexed = index.hasFileFor(segment);
    if (indexed && segment.end <= parts.from) continue;
    await replaySegment(parts, segment, indexed);
    if (indexed) continue;
    index.seal(segment);
    await index.flush();
  }
  await replaySegment(parts, open, false);
}

async function replaySegment(parts: ReplayParts, segment: Range, indexed: boolean): Promise<void> {
  const { index, replayer, damage } = parts;
  const { start, end } = segment;
  const split = Math.min(Math.max(start, parts.from), end);
  if (start === end) return;
  const scanner = new SegmentScanner(parts.directory, start);
  // No record is lost with a header, so the replayer is not told.
  if (!(await scanner.hasIntactHeader())) damage.add({ start, end: start + SEGMENT_HEADER_BYTES, file: scanner.path });
  for (const replays of indexed ? [true] : [false, true]) {
    const batches = replays
      ? scanner.records({ start: split, end }, parts.epochs)
      : scanner.records({ start, end: split });
    for await (const batch of batches) {
      for (const item of batch) {
        if ("record" in item) {
          if (!indexed) index.add(item.record, item.ref);
          if (replays) replayer.replay(item.record, item.ref, start);
        } else {
          damage.add(item);
          if (!indexed) index.notePartial();
          if (replays) replayer.skip(item);
        }
      }
    }
  }
}
