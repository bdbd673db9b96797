/**
 * The metadata in memory: each key of the store, decoded and indexed. An item is never changed, only replaced, so a
 * caller may keep one. Keys that a newer release wrote are kept and passed on unread.
 */
import { createHash } from "node:crypto";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import {
  type GroupDefinition,
  GroupDefinitionSchema,
  type TopicDefinition,
  TopicDefinitionSchema,
} from "../../../../gen/gantry/store/v1/definitions_pb.js";
import {
  type BrokerRecord,
  BrokerRecordSchema,
  type ClusterRecord,
  ClusterRecordSchema,
  type ShardRecord,
  ShardRecordSchema,
  type Tombstone,
  TombstoneSchema,
} from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { type PrincipalRecord, PrincipalRecordSchema } from "../../../../gen/gantry/store/v1/principals_pb.js";
import { formatVersionOf } from "../../../common/model/cluster/format-version.js";
import { migrateIdleLimit } from "../../../engine/state/groups/idle-limit.js";
import type { StoreChange, StoreEntry } from "./store.js";

export type Item =
  ClusterRecord | BrokerRecord | ShardRecord | TopicDefinition | GroupDefinition | Tombstone | PrincipalRecord;

const SCHEMAS = {
  cluster: ClusterRecordSchema,
  brokers: BrokerRecordSchema,
  shards: ShardRecordSchema,
  topics: TopicDefinitionSchema,
  groups: GroupDefinitionSchema,
  tombstones: TombstoneSchema,
  principals: PrincipalRecordSchema,
} as const;

/** Names are in the keys, so that compare-and-swap keeps them unique. */
export function keyOf(item: Item): string {
  switch (item.$typeName) {
    case "gantry.store.v1.ClusterRecord":
      return "cluster";
    case "gantry.store.v1.BrokerRecord":
      return `brokers/${item.name}`;
    case "gantry.store.v1.ShardRecord":
      return `shards/${item.id}`;
    case "gantry.store.v1.TopicDefinition":
      return `topics/${item.settings!.name}`;
    case "gantry.store.v1.GroupDefinition":
      return `groups/${item.topicId}/${item.settings!.name}`;
    case "gantry.store.v1.Tombstone":
      return `tombstones/${item.id}`;
    case "gantry.store.v1.PrincipalRecord":
      return `principals/${item.name}`;
  }
}

/** Whether the key is about where things run, rather than a definition. */
export function isClusterKey(key: string): boolean {
  return key.startsWith("shards/") || key.startsWith("brokers/");
}

function schemaOf(key: string): (typeof SCHEMAS)[keyof typeof SCHEMAS] | undefined {
  const kind = key.split("/", 1)[0]!;
  return Object.hasOwn(SCHEMAS, kind) ? SCHEMAS[kind as keyof typeof SCHEMAS] : undefined;
}

export function encodeItem(item: Item): Uint8Array {
  return toBinary(schemaOf(keyOf(item))!, item);
}

/** The format version that a reader of this entry must know. The cluster's record carries it for the whole store. */
export function formatOfEntry(key: string, value: Uint8Array): number {
  return key === "cluster" ? formatVersionOf(fromBinary(ClusterRecordSchema, value)) : 1;
}

function place<Key, Value>(map: Map<Key, Value>, key: Key, value: Value, present: boolean): void {
  if (present) map.set(key, value);
  else map.delete(key);
}

export class Catalog {
  /** The revision of the last change. */
  revision: number;
  cluster: ClusterRecord | undefined;
  readonly brokers: Map<string, BrokerRecord> = new Map();
  readonly shards: Map<number, ShardRecord> = new Map();
  readonly topics: Map<string, TopicDefinition> = new Map();
  readonly topicsById: Map<string, TopicDefinition> = new Map();
  /** By topic id, then name. A deleted topic's groups may linger for a moment. */
  readonly groups: Map<string, Map<string, GroupDefinition>> = new Map();
  readonly tombstones: Map<string, Tombstone> = new Map();
  readonly principals: Map<string, PrincipalRecord> = new Map();
  queueCount: number = 0;
  groupCount: number = 0;
  private readonly stored: Map<string, StoreEntry & { item: Item | undefined }> = new Map();
  private hash: Buffer | undefined;
  private sortedNames: string[] | undefined;

  constructor(entries: readonly StoreEntry[], revision: number = 0) {
    for (const entry of entries) this.set(entry.key, entry.value, entry.revision);
    this.revision = revision;
  }

  get formatVersion(): number {
    return formatVersionOf(this.cluster);
  }

  /** Whether every node knows this format version, so that its records and calls may be used. */
  allowsFormat(version: number): boolean {
    return this.formatVersion >= version;
  }

  apply(writes: StoreChange["writes"], revision: number): void {
    for (const [key, value] of writes) this.set(key, value, revision);
    this.revision = revision;
    this.hash = undefined;
  }

  entries(): StoreEntry[] {
    return [...this.stored.values()].map(({ key, value, revision }: StoreEntry) => ({ key, value, revision }));
  }

  /** Two catalogs with the same digest have the same content. */
  digest(): Buffer {
    if (this.hash) return this.hash;
    const hash = createHash("sha256").update(`${this.revision} `);
    for (const key of this.keys().sort()) {
      const { value, revision } = this.stored.get(key)!;
      hash.update(`${key} ${revision} ${value.length} `).update(value);
    }
    return (this.hash = hash.digest());
  }

  /** Whether this catalog is of the same cluster as `earlier`, and no older. */
  continues(earlier: Catalog): boolean {
    return this.cluster?.id === earlier.cluster?.id && this.revision >= earlier.revision;
  }

  keys(): string[] {
    return [...this.stored.keys()];
  }

  revisionOf(key: string): number {
    return this.stored.get(key)?.revision ?? 0;
  }

  topicNames(): readonly string[] {
    return (this.sortedNames ??= [...this.topics.keys()].sort());
  }

  groupsOf(topicId: string): GroupDefinition[] {
    return [...(this.groups.get(topicId)?.values() ?? [])];
  }

  private set(key: string, value: Uint8Array | undefined, revision: number): void {
    const schema = schemaOf(key);
    const decoded = schema && value && fromBinary(schema, value);
    const item = decoded?.$typeName === "gantry.store.v1.GroupDefinition" ? migrateIdleLimit(decoded) : decoded;
    const previous = this.stored.get(key)?.item;
    if (previous) this.index(previous, false);
    if (item) this.index(item, true);
    place(this.stored, key, { key, value: value!, revision, item }, value !== undefined);
    if (key.startsWith("topics/") && !(previous && item)) this.sortedNames = undefined;
  }

  private index(item: Item, present: boolean): void {
    switch (item.$typeName) {
      case "gantry.store.v1.ClusterRecord":
        this.cluster = present ? item : undefined;
        return;
      case "gantry.store.v1.BrokerRecord":
        return place(this.brokers, item.name, item, present);
      case "gantry.store.v1.ShardRecord":
        return place(this.shards, item.id, item, present);
      case "gantry.store.v1.TopicDefinition":
        this.queueCount += (present ? 1 : -1) * item.queueShards.length;
        place(this.topicsById, item.id, item, present);
        return place(this.topics, item.settings!.name, item, present);
      case "gantry.store.v1.GroupDefinition": {
        this.groupCount += present ? 1 : -1;
        const groups = this.groups.get(item.topicId) ?? new Map<string, GroupDefinition>();
        place(groups, item.settings!.name, item, present);
        return place(this.groups, item.topicId, groups, groups.size > 0);
      }
      case "gantry.store.v1.Tombstone":
        return place(this.tombstones, item.id, item, present);
      case "gantry.store.v1.PrincipalRecord":
        return place(this.principals, item.name, item, present);
    }
  }
}
