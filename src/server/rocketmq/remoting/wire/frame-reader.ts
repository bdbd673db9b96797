import { LIMITS } from "../../../../common/model/limits.js";
import { type Command, decodeCommand, NO_BODY, notRemoting, PREFIX_BYTES } from "./command.js";

/** Room for a message's properties, each character of which JSON may spell as six. */
const HEADER_BYTES_MAX = 8 * LIMITS.propertyBytes;
const HEADER_FORMAT_MAX = 1;
/** A smaller chunk is copied at once, because keeping it would cost more than its bytes. */
const KEPT_CHUNK_BYTES_MIN = 16 * 1024;

export interface FrameSink {
  /** Asked after each frame. */
  wantsMore(): boolean;
  frame(command: Command): void;
  /** The body is over `LIMITS.requestBytes`. It is passed over unread, and `command` has none. */
  oversized(command: Command, bodyBytes: number): void;
}

function bodyBytesAt(bytes: Buffer, at: number): number {
  return bytes.readInt32BE(at) - 4 - bytes.readUIntBE(at + 5, 3);
}

/** How many bytes from `at` on have to be in memory, given the prefix there. */
function neededBytesAt(bytes: Buffer, at: number): number {
  const headerBytes = bytes.readUIntBE(at + 5, 3);
  const bodyBytes = bodyBytesAt(bytes, at);
  if (bytes[at + 4]! > HEADER_FORMAT_MAX) throw notRemoting("a frame's header has an unknown format");
  if (bodyBytes < 0) throw notRemoting("a frame is shorter than its header");
  if (headerBytes > HEADER_BYTES_MAX) throw notRemoting(`a header is over the limit of ${HEADER_BYTES_MAX} bytes`);
  return PREFIX_BYTES + headerBytes + (bodyBytes > LIMITS.requestBytes ? 0 : bodyBytes);
}

/** Cuts a connection's bytes into frames. Only a frame that spans chunks is copied. */
export class FrameReader {
  /** The start of an unfinished frame. It grows with what has arrived, not with what the frame announces. */
  private partial: Buffer = NO_BODY;
  private partialBytes: number = 0;
  /** Whole chunks that follow it. They are copied together, so that a large frame's buffer seldom has to grow. */
  private kept: Buffer[] = [];
  private keptBytes: number = 0;
  private skippedBytes: number = 0;

  constructor(private readonly sink: FrameSink) {}

  get heldBytes(): number {
    return this.partial.length + this.keptBytes;
  }

  /**
   * Returns how much of the chunk it took, which is all unless the sink wants no more. Throws INVALID_ARGUMENT if the
   * bytes are not frames, and nothing more can be read after that.
   */
  read(chunk: Buffer): number {
    let at = 0;
    while (at < chunk.length) {
      const left = chunk.length - at;
      if (this.skippedBytes > 0) {
        const count = Math.min(this.skippedBytes, left);
        this.skippedBytes -= count;
        at += count;
        continue;
      }
      const needed = this.partialBytes === 0 && left >= PREFIX_BYTES ? neededBytesAt(chunk, at) : Infinity;
      if (needed <= left) this.emit(chunk, at, (at += needed));
      else at = this.gather(chunk, at);
      if (this.partialBytes === 0 && !this.sink.wantsMore()) break;
    }
    return at;
  }

  /** Adds to the unfinished frame, first its prefix and then the rest. Returns the position after what it took. */
  private gather(chunk: Buffer, at: number): number {
    const wanted = this.partialBytes < PREFIX_BYTES ? PREFIX_BYTES : neededBytesAt(this.partial, 0);
    const missing = wanted - this.partialBytes - this.keptBytes;
    const count = Math.min(missing, chunk.length - at);
    this.kept.push(chunk.subarray(at, at + count));
    this.keptBytes += count;
    if (at === 0 && count < missing && count >= KEPT_CHUNK_BYTES_MIN) return count;
    this.copyKept(wanted);
    const { partial, partialBytes } = this;
    if (partialBytes >= PREFIX_BYTES && partialBytes === neededBytesAt(partial, 0)) {
      this.partial = NO_BODY;
      this.partialBytes = 0;
      this.emit(partial, 0, partialBytes);
    }
    return at + count;
  }

  private copyKept(bytesMax: number): void {
    const bytes = this.partialBytes + this.keptBytes;
    if (bytes > this.partial.length) {
      const larger = Buffer.allocUnsafe(Math.min(bytesMax, Math.max(bytes, 2 * this.partialBytes)));
      this.partial.copy(larger, 0, 0, this.partialBytes);
      this.partial = larger;
    }
    for (const piece of this.kept) this.partialBytes += piece.copy(this.partial, this.partialBytes);
    this.kept = [];
    this.keptBytes = 0;
  }

  private emit(bytes: Buffer, start: number, end: number): void {
    const command = decodeCommand(bytes, start, end);
    const bodyBytes = bodyBytesAt(bytes, start);
    if (bodyBytes <= LIMITS.requestBytes) return this.sink.frame(command);
    this.skippedBytes = bodyBytes;
    this.sink.oversized(command, bodyBytes);
  }
}
