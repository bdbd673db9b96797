/** What dispatch needs to know of a run's messages, without decoding them and without an object for each. */
import {
  type DeliveryOptions,
  deliveryOptionsIn,
  expiryOf,
  NO_OPTIONS,
} from "../../../../common/model/encoding/delivery-options.js";
import { copyBytes, varintBytes, WireReader, writeVarint } from "../../../../common/model/encoding/wire.js";
import type { Fifo } from "../../../../common/util/fifo.js";
import { copyOrderKey, orderKeyOf } from "../../../state/records/message-fields.js";
import {
  hasDeliveryOptions,
  type MessageBytes,
  type Run,
  RUN_BYTES_MAX,
  RUN_HEADER_BYTES,
  runEnd,
  type StoredMessage,
} from "../../../state/records/run.js";

/** Order keys in a row, where each starts, and where the last ends. */
interface KeyBytes {
  readonly bytes: Buffer;
  readonly positions: readonly number[];
}

/**
 * The size and order key of each message in a run, or in several short runs that follow each other in their queue. A
 * lease keeps this, and lets go of the runs' bytes.
 */
export class RunLayout {
  /** One past the last offset. */
  readonly end: number;
  /** Absent unless some message has a priority or a time to live. */
  private options: { readonly each: readonly DeliveryOptions[]; readonly storedAtMs: number } | undefined = undefined;

  constructor(
    readonly firstOffset: number,
    /** Where each message would start if all lay in a row, each behind its length, and where the last would end. */
    private readonly positions: readonly number[],
    /** Absent if no message has an order key. A lone message's is its text. */
    private readonly keys?: KeyBytes | string,
  ) {
    this.end = firstOffset + positions.length - 1;
  }

  get hasKeys(): boolean {
    return this.keys !== undefined;
  }

  get hasOptions(): boolean {
    return this.options !== undefined;
  }

  /** Looks for priorities and times to live in the one run that this is the layout of. */
  readOptions({ record, storedAtMs }: LoadedRun["run"]): void {
    const each = deliveryOptionsIn(record, record.length - this.positions.at(-1)!, record.length);
    if (each.some((options) => options !== NO_OPTIONS)) this.options = { each, storedAtMs };
  }

  priorityAt(offset: number): number {
    return this.options?.each[offset - this.firstOffset]!.priority ?? 0;
  }

  /** By the wall clock, or Infinity. */
  expiryAt(offset: number): number {
    const { options } = this;
    return options ? expiryOf(options.each[offset - this.firstOffset]!, options.storedAtMs) : Infinity;
  }

  /** The end of the messages from `start` on that have its priority and its expiry, but at most `end`. */
  endOfAlike(start: number, end: number): number {
    const each = this.options?.each;
    if (!each) return end;
    let offset = start + 1;
    while (offset < end && each[offset - this.firstOffset] === each[start - this.firstOffset]) offset++;
    return offset;
  }

  bytesBetween(start: number, end: number): number {
    return this.positions[end - this.firstOffset]! - this.positions[start - this.firstOffset]!;
  }

  /** The end of the shortest range from `start` that has `bytes`, but at most `end`. */
  endWithin(start: number, end: number, bytes: number): number {
    if (this.bytesBetween(start, end) <= bytes) return end;
    let offset = start + 1;
    while (this.bytesBetween(start, offset) < bytes) offset++;
    return offset;
  }

  orderKeyAt(offset: number): string {
    if (typeof this.keys !== "object") return this.keys ?? "";
    const { bytes, positions } = this.keys;
    const index = offset - this.firstOffset;
    return bytes.toString(undefined, positions[index], positions[index + 1]);
  }
}

/** Messages that are at hand: a stored run, or a copy of one message. */
export interface LoadedRun {
  readonly run: Pick<Run, "record" | "queue" | "firstOffset" | "count" | "storedAtMs" | "epoch" | "firstSerial">;
  /** It may cover the run's neighbours too. */
  readonly layout: RunLayout;
}

const reader = new WireReader(Buffer.alloc(0));
/** A larger run holds one message, so this has room for the keys of any layout. */
const keyScratch = Buffer.alloc(2 * RUN_BYTES_MAX);

function layOutMessage(record: Buffer, start: number, offset: number, hasKeys: boolean): RunLayout {
  reader.reset(record, start, record.length);
  const key = hasKeys ? orderKeyOf({ bytes: record, start: reader.delimited(), end: record.length }) : "";
  return new RunLayout(offset, [0, record.length - start], key || undefined);
}

/** For runs with consecutive offsets, of which all or none have keys. */
function layOutRuns(runs: readonly Run[]): RunLayout {
  const { firstOffset, hasKeys } = runs[0]!;
  const total = runEnd(runs[runs.length - 1]!) - firstOffset;
  // Made at their full length, since growing them would take longer than the walk.
  const positions = new Array<number>(total + 1);
  const keyPositions = new Array<number>(hasKeys ? total + 1 : 1);
  positions[0] = keyPositions[0] = 0;
  let index = 0;
  let keyBytes = 0;
  for (const { record, count } of runs) {
    const shift = positions[index]! - RUN_HEADER_BYTES;
    reader.reset(record, RUN_HEADER_BYTES, record.length);
    for (const end = index + count; index < end; index++) {
      const start = reader.delimited();
      positions[index + 1] = reader.at + shift;
      if (!hasKeys) continue;
      keyBytes = copyOrderKey({ bytes: record, start, end: reader.at }, keyScratch, keyBytes);
      keyPositions[index + 1] = keyBytes;
    }
  }
  if (keyBytes === 0) return new RunLayout(firstOffset, positions);
  const bytes = Buffer.allocUnsafe(keyBytes);
  copyBytes(keyScratch, 0, keyBytes, bytes, 0);
  return new RunLayout(firstOffset, positions, { bytes, positions: keyPositions });
}

/** The run, and as many of the following ones as one stored run could have held with it. */
function withNeighbours(first: Run, following: Fifo<Run>): Run[] {
  const runs = [first];
  let bytes = first.record.length;
  for (let last = first, run; (run = following.at(runs.length - 1)); runs.push((last = run))) {
    bytes += run.record.length;
    if (bytes > RUN_BYTES_MAX || run.firstOffset !== runEnd(last)) break;
    // A run without keys or options must not be made to wait as if it had some.
    if (run.hasKeys !== first.hasKeys || hasDeliveryOptions(run)) break;
  }
  return runs;
}

/**
 * The layout also covers the first of `following`, if those are short. With many topics or senders a run is often one
 * message, and runs that share a layout can share a lease.
 */
export function loadRun(run: Run, following?: Fifo<Run>): LoadedRun {
  const hasOptions = hasDeliveryOptions(run);
  const runs = following && !hasOptions ? withNeighbours(run, following) : [run];
  const isLone = runs.length === 1 && run.count === 1;
  const layout = isLone ? layOutMessage(run.record, RUN_HEADER_BYTES, run.firstOffset, run.hasKeys) : layOutRuns(runs);
  if (hasOptions) layout.readOptions(run);
  return { run, layout };
}

/** A run of this one message, which keeps nothing else in memory. */
export function loadMessage(message: StoredMessage, mayHaveOptions: boolean = true): LoadedRun {
  const { bytes, start, end, queue, offset, storedAtMs, epoch, serial } = message;
  const record = Buffer.allocUnsafe(varintBytes(end - start) + end - start);
  bytes.copy(record, writeVarint(record, 0, end - start), start, end);
  const run = { record, queue, firstOffset: offset, count: 1, storedAtMs, epoch, firstSerial: serial };
  const layout = layOutMessage(record, 0, offset, true);
  if (mayHaveOptions) layout.readOptions(run);
  return { run, layout };
}

/** Like `loadMessage`. A very large message has a run and a buffer to itself, which all groups can share. */
export function copyMessage(loaded: LoadedRun, offset: number): LoadedRun {
  const { run, layout } = loaded;
  const isAlone = run.count === 1 && 2 * run.record.length > run.record.buffer.byteLength;
  if (isAlone && run.record.length > RUN_BYTES_MAX) return loaded;
  const { queue, storedAtMs, epoch } = run;
  const { bytes, start, end } = messageAt(loaded, offset);
  const serial = run.firstSerial + offset - run.firstOffset;
  return loadMessage({ bytes, start, end, queue, offset, storedAtMs, epoch, serial }, layout.hasOptions);
}

/** Where a message's length lies in its record. A record ends with its last message. */
export function positionOf({ run, layout }: LoadedRun, offset: number): number {
  return run.record.length - layout.bytesBetween(offset, run.firstOffset + run.count);
}

export function messageAt(loaded: LoadedRun, offset: number): MessageBytes {
  const { record } = loaded.run;
  reader.reset(record, positionOf(loaded, offset), record.length);
  return { bytes: record, start: reader.delimited(), end: reader.at };
}
