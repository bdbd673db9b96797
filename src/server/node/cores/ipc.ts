/** Typed calls between a supervisor and a worker, over the channel that `fork` opens. They keep their order. */
import type { Socket } from "node:net";
import { serialize } from "node:v8";
import type { Error as ErrorProto } from "../../../../gen/gantry/v1/error_pb.js";
import { errorFromProto, errorToProto } from "../../../common/model/encoding/error-proto.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";

/** Room for the largest catalog, which goes in one call. */
const UNSENT_BYTES_MAX = 256 * 1024 * 1024;

type Methods<Self> = { [Name in keyof Self]: (...parameters: never[]) => unknown };

/** A call with the number 0 wants no answer. */
type Envelope =
  { number: number; method: string; parameters: unknown[] } | { answers: number; result?: unknown; error?: ErrorProto };

/** A child process, or `process` in that child. */
interface Endpoint {
  send?(message: Envelope, socket: Socket | undefined, sent: (error: Error | null) => void): boolean;
  on(event: "message", listener: (message: Envelope, socket: Socket | undefined) => void): unknown;
}

function workerEnded(): GantryError {
  return new GantryError("UNAVAILABLE", "A worker process has ended.", { hint: "See the log.", retryable: true });
}

export class Ipc<Theirs extends Methods<Theirs>> {
  private readonly pending: Map<number, { resolve(result: never): void; reject(error: GantryError): void }> = new Map();
  private lastNumber: number = 0;
  private unsentBytes: number = 0;
  private closed: boolean = false;

  /**
   * No call may be left out, so the channel closes when the other process falls too far behind in reading it.
   * `overflowed` must then end the worker.
   */
  constructor(
    private readonly endpoint: Endpoint,
    private readonly overflowed: () => void,
    private readonly unsentBytesMax: number = UNSENT_BYTES_MAX,
  ) {}

  /** A socket that comes with a call is its last parameter. */
  serve<Own extends Methods<Own>>(methods: Own, logger: () => Logger): void {
    this.endpoint.on("message", (envelope: Envelope, socket: Socket | undefined): void => {
      if ("answers" in envelope) {
        const waiter = this.pending.get(envelope.answers);
        this.pending.delete(envelope.answers);
        return envelope.error
          ? waiter?.reject(errorFromProto(envelope.error))
          : waiter?.resolve(envelope.result as never);
      }
      const { number: answers, method, parameters } = envelope;
      const run = (): unknown => methods[method as keyof Own](...([...parameters, socket] as never[]));
      // If a call with no answer fails, the two processes no longer agree, so the error ends this one.
      if (answers === 0) return void run();
      new Promise((resolve): void => resolve(run())).then(
        (result: unknown): void => this.send({ answers, result }),
        (caught: unknown): void => {
          const error = GantryError.from(caught);
          if (error.code === "INTERNAL") logger().error({ method, err: caught }, "A call between processes failed");
          this.send({ answers, error: errorToProto(error) });
        },
      );
    });
  }

  ask<Name extends keyof Theirs & string>(
    method: Name,
    ...parameters: Parameters<Theirs[Name]>
  ): Promise<Awaited<ReturnType<Theirs[Name]>>> {
    if (this.closed) return Promise.reject(workerEnded());
    const number = ++this.lastNumber;
    return new Promise((resolve, reject): void => {
      this.pending.set(number, { resolve, reject });
      this.send({ number, method, parameters });
    });
  }

  tell<Name extends keyof Theirs & string>(method: Name, ...parameters: Parameters<Theirs[Name]>): void {
    this.send({ number: 0, method, parameters });
  }

  /** Gives a connection to the other process. `sent` follows once this one can let go of it. */
  pass(method: keyof Theirs & string, parameter: string, socket: Socket, sent: () => void): void {
    this.endpoint.send!({ number: 0, method, parameters: [parameter] }, socket, sent);
  }

  close(): void {
    this.closed = true;
    for (const { reject } of this.pending.values()) reject(workerEnded());
    this.pending.clear();
  }

  /** A write fails only if the other process has gone, which its exit tells. */
  private send(envelope: Envelope): void {
    if (this.closed) return;
    if (this.unsentBytes >= this.unsentBytesMax) {
      this.close();
      return this.overflowed();
    }
    const bytes = serialize(envelope).length;
    this.unsentBytes += bytes;
    this.endpoint.send!(envelope, undefined, (): void => void (this.unsentBytes -= bytes));
  }
}
