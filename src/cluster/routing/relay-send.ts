/**
 * Takes messages on to the queues that a rebalance has moved their keys to.
 *
 * A key is always sent to its first queue, so no client's route goes stale. That shard knows the key's earlier batches and
 * idempotency keys, and answers what is new with a referral. It stores the referrals of a numbered batch as its
 * receipts, so a resend is relayed exactly as the first try was, and the next shard knows it by its number.
 */
import { createHash } from "node:crypto";
import { create } from "@bufbuild/protobuf";
import { KeyMoves, MoveKeysRequestSchema } from "../../../gen/gantry/peer/v1/key_moves_pb.js";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { BatchSequence } from "../../../gen/gantry/v1/producer_pb.js";
import type { Receipt, SendOutcome } from "../../common/model/encoding/send-results.js";
import { asBuffer } from "../../common/model/encoding/wire.js";
import { GantryError, withOutcome } from "../../common/model/errors.js";
import { isReferral, keyedQueueCount } from "../../common/model/messages/key-steps.js";
import {
  type FindShard,
  isFromOutbox,
  OUTBOX_PREFIX_BYTES,
  partsOf,
  type SendBatch,
  type SendToShard,
} from "../../common/model/shard-api.js";
import { requireShard, type ShardLookup } from "./shard-lookup.js";

/** A producer that is forgotten has its next batch refused once, at most. */
const PRODUCERS_MAX = 10_000;

interface LastBatch {
  readonly number: bigint;
  /** Whether it and every batch before it have been relayed in full. */
  readonly isDone: Promise<boolean>;
}

/** A producer numbers its batches for each shard, and may use one id for all of them. */
function producerKey({ producer, shard }: BatchSequence): string {
  return `${asBuffer(producer).toString("hex")} ${shard}`;
}

/** Each way that a producer's messages take has its own id, as two of them may meet at one shard. */
function onwardSequence(sequence: BatchSequence, topicId: string, shard: number): BatchSequence {
  const digest = createHash("sha256").update(sequence.producer).update(`${topicId} ${sequence.shard}`).digest();
  // A backup finds all the records of an outbox's batch by this prefix.
  if (isFromOutbox({ sequence })) digest.set(sequence.producer.subarray(0, OUTBOX_PREFIX_BYTES));
  return { ...sequence, shard, producer: digest.subarray(0, sequence.producer.length) };
}

class Relay {
  /** By producer and shard, least recently used first. */
  private readonly lastBatches: Map<string, LastBatch> = new Map();
  /** By topic: a definition that this node lacks, and is fetching. */
  private readonly fetches: Map<string, Promise<TopicDefinition>> = new Map();

  constructor(private readonly lookup: ShardLookup) {}

  send(shard: number, batch: SendBatch): Promise<SendOutcome[]> {
    const { sequence } = batch;
    if (!sequence) return this.sendAndFollow(shard, batch);
    const answer = requireShard(this.lookup, shard).send(batch);
    const isRebalanced = partsOf(batch).some(({ topic }) => topic.keySteps.length > 0);
    if (isRebalanced || (this.lastBatches.size > 0 && this.lastBatches.has(producerKey(sequence))))
      return this.followInTurn(batch, sequence, answer);
    return answer.then((outcomes) =>
      outcomes.some(isReferral) ? this.followInTurn(batch, sequence, answer) : outcomes,
    );
  }

  /** A shard answers referrals in the order of the calls, so they are followed in that order. */
  private sendAndFollow(shard: number, batch: SendBatch): Promise<SendOutcome[]> {
    const { lookup } = this;
    // A batch without a number is one that its client cannot safely resend.
    const retried = batch.sequence ? undefined : lookup.sendWithRetries?.(shard, batch);
    return (retried ?? requireShard(lookup, shard).send(batch)).then((outcomes) =>
      outcomes.some(isReferral) ? this.follow(shard, batch, outcomes) : outcomes,
    );
  }

  /** The next shard sees only some of a producer's numbers, and cannot tell when one is missing. So order is kept here. */
  private followInTurn(
    batch: SendBatch,
    sequence: BatchSequence,
    answer: Promise<SendOutcome[]>,
  ): Promise<SendOutcome[]> {
    const { lastBatches } = this;
    const { number, firstPending, shard } = sequence;
    const key = producerKey(sequence);
    const last = lastBatches.get(key);
    const areEarlierDone = number <= firstPending || (last?.number === number - 1n && last.isDone);
    const result = answer.then(async (outcomes): Promise<SendOutcome[]> => {
      if (!outcomes.some(isReferral)) return outcomes;
      if (await areEarlierDone) return this.follow(shard, batch, outcomes);
      throw new GantryError("BROKER_BUSY", `Batch ${number} must wait for the one ahead of it to be stored in full.`, {
        hint: "Resend from the first batch that has no answer.",
        retryable: true,
        outcomeUnknown: true,
      });
    });
    const isDone = result.then(
      () => areEarlierDone,
      () => false,
    );
    lastBatches.delete(key);
    lastBatches.set(key, { number, isDone });
    if (lastBatches.size > PRODUCERS_MAX) lastBatches.delete(lastBatches.keys().next().value!);
    return result;
  }

  /** Replaces the referrals in `outcomes`. A numbered batch fails as a whole, so that its client resends it. */
  private async follow(shard: number, batch: SendBatch, outcomes: SendOutcome[]): Promise<SendOutcome[]> {
    let failure: GantryError | undefined;
    const sends = partsOf(batch).flatMap(({ topic, end }, index, parts) => {
      const places: number[] = [];
      for (let place = parts[index - 1]?.end ?? 0; place < end; place++)
        if (isReferral(outcomes[place]!)) places.push(place);
      if (places.length === 0) return [];
      const fail = (some: readonly number[], error: GantryError): void => {
        failure ??= error;
        for (const place of some) outcomes[place] = error;
      };
      const relay = (current: TopicDefinition): Promise<unknown> =>
        this.relay({ ...batch, topic: current }, outcomes, places, fail);
      const isKnown = places.every((place) => (outcomes[place] as Receipt).queue < keyedQueueCount(topic));
      const fetching = this.fetches.get(topic.id) ?? (isKnown ? undefined : this.fetch(shard, topic));
      if (!fetching) return relay(topic);
      return fetching.then(
        (fetched) => relay(fetched.version > topic.version ? fetched : topic),
        (caught: unknown) => fail(places, withOutcome(GantryError.from(caught), false)),
      );
    });
    await Promise.all(sends);
    if (failure && batch.sequence) throw withOutcome(failure, true);
    return outcomes;
  }

  private relay(
    { topic, messages, sequence, transaction, others, owner }: SendBatch,
    outcomes: SendOutcome[],
    places: readonly number[],
    fail: (places: readonly number[], error: GantryError) => void,
  ): Promise<unknown> {
    const queueAt = (place: number): number => (outcomes[place] as Receipt).queue;
    if (places.some((place) => queueAt(place) >= keyedQueueCount(topic))) {
      const reason = "The topic was rebalanced again during the send.";
      return Promise.resolve(
        fail(places, new GantryError("UNAVAILABLE", reason, { hint: "Try again.", retryable: true })),
      );
    }
    const byShard = new Map<number, number[]>();
    for (const place of places) {
      const shard = topic.queueShards[queueAt(place)]!;
      if (byShard.get(shard)?.push(place) === undefined) byShard.set(shard, [place]);
    }
    const send = async ([shard, some]: [number, number[]]): Promise<void> => {
      const moved = some.map((place) => {
        const message = messages[place]!;
        return message instanceof GantryError ? message : { ...message, queue: queueAt(place) };
      });
      const onward = sequence && onwardSequence(sequence, topic.id, shard);
      try {
        const batch = { topic, messages: moved, transaction, others, owner, sequence: onward, isRelayed: true };
        const stored = await this.sendAndFollow(shard, batch);
        some.forEach((place, index) => (outcomes[place] = stored[index]!));
      } catch (caught) {
        fail(some, GantryError.from(caught));
      }
    };
    return Promise.all([...byShard].map(send));
  }

  /** Later referrals of the topic wait for the same promise, and so keep their order. */
  private fetch(shard: number, topic: TopicDefinition): Promise<TopicDefinition> {
    const ask = async (): Promise<TopicDefinition> => {
      const api = requireShard(this.lookup, shard);
      return (await api.administer(KeyMoves.method.moveKeys, { topic }, create(MoveKeysRequestSchema))).topic!;
    };
    const fetching = ask();
    const forget = (): void => void this.fetches.delete(topic.id);
    fetching.then(forget, forget);
    this.fetches.set(topic.id, fetching);
    return fetching;
  }
}

const relays = new WeakMap<ShardLookup, Relay>();

/** Sends a batch to a shard, and each message whose key has moved on from there. */
export function sendVia(lookup: ShardLookup, shard: number, batch: SendBatch): Promise<SendOutcome[]> {
  let relay = relays.get(lookup);
  if (!relay) relays.set(lookup, (relay = new Relay(lookup)));
  return relay.send(shard, batch);
}

/** How a broker's shards reach the others. */
export function otherShardsVia(lookup: ShardLookup): { findShard: FindShard; sendTo: SendToShard } {
  return { findShard: (id) => lookup.shard(id), sendTo: (id, batch) => sendVia(lookup, id, batch) };
}
