/**
 * Reads a stretch of the log in order, and keeps the records that the caller selects. Only those are checked and
 * copied, so passing over the others costs little more than the read. Damage is left for a read by reference to report.
 */
import { copyBytes } from "../../../common/model/encoding/wire.js";
import {
  HEAD_BYTES,
  type Onward,
  type Prefetched,
  type ReadAhead,
  type RecordRef,
  type RecordSelector,
} from "../log-store.js";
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
import type { TailBuffer } from "./tail-buffer.js";

const SCRATCH_BYTES = 1024 * 1024;
/** A read ahead begins this far before the end of the last, so that it has all of a run that was cut there. */
const OVERLAP_BYTES = 66 * 1024;
const IN_PLACE_SHARE_MIN = 0.8;
const SPARE_SCRATCH_MAX = 4;
/** Buffers to read into. One is reused if what is kept of its read was copied out. */
const spareScratch: Buffer[] = [];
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
  if (files.table.removed.has(from)) return { records: [], next: from };
  const segment = files.segmentAt(from);
  const start = from === segment.start ? from + SEGMENT_HEADER_BYTES : fragmentStart(from);
  const end = Math.min(limit, segment.end, start + SCRATCH_BYTES);
  if (end <= start) return { records: [], next: from };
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
  const earlier = ahead.prefetched;
  const isPrefetched =
    earlier && earlier.start <= start && start <= earlier.start + OVERLAP_BYTES && start < earlier.end;
  const read = isPrefetched ? earlier : startRead(files, segment.start, start, end);
  const nextStart = read.end - OVERLAP_BYTES;
  const nextEnd = Math.min(ahead.limit, segment.end, nextStart + SCRATCH_BYTES);
  const isWorthIt =
    read.end <= end && nextStart > start && nextEnd > read.end + OVERLAP_BYTES && !tail.holds(nextStart);
  const prefetched = isWorthIt ? startRead(files, segment.start, nextStart, nextEnd) : undefined;
  const bytes = (await read.bytes).subarray(start - read.start, end - read.start);
  const selection = selectRecords([bytes], start, shard, select);
  // If nearly all of the buffer is wanted, the records stay where they are, and the caller keeps it.
  const isInPlace = selection.recordBytes >= SCRATCH_BYTES * IN_PLACE_SHARE_MIN;
  const target = isInPlace ? undefined : Buffer.allocUnsafe(selection.recordBytes);
  const records: Buffer[] = [];
  let { next } = selection;
  let at = 0;
  for (const ref of selection.refs) {
    const record = unframe(bytes, ref.position - start, ref, shard, target, target && at);
    if (!record) {
      next = ref.position;
      break;
    }
    records.push(record);
    at += ref.byteLength;
  }
  if (!isInPlace && spareScratch.length < SPARE_SCRATCH_MAX) spareScratch.push(read.scratch);
  const unusedBytes = isInPlace ? SCRATCH_BYTES - selection.recordBytes : 0;
  return { records, unusedBytes, next: next === start ? from : next, prefetched };
}

function startRead(files: SegmentFiles, base: number, start: number, end: number): Prefetched {
  const scratch = spareScratch.pop() ?? Buffer.allocUnsafeSlow(SCRATCH_BYTES);
  const bytes = files.read(base, { start, end }, scratch.subarray(0, end - start));
  // Nobody may come for it.
  bytes.catch(() => undefined);
  return { start, end, scratch, bytes };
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
