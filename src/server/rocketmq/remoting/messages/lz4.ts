/**
 * Reads one LZ4 frame, little-endian: magic, flags, block size, optional content size, a checksum byte, and then blocks,
 * each an u32 size (top bit: stored as it is) and its bytes, until a size of 0. Checksums are not verified.
 *
 * The libraries that run without a compiler cannot bound what a frame expands to.
 */

const MAGIC = 0x184d2204;
const FLAG = { dictionary: 0x01, contentSize: 0x08, blockChecksums: 0x10 } as const;
const STORED_BLOCK = 0x80000000;
const MATCH_BYTES_MIN = 4;
const LONG_LENGTH = 15;

class Lz4Reader {
  private at: number = 0;
  private size: number = 0;

  constructor(
    private readonly source: Buffer,
    private readonly target: Buffer,
  ) {}

  /** Returns the size of the content. */
  frame(): number {
    const flags = this.uint(4) === MAGIC ? this.uint(1) : FLAG.dictionary;
    if (flags & FLAG.dictionary) throw new Error("Not an LZ4 frame that stands by itself");
    this.take(flags & FLAG.contentSize ? 10 : 2);
    for (let head = this.uint(4); head !== 0; head = this.uint(4)) {
      if (head >= STORED_BLOCK) this.literals(head - STORED_BLOCK);
      else this.block(this.at + head);
      if (flags & FLAG.blockChecksums) this.take(4);
    }
    return this.size;
  }

  private block(end: number): void {
    const { target } = this;
    for (;;) {
      const token = this.uint(1);
      this.literals(this.length(token >> 4));
      if (this.at === end) return;
      const distance = this.uint(2);
      const count = this.length(token & LONG_LENGTH) + MATCH_BYTES_MIN;
      if (distance === 0 || distance > this.size || this.at >= end) throw new Error("An LZ4 match is out of place");
      // Byte by byte, because a match may overlap what it writes.
      for (let to = this.grow(count); to < this.size; to++) target[to] = target[to - distance]!;
    }
  }

  private length(nibble: number): number {
    let length = nibble;
    for (let more = nibble === LONG_LENGTH ? 255 : 0; more === 255; length += more) more = this.uint(1);
    return length;
  }

  private literals(count: number): void {
    const start = this.take(count);
    if (count > 0) this.source.copy(this.target, this.grow(count), start, this.at);
  }

  private uint(bytes: number): number {
    return this.source.readUIntLE(this.take(bytes), bytes);
  }

  private take(count: number): number {
    if (count > this.source.length - this.at) throw new Error("An LZ4 frame is cut off");
    return (this.at += count) - count;
  }

  private grow(count: number): number {
    if (count > this.target.length - this.size) throw new RangeError("An LZ4 frame expands past the limit");
    return (this.size += count) - count;
  }
}

/** Throws a RangeError past `bytesMax`, as zlib does. */
export function unpackLz4(source: Buffer, bytesMax: number): Buffer {
  // No byte of a block stands for more than 255.
  const target = Buffer.allocUnsafe(Math.min(bytesMax, 255 * source.length));
  return target.subarray(0, new Lz4Reader(source, target).frame());
}
