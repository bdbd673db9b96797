import type { Readable } from "node:stream";

/**
 * Stops a grpc-js stream from asking for its next message. `pause()` on the stream itself would let it gather 16 more
 * first, whatever their size. A message that was already asked for still arrives.
 */
export class ReadGate {
  private readonly readNext: () => void;
  private shut: boolean = false;
  private wanted: boolean = false;

  constructor(stream: Readable) {
    this.readNext = stream._read.bind(stream, 1);
    stream._read = (): void => {
      if (this.shut) this.wanted = true;
      else this.readNext();
    };
  }

  pause(): void {
    this.shut = true;
  }

  resume(): void {
    this.shut = false;
    if (!this.wanted) return;
    this.wanted = false;
    this.readNext();
  }
}
