/**
 * Send results as the log keeps them. Each is a varint, `queue * 4 + form`, where the form is
 *   0: the offset and id after those of the last receipt in this queue;
 *   1, or 2 for a duplicate: followed by varints of epoch, serial and offset + 1;
 *   3: refused.
 */
import { GantryError } from "../../../common/model/errors.js";
import type { Receipt, SendOutcome } from "../../../common/model/encoding/send-results.js";
import { asBuffer, WireReader, writeVarint } from "../../../common/model/encoding/wire.js";

const FOLLOWS = 0;
const EXPLICIT = 1;
const DUPLICATE = 2;
const REFUSED = 3;
const RECEIPT_BYTES_MAX = 24;

function follows(receipt: Receipt, last: Receipt | undefined): boolean {
  return (
    last !== undefined &&
    !receipt.duplicate &&
    receipt.offset === last.offset + 1 &&
    receipt.serial === last.serial + 1 &&
    receipt.epoch === last.epoch
  );
}

export function encodeReceipts(outcomes: readonly SendOutcome[]): Buffer {
  const target = Buffer.allocUnsafe(outcomes.length * RECEIPT_BYTES_MAX);
  const lastByQueue = new Map<number, Receipt>();
  let at = 0;
  for (const outcome of outcomes) {
    if (outcome instanceof GantryError) {
      target[at++] = REFUSED;
      continue;
    }
    if (follows(outcome, lastByQueue.get(outcome.queue))) at = writeVarint(target, at, outcome.queue * 4 + FOLLOWS);
    else {
      at = writeVarint(target, at, outcome.queue * 4 + (outcome.duplicate ? DUPLICATE : EXPLICIT));
      for (const value of [outcome.epoch, outcome.serial, outcome.offset + 1]) at = writeVarint(target, at, value);
    }
    lastByQueue.set(outcome.queue, outcome);
  }
  return target.subarray(0, at);
}

/** Undefined stands for a refused message. */
export function decodeReceipts(bytes: Uint8Array, shard: number): (Receipt | undefined)[] {
  const receipts: (Receipt | undefined)[] = [];
  const lastByQueue = new Map<number, Receipt>();
  for (const reader = new WireReader(asBuffer(bytes)); reader.at < reader.end;) {
    const head = reader.varint();
    const form = head % 4;
    if (form === REFUSED) {
      receipts.push(undefined);
      continue;
    }
    const queue = (head - form) / 4;
    const last = form === FOLLOWS ? lastByQueue.get(queue) : undefined;
    const epoch = last ? last.epoch : reader.varint();
    const serial = last ? last.serial + 1 : reader.varint();
    const offset = last ? last.offset + 1 : reader.varint() - 1;
    const receipt: Receipt = { shard, epoch, serial, queue, offset, duplicate: form === DUPLICATE };
    lastByQueue.set(queue, receipt);
    receipts.push(receipt);
  }
  return receipts;
}
