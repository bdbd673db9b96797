/**
 * Makes messages for any topics part of one append, such as an acknowledgement's or a commit's. Those for this shard's
 * queues are stored in that append. The others go into the outbox in it, and the relay takes them to their shards.
 */
import { randomBytes } from "node:crypto";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { OutboxBatch, TopicBatch as PackedBatch } from "../../../../gen/gantry/store/v1/records_pb.js";
import { atLimit } from "../../../common/model/at-limit.js";
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import { packTopicBatch } from "../../../common/model/encoding/topic-batches.js";
import { LIMITS } from "../../../common/model/limits.js";
import { assignQueue } from "../../../common/model/messages/key-hash.js";
import { OUTBOX_PRODUCER_BYTES, type TopicBatch } from "../../../common/model/shard-api.js";
import { laneKey } from "../../state/outbox.js";
import type { EventInit } from "../../state/records/records.js";
import type { SerialId } from "../../state/transactions.js";
import type { Definitions } from "../definitions.js";
import { BatchDraft, checkTimerRoom, type DraftDeps, type Part } from "../send/batch-draft.js";
import type { OutboxRelay } from "./outbox-relay.js";

/** A lane that is forgotten goes on under a new producer id. */
const PRODUCERS_MAX = 10_000;
const LANE_BATCHES_MAX = LIMITS.outboxBatches / 4;
const FULL_HINT = "A shard that messages were emitted to is not storing them. See why with: gantry cluster status";

/** What the messages are sent with. */
export type Origin = { readonly groupId: string } | { readonly transaction: SerialId };

/** One topic's messages for one shard. */
interface Routed extends TopicBatch {
  readonly shard: number;
}

/** The messages of one step, on their way into its append. */
export interface Emission {
  /** Has the messages that this shard stores itself. A commit adds its half message here. */
  readonly draft: BatchDraft;
  /** Appends the messages together with the step's own records. Returns what has gone into the outbox. */
  writeWith(records: readonly EventInit[]): OutboxBatch[];
}

export class Emitter {
  /** By `laneKey`, least recently used first. Each leader has its own, so a log that has lost its end reuses no number. */
  private readonly producers: Map<string, { readonly producer: Buffer; last: number }> = new Map();
  private turn: number = 0;

  constructor(
    private readonly deps: DraftDeps & { definitions: Pick<Definitions, "topic">; relay: Pick<OutboxRelay, "added"> },
  ) {}

  /** Throws unless all of these could be emitted now. A step cannot be undone once it is decided, so ask before. */
  checkRoom(batches: readonly TopicBatch[]): void {
    const { outbox } = this.deps.state;
    let delayed = 0;
    for (const { topic, messages } of batches) {
      for (const { delayMs, deliverAtMs } of messages) if (delayMs > 0 || deliverAtMs > 0) delayed++;
      for (const shard of outbox.size > 0 ? new Set(topic.queueShards) : []) {
        const lane = outbox.lanes.get(laneKey({ topicId: topic.id, shard }));
        if (!lane) continue;
        if (lane.bytes >= LIMITS.outboxBytes)
          throw atLimit("a topic's bytes in an outbox", LIMITS.outboxBytes, FULL_HINT);
        if (lane.batches.size >= LANE_BATCHES_MAX)
          throw atLimit("a topic's batches in an outbox", LANE_BATCHES_MAX, FULL_HINT);
      }
    }
    if (outbox.size >= LIMITS.outboxBatches) throw atLimit("batches in an outbox", LIMITS.outboxBatches, FULL_HINT);
    checkTimerRoom(this.deps, delayed);
  }

  /** Give one batch for each topic. Messages for a deleted topic are dropped. Use the result in this tick. */
  begin(batches: readonly TopicBatch[], origin: Origin): Emission {
    const { state, journal, definitions, relay } = this.deps;
    const routed = batches.flatMap((batch) => (state.droppedIds.has(batch.topic.id) ? [] : this.route(batch)));
    const parts: Part[] = [];
    const sent: Routed[] = [];
    let messages: readonly IncomingMessage[] = [];
    for (const batch of routed) {
      if (!this.mayStoreNow(batch)) sent.push(batch);
      else {
        const start = messages.length;
        messages = messages.concat(batch.messages);
        parts.push({ topic: definitions.topic(batch.topic), start, end: messages.length, keys: undefined });
      }
    }
    const draft = new BatchDraft(this.deps, { messages });
    const writeWith = (records: readonly EventInit[]): OutboxBatch[] => {
      for (const part of parts) draft.add(part);
      const packed = sent.map(packTopicBatch);
      const outgoing = sent.map((batch, index) => this.outboxRecord(batch, packed[index]!, origin, draft.wallMs));
      journal.write([...records, ...draft.records(), ...outgoing]);
      draft.written();
      return sent.map(({ topic, shard }, index) => relay.added(laneKey({ topicId: topic.id, shard }), packed[index]!));
    };
    return { draft, writeWith };
  }

  /** A message that any queue will do for stays on this shard if it can, where it is written only once. */
  private route({ topic, messages }: TopicBatch): Routed[] {
    const { queueShards, keyQueues } = topic;
    const here = this.deps.state.shard;
    const anyShard = queueShards.includes(here) ? here : queueShards[this.turn++ % queueShards.length]!;
    const byShard = new Map<number, IncomingMessage[]>();
    for (const message of messages) {
      assignQueue(message, keyQueues);
      const shard = message.queue < 0 ? anyShard : queueShards[message.queue]!;
      if (byShard.get(shard)?.push(message) === undefined) byShard.set(shard, [message]);
    }
    return [...byShard].map(([shard, some]) => ({ topic, shard, messages: some }));
  }

  /**
   * An idempotency key has to be looked up, and an order key of a rebalanced topic may have moved. The shard sends such
   * messages to itself through the outbox, and the later ones of their topic must not overtake them.
   */
  private mayStoreNow({ topic, shard, messages }: Routed): boolean {
    const { state } = this.deps;
    if (shard !== state.shard || state.outbox.lanes.has(laneKey({ topicId: topic.id, shard }))) return false;
    const isRebalanced = this.newest(topic).keySteps.length > 0;
    return messages.every(
      ({ idempotencyKey, orderKeyStart, orderKeyEnd }) =>
        idempotencyKey === "" && !(isRebalanced && orderKeyEnd > orderKeyStart),
    );
  }

  private newest(topic: TopicDefinition): TopicDefinition {
    const known = this.deps.state.topics.byId.get(topic.id)?.definition;
    return known && known.version > topic.version ? known : topic;
  }

  private outboxRecord(
    { topic, shard, messages }: Routed,
    batch: PackedBatch,
    origin: Origin,
    timeMs: number,
  ): EventInit {
    const { producers } = this;
    const { state, serials } = this.deps;
    const lane = { topicId: topic.id, shard };
    const key = laneKey(lane);
    const numbering = producers.get(key) ?? { producer: randomBytes(OUTBOX_PRODUCER_BYTES), last: 0 };
    producers.delete(key);
    producers.set(key, numbering);
    if (producers.size > PRODUCERS_MAX) producers.delete(producers.keys().next().value!);
    const id = { epoch: state.epoch, serial: serials.next++ };
    const sequence = { producer: numbering.producer, number: ++numbering.last };
    const size = { count: messages.length, bytes: batch.messages.length };
    return { case: "outboxBatch", value: { id, ...lane, ...sequence, ...size, ...origin, timeMs, batch } };
  }
}
