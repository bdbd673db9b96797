/**
 * Turns slices of stored runs into responses, in either of two forms, and decodes no message. A run goes out as it lies,
 * behind one header. A gantry.v1.ReceivedMessage is the producer's bytes with the broker's fields appended.
 */
import { create, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { PullResponseSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { formatLease, type LeaseSpan, MESSAGE_ID_CHARACTERS, shardOfMemberHandle } from "../ids.js";
import type { Delivery, JoinOptions, LeasedSlice, RunSlice } from "../shard-api.js";
import { writeHex, writeMessageId } from "./send-results.js";
import {
  asBuffer,
  copyBytes,
  copyWords,
  DELIMITED,
  type EncodedResponse,
  fieldTag,
  VARINT,
  varintBytes,
  WireReader,
  writeVarint,
  wordsOf,
} from "./wire.js";

/** `messages` is the same field in ReadResponse. */
export const PULL_TAGS = {
  message: fieldTag(1, DELIMITED),
  member: fieldTag(6, DELIMITED),
  shard: fieldTag(7, VARINT),
  run: fieldTag(8, DELIMITED),
  topic: fieldTag(20, DELIMITED),
} as const;

export const RUN_TAGS = {
  queue: fieldTag(1, VARINT),
  firstOffset: fieldTag(2, VARINT),
  count: fieldTag(3, VARINT),
  storedAtMs: fieldTag(4, VARINT),
  epoch: fieldTag(5, VARINT),
  firstSerial: fieldTag(6, VARINT),
  firstLease: fieldTag(7, VARINT),
  attempt: fieldTag(8, VARINT),
  messages: fieldTag(9, DELIMITED),
  leaseEndsAtMs: fieldTag(10, VARINT),
  priority: fieldTag(11, VARINT),
  sentAtMs: fieldTag(12, VARINT),
} as const;

/** The fields that a ReceivedMessage has beside those of a Message, and its queue. */
export const RECEIVED_TAGS = {
  queue: fieldTag(9, VARINT),
  id: fieldTag(10, DELIMITED),
  offset: fieldTag(11, VARINT),
  storedAtMs: fieldTag(12, VARINT),
  lease: fieldTag(13, DELIMITED),
  attempt: fieldTag(14, VARINT),
  leaseEndsAtMs: fieldTag(16, VARINT),
} as const;

/** The framing and header of one run, and the member and shard of one response, at their longest. */
const RUN_OVERHEAD_BYTES_MAX = 90;
const MEMBER_BYTES_MAX = 48;
const RUN_HEADER_BYTES_USUAL = 36;
/** A smaller slice is copied beside its header, which costs less than a write of its own. */
const UNCOPIED_BYTES_MIN = 8 * 1024;
/** The framing and the broker's fields of one message, at their longest. */
export const OVERHEAD_BYTES_MAX = 122;
/** The largest response with several messages. A larger message travels alone. */
export const RESPONSE_BYTES: number = 768 * 1024;
/** All that a member can hold, so that it never hears of one part of a sequence alone. A range takes at most 63 bytes. */
const WITHDRAWN_PER_RESPONSE = 65_536;

/** Neighbours differ only in the last digits of their ids, so the queue, the time and the rest are encoded once. */
const SERIAL_TAIL_DIGITS = 3;
const SERIAL_TAIL_MASK = 0xfff;
const STAMP = Buffer.alloc(80);
const STAMP_WORDS = wordsOf(STAMP);
const LEASE = Buffer.alloc(64);
const LEASE_WORDS = wordsOf(LEASE);
const [ZERO, NINE] = [0x30, 0x39];

/** Returns its size. It ends with the id. */
function writeStamp(shard: number, slice: RunSlice & Partial<LeasedSlice>, serial: number): number {
  const { queue, storedAtMs, epoch, leaseEndsAtMs } = slice;
  STAMP[0] = RECEIVED_TAGS.queue;
  let at = writeVarint(STAMP, 1, queue);
  STAMP[at++] = RECEIVED_TAGS.storedAtMs;
  at = writeVarint(STAMP, at, storedAtMs);
  if (leaseEndsAtMs) at = writeVarint(STAMP, writeVarint(STAMP, at, RECEIVED_TAGS.leaseEndsAtMs), leaseEndsAtMs);
  STAMP[at++] = RECEIVED_TAGS.id;
  STAMP[at++] = MESSAGE_ID_CHARACTERS;
  return writeMessageId(STAMP, at, shard, epoch, serial);
}

/** Returns the field's size. */
function writeLease(member: string, number: number): number {
  LEASE[0] = RECEIVED_TAGS.lease;
  return 2 + (LEASE[1] = LEASE.write(formatLease(member, number), 2, "latin1"));
}

/** Counts the lease's number up in place, and returns the field's new size. */
function writeNextLease(size: number): number {
  let at = size - 1;
  while (LEASE[at] === NINE) LEASE[at--] = ZERO;
  if (LEASE[at]! < NINE) {
    LEASE[at]!++;
    return size;
  }
  LEASE[at + 1] = ZERO + 1;
  LEASE[size] = ZERO;
  LEASE[1]!++;
  return size + 1;
}

/** Responses that hold only `messages`. With a member's handle, the slices are leased ones. */
export function encodeMessages(shard: number, slices: readonly RunSlice[], member?: string): Buffer[] {
  const responses: Buffer[] = [];
  const reader = new WireReader(STAMP);
  let bytesLeft = 0;
  for (const { start, end, count } of slices) bytesLeft += end - start + count * OVERHEAD_BYTES_MAX;
  let target = STAMP.subarray(0, 0);
  let words = STAMP_WORDS;
  let at = 0;
  let nextLease = -1;
  let leaseBytes = 0;
  for (const slice of slices) {
    const { bytes, count, firstOffset, firstSerial, firstLease, attempt } = slice as LeasedSlice;
    if (member && firstLease !== nextLease) leaseBytes = writeLease(member, firstLease);
    nextLease = firstLease + count;
    reader.reset(bytes, slice.start, slice.end);
    for (let index = 0, stampBytes = 0; index < count; index++) {
      const start = reader.delimited();
      const size = reader.at - start;
      if (at + size + OVERHEAD_BYTES_MAX > target.length) {
        if (at > 0) responses.push(target.subarray(0, at));
        target = Buffer.allocUnsafe(Math.max(size + OVERHEAD_BYTES_MAX, Math.min(bytesLeft, RESPONSE_BYTES)));
        words = wordsOf(target);
        at = 0;
      }
      bytesLeft -= size + OVERHEAD_BYTES_MAX;
      const serialTail = (firstSerial + index) & SERIAL_TAIL_MASK;
      if (index === 0 || serialTail === 0) stampBytes = writeStamp(shard, slice, firstSerial + index);
      const offset = firstOffset + index;
      const addedBytes = stampBytes + 1 + varintBytes(offset) + (member ? leaseBytes + 1 + varintBytes(attempt) : 0);
      target[at++] = PULL_TAGS.message;
      at = copyBytes(bytes, start, start + size, target, writeVarint(target, at, size + addedBytes));
      copyWords(STAMP_WORDS, 0, stampBytes, words, at);
      at += stampBytes;
      writeHex(target, at - SERIAL_TAIL_DIGITS, serialTail, SERIAL_TAIL_DIGITS);
      target[at++] = RECEIVED_TAGS.offset;
      at = writeVarint(target, at, offset);
      if (!member) continue;
      copyWords(LEASE_WORDS, 0, leaseBytes, words, at);
      at += leaseBytes;
      leaseBytes = writeNextLease(leaseBytes);
      target[at++] = RECEIVED_TAGS.attempt;
      at = writeVarint(target, at, attempt);
    }
  }
  if (at > 0) responses.push(target.subarray(0, at));
  return responses;
}

function writeNumber(target: Buffer, position: number, tag: number, value: number): number {
  target[position] = tag;
  return writeVarint(target, position + 1, value);
}

/** Writes all of a run but its messages, and returns the position after it. */
function writeRunHeader(target: Buffer, position: number, slice: LeasedSlice): number {
  const { queue, firstOffset, count, storedAtMs, epoch, firstSerial, firstLease, attempt, start, end } = slice;
  const { leaseEndsAtMs = 0, priority = 0, sentAtMs = 0 } = slice;
  // The run's length comes first. Measuring the fields costs as much as writing them, so its size is guessed.
  const fieldsAt = position + 1 + varintBytes(end - start + RUN_HEADER_BYTES_USUAL);
  let at = writeNumber(target, fieldsAt, RUN_TAGS.queue, queue);
  at = writeNumber(target, at, RUN_TAGS.firstOffset, firstOffset);
  at = writeNumber(target, at, RUN_TAGS.count, count);
  at = writeNumber(target, at, RUN_TAGS.storedAtMs, storedAtMs);
  at = writeNumber(target, at, RUN_TAGS.epoch, epoch);
  at = writeNumber(target, at, RUN_TAGS.firstSerial, firstSerial);
  at = writeNumber(target, at, RUN_TAGS.firstLease, firstLease);
  at = writeNumber(target, at, RUN_TAGS.attempt, attempt);
  at = writeNumber(target, at, RUN_TAGS.leaseEndsAtMs, leaseEndsAtMs);
  if (priority > 0) at = writeNumber(target, at, RUN_TAGS.priority, priority);
  if (sentAtMs > 0) at = writeNumber(target, at, RUN_TAGS.sentAtMs, sentAtMs);
  at = writeNumber(target, at, RUN_TAGS.messages, end - start);
  const runBytes = at - fieldsAt + end - start;
  const shift = position + 1 + varintBytes(runBytes) - fieldsAt;
  if (shift !== 0) target.copyWithin(fieldsAt + shift, fieldsAt, at);
  writeNumber(target, position, PULL_TAGS.run, runBytes);
  return at + shift;
}

/** One response with all these slices. Its parts are stretches of one new buffer, and views of the large slices. */
function encodeRunResponse(member: string, slices: readonly LeasedSlice[]): EncodedResponse {
  let copiedBytes = MEMBER_BYTES_MAX + slices.length * RUN_OVERHEAD_BYTES_MAX;
  for (const { start, end } of slices) if (end - start < UNCOPIED_BYTES_MIN) copiedBytes += end - start;
  const target = Buffer.allocUnsafe(copiedBytes);
  let at = writeNumber(target, 0, PULL_TAGS.member, member.length);
  at += target.write(member, at, "latin1");
  at = writeNumber(target, at, PULL_TAGS.shard, shardOfMemberHandle(member)!);
  const parts: Buffer[] = [];
  let partStart = 0;
  for (const slice of slices) {
    const { bytes, start, end } = slice;
    at = writeRunHeader(target, at, slice);
    if (end - start < UNCOPIED_BYTES_MIN) at += bytes.copy(target, at, start, end);
    else {
      parts.push(target.subarray(partStart, at), bytes.subarray(start, end));
      partStart = at;
    }
  }
  if (partStart < at) parts.push(target.subarray(partStart, at));
  return parts.length === 1 ? parts[0]! : parts;
}

function encodeRuns(member: string, slices: readonly LeasedSlice[]): EncodedResponse[] {
  const responses: EncodedResponse[] = [];
  for (let from = 0, to = 0; from < slices.length; from = to) {
    for (let bytes = 0; to < slices.length; to++) {
      bytes += slices[to]!.end - slices[to]!.start + RUN_OVERHEAD_BYTES_MAX;
      if (bytes > RESPONSE_BYTES && to > from) break;
    }
    responses.push(encodeRunResponse(member, slices.slice(from, to)));
  }
  return responses;
}

function encodeResponse(response: MessageInitShape<typeof PullResponseSchema>): Buffer {
  return asBuffer(toBinary(PullResponseSchema, create(PullResponseSchema, response)));
}

function handlesOf({ member, first, count }: LeaseSpan): string[] {
  return Array.from({ length: count }, (_, index) => formatLease(member, first + index));
}

/** The responses that tell of withdrawn leases and of a recall. */
function encodeNotices({ withdrawn: spans, recall }: Delivery, listsHandles: boolean): Buffer[] {
  const responses: Buffer[] = [];
  for (let from = 0; from < spans.length; from += WITHDRAWN_PER_RESPONSE) {
    const withdrawn = spans
      .slice(from, from + WITHDRAWN_PER_RESPONSE)
      .map(({ member, first, count }) => ({ first: formatLease(member, first), count }));
    responses.push(encodeResponse({ withdrawn }));
  }
  for (const handles = listsHandles ? spans.flatMap(handlesOf) : []; handles.length > 0;) {
    const listed = encodeResponse({ withdrawnLeases: handles.splice(0, WITHDRAWN_PER_RESPONSE) });
    // Encoded responses, joined, are one response.
    const fitsLast = responses.at(-1)!.length + listed.length <= RESPONSE_BYTES;
    responses.push(fitsLast ? Buffer.concat([responses.pop()!, listed]) : listed);
  }
  if (recall) responses.push(encodeResponse({ recall }));
  return responses;
}

/** Encoded PullResponses with a ReceivedMessage for each message, each within what a client accepts. */
export function encodeDelivery(delivery: Delivery): Buffer[] {
  const { member, slices } = delivery;
  return [...encodeNotices(delivery, true), ...encodeMessages(shardOfMemberHandle(member)!, slices, member)];
}

/** The same, with runs. */
export function encodeDeliveryAsRuns(delivery: Delivery): EncodedResponse[] {
  return [...encodeNotices(delivery, false), ...encodeRuns(delivery.member, delivery.slices)];
}

export function deliveryEncoder({ wantsRuns }: JoinOptions): (delivery: Delivery) => EncodedResponse[] {
  return wantsRuns ? encodeDeliveryAsRuns : encodeDelivery;
}
