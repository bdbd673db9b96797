/** Shards log every definition that they act on, so metadata that is lost or old can be rebuilt from them. */
import type { GroupDefinition, TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { Logger } from "../../../common/util/logger.js";
import type { HeldDefinitions } from "../../../engine/shard/shard-engine.js";
import type { Catalog } from "../store/catalog.js";
import type { Decision, Metadata } from "../metadata/metadata.js";

type Definition = TopicDefinition | GroupDefinition;

function newestById<Kind extends Definition>(definitions: readonly Kind[]): Map<string, Kind> {
  const newest = new Map<string, Kind>();
  for (const definition of definitions) {
    if (definition.version > (newest.get(definition.id)?.version ?? 0)) newest.set(definition.id, definition);
  }
  return newest;
}

/**
 * What to write for a definition that shards hold. `known` is the stored one with its id, and `namesake` the stored one
 * with its name. A namesake that no shard holds has no messages, and is replaced. If shards hold both, this one is kept
 * under a new name.
 */
function adopt<Kind extends Definition>(
  held: Kind,
  known: Kind | undefined,
  namesake: Kind | undefined,
  heldIds: ReadonlyMap<string, Kind>,
): Decision<Kind | undefined> {
  if (known && known.version >= held.version) return { result: undefined };
  let adopted = held;
  if (namesake && namesake.id !== held.id && heldIds.has(namesake.id)) {
    const suffix = `.recovered-${held.id}`;
    const name = held.settings!.name.slice(0, LIMITS.nameCharacters - suffix.length) + suffix;
    adopted = { ...held, version: held.version + 1, settings: { ...held.settings, name } };
  }
  return { result: adopted, remove: known ? [known] : [], put: [adopted] };
}

/** `held` must come from every shard. Nothing that a shard holds is ever given up here. */
export async function restoreDefinitions(metadata: Metadata, held: HeldDefinitions, logger: Logger): Promise<void> {
  let restored = 0;
  const note = (before: Definition, after: Definition | undefined): void => {
    if (after) restored++;
    if (!after || after.settings!.name === before.settings!.name) return;
    logger.warn(
      { name: before.settings!.name, keptAs: after.settings!.name },
      "The shards hold two topics or groups of one name; one is kept under a new name",
    );
  };

  const topics = newestById(held.topics);
  for (const topic of topics.values()) {
    const adopted = await metadata.change((catalog: Catalog): Decision<TopicDefinition | undefined> => {
      if (catalog.tombstones.has(topic.id)) return { result: undefined };
      return adopt(topic, catalog.topicsById.get(topic.id), catalog.topics.get(topic.settings!.name), topics);
    });
    note(topic, adopted);
  }

  const groups = newestById(held.groups);
  const knownGroups = newestById(
    [...metadata.catalog.groups.keys()].flatMap((id: string) => metadata.catalog.groupsOf(id)),
  );
  for (const group of groups.values()) {
    const adopted = await metadata.change((catalog: Catalog): Decision<GroupDefinition | undefined> => {
      const topic = catalog.topicsById.get(group.topicId);
      if (!topic || catalog.tombstones.has(group.id)) return { result: undefined };
      const namesake = catalog.groups.get(topic.id)?.get(group.settings!.name);
      const settings = { ...group.settings!, topic: topic.settings!.name };
      return adopt({ ...group, settings }, knownGroups.get(group.id), namesake, groups);
    });
    note(group, adopted);
  }
  if (restored > 0) logger.warn({ restored }, "The metadata was behind the shards; topics and groups were restored");
}
