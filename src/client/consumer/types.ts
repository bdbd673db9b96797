import type { GantryError } from "../../common/model/errors.js";
import type { GroupMode, GroupOrder } from "../admin/types-admin.js";
import type { CloseOptions, Delivery, MessageFilter, Position } from "../messages/types.js";

/**
 * Joins a group, and creates it if it is new. `mode`, `order`, `tags` and `filter` belong to the group: leave them out
 * to take its own, since one that differs is refused with `GROUP_MISMATCH`.
 */
export interface ConsumeOptions extends MessageFilter {
  /**
   * A name, a pattern such as `"orders.*"`, or an array of both. With several, it joins the group of that name in each
   * topic that it may consume, also in those created later, and they share `concurrency` and `prefetch` fairly.
   */
  topic: string | readonly string[];
  group: string;
  /**
   * How many handlers run at once; default 1. For `messages`, how many yielded messages may be unsettled; default 16.
   * Messages of one sequence never run side by side.
   */
  concurrency?: number;
  mode?: GroupMode;
  order?: GroupOrder;
  /** Shown to operators. A broadcast group keeps progress under it. */
  member?: string;
  /**
   * Where a new group starts (default `"earliest"`), and where an unnamed member of a broadcast group does (default
   * `"latest"`). Otherwise it is ignored.
   */
  from?: Position;
  /** Starts exactly this many messages, then closes by itself. The others go back at no cost in attempts. */
  limit?: number;
  /**
   * The most messages held from one broker, running or waiting. Default 65,536. The broker sends only as
   * many as the member's pace calls for.
   */
  prefetch?: number;
  /** Closes the consumer when it aborts. */
  signal?: AbortSignal;
  /**
   * Hears of what the consumer rides through: a handler that threw or a lost lease (both with the message), and a lost
   * connection. Default: a process warning, at most one in 10 s.
   */
  onError?: (error: GantryError | Error, message?: Delivery) => void;
}

/** Settings of a consumer with a batch handler. */
export interface ConsumeBatchesOptions extends ConsumeOptions {
  /** The most messages in one batch. A batch never waits to fill up. Default 100. */
  batchSize?: number;
}

/** Returning acknowledges the message. Throwing retries it: see also `DeferError`, `RetryLaterError` and `GiveUpError`. */
export type Handler = (message: Delivery) => unknown;

/**
 * Returning acknowledges the whole batch, and throwing retries it. Messages of one sequence are in order in it. A
 * retried message comes in a batch of its own, so that one bad message does not take its neighbours with it.
 */
export type BatchHandler = (messages: Delivery[]) => unknown;

/** A running member of a group. */
export interface Consumer {
  /** Resolves once it has joined the group. Rejects if it never does. */
  readonly ready: Promise<void>;
  /** Resolves once it has closed. Rejects on a fatal error, such as a deleted group. If the program never looks at that, its exit code is 1. */
  readonly closed: Promise<void>;
  /** Finishes running handlers within the deadline, stores their results, and hands back the rest. */
  close(options?: CloseOptions): Promise<void>;
}

/** How an attempt failed. */
export interface NackOptions {
  /** What went wrong, for operators. */
  error?: string | Error;
  /** Replaces the group's backoff for this attempt. */
  delayMs?: number;
  /** Makes it a dead letter now. */
  giveUp?: boolean;
}

/**
 * A message to settle by hand, once. Each call resolves when the broker has stored the result and rejects with
 * `LEASE_LOST` if it came too late; there is no need to await it.
 */
export interface LeasedMessage extends Delivery {
  /** Marks it as done. */
  ack(): Promise<void>;
  /** Counts a failed attempt. */
  nack(options?: NackOptions): Promise<void>;
  /** Puts it back for `delayMs`, at no cost in attempts. The rest of its sequence waits for it. */
  defer(delayMs: number): Promise<void>;
  /** Hands it back at no cost in attempts. */
  release(): Promise<void>;
}

/**
 * Yields the next message of a sequence once the one before it is settled. Leaving the loop closes it, and costs the
 * message in hand an attempt if it is not settled. Call its `release()` first to leave for free.
 */
export interface MessageStream extends Consumer, AsyncIterable<LeasedMessage> {}

/** Messages that a read could not hand out. */
export interface Gap {
  queue: number;
  /** The first one missing. */
  offset: number;
  count: number;
  /** `DATA_DAMAGED`, or `OFFSET_OUT_OF_RANGE` if retention overtook the read. */
  error: GantryError;
}

/** Says that a half message was prepared, or how it ended. It has no body. */
export interface TransactionNotice {
  /** The message's id. */
  id: string;
  state: "prepared" | "committed" | "rolled-back";
  transactionGroup: string;
  tag: string | undefined;
  orderKey: string | undefined;
  lookupKeys: string[];
  queue: number;
  /** After a commit. */
  offset: number | undefined;
  time: Date;
}

/** Reads a topic with no group and no state. */
export interface ReadOptions extends MessageFilter {
  topic: string;
  /** Only this queue, or these. Default: all. */
  queue?: number | readonly number[];
  /** With one `queue`, also an offset. Default `"earliest"`, which is also where a queue without an offset starts. */
  from?: Position | number;
  /** Stops before this place. With one `queue`, also an offset. */
  until?: Position | number;
  /** Waits for new messages. Otherwise the read ends where the topic ended when it began. */
  follow?: boolean;
  /**
   * Reads from in-sync replicas, to spare the leaders: those on the broker of this name, or with `true` on any follower.
   * A shard with no such replica is read from its leader. A replica may hear of the newest messages a moment late.
   */
  preferReplica?: boolean | string;
  /** Ends the loop, without an error, when it aborts. */
  signal?: AbortSignal;
  /** Hears of messages that are damaged or gone, and lets the read go on. Without it, any gap but OFFSETS_JUMPED throws. */
  onGap?: (gap: Gap) => void;
  /** Opts in to notices of the last 24 hours' transactions. It is called as the loop reaches them. */
  onTransactionNotice?: (notice: TransactionNotice) => void;
  /** Hears of a lost connection, after which the read resumes exactly where it was. */
  onError?: (error: GantryError) => void;
}
