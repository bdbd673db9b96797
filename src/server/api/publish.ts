/** Tells shards what the name server has stored. A shard that is down catches up when it reopens. */
import type { GroupDefinition, TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { Tombstone } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { GantryError } from "../../common/model/errors.js";
import type { GroupRef, ShardApi } from "../../common/model/shard-api.js";
import { shardsOf, tellEach } from "../../cluster/routing/shard-lookup.js";
import type { ApiContext } from "./context.js";
import { spreadMembers } from "./consumer/spread-members.js";

/** The name server has stored the change, so a shard's failure must not read as a refusal. */
function notConfirmed(caught: unknown): never {
  const error = GantryError.from(caught);
  if (!error.retryable) throw error;
  throw new GantryError(error.code, `The change is stored, but a shard has not logged it yet. ${error.reason}`, {
    hint: error.hint,
    retryable: true,
    outcomeUnknown: true,
    cause: error,
  });
}

/** `gained` lists the shards that are new to the topic. They also get its groups and their named members. */
export async function publishTopic(
  context: Pick<ApiContext, "shards" | "directory" | "clock">,
  topic: TopicDefinition,
  gained: readonly number[] = [],
): Promise<void> {
  const { shards, directory } = context;
  await tellEach(shards, shardsOf(topic), (shard: ShardApi): Promise<unknown> => {
    const groups = gained.includes(shard.id) ? directory.groups(topic.id) : [];
    return Promise.all([
      shard.defineTopic(topic),
      ...groups.map((group: GroupDefinition): Promise<void> => shard.defineGroup({ topic, group })),
    ]);
  }).catch(notConfirmed);
  await spreadMembers(context, topic, gained).catch(notConfirmed);
}

export async function publishGroup({ shards }: Pick<ApiContext, "shards">, ref: GroupRef): Promise<void> {
  await tellEach(shards, shardsOf(ref.topic), (shard: ShardApi) => shard.defineGroup(ref)).catch(notConfirmed);
}

/** Never fails: the tombstone has made the deletion final. */
export async function publishDrop(
  { shards, directory, logger }: Pick<ApiContext, "shards" | "directory" | "logger">,
  { id, topic, shards: shardIds }: Tombstone,
): Promise<void> {
  const drop = async (shardId: number): Promise<void> => {
    await tellEach(shards, [shardId], (shard: ShardApi) => (topic ? shard.dropTopic(id) : shard.dropGroup(id)));
    await directory.confirmDrop(id, shardId);
  };
  const warn = (err: unknown): void => logger.warn({ id, err }, "A shard will finish a deletion when it next opens");
  await Promise.all(shardIds.map((shardId: number): Promise<void> => drop(shardId).catch(warn)));
}
