import type { ServerResponse } from "node:http";
import { toJson } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import { codeToHttpStatus, errorToJson } from "@connectrpc/connect/protocol-connect";
import { ErrorSchema } from "../../../gen/gantry/v1/error_pb.js";
import { errorToProto } from "../../common/model/encoding/error-proto.js";
import type { GantryError } from "../../common/model/errors.js";
import { errorToStatus } from "../../common/rpc/status.js";
import type { Logger } from "../../common/util/logger.js";
import { reportError } from "../api/report-error.js";

/** Whatever was caught, as an error for the caller. An unexpected one is also logged. */
export function reported(caught: unknown, logger: Logger): GantryError {
  return reportError(caught, logger, "An HTTP request");
}

/** With the status, the message and the detail that the gRPC port gives. */
export function connectErrorOf(error: GantryError): ConnectError {
  const { code, details } = errorToStatus(error);
  return new ConnectError(details, code as number, undefined, [{ desc: ErrorSchema, value: errorToProto(error) }]);
}

/** Answers with Connect's error object. Its extra member `error` has the detail in JSON, for callers with no library. */
export function writeError(response: ServerResponse, error: GantryError, status?: number): void {
  if (response.headersSent) return void response.destroy();
  const failure = connectErrorOf(error);
  if (failure.code === Code.Unauthenticated) response.setHeader("www-authenticate", "Bearer");
  const detail = toJson(ErrorSchema, errorToProto(error), { alwaysEmitImplicit: true });
  response.writeHead(status ?? codeToHttpStatus(failure.code), { "content-type": "application/json" });
  response.end(`${JSON.stringify({ ...errorToJson(failure, {}), error: detail })}\n`);
}
