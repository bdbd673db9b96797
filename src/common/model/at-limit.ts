import { GantryError } from "./errors.js";

/** The refusal at a limit that frees up by itself. `name` is its row in docs/limits.md. */
export function atLimit(name: string, limit: number, hint: string, outcomeUnknown: boolean = false): GantryError {
  const reason = `The limit on ${name}, ${limit.toLocaleString("en-US")}, is reached.`;
  return new GantryError("BROKER_BUSY", reason, { hint, retryable: true, outcomeUnknown });
}
