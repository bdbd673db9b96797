/** What dispatch needs to know of a run's messages, without decoding them and without an object for each. */
import {
  type DeliveryOptions,
  deliveryOptionsIn,
  expiryOf,
  NO_OPTIONS,
} from "../../../../common/model/encoding/delivery-options.js";
import { copyBytes, varintBytes, WireReader, writeVarint } from "../../../../common/model/encoding/wire.js";
import { copyOrderKey, orderKeyOf } from "../../../state/records/message-fields.js";
import {
  hasDeliveryOptions,
  type MessageBytes,
  type Run,
  RUN_BYTES_MAX,
  RUN_HEADER_BYTES,
  type StoredMessage,
} from "../../../state/records/run.js";

/** The order keys of a run in a row, where each starts, and where the last ends. */
interface KeyBytes {
  readonly bytes: Buffer;
  readonly positions: readonly number[];
}

/** Where each message of a run lies, and its order key. A lease keeps this, and lets go of the run's bytes. */
export class RunLayout {
  /** One past the last offset. */
  readonly end: number;
  /** Absent unless some message has a priority or a time to live. */
  private options: { readonly each: readonly DeliveryOptions[]; readonly storedAtMs: number } | undefined = undefined;

  constructor(
    readonly firstOffset: number,
    /** Where each message's length prefix starts, and where the last message ends. */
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

  /** Looks for priorities and times to live in the bytes that this is the layout of. */
  readOptions({ record, storedAtMs }: LoadedRun["run"]): void {
    const each = deliveryOptionsIn(record, this.positions[0]!, record.length);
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

  positionOf(offset: number): number {
    return this.positions[offset - this.firstOffset]!;
  }

  bytesBetween(start: number, end: number): number {
    return this.positionOf(end) - this.positionOf(start);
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
  readonly run: Pick<Run, "record" | "queue" | "storedAtMs" | "epoch" | "firstSerial">;
  readonly layout: RunLayout;
}

const reader = new WireReader(Buffer.alloc(0));
/** A larger run holds one message, so this has room for the keys of any run. */
const keyScratch = Buffer.alloc(2 * RUN_BYTES_MAX);

function layOut(record: Buffer, start: number, firstOffset: number, count: number, hasKeys: boolean): RunLayout {
  reader.reset(record, start, record.length);
  if (count === 1) {
    const key = hasKeys ? orderKeyOf({ bytes: record, start: reader.delimited(), end: record.length }) : "";
    return new RunLayout(firstOffset, [start, record.length], key || undefined);
  }
  // Made at their full length, since growing them would take longer than the walk.
  const positions = new Array<number>(count + 1);
  const keyPositions = new Array<number>(hasKeys ? count + 1 : 1);
  positions[0] = start;
  keyPositions[0] = 0;
  let keyBytes = 0;
  for (let index = 0; index < count; index++) {
    const messageStart = reader.delimited();
    positions[index + 1] = reader.at;
    if (!hasKeys) continue;
    keyBytes = copyOrderKey({ bytes: record, start: messageStart, end: reader.at }, keyScratch, keyBytes);
    keyPositions[index + 1] = keyBytes;
  }
  if (keyBytes === 0) return new RunLayout(firstOffset, positions);
  const bytes = Buffer.allocUnsafe(keyBytes);
  copyBytes(keyScratch, 0, keyBytes, bytes, 0);
  return new RunLayout(firstOffset, positions, { bytes, positions: keyPositions });
}

export function loadRun(run: Run): LoadedRun {
  const layout = layOut(run.record, RUN_HEADER_BYTES, run.firstOffset, run.count, run.hasKeys);
  if (hasDeliveryOptions(run)) layout.readOptions(run);
  return { run, layout };
}

/** A run of this one message, which keeps nothing else in memory. */
export function loadMessage(message: StoredMessage, mayHaveOptions: boolean = true): LoadedRun {
  const { bytes, start, end, queue, offset, storedAtMs, epoch, serial } = message;
  const record = Buffer.allocUnsafe(varintBytes(end - start) + end - start);
  copyBytes(bytes, start, end, record, writeVarint(record, 0, end - start));
  const run = { record, queue, storedAtMs, epoch, firstSerial: serial };
  const layout = layOut(record, 0, offset, 1, true);
  if (mayHaveOptions) layout.readOptions(run);
  return { run, layout };
}

/** Like `loadMessage`. A very large message has a run and a buffer to itself, which all groups can share. */
export function copyMessage(loaded: LoadedRun, offset: number): LoadedRun {
  const { run, layout } = loaded;
  const isAlone = layout.end === layout.firstOffset + 1 && 2 * run.record.length > run.record.buffer.byteLength;
  if (isAlone && run.record.length > RUN_BYTES_MAX) return loaded;
  const { queue, storedAtMs, epoch } = run;
  const { bytes, start, end } = messageAt(loaded, offset);
  const serial = run.firstSerial + offset - layout.firstOffset;
  return loadMessage({ bytes, start, end, queue, offset, storedAtMs, epoch, serial }, layout.hasOptions);
}

export function messageAt({ run: { record }, layout }: LoadedRun, offset: number): MessageBytes {
  reader.reset(record, layout.positionOf(offset), record.length);
  return { bytes: record, start: reader.delimited(), end: reader.at };
}
