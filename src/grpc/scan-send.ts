import { type BatchSequence, BatchSequenceSchema } from "../../gen/gantry/v1/producer_pb.js";
import { type TransactionOptions, TransactionOptionsSchema } from "../../gen/gantry/v1/transaction_pb.js";
import { type Send, tooManyMessages } from "../api/producer-api.js";
import { GantryError } from "../model/errors.js";
import { LIMITS } from "../model/limits.js";
import { scanMessage } from "../model/message-scan.js";
import { DELIMITED, fieldTag, malformed, WireReader } from "../model/wire.js";
import { decode } from "../rpc/codec.js";

/** The tags of SendRequest, which SendStreamRequest shares. */
const TOPIC = fieldTag(1, DELIMITED);
const MESSAGE = fieldTag(2, DELIMITED);
const TRANSACTION = fieldTag(3, DELIMITED);
const SEQUENCE = fieldTag(4, DELIMITED);
const LAST_FIELD = 4;

/** Walks an encoded SendRequest without decoding its messages. A bad message is refused alone; a bad frame throws. */
export function scanSend(request: Buffer): Send {
  const reader = new WireReader(request);
  const messages: Send["messages"] = [];
  let count = 0;
  let topic = "";
  let transaction: TransactionOptions | undefined;
  let sequence: BatchSequence | undefined;
  while (reader.at < reader.end) {
    const tag = reader.varint();
    if (tag === MESSAGE) {
      const start = reader.delimited();
      if (++count > LIMITS.batchMessages) continue;
      try {
        messages.push(scanMessage(request, start, reader.at));
      } catch (caught) {
        if (!(caught instanceof GantryError)) throw caught;
        messages.push(caught);
      }
    } else if (tag === TOPIC) {
      topic = reader.text();
    } else if (tag === TRANSACTION) {
      transaction = decode(TransactionOptionsSchema, request.subarray(reader.delimited(), reader.at));
    } else if (tag === SEQUENCE) {
      // A copy, since a shard remembers the producer's id for longer than the request should live.
      sequence = decode(BatchSequenceSchema, new Uint8Array(request.subarray(reader.delimited(), reader.at)));
    } else if (Math.floor(tag / 8) <= LAST_FIELD) {
      throw malformed(`field ${Math.floor(tag / 8)} has wire type ${tag % 8}`);
    } else {
      reader.skip(tag);
    }
  }
  if (count > LIMITS.batchMessages) throw tooManyMessages(count);
  return { topic, messages, transaction, sequence };
}
