import { blockLevel } from "./run-format.js";

/** 20 MiB of inner blocks lead to the leaves of 16 million entries, and tell which terms are not in them. */
const INNER_BLOCKS_MAX = 5120;
const LEAVES_MAX = 1024;

/** The most recently used blocks. Leaves have their own share, so that lookups of random keys keep the trees warm. */
export class BlockCache {
  private readonly inner: Map<number, Uint32Array> = new Map();
  private readonly leaves: Map<number, Uint32Array> = new Map();

  get(key: number): Uint32Array | undefined {
    const block = this.inner.get(key) ?? this.leaves.get(key);
    if (block) this.set(key, block);
    return block;
  }

  set(key: number, block: Uint32Array): void {
    const isLeaf = blockLevel(block) === 0;
    const blocks = isLeaf ? this.leaves : this.inner;
    blocks.delete(key);
    blocks.set(key, block);
    if (blocks.size > (isLeaf ? LEAVES_MAX : INNER_BLOCKS_MAX)) blocks.delete(blocks.keys().next().value!);
  }
}
