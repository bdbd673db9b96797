import { type ErrorCode, GantryError } from "../../common/model/errors.js";

const TRANSIENT_CODES: ReadonlySet<ErrorCode> = new Set<ErrorCode>([
  "UNAVAILABLE",
  "NOT_LEADER",
  "BROKER_BUSY",
  "STORAGE_FAILED",
  "OUT_OF_SEQUENCE",
  "TIMEOUT",
  // From a broker that is stopping. Every loop that retries also watches for the client's own end.
  "CLOSED",
]);

/**
 * Whether the SDK retries this error by itself. A full disk is not on the list: it is retryable, but needs an operator.
 */
export function isTransient(error: GantryError): boolean {
  return TRANSIENT_CODES.has(error.code);
}

/** The call never had a connection, so nothing that was written to it can have arrived. */
export function neverLeft(error: GantryError): boolean {
  return error.unreachable !== undefined && !error.outcomeUnknown;
}

export function closedError(what: string): GantryError {
  return new GantryError("CLOSED", `The ${what} has been closed.`, { hint: "Close it last, or make a new one." });
}

export function cancelledError(signal: AbortSignal): GantryError {
  return new GantryError("CANCELLED", "The call was cancelled by its signal.", { cause: signal.reason });
}

/** Whatever user code threw, as an Error. */
export function asError(thrown: unknown): Error {
  if (thrown instanceof Error) return thrown;
  const message = (thrown as { message?: unknown } | null | undefined)?.message;
  const isObject = typeof thrown === "object" && thrown !== null;
  const fallback = isObject ? "An object that is not an Error was thrown." : String(thrown);
  return new Error(typeof message === "string" ? message : fallback, { cause: thrown });
}

const WARNING_INTERVAL_MS = 10_000;

/**
 * Passes errors to `onError`, or else emits a rate-limited warning. If `onError` throws or rejects, that is only warned
 * of.
 */
export function reporter<Details extends unknown[]>(
  subject: string,
  onError: ((error: Error, ...details: Details) => unknown) | undefined,
): (error: Error, ...details: Details) => void {
  let quietUntilMs = 0;
  const warn = (thrown: unknown): void => {
    if (performance.now() < quietUntilMs) return;
    quietUntilMs = performance.now() + WARNING_INTERVAL_MS;
    process.emitWarning(`${subject}: ${asError(thrown).message}`, "GantryWarning");
  };
  if (!onError) return (error: Error, ..._details: Details): void => warn(error);
  return (error: Error, ...details: Details): void => {
    try {
      Promise.resolve(onError(error, ...details)).catch(warn);
    } catch (thrown) {
      warn(thrown);
    }
  };
}
