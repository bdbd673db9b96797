/** grpc-js shows a request only once it has all of it. This counts the bytes before that, on the call's own object. */
import { constants } from "node:http2";
import { Readable } from "node:stream";
import type { ServerInterceptingCallInterface } from "@grpc/grpc-js";
import { sizeOfParts } from "../../../model/encoding/wire.js";
import { GantryError } from "../../../model/errors.js";
import { LIMITS } from "../../../model/limits.js";
import type { Decompressor } from "./decompression.js";
import { http2StreamOf, overrideDecompression } from "../../grpc-internals.js";
import type { HeldBytes, Holding, HoldingCall } from "./held-bytes.js";
import { errorToStatus } from "../../status.js";

const PREFIX_BYTES = 5;
/** How long a refused client has to read why, before its stream is reset. */
const REFUSAL_GRACE_MS = 2000;

const ignore = (): void => undefined;

/** Ends a call, and drops whatever more the client sends on it. */
export function refuse(call: ServerInterceptingCallInterface, error: GantryError): void {
  const stream = http2StreamOf(call);
  call.sendStatus(errorToStatus(error));
  if (stream.destroyed) return;
  const reset = setTimeout((): void => {
    stream.close(stream.writableFinished ? constants.NGHTTP2_NO_ERROR : constants.NGHTTP2_CANCEL);
    stream.destroy();
  }, REFUSAL_GRACE_MS).unref();
  stream.once("close", (): void => clearTimeout(reset));
}

export interface Meters {
  readonly requests: HeldBytes;
  readonly responses: HeldBytes;
  readonly decompressor: Decompressor;
}

export interface CallKind {
  readonly requestStream: boolean;
  readonly responseStream: boolean;
  /** The caller has shown no credential. */
  readonly unauthenticated: boolean;
}

function unauthenticatedSentTooMuch(): GantryError {
  const reason = `A call without a credential is over its limit of ${LIMITS.unauthenticatedBytes.toLocaleString("en-US")} bytes.`;
  return new GantryError("LIMIT_EXCEEDED", reason, { hint: "Give a valid credential, or send less." });
}

export class MeteredCall implements HoldingCall {
  private readonly requests: Holding = { call: this, bytes: 0 };
  private readonly responses: Holding = { call: this, bytes: 0 };
  private receivedBytes: number = 0;
  private started: boolean = false;
  private answered: boolean = false;
  private over: boolean = false;

  constructor(
    private readonly call: ServerInterceptingCallInterface,
    readonly connection: object,
    private readonly kind: CallKind,
    private readonly meters: Meters,
  ) {
    this.meterRequests();
    this.meterExpansion();
    this.meterResponses();
    // Bytes that arrived together with the start of the connection are already buffered.
    const { readableLength } = http2StreamOf(call);
    if (readableLength > 0) this.receive(readableLength);
  }

  get evictable(): boolean {
    return this.kind.responseStream || !this.started || this.answered;
  }

  evict(refusal: (outcomeUnknown: boolean) => GantryError): void {
    if (this.over) return;
    this.close();
    refuse(this.call, refusal(this.started));
  }

  close(): void {
    this.over = true;
    this.meters.requests.release(this.requests);
    this.meters.responses.release(this.responses);
  }

  /**
   * Call it once the HTTP/2 stream has closed. Node keeps such a stream until the next full collection, and through its
   * listeners the whole call, which every minor collection would then copy.
   */
  detach(): void {
    this.close();
    const stream = http2StreamOf(this.call);
    stream.push = Readable.prototype.push;
    stream.removeAllListeners("data").removeAllListeners("end").removeAllListeners("close");
    stream.removeAllListeners("error").on("error", ignore);
  }

  private count(what: "requests" | "responses", bytes: number): void {
    if (!this.over) this.meters[what].change(this[what], bytes);
  }

  private receive(bytes: number): void {
    this.receivedBytes += bytes;
    if (this.kind.unauthenticated && this.receivedBytes > LIMITS.unauthenticatedBytes)
      this.evict(unauthenticatedSentTooMuch);
    else this.count("requests", bytes);
  }

  /** A streamed request counts until the handler has it. A unary request counts until its call ends. */
  private meterRequests(): void {
    const { call, kind } = this;
    const stream = http2StreamOf(call);
    const push = stream.push.bind(stream);
    stream.push = (chunk: Buffer | null): boolean => {
      if (chunk) this.receive(chunk.length);
      return (this.over && chunk !== null) || push(chunk);
    };
    const start = call.start.bind(call);
    call.start = (listener): void =>
      start({
        ...listener,
        onReceiveMessage: (request: Buffer | object): void => {
          if (this.over) return;
          if (kind.requestStream) {
            this.started = true;
            // Reflection's requests arrive decoded.
            if (Buffer.isBuffer(request)) this.count("requests", -request.length - PREFIX_BYTES);
          }
          listener.onReceiveMessage(request);
        },
        onReceiveHalfClose: (): void => {
          if (this.over) return;
          this.started = true;
          listener.onReceiveHalfClose();
        },
      });
  }

  private meterExpansion(): void {
    const { call, connection, kind, meters } = this;
    const bytesMax = kind.unauthenticated ? LIMITS.unauthenticatedBytes : LIMITS.expandedBytes;
    overrideDecompression(call, (framed: Buffer, encoding: string): Promise<Buffer> | undefined => {
      if (encoding !== "gzip" && encoding !== "deflate") return undefined;
      const packed = framed.subarray(PREFIX_BYTES);
      return meters.decompressor
        .expand(connection, packed, bytesMax, (): boolean => !this.over)
        .then(
          (request: Buffer): Buffer => {
            this.receive(request.length - packed.length);
            return this.over ? packed : request;
          },
          (error: GantryError): Buffer => {
            const { code, reason, hint } = error;
            this.evict((outcomeUnknown: boolean) => new GantryError(code, reason, { hint, outcomeUnknown }));
            return packed;
          },
        );
    });
  }

  private meterResponses(): void {
    const { call, kind } = this;
    const [send, startRead] = [call.sendMessage.bind(call), call.startRead.bind(call)];
    let writing = false;
    let readWanted = false;
    call.sendMessage = (response: Buffer | object, sent: () => void): void => {
      const bytes = Buffer.isBuffer(response) || Array.isArray(response) ? sizeOfParts(response) : 0;
      this.answered = writing = true;
      this.count("responses", bytes);
      if (this.over) return;
      send(response, (): void => {
        writing = false;
        this.count("responses", -bytes);
        sent();
        if (readWanted) call.startRead();
      });
    };
    // Reflection would answer every request, whether or not the answers are read.
    if (kind.unauthenticated) call.startRead = (): void => void ((readWanted = writing) || startRead());
  }
}
