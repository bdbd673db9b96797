/**
 * The SDK's producer: sends, cancellations and transactions. When a transaction's work throws, the producer never
 * assumes that the work did nothing: only `checkTransaction` or the work's own `rollback` decides.
 */
import { Producer as ProducerService } from "../../../gen/gantry/v1/producer_pb.js";
import { GantryError, withOutcome } from "../../common/model/errors.js";
import { parseMessageId, randomId } from "../../common/model/ids.js";
import { CheckBackResponder, LocalWork } from "./check-backs.js";
import {
  callback,
  checkFields,
  invalid,
  named,
  type Rules,
  text,
  uint32,
  uint64,
  waitMs,
  integer,
} from "../../common/model/check.js";
import { closeTimeoutMs } from "../options.js";
import type { Connection } from "../connection/connection.js";
import { closedError, reporter } from "../connection/failures.js";
import { DecodedMessage, withoutOffset } from "../messages/message-decoder.js";
import { encodeAll, type EncodedMessage, encodeMessage, Preparer } from "./prepare-all.js";
import { SendIntake, type TransactionInit } from "./send-intake.js";
import { activeTracing } from "../tracing.js";
import { endTransaction } from "./transactions.js";
import type {
  CallOptions,
  CloseOptions,
  OutgoingMessage,
  PendingMessage,
  Producer,
  ProducerOptions,
  Receipt,
  TopicMessage,
  Transaction,
  TransactionWork,
} from "../types.js";
import { within } from "../waiting.js";

const BUFFER_BYTES = 32 * 1024 * 1024;

const RULES: Rules<ProducerOptions> = {
  bufferBytes: integer(1),
  transactionGroup: named("transaction group"),
  checkTransaction: callback,
  firstCheckMs: uint64,
  checkIntervalMs: uint64,
  maxChecks: uint32,
  checkTimeoutMs: waitMs,
  onError: callback,
};

function needsGroup(what: string): GantryError {
  return invalid(`${what} needs a transaction group.`, 'Make the producer with { transactionGroup: "NAME" }.');
}

function transactionInit(options: ProducerOptions, producer: string): TransactionInit | undefined {
  const { transactionGroup: group, firstCheckMs, checkIntervalMs, maxChecks } = options;
  const big = (value: number | undefined): bigint | undefined => (value === undefined ? undefined : BigInt(value));
  if (group === undefined) return undefined;
  return { group, producer, firstCheckMs: big(firstCheckMs), checkIntervalMs: big(checkIntervalMs), maxChecks };
}

/** The message as a check-back would bring it, as of now. */
function snapshot({ topic, bytes }: EncodedMessage): PendingMessage {
  return withoutOffset(new DecodedMessage(topic, bytes, 0, bytes.length));
}

export class GantryProducer implements Producer {
  private readonly intake: SendIntake;
  private readonly transactionInit: TransactionInit | undefined;
  private readonly checkBacks: CheckBackResponder | undefined;
  private readonly work: LocalWork = new LocalWork();
  /** What `close` waits for beside sends: transactions, their outcomes and cancellations. */
  private readonly calls: Set<Promise<unknown>> = new Set();
  private readonly report: (error: Error) => void;
  private preparer: Preparer | undefined;
  private isSending: boolean = false;

  /** A producer is in `active` only while it has something to close, so making one for each request leaks nothing. */
  constructor(
    private readonly connection: Connection,
    options: ProducerOptions,
    private readonly active: Set<Producer>,
  ) {
    checkFields("the options of producer", options, RULES);
    if (options.checkTransaction && options.transactionGroup === undefined) throw needsGroup("checkTransaction");
    const name = randomId();
    this.report = reporter("Producer", options.onError);
    this.transactionInit = transactionInit(options, name);
    this.intake = new SendIntake(connection, options.bufferBytes ?? BUFFER_BYTES, (busy: boolean): void => {
      this.isSending = busy;
      this.noteActivity();
    });
    if (!options.checkTransaction) return;
    this.checkBacks = new CheckBackResponder(connection, name, { ...options }, this.work);
    active.add(this);
  }

  send(topic: string, message: OutgoingMessage, options?: CallOptions): Promise<Receipt> {
    return this.submit(topic, message, options);
  }

  sendBatch(topic: string, messages: readonly OutgoingMessage[], options?: CallOptions): Promise<Receipt[]> {
    const send = (all: readonly OutgoingMessage[]): Promise<Receipt[]> => this.intake.sendBatch(topic, all, options);
    return activeTracing()?.sendBatch(topic, messages, this.connection.addressOf(), send) ?? send(messages);
  }

  waitForRoom(): Promise<void> {
    return this.intake.ledger.waitForRoom();
  }

  flush(): Promise<void> {
    return this.intake.ledger.flush();
  }

  cancelDelayed(topic: string, id: string, options?: CallOptions): Promise<boolean>;
  cancelDelayed(topic: string, by: { lookupKey: string }, options?: CallOptions): Promise<number>;
  async cancelDelayed(topic: string, id: string | { lookupKey: string }, options?: CallOptions): Promise<unknown> {
    named("topic")(topic, "The topic");
    const { cancelDelayed } = ProducerService.method;
    if (typeof id === "object") {
      checkFields("what to cancel", id, { lookupKey: text }, ["lookupKey"]);
      if (id.lookupKey === "") throw invalid("lookupKey is empty.", "Give the key that the messages were sent with.");
      const byKey = this.connection.call(cancelDelayed, { topic, lookupKey: id.lookupKey }, options);
      return Number((await this.track(byKey)).count);
    }
    text(id, "The message's id");
    const shard = parseMessageId(id)?.shard;
    const call = this.connection.call(cancelDelayed, { topic, id }, options, shard);
    return (await this.track(call)).cancelled;
  }

  async prepare(topic: string, message: OutgoingMessage, options?: CallOptions): Promise<Transaction> {
    if (!this.transactionInit) throw needsGroup("A transaction");
    return this.transactionOf(await this.submit(topic, message, options, this.transactionInit), topic);
  }

  async prepareAll(messages: readonly TopicMessage[], options?: CallOptions): Promise<Transaction> {
    return this.prepareEncoded(encodeAll(messages), options);
  }

  transaction<T>(
    topic: string,
    message: OutgoingMessage,
    work: TransactionWork<T>,
    options?: CallOptions,
  ): Promise<Receipt & { duplicate: false; result: T }>;
  async transaction<T>(
    topic: string,
    message: OutgoingMessage,
    work: TransactionWork<T>,
    options?: CallOptions,
  ): Promise<Receipt & { result: T | undefined }> {
    callback(work, "The transaction's work");
    const copy = snapshot(encodeMessage(topic, message));
    return this.run(this.prepare(topic, message, options), [copy], work, options);
  }

  transactionAll<T>(
    messages: readonly TopicMessage[],
    work: TransactionWork<T>,
    options?: CallOptions,
  ): Promise<Receipt & { duplicate: false; result: T }>;
  async transactionAll<T>(
    messages: readonly TopicMessage[],
    work: TransactionWork<T>,
    options?: CallOptions,
  ): Promise<Receipt & { result: T | undefined }> {
    callback(work, "The transaction's work");
    const encoded = encodeAll(messages);
    return this.run(this.prepareEncoded(encoded, options), encoded.map(snapshot), work, options);
  }

  async close(options: CloseOptions = {}): Promise<void> {
    const timeoutMs = closeTimeoutMs(options);
    this.intake.accepting = false;
    await within(this.settled(), timeoutMs);
    this.intake.close();
    this.isSending = false;
    this.checkBacks?.close();
    this.active.delete(this);
  }

  private submit(
    topic: string,
    message: OutgoingMessage,
    options?: CallOptions,
    init?: TransactionInit,
  ): Promise<Receipt> {
    const tracing = activeTracing();
    if (!tracing) return this.intake.send(topic, message, options, init);
    const addressOf = (shard?: number): string => this.connection.addressOf(shard);
    return tracing.send(topic, message, addressOf, (traced: OutgoingMessage) =>
      this.intake.send(topic, traced, options, init),
    );
  }

  private async prepareEncoded(messages: readonly EncodedMessage[], options?: CallOptions): Promise<Transaction> {
    if (!this.transactionInit) throw needsGroup("A transaction");
    if (!this.intake.accepting) throw closedError("producer");
    this.preparer ??= new Preparer(this.connection);
    return this.transactionOf(await this.track(this.preparer.prepare(messages, this.transactionInit, options)));
  }

  /**
   * With `topic`, the outcome may travel on a send stream. A transaction of several messages leaves it out: its commit
   * waits for other shards, and would hold up the stream's later answers.
   */
  private transactionOf(receipt: Receipt, topic?: string): Transaction {
    if (receipt.duplicate) return repeated(receipt);
    const { id, queue } = receipt;
    return {
      id,
      queue,
      duplicate: false,
      commit: async (callOptions?: CallOptions): Promise<Receipt> => ({
        id,
        ...(await this.track(endTransaction(this.connection, id, "commit", callOptions, topic)).catch(failedCommit)),
        duplicate: false,
      }),
      rollback: async (callOptions?: CallOptions): Promise<void> => {
        await this.track(endTransaction(this.connection, id, "rollback", callOptions, topic));
      },
    };
  }

  private run<T>(
    prepared: Promise<Transaction>,
    messages: readonly PendingMessage[],
    work: TransactionWork<T>,
    options?: CallOptions,
  ): Promise<Receipt & { result: T | undefined }> {
    const preparing = prepared.then((transaction: Transaction): Transaction => {
      if (!transaction.duplicate) this.work.running.add(transaction.id);
      return transaction;
    });
    this.work.preparing.add(preparing);
    const outcome = preparing
      .finally((): boolean => this.work.preparing.delete(preparing))
      .then((transaction: Transaction) =>
        this.carryOut(transaction, messages, work, { timeoutMs: options?.timeoutMs }),
      );
    return this.track(outcome);
  }

  private async settled(): Promise<void> {
    await this.flush();
    while (this.calls.size > 0) await Promise.allSettled(this.calls);
  }

  private track<T>(call: Promise<T>): Promise<T> {
    this.calls.add(call);
    this.noteActivity();
    return call.finally((): void => {
      this.calls.delete(call);
      this.noteActivity();
    });
  }

  private noteActivity(): void {
    const answersChecks = this.checkBacks !== undefined && this.intake.accepting;
    if (this.isSending || this.calls.size > 0) this.active.add(this);
    else if (!answersChecks) this.active.delete(this);
  }

  private async carryOut<T>(
    transaction: Transaction,
    messages: readonly PendingMessage[],
    work: TransactionWork<T>,
    options: CallOptions,
  ): Promise<Receipt & { result: T | undefined }> {
    const { id, queue, duplicate } = transaction;
    if (duplicate) return { ...(await transaction.commit()), result: undefined };
    let isRolledBack = false;
    const rollback = async (): Promise<void> => {
      await transaction.rollback(options);
      isRolledBack = true;
    };
    let result: T;
    try {
      result = await work({ id, duplicate, rollback });
    } catch (thrown) {
      if (isRolledBack) throw thrown;
      // A database commit whose reply was lost throws too, so a throw does not prove that nothing happened.
      for (const message of messages) Object.assign(message, { id, storedAt: new Date() });
      Object.assign(messages[0]!, { queue });
      if (this.checkBacks) await this.checkBacks.decide({ messages, checks: 0 });
      else this.report(leftUndecided(id, thrown));
      throw thrown;
    } finally {
      this.work.running.delete(id);
    }
    return { ...(await transaction.commit(options).catch(afterWork)), result };
  }
}

/** What `prepare` gives for a key whose first message is enqueued, or will be when it is due. */
function repeated(receipt: Receipt): Transaction {
  const { id, queue } = receipt;
  const reason = `The idempotency key was used before, and its message ${id} cannot be rolled back.`;
  const hint = "Do not run the local transaction when `duplicate` is true.";
  return {
    id,
    queue,
    duplicate: true,
    commit: (): Promise<Receipt> => Promise.resolve(receipt),
    rollback: (): Promise<void> => Promise.reject(new GantryError("TRANSACTION_CONFLICT", reason, { hint })),
  };
}

function leftUndecided(id: string, cause: unknown): GantryError {
  const reason = `The work of transaction ${id} threw, and this producer cannot check whether it took effect.`;
  const hint =
    "Give the producer a checkTransaction. Another of its group, or gantry transaction, can settle this one.";
  return new GantryError("OUTCOME_UNKNOWN", reason, { hint, outcomeUnknown: true, cause });
}

/** Unless it was rolled back, the half message is still there, and a check-back or an operator may yet commit it. */
function failedCommit(error: GantryError): never {
  throw withOutcome(error, error.code !== "TRANSACTION_CONFLICT");
}

/** The caller must not take a failed commit for failed work, and do the work again. */
function afterWork({ code, reason, outcomeUnknown }: GantryError): never {
  const hint =
    code === "TRANSACTION_CONFLICT"
      ? "Have checkTransaction fence the local transaction before it answers rollback."
      : "Do not repeat the work: a check-back or an operator will settle the message.";
  throw new GantryError(code, `The work succeeded, but its message's commit failed: ${reason}`, {
    hint,
    outcomeUnknown,
  });
}
