import { type Message, MessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import { MessageEncoder } from "../../common/model/encoding/message-encoder.js";
import { WireReader } from "../../common/model/encoding/wire.js";
import { decode } from "../../common/rpc/codec.js";
import type { OutgoingMessage } from "./types.js";

let encoder: MessageEncoder | undefined;

/** Checks the message, and returns a copy of it as an encoded gantry.v1.Message. */
export function messageBytes(message: OutgoingMessage): Buffer {
  (encoder ??= new MessageEncoder()).load(message);
  const reader = new WireReader(Buffer.allocUnsafe(encoder.entryBytes), 1);
  encoder.write(reader.bytes, 0);
  return reader.bytes.subarray(reader.delimited());
}

/** For the calls that carry one message. */
export function messageToProto(message: OutgoingMessage): Message {
  return decode(MessageSchema, messageBytes(message));
}
