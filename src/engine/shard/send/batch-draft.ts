/**
 * Gives a batch's messages their queues, ids and offsets, and builds the records that store them: runs, timers or half
 * messages. Nothing has changed until those are written, which must be in the tick in which the draft was made.
 */
import { atLimit } from "../../../common/model/at-limit.js";
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import type { Receipt, SendOutcome } from "../../../common/model/encoding/send-results.js";
import { GantryError } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { referralTo } from "../../../common/model/messages/key-steps.js";
import type { SendBatch } from "../../../common/model/shard-api.js";
import type { EventInit } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import type { Due } from "../../state/timers.js";
import type { TopicState } from "../../state/topics.js";
import type { SerialId } from "../../state/transactions.js";
import { delayedRecords, halfRecords, type Held } from "../held-records.js";
import type { Needs } from "../parts.js";
import type { BatchKeys } from "./batch-keys.js";
import { Enqueuing } from "./enqueuing.js";
import { queueAfterMoves } from "./key-moves.js";
import { dueTime, spreader } from "./placement.js";
import { QueueOrder } from "./queue-order.js";
import type { Serials } from "./serials.js";

export interface SendListener {
  delayed(first: Due): void;
  hasDueTimers(topic: TopicState, wallMs: number): boolean;
  prepared(id: SerialId, message: Held["message"], others: SendBatch["others"]): void;
  requested(topic: TopicState, receipt: Receipt, message: IncomingMessage): void;
}

export type DraftDeps = Needs<"state" | "journal" | "clock"> & {
  readonly serials: Serials;
  readonly listener: SendListener;
};

/** One topic's messages: those at `[start, end)` of the batch. */
export interface Part {
  readonly topic: TopicState;
  readonly start: number;
  readonly end: number;
  keys: BatchKeys | undefined;
}

/** A delayed or half message, by its index in the batch. */
interface HeldSend {
  readonly topicId: string;
  readonly index: number;
  readonly queue: number;
  readonly dueAtMs: number;
}

const queueOrder = new QueueOrder();

export function checkTimerRoom({ state }: Needs<"state">, count: number): void {
  if (count > 0 && state.timers.size + count > LIMITS.pendingTimers)
    throw atLimit("pending timers of a shard", LIMITS.pendingTimers, "Cancel some, or wait until they are due.");
}

export class BatchDraft {
  readonly wallMs: number;
  readonly storedAtMs: number;
  /** Complete once the records are made, but for the repeats that `BatchKeys.finish` answers. */
  readonly outcomes: SendOutcome[];
  hasReferrals: boolean = false;
  private readonly enqueuing: Enqueuing;
  private readonly held: HeldSend[] = [];
  /** The held messages that have their ids. */
  private readonly kept: (Held & { readonly dueAtMs: number })[] = [];
  private readonly requests: { topic: TopicState; receipt: Receipt; message: IncomingMessage }[] = [];
  private firstTimers: readonly Due[] = [];

  constructor(
    private readonly deps: DraftDeps,
    private readonly batch: Omit<SendBatch, "topic">,
  ) {
    this.wallMs = Math.floor(deps.clock.wallMs());
    this.storedAtMs = deps.journal.stamp(this.wallMs);
    this.outcomes = new Array<SendOutcome>(batch.messages.length);
    this.enqueuing = new Enqueuing(this.storedAtMs);
  }

  get holdsMessages(): boolean {
    return this.held.length > 0;
  }

  add(part: Part): void {
    this.classify(part);
    this.enqueue(part.topic);
  }

  /** A half message that is being committed keeps its id. Returns its offset, or -1 if it becomes a delayed message. */
  addCommitted(topic: TopicState, message: StoredMessage, sent: IncomingMessage): number {
    const dueAtMs = dueTime(sent, this.wallMs);
    if (dueAtMs === 0) return this.enqueuing.addHeld(topic, message);
    const { queue } = message;
    this.kept.push({ topicId: topic.id, queue, id: message, message, dueAtMs: Math.max(dueAtMs, this.wallMs) });
    return -1;
  }

  /** Call it once, after all parts are added. */
  records(): (Buffer | EventInit)[] {
    const records: (Buffer | EventInit)[] = this.enqueuing.records();
    if (this.held.length + this.kept.length === 0) return records;
    return records.concat(this.batch.transaction ? this.halfRecords() : this.delayedRecords());
  }

  /** Call it once the records are written. */
  written(): void {
    const { listener } = this.deps;
    if (this.batch.transaction)
      for (const { id, message } of this.kept) listener.prepared(id, message, this.batch.others);
    for (const { topic, receipt, message } of this.requests) listener.requested(topic, receipt, message);
    for (const first of this.firstTimers) listener.delayed(first);
  }

  private delayedRecords(): EventInit[] {
    const { state, journal } = this.deps;
    checkTimerRoom(this.deps, this.held.length);
    const sharesRecords = journal.allowsFormat(2);
    if (sharesRecords) this.held.sort((a, b) => a.queue - b.queue);
    this.giveIds();
    const { records, firsts } = delayedRecords(state.timers, this.kept, this.storedAtMs, sharesRecords);
    this.firstTimers = firsts;
    return records;
  }

  private halfRecords(): EventInit[] {
    const { transactions, time } = this.deps.state;
    const { wallMs, storedAtMs } = this;
    const { transaction, owner, others } = this.batch;
    const options = { ...transaction!, owner, others };
    this.giveIds();
    return this.kept.flatMap((half, count) =>
      halfRecords(half, options, { wallMs, storedAtMs, stepNumber: transactions.lastStep + count + 1 }, time),
    );
  }

  private giveIds(): void {
    for (const { topicId, index, queue, dueAtMs } of this.held) {
      const id = (this.outcomes[index] = this.receipt(queue));
      this.kept.push({ topicId, queue, id, message: this.batch.messages[index] as IncomingMessage, dueAtMs });
    }
  }

  /**
   * Picks each message's queue and whether it is held, and fills in the outcomes that are known already. Leaves the
   * messages that are to be enqueued in `queueOrder`.
   */
  private classify(part: Part): void {
    const { batch, wallMs, outcomes, held } = this;
    const { shard } = this.deps.state;
    const { topic, keys } = part;
    const nextQueue = spreader(batch, part);
    queueOrder.clear();
    for (let index = part.start; index < part.end; index++) {
      const message = batch.messages[index]!;
      if (message instanceof GantryError) {
        outcomes[index] = message;
        continue;
      }
      let { queue } = message;
      if (topic.moves.length > 0) {
        queue = queueAfterMoves(topic, message, shard);
        if (queue !== message.queue && topic.definition.queueShards[queue] !== shard) {
          outcomes[index] = keys?.earlierAnswer(index, message) ?? referralTo(queue, shard);
          this.hasReferrals = true;
          continue;
        }
      }
      if (keys && !keys.admits(index, message, outcomes)) continue;
      if (queue < 0) queue = nextQueue();
      if (message.orderKeyEnd > message.orderKeyStart) topic.isKeyed = true;
      const dueAtMs = dueTime(message, wallMs);
      if (batch.transaction || dueAtMs > wallMs) held.push({ topicId: topic.id, index, queue, dueAtMs });
      // A message whose due time has passed must not overtake timers that came due before it.
      else if (dueAtMs > 0 && this.deps.listener.hasDueTimers(topic, wallMs))
        held.push({ topicId: topic.id, index, queue, dueAtMs: wallMs });
      else queueOrder.add(index, queue);
    }
  }

  private enqueue(topic: TopicState): void {
    const { batch, outcomes, enqueuing } = this;
    for (const queue of queueOrder.queues) {
      for (let index = queueOrder.firstIn(queue); index >= 0; index = queueOrder.after(index)) {
        const message = batch.messages[index] as IncomingMessage;
        const receipt = this.receipt(queue);
        const hasKeys = message.hasLookupKeys || message.orderKeyEnd > message.orderKeyStart;
        receipt.offset = enqueuing.add(topic, queue, message, receipt, hasKeys);
        outcomes[index] = receipt;
        if (message.isRequest) this.requests.push({ topic, receipt, message });
      }
    }
  }

  private receipt(queue: number): Receipt & { offset: number } {
    const { shard, epoch } = this.deps.state;
    return { shard, epoch, serial: this.deps.serials.next++, queue, offset: -1, duplicate: false };
  }
}
