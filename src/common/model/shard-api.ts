/**
 * The contract between a shard and the code that calls it. It is the same whether the shard is in this process or
 * another node leads it.
 */
import type { DescMessage, DescMethodUnary, MessageShape } from "@bufbuild/protobuf";
import type { ShardSurvey } from "../../../gen/gantry/peer/v1/survey_pb.js";
import type { GroupDefinition, TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type {
  FindMessagesRequest,
  FindMessagesResponse,
  ListDeadLettersResponse,
  ListTransactionsRequest,
  ListTransactionsResponse,
  PurgeDeadLettersResponse,
  QueueMove,
  RedriveDeadLettersResponse,
} from "../../../gen/gantry/v1/admin_pb.js";
import type { ReadRequest } from "../../../gen/gantry/v1/consumer_pb.js";
import type { Group, GroupStatus, Selection } from "../../../gen/gantry/v1/group_pb.js";
import type { Position } from "../../../gen/gantry/v1/message_pb.js";
import type {
  BatchSequence,
  CheckTransactionsResponse,
  EndTransactionResponse,
} from "../../../gen/gantry/v1/producer_pb.js";
import type { TopicStatus } from "../../../gen/gantry/v1/topic_pb.js";
import type { Outcome, TransactionOptions } from "../../../gen/gantry/v1/transaction_pb.js";
import type { Caller } from "./access/caller.js";
import { GantryError } from "./errors.js";
import type { LeaseSpan, MessageId } from "./ids.js";
import type { IncomingMessage } from "./encoding/message-scan.js";
import type { EncodedResponse } from "./encoding/wire.js";
import type { SendOutcome } from "./encoding/send-results.js";

/** One topic of a batch. Its messages follow those of the part before. */
export interface BatchPart {
  readonly topic: TopicDefinition;
  /** The index after its last message. */
  readonly end: number;
}

/** Messages for one topic, whose queues may be on any shard. */
export interface TopicBatch {
  readonly topic: TopicDefinition;
  readonly messages: readonly IncomingMessage[];
}

export interface EmittedBatch extends TopicBatch {
  /** For each message, the number of the lease that emits it. */
  readonly sources: readonly number[];
}

export interface SendBatch {
  readonly topic: TopicDefinition;
  /** For a numbered batch of several topics, each once. `topic` is the first. */
  readonly parts?: readonly BatchPart[];
  /**
   * A message's `queue` is one of this shard's, or -1 if any will do. A message that was already refused keeps its place
   * as an error and comes back as it is, so that a resend lines up with the first try.
   */
  readonly messages: readonly (IncomingMessage | GantryError)[];
  /** With every default filled in. */
  readonly transaction?: TransactionOptions;
  readonly sequence?: BatchSequence;
  /** The principal that a transaction is to belong to. Here and below, an owner is empty without authentication. */
  readonly owner?: string;
  /** Another shard has referred its messages here. Its numbers may have gaps, and the caller keeps them in order. */
  readonly isRelayed?: boolean;
  /** For a transaction of several messages, of which `messages` has the first. They wait with it, on its shard. */
  readonly others?: readonly TopicBatch[] | undefined;
}

/** Only a shard's outbox has a producer id of this size. A client's has 16 bytes. */
export const OUTBOX_PRODUCER_BYTES = 20;
/** The start of an outbox's producer id, which stays the same when its batch follows a moved key to another shard. */
export const OUTBOX_PREFIX_BYTES = 8;

/** An outbox's batch is already acknowledged, so none of its messages may be refused, or lost in a failover. */
export function isFromOutbox({ sequence }: Pick<SendBatch, "sequence">): boolean {
  return sequence?.producer.length === OUTBOX_PRODUCER_BYTES;
}

export function partsOf({ topic, messages, parts }: SendBatch): readonly BatchPart[] {
  return parts ?? [{ topic, end: messages.length }];
}

export interface GroupRef {
  readonly topic: TopicDefinition;
  readonly group: GroupDefinition;
}

export interface JoinOptions {
  /** The same on every shard of one pull. */
  readonly id: string;
  readonly name: string;
  /** 0 if the client did not say. */
  readonly concurrency: number;
  /** With a concurrency: the member is sent at least this many, whatever its pace. */
  readonly minPrefetch?: number;
  readonly keepsSequence: boolean;
  /** Its responses may hold runs in place of messages. Only the sink looks at this. */
  readonly wantsRuns?: boolean;
  /** Its leases last as long as the group allows. */
  readonly renewsLeases?: boolean;
  /** Its sink is told which leases end, and not only how many. */
  readonly reportsEnded?: boolean;
  /** A lease that runs out costs an attempt, but no backoff: the member chose the deadline as the time to try again. */
  readonly retriesExpiredAtOnce?: boolean;
  /** It fetches first deliveries by their offsets, and is leased only what has failed. No other kind can join it. */
  readonly retriesOnly?: boolean;
  /** Where a new unnamed member of a broadcast group starts. Default: the latest message. */
  readonly start?: Position | undefined;
  /** Nobody else can settle its leases. */
  readonly owner?: string;
}

/**
 * Consecutive messages of one stored run, where they lie: `bytes[start, end)` holds `count` of them, each a varint length
 * and a gantry.v1.Message. Their offsets and serials count up from the first. The bytes are shared, and never change.
 */
export interface RunSlice {
  readonly bytes: Buffer;
  readonly start: number;
  readonly end: number;
  readonly count: number;
  readonly queue: number;
  readonly firstOffset: number;
  readonly storedAtMs: number;
  readonly epoch: number;
  readonly firstSerial: number;
}

/** A slice whose messages have the leases numbered from `firstLease`, and are all at the same attempt. */
export interface LeasedSlice extends RunSlice {
  readonly firstLease: number;
  /** Counts from 1. */
  readonly attempt: number;
  /** By the wall clock. The SDK times leases by its own clock, and leaves this out. */
  readonly leaseEndsAtMs?: number;
  /** As in gantry.v1.MessageRun. Each is 0 for most slices. */
  readonly priority?: number;
  readonly sentAtMs?: number;
}

/** What a shard sends one member in one step. The sink keeps the arrays. */
export interface Delivery {
  /** The member's handle. */
  readonly member: string;
  /** Leases that the shard has ended. They take effect before the slices. */
  readonly withdrawn: readonly LeaseSpan[];
  /** In the order of their leases, which are consecutive. */
  readonly slices: readonly LeasedSlice[];
  /** Other members are idle: asks this one to release what it has not started. */
  readonly recall?: boolean;
}

/** Where one shard's share of a pull goes. The shard calls it synchronously, so shards can share one budget. */
export interface PullSink {
  /** How many more messages may go out now: 0 at either limit, and while the stream's buffer is full. */
  roomMessages(): number;
  /** How many more bytes may. The last message may overshoot. */
  roomBytes(): number;
  /**
   * Messages have been leased: count them now. They follow in `deliver`, within the same tick. `bytes` is their size,
   * with or without their length prefixes.
   */
  charge(messages: number, bytes: number): void;
  /**
   * Leases have ended, for whatever reason. In sum, a shard refunds exactly what it charged. With `reportsEnded`, `ended`
   * has their numbers, as pairs of a first and an end.
   */
  refund(messages: number, bytes: number, ended?: readonly number[]): void;
  /**
   * The sink divides a delivery of any size into responses. Deliver after about 1 MiB and ask for room again, so that a
   * slow link stops the leasing.
   */
  deliver(delivery: Delivery): void;
  changed(group: Group): void;
  /** The shard has ended the membership. */
  end(error: GantryError): void;
  /** The member has asked to end its pull, and all that it held is settled and committed. */
  drained?(): void;
  /** The shard has a message that this member could take, and found no room at all. */
  starved?(): void;
  /**
   * A message for this member waits for the group's limits or to be read again, or does so no longer. Meanwhile the member
   * should keep its room.
   */
  heldBack?(isHeldBack: boolean): void;
  /** A shard in another process cannot call the sink synchronously. It works on credit, and reports here instead. */
  readonly account?: CreditAccount;
}

export interface Amount {
  readonly messages: number;
  readonly bytes: number;
}

/** What a shard has done with a pull's credit since its last report. */
export interface CreditReport {
  /** An encoded PullResponse, or empty. */
  readonly response: EncodedResponse;
  /** The messages in it, and the size of the last, or less. */
  readonly leased: Amount;
  readonly lastBytes: number;
  /** Credit that it has spent or gives back. */
  readonly surrendered: Amount;
  /** Leases that have ended. */
  readonly refunded: Amount;
  /** Their numbers, as in `PullSink.refund`. */
  readonly ended: number[];
  /** It has a message for the member, and no credit. */
  readonly starved: boolean;
}

export interface CreditAccount extends Pick<PullSink, "changed" | "end" | "drained"> {
  report(report: CreditReport): void;
}

/** Neither method reports before it returns. */
export interface CreditHolder {
  grant(amount: Amount): void;
  /** Give back the credit that there is no use for now. */
  recall(): void;
}

export interface Membership {
  readonly handle: string;
  /** The sink may have room again. Cheap, and never calls the sink before it returns. */
  wake(): void;
  /**
   * The stream is over. "lost" marks its messages as suspect, unless the member had said that it was leaving; "stopped"
   * is for when the broker itself ends the stream. Doing it twice is harmless.
   */
  leave(reason: "lost" | "stopped"): void;
  /** Set by a shard in another process. */
  readonly remoteCredit?: CreditHolder;
}

export type Settlement =
  | { readonly kind: "ack" }
  | { readonly kind: "nack"; readonly error: string; readonly delayMs: number | undefined; readonly giveUp: boolean }
  | { readonly kind: "defer"; readonly delayMs: number }
  /** A `durationMs` of 0 means the group's timeout. */
  | { readonly kind: "extend"; readonly durationMs: number }
  | { readonly kind: "release"; readonly leavingMembers: readonly string[]; readonly endsPull?: boolean };

export interface CheckSink {
  /** As in CheckTransactionsRequest. */
  readonly answersUnknown?: boolean;
  /** False while the stream's buffer is full. Nothing is sent then, and nothing counts. */
  hasRoom(): boolean;
  deliver(check: CheckTransactionsResponse): void;
  end(error: GantryError): void;
}

/** One shard's part of a listing. `token` is the shard's own, and empty at first. */
export interface Page {
  readonly size: number;
  readonly token: string;
}

/**
 * What a shard's leader does for callers. Arguments have been validated. Each call covers the queues on this shard and
 * ignores others that it is told of, logs any definition newer than the one it has, and settles only once what it wrote
 * or saw is committed. Failures are GantryErrors.
 */
export interface ShardApi {
  readonly id: number;

  defineTopic(topic: TopicDefinition): Promise<void>;
  /** Also carries out the definition's seek. A new group's start is fixed when this settles. */
  defineGroup(ref: GroupRef): Promise<void>;
  /** Ends its streams. Later calls with that id get TOPIC_NOT_FOUND. Dropping an unknown id succeeds. */
  dropTopic(topicId: string): Promise<void>;
  dropGroup(groupId: string): Promise<void>;

  /**
   * One outcome for each message. Batches are stored in the order of the calls. The caller bounds what is in flight, and
   * follows referrals: see cluster/routing/relay-send.ts.
   */
  send(batch: SendBatch): Promise<SendOutcome[]>;
  /** `Outcome.UNKNOWN` ends nothing, and makes the last check-back count. */
  endTransaction(id: MessageId, outcome: Outcome, caller?: Caller): Promise<EndTransactionResponse>;
  /** Only asks about the owner's transactions. Returns the function that ends the watch. */
  watchTransactions(group: string, producer: string, sink: CheckSink, owner?: string): () => void;
  cancelDelayed(topic: TopicDefinition, id: MessageId): Promise<boolean>;

  /** Nothing is delivered before the first `wake`. */
  join(ref: GroupRef, options: JoinOptions, sink: PullSink): Promise<Membership>;
  /** Takes effect in the order of the calls. Returns the leases that had already ended, except a repeated ack's. */
  settle(leases: readonly LeaseSpan[], settlement: Settlement, owner?: string): Promise<LeaseSpan[]>;
  /** Like `settle` with an ack, for one member. The append that acknowledges a lease also takes in what it emits. */
  ackAndSend(leases: readonly LeaseSpan[], emitted: readonly EmittedBatch[], owner?: string): Promise<LeaseSpan[]>;
  /** Encoded ReadResponses, read as they are asked for. No heartbeats. Ends quietly when `signal` aborts. */
  read(topic: TopicDefinition, request: ReadRequest, signal: AbortSignal): AsyncIterable<Buffer>;

  /**
   * This shard's part of an Admin method, as engine/shard/admin-calls.ts defines it. A new method uses this call. The methods
   * below have calls of their own, which nodes of release 0.1.0 also understand.
   */
  administer<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    subject: GroupRef | { readonly topic: TopicDefinition },
    request: MessageShape<Input>,
  ): Promise<MessageShape<Output>>;
  /** One page of every topic's and group's figures. It waits for no commit. 0.1.0 lacks this and `countRunning`. */
  survey(token: string): Promise<ShardSurvey>;
  /** How many of the chosen failed messages are being tried right now. */
  countRunning(ref: GroupRef, selection: Selection): Promise<number>;
  describeTopic(topic: TopicDefinition): Promise<TopicStatus>;
  purgeTopic(topic: TopicDefinition): Promise<number>;
  describeGroup(ref: GroupRef): Promise<GroupStatus>;
  /** What a seek would do. Fails with OFFSET_OUT_OF_RANGE for an offset that the queue does not hold. */
  previewSeek(ref: GroupRef, to: Position, queues: readonly number[]): Promise<QueueMove[]>;
  retry(ref: GroupRef, selection: Selection): Promise<number>;
  skip(ref: GroupRef, selection: Selection): Promise<number>;

  /** A page of this or of `find` fills up to one response: do not join two shards' full pages. */
  listDeadLetters(ref: GroupRef, selection: Selection, page: Page): Promise<ListDeadLettersResponse>;
  redriveDeadLetters(ref: GroupRef, selection: Selection, token: string): Promise<RedriveDeadLettersResponse>;
  purgeDeadLetters(ref: GroupRef, selection: Selection, token: string): Promise<PurgeDeadLettersResponse>;
  listTransactions(request: ListTransactionsRequest, page: Page): Promise<ListTransactionsResponse>;
  /** Finding nothing is an empty page. An offset below the earliest fails with OFFSET_OUT_OF_RANGE. */
  find(topic: TopicDefinition, request: FindMessagesRequest, page: Page): Promise<FindMessagesResponse>;
  /** Offset by queue. */
  findOffsets(topic: TopicDefinition, at: Position): Promise<Map<number, number>>;
}

/** Finds the leader of a shard, wherever it runs. It may throw while there is none. */
export type FindShard = (id: number) => Pick<ShardApi, "administer"> | undefined;

/** Sends a numbered batch to the leader of a shard, wherever it runs, and follows its referrals. */
export type SendToShard = (id: number, batch: SendBatch) => Promise<SendOutcome[]>;

/** The caller runs a later release than the shard's leader. */
export function unknownShardCall(shard: number): GantryError {
  return new GantryError("FORMAT_UNSUPPORTED", `The leader of shard ${shard} does not know this call.`, {
    hint: "Run the same release of Gantry on every node.",
  });
}
