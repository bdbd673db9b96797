import { GantryError } from "../../common/model/errors.js";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Admin, FilterParts, type FindMessagesRequestSchema } from "../../../gen/gantry/v1/admin_pb.js";
import { LIMITS } from "../../common/model/limits.js";
import * as map from "./admin-mapping.js";
import {
  checkFields,
  date,
  flag,
  invalid,
  named,
  oneOrMore,
  type Rules,
  text,
  uint32,
  uint64,
  integer,
} from "../../common/model/check.js";
import { commonestErrors, type ErrorTally } from "../../common/model/reports/error-counts.js";
import { diagnosisFromProto, groupSummaryFromProto, topicSummaryFromProto } from "./diagnosis-mapping.js";
import { ClusterAdminClient } from "./cluster-admin.js";
import { pages } from "./pages.js";
import {
  offsetsFromProto,
  position,
  positionOrOffset,
  positionToProto,
  queueList,
  withQueue,
} from "../reader/positions.js";
import { endTransaction } from "../producer/transactions.js";
import type * as sdk from "../types.js";

const { method } = Admin;
const topicName = named("topic");
const pageSize = integer(1, LIMITS.pageSize);

const FIND_RULES: Rules<sdk.FindQuery> = {
  topic: topicName,
  id: text,
  lookupKey: text,
  orderKey: text,
  queue: uint32,
  offset: uint64,
  delayed: flag,
  since: date,
  until: date,
  search: text,
  pageSize,
};

function damageError(hidden: string): GantryError {
  return new GantryError("DATA_DAMAGED", `Damage on disk hides ${hidden}. All the intact ones were found.`, {
    hint: "To list the damage, run: gantry verify",
  });
}

function findBy(query: sdk.FindQuery): MessageInitShape<typeof FindMessagesRequestSchema>["by"] {
  const { id, lookupKey, orderKey, queue, offset } = query;
  const isAllDelayed = query.delayed && lookupKey === undefined;
  const given = [id, lookupKey, orderKey, offset, isAllDelayed || undefined].filter(
    (value: unknown): boolean => value !== undefined,
  );
  if (given.length !== 1 || (queue === undefined) !== (offset === undefined)) {
    throw invalid(
      "A lookup needs exactly one thing to look for.",
      "Give id, lookupKey, orderKey, delayed, or queue with offset.",
    );
  }
  if (isAllDelayed) return { case: "delayed", value: true };
  if (id !== undefined) return { case: "id", value: id };
  if (lookupKey !== undefined) return { case: "lookupKey", value: lookupKey };
  if (orderKey !== undefined) return { case: "orderKey", value: orderKey };
  return { case: "at", value: { queue, offset: BigInt(offset!) } };
}

function checkedTopic(topic: sdk.TopicSettings): ReturnType<typeof map.topicToProto> {
  checkFields("the topic's settings", topic, map.TOPIC_RULES, ["name"]);
  return map.topicToProto(topic);
}

function checkedGroup(group: sdk.GroupSettings): ReturnType<typeof map.groupToProto> {
  checkFields("the group's settings", group, map.GROUP_RULES, ["name", "topic"]);
  if (group.backoffMs?.length === 0) throw invalid("backoffMs is an empty array.", "Use [0] to retry at once.");
  return map.groupToProto(group);
}

function filterPartsOf({ tags, filter }: sdk.GroupSettings): FilterParts {
  if (tags === undefined) return filter === undefined ? FilterParts.UNSPECIFIED : FilterParts.SQL;
  return filter === undefined ? FilterParts.TAGS : FilterParts.BOTH;
}

function checkedGroupName(group: sdk.GroupName): { topic: string; group: string } {
  // A caller may pass a group as a listing returned it, with all its settings.
  checkFields("the group", group, map.GROUP_RULES, ["name", "topic"]);
  return { topic: group.topic, group: group.name };
}

function checkedSelection(selection: sdk.Selection): ReturnType<typeof map.selectionToProto> {
  checkFields("the selection", selection, map.SELECTION_RULES, ["topic", "group"]);
  return map.selectionToProto(selection);
}

export class GantryAdmin extends ClusterAdminClient implements sdk.Admin {
  async diagnose(options?: sdk.CallOptions): Promise<sdk.Diagnosis> {
    return diagnosisFromProto(await this.connection.call(method.diagnose, { pageSize: LIMITS.pageSize }, options));
  }

  async *listTopicSummaries(
    query: { search?: string } & sdk.Paged = {},
    options?: sdk.CallOptions,
  ): AsyncIterable<sdk.TopicSummary> {
    checkFields("the query", query, { search: text, pageSize });
    const listing = pages(this.connection, method.listTopicSummaries, query, options);
    for await (const page of listing) yield* page.topics.map(topicSummaryFromProto);
  }

  async *listGroupSummaries(
    query: { topic?: string; search?: string } & sdk.Paged = {},
    options?: sdk.CallOptions,
  ): AsyncIterable<sdk.GroupSummary> {
    checkFields("the query", query, { topic: topicName, search: text, pageSize });
    const listing = pages(this.connection, method.listGroupSummaries, query, options);
    for await (const page of listing) yield* page.groups.map(groupSummaryFromProto);
  }

  async createTopic(topic: sdk.TopicSettings, options?: sdk.CallOptions): Promise<sdk.Topic & { created: boolean }> {
    const reply = await this.connection.call(method.createTopic, { topic: checkedTopic(topic) }, options);
    return { ...map.topicFromProto(reply.topic!), created: reply.created };
  }

  async listTopics(options?: sdk.CallOptions): Promise<sdk.Topic[]> {
    const topics: sdk.Topic[] = [];
    const listing = pages(this.connection, method.listTopics, { pageSize: LIMITS.pageSize }, options);
    for await (const page of listing) topics.push(...page.topics.map(map.topicFromProto));
    return topics;
  }

  async describeTopic(name: string, options?: sdk.CallOptions): Promise<sdk.TopicDescription> {
    topicName(name, "The topic's name");
    const { topic, status } = await this.connection.call(method.describeTopic, { topic: name }, options);
    return { ...map.topicFromProto(topic!), status: map.topicStatusFromProto(status!) };
  }

  async updateTopic(topic: sdk.TopicSettings, options?: sdk.CallOptions): Promise<sdk.Topic> {
    const reply = await this.connection.call(method.updateTopic, { topic: checkedTopic(topic) }, options);
    return map.topicFromProto(reply.topic!);
  }

  async rebalanceTopic(request: sdk.RebalanceRequest, options?: sdk.CallOptions): Promise<sdk.Rebalance> {
    checkFields("the rebalance", request, { name: topicName, queues: uint32, dryRun: flag }, ["name"]);
    const { name: topic, dryRun } = request;
    const reply = await this.connection.call(method.rebalanceTopic, { topic, queues: request.queues, dryRun }, options);
    const shards = reply.shards.map(({ shard, queuesBefore, queues }) => ({ shard, queuesBefore, queues }));
    const { queuesBefore, queues, stayingKeys, unmovedShards } = reply;
    return { queuesBefore, queues, shards, stayingKeys, unmovedShards };
  }

  async purgeTopic(name: string, options?: sdk.CallOptions): Promise<{ purged: number }> {
    topicName(name, "The topic's name");
    return { purged: Number((await this.connection.call(method.purgeTopic, { topic: name }, options)).purged) };
  }

  async deleteTopic(name: string, options?: sdk.CallOptions): Promise<void> {
    topicName(name, "The topic's name");
    await this.connection.call(method.deleteTopic, { topic: name }, options);
  }

  async createGroup(group: sdk.GroupSettings, options?: sdk.CallOptions): Promise<sdk.Group & { created: boolean }> {
    const reply = await this.connection.call(method.createGroup, { group: checkedGroup(group) }, options);
    return { ...map.groupFromProto(reply.group!), created: reply.created };
  }

  async listGroups(query: { topic?: string } = {}, options?: sdk.CallOptions): Promise<sdk.Group[]> {
    checkFields("the query", query, { topic: topicName });
    const groups: sdk.Group[] = [];
    const listing = pages(this.connection, method.listGroups, { topic: query.topic }, options);
    for await (const page of listing) groups.push(...page.groups.map(map.groupFromProto));
    return groups;
  }

  async describeGroup(group: sdk.GroupName, options?: sdk.CallOptions): Promise<sdk.GroupDescription> {
    const reply = await this.connection.call(method.describeGroup, checkedGroupName(group), options);
    return { ...groupSummaryFromProto(reply), status: map.groupStatusFromProto(reply.status!) };
  }

  async updateGroup(group: sdk.GroupSettings, options?: sdk.CallOptions): Promise<sdk.Group> {
    const request = { group: checkedGroup(group), filterParts: filterPartsOf(group) };
    const reply = await this.connection.call(method.updateGroup, request, options);
    return map.groupFromProto(reply.group!);
  }

  async pauseGroup(group: sdk.GroupName, options?: sdk.CallOptions): Promise<sdk.Group> {
    return this.updateGroup({ topic: checkedGroupName(group).topic, name: group.name, paused: true }, options);
  }

  async resumeGroup(group: sdk.GroupName, options?: sdk.CallOptions): Promise<sdk.Group> {
    return this.updateGroup({ topic: checkedGroupName(group).topic, name: group.name, paused: false }, options);
  }

  async seekGroup(request: sdk.SeekRequest, options?: sdk.CallOptions): Promise<sdk.QueueMove[]> {
    const rules = { ...map.GROUP_NAME_RULES, to: positionOrOffset, queue: oneOrMore(uint32), dryRun: flag };
    checkFields("the seek", request, rules, ["name", "topic", "to"]);
    const { topic, name: group, dryRun } = request;
    const queues = queueList(request.queue);
    const seek = { topic, group, queues, dryRun, to: positionToProto(withQueue(request.to, queues, "to")) };
    const { moves } = await this.connection.call(method.seekGroup, seek, options);
    return moves.map(map.moveFromProto);
  }

  async deleteGroup(group: sdk.GroupName, options?: sdk.CallOptions): Promise<void> {
    await this.connection.call(method.deleteGroup, checkedGroupName(group), options);
  }

  async deleteMember(
    asked: sdk.GroupName & { member: string },
    options?: sdk.CallOptions,
  ): Promise<{ deleted: boolean }> {
    checkFields("the member", asked, { ...map.GROUP_NAME_RULES, member: named("member") }, ["name", "topic", "member"]);
    const request = { topic: asked.topic, group: asked.name, member: asked.member };
    return { deleted: (await this.connection.call(method.deleteMember, request, options)).deleted };
  }

  async *listBlockers(
    query: sdk.GroupName & { search?: string } & sdk.Paged,
    options?: sdk.CallOptions,
  ): AsyncIterable<sdk.Blocker> {
    checkFields("the query", query, { ...map.GROUP_NAME_RULES, search: text, pageSize }, ["name", "topic"]);
    const { name: group, ...request } = query;
    const listing = pages(this.connection, method.listBlockers, { ...request, group }, options);
    for await (const page of listing) yield* page.blockers.map(map.blockerFromProto);
  }

  async retryMessages(
    selection: sdk.Selection,
    options?: sdk.CallOptions,
  ): Promise<{ retried: number; running?: number }> {
    const { retried, running } = await this.connection.call(method.retryMessages, checkedSelection(selection), options);
    return { retried: Number(retried), ...(running > 0n && { running: Number(running) }) };
  }

  async skipMessages(
    selection: sdk.Selection,
    options?: sdk.CallOptions,
  ): Promise<{ skipped: number; running?: number }> {
    const { skipped, running } = await this.connection.call(method.skipMessages, checkedSelection(selection), options);
    return { skipped: Number(skipped), ...(running > 0n && { running: Number(running) }) };
  }

  async *listDeadLetters(
    selection: sdk.Selection & sdk.Paged,
    options?: sdk.CallOptions,
  ): AsyncIterable<sdk.DeadLetter> {
    checkFields("the selection", selection, { ...map.SELECTION_RULES, pageSize }, ["topic", "group"]);
    const request = { ...map.selectionToProto(selection), pageSize: selection.pageSize };
    const listing = pages(this.connection, method.listDeadLetters, request, options);
    let damaged = false;
    for await (const page of listing) {
      for (const letter of page.deadLetters) yield map.deadLetterFromProto(request.topic, letter);
      damaged ||= page.damaged;
    }
    if (damaged) throw damageError("dead letters that may match");
  }

  async countDeadLetters(
    selection: sdk.Selection,
    options?: sdk.CallOptions,
  ): Promise<{ count: number; errors: { error: string; count: number }[]; damaged?: true }> {
    const request = checkedSelection(selection);
    let count = 0;
    let damaged = false;
    let errors: ErrorTally[] = [];
    const listing = pages(this.connection, method.countDeadLetters, request, options);
    for await (const page of listing) {
      count += Number(page.count);
      errors = commonestErrors([...errors, ...page.errors]);
      damaged ||= page.damaged;
    }
    const commonest = errors.map(({ error, count }) => ({ error, count: Number(count) }));
    return { count, errors: commonest, ...(damaged && { damaged: true }) };
  }

  async redriveDeadLetters(
    selection: sdk.Selection,
    options?: sdk.CallOptions,
  ): Promise<{ redriven: number; left: number }> {
    const request = checkedSelection(selection);
    const total = { redriven: 0, left: 0 };
    const listing = pages(this.connection, method.redriveDeadLetters, request, options);
    for await (const page of listing) {
      total.redriven += Number(page.redriven);
      total.left += Number(page.left);
    }
    return total;
  }

  async purgeDeadLetters(selection: sdk.Selection, options?: sdk.CallOptions): Promise<{ purged: number }> {
    const request = checkedSelection(selection);
    let purged = 0;
    const listing = pages(this.connection, method.purgeDeadLetters, request, options);
    for await (const page of listing) purged += Number(page.purged);
    return { purged };
  }

  async *listTransactions(
    query: sdk.TransactionQuery = {},
    options?: sdk.CallOptions,
  ): AsyncIterable<sdk.UndecidedTransaction> {
    const rules = { topic: topicName, transactionGroup: named("transaction group"), parkedOnly: flag, pageSize };
    checkFields("the query", query, { ...rules, withPreviews: flag, search: text });
    const { transactionGroup: group, ...request } = query;
    const listing = pages(this.connection, method.listTransactions, { ...request, group, allowPartial: true }, options);
    const unavailable = new Set<number>();
    for await (const page of listing) {
      yield* page.transactions.map(map.transactionFromProto);
      for (const shard of page.unavailableShards) unavailable.add(shard);
    }
    if (unavailable.size === 0) return;
    const reason = `The transactions of these shards are unknown, because they are down: ${[...unavailable].join(", ")}. All the others were listed.`;
    throw new GantryError("UNAVAILABLE", reason, {
      hint: "See which brokers are down with: gantry cluster status",
      retryable: true,
    });
  }

  commitTransaction(id: string, options?: sdk.CallOptions): Promise<{ queue: number; offset: number | undefined }> {
    return endTransaction(this.connection, id, "commit", options);
  }

  async rollbackTransaction(id: string, options?: sdk.CallOptions): Promise<void> {
    await endTransaction(this.connection, id, "rollback", options);
  }

  async *findMessages(query: sdk.FindQuery, options?: sdk.CallOptions): AsyncIterable<sdk.FoundMessage> {
    checkFields("the query", query, FIND_RULES, ["topic"]);
    const { topic, since, until } = query;
    // On the wire, 0 sets no bound.
    const bound = (time: Date | undefined): bigint => (time ? BigInt(Math.max(1, time.getTime())) : 0n);
    const request = {
      topic,
      by: findBy(query),
      onlyDelayed: query.delayed && query.lookupKey !== undefined,
      sinceMs: bound(since),
      untilMs: bound(until),
      search: query.search,
      pageSize: query.pageSize,
    };
    const listing = pages(this.connection, method.findMessages, request, options);
    let damaged = false;
    for await (const page of listing) {
      for (const found of page.messages) yield map.foundFromProto(topic, found);
      damaged ||= page.damaged;
    }
    if (damaged) throw damageError("messages that may match");
  }

  async findOffsets(
    query: { topic: string; at: "earliest" | "latest" | Date },
    options?: sdk.CallOptions,
  ): Promise<sdk.QueueOffsets> {
    checkFields("the query", query, { topic: topicName, at: position }, ["topic", "at"]);
    const request = { topic: query.topic, at: positionToProto(query.at) };
    return offsetsFromProto((await this.connection.call(method.findOffsets, request, options)).offsets);
  }
}
