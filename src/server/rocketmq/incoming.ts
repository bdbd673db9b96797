/** A message of either of RocketMQ's protocols, as Gantry stores it. */
import { MessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import { FieldWriter } from "../../common/model/encoding/field-writer.js";
import { type IncomingMessage, scanMessage } from "../../common/model/encoding/message-scan.js";
import { LIMITS } from "../../common/model/limits.js";
import { type Origin, writeOrigin } from "./origin.js";

/** Empty text and 0 stand for none. Numbers are whole, and may be out of range. */
export interface MessageParts {
  readonly body: Uint8Array;
  readonly tag: string;
  readonly lookupKeys: readonly string[];
  readonly properties: Iterable<readonly [string, string]>;
  readonly delayMs: number;
  readonly deliverAtMs: number;
  readonly priority: number;
  /** Either the sender chooses the queue, or its keys do. A negative queue leaves it to the broker. */
  readonly place: { readonly queue: number } | { readonly orderKey: string; readonly idempotencyKey: string };
  readonly origin: Origin;
  /** See `sendDigestIn`. */
  readonly sendDigest?: Buffer | undefined;
}

const { field } = MessageSchema;
const writer = new FieldWriter();

function clamp(value: number, max: number = Number.MAX_SAFE_INTEGER): number {
  return Math.min(Math.max(0, value), max);
}

/** Throws if the message is past one of Gantry's limits. */
export function encodeIncoming(parts: MessageParts): IncomingMessage {
  const { place } = parts;
  writer.start(0);
  writer.data(field.body.number, parts.body);
  writer.text(field.tag.number, parts.tag);
  for (const key of parts.lookupKeys) writer.textItem(field.lookupKeys.number, key);
  for (const [name, value] of parts.properties) {
    const entry = writer.open(field.properties.number);
    writer.textItem(1, name);
    writer.textItem(2, value);
    writer.close(entry);
  }
  writer.uint(field.delayMs.number, clamp(parts.delayMs));
  writer.uint(field.deliverAtMs.number, clamp(parts.deliverAtMs));
  if ("orderKey" in place) {
    writer.text(field.orderKey.number, place.orderKey);
    writer.text(field.idempotencyKey.number, place.idempotencyKey);
  } else if (place.queue >= 0) writer.uintItem(field.queue.number, clamp(place.queue, 2 ** 31));
  const origin = writer.open(field.origin.number);
  writeOrigin(writer, parts.origin, parts.sendDigest);
  writer.close(origin);
  // RocketMQ's priorities have no top, and it takes any beyond a topic's highest for that one.
  writer.uint(field.priority.number, clamp(parts.priority, LIMITS.priority));
  const bytes = writer.finish();
  return scanMessage(bytes, 1, bytes.length);
}
