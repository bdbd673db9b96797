import { type JsonValue, toJson } from "@bufbuild/protobuf";
import type { ContentfulStatusCode } from "hono/utils/http-status";
import { ErrorSchema } from "../../../gen/gantry/v1/error_pb.js";
import { errorToProto } from "../../common/model/encoding/error-proto.js";
import { ERROR_STATUS, GantryError } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";

/** The usual mapping of gRPC statuses. Any other is 500. */
const HTTP_STATUS: Partial<Record<string, ContentfulStatusCode>> = {
  INVALID_ARGUMENT: 400,
  FAILED_PRECONDITION: 400,
  OUT_OF_RANGE: 400,
  UNAUTHENTICATED: 401,
  PERMISSION_DENIED: 403,
  NOT_FOUND: 404,
  ALREADY_EXISTS: 409,
  ABORTED: 409,
  RESOURCE_EXHAUSTED: 429,
  UNAVAILABLE: 503,
  DEADLINE_EXCEEDED: 504,
};

/** Whatever was caught, as an error for the caller. An unexpected one is also logged. */
export function reported(caught: unknown, logger: Logger): GantryError {
  const error = GantryError.from(caught);
  if (error.code === "INTERNAL") logger.error({ err: caught }, "An HTTP request failed unexpectedly");
  return error;
}

export function httpStatusOf({ code }: GantryError): ContentfulStatusCode {
  return HTTP_STATUS[ERROR_STATUS[code]] ?? 500;
}

export function errorBody(error: GantryError): string {
  const json: JsonValue = toJson(ErrorSchema, errorToProto(error), { alwaysEmitImplicit: true });
  return `${JSON.stringify({ error: json })}\n`;
}
