// What a change of settings would cost, worded for `confirm`. A change that costs nothing is made without asking.
import type { Admin, Group, GroupDescription, TopicSettings } from "../../client/index.js";
import { groupLosses, topicLosses } from "../../common/model/reports/update-losses.js";

export async function topicUpdateLosses(
  admin: Admin,
  name: string,
  change: Omit<TopicSettings, "name">,
): Promise<string[]> {
  return topicLosses(change, {
    describe: () => admin.describeTopic(name),
    offsetsAt: (timeMs) => admin.findOffsets({ topic: name, at: new Date(timeMs) }),
  });
}

export function groupUpdateLosses(group: GroupDescription, change: Partial<Group>): string[] {
  const hasBacklog = group.status.queues.some((queue) => queue.oldestStoredAt !== undefined);
  return groupLosses({ ...group, hasBacklog }, change);
}
