/** Stored messages become gantry.v1.ReceivedMessage by having the broker's fields appended to the producer's bytes. */
import { fromBinary } from "@bufbuild/protobuf";
import { type ReceivedMessage, ReceivedMessageSchema } from "../../gen/gantry/v1/message_pb.js";
import { viewOf } from "../messaging/records.js";
import type { StoredMessage } from "../messaging/run.js";
import { formatMessageId, MESSAGE_ID_CHARACTERS } from "../model/ids.js";
import { writeMessageId } from "../model/send-results.js";
import { copyBytes, DELIMITED, fieldTag, VARINT, varintBytes, writeVarint } from "../model/wire.js";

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
const RESPONSE_BYTES = 256 * 1024;

/** Consecutive leases, and the attempt of each message. */
export interface Leases {
  /** The member's handle and a colon. */
  readonly prefix: Buffer;
  readonly first: number;
  readonly attempts: readonly number[];
}

function decimalDigits(value: number): number {
  let digits = 1;
  for (let bound = 10; value >= bound; bound *= 10) digits++;
  return digits;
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
    let at = 0;
    for (let index = 0; index < this.messages.length; index++) {
      const { bytes, start, end, queue, offset, storedAtMs, epoch, serial } = this.messages[index]!;
      const digits = leases ? decimalDigits(leases.first + index) : 0;
      const attempt = leases?.attempts[index] ?? 0;
      const placeBytes = 5 + MESSAGE_ID_CHARACTERS + varintBytes(queue) + varintBytes(offset) + varintBytes(storedAtMs);
      const leaseBytes = leases ? 3 + leases.prefix.length + digits + varintBytes(attempt) : 0;
      target[at++] = MESSAGE_TAG;
      at = copyBytes(bytes, start, end, target, writeVarint(target, at, end - start + placeBytes + leaseBytes));
      target[at++] = QUEUE_TAG;
      at = writeVarint(target, at, queue);
      target[at++] = ID_TAG;
      target[at++] = MESSAGE_ID_CHARACTERS;
      at = writeMessageId(target, at, shard, epoch, serial);
      target[at++] = OFFSET_TAG;
      at = writeVarint(target, at, offset);
      target[at++] = STORED_AT_TAG;
      at = writeVarint(target, at, storedAtMs);
      if (!leases) continue;
      target[at++] = LEASE_TAG;
      target[at++] = leases.prefix.length + digits;
      at = copyBytes(leases.prefix, 0, leases.prefix.length, target, at) + digits;
      for (let digit = 1, rest = leases.first + index; digit <= digits; digit++, rest = Math.floor(rest / 10)) {
        target[at - digit] = 48 + (rest % 10);
      }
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
