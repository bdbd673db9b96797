/** A transaction has three of these records, and the generated code took a third of its time. A test holds both alike. */
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import {
  type CheckPlan,
  CheckPlanSchema,
  type Half,
  HalfSchema,
  TopicBatchSchema,
  type TransactionStep,
  TransactionStepSchema,
} from "../../../../gen/gantry/store/v1/records_pb.js";
import type { FieldWriter } from "../../../common/model/encoding/field-writer.js";
import { DELIMITED, fieldTag, FIXED64, VARINT, type WireReader } from "../../../common/model/encoding/wire.js";
import { nested, readDouble, readHeld, readSerial, writeHeld, writeSerial } from "./held-fields.js";

function writePlan(writer: FieldWriter, plan: CheckPlan): void {
  writer.text(1, plan.group);
  writer.text(2, plan.producer);
  writer.double(3, plan.nextCheckAtMs);
  writer.double(4, plan.intervalMs);
  writer.uint(5, plan.maxChecks);
  writer.uint(6, plan.checks);
  writer.text(7, plan.owner);
  writer.uint(8, plan.messages);
  for (const topic of plan.otherTopics) writer.textItem(9, topic);
}

function readPlan(reader: WireReader): CheckPlan {
  const plan: CheckPlan = {
    $typeName: CheckPlanSchema.typeName,
    group: "",
    producer: "",
    nextCheckAtMs: 0,
    intervalMs: 0,
    maxChecks: 0,
    checks: 0,
    owner: "",
    messages: 0,
    otherTopics: [],
  };
  while (reader.at < reader.end) {
    const tag = reader.varint();
    if (tag === fieldTag(1, DELIMITED)) plan.group = reader.text();
    else if (tag === fieldTag(2, DELIMITED)) plan.producer = reader.text();
    else if (tag === fieldTag(3, FIXED64)) plan.nextCheckAtMs = readDouble(reader);
    else if (tag === fieldTag(4, FIXED64)) plan.intervalMs = readDouble(reader);
    else if (tag === fieldTag(5, VARINT)) plan.maxChecks = reader.varint();
    else if (tag === fieldTag(6, VARINT)) plan.checks = reader.varint();
    else if (tag === fieldTag(7, DELIMITED)) plan.owner = reader.text();
    else if (tag === fieldTag(8, VARINT)) plan.messages = reader.varint();
    else if (tag === fieldTag(9, DELIMITED)) plan.otherTopics.push(reader.text());
    else reader.skip(tag);
  }
  return plan;
}

export function writeHalf(writer: FieldWriter, { held, plan, others }: Half): void {
  writeHeld(writer, 1, held!);
  const start = writer.open(2);
  writePlan(writer, plan!);
  writer.close(start);
  for (const batch of others) writer.data(3, toBinary(TopicBatchSchema, batch));
}

export function readHalf(reader: WireReader): Half {
  const half: Half = { $typeName: HalfSchema.typeName, others: [] };
  while (reader.at < reader.end) {
    const tag = reader.varint();
    if (tag === fieldTag(1, DELIMITED)) half.held = readHeld(nested(reader));
    else if (tag === fieldTag(2, DELIMITED)) half.plan = readPlan(nested(reader));
    else if (tag === fieldTag(3, DELIMITED))
      half.others.push(fromBinary(TopicBatchSchema, reader.bytes.subarray(reader.delimited(), reader.at)));
    else reader.skip(tag);
  }
  return half;
}

export function writeStep(writer: FieldWriter, step: TransactionStep): void {
  writer.text(1, step.topicId);
  writeSerial(writer, 2, step.id!);
  writer.uint(3, step.outcome);
  writer.double(4, step.number);
  writer.double(5, step.timeMs);
  writer.uint(6, step.queue);
  writer.double(7, step.offset);
  writer.text(8, step.group);
  writer.text(9, step.tag);
  writer.text(10, step.orderKey);
  for (const key of step.lookupKeys) writer.textItem(11, key);
  writer.text(12, step.owner);
  writer.double(13, step.rankMs);
}

export function readStep(reader: WireReader): TransactionStep {
  const step: TransactionStep = {
    $typeName: TransactionStepSchema.typeName,
    topicId: "",
    outcome: 0,
    number: 0,
    timeMs: 0,
    queue: 0,
    offset: 0,
    group: "",
    tag: "",
    orderKey: "",
    lookupKeys: [],
    owner: "",
    rankMs: 0,
  };
  while (reader.at < reader.end) {
    const tag = reader.varint();
    if (tag === fieldTag(1, DELIMITED)) step.topicId = reader.text();
    else if (tag === fieldTag(2, DELIMITED)) step.id = readSerial(nested(reader));
    else if (tag === fieldTag(3, VARINT)) step.outcome = reader.varint();
    else if (tag === fieldTag(4, FIXED64)) step.number = readDouble(reader);
    else if (tag === fieldTag(5, FIXED64)) step.timeMs = readDouble(reader);
    else if (tag === fieldTag(6, VARINT)) step.queue = reader.varint();
    else if (tag === fieldTag(7, FIXED64)) step.offset = readDouble(reader);
    else if (tag === fieldTag(8, DELIMITED)) step.group = reader.text();
    else if (tag === fieldTag(9, DELIMITED)) step.tag = reader.text();
    else if (tag === fieldTag(10, DELIMITED)) step.orderKey = reader.text();
    else if (tag === fieldTag(11, DELIMITED)) step.lookupKeys.push(reader.text());
    else if (tag === fieldTag(12, DELIMITED)) step.owner = reader.text();
    else if (tag === fieldTag(13, FIXED64)) step.rankMs = readDouble(reader);
    else reader.skip(tag);
  }
  return step;
}
