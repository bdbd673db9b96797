/** Adds to a full disk's error which topics hold the space, and what keeps their messages. */
import type { ShardState } from "../../state/shard-state.js";
import type { TopicState } from "../../state/topics.js";
import type { Clock } from "../../../common/util/clock.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import { formatMebibytes } from "../../log/disk/storage-errors.js";

const NAMED_MAX = 3;
const FRESH_MS = 500;
const LOG_INTERVAL_MS = 60_000;
const HOUR_MS = 60 * 60 * 1000;

interface Holder {
  readonly topic: TopicState;
  bytes: number;
  /** How many messages each group has yet to settle. */
  readonly backlogs: Map<string, number>;
}

function holdersIn(states: readonly ShardState[], nowMs: number): Holder[] {
  const holders = new Map<string, Holder>();
  for (const { topics, groups } of states) {
    for (const topic of topics.byId.values()) {
      if (topic.bytes === 0) continue;
      const holder = holders.get(topic.id) ?? { topic, bytes: 0, backlogs: new Map<string, number>() };
      holders.set(topic.id, holder).get(topic.id)!.bytes += topic.bytes;
      for (const subscription of groups.subscriptionsOf(topic.id).filter((one) => !one.isIdle(nowMs))) {
        const { name } = subscription.group.settings;
        for (const { number, next, jumps } of topic.queues.values()) {
          const count = subscription.queue(number).unsettledBelow(next, jumps);
          if (count > 0) holder.backlogs.set(name, (holder.backlogs.get(name) ?? 0) + count);
        }
      }
    }
  }
  return [...holders.values()].sort((a, b) => b.bytes - a.bytes);
}

function describe({ topic, bytes, backlogs }: Holder): string {
  const retentionMs = Number(topic.definition.settings!.retentionMs ?? 0n);
  const period = retentionMs % HOUR_MS === 0 ? `${retentionMs / HOUR_MS}h` : `${retentionMs / 1000}s`;
  const keepers = [...backlogs]
    .sort((a, b) => b[1] - a[1])
    .slice(0, NAMED_MAX)
    .map(([group, count]): string => `group ${quote(group)} (${count} behind)`);
  keepers.push(retentionMs === 0 ? "its unlimited retention" : `its retention of ${period}`);
  return `Topic ${quote(topic.name)} holds ${formatMebibytes(bytes)}, kept by ${keepers.join(" and ")}.`;
}

export class SpaceHolders {
  private last: { error: GantryError; atMs: number } | undefined;
  private loggedAtMs: number = -Infinity;

  /** `states` are those of all the shards on the disk. */
  constructor(
    private readonly states: () => readonly ShardState[],
    private readonly clock: Clock,
  ) {}

  explain(shortage: GantryError): GantryError {
    const atMs = this.clock.monotonicMs();
    if (!this.last || atMs - this.last.atMs >= FRESH_MS) this.last = { error: this.explained(shortage), atMs };
    return this.last.error;
  }

  /** The error for an authenticated sender, who must not learn of other topics. The full explanation is logged. */
  conceal(shortage: GantryError, logger: Logger): GantryError {
    const atMs = this.clock.monotonicMs();
    if (atMs - this.loggedAtMs >= LOG_INTERVAL_MS) {
      this.loggedAtMs = atMs;
      logger.warn({ reason: this.explain(shortage).message }, "Refused sends for lack of disk space");
    }
    return new GantryError(shortage.code, "The broker's disk is full.", {
      hint: "Tell an operator: the broker's log names the topics that hold the space. Sends resume by themselves.",
      retryable: shortage.retryable,
    });
  }

  private explained({ code, reason, localReason, retryable }: GantryError): GantryError {
    const holders = holdersIn(this.states(), this.clock.wallMs());
    const others = holders.slice(NAMED_MAX);
    const sentences = [localReason ?? reason, ...holders.slice(0, NAMED_MAX).map(describe)];
    const otherBytes = others.reduce((sum, { bytes }) => sum + bytes, 0);
    if (others.length > 0) sentences.push(`The other topics hold ${formatMebibytes(otherBytes)}.`);
    if (holders.length === 0) sentences.push("No topic holds messages in its queues.");
    const remedies = holders.length > 0 ? ", shorten a retention, let groups catch up, or use gantry topic purge" : "";
    const hint = `Free some space${remedies}. Sends resume by themselves.`;
    return new GantryError(code, sentences.join(" "), { hint, retryable });
  }
}
