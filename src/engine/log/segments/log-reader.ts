/**
 * Reads records by reference: from memory if they are recent, else from their segments. Neighbouring records share one
 * read. An I/O error is never reported as damage, because callers skip damage for good.
 */
import { invariant } from "../../../common/model/errors.js";
import type { DamageList } from "./damage-list.js";
import { isAbsent } from "../disk/disk.js";
import type { FileCache } from "../disk/file-cache.js";
import { recordEnd } from "./fragments.js";
import { unframe } from "./record-joiner.js";
import type { RecordRef } from "../log-store.js";
import type { LogWriter } from "./log-writer.js";
import type { SegmentTable } from "./segment-table.js";
import type { ShardDirectory } from "../shard-directory.js";
import { explainDiskError } from "../disk/storage-errors.js";

/** Reading across a gap this small costs less than another trip to the thread pool. */
const GAP_BYTES_MAX = 16 * 1024;
const SPAN_BYTES_MAX = 1024 * 1024;
const SPANS_AT_ONCE = 8;

export type ReadOutcome = Buffer | "damaged" | "removed";

interface Wanted {
  readonly ref: RecordRef;
  /** Where its outcome goes. */
  readonly slot: number;
}

/** Neighbouring records, fetched in one read. */
interface Span {
  readonly base: number;
  readonly start: number;
  end: number;
  recordBytes: number;
  readonly wanted: Wanted[];
}

export class LogReader {
  constructor(
    private readonly directory: ShardDirectory,
    private readonly files: FileCache,
    private readonly segments: SegmentTable,
    private readonly writer: Pick<LogWriter, "tail" | "openBase">,
    private readonly damage: DamageList,
  ) {}

  async read(refs: readonly RecordRef[]): Promise<ReadOutcome[]> {
    const { tail } = this.writer;
    const outcomes = new Array<ReadOutcome>(refs.length);
    const cold: Wanted[] = [];
    for (let slot = 0; slot < refs.length; slot++) {
      const ref = refs[slot]!;
      invariant(recordEnd(ref.position, ref.byteLength) <= tail.end, "a read past the end of the log");
      if (this.segments.removed.has(ref.position)) outcomes[slot] = "removed";
      else if (tail.holds(ref.position)) outcomes[slot] = tail.copyRecord(ref);
      else cold.push({ ref, slot });
    }
    if (cold.length === 0) return outcomes;
    cold.sort((a: Wanted, b: Wanted): number => a.ref.position - b.ref.position);
    const spans = this.planSpans(cold);
    await inTurns(spans, (span: Span) => this.readSpan(span, outcomes));
    return outcomes;
  }

  private planSpans(cold: readonly Wanted[]): Span[] {
    const spans: Span[] = [];
    for (const wanted of cold) {
      const { position, byteLength } = wanted.ref;
      const base = this.segments.find(position)?.start ?? this.writer.openBase;
      const end = recordEnd(position, byteLength);
      let span = spans.at(-1);
      const joins =
        span?.base === base &&
        (end <= span.end || (position - span.end <= GAP_BYTES_MAX && end - span.start <= SPAN_BYTES_MAX));
      if (!span || !joins) spans.push((span = { base, start: position, end, recordBytes: 0, wanted: [] }));
      span.end = Math.max(span.end, end);
      span.recordBytes += byteLength;
      span.wanted.push(wanted);
    }
    return spans;
  }

  private async readSpan(span: Span, outcomes: ReadOutcome[]): Promise<void> {
    const file = this.directory.pathOf("log", span.base);
    let bytes: Buffer = Buffer.allocUnsafe(span.end - span.start);
    try {
      const gone = this.segments.removed.has(span.start);
      bytes = bytes.subarray(0, gone ? 0 : await this.files.read(file, bytes, span.start - span.base));
    } catch (caught) {
      // An I/O error may pass, so it is not taken for damage, which callers skip for good.
      if (!isAbsent(caught)) throw explainDiskError(caught, file);
      bytes = bytes.subarray(0, 0);
    }
    // A record that the caller keeps should not pin a buffer many times its size.
    const sparse = span.recordBytes * 2 < bytes.length;
    let last: Wanted | undefined;
    for (const wanted of span.wanted) {
      const { ref, slot } = wanted;
      if (last?.ref.position === ref.position) {
        outcomes[slot] = outcomes[last.slot]!;
        continue;
      }
      last = wanted;
      const record = unframe(bytes, ref.position - span.start, ref, this.directory.shard);
      if (record) outcomes[slot] = sparse ? Buffer.from(record) : record;
      else if (this.segments.removed.has(ref.position)) outcomes[slot] = "removed";
      else {
        outcomes[slot] = "damaged";
        this.damage.add({ start: ref.position, end: recordEnd(ref.position, ref.byteLength), file });
      }
    }
  }
}

async function inTurns(spans: readonly Span[], read: (span: Span) => Promise<void>): Promise<void> {
  const left = spans.values();
  const work = async (): Promise<void> => {
    for (const span of left) await read(span);
  };
  await Promise.all(Array.from({ length: Math.min(spans.length, SPANS_AT_ONCE) }, work));
}
