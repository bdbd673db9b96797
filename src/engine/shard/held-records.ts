/** Builds the records of messages that are held back from their queue: delayed and half ones, and the steps of transactions. */
import {
  type CheckPlan,
  CheckPlanSchema,
  HalfSchema,
  type HeldMessage,
  HeldMessageSchema,
  type Serial,
  SerialSchema,
  type TransactionStep,
  TransactionStepSchema,
} from "../../../gen/gantry/store/v1/records_pb.js";
import { Outcome, type TransactionOptions } from "../../../gen/gantry/v1/transaction_pb.js";
import { packTopicBatch } from "../../common/model/encoding/topic-batches.js";
import type { SendBatch } from "../../common/model/shard-api.js";
import { lookupKeysOf, orderKeyOf, tagOf } from "../state/records/message-fields.js";
import { type EventInit, viewOf } from "../state/records/records.js";
import { framedBytes, type MessageBytes, RUN_BYTES_MAX } from "../state/records/run.js";
import type { StoredTime } from "../state/stored-time.js";
import { type Due, SHARED, type Timers } from "../state/timers.js";
import type { SerialId } from "../state/transactions.js";

/** Looking one timer up decodes its whole record. */
const FOLLOWING_MAX = 127;

/** A message that has its id and queue, but no offset yet. */
export interface Held {
  readonly topicId: string;
  readonly queue: number;
  readonly id: SerialId;
  readonly message: MessageBytes;
}

function serialOf({ epoch, serial }: SerialId): Serial {
  return { $typeName: SerialSchema.typeName, epoch, serial };
}

export function heldInit({ topicId, queue, id, message }: Held, storedAtMs: number): HeldMessage {
  return {
    $typeName: HeldMessageSchema.typeName,
    topicId,
    queue,
    id: serialOf(id),
    storedAtMs,
    message: viewOf(message),
  };
}

/**
 * The records of new timers, and the first that is due on each wheel. In format version 2 each topic has its own wheel,
 * and neighbours with the same queue and due time share a record.
 */
export function delayedRecords(
  timers: Timers,
  messages: readonly (Held & { readonly dueAtMs: number })[],
  storedAtMs: number,
  isFormat2: boolean,
): { records: EventInit[]; firsts: Due[] } {
  const ownerOf = ({ topicId }: Held): string => (isFormat2 ? topicId : SHARED);
  const firstDueAtMs = new Map<string, number>();
  for (const one of messages)
    if (one.dueAtMs < (firstDueAtMs.get(ownerOf(one)) ?? Infinity)) firstDueAtMs.set(ownerOf(one), one.dueAtMs);
  const wheels = timers.wheelsFor(firstDueAtMs);
  const records: EventInit[] = [];
  for (let index = 0; index < messages.length;) {
    const head = messages[index++]!;
    const slot = { wheel: wheels.get(ownerOf(head))!.wheel, dueAtMs: head.dueAtMs, number: timers.lastNumber + index };
    const following: Uint8Array[] = [];
    for (let bytes = framedBytes(head.message); isFormat2 && index < messages.length; index++) {
      const { topicId, queue, dueAtMs, id, message } = messages[index]!;
      const follows =
        topicId === head.topicId &&
        queue === head.queue &&
        dueAtMs === head.dueAtMs &&
        id.serial === head.id.serial + following.length + 1;
      if (!follows || following.length === FOLLOWING_MAX || (bytes += framedBytes(message)) > RUN_BYTES_MAX) break;
      following.push(viewOf(message));
    }
    records.push({
      case: "delayed",
      value: { held: heldInit(head, storedAtMs), slot, hasOwnWheel: isFormat2, following },
    });
  }
  return { records, firsts: [...wheels.values()] };
}

export interface Step {
  readonly outcome: Outcome;
  readonly number: number;
  readonly timeMs: number;
  readonly group: string;
  readonly owner: string | undefined;
  readonly offset: number;
}

export function stepRecord({ topicId, queue, id, message }: Held, step: Step, time: StoredTime): EventInit {
  const value: TransactionStep = {
    $typeName: TransactionStepSchema.typeName,
    topicId,
    id: serialOf(id),
    outcome: step.outcome,
    number: step.number,
    timeMs: step.timeMs,
    queue,
    offset: step.offset,
    group: step.group,
    tag: tagOf(message),
    orderKey: orderKeyOf(message),
    lookupKeys: lookupKeysOf(message),
    owner: step.owner ?? "",
    rankMs: time.lastStep ? time.noticeRank(step.timeMs) : 0,
  };
  return { case: "transactionStep", value };
}

export function halfRecords(
  held: Held,
  options: TransactionOptions & Pick<SendBatch, "owner" | "others">,
  at: { wallMs: number; storedAtMs: number; stepNumber: number },
  time: StoredTime,
): EventInit[] {
  const { group, owner = "", producer, maxChecks = 0, others } = options;
  const plan: CheckPlan = {
    $typeName: CheckPlanSchema.typeName,
    group,
    producer,
    nextCheckAtMs: at.wallMs + Number(options.firstCheckMs),
    intervalMs: Number(options.checkIntervalMs),
    maxChecks,
    checks: 0,
    owner,
    messages: others?.reduce((sum, { messages }) => sum + messages.length, 1) ?? 0,
    otherTopics: others?.flatMap(({ topic }) => (topic.id === held.topicId ? [] : topic.settings!.name)) ?? [],
  };
  const half = { held: heldInit(held, at.storedAtMs), plan, others: others?.map(packTopicBatch) ?? [] };
  return [
    { case: "half", value: { $typeName: HalfSchema.typeName, ...half } },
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
