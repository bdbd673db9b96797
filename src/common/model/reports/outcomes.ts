/** The words for what an operator's action did or would do, which the command and the console share. */
import { counted } from "../../util/count-text.js";

type Count = number | bigint;

/** Why a retry or a skip did less than was asked. Empty if there is nothing to explain. */
export function explainLeftAlone(done: Count, running: Count = 0): string {
  if (running > 0) {
    const are = Number(running) === 1 ? "is" : "are";
    return ` ${counted(running, "message")} ${are} being tried right now, and ${are} left alone. Try again once that attempt has ended.`;
  }
  return done > 0 ? "" : " No such message waits for a retry or blocks a sequence.";
}

interface Move {
  readonly effect?: { replayed: Count; skipped: Count; unblocked: Count; approximate: boolean } | undefined;
}

/** Such as "replays 591 messages, skips none, and ends the block on 1 sequence". */
export function describeSeek(moves: readonly Move[]): string {
  if (moves.some(({ effect }) => !effect)) return "replays or skips an unknown number of messages";
  const total = (key: "replayed" | "skipped" | "unblocked"): number =>
    moves.reduce((sum, { effect }) => sum + Number(effect![key]), 0);
  const bound = moves.some(({ effect }) => effect!.approximate) ? "up to " : "";
  const amount = (count: number): string => (count === 0 ? "none" : bound + counted(count, "message"));
  const [replays, skips] = [`replays ${amount(total("replayed"))}`, `skips ${amount(total("skipped"))}`];
  if (total("unblocked") === 0) return `${replays} and ${skips}`;
  return `${replays}, ${skips}, and ends the block on ${counted(total("unblocked"), "sequence")}`;
}
