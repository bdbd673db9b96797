/** The messages that outboxes still hold for one topic on one shard, placed as that shard would have placed them. */
import { create, fromBinary } from "@bufbuild/protobuf";
import type { OutboxBatch } from "../../../gen/gantry/store/v1/records_pb.js";
import { type FoundMessage, FoundMessageSchema } from "../../../gen/gantry/v1/admin_pb.js";
import { type ReceivedMessage, ReceivedMessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import type { IncomingMessage } from "../../common/model/encoding/message-scan.js";
import { assignQueue } from "../../common/model/messages/key-hash.js";
import { dueTime, spreader } from "../shard/send/placement.js";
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
  /** The `identityText` of the idempotency keys that waiting messages have taken. The shard's log has none of them. */
  private readonly identities: Set<string> = new Set();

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
    for await (const page of this.read(queue)) for (const { message } of page) yield { ...message!, queue };
  }

  timers(): AsyncGenerator<FoundMessage[]> {
    return this.read("timers");
  }

  private async add(sender: ShardContents, batch: OutboxBatch): Promise<void> {
    const { topic } = this;
    const { messages } = await sender.unpack(batch);
    for (const message of messages) assignQueue(message, topic.definition.keyQueues);
    const keys = await this.receiver.keysOf(topic, batch, messages);
    const nextQueue = spreader({ messages }, { topic, start: 0, end: messages.length });
    for (const [index, message] of messages.entries()) {
      if (keys && !(keys.admits(index, message, []) && this.takeKey(message))) continue;
      const queue = message.queue < 0 ? nextQueue() : message.queue;
      const place = dueTime(message, batch.timeMs) > 0 ? "timers" : queue;
      const selections = this.byPlace.get(place) ?? [];
      this.byPlace.set(place, selections);
      if (selections.at(-1)?.batch !== batch) selections.push({ sender, batch, indexes: [] });
      selections.at(-1)!.indexes.push(index);
    }
  }

  /** False if an earlier waiting batch has taken the message's idempotency key. */
  private takeKey(message: IncomingMessage): boolean {
    const identity = identityOf(message, message.idempotencyKey);
    if (!identity || this.topic.definition.settings!.idempotencyWindowMs === 0n) return true;
    const text = identityText(identity.key, identity.scope);
    const isFree = !this.identities.has(text);
    this.identities.add(text);
    return isFree;
  }

  /** A message gets the time of its step, and an id that is the same at every reading. */
  private async *read(place: Place): AsyncGenerator<FoundMessage[]> {
    for (const { sender, batch, indexes } of this.byPlace.get(place) ?? []) {
      const { messages } = await sender.unpack(batch);
      yield indexes.map((index) => {
        const sent = messages[index]!;
        const message = fromBinary(ReceivedMessageSchema, sent.bytes.subarray(sent.start, sent.end));
        message.id = `${sender.state.shard}-${serialKey(batch.id!)}-${index}`;
        message.storedAtMs = BigInt(batch.timeMs);
        return create(FoundMessageSchema, { message, dueAtMs: BigInt(dueTime(sent, batch.timeMs)) });
      });
    }
  }
}
