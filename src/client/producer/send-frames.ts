/** The requests and responses of SendStream, as bytes. */
import { ErrorSchema } from "../../../gen/gantry/v1/error_pb.js";
import { errorFromProto } from "../../common/model/encoding/error-proto.js";
import type { GantryError } from "../../common/model/errors.js";
import { RESULT_TAGS } from "../../common/model/encoding/send-results.js";
import { copyBytes, DELIMITED, fieldTag, VARINT, WireReader, writeVarint } from "../../common/model/encoding/wire.js";
import { decode } from "../../common/rpc/codec.js";
import { IdReader } from "../messages/id-reader.js";
import type { Receipt } from "../types.js";

const SEQUENCE_TAG = fieldTag(4, DELIMITED);
const PRODUCER_TAG = fieldTag(1, DELIMITED);
const BATCH_ERROR_TAG = fieldTag(2, DELIMITED);
/** Under 128, so that its length takes one byte. */
const SEQUENCE_BYTES_MAX = 64;

const ids = new IdReader();

export interface FrameEntry {
  readonly slab: { readonly bytes: Buffer };
  readonly start: number;
  readonly end: number;
}

/** As gantry.v1.BatchSequence. */
export interface FrameSequence {
  readonly producer: Uint8Array;
  readonly shard: number;
  readonly number: number;
  readonly firstPending: number;
  readonly resendAgeMs: number;
}

export function frameBytesMax(head: Buffer, entries: readonly FrameEntry[]): number {
  let size = head.length + SEQUENCE_BYTES_MAX;
  for (const entry of entries) size += entry.end - entry.start;
  return size;
}

/** `head` is an encoded request with the topic and the transaction options. Returns the part of `target` that it used. */
export function encodeFrame(
  head: Buffer,
  entries: readonly FrameEntry[],
  sequence: FrameSequence,
  target: Buffer,
): Buffer {
  let at = head.copy(target);
  for (let index = 0; index < entries.length;) {
    const { slab, start } = entries[index]!;
    let { end } = entries[index++]!;
    while (index < entries.length && entries[index]!.slab === slab && entries[index]!.start === end) {
      end = entries[index++]!.end;
    }
    at = copyBytes(slab.bytes, start, end, target, at);
  }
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
  return target.subarray(0, at);
}

function readError(reader: WireReader): GantryError {
  const start = reader.delimited();
  return errorFromProto(decode(ErrorSchema, reader.bytes.subarray(start, reader.at)));
}

function readResult(reader: WireReader): Receipt | GantryError {
  const end = reader.varint() + reader.at;
  const receipt: Receipt = { id: "", queue: 0, offset: undefined, duplicate: false };
  let error: GantryError | undefined;
  while (reader.at < end) {
    const tag = reader.varint();
    if (tag === RESULT_TAGS.id) receipt.id = ids.read(reader);
    else if (tag === RESULT_TAGS.queue) receipt.queue = reader.varint();
    else if (tag === RESULT_TAGS.offset) receipt.offset = reader.varint();
    else if (tag === RESULT_TAGS.duplicate) receipt.duplicate = reader.varint() !== 0;
    else if (tag === RESULT_TAGS.error) error = readError(reader);
    else reader.skip(tag);
  }
  return error ?? receipt;
}

/** One result for each message, or the error of the whole batch. */
export function decodeResults(bytes: Buffer): (Receipt | GantryError)[] | GantryError {
  const reader = new WireReader(bytes);
  const results: (Receipt | GantryError)[] = [];
  while (reader.at < reader.end) {
    const tag = reader.varint();
    if (tag === RESULT_TAGS.result) results.push(readResult(reader));
    else if (tag === BATCH_ERROR_TAG) return readError(reader);
    else reader.skip(tag);
  }
  return results;
}
