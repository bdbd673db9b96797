/** Decoded by hand, because the generated code took most of a redrive's time. A test holds both alike. */
import { type DeadLetterStored, DeadLetterStoredSchema } from "../../../../gen/gantry/store/v1/records_pb.js";
import { DELIMITED, fieldTag, FIXED64, VARINT, type WireReader } from "../../../common/model/encoding/wire.js";
import { nested, readDouble, readHeld } from "./held-fields.js";

export function readDeadLetter(reader: WireReader): DeadLetterStored {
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
