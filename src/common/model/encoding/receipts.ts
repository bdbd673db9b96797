/**
 * The receipts of one batch on one shard, in the packed form that the log keeps, brokers forward and the SDK reads. Each
 * is a varint, `queue * 4 + form`, where the form is
 *   0: the offset and id after those of the last receipt in this queue;
 *   1, or 2 for a duplicate: followed by varints of epoch, serial and offset + 1;
 *   3: refused.
 * So a run of messages has one full receipt, and about a byte for each further message.
 */
import { GantryError } from "../errors.js";
import type { Receipt, SendOutcome } from "./send-results.js";
import { asBuffer, WireReader, writeVarint } from "./wire.js";

const FOLLOWS = 0;
const EXPLICIT = 1;
const DUPLICATE = 2;
const REFUSED = 3;
const RECEIPT_BYTES_MAX = 24;

type Cursor = { -readonly [Field in keyof Receipt]: Receipt[Field] };

/** Where the last receipt of each queue is among a batch's outcomes. Queues may share a slot, so each find is checked. */
const lastIndexes: Int32Array = new Int32Array(1024);

/** Undefined if there is none, or if it is not known, which only makes the receipt longer. */
function lastOfQueue(outcomes: readonly SendOutcome[], index: number, queue: number): Receipt | undefined {
  const slot = queue & (lastIndexes.length - 1);
  const last = lastIndexes[slot]! < index ? outcomes[lastIndexes[slot]!] : undefined;
  lastIndexes[slot] = index;
  return last instanceof GantryError || last?.queue !== queue ? undefined : last;
}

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
  let at = 0;
  for (let index = 0; index < outcomes.length; index++) {
    const outcome = outcomes[index]!;
    if (outcome instanceof GantryError) {
      target[at++] = REFUSED;
      continue;
    }
    if (follows(outcome, lastOfQueue(outcomes, index, outcome.queue)))
      at = writeVarint(target, at, outcome.queue * 4 + FOLLOWS);
    else {
      at = writeVarint(target, at, outcome.queue * 4 + (outcome.duplicate ? DUPLICATE : EXPLICIT));
      at = writeVarint(target, at, outcome.epoch);
      at = writeVarint(target, at, outcome.serial);
      at = writeVarint(target, at, outcome.offset + 1);
    }
  }
  return target.subarray(0, at);
}

/** Undefined stands for a refused message. `copy` must not keep its argument, which is used again. */
export function mapReceipts<Result>(
  bytes: Uint8Array,
  shard: number,
  copy: (receipt: Receipt) => Result,
): (Result | undefined)[] {
  const results: (Result | undefined)[] = [];
  const cursors = new Map<number, Cursor>();
  let cursor: Cursor | undefined;
  for (const reader = new WireReader(asBuffer(bytes)); reader.at < reader.end;) {
    const head = reader.varint();
    const form = head % 4;
    if (form === REFUSED) {
      results.push(undefined);
      continue;
    }
    const queue = (head - form) / 4;
    // Neighbours are mostly of one queue, and then need no look-up.
    if (cursor && cursor.queue !== queue) cursor = cursors.set(cursor.queue, cursor).get(queue);
    cursor ??= { shard, epoch: 0, serial: 0, queue, offset: 0, duplicate: false };
    if (form === FOLLOWS) {
      cursor.serial++;
      cursor.offset++;
    } else {
      cursor.epoch = reader.varint();
      cursor.serial = reader.varint();
      cursor.offset = reader.varint() - 1;
    }
    cursor.duplicate = form === DUPLICATE;
    results.push(copy(cursor));
  }
  return results;
}

export function decodeReceipts(bytes: Uint8Array, shard: number): (Receipt | undefined)[] {
  return mapReceipts(bytes, shard, (receipt: Receipt): Receipt => ({ ...receipt }));
}
