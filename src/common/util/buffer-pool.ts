/**
 * Large buffers that are used again, because every 60 MB of new ones costs a full garbage collection. A buffer comes back
 * only when each of its users has released it. So a user that does not know when it is done never releases, and the
 * buffer is then collected like any other.
 */
const POOLED_BYTES = { min: 64 * 1024, max: 2 * 1024 * 1024 };
const SPARE_BYTES_MAX = 12 * 1024 * 1024;

/** A count, and no object that leads back to its key, which only a full collection could free. */
const users: WeakMap<ArrayBufferLike, number> = new WeakMap();
/** By size, which is a power of two. */
const spares: Map<number, Buffer[]> = new Map();
let spareBytes = 0;

/** At least `bytes` long, and less than twice that. The caller is its first user. */
export function takeBuffer(bytes: number): Buffer {
  if (bytes < POOLED_BYTES.min || bytes > POOLED_BYTES.max) return Buffer.allocUnsafe(bytes);
  const size = 2 ** Math.ceil(Math.log2(bytes));
  const spare = spares.get(size)?.pop();
  if (spare) spareBytes -= size;
  const taken = spare ?? Buffer.allocUnsafeSlow(size);
  users.set(taken.buffer, 1);
  return taken;
}

/** Adds a user to the buffer that `view` lies in, if that is from the pool. It must still have one. */
export function retainBuffer({ buffer }: Uint8Array): void {
  const count = users.get(buffer);
  if (count !== undefined) users.set(buffer, count + 1);
}

/** Call it once for each take or retain, when that user has no more need of the bytes. */
export function releaseBuffer({ buffer }: Uint8Array): void {
  const count = users.get(buffer);
  if (count === undefined) return;
  users.set(buffer, count - 1);
  const size = buffer.byteLength;
  if (count !== 1 || spareBytes + size > SPARE_BYTES_MAX) return;
  spareBytes += size;
  if (!spares.has(size)) spares.set(size, []);
  spares.get(size)!.push(Buffer.from(buffer));
}
