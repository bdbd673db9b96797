/** Memory for sends. V8 counts each new buffer towards its next full collection, so large ones are used again. */

/** Holds a full frame. */
const LARGE_BYTES = 513 * 1024;
const SLAB_BYTES_MIN = 4 * 1024;
const SPARES_MAX = 24;

/** One producer's large buffers that are free. */
export class SpareBuffers {
  private readonly spares: Buffer[] = [];

  /** A buffer of at least this size. */
  take(bytes: number): Buffer {
    if (bytes < LARGE_BYTES / 4 || bytes > LARGE_BYTES) return Buffer.allocUnsafe(bytes);
    return this.spares.pop() ?? Buffer.allocUnsafeSlow(LARGE_BYTES);
  }

  /** Call this only once nothing reads the buffer any more. */
  giveBack(buffer: Buffer): void {
    if (buffer.length === LARGE_BYTES && this.spares.length < SPARES_MAX) this.spares.push(buffer);
  }

  clear(): void {
    this.spares.length = 0;
  }
}

export interface Slab {
  readonly bytes: Buffer;
  /** Counts the entries that are not known to be stored, plus one while the arena is filling this slab. */
  users: number;
}

export const NO_SLAB: Slab = { bytes: Buffer.alloc(0), users: 0 };

/** Hands out room for encoded messages, side by side so that a frame is a few long copies. */
export class Arena {
  slab: Slab = NO_SLAB;
  private used: number = 0;

  constructor(private readonly spares: SpareBuffers) {}

  /** Returns a position in `slab`. */
  reserve(bytes: number): number {
    if (this.used + bytes > this.slab.bytes.length) {
      const grown = Math.min(LARGE_BYTES, Math.max(SLAB_BYTES_MIN, 2 * this.slab.bytes.length));
      if (this.slab !== NO_SLAB) this.release(this.slab);
      const isOutsize = bytes > grown / 4 && grown === LARGE_BYTES;
      this.slab = { bytes: isOutsize ? Buffer.allocUnsafe(bytes) : this.spares.take(Math.max(bytes, grown)), users: 1 };
      this.used = 0;
    }
    this.slab.users++;
    this.used += bytes;
    return this.used - bytes;
  }

  /**
   * For an entry that is stored. One that failed may yet be resent with its frame, and leaves its slab to the
   * collector.
   */
  release(slab: Slab): void {
    if (--slab.users === 0) this.spares.giveBack(slab.bytes);
  }
}
