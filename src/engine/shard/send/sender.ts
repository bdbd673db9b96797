/**
 * Stores batches of messages: plain, delayed or half. A batch's messages, idempotency keys and receipts go in one
 * append, so a resend finds all of them or none.
 */
import { Replication } from "../../../../gen/gantry/v1/topic_pb.js";
import { encodeReceipts } from "../../../common/model/encoding/receipts.js";
import type { EventInit } from "../../state/records/records.js";
import type { Due } from "../../state/timers.js";
import type { TopicState } from "../../state/topics.js";
import { atLimit } from "../../../common/model/at-limit.js";
import type { Clock } from "../../../common/util/clock.js";
import { GantryError } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import type { Receipt, SendOutcome } from "../../../common/model/encoding/send-results.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { type BatchPart, partsOf, type SendBatch } from "../../../common/model/shard-api.js";
import type { Space } from "../../log/log-store.js";
import type { Definitions } from "../definitions.js";
import { BatchKeys } from "./batch-keys.js";
import { firstOutcomes, forgottenBatch } from "./earlier-sends.js";
import { Enqueuing } from "./enqueuing.js";
import { delayedRecords, halfRecords } from "../held-records.js";
import { hasKeysToMove, moveKeys, queueAfterMoves } from "./key-moves.js";
import { referralTo } from "../../../common/model/messages/key-steps.js";
import { KeyUses } from "./key-uses.js";
import { QueueOrder } from "./queue-order.js";
import type { Needs } from "../parts.js";
import type { SpaceHolders } from "../retention/space-holders.js";
import { KeyedTurns } from "../turns.js";

/** One batch's unkeyed messages go to at most this many queues, so that its cost does not grow with the topic's. */
const SPREAD_QUEUES_MAX = 8;

export interface SendListener {
  delayed(first: Due): void;
  hasDueTimers(topic: TopicState, wallMs: number): boolean;
  prepared(id: Receipt, message: IncomingMessage): void;
}

/** Numbers one epoch's messages. It outlives a pause in the leader's service. */
export interface Serials {
  next: number;
}

interface Admitted {
  /** Undefined for a resend. */
  readonly outcomes: SendOutcome[] | undefined;
  readonly committed: Promise<void>;
}

/** One topic's messages: those at `[start, end)` of the batch. */
interface Part {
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

/** What is decided for a batch, until it is appended. */
interface Plan {
  readonly batch: SendBatch;
  readonly wallMs: number;
  readonly outcomes: SendOutcome[];
  readonly enqueuing: Enqueuing;
  readonly held: HeldSend[];
  hasReferrals: boolean;
}

const queueOrder = new QueueOrder();

/** A later batch of one of its topics may bear the same idempotency keys, and one of its producer must not overtake it. */
function turnKeys(batch: SendBatch): string[] {
  const keys = partsOf(batch).map(({ topic }: BatchPart): string => topic.id);
  return batch.sequence ? [...keys, asBuffer(batch.sequence.producer).toString("hex")] : keys;
}

export class Sender {
  /** A batch keeps its turn while it looks idempotency keys up. Other topics' batches go on. */
  private readonly turns: KeyedTurns = new KeyedTurns();
  private readonly rotations: WeakMap<TopicState, number> = new WeakMap();

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "logger" | "counters"> & {
      definitions: Pick<Definitions, "topic">;
      space: Space;
      /** Used for expiry, so that a step forward of the wall clock does not make the shard forget recent sends. */
      expiryClock: Clock;
      serials: Serials;
      holders: SpaceHolders;
    },
    private readonly listener: SendListener,
  ) {}

  async send(batch: SendBatch): Promise<SendOutcome[]> {
    const { clock, counters } = this.deps;
    const startedMs = clock.monotonicMs();
    const { outcomes, committed } = await this.turns.run(
      () => turnKeys(batch),
      () => this.admit(batch),
    );
    await committed;
    counters.sends.add(clock.monotonicMs() - startedMs);
    return outcomes ?? firstOutcomes(this.deps, batch);
  }

  /** Carries out the topic's rebalances, in turn with its sends. */
  async moveKeys(topic: TopicState): Promise<void> {
    const move = (): Promise<void> | undefined => (hasKeysToMove(topic) ? moveKeys(this.deps, topic) : undefined);
    await this.turns.run(() => [topic.id], move);
  }

  private admit(batch: SendBatch): Admitted | Promise<Admitted> {
    const { state, journal, expiryClock, definitions, space } = this.deps;
    const parts = partsOf(batch).map(({ topic, end }, place, all): Part => {
      return { topic: definitions.topic(topic), start: place === 0 ? 0 : all[place - 1]!.end, end, keys: undefined };
    });
    const moving = parts.find(({ topic }) => hasKeysToMove(topic));
    if (moving) return moveKeys(this.deps, moving.topic).then(() => this.admit(batch));
    const { sequence } = batch;
    const verdict = sequence ? state.producers.judge(sequence, expiryClock.wallMs()) : "new";
    if (verdict === "seen") return { outcomes: undefined, committed: journal.committed() };
    if (verdict === "unknown") throw forgottenBatch(sequence!);
    if (verdict === "early" && !batch.isRelayed) {
      throw new GantryError("OUT_OF_SEQUENCE", `Batch ${sequence!.number} came before the one ahead of it.`, {
        hint: "Resend from the first batch that has no answer.",
        retryable: true,
      });
    }
    const shortage = space.spaceShortage;
    const { holders, logger } = this.deps;
    if (shortage) throw batch.owner ? holders.conceal(shortage, logger) : holders.explain(shortage);
    if (batch.transaction && state.transactions.size + batch.messages.length > LIMITS.undecidedTransactions) {
      throw new GantryError(
        "BROKER_BUSY",
        `A shard holds at most ${LIMITS.undecidedTransactions} undecided transactions.`,
        {
          hint: "Commit or roll back the open ones: gantry transaction list",
          retryable: true,
        },
      );
    }
    let lookups: Promise<unknown>[] | undefined;
    for (const part of parts) {
      part.keys = BatchKeys.of(batch, part, this.openKeyUses);
      const lookup = part.keys?.lookUp();
      if (lookup) (lookups ??= []).push(lookup);
    }
    if (!lookups) return this.store(batch, parts);
    return Promise.all(lookups).then(
      () => {
        // A topic may have been dropped meanwhile.
        for (const { topic } of partsOf(batch)) definitions.topic(topic);
        return this.store(batch, parts);
      },
      (caught: unknown) => {
        throw journal.stopped ?? caught;
      },
    );
  }

  private readonly openKeyUses: (topic: TopicState) => KeyUses = (topic) =>
    new KeyUses({ ...this.deps, clock: this.deps.expiryClock }, topic);

  private store(batch: SendBatch, parts: readonly Part[]): Admitted {
    const { state, journal, clock } = this.deps;
    const wallMs = Math.floor(clock.wallMs());
    const storedAtMs = journal.stamp(wallMs);
    const messages = batch.messages as readonly IncomingMessage[];
    const outcomes = new Array<SendOutcome>(messages.length);
    const plan: Plan = { batch, wallMs, outcomes, enqueuing: new Enqueuing(storedAtMs), held: [], hasReferrals: false };
    for (const part of parts) {
      this.classify(plan, part);
      this.enqueue(plan, part.topic);
    }
    const { held } = plan;
    if (held.length > 0 && !batch.transaction && state.timers.size + held.length > LIMITS.pendingTimers) {
      throw atLimit("pending timers of a shard", LIMITS.pendingTimers, "Cancel some, or wait until they are due.");
    }

    const records: (Buffer | EventInit)[] = plan.enqueuing.records();
    const { transaction, owner } = batch;
    const sharesRecords = !transaction && held.length > 0 && journal.allowsFormat(2);
    if (sharesRecords) held.sort((a, b) => a.queue - b.queue);
    const kept = held.map(({ topicId, index, queue, dueAtMs }) => {
      const id = (outcomes[index] = this.receipt(queue));
      return { topicId, queue, id, message: messages[index]!, dueAtMs };
    });
    const delayed =
      transaction || kept.length === 0 ? undefined : delayedRecords(state.timers, kept, storedAtMs, sharesRecords);
    for (const record of delayed?.records ?? []) records.push(record);
    const options = transaction && { ...transaction, owner };
    for (const [count, half] of options ? kept.entries() : []) {
      const at = { wallMs, storedAtMs, stepNumber: state.transactions.lastStep + count + 1 };
      records.push(...halfRecords(half, options!, at, state.time));
    }
    for (const { keys } of parts) if (keys) records.push(...keys.finish(outcomes, wallMs));
    if (batch.sequence) {
      const { producer, number, firstPending } = batch.sequence;
      const numbers = {
        number: Number(number),
        firstPending: Number(firstPending),
        timeMs: Math.floor(this.deps.expiryClock.wallMs()),
      };
      records.push({ case: "batchStored", value: { producer, ...numbers, receipts: encodeReceipts(outcomes) } });
    }
    journal.write(records);

    if (transaction) for (const { id, message } of kept) this.listener.prepared(id, message);
    for (const first of delayed?.firsts ?? []) this.listener.delayed(first);
    const isAsync = ({ topic, keys }: Part): boolean =>
      topic.definition.settings!.replication === Replication.ASYNC && !keys;
    // A referral rests on the record that moved the key, which a failover must not undo.
    const mayAnswerEarly = held.length === 0 && !plan.hasReferrals && parts.every(isAsync);
    return { outcomes, committed: mayAnswerEarly ? journal.syncedHere() : journal.committed() };
  }

  /**
   * Picks each message's queue and whether it is held, and fills in the outcomes that are known already. Leaves the
   * messages that are to be enqueued in `queueOrder`.
   */
  private classify(plan: Plan, part: Part): void {
    const { batch, wallMs, outcomes, held } = plan;
    const { shard } = this.deps.state;
    const { topic, keys } = part;
    const nextQueue = this.spreader(batch, part);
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
          plan.hasReferrals = true;
          continue;
        }
      }
      if (keys && !keys.admits(index, message, outcomes)) continue;
      if (queue < 0) queue = nextQueue();
      if (message.orderKeyEnd > message.orderKeyStart) topic.isKeyed = true;
      const dueAtMs = message.delayMs > 0 ? wallMs + message.delayMs : message.deliverAtMs;
      if (batch.transaction || dueAtMs > wallMs) held.push({ topicId: topic.id, index, queue, dueAtMs });
      // A message whose due time has passed must not overtake timers that came due before it.
      else if (dueAtMs > 0 && this.listener.hasDueTimers(topic, wallMs))
        held.push({ topicId: topic.id, index, queue, dueAtMs: wallMs });
      else queueOrder.add(index, queue);
    }
  }

  private enqueue({ batch, outcomes, enqueuing }: Plan, topic: TopicState): void {
    for (const queue of queueOrder.queues) {
      for (let index = queueOrder.firstIn(queue); index >= 0; index = queueOrder.after(index)) {
        const message = batch.messages[index] as IncomingMessage;
        const receipt = this.receipt(queue);
        const hasKeys = message.hasLookupKeys || message.orderKeyEnd > message.orderKeyStart;
        receipt.offset = enqueuing.add(topic, queue, message, receipt, hasKeys);
        outcomes[index] = receipt;
      }
    }
  }

  /** Spreads a topic's unkeyed messages evenly over a few queues, starting after those that the last batch used. */
  private spreader({ messages }: SendBatch, { topic, start, end }: Part): () => number {
    let count = 0;
    for (let index = start; index < end; index++) {
      const message = messages[index]!;
      if (!(message instanceof GantryError) && message.queue < 0) count++;
    }
    const queues = topic.ownQueues;
    const width = Math.min(count, queues.length, SPREAD_QUEUES_MAX);
    const first = this.rotations.get(topic) ?? 0;
    if (count > 0) this.rotations.set(topic, (first + width) % queues.length);
    let dealt = 0;
    return (): number => queues[(first + Math.floor((dealt++ * width) / count)) % queues.length]!;
  }

  private receipt(queue: number): Receipt & { offset: number } {
    const { shard, epoch } = this.deps.state;
    return { shard, epoch, serial: this.deps.serials.next++, queue, offset: -1, duplicate: false };
  }
}
