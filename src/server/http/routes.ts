/** The routes of the HTTP port: the console's files, metrics and the API. */
import type { RequestListener, ServerResponse } from "node:http";
import { getRequestListener, type HttpBindings } from "@hono/node-server";
import { RESPONSE_ALREADY_SENT } from "@hono/node-server/utils/response";
import { Hono } from "hono";
import { GantryError, quote } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import type { Backend } from "./backend.js";
import { readConsoleFile } from "./console-files.js";
import { callInfoOf } from "./http-call.js";
import type { SiteGuard } from "./site-guard.js";

const CONSOLE_FILES: Record<string, [file: string, type: string]> = {
  "/": ["index.html", "text/html; charset=utf-8"],
  "/console.js": ["console.js", "text/javascript; charset=utf-8"],
  "/console.css": ["console.css", "text/css; charset=utf-8"],
  "/icon.svg": ["icon.svg", "image/svg+xml"],
};

const HEADERS: Record<string, string> = {
  "content-security-policy":
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; " +
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
  "cross-origin-resource-policy": "same-origin",
  "x-content-type-options": "nosniff",
  "referrer-policy": "same-origin",
  "cache-control": "no-store",
};

export function createRoutes(backend: Backend, guard: SiteGuard, logger: Logger): RequestListener {
  const { metrics } = backend;
  const app = new Hono<{ Bindings: HttpBindings }>();
  const fail = async (response: ServerResponse, caught: unknown, status?: number): Promise<Response> => {
    const { reported, writeError } = await import("./http-errors.js");
    writeError(response, reported(caught, logger), status);
    return RESPONSE_ALREADY_SENT;
  };
  app.onError((caught, { env }) => fail(env.outgoing, caught));
  app.notFound(({ req, env }) => {
    const error = new GantryError("INVALID_ARGUMENT", `There is no ${req.method} ${quote(req.path)}.`, {
      hint: "The console is at /, and calls look like POST /api/gantry.v1.Admin/ListTopics.",
    });
    return fail(env.outgoing, error, 404);
  });
  app.use(({ req }, next) => {
    // Scrapers on other machines use whatever name service discovery gave them.
    if (guard.onLoopback || req.path !== "/metrics") guard.checkHost(req.header("host"));
    guard.checkOrigin(req.header("origin"), req.header("host"));
    return next();
  });

  if (metrics) {
    app.get("/metrics", async (context) => {
      const text = await metrics(callInfoOf(context.env.incoming));
      return context.body(text, 200, { "content-type": "text/plain; version=0.0.4; charset=utf-8" });
    });
  }
  for (const [path, [file, type]] of Object.entries(CONSOLE_FILES)) {
    let text: Promise<string> | undefined;
    app.get(path, async (context) => {
      text ??= readConsoleFile(file);
      return context.body(await text, 200, { "content-type": type });
    });
  }

  // The process may be an application's own, whose Request and Response are not ours to replace.
  const listener = getRequestListener(app.fetch, { overrideGlobalObjects: false });
  let api: Promise<RequestListener> | undefined;
  return (request, response): void => {
    for (const [name, value] of Object.entries(HEADERS)) response.setHeader(name, value);
    if (!request.url?.startsWith("/api/")) return void listener(request, response);
    // Most servers are only ever scraped, and never load connect-es.
    api ??= import("./connect/api-route.js").then(({ createApiRoute }) => createApiRoute(backend, guard, logger));
    api
      .then((route) => route(request, response))
      .catch((err: unknown): void => {
        logger.error({ err }, "An HTTP request failed unexpectedly");
        response.destroy();
      });
  };
}
