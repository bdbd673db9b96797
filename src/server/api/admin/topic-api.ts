import type { BrokerRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type {
  CreateTopicRequest,
  DeleteTopicRequest,
  DescribeTopicRequest,
  ListTopicsRequest,
  PurgeTopicRequest,
  RebalanceTopicRequest,
  UpdateTopicRequest,
} from "../../../../gen/gantry/v1/admin_pb.js";
import { Routing, type Topic, TopicSchema, type TopicStatus } from "../../../../gen/gantry/v1/topic_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { topicNotFound } from "../../../common/model/names.js";
import type { ShardApi } from "../../../common/model/shard-api.js";
import { words } from "../../../common/model/wording.js";
import { invalidPageToken } from "../../../cluster/routing/merge-pages.js";
import { mergeTopicStatus } from "../../../cluster/routing/merge-status.js";
import { askEach, shardsOf, writeEach } from "../../../cluster/routing/shard-lookup.js";
import type { Principal } from "../access/access.js";
import { checkPage, invalidField } from "../checks.js";
import type { ApiContext } from "../context.js";
import { describeDifferences } from "./setting-rules.js";
import { fillPage, namesFrom } from "./listing.js";
import { rebalanceTopic } from "./rebalance-api.js";
import { publishDrop, publishTopic } from "../publish.js";
import { checkTopic, currentSettings, newTopic, topicDifferences, updatedTopic } from "./topic-settings.js";

const TOKEN_PREFIX = "topic/";
const BROKERS_NAMED_MAX = 20;

export function total(counts: readonly number[]): bigint {
  return BigInt(counts.reduce((sum: number, count: number): number => sum + count, 0));
}

/** The Admin service's operations on topics. */
export class TopicApi {
  constructor(private readonly context: ApiContext) {}

  async createTopic(_: Principal, request: CreateTopicRequest): Promise<{ topic: Topic; created: boolean }> {
    const { directory, logger } = this.context;
    const asked = checkTopic(request.topic);
    const { topic, created } = await directory.createTopic(newTopic(asked, this.defaultBroker(asked)));
    // A program that creates its topics at each start may still name the broker that the topic has since moved from.
    const differences = topicDifferences(
      asked.broker === topic.settings!.broker ? topic.settings! : currentSettings(this.context.directory, topic),
      asked,
    );
    if (differences.length > 0) {
      const reason = words`Topic ${quote(asked.name)} exists with other settings: ${describeDifferences(differences)}.`;
      const canUpdate = differences.every(({ isAllowed }) => isAllowed);
      const remedy = canUpdate ? `change it with: gantry topic update ${asked.name}` : "delete it first.";
      throw new GantryError("TOPIC_EXISTS", reason, { hint: `Use it as it is, choose another name, or ${remedy}` });
    }
    if (created) logger.info({ topic: asked.name, queues: topic.keyQueues }, "Created a topic");
    await publishTopic(this.context, topic);
    return { topic: currentSettings(this.context.directory, topic), created };
  }

  listTopics(principal: Principal, request: ListTopicsRequest): { topics: Topic[]; nextPageToken: string } {
    const { size, token } = checkPage(request);
    if (token !== "" && !token.startsWith(TOKEN_PREFIX)) throw invalidPageToken(token);
    const all = this.topicsFrom(principal, token.slice(TOKEN_PREFIX.length));
    const { items, nextPageToken } = fillPage(TopicSchema, all, size, ({ name }: Topic) => TOKEN_PREFIX + name);
    return { topics: items, nextPageToken };
  }

  async describeTopic(_: Principal, request: DescribeTopicRequest): Promise<{ topic: Topic; status: TopicStatus }> {
    const { resolver, shards } = this.context;
    const topic = resolver.topic(request.topic);
    const parts = await askEach(shards, shardsOf(topic), (shard: ShardApi) => shard.describeTopic(topic));
    return { topic: currentSettings(this.context.directory, topic), status: mergeTopicStatus(parts) };
  }

  async updateTopic(_: Principal, request: UpdateTopicRequest): Promise<{ topic: Topic }> {
    const { resolver, directory, logger } = this.context;
    const asked = checkTopic(request.topic);
    for (;;) {
      const seen = resolver.topic(asked.name);
      const topic = await directory.updateTopic(
        seen,
        updatedTopic(currentSettings(this.context.directory, seen), asked),
      );
      if (!topic) continue;
      const gained = shardsOf(topic).filter((id: number): boolean => !shardsOf(seen).includes(id));
      await publishTopic(this.context, topic, gained);
      logger.info({ topic: asked.name, version: topic.version }, "Updated a topic");
      return { topic: currentSettings(this.context.directory, topic) };
    }
  }

  rebalanceTopic(_: Principal, request: RebalanceTopicRequest): ReturnType<typeof rebalanceTopic> {
    return rebalanceTopic(this.context, request);
  }

  async purgeTopic(_: Principal, request: PurgeTopicRequest): Promise<{ purged: bigint }> {
    const { resolver, shards, logger } = this.context;
    const topic = resolver.topic(request.topic);
    const purged = total(await writeEach(shards, shardsOf(topic), (shard: ShardApi) => shard.purgeTopic(topic)));
    logger.info({ topic: request.topic, purged: Number(purged) }, "Purged a topic");
    return { purged };
  }

  async deleteTopic(_: Principal, request: DeleteTopicRequest): Promise<Record<string, never>> {
    const { resolver, directory, logger } = this.context;
    const tombstone = await directory.deleteTopic(resolver.topic(request.topic).id);
    if (!tombstone) throw topicNotFound(request.topic);
    logger.info({ topic: request.topic }, "Deleted a topic");
    await publishDrop(this.context, tombstone);
    return {};
  }

  /** A topic with single routing need not name its broker where there is only one. */
  private defaultBroker({ name, routing, broker }: Topic): string {
    const { directory } = this.context;
    if (routing !== Routing.SINGLE || broker !== "" || directory.topic(name)) return "";
    const names = directory.brokers().map((record: BrokerRecord): string => record.name);
    if (names.length === 1) return names[0]!;
    const choice = names.length > 0 ? `: ${names.slice(0, BROKERS_NAMED_MAX).join(", ")}` : ", once one has joined.";
    throw invalidField("broker", "a topic with single routing needs one to live on", `Name one with --broker${choice}`);
  }

  private *topicsFrom(principal: Principal, first: string): Generator<Topic> {
    const { access, directory } = this.context;
    for (const name of namesFrom(directory.topicNames(), first)) {
      if (access.allows(principal, "inspect", { topic: name }))
        yield currentSettings(this.context.directory, directory.topic(name)!);
    }
  }
}
