/** The leader's side of a snapshot transfer: its newest snapshot and the log below it, as chunks. */
import { GantryError } from "../../../common/model/errors.js";
import { RangeSet } from "../../../common/util/range-set.js";
import { decodeChecked } from "../disk/checked-file.js";
import { readWholeFile } from "../disk/disk.js";
import type { ShardDirectory } from "../shard-directory.js";
import { SNAPSHOT_FORMAT } from "../snapshots/snapshot-file.js";
import type { SnapshotStore } from "../snapshots/snapshot-store.js";
import { explainDiskError, fileDamaged } from "../disk/storage-errors.js";
import {
  encodeSnapshotChunk,
  FINISH,
  HEAD,
  KEPT,
  REMOVED,
  CHUNK_DATA_BYTES_MAX,
  SEGMENT,
  SNAPSHOT,
} from "./snapshot-chunk.js";
import type { SegmentFiles } from "./segment-files.js";

/** A removal that began before the transfer may end during it. The follower then asks again. */
function removedMeanwhile(): GantryError {
  return new GantryError("UNAVAILABLE", "A segment was removed while it was being copied.", { retryable: true });
}

/**
 * The newest snapshot and the log below it, except for the sealed segments within `held`. Without a snapshot there are
 * no chunks.
 */
export async function* snapshotChunks(
  files: SegmentFiles,
  snapshots: Pick<SnapshotStore, "kept">,
  held: RangeSet = new RangeSet(),
): AsyncGenerator<Buffer> {
  const { directory } = files;
  const { removed } = files.table;
  const snapshot = await readNewestSnapshot(directory, snapshots);
  if (!snapshot) return;
  let number = 0;
  const chunk = (part: number, start: number, end: number, data: Buffer = Buffer.alloc(0)): Buffer =>
    encodeSnapshotChunk({ shard: directory.shard, number: number++, part, start, end, data });

  if (removed.end > snapshot.position) throw removedMeanwhile();
  const tailBase = files.segmentAt(snapshot.position).start;
  /** Where the run of held segments that starts at `base` ends. */
  const heldEnd = (base: number): number => {
    const limit = Math.min(held.nextAbsent(base), removed.nextPresent(base), tailBase);
    return limit <= base || removed.has(limit) ? limit : files.segmentAt(limit).start;
  };
  yield chunk(HEAD, tailBase, snapshot.position);
  for (let offset = 0; offset < snapshot.bytes.length; offset += CHUNK_DATA_BYTES_MAX) {
    yield chunk(
      SNAPSHOT,
      offset,
      snapshot.bytes.length,
      snapshot.bytes.subarray(offset, offset + CHUNK_DATA_BYTES_MAX),
    );
  }
  for (let base = 0, end; base < snapshot.position; base = end) {
    if (removed.has(base)) {
      end = removed.joined({ start: base, end: base }).end;
      yield chunk(REMOVED, base, end);
      continue;
    }
    end = heldEnd(base);
    if (end > base) {
      yield chunk(KEPT, base, end);
      continue;
    }
    end = Math.min(files.segmentAt(base).end, snapshot.position);
    for (let start = base; start < end; start += CHUNK_DATA_BYTES_MAX) {
      const data = await files.read(base, { start, end: Math.min(start + CHUNK_DATA_BYTES_MAX, end) });
      if (removed.has(base)) throw removedMeanwhile();
      if (data.length > 0) yield chunk(SEGMENT, base, start + data.length, data);
      if (data.length < CHUNK_DATA_BYTES_MAX) break;
    }
  }
  yield chunk(FINISH, 0, 0);
}

/** Read at once, because newer snapshots may replace it during the transfer. */
async function readNewestSnapshot(
  directory: ShardDirectory,
  snapshots: Pick<SnapshotStore, "kept">,
): Promise<{ position: number; bytes: Buffer } | undefined> {
  for (;;) {
    const { kept } = snapshots;
    if (!kept[0]) return undefined;
    for (const { sequence, position } of kept) {
      const path = directory.pathOf("snapshot", sequence);
      const bytes = await readWholeFile(directory.disk, path).catch((caught: unknown): never => {
        throw explainDiskError(caught, path);
      });
      if (bytes && decodeChecked(bytes, SNAPSHOT_FORMAT, path)) return { position, bytes };
    }
    if (kept === snapshots.kept) {
      throw fileDamaged(directory.pathOf("snapshot", kept[0].sequence), "it fails its check as a snapshot file");
    }
  }
}
