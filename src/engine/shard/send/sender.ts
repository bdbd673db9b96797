/**
 * Stores batches of messages: plain, delayed or half. A batch's messages, idempotency keys and receipts go in one
 * append, so a resend finds all of them or none.
 */
import { Replication } from "../../../../gen/gantry/v1/topic_pb.js";
import { identityOf, identityText, keysRecord } from "../../state/records/idempotency.js";
import { encodeReceipts } from "../../state/records/receipts.js";
import type { EventInit } from "../../state/records/records.js";
import type { TopicState } from "../../state/topics.js";
import { atLimit } from "../../../common/model/at-limit.js";
import type { Clock } from "../../../common/util/clock.js";
import { GantryError } from "../../../common/model/errors.js";
import { KeyOrder } from "../../../common/model/messages/key-order.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import type { Receipt, SendOutcome } from "../../../common/model/encoding/send-results.js";
import type { SendBatch } from "../../../common/model/shard-api.js";
import type { Space } from "../../log/log-store.js";
import type { Definitions } from "../definitions.js";
import { firstOutcomes, forgottenBatch } from "./earlier-sends.js";
import { Enqueuing } from "./enqueuing.js";
import { halfRecords, type Held, heldInit } from "../held-records.js";
import { type KeyedSend, keyUndecided, KeyUses } from "./key-uses.js";
import type { Needs } from "../parts.js";
import type { SpaceHolders } from "../retention/space-holders.js";
import { Turns } from "../turns.js";

/** One batch's unkeyed messages go to at most this many queues, so that its cost does not grow with the topic's. */
const SPREAD_QUEUES_MAX = 8;

export interface SendListener {
  delayed(dueAtMs: number): void;
  hasDueTimers(topic: TopicState, wallMs: number): boolean;
  prepared(id: Receipt): void;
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

/** The messages of a batch that are to be stored, by their index in it. */
interface Classified {
  readonly byQueue: Map<number, number[]>;
  readonly held: { index: number; queue: number; dueAtMs: number }[];
  /** By `identityText`, the first message with each new idempotency key. */
  readonly firstByKey: Map<string, number>;
  readonly repeats: { index: number; first: number }[];
}

/** The idempotency keys of a batch. */
interface Keys {
  /** By the index in the batch. */
  readonly texts: Map<number, string>;
  /** By `identityText`, as are the answers to those that are taken. */
  readonly sends: Map<string, KeyedSend>;
  readonly answers: ReadonlyMap<string, SendOutcome>;
}

function keysOf({ messages }: SendBatch): Omit<Keys, "answers"> | undefined {
  let keys: Omit<Keys, "answers"> | undefined;
  for (let index = 0; index < messages.length; index++) {
    const message = messages[index]!;
    if (message instanceof GantryError || message.idempotencyKey === "") continue;
    const identity = identityOf(message)!;
    const text = identityText(identity.key, identity.scope);
    keys ??= { texts: new Map(), sends: new Map() };
    keys.texts.set(index, text);
    keys.sends.set(text, { ...identity, queue: message.queue });
  }
  return keys;
}

export class Sender {
  /** While one batch looks its idempotency keys up, the next waits: it may bear the same keys. */
  private readonly turns: Turns = new Turns();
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
    const { outcomes, committed } = await this.turns.run(() => this.admit(batch));
    await committed;
    counters.sends.add(clock.monotonicMs() - startedMs);
    return outcomes ?? firstOutcomes(this.deps, batch);
  }

  private admit(batch: SendBatch): Admitted | Promise<Admitted> {
    const { state, journal, expiryClock, definitions, space } = this.deps;
    const topic = definitions.topic(batch.topic);
    const { sequence } = batch;
    const verdict = sequence ? state.producers.judge(sequence, expiryClock.wallMs()) : "new";
    if (verdict === "seen") return { outcomes: undefined, committed: journal.committed() };
    if (verdict === "unknown") throw forgottenBatch(sequence!);
    if (verdict === "early") {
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
    const keys = keysOf(batch);
    if (!keys) return this.store(batch, undefined);
    return new KeyUses({ ...this.deps, clock: expiryClock }, topic, keys.sends).answers().then(
      (answers) => this.store(batch, { ...keys, answers }),
      (caught: unknown) => {
        throw journal.stopped ?? caught;
      },
    );
  }

  private store(batch: SendBatch, keys: Keys | undefined): Admitted {
    const { state, journal, clock, definitions } = this.deps;
    const topic = definitions.topic(batch.topic);
    const wallMs = Math.floor(clock.wallMs());
    const storedAtMs = journal.stamp(wallMs);
    const messages = batch.messages as readonly IncomingMessage[];
    const outcomes = new Array<SendOutcome>(messages.length);
    const { byQueue, held, firstByKey, repeats } = this.classify(batch, topic, keys, outcomes, wallMs);
    if (held.length > 0 && !batch.transaction && state.timers.size + held.length > LIMITS.pendingTimers) {
      throw atLimit("pending timers of a shard", LIMITS.pendingTimers, "Cancel some, or wait until they are due.");
    }

    const enqueuing = new Enqueuing(storedAtMs);
    for (const [queue, indexes] of byQueue) {
      for (const index of indexes) {
        const message = messages[index]!;
        const receipt = this.receipt(queue);
        const hasKeys = message.hasLookupKeys || message.orderKeyEnd > message.orderKeyStart;
        receipt.offset = enqueuing.add(topic, queue, message, receipt, hasKeys);
        outcomes[index] = receipt;
      }
    }
    const records: (Buffer | EventInit)[] = enqueuing.records();
    const slots = batch.transaction ? [] : state.timers.slotsFor(held.map(({ dueAtMs }) => dueAtMs));
    for (const [count, { index, queue }] of held.entries()) {
      const id = (outcomes[index] = this.receipt(queue));
      const kept: Held = { topicId: topic.id, queue, id, message: messages[index]! };
      const stepNumber = state.transactions.lastStep + count + 1;
      if (batch.transaction)
        records.push(
          ...halfRecords(
            kept,
            { ...batch.transaction, owner: batch.owner },
            { wallMs, storedAtMs, stepNumber },
            state.time,
          ),
        );
      else records.push({ case: "delayed", value: { held: heldInit(kept, storedAtMs), slot: slots[count]! } });
    }
    for (const { index, first } of repeats) outcomes[index] = { ...(outcomes[first] as Receipt), duplicate: true };
    if (firstByKey.size > 0) {
      const uses = [...firstByKey].map(([text, index]) => ({
        identity: keys!.sends.get(text)!,
        receipt: outcomes[index] as Receipt,
      }));
      records.push(keysRecord(topic.id, wallMs, uses));
    }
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

    for (const { index, dueAtMs } of held) {
      if (batch.transaction) this.listener.prepared(outcomes[index] as Receipt);
      else this.listener.delayed(dueAtMs);
    }
    const isAsync = topic.definition.settings!.replication === Replication.ASYNC && held.length === 0 && !keys;
    return { outcomes, committed: isAsync ? journal.syncedHere() : journal.committed() };
  }

  /** Picks each message's queue and whether it is held, and fills in the outcomes that are known already. */
  private classify(
    batch: SendBatch,
    topic: TopicState,
    keys: Keys | undefined,
    outcomes: SendOutcome[],
    wallMs: number,
  ): Classified {
    const classified: Classified = { byQueue: new Map(), held: [], firstByKey: new Map(), repeats: [] };
    const nextQueue = this.spreader(batch, topic);
    const order = new KeyOrder();
    for (let index = 0; index < batch.messages.length; index++) {
      const message = batch.messages[index]!;
      if (message instanceof GantryError) {
        outcomes[index] = message;
        continue;
      }
      if (keys) {
        const text = keys.texts.get(index);
        const first = text === undefined ? undefined : classified.firstByKey.get(text);
        let answer = order.refusalOf(message) ?? (text === undefined ? undefined : keys.answers.get(text));
        if (!answer && first !== undefined && batch.transaction && !keys.sends.get(text!)!.isDigested) {
          answer = keyUndecided(message.idempotencyKey);
        }
        if (answer) outcomes[index] = answer instanceof GantryError ? order.refuse(message, answer) : answer;
        else if (first !== undefined) classified.repeats.push({ index, first });
        else if (text !== undefined) classified.firstByKey.set(text, index);
        if (answer || first !== undefined) continue;
      }
      const queue = message.queue >= 0 ? message.queue : nextQueue();
      const dueAtMs = message.delayMs > 0 ? wallMs + message.delayMs : message.deliverAtMs;
      if (batch.transaction || dueAtMs > wallMs) classified.held.push({ index, queue, dueAtMs });
      // A message whose due time has passed must not overtake timers that came due before it.
      else if (dueAtMs > 0 && this.listener.hasDueTimers(topic, wallMs))
        classified.held.push({ index, queue, dueAtMs: wallMs });
      else if (classified.byQueue.get(queue)?.push(index) === undefined) classified.byQueue.set(queue, [index]);
    }
    return classified;
  }

  /** Spreads the batch's unkeyed messages evenly over a few queues, starting after those that the last batch used. */
  private spreader({ messages }: SendBatch, topic: TopicState): () => number {
    let count = 0;
    for (const message of messages) if (!(message instanceof GantryError) && message.queue < 0) count++;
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
