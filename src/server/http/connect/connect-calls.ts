/** Answers calls in Connect and gRPC-Web with the gRPC handlers themselves, so both ports have the same rules. */
import type { IncomingMessage, ServerResponse } from "node:http";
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
import { reported, writeError } from "../http-errors.js";
import { ProtocolHandlers } from "./protocol-handlers.js";
import { BUSY_HINT, type Format, RequestReader } from "./request-reader.js";
import { ResponseQueue } from "./response-queue.js";

export interface Endpoint {
  readonly method: DescMethod;
  readonly handler: unknown;
}

/** Each is counted by itself, so that no number of streams or sends holds up an acknowledgement. */
type Kind = "streams" | "sends" | "other calls";

const OPEN_CALLS_MAX = 64;

function pastDeadline(): GantryError {
  return new GantryError("TIMEOUT", "The call's deadline has passed.", { hint: "Allow more time.", retryable: true });
}

/** Asks for each part of the body only when the socket has taken the one before. */
async function write(response: ServerResponse, { status, header, body }: UniversalServerResponse): Promise<void> {
  // A proxy such as nginx would otherwise hold a stream's responses back.
  response.writeHead(status, { ...Object.fromEntries(header ?? []), "x-accel-buffering": "no" });
  let resume: (() => void) | undefined;
  response.on("drain", (): void => resume?.()).on("close", (): void => resume?.());
  for await (const part of body ?? []) {
    if (response.closed || response.write(part)) continue;
    await new Promise<void>((resolve: () => void): void => void (resume = resolve));
  }
  response.end();
}

export class ConnectCalls {
  private readonly protocols: ProtocolHandlers = new ProtocolHandlers();
  private readonly reader: RequestReader = new RequestReader();
  private readonly open: Record<Kind, number> = { streams: 0, sends: 0, "other calls": 0 };

  constructor(
    private readonly screen: Backend["screen"],
    private readonly logger: Logger,
  ) {}

  async answer(endpoint: Endpoint, format: Format, request: IncomingMessage, response: ServerResponse): Promise<void> {
    const { logger } = this;
    const run = (context: HandlerContext): AsyncIterable<Buffer> =>
      this.run(endpoint, format, request, response, context);
    let failure: GantryError | undefined;
    const answer = await this.protocols.handle(endpoint.method, format, request, async function* (context) {
      try {
        yield* run(context);
      } catch (caught) {
        throw (failure = reported(caught, logger));
      }
    });
    if (failure && !format.enveloped) writeError(response, failure);
    else await write(response, answer);
  }

  private async *run(
    { method, handler }: Endpoint,
    format: Format,
    request: IncomingMessage,
    response: ServerResponse,
    context: HandlerContext,
  ): AsyncGenerator<Buffer> {
    const caller = callInfoOf(request);
    const encoded = await this.reader.read(request, method.input, format, this.isAuthenticated(caller, request));
    if (response.closed) throw new GantryError("CANCELLED", "The call has ended.");
    if (method.methodKind === "unary") {
      this.admit(method.name === "Send" ? "sends" : "other calls", response);
      const unary = handler as UnaryHandler | RawUnaryHandler;
      return yield "raw" in unary
        ? await unary.raw(encoded, caller)
        : encode(method.output, await unary(decodeRequest(method.input, encoded), caller));
    }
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
    yield* queue;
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
