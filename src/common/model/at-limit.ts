import { GantryError } from "./errors.js";
import { fieldName, fieldValue, words } from "./wording.js";

/** The refusal at a limit that frees up by itself. `name` is its row in docs/limits.md. */
export function atLimit(name: string, limit: number, hint: string, outcomeUnknown: boolean = false): GantryError {
  const reason = `The limit on ${name}, ${limit.toLocaleString("en-US")}, is reached.`;
  return new GantryError("BROKER_BUSY", reason, { hint, retryable: true, outcomeUnknown });
}

/** The refusal of input that is over a limit. `label` opens the text, and `field` is for programs. */
export function tooLarge(
  label: string,
  size: number,
  limit: number,
  unit: string,
  hint: string,
  field: string = label,
): GantryError {
  const count = (value: number): string => value.toLocaleString("en-US");
  const most = fieldValue(field, limit, count(limit));
  const reason = words`${fieldName(field, label)}: ${count(size)} ${unit} is over the limit of ${most}.`;
  return new GantryError("LIMIT_EXCEEDED", reason, { hint, field });
}
