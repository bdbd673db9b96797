/** The topics and groups that a caller may know of. As in Gantry's own lists, those are the ones that it may inspect. */
import type { Group } from "../../../../../gen/gantry/v1/group_pb.js";
import type { Request } from "../request.js";
import type { FrontContext } from "../service.js";

/** A client with a namespace in its requests sees only that namespace's. */
export function visibleTopics({ directory, access }: FrontContext, request: Request): string[] {
  // The namespace's prefix is what precedes any name in it. It is empty for a namespace that the server ignores.
  const prefix = request.groupOf("_").slice(0, -1);
  const isVisible = (topic: string): boolean =>
    topic.startsWith(prefix) && access.allows(request.principal, "inspect", { topic });
  return directory.topicNames().filter(isVisible);
}

export function visibleGroups({ directory, access }: FrontContext, { principal }: Request, topic: string): Group[] {
  const definition = directory.topic(topic);
  const groups = definition ? directory.groups(definition.id).map(({ settings }): Group => settings!) : [];
  return groups.filter(({ name }) => access.allows(principal, "inspect", { topic, group: name }));
}

/** A group of RocketMQ's is the group of that name on each topic. */
export function groupsNamed({ directory, access }: FrontContext, request: Request, clientName: string): Group[] {
  const name = request.groupOf(clientName);
  return directory.topicNames().flatMap((topic: string): Group[] => {
    const group = directory.group(directory.topic(topic)!.id, name);
    return group && access.allows(request.principal, "inspect", { topic, group: name }) ? [group.settings!] : [];
  });
}
