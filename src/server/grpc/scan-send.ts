/** Reads a SendRequest on the hot path, without building an object for each field. The messages stay encoded. */
import { type BatchSequence, BatchSequenceSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { type TransactionOptions, TransactionOptionsSchema } from "../../../gen/gantry/v1/transaction_pb.js";
import type { Send } from "../api/producer/producer-api.js";
import { GantryError } from "../../common/model/errors.js";
import { KeyOrder } from "../../common/model/messages/key-order.js";
import { LIMITS } from "../../common/model/limits.js";
import { scanMessage } from "../../common/model/encoding/message-scan.js";
import { copyBytes, DELIMITED, fieldTag, malformed, VARINT, WireReader } from "../../common/model/encoding/wire.js";
import { decode } from "../../common/rpc/codec.js";
import { checkLimit, MESSAGE_LIMITS } from "../../common/model/messages/message-rules.js";

/** The tags of SendRequest, which SendStreamRequest shares. */
const TOPIC = fieldTag(1, DELIMITED);
const MESSAGE = fieldTag(2, DELIMITED);
const TRANSACTION = fieldTag(3, DELIMITED);
const SEQUENCE = fieldTag(4, DELIMITED);
const LAST_FIELD = 4;
/** The tags of BatchSequence. */
const PRODUCER = fieldTag(1, DELIMITED);
const NUMBER_TAGS = [2, 3, 4, 5].map((field: number): number => fieldTag(field, VARINT));
const PRODUCER_BYTES = 16;

/** Reads the usual form by hand, since every frame has one. Anything else is left to the generated code. */
function scanSequence(request: Buffer, start: number, end: number): BatchSequence {
  const numbers = [0, 0, 0, 0];
  const producerEnd = start + 2 + PRODUCER_BYTES;
  let isUsual = producerEnd <= end && request[start] === PRODUCER && request[start + 1] === PRODUCER_BYTES;
  for (const reader = new WireReader(request, producerEnd, end); isUsual && reader.at < end;) {
    const index = NUMBER_TAGS.indexOf(request[reader.at++]!);
    isUsual = index >= 0 && (numbers[index] = reader.varint()) < 2 ** 32;
  }
  // Copies, since a shard remembers the producer's id for longer than the request should live.
  if (!isUsual) return decode(BatchSequenceSchema, new Uint8Array(request.subarray(start, end)));
  const producer = Buffer.allocUnsafe(PRODUCER_BYTES);
  copyBytes(request, start + 2, producerEnd, producer, 0);
  return {
    $typeName: BatchSequenceSchema.typeName,
    producer,
    shard: numbers[0]!,
    number: BigInt(numbers[1]!),
    firstPending: BigInt(numbers[2]!),
    resendAgeMs: BigInt(numbers[3]!),
  };
}

/** A message that comes in parts is the parts joined. `request` has been walked once, and so is well formed. */
function joinParts(request: Buffer, wanted: number): Buffer {
  const joined = Buffer.allocUnsafeSlow(request.length);
  let size = 0;
  for (const reader = new WireReader(request); reader.at < reader.end;) {
    const tag = reader.varint();
    if (tag === wanted) size = copyBytes(request, reader.delimited(), reader.at, joined, size);
    else reader.skip(tag);
  }
  return joined.subarray(0, size);
}

/**
 * Walks an encoded SendRequest without decoding its messages. A bad message is refused with the later ones of its order
 * key; a bad frame throws.
 */
export function scanSend(request: Buffer): Send {
  const reader = new WireReader(request);
  const messages: Send["messages"] = [];
  const order = new KeyOrder();
  let count = 0;
  let topic = "";
  let transaction: TransactionOptions | undefined;
  let sequence: BatchSequence | undefined;
  let transactionParts = 0;
  let sequenceParts = 0;
  while (reader.at < reader.end) {
    const tag = reader.varint();
    if (tag === MESSAGE) {
      const start = reader.delimited();
      if (++count > LIMITS.batchMessages) continue;
      try {
        const message = scanMessage(request, start, reader.at);
        messages.push(order.refusalOf(message) ?? message);
      } catch (caught) {
        if (!(caught instanceof GantryError)) throw caught;
        messages.push(order.refuseInvalid(request, start, reader.at, caught));
      }
    } else if (tag === TOPIC) {
      topic = reader.text();
    } else if (tag === TRANSACTION) {
      const start = reader.delimited();
      if (++transactionParts === 1) transaction = decode(TransactionOptionsSchema, request.subarray(start, reader.at));
    } else if (tag === SEQUENCE) {
      const start = reader.delimited();
      if (++sequenceParts === 1) sequence = scanSequence(request, start, reader.at);
    } else if (Math.floor(tag / 8) <= LAST_FIELD) {
      throw malformed(`field ${Math.floor(tag / 8)} has wire type ${tag % 8}`);
    } else {
      reader.skip(tag);
    }
  }
  checkLimit(MESSAGE_LIMITS.batchMessages, count);
  if (transactionParts > 1) transaction = decode(TransactionOptionsSchema, joinParts(request, TRANSACTION));
  if (sequenceParts > 1) {
    const joined = joinParts(request, SEQUENCE);
    sequence = scanSequence(joined, 0, joined.length);
  }
  return { topic, messages, transaction, sequence };
}
