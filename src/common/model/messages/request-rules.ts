/** What the SDK and the broker both say about requests and replies. */
import type { Message } from "../../../../gen/gantry/v1/message_pb.js";
import { GantryError, quote } from "../errors.js";

export function checkNotDelayed(what: "request" | "reply", { delayMs, deliverAtMs }: Message): void {
  if (delayMs === 0n && deliverAtMs === 0n) return;
  throw new GantryError("INVALID_ARGUMENT", `A ${what} cannot be delayed.`, { hint: "Leave out the delay." });
}

export function noReply(topic: string, storedId: string, timeoutMs: number): GantryError {
  const reason = `Request ${storedId} is stored in topic ${quote(topic)}, but had no reply within ${timeoutMs} ms.`;
  const hint = "It may still be processed. Check that a consumer is running and replies, or allow more time.";
  return new GantryError("TIMEOUT", reason, { hint, outcomeUnknown: true, storedId });
}

/** A failure of the wait for a reply must not read as a refusal of the request. */
export function afterStoring(error: GantryError, storedId: string): GantryError {
  if (error.storedId !== undefined) return error;
  const { code, reason, hint, retryable } = error;
  const text = `Request ${storedId} is stored, but the wait for its reply failed. ${reason}`;
  return new GantryError(code, text, { hint, retryable, outcomeUnknown: true, storedId, cause: error });
}
