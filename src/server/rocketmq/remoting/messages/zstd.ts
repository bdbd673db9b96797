/**
 * Reads one Zstandard frame, which Node 20 cannot. The decoder allocates the window that a frame announces, up to 2 GiB,
 * and shifts all of it for each block. So the blocks are counted first, and given a header with the window they need.
 */
import { Decompress } from "fzstd";

const MAGIC = Buffer.from([0x28, 0xb5, 0x2f, 0xfd]);
const SINGLE_SEGMENT = 0x20;
const DICTIONARY_MASK = 0x03;
const RUN_BLOCK = 1;
const BLOCK_BYTES_MAX = 128 * 1024;
/** The largest body takes 31 full ones. An encoder may split them. */
const BLOCKS_MAX = 256;
const WINDOW_LOG_MIN = 10;

function blocksOf(source: Buffer): { blocks: Buffer; count: number } {
  const descriptor = source[MAGIC.length] ?? DICTIONARY_MASK;
  if (!MAGIC.equals(source.subarray(0, MAGIC.length)) || descriptor & DICTIONARY_MASK) {
    throw new Error("Not a Zstandard frame that stands by itself");
  }
  const isSingle = (descriptor & SINGLE_SEGMENT) !== 0;
  const sizeBytes = descriptor >> 6 === 0 ? Number(isSingle) : 1 << (descriptor >> 6);
  const start = MAGIC.length + 1 + Number(!isSingle) + sizeBytes;
  for (let at = start, count = 1; count <= BLOCKS_MAX && at + 3 <= source.length; count++) {
    const head = source.readUIntLE(at, 3);
    if (head >> 3 > BLOCK_BYTES_MAX) break;
    at += 3 + (((head >> 1) & 3) === RUN_BLOCK ? 1 : head >> 3);
    if (head & 1 && at <= source.length) return { blocks: source.subarray(start, at), count };
  }
  throw new Error("A Zstandard frame is cut off, or has too many or too large blocks");
}

/** Throws a RangeError past `bytesMax`, as zlib does. */
export function unpackZstd(source: Buffer, bytesMax: number): Buffer {
  const { blocks, count } = blocksOf(source);
  const windowLog = Math.ceil(Math.log2(Math.min(bytesMax, count * BLOCK_BYTES_MAX)));
  const parts: Uint8Array[] = [];
  let bytes = 0;
  const decoder = new Decompress((part) => {
    bytes += part.length;
    if (bytes > bytesMax) throw new RangeError("A Zstandard frame expands past the limit");
    parts.push(part);
  });
  decoder.push(Buffer.concat([MAGIC, Buffer.from([0, (windowLog - WINDOW_LOG_MIN) << 3]), blocks]), true);
  return Buffer.concat(parts, bytes);
}
