/** Finds where two logs diverge, from the positions at which their epochs start. */
import type { EpochStart } from "../../engine/log/segments/epochs.js";

/** What is needed to compare a log with another. */
export interface History {
  readonly epochs: readonly EpochStart[];
  readonly end: number;
}

function endOfEpoch({ epochs, end }: History, index: number): number {
  return Math.min(epochs[index + 1]?.position ?? end, end);
}

/** The indexes of the newest epoch that both logs hold. */
function newestShared(a: History, b: History): [number, number] | undefined {
  const inB = new Map(b.epochs.map(({ epoch }, index) => [epoch, index]));
  const inA = a.epochs.findLastIndex(({ epoch }) => inB.has(epoch));
  return inA < 0 ? undefined : [inA, inB.get(a.epochs[inA]!.epoch)!];
}

export function lastEpochOf({ epochs }: History): number {
  return epochs.at(-1)?.epoch ?? 0;
}

/**
 * An epoch has one writer, so two logs are the same up to the nearer end of the newest epoch that they share. Damage that
 * hides the start of an epoch only makes this too early.
 */
export function sharedEnd(a: History, b: History): number {
  const shared = newestShared(a, b);
  return shared ? Math.min(endOfEpoch(a, shared[0]), endOfEpoch(b, shared[1])) : 0;
}

/** The other log has forgotten every epoch of this one, so nobody can tell where they diverge. */
export function isBeyondMemory(log: History, other: History): boolean {
  const oldest = other.epochs[0];
  return oldest !== undefined && oldest.position > 0 && oldest.epoch > lastEpochOf(log);
}
