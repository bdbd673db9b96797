/** The requests and responses of SendStream, as bytes. */
import { type SendResult, SendStreamResponseSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { errorFromProto } from "../../common/model/encoding/error-proto.js";
import type { GantryError } from "../../common/model/errors.js";
import { mapReceipts } from "../../common/model/encoding/receipts.js";
import type { Receipt as StoredReceipt } from "../../common/model/encoding/send-results.js";
import { copyBytes, DELIMITED, fieldTag, VARINT, WireReader, writeVarint } from "../../common/model/encoding/wire.js";
import { decode } from "../../common/rpc/codec.js";
import { messageIdOf } from "../messages/message-ids.js";
import type { Receipt } from "../types.js";

const SEQUENCE_TAG = fieldTag(4, DELIMITED);
const TOPICS_TAG = fieldTag(5, DELIMITED);
const PACK_RECEIPTS_TAG = fieldTag(6, VARINT);
const PRODUCER_TAG = fieldTag(1, DELIMITED);
const PACKED_RECEIPTS_TAG = fieldTag(4, DELIMITED);
/** The sequence, whose length takes one byte, and what follows it. */
const TAIL_BYTES_MAX = 64;
/** The tag and length of one of `topics`. */
const TOPIC_FRAMING_BYTES_MAX = 5;

export interface FrameEntry {
  /** `head` is an encoded request with the topic and the transaction options. */
  readonly topic: { readonly head: Buffer };
  readonly slab: { readonly bytes: Buffer };
  readonly start: number;
  readonly end: number;
}

/** A batch that failed as a whole. */
export interface BatchFailure {
  readonly error: GantryError;
  /** Empty unless one of several topics is the cause. */
  readonly topic: string;
}

/** As gantry.v1.BatchSequence. */
export interface FrameSequence {
  readonly producer: Uint8Array;
  readonly shard: number;
  readonly number: number;
  readonly firstPending: number;
  readonly resendAgeMs: number;
}

/** The most that an entry adds to a frame in which it follows `previous`. */
export function framedBytesMax(entry: FrameEntry, previous: FrameEntry | undefined): number {
  const headBytes = entry.topic === previous?.topic ? 0 : entry.topic.head.length + TOPIC_FRAMING_BYTES_MAX;
  return headBytes + entry.end - entry.start;
}

export function frameBytesMax(entries: readonly FrameEntry[]): number {
  let size = TAIL_BYTES_MAX;
  let previous: FrameEntry | undefined;
  for (const entry of entries) {
    size += framedBytesMax(entry, previous);
    previous = entry;
  }
  return size;
}

/** Puts each topic's entries together, and keeps their order. */
export function byTopic<Entry extends FrameEntry>(entries: readonly Entry[]): Entry[] {
  const groups = new Map<Entry["topic"], Entry[]>();
  for (const entry of entries) {
    if (groups.get(entry.topic)?.push(entry) === undefined) groups.set(entry.topic, [entry]);
  }
  const sorted: Entry[] = [];
  for (const group of groups.values()) for (const entry of group) sorted.push(entry);
  return sorted;
}

/** Writes `entries[from, until)`, which are of one topic, after their head. */
function writeTopic(
  entries: readonly FrameEntry[],
  from: number,
  until: number,
  target: Buffer,
  position: number,
): number {
  const { head } = entries[from]!.topic;
  let at = copyBytes(head, 0, head.length, target, position);
  for (let index = from; index < until;) {
    const { slab, start } = entries[index]!;
    let { end } = entries[index++]!;
    while (index < until && entries[index]!.slab === slab && entries[index]!.start === end) end = entries[index++]!.end;
    at = copyBytes(slab.bytes, start, end, target, at);
  }
  return at;
}

function writeTopics(entries: readonly FrameEntry[], target: Buffer, position: number): number {
  let at = position;
  for (let from = 0, until = 0; from < entries.length; from = until) {
    const { topic } = entries[from]!;
    let bytes = topic.head.length;
    for (; until < entries.length && entries[until]!.topic === topic; until++) {
      bytes += entries[until]!.end - entries[until]!.start;
    }
    target[at] = TOPICS_TAG;
    at = writeTopic(entries, from, until, target, writeVarint(target, at + 1, bytes));
  }
  return at;
}

/** Each topic's entries must lie together. Returns the part of `target` that it used. */
export function encodeFrame(entries: readonly FrameEntry[], sequence: FrameSequence, target: Buffer): Buffer {
  const isMixed = entries[0]!.topic !== entries.at(-1)!.topic;
  let at = isMixed ? 0 : writeTopic(entries, 0, entries.length, target, 0);
  target[at++] = SEQUENCE_TAG;
  const lengthAt = at++;
  target[at++] = PRODUCER_TAG;
  target[at++] = sequence.producer.length;
  at = copyBytes(sequence.producer, 0, sequence.producer.length, target, at);
  for (const [index, value] of [
    sequence.shard,
    sequence.number,
    sequence.firstPending,
    sequence.resendAgeMs,
  ].entries()) {
    if (value === 0) continue;
    target[at] = fieldTag(2 + index, VARINT);
    at = writeVarint(target, at + 1, value);
  }
  target[lengthAt] = at - lengthAt - 1;
  if (isMixed) at = writeTopics(entries, target, at);
  target[at++] = PACK_RECEIPTS_TAG;
  target[at++] = 1;
  return target.subarray(0, at);
}

function fromPacked({ shard, epoch, serial, queue, offset, duplicate }: StoredReceipt): Receipt {
  return { id: messageIdOf(shard, epoch, serial), queue, offset: offset < 0 ? undefined : offset, duplicate };
}

function fromResult({ id, queue, offset, duplicate, error }: SendResult): Receipt | GantryError {
  if (error) return errorFromProto(error);
  return { id, queue, offset: offset === undefined ? undefined : Number(offset), duplicate };
}

/** One result for each message of a batch that was sent to `shard`. */
export function decodeResults(bytes: Buffer, shard: number): (Receipt | GantryError)[] | BatchFailure {
  if (bytes[0] === PACKED_RECEIPTS_TAG) {
    const reader = new WireReader(bytes, 1);
    return mapReceipts(bytes.subarray(reader.delimited(), reader.at), shard, fromPacked) as Receipt[];
  }
  const { results, error, errorTopic } = decode(SendStreamResponseSchema, bytes);
  return error ? { error: errorFromProto(error), topic: errorTopic } : results.map(fromResult);
}
