import type { Message, PendingMessage } from "../messages/types.js";

/** A listing is fetched a page at a time, as the loop asks for it. */
export interface Paged {
  /** Default 100, at most 1,000. */
  pageSize?: number;
}

/** A message that a group gave up on. */
export interface DeadLetter {
  message: Message;
  attempts: number;
  /** The last one. */
  error: string;
  diedAt: Date;
  /** In a broadcast group, the member that gave up. */
  member: string | undefined;
  /** The rest of its sequence waits for it. */
  blocking: boolean;
}

/** Chooses undecided transactions. Default: all. */
export interface TransactionQuery extends Paged {
  topic?: string;
  transactionGroup?: string;
  parkedOnly?: boolean;
  /** Fills in each `preview`, on topics that the caller may consume. */
  withPreviews?: boolean;
  /** Text that the id, the topic, the transaction group or the preview contains, in any letter case. */
  search?: string;
}

/** A half message with no outcome yet. */
export interface UndecidedTransaction {
  /** The message's id. */
  id: string;
  topic: string;
  transactionGroup: string;
  /** For a transaction of several messages: how many it has beside the first, and the topics that only they go to. */
  others?: { messages: number; topics: string[] };
  preparedAt: Date;
  /** Check-backs sent so far. */
  checks: number;
  /** No more check-backs are sent: it waits for an operator. */
  parked: boolean;
  /** Only with `withPreviews`. `body` is the first 1,024 of `bodyBytes` bytes. */
  preview?: {
    tag: string | undefined;
    orderKey: string | undefined;
    lookupKeys: string[];
    body: Uint8Array;
    bodyBytes: number;
  };
}

/** Looks messages up by exactly one of: `id`, `lookupKey`, `orderKey`, `delayed`, or `queue` with `offset`. */
export interface FindQuery extends Paged {
  topic: string;
  /** Also finds a pending delayed message or an undecided half message. */
  id?: string;
  /** Also finds pending delayed messages. */
  lookupKey?: string;
  orderKey?: string;
  queue?: number;
  offset?: number;
  /** Every pending delayed message, or with `lookupKey` those that have it. Soonest first within each shard. */
  delayed?: boolean;
  /** With a key: only messages stored at or after this. */
  since?: Date;
  /** With a key: only messages stored before this. */
  until?: Date;
  /** Only messages whose id, tag, keys or body contain this text, in any letter case. */
  search?: string;
}

/** Where one message stands in one group. */
export interface Standing {
  group: string;
  /** In a broadcast group, the member. */
  member: string | undefined;
  /**
   * Only `"acknowledged"` means that a member processed it. `"purged"` was a dead letter, `"missed"` could not be read
   * when its turn came, and `"unknown"` is settled with nothing to say how.
   */
  state:
    | "waiting"
    | "in-flight"
    | "retrying"
    | "deferred"
    | "acknowledged"
    | "dead"
    | "filtered"
    | "skipped"
    | "purged"
    | "passed-by-seek"
    | "before-start"
    | "missed"
    | "expired"
    | "unknown";
  /** Failed attempts so far. They and the last error are kept for a message that was given up, not for an acknowledged one. */
  attempts: number;
  error: string | undefined;
  retryAt: Date | undefined;
}

/** The result of a lookup. */
export interface FoundMessage {
  message: Message | PendingMessage;
  state: "enqueued" | "delayed" | "undecided";
  /** For an enqueued message. */
  standings: Standing[];
  /** There are more groups and broadcast members than fit, and the rest are left out. */
  standingsCut?: true;
  /** For a delayed one. */
  dueAt: Date | undefined;
}
