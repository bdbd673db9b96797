/** The HTTP port. It answers probes from the moment that it is bound, and loads the rest when that is first wanted. */
import { createServer, type IncomingMessage, type RequestListener, type Server, type ServerResponse } from "node:http";
import type { Socket } from "node:net";
import type { Logger } from "../../common/util/logger.js";
import { formatAddress, localAddressOf, parseAddress } from "../../common/rpc/address.js";
import { connectionLimits, Connections } from "../../common/rpc/server/limits/connections.js";
import { type Bind, Listener } from "../../common/rpc/server/listener.js";
import type { CallInfo } from "../../common/rpc/server/server-stream.js";
import type { ServerTls } from "../../common/rpc/server/tls/server-tls.js";
import type { Backend } from "./backend.js";
import { SiteGuard } from "./site-guard.js";

/** The server settings that this port reads. */
interface HttpOptions {
  /** HOST:PORT, or "auto" for the port after the gRPC one. Default "off". */
  http?: string | undefined;
  httpHosts?: readonly string[] | undefined;
  httpOrigins?: readonly string[] | undefined;
  listen?: string | undefined;
  advertise?: string | undefined;
  bind?: Bind | undefined;
}

/** The security rules, which are the same as for the gRPC port. */
interface Protection {
  readonly tls?: ServerTls | undefined;
  readonly access: { readonly enforced: boolean; readonly admitsAnonymous?: string | undefined };
  readonly allowPlaintext: boolean;
  /** Throws if the address would let unauthenticated callers in from the network. */
  checkListener(flag: string, address: string): void;
}

interface Readiness {
  readonly serving: boolean;
  /** Absent in a process with no broker. */
  readonly inSync?: boolean;
}

const CONNECTION_LIMITS = { connections: 512, connectionsPerAddress: 256, newConnections: 256 };
const HEADERS_MS_MAX = 10_000;
const REQUEST_MS_MAX = 60_000;
/** With no byte read or written. Streams have heartbeats. */
const IDLE_MS_MAX = 60_000;

/** Binds the port after the gRPC one. The user did not ask for that port, so if it is taken, any free port will do. */
async function bindAfter(
  listen: string,
  bindHttp: (address: string) => Promise<Listener>,
  logger: Logger,
): Promise<Listener> {
  const { host, port } = parseAddress(listen);
  const anyFree = formatAddress({ host, port: 0 });
  if (port === 0) return bindHttp(anyFree);
  const wanted = formatAddress({ host, port: port + 1 });
  return bindHttp(wanted).catch(async (): Promise<Listener> => {
    const listener = await bindHttp(anyFree);
    logger.warn({ wanted, http: listener.address }, "The usual HTTP port is taken. Choose a fixed port with --http");
    return listener;
  });
}

function reply(response: ServerResponse, status: number, text: string): void {
  response.writeHead(status, { "content-type": "text/plain; charset=utf-8", "cache-control": "no-store" });
  response.end(`${text}\n`);
}

export class HttpFront {
  /** With the port that was really bound. */
  readonly url: string;
  private readonly server: Server;
  private readonly guard: SiteGuard;
  private backend: Backend | undefined;
  private health: Readiness = { serving: false };
  private routes: Promise<RequestListener> | undefined;
  private readonly connections: Connections = new Connections(connectionLimits("http", CONNECTION_LIMITS));

  private constructor(
    private readonly listener: Listener,
    { httpHosts = [], httpOrigins = [], advertise }: HttpOptions,
    private readonly logger: Logger,
    { tls, access, allowPlaintext }: Protection,
  ) {
    const { host } = parseAddress(listener.address);
    this.url = `${tls ? "https" : "http"}://${localAddressOf(listener.address)}`;
    const names = [...httpHosts, ...(advertise ? [parseAddress(advertise).host] : [])];
    // As browsers write them: in lower case, and without the scheme's usual port.
    const origins = httpOrigins.map((origin: string): string => new URL(origin).origin);
    this.guard = new SiteGuard(host, names, origins, access.enforced && !access.admitsAnonymous && !allowPlaintext);
    this.server = createServer(
      { headersTimeout: HEADERS_MS_MAX, requestTimeout: REQUEST_MS_MAX, connectionsCheckingInterval: HEADERS_MS_MAX },
      (request: IncomingMessage, response: ServerResponse): void => this.answer(request, response),
    );
    // Node starts to enforce those time limits on this event, and the port is the listener's.
    this.server.emit("listening");
    this.server.setTimeout(IDLE_MS_MAX);
    const take = (socket: Socket): void => void this.server.emit("connection", socket);
    const connect = tls?.terminate(["http/1.1"], take) ?? take;
    listener.accept((socket: Socket): void => {
      this.connections.add(socket);
      connect(socket);
    });
  }

  /** Undefined if the options want no HTTP. */
  static async open(options: HttpOptions, logger: Logger, protection: Protection): Promise<HttpFront | undefined> {
    const { http = "off", listen = "127.0.0.1:0", bind = Listener.bind } = options;
    if (http === "off") return undefined;
    // With "auto" it has the host of the gRPC port, which has passed the same check.
    if (http !== "auto") protection.checkListener("--http", http);
    const bindHttp = (address: string): Promise<Listener> => bind(address, "--http");
    const listener = await (http === "auto" ? bindAfter(listen, bindHttp, logger) : bindHttp(http));
    return new HttpFront(listener, options, logger, protection);
  }

  /** Until this is called, the process is alive and not ready. */
  serve(backend: Backend, health: Readiness): void {
    const screen = (call: CallInfo): void => {
      backend.screen?.(call);
      this.connections.classify(call.getPeer(), "client");
    };
    this.backend = { ...backend, screen };
    this.health = health;
  }

  /** The process is stopping: only the probes still answer. */
  withdraw(): void {
    this.backend = undefined;
    this.health = { serving: false };
  }

  close(): void {
    this.server.close();
    this.listener.close();
  }

  private answer(request: IncomingMessage, response: ServerResponse): void {
    const { backend, guard, logger } = this;
    const [path, query] = (request.url ?? "").split("?", 2);
    // A supervisor never gets a backend. The caller's next connection goes to a worker.
    if (!backend) response.setHeader("connection", "close");
    if (path === "/healthz") return reply(response, 200, "ok");
    if (path === "/readyz") {
      const { serving, inSync = true } = this.health;
      const isReady = serving && (inSync || !new URLSearchParams(query).has("in-sync"));
      return isReady ? reply(response, 200, "ok") : reply(response, 503, "not ready");
    }
    if (!backend) return reply(response, 503, "Gantry is starting or stopping. Try again in a moment.");
    this.routes ??= import("./routes.js").then(({ createRoutes }) => createRoutes(backend, guard, logger));
    this.routes
      .then((routes: RequestListener): void => routes(request, response))
      .catch((err: unknown): void => {
        logger.error({ err }, "An HTTP request failed unexpectedly");
        response.destroy();
      });
  }
}
