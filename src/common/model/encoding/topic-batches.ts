/** A topic's messages, to and from the form in which they are stored outside their queues and forwarded. */
import { type TopicBatch as PackedBatch, TopicBatchSchema } from "../../../../gen/gantry/store/v1/records_pb.js";
import type { TopicBatch } from "../shard-api.js";
import { type IncomingMessage, scanMessage } from "./message-scan.js";
import { asBuffer, copyBytes, varintBytes, WireReader, writeVarint } from "./wire.js";

export function packTopicBatch({ topic, messages }: TopicBatch): PackedBatch {
  let size = 0;
  for (const { start, end } of messages) size += varintBytes(end - start) + end - start;
  const packed = Buffer.allocUnsafe(size);
  let at = 0;
  for (const { bytes, start, end } of messages)
    at = copyBytes(bytes, start, end, packed, writeVarint(packed, at, end - start));
  return { $typeName: TopicBatchSchema.typeName, topic, messages: packed };
}

/** The messages are scanned again, and are views of `packed`. */
export function unpackTopicBatch(packed: PackedBatch): TopicBatch {
  const bytes = asBuffer(packed.messages);
  const messages: IncomingMessage[] = [];
  for (const reader = new WireReader(bytes); reader.at < reader.end;)
    messages.push(scanMessage(bytes, reader.delimited(), reader.at));
  return { topic: packed.topic!, messages };
}
