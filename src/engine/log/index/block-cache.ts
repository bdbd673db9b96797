import { blockLevel } from "./index-file-format.js";

/** 20 MiB of inner blocks lead to the leaves of 16 million entries, and tell which terms are not in them. */
const INNER_BLOCKS_MAX = 5120;
const LEAVES_MAX = 1024;

interface Entry {
  readonly block: Uint32Array;
  /** It was used since it last came up for eviction. Moving it to the map's end at each use would make garbage. */
  used: boolean;
}

/** Recently used blocks. Leaves have their own share, so that lookups of random keys keep the trees warm. */
export class BlockCache {
  private readonly inner: Map<number, Entry> = new Map();
  private readonly leaves: Map<number, Entry> = new Map();

  get(key: number): Uint32Array | undefined {
    const entry = this.inner.get(key) ?? this.leaves.get(key);
    if (entry) entry.used = true;
    return entry?.block;
  }

  set(key: number, block: Uint32Array): void {
    const isLeaf = blockLevel(block) === 0;
    const entries = isLeaf ? this.leaves : this.inner;
    if (entries.size >= (isLeaf ? LEAVES_MAX : INNER_BLOCKS_MAX)) evictOne(entries);
    entries.set(key, { block, used: false });
  }
}

function evictOne(entries: Map<number, Entry>): void {
  for (const [key, entry] of entries) {
    entries.delete(key);
    if (!entry.used) return;
    entry.used = false;
    entries.set(key, entry);
  }
}
