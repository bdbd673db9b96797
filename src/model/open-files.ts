import { readFileSync } from "node:fs";

function readLimit(): number {
  try {
    return Number(/^Max open files +(\d+)/m.exec(readFileSync("/proc/self/limits", "utf8"))?.[1] ?? Infinity);
  } catch {
    // Only Linux says.
    return Infinity;
  }
}

/** How many file descriptors each use may take. */
export interface DescriptorBudget {
  /** Of one port. */
  readonly connections: number;
  readonly newConnections: number;
  /** Files that are kept open for reading, by all shards together. */
  readonly cachedFiles: number;
}

let limit: number | undefined;

/** Shares out the process's limit on open files. What is left is for the logs' open segments, other nodes and Node. */
export function descriptorBudget(): DescriptorBudget {
  limit ??= readLimit();
  return {
    connections: Math.floor(limit / 3),
    newConnections: Math.floor(limit / 8),
    // An eighth of the limit, since a file that is also read past the page cache takes two.
    cachedFiles: Math.floor(limit / 16),
  };
}
