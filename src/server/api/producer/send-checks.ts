/** Checks the fields that every kind of send has. */
import type { BatchSequence } from "../../../../gen/gantry/v1/producer_pb.js";
import type { TransactionOptions } from "../../../../gen/gantry/v1/transaction_pb.js";
import type { GantryError } from "../../../common/model/errors.js";
import { DEFAULTS, LIMITS } from "../../../common/model/limits.js";
import { checkName } from "../../../common/model/names.js";
import { checkRange, invalidField } from "../checks.js";

const PRODUCER_ID_BYTES = 16;

export function checkTransaction(options: TransactionOptions): TransactionOptions {
  checkName("transaction group", options.group);
  if (options.producer !== "") checkName("producer", options.producer);
  checkRange("transaction.first_check_ms", options.firstCheckMs, 0, LIMITS.delayMs);
  checkRange("transaction.check_interval_ms", options.checkIntervalMs, 1, LIMITS.delayMs);
  checkRange("transaction.max_checks", options.maxChecks, 0, LIMITS.attempts);
  return {
    ...options,
    firstCheckMs: options.firstCheckMs ?? BigInt(DEFAULTS.firstCheckMs),
    checkIntervalMs: options.checkIntervalMs ?? BigInt(DEFAULTS.checkIntervalMs),
    maxChecks: options.maxChecks ?? DEFAULTS.maxChecks,
  };
}

export function checkSequence({ producer, number, firstPending, resendAgeMs }: BatchSequence): void {
  if (producer.length !== PRODUCER_ID_BYTES) {
    throw invalidField(
      "sequence.producer",
      `it has ${producer.length} bytes`,
      `Use ${PRODUCER_ID_BYTES} random bytes.`,
    );
  }
  checkRange("sequence.number", number, 1);
  checkRange("sequence.resend_age_ms", resendAgeMs);
  if (firstPending > number) {
    throw invalidField(
      "sequence.first_pending",
      "it is above the batch's number",
      "Give the lowest unanswered number.",
    );
  }
}

export function noMessages(): GantryError {
  return invalidField("messages", "there are none", "Send at least one message.");
}
