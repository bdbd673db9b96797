/**
 * A run is the record that holds messages: consecutive offsets of one queue, with consecutive ids. Little-endian:
 *
 *    0 kind u8     1 flags u8    2 count u16    4 queue u32    8 topic id (8 bytes)
 *   16 first offset u48    22 stored at u48    28 epoch u32    32 first serial u48
 *   38 the messages, each a varint length and a gantry.v1.Message as its producer encoded it
 */
import { deliveryOptionsIn } from "../../../common/model/encoding/delivery-options.js";
import { copyBytes, varintBytes, WireReader, writeVarint } from "../../../common/model/encoding/wire.js";

export const RUN_KIND = 1;
export const RUN_HEADER_BYTES = 38;
/** A longer run is split, so that reading one message never reads much more than itself. */
export const RUN_BYTES_MAX: number = 64 * 1024;

/** Some message has an order key or a lookup key. Without this flag the indexer skips the messages. */
const HAS_KEYS = 1;
/** A message of no bytes is a hole, which stands for one that has expired. Only a carried copy has this flag. */
const IS_SPARSE = 2;
/** Its messages were delayed, so each is indexed under its own id, where its other records are. Format version 2. */
const WAS_DELAYED = 4;
/** A rebalance moved its order keys to its queue. The shard may have their earlier queue too. Format version 2. */
const HAS_MOVED_KEYS = 8;
/** Some message has a priority or a time to live. Without this flag nothing looks for either. Format version 2. */
const HAS_DELIVERY_OPTIONS = 16;
/** A message with an empty body and nothing else, encoded so that it differs from a hole. */
const EMPTY_MESSAGE: MessageBytes = { bytes: Buffer.of(0x0a, 0), start: 0, end: 2 };
const HOLE: MessageBytes = { ...EMPTY_MESSAGE, end: 0 };

export interface RunHeader {
  readonly topicId: string;
  readonly queue: number;
  readonly firstOffset: number;
  readonly count: number;
  readonly storedAtMs: number;
  readonly epoch: number;
  readonly firstSerial: number;
  readonly hasKeys: boolean;
  /** Only for writing. To read it, see `hasMovedKeys`. */
  readonly hasMovedKeys?: boolean;
  /** Only for writing. To read it, see `hasDeliveryOptions`. */
  readonly hasDeliveryOptions?: boolean;
}

export interface Run extends RunHeader {
  readonly record: Buffer;
}

/** An encoded gantry.v1.Message, inside a larger buffer. */
export interface MessageBytes {
  readonly bytes: Buffer;
  readonly start: number;
  readonly end: number;
}

export interface StoredMessage extends MessageBytes {
  readonly queue: number;
  readonly offset: number;
  readonly storedAtMs: number;
  readonly epoch: number;
  readonly serial: number;
}

/** Turning a topic's id to or from hex costs more than the rest of a header, so recent ones are remembered. */
const KNOWN_TOPICS_MAX = 16_384;
const topicsByKey: Map<number, TopicKey & { readonly id: string }> = new Map();
const topicsById: Map<string, TopicKey> = new Map();

function readUint32(bytes: Buffer, at: number): number {
  return (bytes[at]! | (bytes[at + 1]! << 8) | (bytes[at + 2]! << 16) | (bytes[at + 3]! << 24)) >>> 0;
}

function readUint48(bytes: Buffer, at: number): number {
  const high = bytes[at + 4]! | (bytes[at + 5]! << 8);
  return high === 0 ? readUint32(bytes, at) : readUint32(bytes, at) + high * 2 ** 32;
}

function readTopicId(bytes: Buffer, at: number): string {
  const topicHigh = readUint32(bytes, at) | 0;
  const topicLow = readUint32(bytes, at + 4) | 0;
  const hash = (topicHigh ^ topicLow) >> 2;
  const known = topicsByKey.get(hash);
  if (known?.topicHigh === topicHigh && known.topicLow === topicLow) return known.id;
  const id = bytes.toString("hex", at, at + 8);
  if (topicsByKey.size >= KNOWN_TOPICS_MAX) topicsByKey.clear();
  topicsByKey.set(hash, { id, topicHigh, topicLow });
  return id;
}

function writeTopicId(bytes: Buffer, at: number, id: string): void {
  let key = topicsById.get(id);
  if (!key) {
    if (topicsById.size >= KNOWN_TOPICS_MAX) topicsById.clear();
    topicsById.set(id, (key = topicKey(id)));
  }
  bytes.writeInt32LE(key.topicHigh, at);
  bytes.writeInt32LE(key.topicLow, at + 4);
}

export function framedBytes({ start, end }: MessageBytes): number {
  return varintBytes(end - start) + end - start;
}

/** Writes a run of `messages[from, from + header.count)` at `position`, and returns the position after it. */
export function writeRun(
  target: Buffer,
  position: number,
  header: RunHeader,
  messages: readonly MessageBytes[],
  from: number,
): number {
  target[position] = RUN_KIND;
  target[position + 1] =
    (header.hasKeys ? HAS_KEYS : 0) |
    (header.hasMovedKeys ? HAS_MOVED_KEYS : 0) |
    (header.hasDeliveryOptions ? HAS_DELIVERY_OPTIONS : 0);
  target.writeUInt16LE(header.count, position + 2);
  target.writeUInt32LE(header.queue, position + 4);
  writeTopicId(target, position + 8, header.topicId);
  target.writeUIntLE(header.firstOffset, position + 16, 6);
  target.writeUIntLE(header.storedAtMs, position + 22, 6);
  target.writeUInt32LE(header.epoch, position + 28);
  target.writeUIntLE(header.firstSerial, position + 32, 6);
  let at = position + RUN_HEADER_BYTES;
  for (let index = from; index < from + header.count; index++) {
    const { bytes, start, end } = messages[index]!;
    at = copyBytes(bytes, start, end, target, writeVarint(target, at, end - start));
  }
  return at;
}

export function readRun(record: Buffer): Run {
  return readRunOf(record, readTopicId(record, 8));
}

/** For a caller that knows the run's topic. */
export function readRunOf(record: Buffer, topicId: string): Run {
  return {
    record,
    hasKeys: (record[1]! & HAS_KEYS) !== 0,
    count: record.readUInt16LE(2),
    queue: readUint32(record, 4),
    topicId,
    firstOffset: readUint48(record, 16),
    storedAtMs: readUint48(record, 22),
    epoch: readUint32(record, 28),
    firstSerial: readUint48(record, 32),
  };
}

/** A topic's id as two integers. */
export interface TopicKey {
  readonly topicHigh: number;
  readonly topicLow: number;
}

/** Where a run belongs. It is cheaper to read than the whole header, for passing over many runs. */
export interface RunPlace extends TopicKey {
  readonly queue: number;
  readonly firstOffset: number;
  readonly count: number;
}

export function readRunPlace(bytes: Buffer, at: number): RunPlace {
  return {
    topicHigh: readUint32(bytes, at + 8) | 0,
    topicLow: readUint32(bytes, at + 12) | 0,
    queue: readUint32(bytes, at + 4),
    firstOffset: readUint48(bytes, at + 16),
    count: bytes[at + 2]! | (bytes[at + 3]! << 8),
  };
}

export function topicKey(topicId: string): TopicKey {
  const bytes = Buffer.from(topicId, "hex");
  return { topicHigh: bytes.readInt32LE(0), topicLow: bytes.readInt32LE(4) };
}

export function hasMovedKeys({ record }: Run): boolean {
  return (record[1]! & HAS_MOVED_KEYS) !== 0;
}

export function hasDeliveryOptions({ record }: Pick<Run, "record">): boolean {
  return (record[1]! & HAS_DELIVERY_OPTIONS) !== 0;
}

/** The priorities above 0 that the run's messages have. */
export function prioritiesOf({ record }: Run): Set<number> {
  const priorities = new Set<number>();
  for (const { priority } of deliveryOptionsIn(record, RUN_HEADER_BYTES, record.length))
    if (priority > 0) priorities.add(priority);
  return priorities;
}

export function runEnd({ firstOffset, count }: RunHeader): number {
  return firstOffset + count;
}

/** Walks a run's messages forward. */
export class RunCursor {
  private readonly reader: WireReader;
  private offset: number;

  constructor(readonly run: Run) {
    this.reader = new WireReader(run.record, RUN_HEADER_BYTES);
    this.offset = run.firstOffset;
  }

  /** The message at `offset`, which must be in the run and above any taken before. */
  take(offset: number): StoredMessage {
    const { run, reader } = this;
    for (; this.offset < offset; this.offset++) reader.delimited();
    const start = reader.delimited();
    this.offset++;
    return {
      bytes: run.record,
      start,
      end: reader.at,
      queue: run.queue,
      offset,
      storedAtMs: run.storedAtMs,
      epoch: run.epoch,
      serial: run.firstSerial + offset - run.firstOffset,
    };
  }
}

export function messagesOf(run: Run, from: number = 0, until: number = Infinity): StoredMessage[] {
  const cursor = new RunCursor(run);
  const messages: StoredMessage[] = [];
  const end = Math.min(until, runEnd(run));
  for (let offset = Math.max(from, run.firstOffset); offset < end; offset++) messages.push(cursor.take(offset));
  return messages;
}

/** The messages whose bytes contain `text`. This avoids decoding the many that cannot have that key. */
export function messagesMentioning(run: Run, text: string): StoredMessage[] {
  const wanted = Buffer.from(text);
  const reader = new WireReader(run.record, RUN_HEADER_BYTES);
  const cursor = new RunCursor(run);
  const messages: StoredMessage[] = [];
  let found = run.record.indexOf(wanted, reader.at);
  for (let offset = run.firstOffset; found >= 0 && offset < runEnd(run); offset++) {
    reader.delimited();
    if (found >= reader.at) continue;
    messages.push(cursor.take(offset));
    found = run.record.indexOf(wanted, reader.at);
  }
  return messages;
}

function encodeRun(header: RunHeader, messages: readonly MessageBytes[]): Buffer {
  const record = Buffer.allocUnsafe(messages.reduce((sum, one) => sum + framedBytes(one), RUN_HEADER_BYTES));
  writeRun(record, 0, header, messages, 0);
  return record;
}

export function markDelayed(record: Buffer): void {
  record[1]! |= WAS_DELAYED;
}

export function wasDelayed({ record }: Run): boolean {
  return (record[1]! & WAS_DELAYED) !== 0;
}

/** Whether the run whose record starts at `at` has holes. */
export function isSparse(bytes: Buffer, at: number = 0): boolean {
  return (bytes[at + 1]! & IS_SPARSE) !== 0;
}

/** A record of the run with holes in place of all messages but `kept`. It has the same ranks in the Index. */
export function sparseCopy(run: Run, kept: readonly StoredMessage[]): Buffer {
  const messages = new Array<MessageBytes>(run.count).fill(HOLE);
  for (const one of kept) messages[one.offset - run.firstOffset] = one.end > one.start ? one : EMPTY_MESSAGE;
  const record = encodeRun(run, messages);
  record[1]! |= IS_SPARSE | (run.record[1]! & (WAS_DELAYED | HAS_MOVED_KEYS | HAS_DELIVERY_OPTIONS));
  return record;
}

/** The run itself, or if it is sparse, a run for each stretch between its holes. */
export function denseRuns(run: Run): Run[] {
  if (!isSparse(run.record)) return [run];
  const stretches: StoredMessage[][] = [];
  for (const message of messagesOf(run)) {
    if (message.end === message.start) continue;
    if (stretches.at(-1)?.at(-1)!.offset === message.offset - 1) stretches.at(-1)!.push(message);
    else stretches.push([message]);
  }
  return stretches.map((messages) => {
    const header = {
      ...run,
      firstOffset: messages[0]!.offset,
      firstSerial: messages[0]!.serial,
      count: messages.length,
      hasDeliveryOptions: hasDeliveryOptions(run),
    };
    return { ...header, record: encodeRun(header, messages) };
  });
}

/** A copy that does not keep the rest of its run in memory. */
export function detach(message: StoredMessage): StoredMessage {
  const { queue, offset, storedAtMs, epoch, serial } = message;
  const bytes = Buffer.allocUnsafe(message.end - message.start);
  copyBytes(message.bytes, message.start, message.end, bytes, 0);
  return { bytes, start: 0, end: bytes.length, queue, offset, storedAtMs, epoch, serial };
}
