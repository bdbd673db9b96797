/** The messages that outboxes still hold for one topic on one shard, placed as that shard would have placed them. */
import { create, fromBinary } from "@bufbuild/protobuf";
import type { OutboxBatch } from "../../../gen/gantry/store/v1/records_pb.js";
import { type FoundMessage, FoundMessageSchema } from "../../../gen/gantry/v1/admin_pb.js";
import { type ReceivedMessage, ReceivedMessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import type { IncomingMessage } from "../../common/model/encoding/message-scan.js";
import { assignQueue } from "../../common/model/messages/key-hash.js";
import { identityOf, identityText } from "../state/records/idempotency.js";
import type { TopicState } from "../state/topics.js";
import { serialKey } from "../state/transactions.js";
import type { ShardContents } from "./topic-contents.js";

/** A queue's number, or the topic's timers. */
type Place = number | "timers";

/** Some messages of one batch. They stay in the log until they are asked for. */
interface Selection {
  readonly sender: ShardContents;
  readonly batch: OutboxBatch;
  readonly indexes: number[];
}

export class WaitingMessages {
  private readonly byPlace: Map<Place, Selection[]> = new Map();
  /** The `identityText` of each waiting message that has an idempotency key. */
  private readonly identities: Set<string> = new Set();
  private turn: number = 0;

  private constructor(
    private readonly receiver: ShardContents,
    private readonly topic: TopicState,
  ) {}

  static async find(
    senders: readonly ShardContents[],
    receiver: ShardContents,
    topic: TopicState,
  ): Promise<WaitingMessages> {
    const waiting = new WaitingMessages(receiver, topic);
    for (const sender of senders) {
      for (const batch of sender.outboxFor(topic.id))
        if (batch.shard === receiver.state.shard && !receiver.hasStored(batch)) await waiting.add(sender, batch);
    }
    return waiting;
  }

  async *inQueue(queue: number): AsyncGenerator<ReceivedMessage> {
    for await (const messages of this.read(queue)) for (const message of messages) yield { ...message, queue };
  }

  async *timers(): AsyncGenerator<FoundMessage[]> {
    for await (const messages of this.read("timers")) {
      yield messages.map((message) => {
        const { delayMs, deliverAtMs, storedAtMs } = message;
        return create(FoundMessageSchema, { message, dueAtMs: delayMs > 0n ? storedAtMs + delayMs : deliverAtMs });
      });
    }
  }

  private async add(sender: ShardContents, batch: OutboxBatch): Promise<void> {
    for (const [index, message] of (await sender.messagesIn(batch)).entries()) {
      assignQueue(message, this.topic.definition.keyQueues);
      if (await this.isDuplicate(message, batch.timeMs)) continue;
      const place = this.placeOf(message);
      const selections = this.byPlace.get(place) ?? [];
      this.byPlace.set(place, selections);
      if (selections.at(-1)?.batch !== batch) selections.push({ sender, batch, indexes: [] });
      selections.at(-1)!.indexes.push(index);
    }
  }

  private async isDuplicate(message: IncomingMessage, atMs: number): Promise<boolean> {
    const { topic, identities } = this;
    const identity = identityOf(message, message.idempotencyKey);
    if (!identity || topic.definition.settings!.idempotencyWindowMs === 0n) return false;
    const text = identityText(identity.key, identity.scope);
    if (identities.has(text)) return true;
    identities.add(text);
    return this.receiver.isKeyUsed(topic, { ...identity, queue: message.queue }, atMs);
  }

  private placeOf({ queue, delayMs, deliverAtMs }: IncomingMessage): Place {
    if (delayMs > 0 || deliverAtMs > 0) return "timers";
    const { ownQueues } = this.topic;
    return queue >= 0 ? queue : ownQueues[this.turn++ % ownQueues.length]!;
  }

  /** A message gets the time of its step, and an id that is the same at every reading. */
  private async *read(place: Place): AsyncGenerator<ReceivedMessage[]> {
    for (const { sender, batch, indexes } of this.byPlace.get(place) ?? []) {
      const messages = await sender.messagesIn(batch);
      yield indexes.map((index) => {
        const { bytes, start, end } = messages[index]!;
        const id = `${sender.state.shard}-${serialKey(batch.id!)}-${index}`;
        const storedAtMs = BigInt(batch.timeMs);
        return { ...fromBinary(ReceivedMessageSchema, bytes.subarray(start, end)), id, storedAtMs };
      });
    }
  }
}
