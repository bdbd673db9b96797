/**
 * Reads and changes the definitions of topics and groups, and who leads each shard. Settings arrive validated and
 * complete. Each broker has an instance over its mirror of the metadata, so it can answer from memory while the name
 * server is unreachable.
 */
import { create } from "@bufbuild/protobuf";
import type { CopyReport } from "../../../gen/gantry/peer/v1/registry_pb.js";
import {
  type GroupDefinition,
  GroupDefinitionSchema,
  IdleLimitOrigin,
  KeyStepSchema,
  SeekSchema,
  type TopicDefinition,
  TopicDefinitionSchema,
} from "../../../gen/gantry/store/v1/definitions_pb.js";
import {
  type BrokerRecord,
  ClusterRecordSchema,
  type ShardRecord,
  type Tombstone,
  TombstoneSchema,
} from "../../../gen/gantry/store/v1/metadata_pb.js";
import type { Group } from "../../../gen/gantry/v1/group_pb.js";
import type { Position } from "../../../gen/gantry/v1/message_pb.js";
import type { Topic } from "../../../gen/gantry/v1/topic_pb.js";
import { idleLimitOriginAfter } from "../../engine/state/groups/idle-limit.js";
import { GantryError } from "../../common/model/errors.js";
import { FORMAT_VERSION } from "../../common/model/cluster/format-version.js";
import { randomId } from "../../common/model/ids.js";
import { keyedQueueCount } from "../../common/model/messages/key-steps.js";
import { LIMITS } from "../../common/model/limits.js";
import type { Logger } from "../../common/util/logger.js";
import type { HeldDefinitions } from "../../engine/shard/shard-engine.js";
import { topicNotFound } from "../../common/model/names.js";
import type { GroupRef } from "../../common/model/shard-api.js";
import { type Catalog, isClusterKey } from "./store/catalog.js";
import type { StoreEntry } from "./store/store.js";
import { ClusterChanges } from "./placement/cluster-changes.js";
import type { Decision, Metadata, NameServerInfo } from "./metadata/metadata.js";
import { missingSingleShard, placeQueues } from "./placement/placement.js";
import { Principals } from "./metadata/principals.js";
import { restoreDefinitions } from "./recovery/restore.js";
import { admitBroker, changeShard, newShard, nextEpoch } from "./placement/shard-records.js";
import { WRITES_PER_CHANGE_MAX } from "./store/store.js";

/** What one shard should hold, and what it should drop. */
export interface Assignment {
  readonly topics: readonly TopicDefinition[];
  readonly groups: readonly GroupRef[];
  readonly tombstones: readonly Tombstone[];
}

function checkRoom(what: "topics" | "queues" | "groups", present: number, added: number): void {
  if (added <= 0 || present + added <= LIMITS[what]) return;
  const reason = `A cluster has at most ${LIMITS[what].toLocaleString("en-US")} ${what}, and this one has ${present.toLocaleString("en-US")}.`;
  const noun = what === "groups" ? "group" : "topic";
  throw new GantryError("LIMIT_EXCEEDED", reason, { hint: `Delete unused ones with: gantry ${noun} delete` });
}

function tombstoneOf(id: string, topic: TopicDefinition): Tombstone {
  return create(TombstoneSchema, { id, topic: id === topic.id, shards: [...new Set(topic.queueShards)] });
}

export class NameServer {
  readonly principals: Principals;
  readonly changes: ClusterChanges;
  /**
   * Where the last new topic started among the shards. Topics that are created at once on a mirror all see the same
   * catalog, and must still start on different shards.
   */
  private lastTurn: number = -1;

  constructor(
    private readonly metadata: Metadata,
    private readonly logger: Logger,
    private readonly askReports: () => Promise<CopyReport[]>,
  ) {
    this.principals = new Principals(metadata);
    this.changes = new ClusterChanges(metadata);
  }

  /** Undefined until `claim`. */
  get clusterId(): string | undefined {
    return this.metadata.catalog.cluster?.id;
  }

  /** Everything in the store, for a backup. */
  contents(): { entries: StoreEntry[]; revision: number } {
    const { catalog } = this.metadata;
    return { entries: catalog.entries(), revision: catalog.revision };
  }

  /** The cluster's stored format version. `watchDefinitions` tells when it rises. */
  get formatVersion(): number {
    return this.metadata.catalog.formatVersion;
  }

  /** Every node knows this format version, so what came with it may be written. */
  allowsFormat(version: number): boolean {
    return this.metadata.catalog.allowsFormat(version);
  }

  /** This node has lost the name server, and knows only what it last heard. */
  isStale(): boolean {
    return this.metadata.isStale();
  }

  /** The running name servers that share etcd. Empty if the metadata is in a file. */
  nameServers(): readonly NameServerInfo[] {
    return this.metadata.nameServers;
  }

  /** Gives a new store its cluster's id and format version, and returns the id that the store has. */
  claim(clusterId: string, formatVersion: number = FORMAT_VERSION): Promise<string> {
    return this.metadata.change(({ cluster }: Catalog): Decision<string> => {
      if (cluster) return { result: cluster.id };
      return { result: clusterId, put: [create(ClusterRecordSchema, { id: clusterId, formatVersion })] };
    });
  }

  /** Records the broker that shares the name server's process. Others register through a session. */
  registerBroker(broker: BrokerRecord): Promise<void> {
    return this.metadata.change((catalog: Catalog): Decision<void> => admitBroker(catalog, broker));
  }

  broker(name: string): BrokerRecord | undefined {
    return this.metadata.catalog.brokers.get(name);
  }

  /** The brokers by name, leaving out removed ones. */
  brokers(): BrokerRecord[] {
    return [...this.metadata.catalog.brokers.values()]
      .filter(({ removed }) => !removed)
      .sort((a: BrokerRecord, b: BrokerRecord) => (a.name < b.name ? -1 : 1));
  }

  /** The brokers' reports on their replicas. Empty while the name server is unreachable. */
  reports(): Promise<CopyReport[]> {
    return this.askReports();
  }

  /** Tells of changes to brokers and shards. Returns the function that ends the watch. */
  watchCluster(changed: () => void): () => void {
    return this.metadata.watch((keys: readonly string[]): void => void (keys.some(isClusterKey) && changed()));
  }

  /** Tells of changes to topics, groups, tombstones and principals. Returns the function that ends the watch. */
  watchDefinitions(changed: () => void): () => void {
    return this.metadata.watch((keys: readonly string[]): void => void (keys.every(isClusterKey) || changed()));
  }

  shard(id: number): ShardRecord | undefined {
    return this.metadata.catalog.shards.get(id);
  }

  shards(): ShardRecord[] {
    return [...this.metadata.catalog.shards.values()].sort((a: ShardRecord, b: ShardRecord): number => a.id - b.id);
  }

  /** Records shards whose only replica is on `broker`. Those already known stay as they are. */
  async addShards(ids: readonly number[], broker: string): Promise<void> {
    const record = (id: number): ShardRecord => newShard(id, broker, false);
    for (let start = 0; start < ids.length; start += WRITES_PER_CHANGE_MAX) {
      const some = ids.slice(start, start + WRITES_PER_CHANGE_MAX);
      await this.metadata.change(({ shards }: Catalog): Decision<void> => {
        return { result: undefined, put: some.filter((id: number): boolean => !shards.has(id)).map(record) };
      });
    }
  }

  takeEpoch(shard: number, broker: string, lastEpochInLog: number): Promise<ShardRecord> {
    return this.metadata.change((catalog: Catalog) => nextEpoch(catalog.shards.get(shard), broker, lastEpochInLog));
  }

  /** Does nothing unless the shard's record still has this version. */
  setInSync(shard: number, version: number, inSync: readonly string[]): Promise<void> {
    return this.metadata.change(({ shards }: Catalog): Decision<void> => {
      const record = shards.get(shard);
      return {
        result: undefined,
        put: record?.version === version ? [changeShard(record, { inSync: [...inSync] })] : [],
      };
    });
  }

  assignment(shard: number): Assignment {
    const { catalog } = this.metadata;
    const topics = [...catalog.topics.values()].filter((topic: TopicDefinition) => topic.queueShards.includes(shard));
    const groups = topics.flatMap((topic: TopicDefinition): GroupRef[] =>
      catalog.groupsOf(topic.id).map((group: GroupDefinition): GroupRef => ({ topic, group })),
    );
    const tombstones = [...catalog.tombstones.values()].filter(({ shards }: Tombstone) => shards.includes(shard));
    return { topics, groups, tombstones };
  }

  /** Adds the definitions that the shards hold and the store lacks. */
  async restore(held: HeldDefinitions): Promise<void> {
    await restoreDefinitions(this.metadata, held, this.logger);
    await this.sweepGroups();
  }

  topic(name: string): TopicDefinition | undefined {
    return this.metadata.catalog.topics.get(name);
  }

  /** Sorted. */
  topicNames(): readonly string[] {
    return this.metadata.catalog.topicNames();
  }

  /** Tells of each updated topic. Returns the function that ends the watch. */
  watchTopics(updated: (topic: TopicDefinition) => void): () => void {
    return this.metadata.watch((keys: readonly string[]): void => {
      for (const key of keys) {
        const topic = key.startsWith("topics/") ? this.topic(key.slice("topics/".length)) : undefined;
        if (topic) updated(topic);
      }
    });
  }

  /** If a topic of that name exists, returns it unchanged. */
  createTopic(settings: Topic): Promise<{ topic: TopicDefinition; created: boolean }> {
    return this.metadata.change((catalog: Catalog): Decision<{ topic: TopicDefinition; created: boolean }> => {
      const existing = catalog.topics.get(settings.name);
      if (existing) return { result: { topic: existing, created: false } };
      checkRoom("topics", catalog.topics.size, 1);
      checkRoom("queues", catalog.queueCount, settings.queues!);
      this.lastTurn = Math.max(catalog.topics.size, this.lastTurn + 1);
      const added = missingSingleShard(catalog, settings);
      const topic = create(TopicDefinitionSchema, {
        id: randomId(),
        version: 1,
        settings,
        queueShards: placeQueues(settings, [], [...catalog.shards.values(), ...added], this.lastTurn),
        keyQueues: settings.queues!,
        ...(catalog.allowsFormat(2) && { createdInFormat: catalog.formatVersion }),
      });
      return { result: { topic, created: true }, put: [topic, ...added] };
    });
  }

  /** Undefined if `seen` is no longer the topic's latest version. */
  updateTopic(seen: TopicDefinition, settings: Topic): Promise<TopicDefinition | undefined> {
    return this.metadata.change((catalog: Catalog): Decision<TopicDefinition | undefined> => {
      if (catalog.topicsById.get(seen.id)?.version !== seen.version) return { result: undefined };
      checkRoom("queues", catalog.queueCount, settings.queues! - seen.queueShards.length);
      const queueShards = placeQueues(settings, seen.queueShards, catalog.shards.values(), 0);
      const topic = { ...seen, version: seen.version + 1, settings, queueShards };
      return { result: topic, put: [topic] };
    });
  }

  /** Has order keys use all of these queues, which begin with the topic's own. Otherwise like `updateTopic`. */
  rebalanceTopic(seen: TopicDefinition, queueShards: number[]): Promise<TopicDefinition | undefined> {
    return this.metadata.change((catalog: Catalog): Decision<TopicDefinition | undefined> => {
      if (catalog.topicsById.get(seen.id)?.version !== seen.version) return { result: undefined };
      const queues = queueShards.length;
      checkRoom("queues", catalog.queueCount, queues - seen.queueShards.length);
      const keySteps = [...seen.keySteps, create(KeyStepSchema, { from: keyedQueueCount(seen), to: queues })];
      const topic = {
        ...seen,
        version: seen.version + 1,
        settings: { ...seen.settings!, queues },
        queueShards,
        keySteps,
      };
      return { result: topic, put: [topic] };
    });
  }

  /** Leaves a tombstone, which stays until each of its shards has confirmed the drop. Undefined if it was gone. */
  async deleteTopic(id: string): Promise<Tombstone | undefined> {
    return this.metadata.change(({ topicsById }: Catalog): Decision<Tombstone | undefined> => {
      const topic = topicsById.get(id);
      if (!topic) return { result: undefined };
      const tombstone = tombstoneOf(id, topic);
      return { result: tombstone, remove: [topic], put: [tombstone] };
    });
  }

  group(topicId: string, name: string): GroupDefinition | undefined {
    return this.metadata.catalog.groups.get(topicId)?.get(name);
  }

  groups(topicId: string): GroupDefinition[] {
    return this.metadata.catalog.groupsOf(topicId);
  }

  /** If a group of that name exists, returns it unchanged. */
  createGroup(topicId: string, settings: Group): Promise<GroupRef & { created: boolean }> {
    return this.metadata.change((catalog: Catalog): Decision<GroupRef & { created: boolean }> => {
      const topic = catalog.topicsById.get(topicId);
      if (!topic) throw topicNotFound(settings.topic);
      const existing = catalog.groups.get(topicId)?.get(settings.name);
      if (existing) return { result: { topic, group: existing, created: false } };
      checkRoom("groups", catalog.groupCount, 1);
      const topicQueues = topic.queueShards.length;
      const group = create(GroupDefinitionSchema, { id: randomId(), version: 1, topicId, settings, topicQueues });
      group.idleLimitOrigin = IdleLimitOrigin.CHOSEN;
      return { result: { topic, group, created: true }, put: [group], rely: [topic] };
    });
  }

  /** Undefined if `seen` is no longer the group's latest version. */
  updateGroup(
    seen: GroupDefinition,
    settings: Group,
    seek?: { to: Position; queues: readonly number[] },
  ): Promise<GroupRef | undefined> {
    return this.metadata.change((catalog: Catalog): Decision<GroupRef | undefined> => {
      const topic = catalog.topicsById.get(seen.topicId);
      const current = catalog.groups.get(seen.topicId)?.get(settings.name);
      if (!topic || current?.id !== seen.id || current.version !== seen.version) return { result: undefined };
      const idleLimitOrigin = idleLimitOriginAfter(seen, settings);
      const group = { ...seen, version: seen.version + 1, settings, idleLimitOrigin };
      const topicQueues = topic.queueShards.length;
      if (seek)
        group.seek = create(SeekSchema, { version: group.version, to: seek.to, queues: [...seek.queues], topicQueues });
      return { result: { topic, group }, put: [group], rely: [topic] };
    });
  }

  /** Like `deleteTopic`. */
  deleteGroup({ id, topicId, settings }: GroupDefinition): Promise<Tombstone | undefined> {
    return this.metadata.change((catalog: Catalog): Decision<Tombstone | undefined> => {
      const topic = catalog.topicsById.get(topicId);
      const group = catalog.groups.get(topicId)?.get(settings!.name);
      if (!topic || group?.id !== id) return { result: undefined };
      const tombstone = tombstoneOf(id, topic);
      return { result: tombstone, remove: [group], put: [tombstone], rely: [topic] };
    });
  }

  /** The shard has durably dropped the topic or group with this id. */
  async confirmDrop(id: string, shard: number): Promise<void> {
    await this.metadata.change(({ tombstones }: Catalog): Decision<void> => {
      const tombstone = tombstones.get(id);
      if (!tombstone?.shards.includes(shard)) return { result: undefined };
      const shards = tombstone.shards.filter((other: number): boolean => other !== shard);
      if (shards.length === 0) return { result: undefined, remove: [tombstone] };
      return { result: undefined, put: [{ ...tombstone, shards }] };
    });
    await this.sweepGroups([id]);
  }

  /** Removes the groups of deleted topics. There may be more of them than one change can hold. */
  async sweepGroups(topicIds: string[] = [...this.metadata.catalog.groups.keys()]): Promise<void> {
    const sweep = (id: string, catalog: Catalog): Decision<boolean> => {
      const remove = catalog.topicsById.has(id) ? [] : catalog.groupsOf(id).slice(0, WRITES_PER_CHANGE_MAX);
      return { result: remove.length === WRITES_PER_CHANGE_MAX, remove };
    };
    for (const id of topicIds) {
      for (let more = true; more;) more = await this.metadata.change((catalog: Catalog) => sweep(id, catalog));
    }
  }
}
