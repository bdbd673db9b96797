import { invariant } from "../../../common/model/errors.js";
import { SEGMENT_HEADER_BYTES, UNIT_BYTES } from "../segments/fragments.js";
import type { Unreadable } from "./log-transfer.js";
import type { LogWriter } from "../segments/log-writer.js";
import { endsAppend, FragmentCursor } from "./fragment-cursor.js";
import type { SegmentFiles } from "./segment-files.js";

const BAD_START = "no append starts here";

/** Reads complete appends with their framing, for followers: from memory if they are recent, else from one segment. */
export class RawReader {
  /** The followers of a leader mostly ask for the same bytes, one straight after the other. */
  private last: { start: number; end: number; bytes: Buffer } | undefined;

  constructor(
    private readonly files: SegmentFiles,
    private readonly writer: Pick<LogWriter, "tail">,
  ) {}

  async read(start: number, bytesMax: number): Promise<Buffer | Unreadable> {
    const { files } = this;
    const { tail } = this.writer;
    const { removed } = files.table;
    invariant(Number.isInteger(start) && start >= 0 && start < tail.end, BAD_START, { start });
    if (removed.has(start)) return "removed";
    const segment = files.segmentAt(start);
    const from = { shard: files.directory.shard, start, base: segment.start, epoch: 0 };
    const recent = tail.holds(start);
    const limit = recent ? tail.end : segment.end;
    for (let size = Math.max(bytesMax, UNIT_BYTES); ; size *= 2) {
      const end = Math.min(start + size, limit);
      const bytes = recent ? this.recent(start, end) : await files.read(segment.start, { start, end });
      const cursor = new FragmentCursor(bytes, from, recent ? "memory" : "disk");
      let byteLength = 0;
      while (cursor.next() && (byteLength === 0 || cursor.end - start <= bytesMax)) {
        if (endsAppend(cursor.flags)) byteLength = cursor.end - start;
      }
      if (byteLength > 0) return bytes.subarray(0, byteLength);
      if (!cursor.bad && end < limit && bytes.length === end - start) continue;
      invariant(!recent, BAD_START, { start });
      // A wrong `start` fails the same checks, and must not make an intact log look damaged.
      const stop = Math.max(cursor.end, segment.start + SEGMENT_HEADER_BYTES);
      const damaged = await files.confirmDamage(segment, { start: stop, end: stop + 1 });
      if (removed.has(start)) return "removed";
      invariant(damaged, BAD_START, { start });
      return "damaged";
    }
  }

  private recent(start: number, end: number): Buffer {
    if (this.last?.start !== start || this.last.end !== end) {
      this.last = { start, end, bytes: Buffer.concat(this.writer.tail.slices(start, end)) };
    }
    return this.last.bytes;
  }
}
