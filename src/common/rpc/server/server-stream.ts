import type { ServerHttp2Stream } from "node:http2";
import type { PeerCertificate } from "node:tls";
import type { DescMessage, MessageInitShape } from "@bufbuild/protobuf";
import type { Metadata, ServerDuplexStream, ServerWritableStream } from "@grpc/grpc-js";
import { type EncodedResponse, joinParts, sizeOfParts } from "../../model/encoding/wire.js";
import { GantryError } from "../../model/errors.js";
import { AcceptedConnection } from "./accepted-connection.js";
import { encode } from "../codec.js";
import { acceptParts, http2StreamOf, interceptedCallOf } from "../grpc-internals.js";
import { refuse } from "./limits/metered-call.js";
import type { BacklogAccount, ResponseBacklog } from "./response-backlog.js";
import { ReadGate } from "./read-gate.js";
import { sliceLargeWrites, WHOLE_WRITE_BYTES_MAX } from "./sliced-writes.js";
import { errorToStatus } from "../status.js";

/** What a handler knows of its caller. */
export interface CallInfo {
  readonly metadata: Metadata;
  /** Has the client's certificate only if TLS has verified it. */
  getAuthContext(): { sslPeerCertificate?: PeerCertificate };
  /** The client's HOST:PORT. */
  getPeer(): string;
  /** The client has given a unary call up. */
  readonly cancelled?: boolean;
}

/**
 * "ended": by the server, by the call's deadline, or on a connection that was closed gracefully. "lost": the client
 * cancelled, or its connection broke.
 */
export type CloseCause = "ended" | "lost";

/** Counted for each buffered response beside its bytes, so that tiny ones reach a bound too. */
const RESPONSE_OVERHEAD_BYTES = 256;
/** A client cancels at its own deadline, which comes a little before the server's. */
const DEADLINE_SLACK_MS = 250;

/** The server's end of a stream of responses. It never refuses a write: writers watch `bufferedBytes`. */
export class ServerStream<Output extends DescMessage = DescMessage> implements CallInfo {
  readonly metadata: Metadata;
  /** Written, and not yet taken by the client's window. */
  bufferedBytes: number = 0;
  closed: boolean = false;
  /** Gracefully or not. */
  closedByClient: boolean = false;
  /** Called whenever `bufferedBytes` has fallen, or the client is no longer `silent`. */
  onFlush: (() => void) | undefined;
  /** Replaces ending the stream at once when the server stops. */
  onShutdown: ((error: GantryError) => void) | undefined;
  /** While it returns true, the connection stays open however long the client is silent. */
  keepsConnection: ((silentMs: number) => boolean) | undefined;
  /** Undefined for a call over the HTTP port. */
  private readonly http2Stream: ServerHttp2Stream | undefined;
  private readonly connection: AcceptedConnection | undefined;
  private readonly closeListeners: ((cause: CloseCause) => void)[] = [];
  private account: BacklogAccount | undefined;
  private cause: CloseCause = "ended";

  constructor(
    private readonly call: ServerWritableStream<Buffer, Buffer> | ServerDuplexStream<Buffer, Buffer>,
    private readonly output: Output,
  ) {
    this.metadata = call.metadata;
    const intercepted = interceptedCallOf(call);
    const stream = (this.http2Stream = intercepted && http2StreamOf(intercepted));
    if (intercepted) acceptParts(intercepted);
    this.connection = AcceptedConnection.of(stream?.session);
    this.connection?.streams.add(this);
    // Node aborts a stream that goes before the server has sent its status.
    let lost = !stream || stream.aborted;
    stream?.once("aborted", (): void => {
      this.closedByClient = true;
      lost = !this.connection?.closingGracefully && Date.now() < Number(call.getDeadline()) - DEADLINE_SLACK_MS;
      // A broken connection also ends the requests, and a service that then ends the stream has not caused its end.
      if (lost) this.cause = "lost";
    });
    call.once("cancelled", (): void => this.close(lost ? "lost" : "ended"));
  }

  /** The client has stopped answering. It may be blocked, frozen or gone. */
  get silent(): boolean {
    return this.connection?.silent ?? false;
  }

  /** The broker as a whole has no room for another response on this stream. `onFlush` is called when it may have. */
  get isHeldBack(): boolean {
    return this.account?.hasRoom === false;
  }

  /** Counts this stream's responses among those that carry messages to consumers. Call it before the first write. */
  countIn(backlog: ResponseBacklog): void {
    const abort = (error: GantryError): void => {
      if (!this.http2Stream) return this.end(error);
      this.close("ended");
      refuse(interceptedCallOf(this.call)!, error);
    };
    const account = (this.account = backlog.open({ resume: (): void => this.onFlush?.(), abort }));
    this.onClose((): void => account.close());
  }

  getAuthContext(): { sslPeerCertificate?: PeerCertificate } {
    return this.call.getAuthContext();
  }

  getPeer(): string {
    return this.call.getPeer();
  }

  /** When the client stops waiting, by the system's clock. Infinity if it has set no deadline. */
  get deadlineMs(): number {
    return Number(this.call.getDeadline());
  }

  send(response: MessageInitShape<Output>): void {
    this.write(encode(this.output, response));
  }

  /** Sends a response that is already encoded. Does nothing once the stream is closed. */
  write(response: EncodedResponse): void {
    if (this.closed) return;
    const size = sizeOfParts(response);
    const bytes = size + RESPONSE_OVERHEAD_BYTES;
    this.bufferedBytes += bytes;
    this.account?.add(bytes);
    if (size > WHOLE_WRITE_BYTES_MAX && this.http2Stream)
      sliceLargeWrites(this.http2Stream, (): void => this.account?.progressed());
    this.call.write(this.http2Stream ? (response as Buffer) : joinParts(response), (): void => {
      this.bufferedBytes -= bytes;
      this.account?.sent(bytes);
      if (!this.closed) this.onFlush?.();
    });
  }

  /**
   * For a stream that is answered once: sends all its responses together, and ends it. `write` gives each a turn of the
   * event loop and a packet of its own, so this writes to the call beneath.
   */
  endWith(responses: readonly MessageInitShape<Output>[]): void {
    if (this.closed) return;
    const call = interceptedCallOf(this.call)!;
    for (const response of responses.slice(0, -1)) call.sendMessage(encode(this.output, response), () => undefined);
    for (const last of responses.slice(-1)) this.send(last);
    this.end();
  }

  /** The status follows the responses already written. */
  end(error?: GantryError): void {
    if (this.closed) return;
    // grpc-js sends no status after destroy(error).
    if (error) this.call.emit("error", errorToStatus(error));
    else this.call.end();
    this.close(this.cause);
  }

  /** Runs at once if the stream is closed already. */
  onClose(listener: (cause: CloseCause) => void): void {
    if (this.closed) listener(this.cause);
    else this.closeListeners.push(listener);
  }

  private close(cause: CloseCause): void {
    if (this.closed) return;
    this.closed = true;
    this.cause = cause;
    this.connection?.streams.delete(this);
    for (const listener of this.closeListeners.splice(0)) listener(cause);
  }
}

export interface RequestListener {
  message(request: Buffer): void;
  /** The client has sent its last request. */
  end(): void;
}

/** A stream of responses that also takes encoded requests. */
export class DuplexStream<Output extends DescMessage = DescMessage> extends ServerStream<Output> {
  private readonly requests: ServerDuplexStream<Buffer, Buffer>;
  private readonly gate: ReadGate;
  private peeked: Buffer | undefined;

  constructor(call: ServerDuplexStream<Buffer, Buffer>, output: Output) {
    super(call, output);
    this.requests = call;
    this.gate = new ReadGate(call);
    // Node keeps a stream until its requests have been read.
    this.onClose((): void => this.gate.resume());
  }

  /** Shows the first request to `choose`, which must call `receive` before it returns. The listener gets it too. */
  peek(choose: (first: Buffer) => void): void {
    const end = (): void => this.end();
    this.requests.once("end", end).once("data", (request: Buffer): void => {
      this.requests.off("end", end);
      this.guarded((): void => choose((this.peeked = request)));
    });
  }

  receive(listener: RequestListener): void {
    const take = (request: Buffer): void => this.guarded((): void => listener.message(request));
    this.requests.on("data", take);
    this.requests.on("end", (): void => this.guarded((): void => listener.end()));
    if (this.peeked) take(this.peeked);
  }

  /** One more request may still arrive. */
  pause(): void {
    if (!this.closed) this.gate.pause();
  }

  resume(): void {
    this.gate.resume();
  }

  private guarded(action: () => void): void {
    try {
      if (!this.closed) action();
    } catch (caught) {
      this.end(GantryError.from(caught));
    }
  }
}
