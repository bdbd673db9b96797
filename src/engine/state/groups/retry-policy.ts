import { type Failure, FailureSchema, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { type Group, OnDeadLetter, Order } from "../../../../gen/gantry/v1/group_pb.js";

/** Why an attempt failed, and what its member asks for. */
export interface FailedAttempt {
  readonly error: string;
  readonly delayMs?: number | undefined;
  readonly giveUp?: boolean;
  /** Its member was lost, and did not report it. */
  readonly isCrash?: boolean;
}

/** What is known of a message after one more failed attempt. */
export function afterFailedAttempt(
  settings: Group,
  message: { offset: number; orderKey: string },
  before: Failure | undefined,
  failedAttempt: FailedAttempt,
  nowMs: number,
): Failure {
  const attempts = (before?.attempts ?? 0) + 1;
  const exhausted = failedAttempt.giveUp === true || attempts >= settings.maxAttempts!;
  const { backoffMs } = settings;
  const delayMs = failedAttempt.delayMs ?? Number(backoffMs[Math.min(attempts, backoffMs.length) - 1] ?? 0);
  return {
    $typeName: FailureSchema.typeName,
    offset: message.offset,
    orderKey: message.orderKey,
    state: exhausted ? FailureState.EXHAUSTED : FailureState.RETRYING,
    attempts,
    error: failedAttempt.error,
    retryAtMs: exhausted ? 0 : nowMs + delayMs,
    deadLetter: before?.deadLetter ?? 0,
  };
}

/** Whether other messages wait for one with this order key. */
export function isSequenced(settings: Group, orderKey: string): boolean {
  return settings.order === Order.QUEUE || (settings.order === Order.KEY && orderKey !== "");
}

export function deadLetterBlocks(settings: Group, orderKey: string): boolean {
  return settings.onDeadLetter !== OnDeadLetter.CONTINUE && isSequenced(settings, orderKey);
}
