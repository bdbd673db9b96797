/**
 * The serial is what makes a message's id differ between clusters. Shard and epoch do not: they are the same in every new
 * cluster, and in two that were started from copies of one directory. So each epoch counts from a random serial.
 */
import { randomBytes } from "node:crypto";

/** Above every serial of the first release, which counted from 0. */
const FIRST_SERIAL_MIN = 2 ** 42;
/** Serials have 48 bits. This leaves an epoch 2^46 of them: over two years at a million messages a second. */
const FIRST_SERIAL_MAX = 3 * 2 ** 46;

/** Numbers one epoch's messages. It outlives a pause in the leader's service. */
export interface Serials {
  next: number;
}

export function firstSerial(): number {
  const share = randomBytes(6).readUIntLE(0, 6) / 2 ** 48;
  return FIRST_SERIAL_MIN + Math.floor(share * (FIRST_SERIAL_MAX - FIRST_SERIAL_MIN));
}
