import { fromBinary } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { DeadLetterStoredSchema, RecordSchema } from "../../../gen/gantry/store/v1/records_pb.js";
import { decodeEvent, encodeEvent } from "../../../src/engine/state/records/records.js";

const held = {
  topicId: "t",
  queue: 300,
  id: { epoch: 7, serial: 2 ** 47 },
  storedAtMs: 5,
  message: Buffer.alloc(200, 1),
};
const full = {
  groupId: "g",
  member: "é",
  number: 3,
  held,
  offset: 2 ** 40,
  attempts: 16,
  error: "né",
  diedAtMs: 9,
  blocks: true,
};

test.each([full, { held: { id: {} } }])("a dead letter decodes as the generated code does it", (value) => {
  const { record } = encodeEvent({ case: "deadLetter", value });
  expect(decodeEvent(record)).toEqual(fromBinary(RecordSchema, record.subarray(1)).event);
});

test("the full letter has every field", () => {
  expect(Object.keys(full)).toEqual(Object.keys(DeadLetterStoredSchema.field));
  expect(Object.keys(held)).toEqual(Object.keys(DeadLetterStoredSchema.field.held.message!.field));
});
