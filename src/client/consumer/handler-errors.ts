import { LIMITS } from "../../common/model/limits.js";
import { waitMs } from "../../common/model/check.js";
import { asError } from "../connection/failures.js";

/** How an attempt failed, as the broker is told. */
export interface Failure {
  readonly error: string;
  readonly delayMs: number | undefined;
  readonly giveUp: boolean;
}

/** Throw it from a handler to fail this attempt, and to have the next one after `delayMs` and not the group's backoff. */
export class RetryLaterError extends Error {
  override readonly name: string = "RetryLaterError";
  /** The wait before the next attempt. */
  readonly delayMs: number;

  constructor(delayMs: number, message: string = "The handler asked for a later retry.", options?: ErrorOptions) {
    super(message, options);
    waitMs(delayMs, "delayMs");
    this.delayMs = delayMs;
  }
}

/** Throw it from a handler to make the message a dead letter now, with no more attempts. */
export class GiveUpError extends Error {
  override readonly name: string = "GiveUpError";

  constructor(message: string = "The handler gave up.", options?: ErrorOptions) {
    super(message, options);
  }
}

export function failure(error: string, delayMs?: number, giveUp: boolean = false): Failure {
  const delay = delayMs === undefined ? undefined : Math.min(LIMITS.delayMs, Math.ceil(delayMs));
  return { error: error.slice(0, LIMITS.errorBytes), delayMs: delay, giveUp };
}

export function failureOf(thrown: unknown): Failure {
  const error = asError(thrown);
  const delayMs = error instanceof RetryLaterError ? error.delayMs : undefined;
  return failure(String(error.message || error.name), delayMs, error instanceof GiveUpError);
}
