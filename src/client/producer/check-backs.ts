/**
 * Answers the broker's check-backs with `checkTransaction`. A check-back is never answered while this producer still
 * runs that transaction's work, and only a bounded number of checks run or wait at once.
 */
import {
  CheckTransactionsRequestSchema,
  CheckTransactionsResponseSchema,
  Producer,
} from "../../../gen/gantry/v1/producer_pb.js";
import { GantryError, quote } from "../../common/model/errors.js";
import type { Channel } from "../../common/rpc/client/channel.js";
import { decode, encode } from "../../common/rpc/codec.js";
import { oneOf } from "../../common/model/check.js";
import type { Connection } from "../connection/connection.js";
import { asError, reporter } from "../connection/failures.js";
import { Fifo } from "../../common/util/fifo.js";
import { messageFromProto, withoutOffset } from "../messages/message-decoder.js";
import { ShardStreams, type Subscription } from "../connection/shard-streams.js";
import { endTransaction } from "./transactions.js";
import type { CheckAnswer, PendingMessage, ProducerOptions } from "../types.js";
import { ignore, within } from "../waiting.js";

const CHECK_TIMEOUT_MS = 30_000;
const SLOTS = 16;
/** A check that takes longer runs on without its slot, so that hung ones cannot keep the others waiting. */
const SLOT_MS = 1000;
const RUNNING_MAX = 1024;
/** The streams pause when this many checks are queued. */
const QUEUED_MAX = 32;

const answerRule = oneOf("commit", "rollback", "unknown");

interface Check {
  /** The first is the one that names the transaction. */
  readonly messages: readonly PendingMessage[];
  readonly checks: number;
}

/** The work of `Producer.transaction` that is under way, about which no check-back may be answered. */
export class LocalWork {
  readonly preparing: Set<Promise<unknown>> = new Set();
  readonly running: Set<string> = new Set();

  /** A check-back can overtake the receipt that tells us its id. */
  async isRunning(id: string): Promise<boolean> {
    await Promise.allSettled([...this.preparing]);
    return this.running.has(id);
  }
}

/** Answers the check-backs of one producer. */
export class CheckBackResponder {
  private readonly report: (error: Error) => void;
  private readonly streams: ShardStreams;
  private readonly queued: Fifo<Check> = new Fifo();
  /** Queued or running: a repeated check-back adds nothing. */
  private readonly known: Set<string> = new Set();
  private readonly running: Set<AbortController> = new Set();
  private freeSlots: number = SLOTS;
  private closed: boolean = false;

  constructor(
    private readonly connection: Connection,
    producer: string,
    private readonly options: ProducerOptions,
    private readonly work: LocalWork,
  ) {
    const group = options.transactionGroup!;
    this.report = reporter(`Transaction group ${quote(group)}`, options.onError);
    this.streams = new ShardStreams(connection, {
      method: Producer.method.checkTransactions,
      fetchShards: (): Promise<number[]> => connection.routes.fetchShards(),
      knownShards: (): number[] => connection.routes.shardIds(),
      subscribe: (_: Channel, shards: number[]): Subscription => ({
        request: encode(CheckTransactionsRequestSchema, { group, producer, shards, answersUnknown: true }),
        message: (bytes: Buffer): void => this.receive(bytes),
        end: ignore,
      }),
      failed: (error: GantryError, isNew: boolean): boolean => {
        if (isNew) this.report(error);
        return true;
      },
    });
    this.streams.start();
  }

  /** Asks `checkTransaction`, and tells the broker. Never rejects. */
  async decide({ messages, checks }: Check): Promise<void> {
    if (this.closed) return;
    const message = messages[0]!;
    const controller = new AbortController();
    const { checkTransaction, checkTimeoutMs = CHECK_TIMEOUT_MS } = this.options;
    this.running.add(controller);
    let answer: CheckAnswer = "unknown";
    try {
      const asking = (async (): Promise<CheckAnswer> =>
        checkTransaction!(message, { checks, messages, signal: controller.signal }))();
      if (!(await within(asking, checkTimeoutMs, controller.signal))) {
        const reason = `checkTransaction gave no answer for ${message.id} within ${checkTimeoutMs} ms.`;
        controller.abort(new GantryError("TIMEOUT", reason, { hint: "The broker will ask again.", retryable: true }));
        throw controller.signal.reason;
      }
      answerRule(await asking, "The answer of checkTransaction");
      answer = await asking;
      if (answer !== "unknown") await endTransaction(this.connection, message.id, answer);
    } catch (thrown) {
      if (!this.closed) this.report(asError(thrown));
    } finally {
      this.running.delete(controller);
      this.pump();
    }
    // Only this makes a check-back count towards parking. If it is lost, the broker merely asks once more.
    if (answer === "unknown" && checks > 0 && !this.closed) {
      endTransaction(this.connection, message.id, answer).catch(ignore);
    }
  }

  close(): void {
    this.closed = true;
    this.streams.close();
    this.queued.replace([]);
    for (const controller of this.running) controller.abort();
  }

  private receive(bytes: Buffer): void {
    const { transaction, message, others } = decode(CheckTransactionsResponseSchema, bytes);
    if (!transaction || this.known.has(transaction.id)) return;
    this.known.add(transaction.id);
    const { id, storedAtMs } = message!;
    const messages = [
      messageFromProto(transaction.topic, message),
      ...others.flatMap(({ topic, messages }) =>
        messages.map((other) => messageFromProto(topic, { ...other, $typeName: undefined, id, storedAtMs })),
      ),
    ];
    this.queued.push({ messages: messages.map(withoutOffset), checks: transaction.checks });
    this.pump();
  }

  private pump(): void {
    while (this.queued.size > 0 && this.freeSlots > 0 && this.running.size < RUNNING_MAX) {
      this.freeSlots--;
      void within(this.run(this.queued.shift()!), SLOT_MS, this.connection.signal).then((): void => {
        this.freeSlots++;
        this.pump();
      });
    }
    this.streams.setPaused(this.queued.size >= QUEUED_MAX);
  }

  private async run(check: Check): Promise<void> {
    const { id } = check.messages[0]!;
    if (!(await this.work.isRunning(id))) await this.decide(check);
    this.known.delete(id);
  }
}
