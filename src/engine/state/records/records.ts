/** A record's first byte is its kind: a run of messages (run.ts), or an event in protobuf (records.proto). */
import { create, fromBinary, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import {
  type BatchStored,
  BatchStoredSchema,
  type Delayed,
  DelayedSchema,
  type HeldMessage,
  type IdempotencyKeys,
  IdempotencyKeysSchema,
  type Progress,
  ProgressSchema,
  type Record,
  RecordSchema,
} from "../../../../gen/gantry/store/v1/records_pb.js";
import { GantryError } from "../../../common/model/errors.js";
import {
  asBuffer,
  DELIMITED,
  delimitedBytes,
  fieldTag,
  FIXED64,
  WireReader,
  writeDelimited,
  writeVarint,
} from "../../../common/model/encoding/wire.js";
import { writeText } from "../../../common/model/encoding/text.js";
import { FieldWriter } from "../../../common/model/encoding/field-writer.js";
import { readDeadLetter } from "./dead-letter.js";
import { nested } from "./held-fields.js";
import { readHalf, readStep, writeHalf, writeStep } from "./transaction.js";
import { type MessageBytes, RUN_KIND, type StoredMessage } from "./run.js";

/** The format version of the records and of the snapshot's sections. */
export const RECORD_FORMAT_VERSION = 1;

const EVENT_KIND = 2;
/** Set in the kind of a copy that the Compactor appended. It is indexed like the original, and changes no state. */
const CARRIED = 0x80;
const BATCH_STORED_TAG = fieldTag(RecordSchema.field.batchStored.number, DELIMITED);
const KEYS_TAG = fieldTag(RecordSchema.field.idempotencyKeys.number, DELIMITED);
const DELAYED_TAG = fieldTag(RecordSchema.field.delayed.number, DELIMITED);
const DEAD_LETTER_TAG = fieldTag(RecordSchema.field.deadLetter.number, DELIMITED);
const PROGRESS_TAG = fieldTag(RecordSchema.field.progress.number, DELIMITED);
const HALF_TAG = fieldTag(RecordSchema.field.half.number, DELIMITED);
const STEP_TAG = fieldTag(RecordSchema.field.transactionStep.number, DELIMITED);
const OUTBOX_TAG = fieldTag(RecordSchema.field.outboxBatch.number, DELIMITED);
const REPLY_TAG = fieldTag(RecordSchema.field.reply.number, DELIMITED);
const HELD_MESSAGE_TAGS = [DELAYED_TAG, HALF_TAG, OUTBOX_TAG, REPLY_TAG];

export type Event = Record["event"];
export type EventInit = NonNullable<MessageInitShape<typeof RecordSchema>["event"]>;

export function newerFormat(what: string): GantryError {
  return new GantryError("FORMAT_UNSUPPORTED", `The data holds ${what}, which this release does not know.`, {
    hint: "Open it with the release of Gantry that wrote it, or a later one.",
  });
}

export function isRunKind(kind: number): boolean {
  return (kind & ~CARRIED) === RUN_KIND;
}

export function isRun(record: Buffer): boolean {
  return isRunKind(record[0]!);
}

export function isCarried(record: Buffer): boolean {
  return (record[0]! & CARRIED) !== 0;
}

/** Events from field 32 on, whose tag takes two bytes, are the ones that are looked up later. */
export function isIndexedEvent(record: Buffer): boolean {
  return !isRun(record) && record[1]! >= 0x80;
}

/** A record that brings messages into the log, in a queue or on their way to one, or that moves a record within it. */
export function holdsMessages(record: Buffer): boolean {
  if (isRun(record) || isCarried(record)) return true;
  return isIndexedEvent(record) && HELD_MESSAGE_TAGS.includes((record[1]! & 0x7f) | (record[2]! << 7));
}

export function carriedCopy(record: Buffer): Buffer {
  const copy = Buffer.from(record);
  copy[0] = record[0]! | CARRIED;
  return copy;
}

export function encodeEvent(init: EventInit): { event: Event; record: Buffer } {
  if (init.case === "batchStored") return encodeBatchStored(init.value as BatchFields);
  if (init.case === "idempotencyKeys") return encodeKeys(create(IdempotencyKeysSchema, init.value));
  if (init.case === "delayed") return encodeDelayed(create(DelayedSchema, init.value));
  if (init.case === "progress" && onlyPasses(init.value)) return encodePassed(init.value);
  if ((init.case === "half" || init.case === "transactionStep") && init.value.$typeName)
    return encodeOfTransaction(init as TransactionEvent);
  return encodeAny(init);
}

type TransactionEvent = Extract<Event, { case: "half" | "transactionStep" }>;

const writer = new FieldWriter();

function encodeOfTransaction(event: TransactionEvent): { event: Event; record: Buffer } {
  writer.start(EVENT_KIND);
  const start = writer.open(RecordSchema.field[event.case].number);
  if (event.case === "half") writeHalf(writer, event.value);
  else writeStep(writer, event.value);
  writer.close(start);
  return { event, record: writer.finish() };
}

function encodeAny(init: EventInit): { event: Event; record: Buffer } {
  const message = create(RecordSchema, { event: init });
  const encoded = toBinary(RecordSchema, message);
  const record = Buffer.allocUnsafe(encoded.length + 1);
  record[0] = EVENT_KIND;
  record.set(encoded, 1);
  return { event: message.event, record };
}

/** The generated code would copy each message several times, as its buffer grows. */
function encodeDelayed(value: Delayed): { event: Event; record: Buffer } {
  const head = toBinary(DelayedSchema, { ...value, following: [] });
  const size = value.following.reduce((sum, { length }) => sum + delimitedBytes(length), head.length);
  const record = Buffer.allocUnsafe(2 + delimitedBytes(size));
  record[0] = EVENT_KIND;
  let at = writeVarint(record, writeVarint(record, 1, DELAYED_TAG), size);
  record.set(head, at);
  at += head.length;
  const field = DelayedSchema.field.following.number;
  for (const message of value.following) at = writeDelimited(record, at, field, message);
  return { event: { case: "delayed", value }, record };
}

type BatchFields = Omit<BatchStored, "$typeName">;

/** Encoded by hand, because every batch has one and the generated code took a quarter of the time of a single send. */
function encodeBatchStored(fields: BatchFields): { event: Event; record: Buffer } {
  const { producer, number, firstPending, timeMs, receipts } = fields;
  const numbers = [number, firstPending, timeMs];
  const size = 9 * numbers.length + delimitedBytes(producer.length) + delimitedBytes(receipts.length);
  const record = Buffer.allocUnsafe(2 + delimitedBytes(size));
  record[0] = EVENT_KIND;
  let at = writeVarint(record, writeVarint(record, 1, BATCH_STORED_TAG), size);
  at = writeDelimited(record, at, 1, producer);
  for (let index = 0; index < numbers.length; index++) {
    record[at] = fieldTag(2 + index, FIXED64);
    at = record.writeDoubleLE(numbers[index]!, at + 1);
  }
  writeDelimited(record, at, 5, receipts);
  const value = { $typeName: BatchStoredSchema.typeName, producer, number, firstPending, timeMs, receipts };
  return { event: { case: "batchStored", value }, record };
}

/** Encoded by hand, because it has two strings for each message. */
function encodeKeys(value: IdempotencyKeys): { event: Event; record: Buffer } {
  const { field } = IdempotencyKeysSchema;
  const lists = [
    { tag: fieldTag(field.topicId.number, DELIMITED), texts: [value.topicId] },
    { tag: fieldTag(field.keys.number, DELIMITED), texts: value.keys },
    { tag: fieldTag(field.scopes.number, DELIMITED), texts: value.scopes },
  ];
  const bytesOf = (text: string): number => (text === "" ? 0 : Buffer.byteLength(text));
  let size = 9 + delimitedBytes(value.receipts.length);
  for (const { texts } of lists) for (const text of texts) size += delimitedBytes(bytesOf(text));
  const record = Buffer.allocUnsafe(2 + delimitedBytes(size));
  record[0] = EVENT_KIND;
  let at = writeVarint(record, writeVarint(record, 1, KEYS_TAG), size);
  for (const { tag, texts } of lists) for (const text of texts) at = writeText(record, at, tag, text, bytesOf(text));
  record[at] = fieldTag(field.timeMs.number, FIXED64);
  writeDelimited(record, record.writeDoubleLE(value.timeMs, at + 1), field.receipts.number, value.receipts);
  return { event: { case: "idempotencyKeys", value }, record };
}

type PassedFields = Pick<Progress, "groupId" | "member" | "passed">;

function onlyPasses(init: MessageInitShape<typeof ProgressSchema>): init is PassedFields {
  return Boolean(init.groupId && init.member !== undefined && init.passed?.length) && !init.queues?.length;
}

/** Encoded by hand, because every acknowledgement has one. */
function encodePassed({ groupId, member, passed }: PassedFields): { event: Event; record: Buffer } {
  const [group, name] = [Buffer.from(groupId), Buffer.from(member)];
  const nameBytes = member === "" ? 0 : delimitedBytes(name.length);
  const size = delimitedBytes(group.length) + nameBytes + delimitedBytes(passed.length);
  const record = Buffer.allocUnsafe(1 + delimitedBytes(size));
  record[0] = EVENT_KIND;
  record[1] = PROGRESS_TAG;
  const at = writeDelimited(record, writeVarint(record, 2, size), 1, group);
  writeDelimited(record, nameBytes > 0 ? writeDelimited(record, at, 2, name) : at, 4, passed);
  const value = { $typeName: ProgressSchema.typeName, groupId, member, queues: [], passed };
  return { event: { case: "progress", value }, record };
}

export interface Encoded {
  readonly record: Buffer;
  /** Absent for a run or a carried record. */
  readonly event: Event | undefined;
}

const appending: { records: readonly Encoded[]; next: number } = { records: [], next: 0 };

/** The store indexes records in order as it appends them. Within `append`, they need not be decoded for that. */
export function whileAppending(records: readonly Encoded[], append: () => void): void {
  appending.records = records;
  appending.next = 0;
  try {
    append();
  } finally {
    appending.records = [];
  }
}

/** Like `decodeEvent`, for a caller that keeps nothing of it. */
export function peekEvent(record: Buffer): Event {
  const { records } = appending;
  while (appending.next < records.length && records[appending.next]!.record !== record) appending.next++;
  return records[appending.next]?.event ?? decodeEvent(record);
}

/** The event's byte fields are views of `record`. */
export function decodeEvent(record: Buffer): Event {
  if ((record[0]! & ~CARRIED) !== EVENT_KIND) throw newerFormat(`a record of kind ${record[0]}`);
  const reader = new WireReader(record, 1);
  const tag = isIndexedEvent(record) ? reader.varint() : 0;
  if (tag === DEAD_LETTER_TAG) return { case: "deadLetter", value: readDeadLetter(nested(reader)) };
  if (tag === HALF_TAG) return { case: "half", value: readHalf(nested(reader)) };
  if (tag === STEP_TAG) return { case: "transactionStep", value: readStep(nested(reader)) };
  const { event } = fromBinary(RecordSchema, record.subarray(1));
  if (event.case === undefined) throw newerFormat("an event");
  return event;
}

export function viewOf({ bytes, start, end }: MessageBytes): Buffer {
  return bytes.subarray(start, end);
}

export function heldMessage(held: HeldMessage, offset: number = 0): StoredMessage {
  const bytes = asBuffer(held.message);
  const { epoch, serial } = held.id!;
  return { bytes, start: 0, end: bytes.length, queue: held.queue, offset, storedAtMs: held.storedAtMs, epoch, serial };
}
