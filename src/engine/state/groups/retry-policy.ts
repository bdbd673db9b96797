import { create } from "@bufbuild/protobuf";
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

export interface FailedMessage {
  readonly offset: number;
  readonly orderKey: string;
  readonly priority?: number;
  readonly expiresAtMs?: number;
}

/** When a failure needs looking at again, or Infinity: for its retry, or because its expiry ends a dead letter's block. */
export function dueTimeOf({ state, retryAtMs }: Failure): number {
  return state === FailureState.RETRYING || (state === FailureState.DEAD && retryAtMs > 0) ? retryAtMs : Infinity;
}

/** What is known of a message after one more failed attempt. */
export function afterFailedAttempt(
  settings: Group,
  message: FailedMessage,
  before: Failure | undefined,
  failedAttempt: FailedAttempt,
  nowMs: number,
): Failure {
  const attempts = (before?.attempts ?? 0) + 1;
  const exhausted = failedAttempt.giveUp === true || attempts >= settings.maxAttempts!;
  const { backoffMs } = settings;
  const delayMs = failedAttempt.delayMs ?? Number(backoffMs[Math.min(attempts, backoffMs.length) - 1] ?? 0);
  // It is due no later than it expires, so that it then blocks its sequence no longer.
  const dueAtMs = Math.min(exhausted ? Infinity : nowMs + delayMs, message.expiresAtMs ?? Infinity);
  return {
    $typeName: FailureSchema.typeName,
    offset: message.offset,
    orderKey: message.orderKey,
    state: exhausted ? FailureState.EXHAUSTED : FailureState.RETRYING,
    attempts,
    error: failedAttempt.error,
    retryAtMs: dueAtMs < Infinity ? dueAtMs : 0,
    deadLetter: before?.deadLetter ?? 0,
    priority: message.priority ?? 0,
    deferred: false,
  };
}

/** A deferred message waits as a failed one does, and keeps its attempts and its last error. */
export function afterDeferral(
  { offset, orderKey, priority, expiresAtMs = Infinity }: FailedMessage,
  before: Failure | undefined,
  untilMs: number,
): Failure {
  return {
    ...(before ?? create(FailureSchema, { offset, orderKey, priority })),
    state: FailureState.RETRYING,
    deferred: true,
    retryAtMs: Math.min(untilMs, expiresAtMs),
  };
}

/** It was redriven, and no member has failed or deferred it since. */
export function isUntried({ attempts, deferred }: Pick<Failure, "attempts" | "deferred">): boolean {
  return attempts === 0 && !deferred;
}

/** Whether other messages wait for one with this order key. */
export function isSequenced(settings: Group, orderKey: string): boolean {
  return settings.order === Order.QUEUE || (settings.order === Order.KEY && orderKey !== "");
}

export function deadLetterBlocks(settings: Group, orderKey: string): boolean {
  return settings.onDeadLetter !== OnDeadLetter.CONTINUE && isSequenced(settings, orderKey);
}
