// What a change of settings would cost, worded for `confirm`. A change that costs nothing is made without asking.
import { formatDuration, formatSize } from "../../server/config/config-values.js";
import type { Admin, Group, GroupDescription, TopicSettings } from "../../client/index.js";
import { quote } from "../../common/model/errors.js";
import { describeGroupName } from "./groups/group-selection.js";
import { counted } from "../../common/util/count-text.js";

/** A message that a new age limit removes this soon counts as removed by the change. */
const SOON_MS = 3_600_000;

/** A limit of 0 is no limit. */
function tightens(limit: number | undefined, current: number | undefined): limit is number {
  return limit !== undefined && limit > 0 && (!current || limit < current);
}

export async function topicUpdateLosses(
  admin: Admin,
  name: string,
  { retentionMs, maxAgeMs, maxBytes, replication }: Omit<TopicSettings, "name">,
): Promise<string[]> {
  if (!retentionMs && !maxAgeMs && !maxBytes && replication !== "async") return [];
  const topic = await admin.describeTopic(name);
  const { queues } = topic.status;
  const losses: string[] = [];
  const removeOlder = async (ageMs: number, which: string): Promise<void> => {
    const kept = await admin.findOffsets({ topic: name, at: new Date(Math.max(0, Date.now() + SOON_MS - ageMs)) });
    let count = 0;
    for (const { queue, earliestOffset, messages } of queues)
      count += Math.min(messages, Math.max(0, (kept[queue] ?? 0) - earliestOffset));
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

export function groupUpdateLosses(group: GroupDescription, { tags, filter, maxIdleMs }: Partial<Group>): string[] {
  const losses: string[] = [];
  const dropsTags = !!tags?.length && (group.tags.length === 0 || group.tags.some((tag) => !tags.includes(tag)));
  const hasBacklog = group.status.queues.some((queue) => queue.oldestStoredAt !== undefined);
  if (hasBacklog && (dropsTags || (filter && filter !== group.filter)))
    losses.push(`make ${describeGroupName(group)} pass over its waiting messages that the new filter leaves out`);
  if (hasBacklog && tightens(maxIdleMs, group.maxIdleMs))
    losses.push(
      `let the unread messages of ${describeGroupName(group)} expire after ${formatDuration(maxIdleMs)} without members`,
    );
  return losses;
}
