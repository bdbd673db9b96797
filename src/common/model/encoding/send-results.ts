/** The outcome of each message of a send, and its encoding as gantry.v1.SendResult. receipts.ts has the packed form. */
import { toBinary } from "@bufbuild/protobuf";
import { ErrorSchema } from "../../../../gen/gantry/v1/error_pb.js";
import { errorToProto } from "./error-proto.js";
import { GantryError } from "../errors.js";
import { MESSAGE_ID_CHARACTERS, type MessageId } from "../ids.js";
import { copyWords, DELIMITED, fieldTag, VARINT, writeVarint } from "./wire.js";

/** A stored message's id and place. */
export interface Receipt extends MessageId {
  readonly queue: number;
  /** -1 for a delayed or half message. */
  readonly offset: number;
  readonly duplicate: boolean;
}

export type SendOutcome = Receipt | GantryError;

/** The tags of SendResponse.results and of gantry.v1.SendResult. */
const RESULT_TAGS = {
  result: fieldTag(1, DELIMITED),
  id: fieldTag(1, DELIMITED),
  queue: fieldTag(2, VARINT),
  offset: fieldTag(3, VARINT),
  duplicate: fieldTag(4, VARINT),
  error: fieldTag(5, DELIMITED),
} as const;

const RECEIPT_BYTES_MAX = 48;
const HEX_DIGITS = Buffer.from("0123456789abcdef");

export function writeHex(target: Buffer, position: number, value: number, digits: number): void {
  for (let index = digits - 1, rest = value; index >= 0; index--, rest >>>= 4) {
    target[position + index] = HEX_DIGITS[rest & 15]!;
  }
}

/** `formatMessageId` without the string. Returns the position after it. */
export function writeMessageId(target: Buffer, position: number, shard: number, epoch: number, serial: number): number {
  writeHex(target, position, shard, 4);
  writeHex(target, position + 4, epoch, 8);
  writeHex(target, position + 12, Math.floor(serial / 0x1000000), 6);
  writeHex(target, position + 18, serial % 0x1000000, 6);
  return position + MESSAGE_ID_CHARACTERS;
}

/** Short enough that a full batch of refusals fits one response. */
const REFUSAL_BYTES_MAX = 400;

function encodeRefusal(error: GantryError, count: number): Buffer {
  const proto = errorToProto(error);
  let encoded = toBinary(ErrorSchema, proto);
  if (count > 500 && encoded.length > REFUSAL_BYTES_MAX) {
    encoded = toBinary(ErrorSchema, { ...proto, reason: proto.reason.slice(0, 120), hint: "" });
  }
  const head = Buffer.allocUnsafe(4);
  head[0] = RESULT_TAGS.error;
  return Buffer.concat([head.subarray(0, writeVarint(head, 1, encoded.length)), encoded]);
}

/** An encoded SendResponse, which is also an encoded SendStreamResponse. */
export function encodeSendResults(outcomes: readonly SendOutcome[]): Buffer {
  const refusals = new Map<GantryError, Buffer>();
  let size = outcomes.length * RECEIPT_BYTES_MAX;
  for (const outcome of outcomes) {
    if (!(outcome instanceof GantryError)) continue;
    if (!refusals.has(outcome)) refusals.set(outcome, encodeRefusal(outcome, outcomes.length));
    size += refusals.get(outcome)!.length;
  }
  const target = Buffer.allocUnsafe(size);
  const words = new DataView(target.buffer, target.byteOffset, size);
  let at = 0;
  let last: Receipt | undefined;
  let lastIdAt = 0;
  for (const outcome of outcomes) {
    target[at++] = RESULT_TAGS.result;
    if (outcome instanceof GantryError) {
      const refusal = refusals.get(outcome)!;
      at = writeVarint(target, at, refusal.length);
      at += refusal.copy(target, at);
      continue;
    }
    const lengthAt = at++;
    target[at++] = RESULT_TAGS.id;
    target[at++] = MESSAGE_ID_CHARACTERS;
    const { shard, epoch, serial } = outcome;
    if (
      last?.shard === shard &&
      last.epoch === epoch &&
      serial - (serial & 0xfff) === last.serial - (last.serial & 0xfff)
    ) {
      copyWords(words, lastIdAt, MESSAGE_ID_CHARACTERS, words, at);
      writeHex(target, at + MESSAGE_ID_CHARACTERS - 3, serial & 0xfff, 3);
    } else writeMessageId(target, at, shard, epoch, serial);
    last = outcome;
    lastIdAt = at;
    at += MESSAGE_ID_CHARACTERS;
    if (outcome.queue > 0) {
      target[at++] = RESULT_TAGS.queue;
      at = writeVarint(target, at, outcome.queue);
    }
    if (outcome.offset >= 0) {
      target[at++] = RESULT_TAGS.offset;
      at = writeVarint(target, at, outcome.offset);
    }
    if (outcome.duplicate) {
      target[at++] = RESULT_TAGS.duplicate;
      target[at++] = 1;
    }
    target[lengthAt] = at - lengthAt - 1;
  }
  return target.subarray(0, at);
}
