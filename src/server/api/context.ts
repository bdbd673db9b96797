import type { Clock } from "../../common/util/clock.js";
import type { Logger } from "../../common/util/logger.js";
import type { NameServer } from "../../cluster/nameserver/name-server.js";
import type { ShardLookup } from "../../cluster/routing/shard-lookup.js";
import type { AccessRules } from "./access/access.js";
import type { Resolver } from "./resolver.js";

/** What the operations need of the name server. Reads come from memory; changes wait for its store. */
export type Directory = Pick<
  NameServer,
  | "principals"
  | "changes"
  | "allowsFormat"
  | "formatVersion"
  | "isStale"
  | "nameServers"
  | "broker"
  | "brokers"
  | "shard"
  | "shards"
  | "reports"
  | "watchCluster"
  | "topic"
  | "topicNames"
  | "watchDefinitions"
  | "watchTopics"
  | "group"
  | "groups"
  | "createTopic"
  | "updateTopic"
  | "rebalanceTopic"
  | "deleteTopic"
  | "createGroup"
  | "updateGroup"
  | "deleteGroup"
  | "confirmDrop"
>;

export interface ApiContext {
  readonly directory: Directory;
  readonly resolver: Resolver;
  readonly shards: ShardLookup;
  readonly access: AccessRules;
  readonly clock: Clock;
  readonly logger: Logger;
  /** Where clients reach this node. */
  readonly address: string;
  /** The broker in this process. A lone name server has none. */
  readonly broker: string | undefined;
}
