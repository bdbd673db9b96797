/** Rules for the options that several of the SDK's calls share. */
import { checkFields, flag, invalid, listOf, signal, text, waitMs } from "../common/model/check.js";
import { checkTls } from "./connection/tls.js";

function token(value: unknown, field: string): void {
  // The value is a secret, so no error repeats it.
  if (typeof value === "string" && /^[\x21-\x7e]+$/.test(value)) return;
  throw invalid(`${field} must be a string of printable ASCII characters.`, "Look for a space or a line break in it.");
}

export const SECURITY_RULES = { token, tls: checkTls, allowPlaintext: flag } as const;
export const CALL_RULES = { timeoutMs: waitMs, signal } as const;
export const FILTER_RULES = { tags: listOf(text), filter: text } as const;

const CLOSE_TIMEOUT_MS = 10_000;

export function closeTimeoutMs(options: { timeoutMs?: number }): number {
  checkFields("the options of close", options, { timeoutMs: waitMs });
  return options.timeoutMs ?? CLOSE_TIMEOUT_MS;
}
