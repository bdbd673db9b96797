/** Everything under /api: decides whether a page may call, finds the method, and hands the call on. */
import type { IncomingMessage, RequestListener, ServerResponse } from "node:http";
import { cors } from "@connectrpc/connect";
import { GantryError, quote } from "../../../common/model/errors.js";
import { methodPath } from "../../../common/rpc/codec.js";
import type { Logger } from "../../../common/util/logger.js";
import type { Backend } from "../backend.js";
import { reported, writeError } from "../http-errors.js";
import type { SiteGuard } from "../site-guard.js";
import { ConnectCalls, type Endpoint } from "./connect-calls.js";
import { formatOf } from "./request-reader.js";

const PREFLIGHT_HEADERS: Record<string, string> = {
  "access-control-allow-methods": "POST",
  "access-control-allow-headers": [...cors.allowedHeaders, "Authorization", "Traceparent", "Tracestate"].join(", "),
  "access-control-max-age": "7200",
};

function noSuchCall({ method }: IncomingMessage, path: string, endpoint: Endpoint | undefined): GantryError {
  const hint =
    endpoint?.method.methodKind === "bidi_streaming"
      ? "Only the gRPC port takes a stream of requests. Use unary calls here, such as Send and Ack."
      : "Calls look like POST /api/gantry.v1.Admin/ListTopics.";
  return new GantryError("INVALID_ARGUMENT", `There is no ${method} ${quote(path)}.`, { hint });
}

export function createApiRoute({ services, screen }: Backend, guard: SiteGuard, logger: Logger): RequestListener {
  const calls = new ConnectCalls(screen, logger);
  const endpoints = new Map<string, Endpoint>();
  for (const { service, handlers } of services) {
    for (const method of service.methods) {
      endpoints.set(`/api${methodPath(method)}`, { method, handler: handlers[method.localName] });
    }
  }

  const answer = async (request: IncomingMessage, response: ServerResponse): Promise<void> => {
    const { origin, host } = request.headers;
    // A listed page may read every refusal below. It is not allowed credentials that the browser adds by itself.
    if (guard.isListed(origin)) {
      response.setHeader("access-control-allow-origin", origin);
      response.setHeader("access-control-expose-headers", cors.exposedHeaders.join(", "));
      if (request.method === "OPTIONS") return void response.writeHead(204, PREFLIGHT_HEADERS).end();
    } else {
      guard.checkOrigin(origin, host);
    }
    guard.checkHost(host);
    guard.checkEncrypted(origin);
    const [path = ""] = request.url!.split("?", 1);
    const endpoint = endpoints.get(path);
    if (!endpoint || endpoint.method.methodKind === "bidi_streaming" || request.method !== "POST") {
      return writeError(response, noSuchCall(request, path, endpoint), 404);
    }
    await calls.answer(endpoint, formatOf(request, endpoint.method), request, response);
  };
  return (request: IncomingMessage, response: ServerResponse): void =>
    void answer(request, response).catch((caught: unknown): void => writeError(response, reported(caught, logger)));
}
