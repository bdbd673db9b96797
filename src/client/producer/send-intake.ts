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
import { formatCount } from "../../common/util/count-text.js";
import { CALL_RULES } from "../options.js";
import type { Connection } from "../connection/connection.js";
import { cancelledError, closedError } from "../connection/failures.js";
import { MessageEncoder } from "../../common/model/encoding/message-encoder.js";
import { BatchResults, refusedBatch } from "./batch-results.js";
import { OVERHEAD_BYTES, PendingSend, SendLedger } from "./pending-send.js";
import type { SendLane } from "./send-lane.js";
import { Sender } from "./sender.js";
import { SendTopic } from "./send-topic.js";
import type { CallOptions, OutgoingMessage, Receipt } from "../types.js";
import { ignore } from "../waiting.js";
import { delayedHalf } from "../../common/model/messages/message-rules.js";

export type TransactionInit = MessageInitShape<typeof TransactionOptionsSchema>;

const TICK_MS = 1000;
const IDLE_TICKS = 30;
/** A producer's further topics share their frames, since a frame for each would carry few messages. */
const TOPICS_WITH_OWN_LANES = 4;
/** Between `bufferBytes` and this many times it, a burst that nobody awaits is still taken. */
const OVERFLOW_FACTOR = 8;

const encoder = new MessageEncoder();
const topicName = named("topic");

/** The latest send's `resolve` and `reject`. A shared executor spares the collector a closure for each send. */
const settlers: { resolve: (receipt: Receipt) => void; reject: (error: GantryError) => void } = {
  resolve: ignore,
  reject: ignore,
};

function keepSettlers(resolve: (receipt: Receipt) => void, reject: (error: GantryError) => void): void {
  settlers.resolve = resolve;
  settlers.reject = reject;
}

function checkOptions(method: string, options: CallOptions | undefined): void {
  if (options === undefined) return;
  checkFields(`the options of ${method}`, options, CALL_RULES);
  if (options.signal?.aborted) throw cancelledError(options.signal);
}

/** A topic, and the sender that has it now. */
interface Destination {
  readonly topic: SendTopic;
  sender: Sender;
}

/** One producer's pending sends, over all topics. */
export class SendIntake {
  readonly ledger: SendLedger;
  /** Once false, sends are refused. */
  accepting: boolean = true;
  private readonly overflowBytes: number;
  private readonly plain: Map<string, Destination> = new Map();
  /** Half messages travel in frames of their own. */
  private readonly half: Map<string, Destination> = new Map();
  private readonly senders: Set<Sender> = new Set();
  private shared: Sender | undefined;
  private ticker: NodeJS.Timeout | undefined;
  private overflow: GantryError | undefined;
  private sweepingAborted: boolean = false;

  /** `onBusy` is called when the intake starts to hold streams and timers, and when it stops. */
  constructor(
    private readonly connection: Connection,
    bufferBytes: number,
    private readonly onBusy: (busy: boolean) => void,
  ) {
    this.overflowBytes = OVERFLOW_FACTOR * bufferBytes;
    this.ledger = new SendLedger(bufferBytes, (): void => this.failAborted());
  }

  send(name: string, message: OutgoingMessage, options?: CallOptions, transaction?: TransactionInit): Promise<Receipt> {
    let destination: Destination | undefined;
    try {
      destination = this.destinationOf(name, transaction);
      checkOptions("send", options);
      this.admit(destination.topic, message, transaction !== undefined, 0);
    } catch (caught) {
      if (destination && caught instanceof GantryError) this.blockKey(destination.topic, message?.orderKey, caught);
      return Promise.reject(caught as Error);
    }
    const { topic, sender } = destination;
    const promise = new Promise(keepSettlers);
    const send = new PendingSend(topic, this.ledger.cohort, settlers.resolve, settlers.reject, 0);
    send.deadlineMs = this.deadlineOf(options);
    send.signal = options?.signal;
    const lane = sender.encode(send, encoder);
    this.ledger.open(send);
    sender.add(send, lane);
    return promise;
  }

  /** Every message is checked and copied before any is sent, so a batch that is refused at the call stores nothing. */
  sendBatch(name: string, messages: readonly OutgoingMessage[], options?: CallOptions): Promise<Receipt[]> {
    return new Promise((resolve: (receipts: Receipt[]) => void, reject: (error: GantryError) => void): void => {
      if (!Array.isArray(messages as unknown)) throw wrongType("The messages", "an array", messages);
      const count = messages.length;
      if (count === 0) return resolve([]);
      const { stored, failed } = new BatchResults(count, resolve, reject);
      const sends = new Array<PendingSend>(count);
      const lanes = new Array<SendLane | undefined>(count);
      let destination: Destination | undefined;
      let place = 0;
      try {
        const { topic, sender } = (destination = this.destinationOf(name, undefined));
        checkOptions("sendBatch", options);
        const deadlineMs = this.deadlineOf(options);
        for (let bytes = 0; place < count; place++) {
          this.admit(topic, messages[place]!, false, bytes);
          const send = (sends[place] = new PendingSend(topic, this.ledger.cohort, stored, failed, place));
          send.deadlineMs = deadlineMs;
          send.signal = options?.signal;
          lanes[place] = sender.encode(send, encoder);
          bytes += encoder.entryBytes + OVERHEAD_BYTES;
        }
      } catch (caught) {
        if (!(caught instanceof GantryError)) throw caught;
        if (destination) for (const message of messages) this.blockKey(destination.topic, message?.orderKey, caught);
        throw refusedBatch(count, place, caught);
      }
      for (place = 0; place < count; place++) {
        this.ledger.open(sends[place]!);
        destination.sender.add(sends[place]!, lanes[place]);
      }
    });
  }

  /** Fails whatever is still pending. */
  close(): void {
    this.accepting = false;
    clearInterval(this.ticker);
    const error = new GantryError("CLOSED", "The producer was closed before this send was answered.", {
      hint: "Await sends before closing, or give close a longer timeoutMs.",
    });
    for (const sender of this.senders) sender.close(error);
    this.senders.clear();
    this.plain.clear();
    this.half.clear();
    this.ledger.spares.clear();
  }

  private destinationOf(name: string, transaction: TransactionInit | undefined): Destination {
    if (!this.accepting || this.connection.closed) throw closedError(this.accepting ? "client" : "producer");
    const destination = (transaction ? this.half : this.plain).get(name) ?? this.addTopic(name, transaction);
    if (destination.topic.pendingSends === 0) this.chooseSender(destination);
    return destination;
  }

  /** Rounded, because V8 allocates a fraction on the heap. */
  private deadlineOf(options: CallOptions | undefined): number {
    return Math.ceil(performance.now() + (options?.timeoutMs ?? this.connection.timeoutMs));
  }

  /** Loads the message into the encoder, or throws. `earlierBytes` is what the messages before it in its batch take. */
  private admit(topic: SendTopic, message: OutgoingMessage, isHalf: boolean, earlierBytes: number): void {
    encoder.load(message);
    if (isHalf && encoder.isDelayed) throw delayedHalf();
    if (this.ledger.pendingBytes + earlierBytes >= this.overflowBytes) {
      const limit = formatCount(this.overflowBytes);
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
    const cause = topic.justFailed?.get(encoder.orderKey);
    if (cause) throw earlierSendFailed(encoder.orderKey, cause);
  }

  /** A caller that does not await has not seen the refusal yet, so its next send with this order key must fail too. */
  private blockKey(topic: SendTopic, orderKey: unknown, error: GantryError): void {
    if (typeof orderKey !== "string" || orderKey === "" || topic.justFailed?.has(orderKey)) return;
    if (!topic.justFailed) queueMicrotask((): void => (topic.justFailed = undefined));
    (topic.justFailed ??= new Map()).set(orderKey, error);
  }

  /** A topic starts with a sender of its own, so that no other waits for its route. */
  private addTopic(name: string, transaction: TransactionInit | undefined): Destination {
    topicName(name, "The topic");
    const head = encode(SendStreamRequestSchema, { topic: name, transaction });
    const topic = new SendTopic(name, head, !transaction && this.plain.size >= TOPICS_WITH_OWN_LANES);
    const destination: Destination = { topic, sender: this.addSender((): void => this.chooseSender(destination)) };
    destination.sender.addTopic(topic);
    (transaction ? this.half : this.plain).set(name, destination);
    if (!this.ticker) this.onBusy(true);
    this.ticker ??= setInterval((): void => this.tick(), TICK_MS).unref();
    return destination;
  }

  private addSender(routed: () => void = ignore): Sender {
    const sender = new Sender(this.connection, this.ledger, routed);
    this.senders.add(sender);
    return sender;
  }

  /** Moves a topic that has no send in a lane to the shared sender, or out of it. */
  private chooseSender(destination: Destination): void {
    const { topic, sender } = destination;
    const shares = topic.mayShare && topic.route?.mixedBatches === true;
    if (shares === (sender === this.shared) || topic.isPinned || sender.holding) return;
    const waiting = this.removeTopic(destination);
    destination.sender = shares ? (this.shared ??= this.addSender()) : this.addSender();
    destination.sender.addTopic(topic);
    for (const send of waiting) destination.sender.add(send);
  }

  private removeTopic({ topic, sender }: Destination): PendingSend[] {
    const waiting = sender.removeTopic(topic);
    if (sender.topicCount > 0) return waiting;
    sender.close(closedError("producer"));
    this.senders.delete(sender);
    if (sender === this.shared) this.shared = undefined;
    return waiting;
  }

  /** Signals that abort together share one sweep. */
  private failAborted(): void {
    if (this.sweepingAborted) return;
    this.sweepingAborted = true;
    queueMicrotask((): void => {
      this.sweepingAborted = false;
      for (const sender of this.senders) sender.failAborted();
    });
  }

  private tick(): void {
    for (const sender of this.senders) sender.tick();
    for (const destinations of [this.plain, this.half]) {
      for (const [name, destination] of destinations) {
        const { topic, sender } = destination;
        topic.idleTicks = topic.pendingSends === 0 && !sender.holding ? topic.idleTicks + 1 : 0;
        if (topic.idleTicks < IDLE_TICKS) continue;
        this.removeTopic(destination);
        destinations.delete(name);
      }
    }
    if (this.plain.size + this.half.size > 0) return;
    clearInterval(this.ticker);
    this.ticker = undefined;
    this.ledger.spares.clear();
    this.onBusy(false);
  }
}
