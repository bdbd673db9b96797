import {
  create,
  type DescMessage,
  type DescMethod,
  fromBinary,
  type MessageInitShape,
  type MessageShape,
  toBinary,
} from "@bufbuild/protobuf";
import { asBuffer, malformed } from "../model/encoding/wire.js";

export function encode<Schema extends DescMessage>(schema: Schema, message: MessageInitShape<Schema>): Buffer {
  const bytes = toBinary(schema, create(schema, message));
  return asBuffer(bytes);
}

/** Unknown fields are dropped, so that none is ever stored. `bytes` fields of the result are views of the input. */
export function decode<Schema extends DescMessage>(schema: Schema, bytes: Uint8Array): MessageShape<Schema> {
  try {
    return fromBinary(schema, bytes, { readUnknownFields: false });
  } catch (caught) {
    throw malformed(`they do not decode as ${schema.typeName} (${(caught as Error).message.slice(0, 200)})`);
  }
}

/** grpc-js only ever moves bytes: it would hide the reason why a message does not decode. */
export function sameBytes(bytes: Buffer): Buffer {
  return bytes;
}

export function methodPath(method: DescMethod): string {
  return `/${method.parent.typeName}/${method.name}`;
}
