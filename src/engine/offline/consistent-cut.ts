/**
 * Chooses where the copies of a running server's logs end, so that no atomic step is cut in two.
 *
 * A batch that crosses shards leaves three records, each written after the one before: the sender's `outboxBatch`, the
 * receiver's `batchStored`, and the sender's `outboxSent`. A backup that has one of them must have the earlier ones.
 * Without the first, the step is repeated after a restore. Without the second, its messages are lost. If
 * a rebalance has moved some of its keys, each shard that they pass has a `batchStored`.
 *
 * The server cannot be paused from here. So all logs are read to their ends, and then once more. Whatever was written
 * before a record of the first reading is found by the second, and each log's end is moved forward to include it.
 */
import { asBuffer } from "../../common/model/encoding/wire.js";
import { OUTBOX_PREFIX_BYTES, OUTBOX_PRODUCER_BYTES } from "../../common/model/shard-api.js";
import type { Range } from "../../common/util/ranges.js";
import { APPEND_END, fragmentFlags, SEGMENT_HEADER_BYTES } from "../log/segments/fragments.js";
import { SegmentScanner } from "../log/segments/segment-scanner.js";
import type { ShardDirectory } from "../log/shard-directory.js";
import { decodeEvent, isCarried, isRun } from "../state/records/records.js";

export interface OutboxRecord {
  /** 0, 1 or 2: which of a batch's three records it is. */
  readonly stage: number;
  /** The prefix of its producer id. */
  readonly producer: string;
  readonly number: number;
  /** Where the append that holds the record ends. */
  readonly end: number;
}

/** One reading of a log. */
export interface LogTail {
  readonly end: number;
  readonly records: readonly OutboxRecord[];
}

const STAGES = { outboxBatch: 0, batchStored: 1, outboxSent: 2 } as const;

async function appendEnds(scanner: SegmentScanner, range: Range): Promise<number[]> {
  const ends: number[] = [];
  for await (const window of scanner.windows(range)) {
    scanner.walk(window, false, (at, position, size) => {
      if (fragmentFlags(window.bytes, at) & APPEND_END) ends.push(position + size);
    });
  }
  return ends;
}

/** `range` lies in the segment at `base`, and starts and ends between appends. */
export async function outboxRecordsIn(directory: ShardDirectory, base: number, range: Range): Promise<OutboxRecord[]> {
  const scanner = new SegmentScanner(directory, base);
  const ends = await appendEnds(scanner, { start: Math.max(range.start, base + SEGMENT_HEADER_BYTES), end: range.end });
  const found: OutboxRecord[] = [];
  let append = 0;
  for await (const items of scanner.records(range)) {
    for (const item of items) {
      if (!("record" in item) || isRun(item.record) || isCarried(item.record)) continue;
      const { case: kind, value } = decodeEvent(item.record);
      if (kind !== "outboxBatch" && kind !== "batchStored" && kind !== "outboxSent") continue;
      if (value.producer.length !== OUTBOX_PRODUCER_BYTES) continue;
      while (ends[append]! <= item.ref.position) append++;
      const producer = asBuffer(value.producer).toString("hex", 0, OUTBOX_PREFIX_BYTES);
      found.push({ stage: STAGES[kind], producer, number: value.number, end: ends[append] ?? range.end });
    }
  }
  return found;
}

/**
 * The lowest ends that cut no step in two, at or above the ends of `wanted`. Both lists have one reading of each log.
 * Every reading in `later` must have begun after all those in `wanted` had ended.
 */
export function consistentCut(wanted: readonly LogTail[], later: readonly LogTail[]): number[] {
  const ends = wanted.map(({ end }) => end);
  /** By stage and producer id: the number up to which that stage's records must be in the backup. */
  const needed = new Map<string, number>();
  const include = ({ stage, producer, number }: OutboxRecord): void => {
    const key = `${stage - 1} ${producer}`;
    needed.set(key, Math.max(needed.get(key) ?? 0, number));
  };
  const isNeeded = ({ stage, producer, number }: OutboxRecord): boolean =>
    number <= (needed.get(`${stage} ${producer}`) ?? 0);
  for (const { records } of wanted) records.forEach(include);
  for (let hasMoved = true; hasMoved;) {
    hasMoved = false;
    for (const [at, { records }] of later.entries()) {
      const end = records.findLast(isNeeded)?.end ?? 0;
      if (end <= ends[at]!) continue;
      ends[at] = end;
      hasMoved = true;
      records.filter((record) => record.end <= end).forEach(include);
    }
  }
  return ends;
}
