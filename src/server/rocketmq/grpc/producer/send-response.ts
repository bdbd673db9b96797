/** Encodes a SendMessageResponse. Clients make a call for each message, so the general encoder would cost too much. */
import {
  SendMessageResponseSchema,
  SendResultEntrySchema,
  type Status,
  StatusSchema,
} from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { FieldWriter } from "../../../../common/model/encoding/field-writer.js";

export interface SendEntry {
  status: Status;
  messageId: string;
  offset?: number;
  transactionId?: string;
  recallHandle?: string;
}

const writer = new FieldWriter();

function writeStatus(field: number, { code, message }: Status): void {
  const start = writer.open(field);
  writer.uint(StatusSchema.field.code.number, code);
  writer.text(StatusSchema.field.message.number, message);
  writer.close(start);
}

function writeEntry({ status, messageId, offset = 0, transactionId = "", recallHandle = "" }: SendEntry): void {
  const { field } = SendResultEntrySchema;
  const start = writer.open(SendMessageResponseSchema.field.entries.number);
  writeStatus(field.status.number, status);
  writer.text(field.messageId.number, messageId);
  writer.text(field.transactionId.number, transactionId);
  writer.uint(field.offset.number, offset);
  writer.text(field.recallHandle.number, recallHandle);
  writer.close(start);
}

export function encodeSendResponse(status: Status, entries: readonly SendEntry[] = []): Buffer {
  writer.start(0);
  writeStatus(SendMessageResponseSchema.field.status.number, status);
  for (const entry of entries) writeEntry(entry);
  return writer.finish().subarray(1);
}
