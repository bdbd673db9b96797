import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { CheckPlanSchema, RecordSchema, TransactionStepSchema } from "../../../gen/gantry/store/v1/records_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { decodeEvent, encodeEvent, type EventInit } from "../../../src/engine/state/records/records.js";

const id = { epoch: 2 ** 32 - 1, serial: 2 ** 47 };
const plan = {
  group: "g",
  producer: "p",
  nextCheckAtMs: 1.5,
  intervalMs: 2,
  maxChecks: 300,
  checks: 4,
  owner: "é",
  messages: 300,
  otherTopics: ["a", "b"],
};
const step = {
  topicId: "t",
  id,
  outcome: Outcome.ROLLBACK,
  number: 1,
  timeMs: 2,
  queue: 300,
  offset: 2 ** 40,
  group: "g",
  tag: "né",
  orderKey: "k".repeat(200),
  lookupKeys: ["a", "", "😀".repeat(50)],
  owner: "o",
  rankMs: 3,
};
const half = (bytes: number): EventInit => ({
  case: "half",
  value: { held: { topicId: "t", queue: 3, id, storedAtMs: 5, message: Buffer.alloc(bytes, "abc") }, plan },
});
// Each length of the nested messages passes the sizes at which it takes another byte.
const sizes = [0, 4000, 16_300, 2 ** 21 - 100].flatMap((from) => Array.from({ length: 15 }, (_, n) => from + n * 11));

test("a transaction's records are coded as the generated code does it", () => {
  const inits: EventInit[] = [
    { case: "transactionStep", value: step },
    { case: "transactionStep", value: { id: {} } },
    { case: "half", value: { held: { id: {} }, plan: {} } },
    { case: "half", value: { held: { id }, plan, others: [{ topic: { id: "t" }, messages: Buffer.from("abc") }] } },
    ...sizes.map(half),
  ];
  for (const init of inits) {
    const message = create(RecordSchema, { event: init });
    const { record } = encodeEvent(message.event);
    expect(record.subarray(1).equals(toBinary(RecordSchema, message))).toBe(true);
    if (record.length < 5000) expect(decodeEvent(record)).toEqual(fromBinary(RecordSchema, record.subarray(1)).event);
  }
});

test("the samples have every field", () => {
  expect(Object.keys(step)).toEqual(Object.keys(TransactionStepSchema.field));
  expect(Object.keys(plan)).toEqual(Object.keys(CheckPlanSchema.field));
});
