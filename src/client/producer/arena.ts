/** Memory for sends. V8 counts each new buffer towards its next full collection, so large ones are used again. */

/** Holds a full frame. */
const LARGE_BYTES = 513 * 1024;
const SLAB_BYTES_MIN = 4 * 1024;
const SPARE_BYTES_MAX = 24 * LARGE_BYTES;

/** One producer's large buffers that are free. Their sizes are multiples of LARGE_BYTES. */
export class SpareBuffers {
  private readonly spares: Buffer[] = [];
  private spareBytes: number = 0;

  /** A buffer of at least this size. */
  take(bytes: number): Buffer {
    if (bytes < LARGE_BYTES / 4) return Buffer.allocUnsafe(bytes);
    const size = Math.ceil(bytes / LARGE_BYTES) * LARGE_BYTES;
    const index = this.spares.findLastIndex((spare: Buffer): boolean => spare.length === size);
    if (index < 0) return Buffer.allocUnsafeSlow(size);
    this.spareBytes -= size;
    return this.spares.splice(index, 1)[0]!;
  }

  /** Call this only once nothing reads the buffer any more. */
  giveBack(buffer: Buffer): void {
    if (buffer.length === 0 || buffer.length % LARGE_BYTES !== 0) return;
    this.spares.push(buffer);
    this.spareBytes += buffer.length;
    while (this.spareBytes > SPARE_BYTES_MAX) this.spareBytes -= this.spares.shift()!.length;
  }

  clear(): void {
    this.spares.length = 0;
    this.spareBytes = 0;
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
      const isOutsize = bytes > grown / 4 && bytes <= grown && grown === LARGE_BYTES;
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
