/**
 * Serves gRPC methods over HTTP, in protobuf's JSON. It calls the gRPC handlers themselves, so both ports have the same
 * checks and access rules. The size of a request and the number of open calls are bounded.
 */
import type { IncomingMessage, ServerResponse } from "node:http";
import { type DescMethod, fromJsonString } from "@bufbuild/protobuf";
import { atLimit, tooLarge } from "../../common/model/at-limit.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";
import type { Logger } from "../../common/util/logger.js";
import { decode, encode, methodPath } from "../../common/rpc/codec.js";
import type {
  RawUnaryHandler,
  ServerStreamHandler,
  ServiceImplementation,
  UnaryHandler,
} from "../../common/rpc/server/service.js";
import type { Backend } from "./backend.js";
import { callInfoOf, lineStream } from "./http-call.js";
import { reported } from "./http-errors.js";
import { jsonLine } from "./json-line.js";

/** The largest request, with its bodies in base64. */
const BODY_BYTES_MAX = 6 * 1024 * 1024;
const RECEIVING_BYTES_MAX = 4 * BODY_BYTES_MAX;
/** Streams and unary calls are each counted apart, so that streams cannot crowd out other calls. */
const OPEN_CALLS_MAX = 64;

const BUSY_HINT = "Try again shortly. Heavy traffic belongs on the gRPC port.";

function parse(method: DescMethod, body: Buffer): Buffer {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(body);
    return encode(method.input, fromJsonString(method.input, text.trim() || "{}"));
  } catch (caught) {
    const reason = `The body is not a ${method.input.name}: ${quote((caught as Error).message)}.`;
    throw new GantryError("INVALID_ARGUMENT", reason, { hint: "Send protobuf's JSON in UTF-8, with bytes in base64." });
  }
}

export class JsonCalls {
  private readonly methods: Map<string, { method: DescMethod; handler: unknown }> = new Map();
  private readonly open: Record<"calls" | "streams", number> = { calls: 0, streams: 0 };
  private receivingBytes: number = 0;

  constructor(
    services: readonly ServiceImplementation[],
    private readonly logger: Logger,
    private readonly screen: Backend["screen"],
  ) {
    for (const { service, handlers } of services) {
      for (const method of service.methods) {
        if (method.methodKind === "bidi_streaming") continue;
        this.methods.set(methodPath(method), { method, handler: handlers[method.localName] });
      }
    }
  }

  has(path: string): boolean {
    return this.methods.has(path);
  }

  /** Writes the whole response, or throws before it has written any. */
  async answer(path: string, request: IncomingMessage, response: ServerResponse): Promise<void> {
    const { method, handler } = this.methods.get(path)!;
    const caller = callInfoOf(request);
    try {
      this.screen?.(caller);
    } catch (caught) {
      // A small call is not screened here. Its handler logs the refusal, and sends it in the form that a stream's reader expects.
      const isSmall = Number(request.headers["content-length"]) <= LIMITS.unauthenticatedBytes;
      if (!isSmall || GantryError.from(caught).code !== "UNAUTHENTICATED") throw caught;
    }
    const encoded = parse(method, await this.receive(request));
    if (encoded.length > LIMITS.requestBytes) {
      throw tooLarge("request", encoded.length, LIMITS.requestBytes, "bytes", "Send less at once.");
    }
    if (response.closed) return;
    if (method.methodKind === "unary") {
      this.admit("calls", response);
      const run = handler as UnaryHandler | RawUnaryHandler;
      const result =
        "raw" in run
          ? await run.raw(encoded, caller)
          : encode(method.output, await run(decode(method.input, encoded), caller));
      return void response.setHeader("content-type", "application/json").end(jsonLine(method.output, result));
    }
    this.admit("streams", response);
    // A proxy such as nginx would otherwise hold lines back.
    response.writeHead(200, { "content-type": "application/x-ndjson", "x-accel-buffering": "no" }).flushHeaders();
    const stream = lineStream(caller, method.output, response);
    try {
      await (handler as ServerStreamHandler)(decode(method.input, encoded), stream);
    } catch (caught) {
      stream.end(reported(caught, this.logger));
    }
  }

  private admit(kind: "calls" | "streams", response: ServerResponse): void {
    if (this.open[kind] >= OPEN_CALLS_MAX) throw atLimit(`open HTTP ${kind}`, OPEN_CALLS_MAX, BUSY_HINT);
    this.open[kind]++;
    response.once("close", (): void => void this.open[kind]--);
  }

  private async receive(request: IncomingMessage): Promise<Buffer> {
    const declaredBytes = Number(request.headers["content-length"] ?? 0);
    const chunks: Buffer[] = [];
    let bytes = 0;
    const check = (size: number): void => {
      if (size > BODY_BYTES_MAX) throw tooLarge("body", size, BODY_BYTES_MAX, "bytes", "Send less at once.");
      if (this.receivingBytes > RECEIVING_BYTES_MAX && size > LIMITS.unauthenticatedBytes) {
        throw atLimit("HTTP request bytes in flight", RECEIVING_BYTES_MAX, BUSY_HINT);
      }
    };
    try {
      check(declaredBytes);
      for await (const chunk of request.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
        chunks.push(chunk);
        this.receivingBytes += chunk.length;
        check((bytes += chunk.length));
      }
      return Buffer.concat(chunks);
    } catch (caught) {
      throw caught instanceof GantryError ? caught : new GantryError("CANCELLED", "The request was cut short.");
    } finally {
      this.receivingBytes -= bytes;
    }
  }
}
