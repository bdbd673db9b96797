/** How far offsets and epochs jump when an operator accepts that the end of a log is gone, and nobody knows how much. */
import { join } from "node:path";
import { JumpCause } from "../../../gen/gantry/v1/topic_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { type FileFormat, readCheckedFile, writeCheckedFile } from "../log/disk/checked-file.js";
import type { Disk } from "../log/disk/disk.js";
import { RANK_MAX } from "../log/log-store.js";

/** Faster than any queue can take messages. */
const OFFSETS_PER_MS = 1000;
/** Faster than any queue averages over its life. At this pace the offsets last until 2057. */
const LIFELONG_OFFSETS_PER_MS = 250;
/** The most of the remaining offsets that one jump may use. */
const SHARE_MAX = 7 / 8;
/** For clocks that disagree. */
const SPARE_OFFSETS = 1e9;
/** No log was written before this time. */
const ORIGIN_MS = Date.UTC(2026, 0, 1);
/** Epochs have 32 bits, and a clock that is far ahead must not use them up. */
const CLOCK_EPOCH_MAX = 2 ** 31;

const LOSS_FILE = "loss";
const LOSS_FORMAT: FileFormat = { kind: "accepted-loss", version: 1 };

/**
 * How many offsets a queue skips, if it was at `next` at `knownAtMs`. The distance grows with time, so a backup that is
 * restored twice also passes what was given out after the first time. An eighth of the offsets left always remains.
 */
export function jumpDistance(next: number, knownAtMs: number, nowMs: number): number {
  const since = (timeMs: number, perMs: number): number => SPARE_OFFSETS + Math.max(0, nowMs - timeMs) * perMs;
  // No jump ends above where an empty log's would, so that a later one from an empty log passes them all.
  const room = since(ORIGIN_MS, LIFELONG_OFFSETS_PER_MS) - next;
  const distance = Math.min(since(Math.max(knownAtMs, ORIGIN_MS), OFFSETS_PER_MS), room > 0 ? room : Infinity);
  return Math.floor(Math.min(distance, (RANK_MAX - next) * SHARE_MAX));
}

/**
 * How far a queue at `next` is from the first offset above the name server's `ceiling`. That holds without a clock. Time
 * only adds to it, for a name server that was itself restored twice from one backup.
 */
export function distancePastCeiling(next: number, ceiling: number, knownAtMs: number, nowMs: number): number {
  const byTime = knownAtMs > 0 ? Math.max(0, nowMs - knownAtMs) * LIFELONG_OFFSETS_PER_MS : 0;
  return Math.floor(ceiling - next + Math.min(byTime, (RANK_MAX - ceiling) * (1 - SHARE_MAX)));
}

/** Message ids hold the epoch, and the name server may have forgotten epochs too. A shard takes less than one a second. */
export function epochPastLost(lastKnown: number, nowMs: number): number {
  return Math.max(lastKnown + 1, Math.min(Math.floor((nowMs - ORIGIN_MS) / 1000), CLOCK_EPOCH_MAX));
}

/** Makes the shard in this directory jump when it next leads. */
export function markLoss(disk: Disk, directory: string, cause: JumpCause): Promise<void> {
  return writeCheckedFile(disk, join(directory, LOSS_FILE), LOSS_FORMAT, Uint8Array.of(cause));
}

/** A damaged mark still counts. */
export async function markedLoss(disk: Disk, directory: string): Promise<JumpCause | undefined> {
  try {
    const payload = await readCheckedFile(disk, join(directory, LOSS_FILE), LOSS_FORMAT);
    return payload && (payload[0]! in JumpCause ? payload[0]! : JumpCause.UNSPECIFIED);
  } catch (caught) {
    if (GantryError.from(caught).code === "DATA_DAMAGED") return JumpCause.UNSPECIFIED;
    throw caught;
  }
}

export async function unmarkLoss(disk: Disk, directory: string): Promise<void> {
  await disk.remove(join(directory, LOSS_FILE));
  await disk.syncDirectory(directory);
}
