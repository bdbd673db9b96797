import { GroupSchema } from "../../../gen/gantry/v1/group_pb.js";
import { TopicSchema } from "../../../gen/gantry/v1/topic_pb.js";
import { settingOf } from "./settings.js";

const KIB = 1024;
const MIB = 1024 * KIB;
const SECOND_MS = 1000;
const MINUTE_MS = 60 * SECOND_MS;
const HOUR_MS = 60 * MINUTE_MS;
const DAY_MS = 24 * HOUR_MS;

/** Every limit that a user can meet. docs/limits.md lists them. */
export const LIMITS = {
  /** With all other fields at their limits, one message still fits a 4 MiB response. */
  bodyBytes: 4_000_000,
  tagBytes: 255,
  /** An order key, a lookup key, an idempotency key or a property's name. */
  keyBytes: 255,
  lookupKeys: 32,
  properties: 128,
  /** Names and values together. */
  propertyBytes: 32 * KIB,
  batchMessages: 10_000,
  requestBytes: 4 * MIB,
  responseBytes: 4 * MIB,
  nameCharacters: 127,
  queuesPerTopic: settingOf(TopicSchema.field.queues).max,
  /** In one description of a topic, divided equally among its queues. */
  jumpsListed: 65_536,
  delayMs: 366 * DAY_MS,
  priority: 9,
  pullMessages: 65_536,
  pullBytes: 64 * MIB,
  /** Leases and ranges in one call that settles them. */
  leasesPerCall: 65_536,
  settlementsPerRequest: 4096,
  outcomesPerCall: 256,
  /** In one transaction. */
  transactionMessages: 1000,
  /** In one transaction, or one acknowledgement that sends. */
  atomicTopics: 100,
  /** In one shard's outbox. The batches for one topic on one receiving shard may take a quarter of this. */
  outboxBatches: 100_000,
  /** In one shard's outbox, for one topic on one receiving shard. */
  outboxBytes: 256 * MIB,
  errorBytes: 1024,
  attempts: settingOf(GroupSchema.field.maxAttempts).max,
  leaseMs: settingOf(GroupSchema.field.maxLeaseMs).max,
  pageSize: 1000,
  filterTags: 128,
  filterCharacters: 4096,
  filterDepth: 32,
  /** For each group and queue: failed messages in memory, as those that block a sequence are. At it, the queue pauses. */
  failuresPerQueue: 10_000,
  /** For each group and queue: order keys whose messages wait on disk. At it, the queue pauses. */
  parkedKeysPerQueue: 10_000,
  /**
   * The memory of failed messages and parked keys, over all replicas of a broker. From seven eighths of it, the groups
   * that take an equal share or more pause.
   */
  failureBytes: 80 * MIB,
  /** Connected at once. */
  membersPerGroup: 1024,
  /** In a broadcast group, with those that are away. Past either of these two, the one that left first is forgotten. */
  rememberedMembersPerGroup: 10_000,
  /** For each shard: members times queues. It never allows fewer than `membersPerGroup`. */
  rememberedMemberQueuesPerGroup: 1_000_000,
  /** Consumers that commit offsets, for each shard and each process. A member counts once for each of its topics. */
  offsetMembers: 20_000,
  heldPulls: 50_000,
  /** For each such process: the queues of its members, and the retried and popped messages that they hold. */
  offsetEntries: 500_000,
  /** For each shard. */
  queueLocks: 50_000,
  /** How long an unnamed broadcast member may take to reconnect. */
  unnamedAwayMs: HOUR_MS,
  /** Abandoned groups and members in one answer, and in one shard's metrics. */
  abandonedListed: 20,
  /** In a cluster, as are `queues` and `groups`. */
  topics: 100_000,
  queues: 1_000_000,
  groups: 100_000,
  /** For each shard. */
  pendingTimers: 100_000_000,
  /** For each gRPC port, as are the nine that follow. */
  connections: 10_000,
  connectionsPerAddress: 2000,
  /** Those that have yet to make a call as a client or a node. */
  newConnections: 2048,
  /** Streams, unary sends and other calls are each counted by themselves. */
  calls: 100_000,
  callsPerConnection: 25_000,
  unauthenticatedCalls: 4096,
  unauthenticatedCallsPerConnection: 128,
  /** Requests and responses are each counted by themselves. */
  bytesInFlight: 256 * MIB,
  bytesInFlightPerConnection: 128 * MIB,
  /** All that one call without a credential may send. */
  unauthenticatedBytes: 16 * KIB,
  expandedBytes: 16 * MIB,
  /** Entries of lists and maps, and nested messages. */
  requestItems: 200_000,
  /** For each principal and node. */
  quotaWaitingBytes: 32 * MIB,
  /** How long a unary send may wait for its quota. */
  quotaWaitMs: 2 * SECOND_MS,
  /** For each node, as is the next. One topic gets half of each. */
  waitingRequests: 20_000,
  waitingRequestBytes: 64 * MIB,
  requestTimeoutMs: HOUR_MS,
  /** The topics that one pull has joined, and the names that it lists. */
  topicsPerPull: 10_000,
  patternsPerPull: 256,
  /** For each node: the topics of all its pulls that have several. */
  pulledTopics: 100_000,
  principals: 10_000,
  rulesPerPrincipal: 256,
  credentialsPerPrincipal: 64,
  /** For each shard. */
  undecidedTransactions: 100_000,
  /** For each shard. The one that has been quiet longest is forgotten first. */
  rememberedProducers: 50_000,
  /** How long a transaction's outcome, its notices and a cancellation are remembered. */
  outcomeMs: DAY_MS,
} as const;

export const DEFAULTS = {
  address: "127.0.0.1:7440",
  segmentBytes: 16 * MIB,
  ackTimeoutMs: settingOf(GroupSchema.field.ackTimeoutMs).defaultValue as number,
  maxLeaseMs: settingOf(GroupSchema.field.maxLeaseMs).defaultValue as number,
  pullBytes: 8 * MIB,
  heartbeatMs: 5 * SECOND_MS,
  requestTimeoutMs: 30 * SECOND_MS,
  firstCheckMs: 6 * SECOND_MS,
  checkIntervalMs: 30 * SECOND_MS,
  maxChecks: 15,
  pageSize: 100,
} as const;
