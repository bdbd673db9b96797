import type { ClusterAdmin } from "./types-cluster.js";
import type { Diagnosis, Finding, GroupFigures, TopicFigures } from "./types-diagnosis.js";
import type {
  DeadLetter,
  FindQuery,
  FoundMessage,
  Paged,
  TransactionQuery,
  UndecidedTransaction,
} from "./types-listings.js";
import type { CallOptions, MessageFilter, Position, QueueOffsets } from "../messages/types.js";

/** `"cluster"` spreads queues over replicated shards. With `"single"`, one broker holds the only replica. */
export type Routing = "cluster" | "single";
/** Whether a send waits for every in-sync replica, or for the leader alone. */
export type Replication = "sync" | "async";
/** Members split the messages, or each gets them all. */
export type GroupMode = "shared" | "broadcast";
/** What is processed in sequence: each order key, each queue, or nothing. */
export type GroupOrder = "key" | "queue" | "none";
/** Whether the rest of a sequence waits for its dead letter, or goes on without it. */
export type OnDeadLetter = "block" | "continue";

/** A topic's settings. */
export interface Topic {
  name: string;
  /** Default 8. It can only grow; queues added later take keyed messages after a rebalance. */
  queues: number;
  /** Fixed at creation. Default `"cluster"`. */
  routing: Routing;
  /** With `"single"` routing, the broker that holds the topic. */
  broker: string | undefined;
  /** Default `"sync"`. */
  replication: Replication;
  /** A message goes when it is older than this and no group still needs it. Default 72 hours; 0 keeps it for ever. */
  retentionMs: number;
  /** A message older than this goes even if a group needs it. Default 0: no limit. */
  maxAgeMs: number;
  /** Past this size the oldest messages go, even if a group needs them. Default 0: no limit. */
  maxBytes: number;
  /** How long an idempotency key is remembered. Default 24 hours. */
  idempotencyWindowMs: number;
}

/** A setting that is left out takes its default (create) or stays as it is (update). */
export type TopicSettings = Pick<Topic, "name"> & Partial<Topic>;

/** What one queue holds. */
export interface QueueStatus {
  queue: number;
  shard: number;
  /** The offset of the oldest message still kept. */
  earliestOffset: number;
  /** The offset that the next message will take. */
  nextOffset: number;
  bytes: number;
  /** How many messages it holds. Offsets that were jumped over do not count. */
  messages: number;
  /** Offsets that it skipped after a loss, until retention has passed them. It continued at `toOffset`. */
  jumps: {
    fromOffset: number;
    toOffset: number;
    cause: "unknown" | "damage" | "forced-leader" | "repair" | "restore";
    at: Date;
  }[];
  /** How many older jumps are not listed, if the topic has too many. */
  omittedJumps?: number;
}

/** A topic's settings, and what it holds. */
export interface TopicDescription extends Topic {
  status: {
    queues: QueueStatus[];
    /** Delayed messages that are not due yet. */
    delayed: number;
    /** Half messages with no outcome yet. */
    undecided: number;
  };
}

/** A topic's settings, and its figures at the time of the server's last survey. */
export interface TopicSummary extends Topic {
  /** How many of its groups the caller may see. */
  groups: number;
  /** Undefined if one of its shards gave none. */
  figures: TopicFigures | undefined;
}

/** Names a group. */
export interface GroupName {
  name: string;
  topic: string;
}

/** A group's settings. */
export interface Group extends GroupName {
  /** Fixed at creation. Default `"shared"`. */
  mode: GroupMode;
  /** Fixed at creation. Default `"key"`. */
  order: GroupOrder;
  /** Passes a message with any of these tags. Empty passes everything. */
  tags: readonly string[];
  /** An SQL-92 condition over properties, `TAGS` and `ORDER_KEY`. Empty passes everything. */
  filter: string;
  /** Where the group began. Default `"earliest"`. `seekGroup` moves a group later on. */
  from: Position;
  /** Deliveries before a message becomes a dead letter. Default 16. */
  maxAttempts: number;
  /** The wait after the first failure, the second, and so on; the last one repeats. Default: from 1 s to 2 h. */
  backoffMs: readonly number[];
  /** How long a lease lasts unless it is renewed. Default 30 s. */
  ackTimeoutMs: number;
  /** How long after delivery a lease ends however often it was renewed. Default 15 minutes. */
  maxLeaseMs: number;
  /** Default `"block"`. */
  onDeadLetter: OnDeadLetter;
  /**
   * After this long without members it stops holding messages past retention. Time does not count while it is paused or
   * the broker is down. Default 0, which means never.
   */
  maxIdleMs: number;
  /** A paused group hands out nothing new. */
  paused: boolean;
  /** Deliveries a second, over all members and shards. Retries count. Default 0, which means no limit. */
  rateLimit: number;
  /** How many messages may be delivered and not settled, over all members and shards. Default 0, which means no limit. */
  maxInFlight: number;
}

/** A setting that is left out takes its default (create) or stays as it is (update). */
export type GroupSettings = GroupName & Partial<Group>;

/** Where a group stands in one queue. */
export interface QueueBacklog {
  queue: number;
  /** In a broadcast group, whose backlog this is. */
  member: string | undefined;
  /** The lowest offset that is not settled. */
  offset: number;
  /** The offset that the queue's next message will take. */
  nextOffset: number;
  /** Waiting for a member, and not blocked. Includes messages that the filter has yet to see. */
  ready: number;
  /** Waiting behind a failed message of their sequence, where no member can have them. */
  blocked: number;
  inFlight: number;
  /** Failed, and waiting for another attempt. */
  retrying: number;
  /** Put back by a member, and waiting for their time. */
  deferred: number;
  dead: number;
  /** Removed by a hard limit or a purge, or damaged, before the group had acknowledged them. */
  missed: number;
  /** Given up by an operator. */
  skipped: number;
  /** Not delivered, because their `ttlMs` had passed when their turn came. */
  expired: number;
  /** When the oldest unsettled message was stored. */
  oldestStoredAt: Date | undefined;
  /** Why the queue hands out no new messages, when it has reached a bound. */
  stalled: string | undefined;
}

/** A member of a group. */
export interface Member {
  /** Tells members apart, also those with one name. */
  id: string;
  name: string | undefined;
  /** False for a named broadcast member that is away. */
  connected: boolean;
  /** When it joined or, if it is away, left. */
  since: Date;
  inFlight: number;
  /** It is a classic RocketMQ push or pull consumer. What it has fetched is in flight until a commit passes it. */
  commitsOffsets: boolean;
}

/** A failed message that the rest of its sequence waits for. */
export interface Blocker {
  queue: number;
  offset: number;
  orderKey: string | undefined;
  member: string | undefined;
  attempts: number;
  error: string;
  /** It is a dead letter, and waits for an operator. */
  dead: boolean;
  /** Otherwise, when it is tried again. */
  retryAt: Date | undefined;
  /** How many messages are known to wait behind it. */
  waiting: number;
  /** It cannot be read, and waits to be repaired or skipped. Without an `orderKey`, its whole queue waits. */
  damaged: boolean;
  /** A member is trying it right now. */
  running: boolean;
  /** Its last delivery did not fail: the member put it back until `retryAt`. */
  deferred: boolean;
}

/** A group, or a named broadcast member, that has long had no consumer and keeps messages on disk. */
export interface Abandoned {
  /** Undefined for the group as a whole. */
  member: string | undefined;
  since: Date;
  messages: number;
}

/** A group's settings, its figures, and what the server makes of them. */
export interface GroupSummary extends Group {
  /** Undefined if one of its shards gave none. */
  figures: GroupFigures | undefined;
  /** What holds the group up, worst first. A listing has the first of each kind. */
  findings: Finding[];
}

/** A group's settings, and where it stands. */
export interface GroupDescription extends GroupSummary {
  status: {
    /** One for each queue; in a broadcast group, one for each queue and member, unless those are too many. */
    queues: QueueBacklog[];
    members: Member[];
    /** Lowest offsets first; at most 1,000 from each shard. */
    blockers: Blocker[];
    /** How many there are in all. */
    blockerCount: number;
    /** Messages that its handlers have emitted. Each shard counts from when its leader took over. */
    emitted: number;
    /** Emitted messages that are on their way to their shards. */
    outbox: number;
    /** Which of its limits has held the group back in the last few seconds. */
    limitReached: "rateLimit" | "maxInFlight" | undefined;
    /** Those with the most messages first; at most 20. */
    abandoned: Abandoned[];
  };
}

/** Moves a group. */
export interface SeekRequest extends GroupName {
  /** With offsets, only the queues named move. With one `queue`, also an offset. */
  to: Position | number;
  /** Only this queue, or these. Default: all. */
  queue?: number | readonly number[];
  /** Reports the moves and makes none. */
  dryRun?: boolean;
}

/** The lowest unsettled offset of a queue before a seek, and after it. */
export interface QueueMove {
  queue: number;
  fromOffset: number;
  toOffset: number;
  /** Undefined if the queue's leader is of release 0.1.0. It counts messages that a filter leaves out. */
  effect?: {
    /** Messages that were settled, and are delivered again. */
    replayed: number;
    /** Messages that were not settled, and are never delivered. */
    skipped: number;
    /** Failed messages that no longer hold up their sequence. */
    unblocked: number;
    /** The group has a filter, or there was too much to count, so `replayed` and `skipped` are upper bounds. */
    approximate: boolean;
  };
}

/** Chooses failed messages of a group. Every field that is set must match. */
export interface Selection extends MessageFilter {
  topic: string;
  group: string;
  /** Must be set, alone, to act on everything: a call that changes messages refuses an empty selection. */
  all?: boolean;
  id?: string;
  orderKey?: string;
  queue?: number;
  /** Needs `queue`. */
  offset?: number;
  /** Text that the last error contains. */
  errorContains?: string;
  /** The whole of the last error. */
  error?: string;
  /** A broadcast member's name. */
  member?: string;
}

/** Manages topics and groups, and shows what is in them. */
export interface Admin extends ClusterAdmin {
  /** Health, totals and findings. This and the two listings below come from one survey, which may be some seconds old. */
  diagnose(options?: CallOptions): Promise<Diagnosis>;
  /** Topics with their figures, by name. `search` is text that the name contains, in any letter case. */
  listTopicSummaries(query?: { search?: string } & Paged, options?: CallOptions): AsyncIterable<TopicSummary>;
  /** Groups with their figures and findings, by topic and name. `search` looks at both names. */
  listGroupSummaries(
    query?: { topic?: string; search?: string } & Paged,
    options?: CallOptions,
  ): AsyncIterable<GroupSummary>;

  /** Succeeds, with `created: false`, if the topic exists with these settings. With others: `TOPIC_EXISTS`. */
  createTopic(topic: TopicSettings, options?: CallOptions): Promise<Topic & { created: boolean }>;
  /** Every topic. */
  listTopics(options?: CallOptions): Promise<Topic[]>;
  /** Settings, offsets and sizes. */
  describeTopic(name: string, options?: CallOptions): Promise<TopicDescription>;
  /** Changes the settings given. */
  updateTopic(topic: TopicSettings, options?: CallOptions): Promise<Topic>;
  /** Spreads the topic's order keys over today's shards and queues, while it is in use. Safe to repeat. */
  rebalanceTopic(request: RebalanceRequest, options?: CallOptions): Promise<Rebalance>;
  /** Removes every enqueued message, needed or not. Delayed and half messages and dead letters stay. */
  purgeTopic(name: string, options?: CallOptions): Promise<{ purged: number }>;
  /** Removes the topic with its groups and everything in them. */
  deleteTopic(name: string, options?: CallOptions): Promise<void>;

  /** Succeeds, with `created: false`, if the group exists with these settings. With others: `GROUP_EXISTS`. */
  createGroup(group: GroupSettings, options?: CallOptions): Promise<Group & { created: boolean }>;
  /** Every group, or those of one topic. */
  listGroups(query?: { topic?: string }, options?: CallOptions): Promise<Group[]>;
  /** Settings, backlog, members, and what is blocked by which error. */
  describeGroup(group: GroupName, options?: CallOptions): Promise<GroupDescription>;
  /** Changes the settings given. It takes effect while members run. */
  updateGroup(group: GroupSettings, options?: CallOptions): Promise<Group>;
  /** Stops handing out messages. */
  pauseGroup(group: GroupName, options?: CallOptions): Promise<Group>;
  /** Hands out messages again. */
  resumeGroup(group: GroupName, options?: CallOptions): Promise<Group>;
  /** Moves the group. Leases and retries in the moved queues are void; dead letters stay, and block nothing. */
  seekGroup(request: SeekRequest, options?: CallOptions): Promise<QueueMove[]>;
  /** Removes the group with its progress and its dead letters. */
  deleteGroup(group: GroupName, options?: CallOptions): Promise<void>;
  /** Forgets a named broadcast member that is away, with its progress and retries. Its dead letters stay. */
  deleteMember(member: GroupName & { member: string }, options?: CallOptions): Promise<{ deleted: boolean }>;
  /** Every message that holds up a sequence. `search` is text in the order key or the last error, in any letter case. */
  listBlockers(query: GroupName & { search?: string } & Paged, options?: CallOptions): AsyncIterable<Blocker>;
  /** Ends the backoff of failed messages now, and redrives dead letters that block a sequence. */
  retryMessages(selection: Selection, options?: CallOptions): Promise<{ retried: number; running?: number }>;
  /**
   * Gives up on messages that wait for a retry, and on dead letters that block a sequence. Here and in a retry, `running`
   * counts those that were left alone because a member is trying them right now.
   */
  skipMessages(selection: Selection, options?: CallOptions): Promise<{ skipped: number; running?: number }>;

  /** A group's dead letters: all, unless the selection says otherwise. */
  listDeadLetters(selection: Selection & Paged, options?: CallOptions): AsyncIterable<DeadLetter>;
  /** How many dead letters match, and their 100 commonest errors. With `damaged`, some that may match cannot be read. */
  countDeadLetters(
    selection: Selection,
    options?: CallOptions,
  ): Promise<{ count: number; errors: { error: string; count: number }[]; damaged?: true }>;
  /**
   * Hands dead letters to their group again, with a fresh count of attempts. `left` counts those that stay. Mostly their
   * queue holds as many retries as it may: redrive again once members have worked those off. A dead letter also stays if
   * it is damaged, if its broadcast member is gone, or if a seek has put its message back in the queue.
   */
  redriveDeadLetters(selection: Selection, options?: CallOptions): Promise<{ redriven: number; left: number }>;
  /** Removes dead letters. Sequences that they blocked go on. */
  purgeDeadLetters(selection: Selection, options?: CallOptions): Promise<{ purged: number }>;

  /** Half messages with no outcome. If a shard is down, it lists the others' and then throws `UNAVAILABLE`. */
  listTransactions(query?: TransactionQuery, options?: CallOptions): AsyncIterable<UndecidedTransaction>;
  /** Commits a half message by its id. The first outcome stands: see `Transaction`. */
  commitTransaction(id: string, options?: CallOptions): Promise<{ queue: number; offset: number | undefined }>;
  /** Rolls a half message back by its id. */
  rollbackTransaction(id: string, options?: CallOptions): Promise<void>;

  /** Looks messages up, and says where each stands in every group. Oldest first within each shard. */
  findMessages(query: FindQuery, options?: CallOptions): AsyncIterable<FoundMessage>;
  /** The offset at a time, or at either end, in each queue. */
  findOffsets(query: { topic: string; at: "earliest" | "latest" | Date }, options?: CallOptions): Promise<QueueOffsets>;
}

export interface RebalanceRequest {
  name: string;
  /** Default: those that the topic has, or if some shard has none, as many on each as on the fullest. */
  queues?: number | undefined;
  /** Only says what would be done. */
  dryRun?: boolean | undefined;
}

export interface Rebalance {
  /** How many queues took order keys before the call. */
  queuesBefore: number;
  /** How many do after it. */
  queues: number;
  /** The same for each shard. */
  shards: { shard: number; queuesBefore: number; queues: number }[];
  /** Keys that were left where they were, because they had a delayed or half message. 0 in a dry run. */
  stayingKeys: number;
  /** Shards that kept all their keys, because those messages could not be read in time. */
  unmovedShards: number[];
}
