import type { GroupDefinition, TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { Tombstone } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { type ErrorCode, GantryError } from "../../common/model/errors.js";
import type { GroupRef, ShardApi } from "../../common/model/shard-api.js";
import type { NameServer } from "../nameserver/name-server.js";
import type { HeldDefinitions } from "../../engine/shard/shard-replica.js";

export type Assignments = Pick<NameServer, "assignment" | "confirmDrop" | "deleteTopic" | "deleteGroup">;

function failedWith(caught: unknown, code: ErrorCode): boolean {
  return caught instanceof GantryError && caught.code === code;
}

/**
 * Has a shard log what the name server decided while it was not listening. Only a tombstone makes it drop anything. A
 * shard that has itself logged a drop knows better than metadata that still has the thing.
 */
export async function reconcile(shard: ShardApi, held: HeldDefinitions, nameServer: Assignments): Promise<void> {
  const { topics, groups, tombstones } = nameServer.assignment(shard.id);
  const versions = new Map<string, number>();
  for (const { id, version } of [...held.topics, ...held.groups]) versions.set(id, version);
  const isNewer = ({ id, version }: TopicDefinition | GroupDefinition): boolean => version > (versions.get(id) ?? 0);

  const drop = async ({ id, topic }: Tombstone): Promise<void> => {
    await (topic ? shard.dropTopic(id) : shard.dropGroup(id));
    await nameServer.confirmDrop(id, shard.id);
  };
  const defineTopic = (topic: TopicDefinition): Promise<unknown> =>
    shard.defineTopic(topic).catch((caught: unknown): Promise<unknown> => {
      if (!failedWith(caught, "TOPIC_NOT_FOUND")) throw caught;
      return nameServer.deleteTopic(topic.id);
    });
  const defineGroup = (ref: GroupRef): Promise<unknown> =>
    shard.defineGroup(ref).catch((caught: unknown): Promise<unknown> | undefined => {
      if (failedWith(caught, "TOPIC_NOT_FOUND")) return undefined;
      if (!failedWith(caught, "GROUP_NOT_FOUND")) throw caught;
      return nameServer.deleteGroup(ref.group);
    });

  await Promise.all(tombstones.map(drop));
  await Promise.all(topics.filter(isNewer).map(defineTopic));
  await Promise.all(groups.filter(({ group }: GroupRef): boolean => isNewer(group)).map(defineGroup));
}
