/** The routes of the HTTP port: the console's files, JSON calls and metrics. */
import { readFile } from "node:fs/promises";
import type { RequestListener } from "node:http";
import { getRequestListener, type HttpBindings } from "@hono/node-server";
import { RESPONSE_ALREADY_SENT } from "@hono/node-server/utils/response";
import { Hono } from "hono";
import { GantryError, quote } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import type { Backend } from "./backend.js";
import { callInfoOf } from "./http-call.js";
import { errorBody, httpStatusOf, reported } from "./http-errors.js";
import { JsonCalls } from "./json-calls.js";
import type { SiteGuard } from "./site-guard.js";

/** Run from its source, the server still serves the built console. */
const CONSOLE_FOLDER = new URL(
  import.meta.url.endsWith(".ts") ? "../../../dist/src/console/" : "../../console/",
  import.meta.url,
);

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

const JSON_TYPE = { "content-type": "application/json" };

export function createRoutes(
  { services, metrics, screen }: Backend,
  guard: SiteGuard,
  logger: Logger,
): RequestListener {
  const calls = new JsonCalls(services, logger, screen);
  const app = new Hono<{ Bindings: HttpBindings }>();
  app.onError((caught, context) => {
    const error = reported(caught, logger);
    if (error.code === "UNAUTHENTICATED") context.header("www-authenticate", "Bearer");
    return context.body(errorBody(error), httpStatusOf(error), JSON_TYPE);
  });
  app.notFound((context) => {
    const error = new GantryError("INVALID_ARGUMENT", `There is no ${context.req.method} ${quote(context.req.path)}.`, {
      hint: "The console is at /, and calls look like POST /api/gantry.v1.Admin/ListTopics.",
    });
    return context.body(errorBody(error), 404, JSON_TYPE);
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
      text ??= readFile(new URL(file, CONSOLE_FOLDER), "utf8");
      return context.body(await text, 200, { "content-type": type });
    });
  }
  app.post("/api/*", async (context) => {
    const path = context.req.path.slice("/api".length);
    if (!calls.has(path)) return context.notFound();
    // Only calls: the console needs its script to show the refusal.
    guard.checkEncrypted(context.req.header("origin"));
    // A form on another site cannot send this type, and a script there must first ask, which nothing here answers.
    if (!/^application\/json\s*(;|$)/i.test(context.req.header("content-type") ?? "")) {
      throw new GantryError("INVALID_ARGUMENT", "The body is not marked as JSON.", {
        hint: "Send the header Content-Type: application/json.",
      });
    }
    await calls.answer(path, context.env.incoming, context.env.outgoing);
    return RESPONSE_ALREADY_SENT;
  });

  // The process may be an application's own, whose Request and Response are not ours to replace.
  const listener = getRequestListener(app.fetch, { overrideGlobalObjects: false });
  return (request, response): void => {
    for (const [name, value] of Object.entries(HEADERS)) response.setHeader(name, value);
    void listener(request, response);
  };
}
