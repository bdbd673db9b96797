/** Rules for the options that several of the SDK's calls share. */
import { checkFields, listOf, signal, text, waitMs } from "../common/model/check.js";

export const CALL_RULES = { timeoutMs: waitMs, signal } as const;
export const FILTER_RULES = { tags: listOf(text), filter: text } as const;

const CLOSE_TIMEOUT_MS = 10_000;

export function closeTimeoutMs(options: { timeoutMs?: number }): number {
  checkFields("the options of close", options, { timeoutMs: waitMs });
  return options.timeoutMs ?? CLOSE_TIMEOUT_MS;
}
