/** A direct transfer needs aligned memory, and WebAssembly's is the only kind that Node aligns. */
import { BLOCK_BYTES } from "./disk.js";

const WASM_PAGE_BYTES = 65_536;

declare const WebAssembly: { Memory: new (pages: { initial: number; maximum: number }) => { buffer: ArrayBuffer } };

const memories: WeakSet<ArrayBufferLike> = new WeakSet();

/** `bytes` is a whole number of blocks. Unused pages cost nothing. It may give none. */
export function makeAlignedBuffers(count: number, bytes: number): Buffer[] {
  try {
    const pages = Math.ceil((count * bytes) / WASM_PAGE_BYTES);
    const { buffer } = new WebAssembly.Memory({ initial: pages, maximum: pages });
    memories.add(buffer);
    return Array.from({ length: count }, (_: unknown, index: number) => Buffer.from(buffer, index * bytes, bytes));
  } catch {
    // As under --jitless, or a limit on virtual memory.
    return [];
  }
}

/** Whether it is whole blocks of such a buffer. */
export function isAligned({ buffer, byteOffset, length }: Uint8Array): boolean {
  return memories.has(buffer) && byteOffset % BLOCK_BYTES === 0 && length % BLOCK_BYTES === 0;
}
