/**
 * Admits a producer's sends, and hands each to the sender of its topic. Unanswered sends never hold much more than 8
 * times `bufferBytes`. A send that is refused at the call also fails the later sends with its order key in that tick.
 */
import { performance } from "node:perf_hooks";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { SendStreamRequestSchema } from "../../../gen/gantry/v1/producer_pb.js";
import type { TransactionOptionsSchema } from "../../../gen/gantry/v1/transaction_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { earlierSendFailed } from "../../common/model/messages/key-order.js";
import { encode } from "../../common/rpc/codec.js";
import { checkFields, named } from "../../common/model/check.js";
import { CALL_RULES } from "../options.js";
import type { Connection } from "../connection/connection.js";
import { cancelledError, closedError } from "../connection/failures.js";
import { MessageEncoder } from "../../common/model/encoding/message-encoder.js";
import { PendingSend, SendLedger } from "./pending-send.js";
import { TopicSender } from "./topic-sender.js";
import type { CallOptions, OutgoingMessage, Receipt } from "../types.js";
import { delayedHalf } from "../../common/model/messages/message-rules.js";

export type TransactionInit = MessageInitShape<typeof TransactionOptionsSchema>;

const TICK_MS = 1000;
/** Between `bufferBytes` and this many times it, a burst that nobody awaits is still taken. */
const OVERFLOW_FACTOR = 8;

const encoder = new MessageEncoder();
const topicName = named("topic");

/** One producer's pending sends, over all topics. */
export class SendOutbox {
  readonly ledger: SendLedger;
  /** Once false, sends are refused. */
  accepting: boolean = true;
  private readonly overflowBytes: number;
  private readonly plain: Map<string, TopicSender> = new Map();
  /** Half messages travel in frames of their own. */
  private readonly half: Map<string, TopicSender> = new Map();
  private ticker: NodeJS.Timeout | undefined;
  private overflow: GantryError | undefined;
  private sweepingAborted: boolean = false;

  /** `onBusy` is called when the outbox starts to hold streams and timers, and when it stops. */
  constructor(
    private readonly connection: Connection,
    bufferBytes: number,
    private readonly onBusy: (busy: boolean) => void,
  ) {
    this.overflowBytes = OVERFLOW_FACTOR * bufferBytes;
    this.ledger = new SendLedger(bufferBytes, (): void => this.failAborted());
  }

  send(
    topic: string,
    message: OutgoingMessage,
    options?: CallOptions,
    transaction?: TransactionInit,
  ): Promise<Receipt> {
    return new Promise((resolve: (receipt: Receipt) => void, reject: (error: GantryError) => void): void => {
      if (!this.accepting || this.connection.closed) throw closedError(this.accepting ? "client" : "producer");
      const sender = (transaction ? this.half : this.plain).get(topic) ?? this.addSender(topic, transaction);
      try {
        this.admit(sender, message, options, transaction !== undefined);
      } catch (caught) {
        if (caught instanceof GantryError) this.blockKey(sender, message?.orderKey, caught);
        throw caught;
      }
      const send = new PendingSend(this.ledger.cohort, resolve, reject);
      send.deadlineMs = performance.now() + (options?.timeoutMs ?? this.connection.timeoutMs);
      send.signal = options?.signal;
      sender.add(send, encoder);
    });
  }

  /** Fails whatever is still pending. */
  close(): void {
    this.accepting = false;
    clearInterval(this.ticker);
    const error = new GantryError("CLOSED", "The producer was closed before this send was answered.", {
      hint: "Await sends before closing, or give close a longer timeoutMs.",
    });
    for (const sender of this.senders()) sender.close(error);
    this.plain.clear();
    this.half.clear();
    this.ledger.spares.clear();
  }

  private admit(
    sender: TopicSender,
    message: OutgoingMessage,
    options: CallOptions | undefined,
    isHalf: boolean,
  ): void {
    if (options !== undefined) {
      checkFields("the options of send", options, CALL_RULES);
      if (options.signal?.aborted) throw cancelledError(options.signal);
    }
    encoder.load(message);
    if (isHalf && encoder.isDelayed) throw delayedHalf();
    if (this.ledger.pendingBytes >= this.overflowBytes) {
      const limit = this.overflowBytes.toLocaleString("en-US");
      throw (this.overflow ??= new GantryError(
        "BROKER_BUSY",
        `This producer holds ${limit} bytes of unanswered sends.`,
        {
          hint: "Await the sends or producer.waitForRoom(), or raise bufferBytes.",
          retryable: true,
        },
      ));
    }
    const cause = sender.justFailed.size > 0 ? sender.justFailed.get(encoder.orderKey) : undefined;
    if (cause) throw earlierSendFailed(encoder.orderKey, cause);
  }

  /** A caller that does not await has not seen the refusal yet, so its next send with this order key must fail too. */
  private blockKey({ justFailed }: TopicSender, orderKey: unknown, error: GantryError): void {
    if (typeof orderKey !== "string" || orderKey === "" || justFailed.has(orderKey)) return;
    if (justFailed.size === 0) queueMicrotask((): void => justFailed.clear());
    justFailed.set(orderKey, error);
  }

  private addSender(topic: string, transaction: TransactionInit | undefined): TopicSender {
    topicName(topic, "The topic");
    const head = encode(SendStreamRequestSchema, { topic, transaction });
    const sender = new TopicSender(this.connection, this.ledger, topic, head);
    (transaction ? this.half : this.plain).set(topic, sender);
    if (!this.ticker) this.onBusy(true);
    this.ticker ??= setInterval((): void => this.tick(), TICK_MS).unref();
    return sender;
  }

  private senders(): TopicSender[] {
    return [...this.plain.values(), ...this.half.values()];
  }

  /** Signals that abort together share one sweep. */
  private failAborted(): void {
    if (this.sweepingAborted) return;
    this.sweepingAborted = true;
    queueMicrotask((): void => {
      this.sweepingAborted = false;
      for (const sender of this.senders()) sender.failAborted();
    });
  }

  private tick(): void {
    for (const senders of [this.plain, this.half]) {
      for (const [topic, sender] of senders) {
        if (sender.tick()) continue;
        sender.close(closedError("producer"));
        senders.delete(topic);
      }
    }
    if (this.plain.size + this.half.size > 0) return;
    clearInterval(this.ticker);
    this.ticker = undefined;
    this.ledger.spares.clear();
    this.onBusy(false);
  }
}
