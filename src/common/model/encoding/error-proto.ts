import { create } from "@bufbuild/protobuf";
import { type Error as ErrorProto, ErrorSchema } from "../../../../gen/gantry/v1/error_pb.js";
import { type ErrorCode, GantryError } from "../errors.js";

/** An oversized status hangs a whole grpc-js connection. */
const TEXT_CHARACTERS_MAX = 1024;

export function errorToProto({ code, wording, retryable, outcomeUnknown, field, storedId }: GantryError): ErrorProto {
  const { reason, hint } = wording;
  return create(ErrorSchema, {
    code,
    reason: reason.text.slice(0, TEXT_CHARACTERS_MAX),
    reasonMentions: [...reason.mentions],
    hint: hint.text.slice(0, TEXT_CHARACTERS_MAX),
    hintMentions: [...hint.mentions],
    retryable,
    outcomeUnknown,
    field,
    storedId,
  });
}

/** A code from a newer broker is passed on as it is. */
export function errorFromProto(error: ErrorProto): GantryError {
  const { code, retryable, outcomeUnknown, field, storedId } = error;
  const reason = { text: error.reason, mentions: error.reasonMentions };
  const hint = { text: error.hint, mentions: error.hintMentions };
  return new GantryError(code as ErrorCode, reason, { hint, retryable, outcomeUnknown, field, storedId });
}
