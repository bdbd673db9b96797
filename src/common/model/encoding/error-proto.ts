import { create } from "@bufbuild/protobuf";
import { type Error as ErrorProto, ErrorSchema } from "../../../../gen/gantry/v1/error_pb.js";
import { type ErrorCode, GantryError } from "../errors.js";

/** An oversized status hangs a whole grpc-js connection. */
const TEXT_CHARACTERS_MAX = 1024;

export function errorToProto({
  code,
  reason,
  hint,
  retryable,
  outcomeUnknown,
  field,
  storedId,
}: GantryError): ErrorProto {
  return create(ErrorSchema, {
    code,
    reason: reason.slice(0, TEXT_CHARACTERS_MAX),
    hint: hint.slice(0, TEXT_CHARACTERS_MAX),
    retryable,
    outcomeUnknown,
    field,
    storedId,
  });
}

/** A code from a newer broker is passed on as it is. */
export function errorFromProto({
  code,
  reason,
  hint,
  retryable,
  outcomeUnknown,
  field,
  storedId,
}: ErrorProto): GantryError {
  return new GantryError(code as ErrorCode, reason, { hint, retryable, outcomeUnknown, field, storedId });
}
