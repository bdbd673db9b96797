import type { PeerCertificate } from "node:tls";
import type { DescMessage, MessageInitShape } from "@bufbuild/protobuf";
import type { Metadata, ServerDuplexStream, ServerWritableStream } from "@grpc/grpc-js";
import { GantryError } from "../model/errors.js";
import { encode } from "./codec.js";
import { ReadGate } from "./read-gate.js";
import { errorToStatus } from "./status.js";

/** What a handler knows of its caller. */
export interface CallInfo {
  readonly metadata: Metadata;
  /** Has the client's certificate only if TLS has verified it. */
  getAuthContext(): { sslPeerCertificate?: PeerCertificate };
  /** The client's HOST:PORT. */
  getPeer(): string;
}

/** "ended": by the server. "lost": the client cancelled, or its connection went. */
export type CloseCause = "ended" | "lost";

/** Counted for each buffered response beside its bytes, so that tiny ones reach a bound too. */
const RESPONSE_OVERHEAD_BYTES = 256;

/** The server's end of a stream of responses. It never refuses a write: writers watch `bufferedBytes`. */
export class ServerStream<Output extends DescMessage = DescMessage> implements CallInfo {
  readonly metadata: Metadata;
  /** Written, and not yet taken by the client's window. */
  bufferedBytes: number = 0;
  closed: boolean = false;
  /** Called whenever `bufferedBytes` has fallen. */
  onFlush: (() => void) | undefined;
  /** Replaces ending the stream at once when the server stops. */
  onShutdown: ((error: GantryError) => void) | undefined;
  private readonly call: ServerWritableStream<Buffer, Buffer> | ServerDuplexStream<Buffer, Buffer>;
  private readonly output: Output;
  private readonly closeListeners: ((cause: CloseCause) => void)[] = [];
  private cause: CloseCause = "ended";

  constructor(call: ServerWritableStream<Buffer, Buffer> | ServerDuplexStream<Buffer, Buffer>, output: Output) {
    this.call = call;
    this.output = output;
    this.metadata = call.metadata;
    call.once("cancelled", (): void => this.close("lost"));
  }

  getAuthContext(): { sslPeerCertificate?: PeerCertificate } {
    return this.call.getAuthContext();
  }

  getPeer(): string {
    return this.call.getPeer();
  }

  send(response: MessageInitShape<Output>): void {
    this.write(encode(this.output, response));
  }

  /** Sends a response that is already encoded. Does nothing once the stream is closed. */
  write(response: Buffer): void {
    if (this.closed) return;
    const bytes = response.length + RESPONSE_OVERHEAD_BYTES;
    this.bufferedBytes += bytes;
    this.call.write(response, (): void => {
      this.bufferedBytes -= bytes;
      if (!this.closed) this.onFlush?.();
    });
  }

  /**
   * For a stream that is answered once: sends all its responses together, and ends it. `write` gives each a turn of the
   * event loop and a packet of its own, so this reaches past it to a private field of grpc-js.
   */
  endWith(responses: readonly MessageInitShape<Output>[]): void {
    if (this.closed) return;
    const { call } = this.call as unknown as { call: { sendMessage(bytes: Buffer, sent: () => void): void } };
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
    this.close("ended");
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

  constructor(call: ServerDuplexStream<Buffer, Buffer>, output: Output) {
    super(call, output);
    this.requests = call;
    this.gate = new ReadGate(call);
    // Node keeps a stream until its requests have been read.
    this.onClose((): void => this.gate.resume());
  }

  receive(listener: RequestListener): void {
    const guarded = (action: () => void): void => {
      try {
        if (!this.closed) action();
      } catch (caught) {
        this.end(GantryError.from(caught));
      }
    };
    this.requests.on("data", (request: Buffer): void => guarded((): void => listener.message(request)));
    this.requests.on("end", (): void => guarded((): void => listener.end()));
  }

  /** One more request may still arrive. */
  pause(): void {
    if (!this.closed) this.gate.pause();
  }

  resume(): void {
    this.gate.resume();
  }
}
