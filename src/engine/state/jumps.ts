import { JumpCause } from "../../../gen/gantry/v1/topic_pb.js";

/** Offsets that a queue skipped after a loss. Lost messages may have had some of them. No new message gets one. */
export interface Jump {
  readonly start: number;
  readonly end: number;
  readonly cause: JumpCause;
  readonly timeMs: number;
}

export interface Stretch {
  readonly start: number;
  readonly end: number;
  /** Absent where the offsets were given out. */
  readonly jump?: Jump;
}

/** Completes "The offsets jumped after …". */
export const JUMP_CAUSES: Readonly<Record<JumpCause, string>> = {
  [JumpCause.UNSPECIFIED]: "a loss",
  [JumpCause.DAMAGE]: "damage on disk",
  [JumpCause.FORCED_LEADER]: "a leader was forced",
  [JumpCause.REPAIR]: "a repair",
  [JumpCause.RESTORE]: "a backup was restored",
};

/** Cuts `[start, end)` at the edges of the jumps, which are in order. */
export function stretchesOf(jumps: readonly Jump[], start: number, end: number): Stretch[] {
  const stretches: Stretch[] = [];
  let at = start;
  for (const jump of jumps) {
    if (jump.end <= at || Math.max(jump.start, at) >= end) continue;
    if (jump.start > at) stretches.push({ start: at, end: jump.start });
    stretches.push({ start: Math.max(at, jump.start), end: Math.min(end, jump.end), jump });
    at = jump.end;
  }
  return at < end ? [...stretches, { start: at, end }] : stretches;
}

/** How many offsets of `[start, end)` were given to messages. */
export function messagesBetween(jumps: readonly Jump[], start: number, end: number): number {
  return stretchesOf(jumps, start, end).reduce((sum, one) => sum + (one.jump ? 0 : one.end - one.start), 0);
}
