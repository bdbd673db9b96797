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

interface Rebalance {
  readonly queuesBefore: number;
  readonly queues: number;
  readonly shards: readonly unknown[];
  readonly stayingKeys: number;
  readonly unmovedShards: readonly number[];
}

export function describeSpread({ queues, shards }: Rebalance): string {
  return `${counted(queues, "queue")} on ${counted(shards.length, "shard")}`;
}

export function describeRebalance(name: string, result: Rebalance, dryRun: boolean): string[] {
  const { queuesBefore, queues, stayingKeys, unmovedShards } = result;
  const verb = queues === queuesBefore ? "already use" : dryRun ? "would use" : "now use";
  const lines = [`The order keys of ${name} ${verb} ${describeSpread(result)}.`];
  if (stayingKeys > 0) lines.push(`Left in place, for a delayed or half message: ${counted(stayingKeys, "key")}.`);
  for (const shard of unmovedShards)
    lines.push(`Shard ${shard} kept all its keys: its delayed and half messages could not be read in time.`);
  if (!dryRun && queues > queuesBefore)
    lines.push("Each group finishes a key in its old queue before it starts the new one.");
  return lines;
}
