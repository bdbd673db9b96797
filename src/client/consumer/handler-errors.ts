import { LIMITS } from "../../common/model/limits.js";
import { waitMs } from "../../common/model/check.js";
import { asError } from "../connection/failures.js";

/** How an attempt failed, as the broker is told. */
export interface Failure {
  readonly error: string;
  readonly delayMs: number | undefined;
  readonly giveUp: boolean;
  /** It has not failed, and only asks to come back after `delayMs`. */
  readonly isDeferral?: boolean;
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

/**
 * Throw it from a handler to put the message, or the whole batch, back for `delayMs`, at no cost in attempts. The rest of
 * its sequence waits for it.
 */
export class DeferError extends Error {
  override readonly name: string = "DeferError";
  /** The wait before the next delivery. A longer one than 366 days is cut to that. */
  readonly delayMs: number;

  constructor(delayMs: number, message: string = "The handler deferred the message.", options?: ErrorOptions) {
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

export function deferral(delayMs: number): Failure {
  return { ...failure("", delayMs), isDeferral: true };
}

export function failureOf(thrown: unknown): Failure {
  if (thrown instanceof DeferError) return deferral(thrown.delayMs);
  const error = asError(thrown);
  const delayMs = error instanceof RetryLaterError ? error.delayMs : undefined;
  return failure(String(error.message || error.name), delayMs, error instanceof GiveUpError);
}
