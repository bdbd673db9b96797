import { crc32 } from "../../util/crc32.js";

/** The queue of the key in `bytes[start, end)`. This mapping is public and never changes. */
export function queueOfKeyBytes(bytes: Uint8Array, start: number, end: number, keyQueues: number): number {
  return crc32(bytes, start, end) % keyQueues;
}

export function queueOfKey(key: string, keyQueues: number): number {
  const bytes = Buffer.from(key);
  return queueOfKeyBytes(bytes, 0, bytes.length, keyQueues);
}
