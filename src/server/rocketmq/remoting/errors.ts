/** A failure travels as a response code, and a remark that becomes the text of the client's exception. */
import { type ErrorCode, GantryError } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import { failureText, logIfUnexpected } from "../failures.js";
import type { Answer } from "./service.js";
import { REQUEST, RESPONSE } from "./wire/codes.js";

/** A failure that has a response code of its own. */
export class Rejection extends Error {
  constructor(
    readonly code: number,
    text: string,
  ) {
    super(text);
  }
}

/** Every producer tries again after "unavailable", but only the newest after "busy". */
const CODES: Partial<Record<ErrorCode, number>> = {
  INVALID_FILTER: RESPONSE.badFilter,
  TOPIC_NOT_FOUND: RESPONSE.noSuchTopic,
  GROUP_NOT_FOUND: RESPONSE.noSuchGroup,
  UNAUTHENTICATED: RESPONSE.noPermission,
  PERMISSION_DENIED: RESPONSE.noPermission,
  BROKER_BUSY: RESPONSE.busy,
  DISK_FULL: RESPONSE.unavailable,
  NOT_LEADER: RESPONSE.unavailable,
  UNAVAILABLE: RESPONSE.unavailable,
  STORAGE_FAILED: RESPONSE.unavailable,
  TIMEOUT: RESPONSE.unavailable,
  CLOSED: RESPONSE.unavailable,
};

/** A client sends again after a system error, and "illegal message" tells it not to. */
const SEND_CODES: typeof CODES = {
  ...CODES,
  INVALID_ARGUMENT: RESPONSE.illegalMessage,
  LIMIT_EXCEEDED: RESPONSE.illegalMessage,
};
const SENDS: ReadonlySet<number> = new Set([
  REQUEST.send,
  REQUEST.sendShort,
  REQUEST.sendBatch,
  REQUEST.reply,
  REQUEST.replyShort,
]);

/** The answer for whatever was caught. An unexpected failure is also logged. */
export function answerOfCaught(requestCode: number, caught: unknown, logger: Logger): Answer {
  if (caught instanceof Rejection) return { code: caught.code, remark: caught.message };
  logIfUnexpected(caught, logger);
  const error = GantryError.from(caught);
  const codes = SENDS.has(requestCode) ? SEND_CODES : CODES;
  return { code: codes[error.code] ?? RESPONSE.systemError, remark: failureText(error) };
}
