import type { GroupDefinition, TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import {
  Admin,
  type CreateGroupRequest,
  type DeleteGroupRequest,
  type DeleteMemberRequest,
  type DescribeGroupRequest,
  type ListGroupsRequest,
  type QueueMove,
  type SeekGroupRequest,
  type UpdateGroupRequest,
} from "../../../../gen/gantry/v1/admin_pb.js";
import { type Finding, FindingSchema, type GroupFigures } from "../../../../gen/gantry/v1/diagnosis_pb.js";
import { type Group, GroupSchema, type GroupStatus } from "../../../../gen/gantry/v1/group_pb.js";
import type { Position } from "../../../../gen/gantry/v1/message_pb.js";
import { reclaimsIdleLimit } from "../../../engine/state/groups/idle-limit.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { checkName, groupNotFound, memberConnected } from "../../../common/model/names.js";
import { digestOf, mergeDigests } from "../../../common/model/reports/digests.js";
import type { ShardApi } from "../../../common/model/shard-api.js";
import { words } from "../../../common/model/wording.js";
import { invalidPageToken, itemBytes } from "../../../cluster/routing/merge-pages.js";
import { byQueue, mergeGroupStatus } from "../../../cluster/routing/merge-status.js";
import { askEach, shardsOf, writeEach } from "../../../cluster/routing/shard-lookup.js";
import type { Principal } from "../access/access.js";
import { checkPage, checkPosition, checkQueues, invalidField, queuesIn } from "../checks.js";
import type { ApiContext } from "../context.js";
import { groupFigures, groupFindings } from "../diagnosis/group-findings.js";
import { describeDifferences } from "./setting-rules.js";
import { ensureGroup } from "./ensure-group.js";
import { checkGroup, checkLimitsAllowed, groupDifferences, updatedGroup } from "./group-settings.js";
import { fillPage, namesFrom } from "./listing.js";
import { publishDrop, publishGroup } from "../publish.js";

/** The queues that a seek moves. Empty means all. */
function queuesToMove(topic: TopicDefinition, to: Position, asked: readonly number[]): number[] {
  const queues = checkQueues("queues", topic, asked);
  if (to.place.case !== "offsets") return queues;
  const named = checkQueues("to.offsets", topic, queuesIn(to));
  if (named.length === 0)
    throw invalidField("to.offsets", "it names no queue", "Give an offset for each queue to move.");
  const offsets = to.place.value.queues;
  const without = queues.find((queue: number): boolean => offsets[queue] === undefined);
  if (without !== undefined)
    throw invalidField("queues", `queue ${without} has no offset in to.offsets`, "Give it one.");
  return queues.length > 0 ? queues : named;
}

/** The Admin service's operations on groups. */
export class GroupApi {
  constructor(private readonly context: ApiContext) {}

  async createGroup(principal: Principal, request: CreateGroupRequest): Promise<{ group: Group; created: boolean }> {
    const asked = checkGroup(request.group);
    checkLimitsAllowed(this.context, asked);
    const { created, ...ref } = await ensureGroup(this.context, principal, asked, { firstUse: false });
    const reclaims = reclaimsIdleLimit(ref.group, asked);
    const settings = reclaims ? { ...ref.group.settings!, maxIdleMs: asked.maxIdleMs } : ref.group.settings!;
    const differences = groupDifferences(settings, asked);
    if (differences.length > 0) {
      const reason = words`Group ${quote(asked.name)} exists with other settings: ${describeDifferences(differences)}.`;
      const update = `gantry group update ${asked.name} --topic ${asked.topic}`;
      const canUpdate = differences.every(({ isAllowed }) => isAllowed);
      const remedy = canUpdate ? `change it with: ${update}` : "delete it first.";
      throw new GantryError("GROUP_EXISTS", reason, { hint: `Use it as it is, choose another name, or ${remedy}` });
    }
    const stored = reclaims ? await this.context.directory.updateGroup(ref.group, settings) : ref;
    if (!stored) return this.createGroup(principal, request);
    await publishGroup(this.context, stored);
    return { group: settings, created };
  }

  listGroups(principal: Principal, request: ListGroupsRequest): { groups: Group[]; nextPageToken: string } {
    const { resolver, directory } = this.context;
    const { size, token } = checkPage(request);
    const [firstTopic = "", firstGroup = ""] = token.split("/");
    if (token !== "" && firstGroup === "") throw invalidPageToken(token);
    const topics = request.topic === "" ? directory.topicNames() : [resolver.topic(request.topic).settings!.name];
    const all = this.groupsFrom(principal, topics, firstTopic, firstGroup);
    const { items, nextPageToken } = fillPage(GroupSchema, all, size, ({ topic, name }: Group) => `${topic}/${name}`);
    return { groups: items, nextPageToken };
  }

  async describeGroup(
    _: Principal,
    request: DescribeGroupRequest,
  ): Promise<{ group: Group; status: GroupStatus; figures: GroupFigures; findings: Finding[] }> {
    const { resolver, shards, clock } = this.context;
    const ref = resolver.group(request.topic, request.group);
    const parts = await askEach(shards, shardsOf(ref.topic), (shard: ShardApi) => shard.describeGroup(ref));
    const group = ref.group.settings!;
    const digest = mergeDigests(parts.map((part) => digestOf(ref.group.id, part)));
    const findings = groupFindings(group, digest, true, clock.wallMs());
    const otherBytes = findings.reduce(
      (sum, one) => sum + itemBytes(FindingSchema, one),
      itemBytes(GroupSchema, group),
    );
    return { group, findings, figures: groupFigures(digest), status: mergeGroupStatus(parts, otherBytes) };
  }

  async updateGroup(_: Principal, request: UpdateGroupRequest): Promise<{ group: Group }> {
    const { resolver, directory, logger } = this.context;
    const asked = checkGroup(request.group);
    checkLimitsAllowed(this.context, asked);
    for (;;) {
      const seen = resolver.group(asked.topic, asked.name).group;
      const ref = await directory.updateGroup(seen, updatedGroup(seen.settings!, asked, request.filterParts));
      if (!ref) continue;
      await publishGroup(this.context, ref);
      logger.info({ topic: asked.topic, group: asked.name, version: ref.group.version }, "Updated a group");
      return { group: ref.group.settings! };
    }
  }

  /** Every shard must agree to the seek before any of them makes it. */
  async seekGroup(_: Principal, request: SeekGroupRequest): Promise<{ moves: QueueMove[] }> {
    const { resolver, directory, shards, logger } = this.context;
    const to = checkPosition("to", request.to);
    for (;;) {
      const seen = resolver.group(request.topic, request.group);
      const queues = queuesToMove(seen.topic, to, request.queues);
      // Shards with nothing to move are asked too. Only the latest seek is stored, so each must log the previous one.
      const previews = await askEach(shards, shardsOf(seen.topic), (shard: ShardApi) =>
        shard.previewSeek(seen, to, queues),
      );
      const moves = previews.flat().sort(byQueue);
      if (request.dryRun) return { moves };
      const ref = await directory.updateGroup(seen.group, seen.group.settings!, { to, queues });
      if (!ref) continue;
      await publishGroup(this.context, ref);
      logger.info({ topic: request.topic, group: request.group, version: ref.group.version }, "Moved a group");
      return { moves };
    }
  }

  async deleteGroup(_: Principal, request: DeleteGroupRequest): Promise<Record<string, never>> {
    const { resolver, directory, logger } = this.context;
    const tombstone = await directory.deleteGroup(resolver.group(request.topic, request.group).group);
    if (!tombstone) throw groupNotFound(request.topic, request.group);
    logger.info({ topic: request.topic, group: request.group }, "Deleted a group");
    await publishDrop(this.context, tombstone);
    return {};
  }

  async deleteMember(_: Principal, request: DeleteMemberRequest): Promise<{ deleted: boolean }> {
    const { resolver, shards, logger } = this.context;
    const { topic, group, member } = request;
    checkName("member", member);
    const ref = resolver.group(topic, group);
    // A member that is connected to some shards must not lose its progress on the others.
    const parts = await askEach(shards, shardsOf(ref.topic), (shard: ShardApi) => shard.describeGroup(ref));
    if (parts.some(({ members }) => members.some(({ name, connected }) => connected && name === member)))
      throw memberConnected(member);
    const answers = await writeEach(shards, shardsOf(ref.topic), (shard: ShardApi) =>
      shard.administer(Admin.method.deleteMember, ref, request),
    );
    const deleted = answers.some((answer) => answer.deleted);
    if (deleted) logger.info({ topic, group, member }, "Deleted a member");
    return { deleted };
  }

  private *groupsFrom(
    principal: Principal,
    topics: readonly string[],
    firstTopic: string,
    firstGroup: string,
  ): Generator<Group> {
    const { access, directory } = this.context;
    for (const topic of namesFrom(topics, firstTopic)) {
      const { id } = directory.topic(topic)!;
      const names = directory.groups(id).map(({ settings }: GroupDefinition): string => settings!.name);
      for (const name of namesFrom(names.sort(), topic === firstTopic ? firstGroup : "")) {
        if (access.allows(principal, "inspect", { topic, group: name })) yield directory.group(id, name)!.settings!;
      }
    }
  }
}
