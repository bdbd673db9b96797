/** A key's queue is the CRC-32 of its UTF-8, modulo the queues that take keys. This is public and never changes. */
import { crc32 } from "../../util/crc32.js";
import type { IncomingMessage } from "../encoding/message-scan.js";
import { writeUtf8 } from "../encoding/text.js";

const scratch = Buffer.allocUnsafeSlow(1024);

export function hashOfKey(key: string): number {
  const length = Buffer.byteLength(key);
  const bytes = length <= scratch.length ? scratch : Buffer.allocUnsafe(length);
  return crc32(bytes, 0, writeUtf8(bytes, 0, key, length));
}

export function queueOfKey(key: string, keyQueues: number): number {
  return hashOfKey(key) % keyQueues;
}

/** Gives a message that has an order key or an idempotency key the queue of that key. */
export function assignQueue(message: IncomingMessage, keyQueues: number): void {
  if (message.orderKeyEnd > message.orderKeyStart) {
    message.queue = crc32(message.bytes, message.orderKeyStart, message.orderKeyEnd) % keyQueues;
  } else if (message.idempotencyKey !== "") {
    message.queue = queueOfKey(message.idempotencyKey, keyQueues);
  }
}
