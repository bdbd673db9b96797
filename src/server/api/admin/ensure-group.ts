import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { Admin } from "../../../../gen/gantry/v1/admin_pb.js";
import type { Group } from "../../../../gen/gantry/v1/group_pb.js";
import type { Position } from "../../../../gen/gantry/v1/message_pb.js";
import { GantryError } from "../../../common/model/errors.js";
import type { GroupRef, ShardApi } from "../../../common/model/shard-api.js";
import { askEach, shardsOf } from "../../../cluster/routing/shard-lookup.js";
import type { Principal } from "../access/access.js";
import { checkQueues, queuesIn } from "../checks.js";
import type { ApiContext } from "../context.js";
import { newGroup } from "./group-settings.js";

async function checkStart({ shards }: ApiContext, topic: TopicDefinition, from: Position | undefined): Promise<void> {
  if (from?.place.case !== "offsets") return;
  const offsets = from.place.value.queues;
  const queues = checkQueues("start.offsets", topic, queuesIn(from));
  const statuses = await askEach(shards, shardsOf(topic, queues), (shard: ShardApi) => shard.describeTopic(topic));
  for (const { queue, earliestOffset, nextOffset } of statuses.flatMap((status) => status.queues)) {
    const offset = offsets[queue];
    if (offset === undefined || (offset >= earliestOffset && offset <= nextOffset)) continue;
    throw new GantryError("OFFSET_OUT_OF_RANGE", `start.offsets: queue ${queue} does not hold offset ${offset}.`, {
      hint: `Start at an offset from ${earliestOffset} to ${nextOffset}.`,
    });
  }
}

/** Returns the existing group of that name, or creates one with the settings asked for. The caller tells the shards. */
export async function ensureGroup(
  context: ApiContext,
  principal: Principal,
  asked: Group,
  { firstUse = true }: { firstUse?: boolean } = {},
): Promise<GroupRef & { created: boolean }> {
  const { resolver, directory, logger } = context;
  const known = directory.topic(asked.topic);
  const group = known && directory.group(known.id, asked.name);
  if (group) return { topic: known, group, created: false };
  const settings = newGroup(asked);
  const topic = await resolver.topicForUse(principal, asked.topic);
  await checkStart(context, topic, asked.start);
  const result = await directory.createGroup(topic.id, settings);
  if (result.created)
    logger.info({ topic: asked.topic, group: asked.name, principal: principal.name }, "Created a group");
  if (result.created && firstUse)
    resolver.audit.logFirstUse(Admin.method.createGroup, principal, {
      group: { topic: asked.topic, name: asked.name },
    });
  return result;
}
