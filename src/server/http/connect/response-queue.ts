import { EventEmitter } from "node:events";
import type { ServerResponse } from "node:http";
import type { DescMessage } from "@bufbuild/protobuf";
import type { ServerWritableStream, StatusObject } from "@grpc/grpc-js";
import type { GantryError } from "../../../common/model/errors.js";
import { type CallInfo, ServerStream } from "../../../common/rpc/server/server-stream.js";
import { errorFromStatus } from "../../../common/rpc/status.js";
import { Fifo } from "../../../common/util/fifo.js";

/** How long a client has to read what came before an error. Those bytes no longer count towards any limit. */
const FAILURE_GRACE_MS = 2000;

/** A handler writes to `stream`, and connect-es iterates over what it wrote, as fast as the client reads. */
export class ResponseQueue {
  readonly stream: ServerStream;
  private readonly waiting: Fifo<{ encoded: Buffer; flushed: () => void }> = new Fifo();
  private failure: GantryError | undefined;
  private wake: (() => void) | undefined;

  /** `deadlineMs` is by the system's clock. */
  constructor(
    caller: CallInfo,
    output: DescMessage,
    private readonly response: ServerResponse,
    deadlineMs: number,
  ) {
    const call = Object.assign(new EventEmitter(), caller, {
      getDeadline: (): number => deadlineMs,
      write: (encoded: Buffer, flushed: () => void): void => {
        this.waiting.push({ encoded, flushed });
        this.wake?.();
      },
      end: (): void => undefined,
    });
    call.on("error", (status: StatusObject): void => this.fail(errorFromStatus(status, "this port")));
    response.once("close", (): void => void call.emit("cancelled"));
    // These are all the members of a gRPC call that a ServerStream uses.
    this.stream = new ServerStream(call as unknown as ServerWritableStream<Buffer, Buffer>, output);
    this.stream.onClose((): void => this.wake?.());
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Buffer> {
    while (!this.response.closed) {
      const next = this.waiting.shift();
      if (next) {
        yield next.encoded;
        // The next is asked for only when the socket has taken this one.
        next.flushed();
      } else if (this.stream.closed) {
        break;
      } else {
        await new Promise<void>((resolve: () => void): void => void (this.wake = resolve));
      }
    }
    if (this.failure) throw this.failure;
  }

  private fail(error: GantryError): void {
    this.failure = error;
    const cut = setTimeout((): void => void this.response.destroy(), FAILURE_GRACE_MS).unref();
    this.response.once("close", (): void => clearTimeout(cut));
  }
}
