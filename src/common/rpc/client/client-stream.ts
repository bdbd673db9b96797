/** The client's end of a streaming call. It reads from the start, until it is paused. */
import { type ClientDuplexStream, type ClientReadableStream, status, type StatusObject } from "@grpc/grpc-js";
import { GantryError } from "../../model/errors.js";
import { ReadGate } from "../server/read-gate.js";
import { errorFromStatus } from "../status.js";

export interface StreamListener<Response> {
  /** If this throws, the stream is cancelled and ends with what was thrown. */
  message(response: Response): void;
  /** Called once, after the last message, and never before the call that opened the stream has returned. */
  end(error: GantryError | undefined): void;
}

export function cancelled(): GantryError {
  return new GantryError("CANCELLED", "The call was cancelled.", { outcomeUnknown: true });
}

type Call = ClientReadableStream<Buffer> | ClientDuplexStream<Buffer, Buffer>;

export class ClientStream {
  private readonly gate: ReadGate;
  private over: boolean = false;

  /** `reset` cancels the call. */
  constructor(
    private readonly call: Call,
    address: string,
    private readonly reset: () => void,
    private readonly listener: StreamListener<Buffer>,
  ) {
    this.gate = new ReadGate(call);
    call.on("data", (bytes: Buffer): void => this.receive(bytes));
    // The status says the same.
    call.on("error", (): void => undefined);
    call.on("status", (result: StatusObject): void => {
      const error = result.code === status.OK ? undefined : errorFromStatus(result, address);
      // Messages that came before the status may still be in the stream's buffer.
      if (call.readableLength === 0) this.finish(error);
      else call.once("end", (): void => this.finish(error));
    });
  }

  /**
   * Only on a stream that takes requests. It never refuses one: the caller bounds what is unanswered, or waits for
   * `written`, which follows once the connection has taken the request, and may never follow on a stream that ends.
   */
  write(request: Buffer, written?: () => void): void {
    if (!this.over && "write" in this.call) this.call.write(request, written);
  }

  /** Says that no more requests follow. */
  end(): void {
    if (!this.over && "write" in this.call) this.call.end();
  }

  /** One more message may still arrive. */
  pause(): void {
    this.gate.pause();
  }

  resume(): void {
    this.gate.resume();
  }

  /** No more messages arrive, and the listener's `end` gets `error`. Harmless on a stream that is over. */
  cancel(error: GantryError = cancelled()): void {
    if (this.over) return;
    this.finish(error);
    this.reset();
  }

  private receive(bytes: Buffer): void {
    if (this.over) return;
    try {
      this.listener.message(bytes);
    } catch (caught) {
      this.cancel(GantryError.from(caught));
    }
  }

  private finish(error: GantryError | undefined): void {
    if (this.over) return;
    this.over = true;
    queueMicrotask((): void => this.listener.end(error));
  }
}
