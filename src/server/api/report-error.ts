import { GantryError } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";

/** Turns whatever a front caught into an error for the caller, and logs it if it is a bug. `what` is such as "A send". */
export function reportError(caught: unknown, logger: Logger, what: string): GantryError {
  const error = GantryError.from(caught);
  if (error.code === "INTERNAL") logger.error({ err: error.cause ?? error }, `${what} failed unexpectedly`);
  return error;
}
