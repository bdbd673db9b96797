import type { GantryError } from "../../common/model/errors.js";
import type { ClientStream, StreamListener } from "../../common/rpc/client/channel.js";
import { Fifo } from "../../common/util/fifo.js";
import { ignore } from "../waiting.js";

/** Turns a stream's callbacks into an async iterable. The stream is paused while a response waits for its reader. */
export class Responses implements StreamListener<Buffer> {
  isOver: boolean = false;
  private readonly waiting: Fifo<Buffer> = new Fifo();
  private failure: { readonly thrown: unknown } | undefined;
  private stream: ClientStream | undefined;
  private wakeReader: () => void = ignore;
  private wakeWriter: () => void = ignore;

  message(bytes: Buffer): void {
    this.waiting.push(bytes);
    if (this.waiting.size > 1) this.stream!.pause();
    this.wakeReader();
  }

  end(error: GantryError | undefined): void {
    if (error) this.failure ??= { thrown: error };
    this.isOver = true;
    this.wakeReader();
    this.wakeWriter();
  }

  /** Cancels the call. Its reader gets `thrown`. */
  abort(thrown: unknown): void {
    if (this.isOver) return;
    this.failure = { thrown };
    this.stream!.cancel();
  }

  /** Resolves when `start` calls back or the call is over. For one caller at a time. */
  unlessOver(start: (done: () => void) => void): Promise<void> {
    return new Promise((resolve: () => void): void => start((this.wakeWriter = resolve)));
  }

  async *from(stream: ClientStream): AsyncGenerator<Buffer, void> {
    this.stream = stream;
    while (this.waiting.size > 0 || !this.isOver) {
      if (this.waiting.size > 0) {
        yield this.waiting.shift()!;
      } else {
        await new Promise<void>((resolve: () => void): void => {
          this.wakeReader = resolve;
          stream.resume();
        });
      }
    }
    if (this.failure) throw this.failure.thrown;
  }
}
