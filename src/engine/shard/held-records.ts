/** Builds the records of messages that are held back from their queue: half messages, and the steps of their transactions. */
import type { HeldMessage } from "../../../gen/gantry/store/v1/records_pb.js";
import { Outcome, type TransactionOptions } from "../../../gen/gantry/v1/transaction_pb.js";
import { lookupKeysOf, orderKeyOf, tagOf } from "../state/records/message-fields.js";
import { type EventInit, viewOf } from "../state/records/records.js";
import type { MessageBytes } from "../state/records/run.js";
import type { StoredTime } from "../state/stored-time.js";
import type { SerialId } from "../state/transactions.js";

/** A message that has its id and queue, but no offset yet. */
export interface Held {
  readonly topicId: string;
  readonly queue: number;
  readonly id: SerialId;
  readonly message: MessageBytes;
}

export function heldInit(
  { topicId, queue, id, message }: Held,
  storedAtMs: number,
): Omit<HeldMessage, "$typeName" | "id"> & { id: SerialId } {
  return { topicId, queue, id: { epoch: id.epoch, serial: id.serial }, storedAtMs, message: viewOf(message) };
}

export interface Step {
  readonly outcome: Outcome;
  readonly number: number;
  readonly timeMs: number;
  readonly group: string;
  readonly owner: string | undefined;
  readonly offset: number;
}

export function stepRecord(
  { topicId, queue, id: { epoch, serial }, message }: Held,
  step: Step,
  time: StoredTime,
): EventInit {
  const rankMs = time.lastStep ? time.noticeRank(step.timeMs) : 0;
  const fields = { tag: tagOf(message), orderKey: orderKeyOf(message), lookupKeys: lookupKeysOf(message) };
  return { case: "transactionStep", value: { topicId, queue, id: { epoch, serial }, ...step, ...fields, rankMs } };
}

export function halfRecords(
  held: Held,
  options: TransactionOptions & { owner: string | undefined },
  at: { wallMs: number; storedAtMs: number; stepNumber: number },
  time: StoredTime,
): EventInit[] {
  const { group, owner, producer, maxChecks } = options;
  const nextCheckAtMs = at.wallMs + Number(options.firstCheckMs);
  const plan = { group, owner, producer, maxChecks, nextCheckAtMs, intervalMs: Number(options.checkIntervalMs) };
  return [
    { case: "half", value: { held: heldInit(held, at.storedAtMs), plan } },
    stepRecord(
      held,
      {
        outcome: Outcome.UNSPECIFIED,
        number: at.stepNumber,
        timeMs: at.storedAtMs,
        group,
        owner,
        offset: 0,
      },
      time,
    ),
  ];
}
