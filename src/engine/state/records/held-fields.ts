/** The parts that several of the records coded by hand have in common. */
import {
  type HeldMessage,
  HeldMessageSchema,
  type Serial,
  SerialSchema,
} from "../../../../gen/gantry/store/v1/records_pb.js";
import type { FieldWriter } from "../../../common/model/encoding/field-writer.js";
import { DELIMITED, fieldTag, FIXED64, VARINT, WireReader } from "../../../common/model/encoding/wire.js";

export function readDouble(reader: WireReader): number {
  return reader.bytes.readDoubleLE((reader.at += 8) - 8);
}

export function nested(reader: WireReader): WireReader {
  const start = reader.delimited();
  return new WireReader(reader.bytes, start, reader.at);
}

export function readSerial(reader: WireReader): Serial {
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

export function readHeld(reader: WireReader): HeldMessage {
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

export function writeSerial(writer: FieldWriter, field: number, { epoch, serial }: Serial): void {
  const start = writer.open(field);
  writer.uint(1, epoch);
  writer.double(2, serial);
  writer.close(start);
}

export function writeHeld(writer: FieldWriter, field: number, held: HeldMessage): void {
  const start = writer.open(field);
  writer.text(1, held.topicId);
  writer.uint(2, held.queue);
  writeSerial(writer, 3, held.id!);
  writer.double(4, held.storedAtMs);
  writer.data(5, held.message);
  writer.close(start);
}
