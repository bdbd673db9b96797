/**
 * Reads a stretch of the log in order, and keeps the records that the caller selects. Only those are checked and
 * copied, so passing over the others costs little more than the read. Damage is left for a read by reference to report.
 */
import { copyBytes } from "../../../common/model/encoding/wire.js";
import { takeBuffer } from "../../../common/util/buffer-pool.js";
import { HEAD_BYTES, type Onward, type ReadAhead, type RecordRef, type RecordSelector } from "../log-store.js";
import type { SegmentFiles } from "../transfer/segment-files.js";
import {
  FRAGMENT_HEADER_BYTES,
  fragmentFlags,
  fragmentLength,
  fragmentStart,
  isFragment,
  RECORD,
  RECORD_END,
  RECORD_START,
  SEAL,
  SEGMENT_HEADER_BYTES,
  unitRoom,
} from "./fragments.js";
import { unframe } from "./record-joiner.js";
import { type Stretch, STRETCH_BYTES_MAX, StretchRead } from "./stretch-read.js";
import type { TailBuffer } from "./tail-buffer.js";

/** Fewer would leave too much of a buffer from the pool unused. */
const POOLED_BYTES_MIN = 0.8 * STRETCH_BYTES_MAX;
/** The head of a record whose first fragment is shorter than that. */
const joinedHead: Buffer = Buffer.alloc(HEAD_BYTES);

interface Selection {
  readonly refs: RecordRef[];
  readonly recordBytes: number;
  readonly next: number;
}

/** See `LogStore.readOnward`. */
export async function readOnward(
  files: SegmentFiles,
  tail: TailBuffer,
  from: number,
  limit: number,
  select: RecordSelector,
  ahead: ReadAhead = { limit: 0 },
): Promise<Onward> {
  const { shard } = files.directory;
  const stretch = stretchFrom(files, from, limit);
  if (!stretch) return { records: [], next: from };
  const { start, end } = stretch;
  if (tail.holds(start)) {
    const { refs, recordBytes, next } = selectRecords(tail.slices(start, end) as Buffer[], start, shard, select);
    const target = Buffer.allocUnsafe(recordBytes);
    let at = 0;
    const records: Buffer[] = [];
    for (const ref of refs) {
      records.push(tail.copyRecord(ref, target, at));
      at += ref.byteLength;
    }
    return { records, next: next === start ? from : next };
  }
  const earlier = ahead.prefetched as StretchRead | undefined;
  const read = earlier?.start === start ? earlier : new StretchRead(files, stretch);
  await read.ended;
  const selection = selectRecords([read.bytes.subarray(0, end - start)], start, shard, select);
  const following = selection.next > start ? stretchFrom(files, selection.next, ahead.limit) : undefined;
  // What is read ahead has to be as long as any step, unless its segment ends first.
  const prefetched = following?.isFull && !tail.holds(following.start) ? new StretchRead(files, following) : undefined;
  const buffer = selection.recordBytes >= POOLED_BYTES_MIN ? takeBuffer(STRETCH_BYTES_MAX) : undefined;
  const target = buffer ?? Buffer.allocUnsafe(selection.recordBytes);
  const records: Buffer[] = [];
  let { next } = selection;
  let at = 0;
  for (const ref of selection.refs) {
    const record = unframe(read.bytes, ref.position - start, ref, shard, target, at);
    if (!record) {
      next = ref.position;
      break;
    }
    records.push(record);
    at += ref.byteLength;
  }
  read.release();
  return { records, buffer, next: next === start ? from : next, prefetched };
}

/** What one step reads. It lies in one segment. */
function stretchFrom(files: SegmentFiles, from: number, limit: number): (Stretch & { isFull: boolean }) | undefined {
  if (from >= limit || files.table.removed.has(from)) return undefined;
  const { start: base, end: segmentEnd, sealed } = files.segmentAt(from);
  const start = from === base ? from + SEGMENT_HEADER_BYTES : fragmentStart(from);
  const end = Math.min(limit, segmentEnd, start + STRETCH_BYTES_MAX);
  const isFull = end === start + STRETCH_BYTES_MAX || (sealed && end === segmentEnd);
  return end > start ? { base, start, end, isFull } : undefined;
}

/** Hops from header to header through consecutive pieces of the log. No fragment crosses from one piece to the next. */
function selectRecords(pieces: readonly Buffer[], start: number, shard: number, select: RecordSelector): Selection {
  const refs: RecordRef[] = [];
  let recordBytes = 0;
  let next = start;
  if (!isFragment(pieces[0]!, 0, start, shard)) return { refs, recordBytes, next };
  /** Of the record under way. */
  let position = -1;
  let byteLength = 0;
  let head = joinedHead;
  let headAt = 0;
  let origin = start;
  for (const bytes of pieces) {
    for (let at = 0; at + FRAGMENT_HEADER_BYTES <= bytes.length;) {
      const flags = fragmentFlags(bytes, at);
      const length = fragmentLength(bytes, at);
      const payloadAt = at + FRAGMENT_HEADER_BYTES;
      const end = payloadAt + length;
      const isInOrder = flags === SEAL || ((flags & RECORD) !== 0 && ((flags & RECORD_START) !== 0) === position < 0);
      if (!isInOrder || end > bytes.length || end - at > unitRoom(origin + at)) return { refs, recordBytes, next };
      if (flags === SEAL) return { refs, recordBytes, next: position < 0 ? origin + end : next };
      if (position < 0) {
        position = origin + at;
        byteLength = 0;
        head = length >= HEAD_BYTES || flags & RECORD_END ? bytes : joinedHead;
        headAt = head === bytes ? payloadAt : 0;
      }
      if (head === joinedHead && byteLength < HEAD_BYTES)
        copyBytes(bytes, payloadAt, Math.min(end, payloadAt + HEAD_BYTES - byteLength), joinedHead, byteLength);
      byteLength += length;
      if (flags & RECORD_END) {
        if (select(head, headAt, byteLength)) {
          refs.push({ position, byteLength });
          recordBytes += byteLength;
        }
        position = -1;
        next = origin + end;
      }
      at = fragmentStart(origin + end) - origin;
    }
    origin += bytes.length;
  }
  return { refs, recordBytes, next };
}
