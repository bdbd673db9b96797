/**
 * Large buffers that are used again, because every 60 MB of new ones costs a full garbage collection. A buffer comes back
 * only when each of its users has released it. So a user that does not know when it is done never releases, and the
 * buffer is then collected like any other.
 */
const POOLED_BYTES = { min: 64 * 1024, max: 2 * 1024 * 1024 };
const SPARE_BYTES_MAX = 12 * 1024 * 1024;

interface Pooled {
  readonly bytes: Buffer;
  users: number;
}

const pooled: WeakMap<ArrayBufferLike, Pooled> = new WeakMap();
/** By size, which is a power of two. */
const spares: Map<number, Pooled[]> = new Map();
let spareBytes = 0;

/** At least `bytes` long, and less than twice that. The caller is its first user. */
export function takeBuffer(bytes: number): Buffer {
  if (bytes < POOLED_BYTES.min || bytes > POOLED_BYTES.max) return Buffer.allocUnsafe(bytes);
  const size = 2 ** Math.ceil(Math.log2(bytes));
  let taken = spares.get(size)?.pop();
  if (taken) spareBytes -= size;
  else pooled.set((taken = { bytes: Buffer.allocUnsafeSlow(size), users: 0 }).bytes.buffer, taken);
  taken.users = 1;
  return taken.bytes;
}

/** Adds a user to the buffer that `view` lies in, if that is from the pool. It must still have one. */
export function retainBuffer(view: Uint8Array): void {
  const known = pooled.get(view.buffer);
  if (known) known.users++;
}

/** Call it once for each take or retain, when that user has no more need of the bytes. */
export function releaseBuffer(view: Uint8Array): void {
  const known = pooled.get(view.buffer);
  if (!known || --known.users !== 0) return;
  const size = known.bytes.length;
  if (spareBytes + size > SPARE_BYTES_MAX) return;
  spareBytes += size;
  if (spares.get(size)?.push(known) === undefined) spares.set(size, [known]);
}
