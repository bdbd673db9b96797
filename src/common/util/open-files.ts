import { readFileSync } from "node:fs";

function readLimit(): number {
  try {
    return Number(/^Max open files +(\d+)/m.exec(readFileSync("/proc/self/limits", "utf8"))?.[1] ?? Infinity);
  } catch {
    // Only Linux has this file.
    return Infinity;
  }
}

/** The share of the limit on open files that each use may take. The rest is for open segments, other nodes and Node. */
const SHARES = {
  grpcConnections: 1 / 3,
  grpcNewConnections: 1 / 8,
  rocketmqConnections: 1 / 6,
  rocketmqNewConnections: 1 / 32,
  remotingConnections: 1 / 12,
  remotingNewConnections: 1 / 64,
  httpConnections: 1 / 32,
  httpNewConnections: 1 / 32,
  /** By all shards together. A file that is also read past the page cache takes a second descriptor beside this. */
  cachedFiles: 1 / 16,
} as const;

/** However low the limit is, each use needs a few. */
const DESCRIPTORS_MIN = 4;

let limit: number | undefined;

/** How many of the process's file descriptors a use may take, if it would like to have `wanted`. */
export function descriptorsFor(use: keyof typeof SHARES, wanted: number): number {
  limit ??= readLimit();
  return Math.min(wanted, Math.max(DESCRIPTORS_MIN, Math.floor(limit * SHARES[use])));
}
