/** Batches, their outcomes and settlements, to and from their forwarded form. */
import type { MessageInitShape } from "@bufbuild/protobuf";
import type {
  AckAndSend,
  Call,
  ForwardedBatch,
  ForwardedBatchSchema,
  ForwardedOutcomes,
  ForwardedOutcomesSchema,
  Settle,
  SettleSchema,
} from "../../../../gen/gantry/peer/v1/forwarding_pb.js";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { TopicBatch as PackedBatch } from "../../../../gen/gantry/store/v1/records_pb.js";
import type { Error as ErrorProto } from "../../../../gen/gantry/v1/error_pb.js";
import { errorFromProto, errorToProto } from "../../../common/model/encoding/error-proto.js";
import { GantryError } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { type IncomingMessage, scanMessage } from "../../../common/model/encoding/message-scan.js";
import type { Receipt, SendOutcome } from "../../../common/model/encoding/send-results.js";
import { decodeReceipts, encodeReceipts } from "../../../common/model/encoding/receipts.js";
import { packTopicBatch, unpackTopicBatch } from "../../../common/model/encoding/topic-batches.js";
import type { BatchPart, EmittedBatch, SendBatch, Settlement, TopicBatch } from "../../../common/model/shard-api.js";
import { asBuffer, copyBytes, malformed, wordsOf } from "../../../common/model/encoding/wire.js";

/** Release 0.1.0 forwards each receipt in full. */
const FULL_RECEIPT_BYTES = 25;

type Refusals = Record<number, ErrorProto>;

/** Definitions go into the log, whose records have room for no other kind of id. */
export const DEFINITION_ID: RegExp = /^[0-9a-f]{16}$/;

/** A call's topic has been filled in from its slot. */
export function topicOf({ topic }: Pick<Call, "topic">): TopicDefinition {
  if (topic?.settings && DEFINITION_ID.test(topic.id)) return topic;
  throw malformed("a forwarded call has no topic");
}

function takeOutRefusals<Item>(entries: readonly (Item | GantryError)[]): { items: Item[]; refusals: Refusals } {
  const items: Item[] = [];
  const refusals: Refusals = {};
  entries.forEach((entry: Item | GantryError, place: number): void => {
    if (entry instanceof GantryError) refusals[place] = errorToProto(entry);
    else items.push(entry);
  });
  return { items, refusals };
}

function putBackRefusals<Item>(items: Item[], refusals: Refusals): (Item | GantryError)[] {
  const count = Object.keys(refusals).length;
  if (count === 0) return items;
  let next = 0;
  return Array.from({ length: items.length + count }, (_: unknown, place: number): Item | GantryError => {
    const entry = refusals[place] ? errorFromProto(refusals[place]) : items[next++];
    if (entry === undefined) throw malformed("a refusal has no place in its batch");
    return entry;
  });
}

export function packBatch(batch: SendBatch): MessageInitShape<typeof ForwardedBatchSchema> {
  const { items, refusals } = takeOutRefusals(batch.messages);
  const lengths = items.map(({ start, end }: IncomingMessage): number => end - start);
  const messages = Buffer.allocUnsafe(lengths.reduce((sum: number, length: number): number => sum + length, 0));
  let at = 0;
  for (const { bytes, start, end } of items) at = copyBytes(bytes, start, end, messages, at);
  const queues = items.map(({ queue }: IncomingMessage): number => queue);
  return {
    messages,
    lengths,
    queues,
    refusals,
    transaction: batch.transaction,
    sequence: batch.sequence,
    owner: batch.owner,
    parts: [...(batch.parts ?? [])],
    packReceipts: true,
    relayed: batch.isRelayed,
    others: batch.others && { batches: batch.others.map(packTopicBatch) },
  };
}

function checkParts(parts: readonly BatchPart[], messages: SendBatch["messages"], shard: number): void {
  if (messages.length > LIMITS.batchMessages) throw malformed("a batch has too many messages");
  let start = 0;
  for (const { topic, end } of parts) {
    if (end < start) throw malformed("a batch's topics are out of order");
    for (const message of messages.slice(start, end)) {
      if (message instanceof GantryError || message.queue < 0 || topic.queueShards[message.queue] === shard) continue;
      throw malformed("a message's queue is on another shard");
    }
    start = end;
  }
  if (start !== messages.length) throw malformed("a batch's topics do not cover its messages");
}

/** The messages are scanned again: what passes the scan is stored unchanged. */
export function unpackBatch(packed: ForwardedBatch, topic: TopicDefinition, shard: number): SendBatch {
  const bytes = asBuffer(packed.messages);
  let at = 0;
  const items = packed.lengths.map((length: number, index: number): IncomingMessage => {
    const queue = packed.queues[index] ?? -1;
    if (at + length > bytes.length) throw malformed("a message is cut off");
    const message = scanMessage(bytes, at, (at += length));
    message.queue = queue;
    return message;
  });
  const messages = putBackRefusals(items, packed.refusals);
  const parts = packed.parts.map((part): BatchPart => ({ topic: topicOf(part), end: part.end }));
  if (parts.length === 0) parts.push({ topic, end: messages.length });
  checkParts(parts, messages, shard);
  // A copy, since a shard remembers the producer's id for longer than the request should live.
  const sequence = packed.sequence && { ...packed.sequence, producer: new Uint8Array(packed.sequence.producer) };
  return {
    topic,
    parts,
    messages,
    transaction: packed.transaction,
    sequence,
    owner: packed.owner,
    isRelayed: packed.relayed,
    others: packed.others?.batches.map(unpackChecked),
  };
}

function unpackChecked(packed: PackedBatch): TopicBatch {
  const { queueShards } = topicOf(packed);
  const batch = unpackTopicBatch(packed);
  if (batch.messages.some(({ queue }) => queue >= queueShards.length)) throw malformed("a message has no such queue");
  return batch;
}

export function unpackEmitted({ leases, batches, sources }: AckAndSend): EmittedBatch[] {
  let at = 0;
  const emitted = batches
    .map(unpackChecked)
    .map((batch) => ({ ...batch, sources: sources.slice(at, (at += batch.messages.length)) }));
  if (at !== sources.length || at > LIMITS.batchMessages || leases.some(({ member }) => member !== leases[0]!.member))
    throw malformed("emitted messages do not match their leases");
  return emitted;
}

export function packOutcomes(
  outcomes: readonly SendOutcome[],
  { packReceipts }: ForwardedBatch,
): MessageInitShape<typeof ForwardedOutcomesSchema> {
  const { items, refusals } = takeOutRefusals(outcomes);
  if (packReceipts) return { packedReceipts: encodeReceipts(items), refusals };
  const view = new DataView(new ArrayBuffer(items.length * FULL_RECEIPT_BYTES));
  items.forEach(({ epoch, queue, serial, offset, duplicate }: Receipt, index: number): void => {
    const at = index * FULL_RECEIPT_BYTES;
    view.setUint32(at, epoch, true);
    view.setUint32(at + 4, queue, true);
    view.setFloat64(at + 8, serial, true);
    view.setFloat64(at + 16, offset, true);
    view.setUint8(at + 24, duplicate ? 1 : 0);
  });
  return { receipts: new Uint8Array(view.buffer), refusals };
}

export function unpackOutcomes(
  { packedReceipts, receipts, refusals }: ForwardedOutcomes,
  shard: number,
): SendOutcome[] {
  const view = wordsOf(receipts);
  const items = decodeReceipts(packedReceipts, shard) as Receipt[];
  for (let at = 0; at < receipts.length; at += FULL_RECEIPT_BYTES) {
    items.push({
      shard,
      epoch: view.getUint32(at, true),
      serial: view.getFloat64(at + 8, true),
      queue: view.getUint32(at + 4, true),
      offset: view.getFloat64(at + 16, true),
      duplicate: view.getUint8(at + 24) === 1,
    });
  }
  return putBackRefusals(items, refusals);
}

export function packSettlement(settlement: Settlement): MessageInitShape<typeof SettleSchema>["kind"] {
  switch (settlement.kind) {
    case "ack":
      return { case: "ack", value: {} };
    case "nack": {
      const { error, delayMs, giveUp } = settlement;
      return { case: "nack", value: { error, giveUp, delayMs: delayMs === undefined ? undefined : BigInt(delayMs) } };
    }
    case "defer":
      return { case: "defer", value: { delayMs: BigInt(settlement.delayMs) } };
    case "extend":
      return { case: "extend", value: { durationMs: BigInt(settlement.durationMs) } };
    case "release":
      return { case: "release", value: { members: [...settlement.leavingMembers], endPull: settlement.endsPull } };
  }
}

export function unpackSettlement({ kind }: Settle): Settlement {
  switch (kind.case) {
    case "ack":
      return { kind: "ack" };
    case "nack": {
      const { error, delayMs, giveUp } = kind.value;
      return { kind: "nack", error, giveUp, delayMs: delayMs === undefined ? undefined : Number(delayMs) };
    }
    case "defer":
      return { kind: "defer", delayMs: Number(kind.value.delayMs) };
    case "extend":
      return { kind: "extend", durationMs: Number(kind.value.durationMs) };
    case "release":
      return { kind: "release", leavingMembers: kind.value.members, endsPull: kind.value.endPull };
    case undefined:
      throw malformed("a settlement has no kind");
  }
}
