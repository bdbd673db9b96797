/** Serves typed services, with reflection, on one listener. */
import type { Socket } from "node:net";
import type { DescMessage, DescMethod, MessageShape } from "@bufbuild/protobuf";
import {
  type sendUnaryData,
  Server,
  ServerCredentials,
  type ServerDuplexStream,
  type ServerUnaryCall,
  type ServerWritableStream,
  type UntypedHandleCall,
} from "@grpc/grpc-js";
import { GantryError, invariant } from "../../model/errors.js";
import { LIMITS } from "../../model/limits.js";
import type { Logger } from "../../util/logger.js";
import { Turnstile } from "../../util/turnstile.js";
import { AcceptedConnection } from "./accepted-connection.js";
import { Admission } from "./limits/admission.js";
import { decode, encode, methodPath, sameBytes } from "../codec.js";
import { checkItemCount } from "./limits/count-items.js";
import type { Listener } from "./listener.js";
import { addReflection } from "./reflection.js";
import { type CallInfo, DuplexStream, ServerStream } from "./server-stream.js";
import type { ServerTls } from "./tls/server-tls.js";
import type {
  DuplexHandler,
  RawUnaryHandler,
  ServerStreamHandler,
  ServiceImplementation,
  UnaryHandler,
} from "./service.js";
import { errorToStatus } from "../status.js";
import { configureServer, SERVER_OPTIONS } from "../transport.js";
import { tooLarge } from "../../model/at-limit.js";

/** How long a stopping server waits for calls to finish, and for clients to read the last of their streams. */
const SHUTDOWN_GRACE_MS = 2000;
/** A client of a thousand topics opens a thousand streams at once, and each start takes a tenth of a millisecond. */
const TURN_STREAM_STARTS = 64;

function shuttingDown(outcomeUnknown: boolean): GantryError {
  return new GantryError("UNAVAILABLE", "The server is shutting down.", {
    hint: "Try again when it is back.",
    retryable: true,
    outcomeUnknown,
  });
}

/** Refuses a request that is past the limits on any request, and decodes the others. */
export function decodeRequest<Schema extends DescMessage>(schema: Schema, request: Buffer): MessageShape<Schema> {
  if (request.length > LIMITS.requestBytes) {
    throw tooLarge("request", request.length, LIMITS.requestBytes, "bytes", "Ask for less at once.");
  }
  checkItemCount(schema, request);
  return decode(schema, request);
}

export class RpcServer {
  private readonly server: Server;
  private readonly streams: Set<ServerStream> = new Set();
  private readonly streamStarts: Turnstile = new Turnstile(TURN_STREAM_STARTS);
  private stopping: boolean = false;

  constructor(
    private readonly listener: Listener,
    services: readonly ServiceImplementation[],
    private readonly logger: Logger,
    tls?: Pick<ServerTls, "terminate">,
    admission: Admission = new Admission(),
  ) {
    this.server = new Server({ ...SERVER_OPTIONS, interceptors: [admission.interceptor] });
    configureServer(this.server, AcceptedConnection.watch);
    for (const { service, handlers } of services) {
      for (const method of service.methods) this.register(method, handlers[method.localName]);
    }
    addReflection(this.server, services);
    const injector = this.server.createConnectionInjector(ServerCredentials.createInsecure());
    const inject = (socket: Socket): void => injector.injectConnection(socket);
    const connect = tls?.terminate(["h2"], inject) ?? inject;
    listener.accept((socket: Socket): void => {
      admission.connections.add(socket);
      connect(socket);
    });
  }

  /** Ends streams with UNAVAILABLE, lets unary calls finish, and cuts whatever is left after a short grace. */
  async close(): Promise<void> {
    this.stopping = true;
    this.listener.stopAccepting();
    for (const stream of [...this.streams]) {
      if (stream.onShutdown) stream.onShutdown(shuttingDown(false));
      else stream.end(shuttingDown(false));
    }
    await new Promise((resolve: (value?: unknown) => void): void => {
      const grace = setTimeout(resolve, SHUTDOWN_GRACE_MS);
      this.server.tryShutdown((): void => resolve(clearTimeout(grace)));
    });
    for (const stream of [...this.streams]) stream.end(shuttingDown(true));
    this.listener.close();
    this.server.forceShutdown();
  }

  private register(method: DescMethod, handler: unknown): void {
    const add = (type: string, call: UntypedHandleCall): void =>
      void this.server.register(methodPath(method), call, sameBytes, sameBytes, type);
    if (method.methodKind === "unary") {
      add("unary", this.unary(method, handler as UnaryHandler | RawUnaryHandler));
    } else if (method.methodKind === "server_streaming") {
      add("serverStream", (call: ServerWritableStream<Buffer, Buffer>): void => {
        const stream = new ServerStream(call, method.output);
        const run = (): void | Promise<void> =>
          (handler as ServerStreamHandler)(decodeRequest(method.input, call.request), stream);
        this.streamStarts.run((): void => {
          if (!stream.closed) void this.serve(method, stream, run);
        });
      });
    } else {
      invariant(method.methodKind === "bidi_streaming", "client streams are not served", { method: method.name });
      add("bidi", (call: ServerDuplexStream<Buffer, Buffer>): void => {
        const stream = new DuplexStream(call, method.output);
        void this.serve(method, stream, () => (handler as DuplexHandler)(stream));
      });
    }
  }

  private unary(method: DescMethod, handler: UnaryHandler | RawUnaryHandler): UntypedHandleCall {
    const answer = async (request: Buffer, call: CallInfo): Promise<Buffer> => {
      if (this.stopping) throw shuttingDown(false);
      if ("raw" in handler) return handler.raw(request, call);
      return encode(method.output, await handler(decodeRequest(method.input, request), call));
    };
    return (call: ServerUnaryCall<Buffer, Buffer>, reply: sendUnaryData<Buffer>): void => {
      answer(call.request, call).then(
        (response: Buffer): void => reply(null, response),
        (caught: unknown): void => reply(errorToStatus(this.report(method, caught))),
      );
    };
  }

  private async serve(method: DescMethod, stream: ServerStream, run: () => void | Promise<void>): Promise<void> {
    this.streams.add(stream);
    stream.onClose((): void => void this.streams.delete(stream));
    try {
      if (this.stopping) throw shuttingDown(false);
      await run();
    } catch (caught) {
      stream.end(this.report(method, caught));
    }
  }

  private report(method: DescMethod, caught: unknown): GantryError {
    const error = GantryError.from(caught);
    if (error.code === "INTERNAL") {
      this.logger.error({ method: methodPath(method), err: error.cause ?? error }, "A call failed unexpectedly");
    }
    return error;
  }
}
