import type { DescMessage, MessageInitShape } from "@bufbuild/protobuf";
import { FollowResponseSchema, LogBytesSchema } from "../../../gen/gantry/peer/v1/replication_pb.js";
import { DELIMITED, delimitedBytes, fieldTag, writeDelimited, writeVarint } from "../../common/model/encoding/wire.js";
import { encode } from "../../common/rpc/codec.js";

const STEP_TAG = fieldTag(FollowResponseSchema.field.bytes.number, DELIMITED);

/** Like `encode`, but it copies a log's bytes once. The generated code grows a buffer, and copies them four times. */
export function encodeForLink<Schema extends DescMessage>(schema: Schema, message: MessageInitShape<Schema>): Buffer {
  const { step } = message as MessageInitShape<typeof FollowResponseSchema>;
  if (schema.typeName !== FollowResponseSchema.typeName || step?.case !== "bytes") return encode(schema, message);
  const { position, committed, more, bytes = new Uint8Array() } = step.value;
  const numbers = encode(LogBytesSchema, { position, committed, more });
  const stepBytes = numbers.length + delimitedBytes(bytes.length);
  const target = Buffer.allocUnsafe(delimitedBytes(stepBytes));
  target[0] = STEP_TAG;
  const at = writeVarint(target, 1, stepBytes);
  writeDelimited(target, at + numbers.copy(target, at), LogBytesSchema.field.bytes.number, bytes);
  return target;
}
