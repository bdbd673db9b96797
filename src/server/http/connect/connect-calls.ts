/** Answers calls in Connect and gRPC-Web with the gRPC handlers themselves, so both ports have the same rules. */
import { once } from "node:events";
import type { IncomingMessage, ServerResponse } from "node:http";
import type { Socket } from "node:net";
import type { DescMethod } from "@bufbuild/protobuf";
import { Code, ConnectError, type HandlerContext } from "@connectrpc/connect";
import type { UniversalServerResponse } from "@connectrpc/connect/protocol";
import { atLimit } from "../../../common/model/at-limit.js";
import { GantryError } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { encode } from "../../../common/rpc/codec.js";
import { decodeRequest } from "../../../common/rpc/server/rpc-server.js";
import type { CallInfo } from "../../../common/rpc/server/server-stream.js";
import type { RawUnaryHandler, ServerStreamHandler, UnaryHandler } from "../../../common/rpc/server/service.js";
import type { Logger } from "../../../common/util/logger.js";
import type { Backend } from "../backend.js";
import { callInfoOf } from "../http-call.js";
import { reported } from "../http-errors.js";
import { binaryToJson } from "./json-codec.js";
import { ProtocolHandlers } from "./protocol-handlers.js";
import { BUSY_HINT, type Format, RequestReader } from "./request-reader.js";
import { ResponseQueue } from "./response-queue.js";

export interface Endpoint {
  readonly method: DescMethod;
  readonly handler: unknown;
}

interface Call extends Endpoint {
  readonly format: Format;
  readonly request: IncomingMessage;
  readonly response: ServerResponse;
  readonly caller: CallInfo;
}

/** Each kind has a limit of its own, so that no number of calls that wait can hold up an acknowledgement. */
type Kind = "streams" | "sends" | "requests" | "other calls";

const UNARY_KINDS: Partial<Record<string, Kind>> = { Send: "sends", PrepareAll: "sends", Request: "requests" };

const OPEN_CALLS_MAX = 64;
const PIPELINED_CALLS_MAX = 16;

function pastDeadline(): GantryError {
  return new GantryError("TIMEOUT", "The call's deadline has passed.", { hint: "Allow more time.", retryable: true });
}

/** Asks for each part of the body only when the socket has taken the one before. */
async function write({ format, response }: Call, { status, header, body }: UniversalServerResponse): Promise<void> {
  if (format.base64) header?.set("content-type", `application/grpc-web-text+${format.binary ? "proto" : "json"}`);
  // A proxy such as nginx would otherwise hold a stream's responses back.
  response.writeHead(status, { ...Object.fromEntries(header ?? []), "x-accel-buffering": "no" });
  let resume: (() => void) | undefined;
  response.on("drain", (): void => resume?.()).on("close", (): void => resume?.());
  for await (const part of body ?? []) {
    if (response.closed || response.write(format.base64 ? Buffer.from(part).toString("base64") : part)) continue;
    await new Promise<void>((resolve: () => void): void => void (resume = resolve));
  }
  response.end();
}

export class ConnectCalls {
  private readonly protocols: ProtocolHandlers = new ProtocolHandlers();
  private readonly reader: RequestReader = new RequestReader();
  private readonly open: Record<Kind, number> = { streams: 0, sends: 0, requests: 0, "other calls": 0 };
  /** How many of a connection's calls wait for their turn. */
  private readonly pipelined: WeakMap<Socket, number> = new WeakMap();

  constructor(
    private readonly screen: Backend["screen"],
    private readonly logger: Logger,
  ) {}

  async answer(endpoint: Endpoint, format: Format, request: IncomingMessage, response: ServerResponse): Promise<void> {
    if (!response.socket) await this.turnOf(request, response);
    const { method } = endpoint;
    const call: Call = { ...endpoint, format, request, response, caller: callInfoOf(request) };
    if (format.enveloped) {
      return write(
        call,
        await this.protocols.handle(method, format, request, (context) => this.responses(call, context)),
      );
    }
    // Connect's unary response is the message alone. Going through connect-es would make the call cost 50% more.
    const encoded = await this.unary(call);
    response.setHeader("content-type", format.binary ? "application/proto" : "application/json");
    response.end(format.binary ? encoded : `${binaryToJson(method.output, encoded)}\n`);
  }

  /**
   * A pipelined call starts only when those before it are answered. Until then its response would not close with the
   * connection, and whatever the call held would be held for ever.
   */
  private async turnOf({ socket }: IncomingMessage, response: ServerResponse): Promise<void> {
    const waiting = this.pipelined.get(socket) ?? 0;
    if (waiting >= PIPELINED_CALLS_MAX) throw atLimit("pipelined HTTP calls", PIPELINED_CALLS_MAX, BUSY_HINT);
    this.pipelined.set(socket, waiting + 1);
    await once(response, "socket");
    this.pipelined.set(socket, this.pipelined.get(socket)! - 1);
  }

  private async receive({ method, format, request, response, caller }: Call): Promise<Buffer> {
    const encoded = await this.reader.read(request, method.input, format, this.isAuthenticated(caller, request));
    if (response.closed) throw new GantryError("CANCELLED", "The call has ended.");
    return encoded;
  }

  private async unary(call: Call): Promise<Buffer> {
    const { method, response, caller } = call;
    const encoded = await this.receive(call);
    this.admit(UNARY_KINDS[method.name] ?? "other calls", response);
    const handler = call.handler as UnaryHandler | RawUnaryHandler;
    if ("raw" in handler) return handler.raw(encoded, caller);
    return encode(method.output, await handler(decodeRequest(method.input, encoded), caller));
  }

  private async *responses(call: Call, context: HandlerContext): AsyncGenerator<Buffer> {
    try {
      if (call.method.methodKind === "unary") yield await this.unary(call);
      else yield* await this.openStream(call, context);
    } catch (caught) {
      throw reported(caught, this.logger);
    }
  }

  private async openStream(call: Call, context: HandlerContext): Promise<ResponseQueue> {
    const { method, handler, response, caller } = call;
    const encoded = await this.receive(call);
    this.admit("streams", response);
    const queue = new ResponseQueue(caller, method.output, response, Date.now() + (context.timeoutMs() ?? Infinity));
    const { stream } = queue;
    const { signal } = context;
    signal.addEventListener("abort", (): void => {
      if (ConnectError.from(signal.reason).code === Code.DeadlineExceeded) stream.end(pastDeadline());
    });
    const serve = async (): Promise<void> =>
      (handler as ServerStreamHandler)(decodeRequest(method.input, encoded), stream);
    serve().catch((caught: unknown): void => stream.end(reported(caught, this.logger)));
    if (signal.aborted) stream.end(pastDeadline());
    return queue;
  }

  /** Throws for a large call with no valid credential. A small one goes on to its handler, which logs the refusal. */
  private isAuthenticated(caller: CallInfo, { headers }: IncomingMessage): boolean {
    try {
      this.screen?.(caller);
      return true;
    } catch (caught) {
      const isSmall = Number(headers["content-length"]) <= LIMITS.unauthenticatedBytes;
      if (!isSmall || GantryError.from(caught).code !== "UNAUTHENTICATED") throw caught;
      return false;
    }
  }

  private admit(kind: Kind, response: ServerResponse): void {
    if (this.open[kind] >= OPEN_CALLS_MAX) throw atLimit(`open HTTP ${kind}`, OPEN_CALLS_MAX, BUSY_HINT);
    this.open[kind]++;
    response.once("close", (): void => void this.open[kind]--);
  }
}
