/**
 * Turns slices of stored runs into responses with a gantry.v1.ReceivedMessage for each message. That is the producer's
 * bytes with the broker's fields appended, so no message is decoded.
 */
import { formatLease, type LeaseSpan, MESSAGE_ID_CHARACTERS, shardOfMemberHandle } from "../ids.js";
import type { Delivery, LeasedSlice, RunSlice } from "../shard-api.js";
import { writeHex, writeMessageId } from "./send-results.js";
import { copyBytes, copyWords, DELIMITED, fieldTag, VARINT, varintBytes, WireReader, writeVarint } from "./wire.js";
import { create, toBinary } from "@bufbuild/protobuf";
import { PullResponseSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { asBuffer } from "./wire.js";

/** `messages` of both PullResponse and ReadResponse. */
const MESSAGE_TAG = fieldTag(1, DELIMITED);
const QUEUE_TAG = fieldTag(9, VARINT);
const ID_TAG = fieldTag(10, DELIMITED);
const OFFSET_TAG = fieldTag(11, VARINT);
const STORED_AT_TAG = fieldTag(12, VARINT);
const LEASE_TAG = fieldTag(13, DELIMITED);
const ATTEMPT_TAG = fieldTag(14, VARINT);

/** The framing and the broker's fields of one message, at their longest. */
export const OVERHEAD_BYTES_MAX = 112;
/** The largest response with several messages. A larger message travels alone. */
export const RESPONSE_BYTES: number = 768 * 1024;
/** A lease range takes at most 70 bytes. */
const WITHDRAWN_PER_RESPONSE = 8192;

/** Neighbours differ only in the last digits of their ids, so the queue, the time and the rest are encoded once. */
const SERIAL_TAIL_DIGITS = 3;
const SERIAL_TAIL_MASK = 0xfff;
const STAMP = Buffer.alloc(64);
const STAMP_WORDS = new DataView(STAMP.buffer, STAMP.byteOffset, STAMP.length);
const LEASE = Buffer.alloc(64);
const LEASE_WORDS = new DataView(LEASE.buffer, LEASE.byteOffset, LEASE.length);
const [ZERO, NINE] = [0x30, 0x39];

/** Returns its size. It ends with the id. */
function writeStamp(shard: number, { queue, storedAtMs, epoch }: RunSlice, serial: number): number {
  STAMP[0] = QUEUE_TAG;
  let at = writeVarint(STAMP, 1, queue);
  STAMP[at++] = STORED_AT_TAG;
  at = writeVarint(STAMP, at, storedAtMs);
  STAMP[at++] = ID_TAG;
  STAMP[at++] = MESSAGE_ID_CHARACTERS;
  return writeMessageId(STAMP, at, shard, epoch, serial);
}

/** Returns the field's size. */
function writeLease(member: string, number: number): number {
  LEASE[0] = LEASE_TAG;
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
        words = new DataView(target.buffer, target.byteOffset, target.length);
        at = 0;
      }
      bytesLeft -= size + OVERHEAD_BYTES_MAX;
      const serialTail = (firstSerial + index) & SERIAL_TAIL_MASK;
      if (index === 0 || serialTail === 0) stampBytes = writeStamp(shard, slice, firstSerial + index);
      const offset = firstOffset + index;
      const addedBytes = stampBytes + 1 + varintBytes(offset) + (member ? leaseBytes + 1 + varintBytes(attempt) : 0);
      target[at++] = MESSAGE_TAG;
      at = copyBytes(bytes, start, start + size, target, writeVarint(target, at, size + addedBytes));
      copyWords(STAMP_WORDS, 0, stampBytes, words, at);
      at += stampBytes;
      writeHex(target, at - SERIAL_TAIL_DIGITS, serialTail, SERIAL_TAIL_DIGITS);
      target[at++] = OFFSET_TAG;
      at = writeVarint(target, at, offset);
      if (!member) continue;
      copyWords(LEASE_WORDS, 0, leaseBytes, words, at);
      at += leaseBytes;
      leaseBytes = writeNextLease(leaseBytes);
      target[at++] = ATTEMPT_TAG;
      at = writeVarint(target, at, attempt);
    }
  }
  if (at > 0) responses.push(target.subarray(0, at));
  return responses;
}

function encodeWithdrawn(spans: readonly LeaseSpan[]): Buffer[] {
  const responses: Buffer[] = [];
  for (let from = 0; from < spans.length; from += WITHDRAWN_PER_RESPONSE) {
    const withdrawn = spans
      .slice(from, from + WITHDRAWN_PER_RESPONSE)
      .map(({ member, first, count }) => ({ first: formatLease(member, first), count }));
    responses.push(asBuffer(toBinary(PullResponseSchema, create(PullResponseSchema, { withdrawn }))));
  }
  return responses;
}

/** Encoded PullResponses, each within what a client accepts. */
export function encodeDelivery({ member, withdrawn, slices }: Delivery): Buffer[] {
  return [...encodeWithdrawn(withdrawn), ...encodeMessages(shardOfMemberHandle(member)!, slices, member)];
}
