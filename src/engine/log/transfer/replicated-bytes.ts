import { GantryError } from "../../../common/model/errors.js";
import { RECORD_END, RECORD_START, SEAL } from "../segments/fragments.js";
import { RecordJoiner } from "../segments/record-joiner.js";
import type { ReplicatedRecord } from "./log-transfer.js";
import { endsAppend, FragmentCursor, type Resumption } from "./fragment-cursor.js";

/** Neighbouring bytes of one segment and one epoch. It starts where the one before it ends. */
export interface EpochSpan {
  end: number;
  readonly epoch: number;
  sealed: boolean;
}

export interface ReplicatedBytes {
  /** Most are views of the bytes. */
  readonly records: ReplicatedRecord[];
  readonly spans: EpochSpan[];
  /** Where each append ends, in order. */
  readonly appendEnds: number[];
}

/** Checks every byte that the leader sent to continue the log at `from`. Throws DATA_DAMAGED. */
export function parseReplicated(bytes: Buffer, from: Resumption): ReplicatedBytes {
  const records: ReplicatedRecord[] = [];
  const spans: EpochSpan[] = [];
  const appendEnds: number[] = [];
  const cursor = new FragmentCursor(bytes, from, "network");
  let span: EpochSpan | undefined;
  let position = 0;
  const joiner = new RecordJoiner();
  while (cursor.next()) {
    const { flags, epoch, end } = cursor;
    if (span?.epoch !== epoch || span.sealed) spans.push((span = { end, epoch, sealed: false }));
    span.end = end;
    span.sealed = flags === SEAL;
    if (endsAppend(flags)) appendEnds.push(end);
    if (span.sealed) continue;
    if (flags & RECORD_START) position = cursor.position;
    joiner.add(bytes, cursor.position - from.start);
    if (!(flags & RECORD_END)) continue;
    const record = joiner.take();
    records.push({ record, ref: { position, byteLength: record.length }, segment: cursor.base });
  }
  if (cursor.end === from.start + bytes.length && endsAppend(cursor.flags)) return { records, spans, appendEnds };
  throw new GantryError(
    "DATA_DAMAGED",
    `Bytes copied for shard ${from.shard} do not continue its log: they fail their checks after position ${cursor.end}.`,
    { hint: "Nothing was stored. If it happens again, check the network and the memory of both brokers." },
  );
}
