/** A redrive decodes each dead letter twice, and the generated code took most of that time. A test holds both alike. */
import {
  type DeadLetterStored,
  DeadLetterStoredSchema,
  type HeldMessage,
  HeldMessageSchema,
  type Serial,
  SerialSchema,
} from "../../../../gen/gantry/store/v1/records_pb.js";
import { DELIMITED, fieldTag, FIXED64, VARINT, WireReader } from "../../../common/model/encoding/wire.js";

function readDouble(reader: WireReader): number {
  return reader.bytes.readDoubleLE((reader.at += 8) - 8);
}

function nested(reader: WireReader): WireReader {
  const start = reader.delimited();
  return new WireReader(reader.bytes, start, reader.at);
}

function readSerial(reader: WireReader): Serial {
  const id: Serial = { $typeName: SerialSchema.typeName, epoch: 0, serial: 0 };
  while (reader.at < reader.end) {
    const tag = reader.varint();
    if (tag === fieldTag(1, VARINT)) id.epoch = reader.varint();
    else if (tag === fieldTag(2, FIXED64)) id.serial = readDouble(reader);
    else reader.skip(tag);
  }
  return id;
}

const NO_BYTES = new Uint8Array();

function readHeld(reader: WireReader): HeldMessage {
  const { typeName } = HeldMessageSchema;
  const held: HeldMessage = { $typeName: typeName, topicId: "", queue: 0, storedAtMs: 0, message: NO_BYTES };
  while (reader.at < reader.end) {
    const tag = reader.varint();
    if (tag === fieldTag(1, DELIMITED)) held.topicId = reader.text();
    else if (tag === fieldTag(2, VARINT)) held.queue = reader.varint();
    else if (tag === fieldTag(3, DELIMITED)) held.id = readSerial(nested(reader));
    else if (tag === fieldTag(4, FIXED64)) held.storedAtMs = readDouble(reader);
    else if (tag === fieldTag(5, DELIMITED)) held.message = reader.bytes.subarray(reader.delimited(), reader.at);
    else reader.skip(tag);
  }
  return held;
}

/** `reader` is at the length of the message. */
export function readDeadLetter(outer: WireReader): DeadLetterStored {
  const reader = nested(outer);
  const letter: DeadLetterStored = {
    $typeName: DeadLetterStoredSchema.typeName,
    groupId: "",
    member: "",
    number: 0,
    offset: 0,
    attempts: 0,
    error: "",
    diedAtMs: 0,
    blocks: false,
  };
  while (reader.at < reader.end) {
    const tag = reader.varint();
    if (tag === fieldTag(1, DELIMITED)) letter.groupId = reader.text();
    else if (tag === fieldTag(2, DELIMITED)) letter.member = reader.text();
    else if (tag === fieldTag(3, FIXED64)) letter.number = readDouble(reader);
    else if (tag === fieldTag(4, DELIMITED)) letter.held = readHeld(nested(reader));
    else if (tag === fieldTag(5, FIXED64)) letter.offset = readDouble(reader);
    else if (tag === fieldTag(6, VARINT)) letter.attempts = reader.varint();
    else if (tag === fieldTag(7, DELIMITED)) letter.error = reader.text();
    else if (tag === fieldTag(8, FIXED64)) letter.diedAtMs = readDouble(reader);
    else if (tag === fieldTag(9, VARINT)) letter.blocks = reader.varint() !== 0;
    else reader.skip(tag);
  }
  return letter;
}
