/** What a change of settings would cost. Each loss ends the sentence "This would …". */
import { counted } from "../../util/count-text.js";
import { quote } from "../errors.js";
import { formatDuration, formatSize } from "../quantities.js";

export interface TopicLimits {
  readonly retentionMs?: number | undefined;
  readonly maxAgeMs?: number | undefined;
  readonly maxBytes?: number | undefined;
  readonly replication?: string | undefined;
}

type QueueContents = Readonly<Record<"queue" | "shard" | "earliestOffset" | "messages" | "bytes", number>>;

/** How to ask about the topic. It is asked only if the change could cost something. */
export interface TopicSource {
  describe(): Promise<TopicLimits & { name: string; status: { queues: readonly QueueContents[] } }>;
  /** By queue, the offset of the first message stored at or after the time. */
  offsetsAt(timeMs: number): Promise<Readonly<Record<number, number | bigint>>>;
}

export interface GroupLimits {
  readonly tags?: readonly string[] | undefined;
  readonly filter?: string | undefined;
  readonly maxIdleMs?: number | undefined;
}

/** A message that a new age limit removes this soon counts as removed by the change. */
const SOON_MS = 3_600_000;

/** A limit of 0 is no limit. */
function tightens(limit: number | undefined, current: number | undefined): limit is number {
  return limit !== undefined && limit > 0 && (!current || limit < current);
}

export async function topicLosses(
  { retentionMs, maxAgeMs, maxBytes, replication }: TopicLimits,
  source: TopicSource,
): Promise<string[]> {
  if (!retentionMs && !maxAgeMs && !maxBytes && replication !== "async") return [];
  const topic = await source.describe();
  const { name } = topic;
  const { queues } = topic.status;
  const losses: string[] = [];
  const removeOlder = async (ageMs: number, which: string): Promise<void> => {
    const kept = await source.offsetsAt(Math.max(0, Date.now() + SOON_MS - ageMs));
    let count = 0;
    for (const { queue, earliestOffset, messages } of queues)
      count += Math.min(messages, Math.max(0, Number(kept[queue] ?? 0) - earliestOffset));
    if (count > 0) losses.push(`remove ${counted(count, "message")} of topic ${quote(name)} within an hour, ${which}`);
  };
  if (tightens(maxAgeMs, topic.maxAgeMs)) await removeOlder(maxAgeMs, "even if unread");
  if (tightens(retentionMs, topic.retentionMs)) await removeOlder(retentionMs, "unless a group still needs them");
  if (tightens(maxBytes, topic.maxBytes)) {
    // Each shard keeps to its queues' share of the limit.
    const excess = new Map<number, number>();
    for (const { shard, bytes } of queues)
      excess.set(shard, (excess.get(shard) ?? 0) + bytes - maxBytes / queues.length);
    const bytes = Math.ceil([...excess.values()].reduce((sum, over) => sum + Math.max(0, over), 0));
    if (bytes > 0) losses.push(`remove the oldest ${formatSize(bytes)} of topic ${quote(name)}, even if unread`);
  }
  if (replication === "async" && topic.replication !== "async")
    losses.push(`let a failover lose confirmed sends to topic ${quote(name)}`);
  return losses;
}

export function groupLosses(
  group: GroupLimits & { name: string; topic: string; tags: readonly string[]; hasBacklog: boolean },
  { tags, filter, maxIdleMs }: GroupLimits,
): string[] {
  const losses: string[] = [];
  const dropsTags = !!tags?.length && (group.tags.length === 0 || group.tags.some((tag) => !tags.includes(tag)));
  const { name, topic, hasBacklog } = group;
  if (hasBacklog && (dropsTags || (filter && filter !== group.filter)))
    losses.push(`make group ${name} of ${topic} pass over its waiting messages that the new filter leaves out`);
  if (hasBacklog && tightens(maxIdleMs, group.maxIdleMs))
    losses.push(
      `let the unread messages of group ${name} of ${topic} expire after ${formatDuration(maxIdleMs)} without members`,
    );
  return losses;
}
