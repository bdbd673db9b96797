/** Stored messages become gantry.v1.ReceivedMessage by having the broker's fields appended to the producer's bytes. */
import { fromBinary } from "@bufbuild/protobuf";
import { type ReceivedMessage, ReceivedMessageSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { viewOf } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import { formatLease, formatMessageId, MESSAGE_ID_CHARACTERS } from "../../../common/model/ids.js";
import { writeHex, writeMessageId } from "../../../common/model/encoding/send-results.js";
import {
  copyBytes,
  copyWords,
  DELIMITED,
  fieldTag,
  VARINT,
  varintBytes,
  writeVarint,
} from "../../../common/model/encoding/wire.js";

/** `messages` of both PullResponse and ReadResponse. */
const MESSAGE_TAG = fieldTag(1, DELIMITED);
const QUEUE_TAG = fieldTag(9, VARINT);
const ID_TAG = fieldTag(10, DELIMITED);
const OFFSET_TAG = fieldTag(11, VARINT);
const STORED_AT_TAG = fieldTag(12, VARINT);
const LEASE_TAG = fieldTag(13, DELIMITED);
const ATTEMPT_TAG = fieldTag(14, VARINT);

/** The framing and the broker's fields, at their longest. */
export const OVERHEAD_BYTES_MAX = 112;
/** A response is sent once it is this large. A larger message travels alone. */
const RESPONSE_BYTES = 768 * 1024;

/** Consecutive leases, and the attempt of each message. */
export interface Leases {
  /** The member's handle. */
  readonly member: string;
  readonly first: number;
  readonly attempts: readonly number[];
}

/** Neighbours differ only in the last digits of their ids, so the queue, the time and the rest are encoded once. */
const SERIAL_TAIL_DIGITS = 3;
const SERIAL_TAIL_MASK = 0xfff;
const STAMP = Buffer.alloc(64);
const STAMP_WORDS = new DataView(STAMP.buffer, STAMP.byteOffset, STAMP.length);
const LEASE = Buffer.alloc(64);
const LEASE_WORDS = new DataView(LEASE.buffer, LEASE.byteOffset, LEASE.length);
const [ZERO, NINE] = [0x30, 0x39];

function sharesStamp(a: StoredMessage, b: StoredMessage): boolean {
  const sameSerialHead = a.serial - (a.serial & SERIAL_TAIL_MASK) === b.serial - (b.serial & SERIAL_TAIL_MASK);
  return sameSerialHead && a.storedAtMs === b.storedAtMs && a.queue === b.queue && a.epoch === b.epoch;
}

/** Returns its size. It ends with the id. */
function writeStamp(shard: number, { queue, storedAtMs, epoch, serial }: StoredMessage): number {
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

/** Gathers the messages of one response. */
export class MessageBatch {
  readonly messages: StoredMessage[] = [];
  private bytes: number = 0;

  /** Whether the response should be sent before this message is added. */
  isFullFor({ start, end }: StoredMessage): boolean {
    return this.messages.length > 0 && this.bytes + end - start > RESPONSE_BYTES;
  }

  add(message: StoredMessage): void {
    this.messages.push(message);
    this.bytes += message.end - message.start + OVERHEAD_BYTES_MAX;
  }

  /** Encodes the messages and empties the batch. */
  take(shard: number, leases?: Leases): Buffer {
    const target = Buffer.allocUnsafe(this.bytes);
    const words = new DataView(target.buffer, target.byteOffset, target.length);
    const { messages } = this;
    let at = 0;
    let stampBytes = 0;
    let leaseBytes = leases ? writeLease(leases.member, leases.first) : 0;
    for (let index = 0; index < messages.length; index++) {
      const message = messages[index]!;
      const { bytes, start, end, offset } = message;
      if (index === 0 || !sharesStamp(message, messages[index - 1]!)) stampBytes = writeStamp(shard, message);
      const attempt = leases ? leases.attempts[index]! : 0;
      const addedBytes = stampBytes + 1 + varintBytes(offset) + (leases ? leaseBytes + 1 + varintBytes(attempt) : 0);
      target[at++] = MESSAGE_TAG;
      at = copyBytes(bytes, start, end, target, writeVarint(target, at, end - start + addedBytes));
      copyWords(STAMP_WORDS, 0, stampBytes, words, at);
      at += stampBytes;
      writeHex(target, at - SERIAL_TAIL_DIGITS, message.serial & SERIAL_TAIL_MASK, SERIAL_TAIL_DIGITS);
      target[at++] = OFFSET_TAG;
      at = writeVarint(target, at, offset);
      if (!leases) continue;
      copyWords(LEASE_WORDS, 0, leaseBytes, words, at);
      at += leaseBytes;
      leaseBytes = writeNextLease(leaseBytes);
      target[at++] = ATTEMPT_TAG;
      at = writeVarint(target, at, attempt);
    }
    this.messages.length = 0;
    this.bytes = 0;
    return target.subarray(0, at);
  }
}

/** The slow form, for answers that are built as objects. It keeps no larger buffer alive. */
export function toReceivedMessage(shard: number, message: StoredMessage): ReceivedMessage {
  const received = fromBinary(ReceivedMessageSchema, Buffer.from(viewOf(message)));
  received.id = formatMessageId({ shard, epoch: message.epoch, serial: message.serial });
  received.queue = message.queue;
  received.offset = BigInt(message.offset);
  received.storedAtMs = BigInt(message.storedAtMs);
  return received;
}
