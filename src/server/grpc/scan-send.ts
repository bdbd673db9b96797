/** Reads a SendRequest on the hot path, without building an object for each field. The messages stay encoded. */
import {
  type BatchSequence,
  BatchSequenceSchema,
  type EndTransactionsRequest,
  SendStreamRequestSchema,
} from "../../../gen/gantry/v1/producer_pb.js";
import { type TransactionOptions, TransactionOptionsSchema } from "../../../gen/gantry/v1/transaction_pb.js";
import { invalidField } from "../api/checks.js";
import type { MixedSend, Send } from "../api/producer/producer-api.js";
import { noMessages } from "../api/producer/send-checks.js";
import { GantryError } from "../../common/model/errors.js";
import { KeyOrder } from "../../common/model/messages/key-order.js";
import { LIMITS } from "../../common/model/limits.js";
import { scanMessage } from "../../common/model/encoding/message-scan.js";
import { copyBytes, DELIMITED, fieldTag, malformed, VARINT, WireReader } from "../../common/model/encoding/wire.js";
import { decode } from "../../common/rpc/codec.js";
import { decodeRequest } from "../../common/rpc/server/rpc-server.js";
import { checkLimit, MESSAGE_LIMITS } from "../../common/model/messages/message-rules.js";

/** The tags of SendRequest, which SendStreamRequest shares. */
const TOPIC = fieldTag(1, DELIMITED);
const MESSAGE = fieldTag(2, DELIMITED);
const TRANSACTION = fieldTag(3, DELIMITED);
const SEQUENCE = fieldTag(4, DELIMITED);
const LAST_FIELD = 4;
/** Only SendStreamRequest has these. */
const TOPICS = fieldTag(5, DELIMITED);
const PACK_RECEIPTS = fieldTag(6, VARINT);
const OUTCOMES = fieldTag(7, DELIMITED);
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
  // Both paths copy the producer's id. A shard keeps the id, and a view would keep the whole request in memory.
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

/** Protobuf lets a nested message come in several parts, which must be joined. `request` is known to be well formed. */
function joinField(request: Buffer, wanted: number): Buffer {
  const joined = Buffer.allocUnsafeSlow(request.length);
  let size = 0;
  for (const reader = new WireReader(request); reader.at < reader.end;) {
    const tag = reader.varint();
    if (tag === wanted) size = copyBytes(request, reader.delimited(), reader.at, joined, size);
    else reader.skip(tag);
  }
  return joined.subarray(0, size);
}

/** A bad message is refused with the later ones of its order key. */
function scanEntry(request: Buffer, start: number, end: number, order: KeyOrder): Send["messages"][number] {
  try {
    const message = scanMessage(request, start, end);
    return order.refusalOf(message) ?? message;
  } catch (caught) {
    if (!(caught instanceof GantryError)) throw caught;
    return order.refuseInvalid(request, start, end, caught);
  }
}

/** Walks one request. A bad frame throws. */
class SendScan {
  readonly topics: Send[] = [];
  packsReceipts: boolean = false;
  hasOutcomes: boolean = false;
  /** Counts the messages of all the request's topics. */
  messageCount: number = 0;
  private transaction: TransactionOptions | undefined;
  private sequence: BatchSequence | undefined;
  private transactionParts: number = 0;
  private sequenceParts: number = 0;

  constructor(
    private readonly request: Buffer,
    private readonly isStreamed: boolean,
  ) {}

  run(): Send {
    const { request } = this;
    const { topic, messages } = this.scanTopic(0, request.length, true);
    checkLimit(MESSAGE_LIMITS.batchMessages, this.messageCount);
    if (this.transactionParts > 1) this.transaction = decode(TransactionOptionsSchema, joinField(request, TRANSACTION));
    if (this.sequenceParts > 1) {
      const joined = joinField(request, SEQUENCE);
      this.sequence = scanSequence(joined, 0, joined.length);
    }
    return { topic, messages, transaction: this.transaction, sequence: this.sequence };
  }

  /** A TopicMessages has the same first two fields as the request around it. */
  private scanTopic(start: number, end: number, isRequest: boolean): Send {
    const reader = new WireReader(this.request, start, end);
    const messages: Send["messages"] = [];
    const order = new KeyOrder();
    let topic = "";
    while (reader.at < end) {
      const tag = reader.varint();
      if (tag === MESSAGE) {
        const at = reader.delimited();
        if (++this.messageCount <= LIMITS.batchMessages) messages.push(scanEntry(this.request, at, reader.at, order));
      } else if (tag === TOPIC) topic = reader.text();
      else if (isRequest) this.scanField(tag, reader);
      else reader.skip(tag);
    }
    return { topic, messages };
  }

  private scanField(tag: number, reader: WireReader): void {
    const { request } = this;
    if (tag === TRANSACTION) {
      const start = reader.delimited();
      if (++this.transactionParts > 1) return;
      this.transaction = decode(TransactionOptionsSchema, request.subarray(start, reader.at));
    } else if (tag === SEQUENCE) {
      const start = reader.delimited();
      if (++this.sequenceParts === 1) this.sequence = scanSequence(request, start, reader.at);
    } else if (tag === TOPICS && this.isStreamed) {
      const part = this.scanTopic(reader.delimited(), reader.at, false);
      // Each topic needs a message, so this also bounds the topics.
      if (part.messages.length === 0 && this.messageCount <= LIMITS.batchMessages) throw noMessages();
      if (part.messages.length > 0) this.topics.push(part);
    } else if (tag === PACK_RECEIPTS && this.isStreamed) {
      this.packsReceipts = reader.varint() !== 0;
    } else if (tag === OUTCOMES && this.isStreamed) {
      this.hasOutcomes = true;
      reader.delimited();
    } else if (Math.floor(tag / 8) <= LAST_FIELD) {
      throw malformed(`field ${Math.floor(tag / 8)} has wire type ${tag % 8}`);
    } else {
      reader.skip(tag);
    }
  }
}

/** Walks an encoded SendRequest without decoding its messages. */
export function scanSend(request: Buffer): Send {
  return new SendScan(request, false).run();
}

export interface StreamedSend {
  readonly send: Send | MixedSend | EndTransactionsRequest;
  readonly messageCount: number;
  readonly packsReceipts: boolean;
}

/** The same for a SendStreamRequest. */
export function scanStreamedSend(request: Buffer): StreamedSend {
  const scan = new SendScan(request, true);
  const send = scan.run();
  const { topics, messageCount } = scan;
  const { sequence } = send;
  const packsReceipts = scan.packsReceipts && sequence !== undefined;
  if (scan.hasOutcomes) {
    if (messageCount > 0 || send.topic !== "" || send.transaction || sequence)
      throw invalidField("outcomes", "it cannot go with a batch", "Put the outcomes in a request of their own.");
    const outcomes = decodeRequest(SendStreamRequestSchema, request).outcomes!;
    return { send: outcomes, messageCount: outcomes.transactions.length, packsReceipts };
  }
  if (topics.length === 0) return { send, messageCount, packsReceipts };
  if (!sequence || send.transaction || send.topic !== "" || send.messages.length > 0) {
    const problem = "it needs a sequence, and cannot go with topic, messages or transaction";
    throw invalidField("topics", problem, "Send a batch of one topic instead.");
  }
  return { send: { topics, sequence }, messageCount, packsReceipts };
}
