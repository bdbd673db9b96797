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
import { checkFields, named, wrongType } from "../../common/model/check.js";
import { CALL_RULES } from "../options.js";
import type { Connection } from "../connection/connection.js";
import { cancelledError, closedError } from "../connection/failures.js";
import { MessageEncoder } from "../../common/model/encoding/message-encoder.js";
import { BatchResults, refusedBatch } from "./batch-results.js";
import { OVERHEAD_BYTES, PendingSend, SendLedger } from "./pending-send.js";
import type { SendLane } from "./send-lane.js";
import { TopicSender } from "./topic-sender.js";
import type { CallOptions, OutgoingMessage, Receipt } from "../types.js";
import { delayedHalf } from "../../common/model/messages/message-rules.js";

export type TransactionInit = MessageInitShape<typeof TransactionOptionsSchema>;

const TICK_MS = 1000;
/** Between `bufferBytes` and this many times it, a burst that nobody awaits is still taken. */
const OVERFLOW_FACTOR = 8;

const encoder = new MessageEncoder();
const topicName = named("topic");

function checkOptions(method: string, options: CallOptions | undefined): void {
  if (options === undefined) return;
  checkFields(`the options of ${method}`, options, CALL_RULES);
  if (options.signal?.aborted) throw cancelledError(options.signal);
}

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
      const sender = this.senderOf(topic, transaction);
      try {
        checkOptions("send", options);
        this.admit(sender, message, transaction !== undefined, 0);
      } catch (caught) {
        if (caught instanceof GantryError) this.blockKey(sender, message?.orderKey, caught);
        throw caught;
      }
      const send = new PendingSend(this.ledger.cohort, resolve, reject, 0);
      send.deadlineMs = this.deadlineOf(options);
      send.signal = options?.signal;
      sender.add(send, sender.encode(send, encoder));
    });
  }

  /** Every message is checked and copied before any is sent, so a batch that is refused at the call stores nothing. */
  sendBatch(topic: string, messages: readonly OutgoingMessage[], options?: CallOptions): Promise<Receipt[]> {
    return new Promise((resolve: (receipts: Receipt[]) => void, reject: (error: GantryError) => void): void => {
      if (!Array.isArray(messages as unknown)) throw wrongType("The messages", "an array", messages);
      const count = messages.length;
      if (count === 0) return resolve([]);
      const { stored, failed } = new BatchResults(count, resolve, reject);
      const sends = new Array<PendingSend>(count);
      const lanes = new Array<SendLane | undefined>(count);
      let sender: TopicSender | undefined;
      let place = 0;
      try {
        sender = this.senderOf(topic, undefined);
        checkOptions("sendBatch", options);
        const deadlineMs = this.deadlineOf(options);
        for (let bytes = 0; place < count; place++) {
          this.admit(sender, messages[place]!, false, bytes);
          const send = (sends[place] = new PendingSend(this.ledger.cohort, stored, failed, place));
          send.deadlineMs = deadlineMs;
          send.signal = options?.signal;
          lanes[place] = sender.encode(send, encoder);
          bytes += encoder.entryBytes + OVERHEAD_BYTES;
        }
      } catch (caught) {
        if (!(caught instanceof GantryError)) throw caught;
        if (sender) for (const message of messages) this.blockKey(sender, message?.orderKey, caught);
        throw refusedBatch(count, place, caught);
      }
      for (place = 0; place < count; place++) sender.add(sends[place]!, lanes[place]);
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

  private senderOf(topic: string, transaction: TransactionInit | undefined): TopicSender {
    if (!this.accepting || this.connection.closed) throw closedError(this.accepting ? "client" : "producer");
    return (transaction ? this.half : this.plain).get(topic) ?? this.addSender(topic, transaction);
  }

  private deadlineOf(options: CallOptions | undefined): number {
    return performance.now() + (options?.timeoutMs ?? this.connection.timeoutMs);
  }

  /** Loads the message into the encoder, or throws. `earlierBytes` is what the messages before it in its batch take. */
  private admit(sender: TopicSender, message: OutgoingMessage, isHalf: boolean, earlierBytes: number): void {
    encoder.load(message);
    if (isHalf && encoder.isDelayed) throw delayedHalf();
    if (this.ledger.pendingBytes + earlierBytes >= this.overflowBytes) {
      const limit = this.overflowBytes.toLocaleString("en-US");
      if (this.ledger.pendingBytes === 0) {
        throw new GantryError("LIMIT_EXCEEDED", `The batch takes more than the ${limit} bytes that a producer holds.`, {
          hint: "Send it in smaller batches, or raise bufferBytes.",
        });
      }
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
