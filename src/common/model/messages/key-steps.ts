/**
 * Where a rebalanced topic's order keys go. A step widens the queues that take keys, and moves an even share of the keys
 * into the queues that it adds. So a key's queue only ever rises, and a queue gets keys in one step only.
 */
import type { Receipt, SendOutcome } from "../encoding/send-results.js";
import { GantryError } from "../errors.js";
import { hashOfKey } from "./key-hash.js";

/** Keys that used queues `[0, from)` use `[0, to)`. */
export interface KeyStep {
  readonly from: number;
  readonly to: number;
}

interface KeyedTopic {
  readonly keyQueues: number;
  readonly keySteps: readonly KeyStep[];
}

/** How many queues take order keys now. */
export function keyedQueueCount({ keyQueues, keySteps }: KeyedTopic): number {
  return keySteps.at(-1)?.to ?? keyQueues;
}

/** The queue that a step moves a key to, or -1 if it leaves the key alone. This mapping never changes. */
export function movedQueue(hash: number, { from, to }: KeyStep): number {
  let mixed = hash + Math.imul(to, 0x9e3779b1);
  mixed = Math.imul(mixed ^ (mixed >>> 16), 0x85ebca6b);
  mixed = Math.imul(mixed ^ (mixed >>> 13), 0xc2b2ae35);
  const queue = ((mixed ^ (mixed >>> 16)) >>> 0) % to;
  return queue < from ? -1 : queue;
}

/** Every queue that may hold messages of the key, oldest first. */
export function queuesOfKey(key: string, { keyQueues, keySteps }: KeyedTopic): number[] {
  const hash = hashOfKey(key);
  return [hash % keyQueues, ...keySteps.map((step) => movedQueue(hash, step)).filter((queue) => queue >= 0)];
}

/** A shard's answer for a message whose key has moved to another shard's queue. No id has epoch 0. */
export function referralTo(queue: number, shard: number): Receipt {
  return { shard, epoch: 0, serial: 0, queue, offset: -1, duplicate: false };
}

export function isReferral(outcome: SendOutcome): boolean {
  return !(outcome instanceof GantryError) && outcome.epoch === 0;
}
