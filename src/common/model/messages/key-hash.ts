import { crc32 } from "../../util/crc32.js";
import type { IncomingMessage } from "../encoding/message-scan.js";

/** The queue of the key in `bytes[start, end)`. This mapping is public and never changes. */
function queueOfKeyBytes(bytes: Uint8Array, start: number, end: number, keyQueues: number): number {
  return crc32(bytes, start, end) % keyQueues;
}

export function queueOfKey(key: string, keyQueues: number): number {
  const bytes = Buffer.from(key);
  return queueOfKeyBytes(bytes, 0, bytes.length, keyQueues);
}

/** Gives a message that has an order key or an idempotency key the queue of that key. */
export function assignQueue(message: IncomingMessage, keyQueues: number): void {
  if (message.orderKeyEnd > message.orderKeyStart) {
    message.queue = queueOfKeyBytes(message.bytes, message.orderKeyStart, message.orderKeyEnd, keyQueues);
  } else if (message.idempotencyKey !== "") {
    message.queue = queueOfKey(message.idempotencyKey, keyQueues);
  }
}
