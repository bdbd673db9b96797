import type { GantryError } from "../../common/model/errors.js";
import type { CallOptions, CloseOptions, OutgoingMessage, PendingMessage } from "../messages/types.js";

/** Proof that a message is on disk. */
export interface Receipt {
  /** Opaque. Also names the message to `cancelDelayed` and `findMessages`. */
  id: string;
  queue: number;
  /** `undefined` for a delayed message, which takes its offset when it is due. */
  offset: number | undefined;
  /** The idempotency key was used before: nothing was stored, and this is the receipt of the first message. */
  duplicate: boolean;
}

/** A message with its topic, for a transaction of several. */
export interface TopicMessage extends OutgoingMessage {
  topic: string;
}

/** How a local transaction ended. After `"unknown"` the broker asks again later. */
export type CheckAnswer = "commit" | "rollback" | "unknown";

/** The circumstances of a check-back. */
export interface CheckContext {
  /** Counts this transaction's check-backs from 1. It is 0 when the work of `transaction` has just thrown. */
  readonly checks: number;
  /** All of the transaction's messages, topic by topic. Each has the transaction's id, and only the first its queue. */
  readonly messages: readonly PendingMessage[];
  /** Aborts when the check has run past `checkTimeoutMs`, or the producer closes. */
  readonly signal: AbortSignal;
}

/** Settings of a producer. Those from `transactionGroup` on are for transactions only. */
export interface ProducerOptions<Answer extends CheckAnswer = CheckAnswer> {
  /** How many bytes of unanswered sends make `waitForRoom` wait. At 8 times this, `send` refuses. Default 32 MiB. */
  bufferBytes?: number;
  /** Names the producers that can answer a check-back for each other. `prepare` and `transaction` need it. */
  transactionGroup?: string;
  /** Says how the local transaction behind a half message ended. Throwing counts as `"unknown"`. */
  checkTransaction?: (message: PendingMessage, context: CheckContext) => Answer | Promise<Answer>;
  /** The wait before the first check-back. Default 6 s. */
  firstCheckMs?: number;
  /** The wait between check-backs. Default 30 s. */
  checkIntervalMs?: number;
  /** After this many checks that end in `"unknown"` a transaction is parked for an operator. Default 15. */
  maxChecks?: number;
  /** How long one `checkTransaction` call is waited for. Default 30 s. */
  checkTimeoutMs?: number;
  /** Called for failed checks, transactions left undecided and a lost check-back stream. Default: a process warning. */
  onError?: (error: GantryError | Error) => void;
}

/** A half message: durable, and invisible until it is committed. After `prepareAll`, the first stands for them all. */
export interface Transaction {
  /** The message's id. */
  readonly id: string;
  readonly queue: number;
  /**
   * The idempotency key was used before, and the first message was not rolled back or cancelled. Do not run the local
   * transaction again.
   */
  readonly duplicate: boolean;
  /** Makes the message visible. Repeating it succeeds; after a rollback it fails with `TRANSACTION_CONFLICT`. */
  commit(options?: CallOptions): Promise<Receipt>;
  /** Drops the message. Repeating it succeeds; after a commit it fails with `TRANSACTION_CONFLICT`. */
  rollback(options?: CallOptions): Promise<void>;
}

/** The local side of `Producer.transaction`. */
export type TransactionWork<T> = (transaction: {
  /** The message's id. */
  readonly id: string;
  /** Always `false`: the work is not run for a duplicate. */
  readonly duplicate: boolean;
  /** Drops the message. For work that is certain that it has changed nothing, before it throws. */
  rollback(this: void): Promise<void>;
}) => T | Promise<T>;

/** Sends messages. Keep one for the life of the process: it batches whatever is sent at the same time. */
export interface Producer {
  /**
   * Stores a message once, and resolves when it is on disk. Sends with one order key are stored in the order of the
   * calls, awaited or not. A failure is a `GantryError` whose `outcomeUnknown` says whether it may have been stored.
   */
  send(topic: string, message: OutgoingMessage, options?: CallOptions): Promise<Receipt>;
  /**
   * Like a `send` of each message in turn, but faster, and with one promise for all the receipts, in order. It is not
   * atomic: if any fails, it rejects with a `SendBatchError`, whose `results` say which are stored. If a message is
   * invalid, none is sent.
   */
  sendBatch(topic: string, messages: readonly OutgoingMessage[], options?: CallOptions): Promise<Receipt[]>;
  /** Resolves once less than `bufferBytes` is unanswered. Await it in a loop that does not await its sends. */
  waitForRoom(): Promise<void>;
  /** Resolves once every send made so far has succeeded or failed. */
  flush(): Promise<void>;
  /** Cancels a delayed message. `true`: it will never be delivered. `false`: it has already been enqueued. */
  cancelDelayed(topic: string, id: string, options?: CallOptions): Promise<boolean>;
  /** Cancels every pending delayed message that has the lookup key, and resolves with how many it cancelled. */
  cancelDelayed(topic: string, by: { lookupKey: string }, options?: CallOptions): Promise<number>;
  /** Stores a half message. Run the local transaction next, then commit or roll back. */
  prepare(topic: string, message: OutgoingMessage, options?: CallOptions): Promise<Transaction>;
  /**
   * Stores several half messages with one outcome and one check-back, or none of them. They may be for several topics,
   * and may be delayed, counted from the commit. The first message's idempotency key is the transaction's.
   */
  prepareAll(messages: readonly TopicMessage[], options?: CallOptions): Promise<Transaction>;
  /**
   * Prepares a half message, runs `work`, and commits if it returns. No check-back is answered while it runs.
   *
   * If `work` throws, so does this. The local commit may still have happened, so `checkTransaction` is asked at once
   * and decides. A producer without one leaves the message undecided.
   */
  transaction<T>(
    topic: string,
    message: OutgoingMessage & { idempotencyKey?: undefined },
    work: TransactionWork<T>,
    options?: CallOptions,
  ): Promise<Receipt & { result: T }>;
  /**
   * With an idempotency key that was used before, `work` is not run: `duplicate` is true and there is no `result`. While
   * that first transaction is undecided, this fails with `TRANSACTION_UNDECIDED`.
   */
  transaction<T>(
    topic: string,
    message: OutgoingMessage,
    work: TransactionWork<T>,
    options?: CallOptions,
  ): Promise<Receipt & ({ duplicate: false; result: T } | { duplicate: true; result: undefined })>;
  /** Like `transaction`, with the messages of `prepareAll`. */
  transactionAll<T>(
    messages: readonly TopicMessage[],
    work: TransactionWork<T>,
    options?: CallOptions,
  ): Promise<Receipt & ({ duplicate: false; result: T } | { duplicate: true; result: undefined })>;
  /** Waits for pending sends, fails those left at the deadline with `CLOSED`, and stops answering check-backs. */
  close(options?: CloseOptions): Promise<void>;
}
