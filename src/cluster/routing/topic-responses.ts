/** One topic's part of a pull of many. It looks like a stream of its own, and marks each response with the topic. */
import { PullResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import type { EncodedResponse } from "../../common/model/encoding/wire.js";
import type { GantryError } from "../../common/model/errors.js";
import { encode } from "../../common/rpc/codec.js";
import type { ResponseStream } from "./response-stream.js";

type Cause = "ended" | "lost";

export class TopicResponses implements ResponseStream {
  /** Whether the client may be silent for this long. */
  mayStay: ((silentMs: number) => boolean) | undefined;
  private readonly mark: Buffer;
  private readonly closeListeners: ((cause: Cause) => void)[] = [];
  private cause: Cause | undefined;

  /** `ended` is called after the listeners of `onClose`, which may still write. */
  constructor(
    topic: string,
    private readonly stream: ResponseStream,
    private readonly ended: (error: GantryError | undefined) => void,
  ) {
    this.mark = encode(PullResponseSchema, { topic });
  }

  get closed(): boolean {
    return this.cause !== undefined;
  }

  hasRoom(): boolean {
    return this.stream.hasRoom();
  }

  keepWhile(mayStay: (silentMs: number) => boolean): void {
    this.mayStay = mayStay;
  }

  /** Encoded responses, joined, are one response. */
  write(response: EncodedResponse): void {
    if (!this.stream.closed) this.stream.write([this.mark].concat(response));
  }

  end(error?: GantryError): void {
    if (this.closed) return;
    this.close("ended");
    this.ended(error);
  }

  /** The whole stream has closed. */
  close(cause: Cause): void {
    this.cause ??= cause;
    for (const listener of this.closeListeners.splice(0)) listener(cause);
  }

  /** The budget that the topics share listens on the whole stream. */
  onRoom(): void {}

  onClose(listener: (cause: Cause) => void): void {
    if (this.cause) listener(this.cause);
    else this.closeListeners.push(listener);
  }
}
