/** Reads one topic out of a closed shard: its messages, and where each stands in each group. No time passes for it. */
import { create } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { DeadLetterStored, OutboxBatch } from "../../../gen/gantry/store/v1/records_pb.js";
import type { FoundMessage } from "../../../gen/gantry/v1/admin_pb.js";
import type { ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { type BatchSequence, BatchSequenceSchema } from "../../../gen/gantry/v1/producer_pb.js";
import type { IncomingMessage } from "../../common/model/encoding/message-scan.js";
import { unpackTopicBatch } from "../../common/model/encoding/topic-batches.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { DEFAULTS, LIMITS } from "../../common/model/limits.js";
import type { TopicBatch } from "../../common/model/shard-api.js";
import { systemClock as clock } from "../../common/util/clock.js";
import { silentLogger as logger } from "../../common/util/logger.js";
import type { LogStore } from "../log/log-store.js";
import { openLogStore } from "../log/open-log-store.js";
import type { ShardDirectory } from "../log/shard-directory.js";
import { toReceivedMessage } from "../shard/delivery/received-messages.js";
import { RecordFinder } from "../shard/record-finder.js";
import { outboxBatchIn } from "../shard/record-hits.js";
import { Recovery } from "../shard/recovery.js";
import { BatchKeys } from "../shard/send/batch-keys.js";
import { KeyUses } from "../shard/send/key-uses.js";
import { listPendingTimers } from "../shard/timers/pending-timers.js";
import type { GroupState, Subscription } from "../state/groups/groups.js";
import { isRetained } from "../state/held-messages.js";
import { heldMessage } from "../state/records/records.js";
import { denseRuns, messagesOf, type StoredMessage } from "../state/records/run.js";
import { INDEXER_VERSION, indexRecord } from "../state/records/terms.js";
import type { ShardState } from "../state/shard-state.js";
import type { TopicState } from "../state/topics.js";

const READ_BYTES = 1024 * 1024;
const LETTERS_PER_READ = 500;

export type Standing = "pending" | "settled" | (DeadLetterStored & { readonly blocking: boolean });

export interface ExportedMessage {
  readonly message: ReceivedMessage;
  /** One for each of the topic's subscriptions. */
  readonly standings: readonly Standing[];
}

/** The numbers of a queue's dead letters, also of those that are being redriven, by offset and subscription. */
type LetterNumbers = Map<number, Map<Subscription, number>>;

/** Opening a log may write to its directory, so give it a clone. */
export class ShardContents {
  private readonly reader: RecordFinder;

  private constructor(
    private readonly log: LogStore,
    readonly state: ShardState,
  ) {
    this.reader = new RecordFinder(log);
  }

  static async open({ disk, path, shard }: ShardDirectory): Promise<ShardContents> {
    const replayer = new Recovery(shard);
    const log = await openLogStore({
      ...{ shard, directory: path, disk, clock, logger, segmentBytes: DEFAULTS.segmentBytes, replayer },
      ...{ indexer: indexRecord, indexerVersion: INDEXER_VERSION },
    });
    return new ShardContents(log, replayer.state);
  }

  get endPosition(): number {
    return this.log.endPosition;
  }

  /** The topic as this shard will have it once it has logged `definition`. Undefined if it has dropped the topic. */
  define(definition: TopicDefinition): TopicState | undefined {
    return this.state.droppedIds.has(definition.id) ? undefined : this.state.topics.define(definition);
  }

  /** Leaves out unnamed broadcast members, which cannot come back. */
  subscriptions(topic: TopicState): Subscription[] {
    return this.state.groups.subscriptionsOf(topic.id).filter(({ isUnnamed }) => !isUnnamed);
  }

  /** Each queue with its messages in order. A dead letter brings its message along if the queue has dropped it. */
  async *queues(topic: TopicState): AsyncGenerator<[number, AsyncGenerator<ExportedMessage>]> {
    const letters = new Map<number, LetterNumbers>();
    for (const group of this.state.groups.ofTopic(topic.id)) await this.findLetters(group, letters);
    for (const queue of topic.ownQueues)
      yield [queue, this.exported(topic, queue, letters.get(queue) ?? new Map<never, never>())];
  }

  async *timers(topic: TopicState): AsyncGenerator<FoundMessage[]> {
    const { state, reader } = this;
    let token = "";
    do {
      const page = await listPendingTimers({ state, reader }, topic, { size: LIMITS.pageSize, token });
      this.refuseDamage(topic);
      yield page.messages;
      token = page.nextPageToken;
    } while (token !== "");
  }

  /** How many of this shard's transactions have a message for the topic, and no outcome. */
  undecidedFor({ id, settings }: TopicDefinition): number {
    const all = [...this.state.transactions.all()];
    return all.filter(({ topicId, plan }) => topicId === id || plan.otherTopics.includes(settings!.name)).length;
  }

  /** The batches that this shard has yet to send to a topic. Those for one shard are in order. */
  outboxFor(topicId: string): OutboxBatch[] {
    return this.state.outbox.all().filter((batch) => batch.topicId === topicId);
  }

  async unpack({ id }: OutboxBatch): Promise<TopicBatch> {
    const packed = outboxBatchIn(await this.reader.byId(id!));
    if (!packed) throw this.damaged("its outbox lacks messages for the topic");
    return unpackTopicBatch(packed);
  }

  /** A batch stays in its sender's outbox for a moment after this shard has stored it. */
  hasStored(batch: OutboxBatch): boolean {
    return this.state.producers.judge(sequenceOf(batch), 0) === "seen";
  }

  /** Looks up the idempotency keys of a batch from an outbox, as of its time. Undefined if it has none. */
  async keysOf(
    topic: TopicState,
    batch: OutboxBatch,
    messages: readonly IncomingMessage[],
  ): Promise<BatchKeys | undefined> {
    const deps = { state: this.state, reader: this.reader, clock: { ...clock, wallMs: () => batch.timeMs } };
    const sent = { topic: topic.definition, messages, sequence: sequenceOf(batch) };
    const keys = BatchKeys.of(sent, { topic, start: 0, end: messages.length }, () => new KeyUses(deps, topic));
    await keys?.lookUp();
    return keys;
  }

  close(): Promise<void> {
    return this.log.close();
  }

  private refuseDamage({ name }: TopicState): void {
    if (this.log.damage.length > 0) throw this.damaged(`topic ${quote(name)} may lack messages`);
  }

  private damaged(effect: string): GantryError {
    return new GantryError("DATA_DAMAGED", `The backup of shard ${this.state.shard} is damaged, so ${effect}.`, {
      hint: "Use another backup. To see what this one has lost, run gantry verify on it.",
    });
  }

  private async findLetters(group: GroupState, byQueue: Map<number, LetterNumbers>): Promise<void> {
    for (let next = 1; next <= group.lastDeadLetter;) {
      const found = await this.reader.deadLetters(group.id, next, LETTERS_PER_READ);
      for (const { number, letter } of found) {
        const subscription = letter && group.subscriptions.get(letter.member);
        if (!subscription || subscription.isUnnamed) continue;
        const { offset, held } = letter;
        if (!group.deadLetters.has(number) && !hasFailed(subscription, held!.queue, offset)) continue;
        const numbers: LetterNumbers = byQueue.get(held!.queue) ?? new Map<never, never>();
        byQueue.set(held!.queue, numbers);
        numbers.set(offset, (numbers.get(offset) ?? new Map<Subscription, number>()).set(subscription, number));
      }
      next = (found.at(-1)?.number ?? Infinity) + 1;
    }
  }

  private async letter({ group }: Subscription, number: number): Promise<DeadLetterStored> {
    return (await this.reader.deadLetters(group.id, number, 1))[0]!.letter!;
  }

  private async *stored(topic: TopicState, queue: number, letters: LetterNumbers): AsyncGenerator<StoredMessage> {
    const { heldFrom, next } = topic.queue(queue);
    const lettered = [...letters.keys()].sort((a, b) => b - a);
    const fromLetter = async (offset: number): Promise<StoredMessage> => {
      const [subscription, number] = [...letters.get(offset)!][0]!;
      return heldMessage((await this.letter(subscription, number)).held!, offset);
    };
    for (let from = heldFrom; from < next;) {
      const found = await this.reader.runs(topic, queue, from, next, READ_BYTES);
      this.refuseDamage(topic);
      for (const run of found.runs.flatMap(denseRuns)) {
        for (const message of messagesOf(run, from, next)) {
          from = message.offset + 1;
          if (!isRetained(this.state, topic, message)) continue;
          while (lettered.at(-1)! < message.offset) yield await fromLetter(lettered.pop()!);
          if (lettered.at(-1) === message.offset) lettered.pop();
          yield message;
        }
      }
      from = Math.max(from, found.next);
    }
    while (lettered.length > 0) yield await fromLetter(lettered.pop()!);
  }

  private async *exported(topic: TopicState, queue: number, letters: LetterNumbers): AsyncGenerator<ExportedMessage> {
    const subscriptions = this.subscriptions(topic);
    for await (const stored of this.stored(topic, queue, letters)) {
      const message = toReceivedMessage(this.state.shard, stored);
      const { offset } = stored;
      const standings: Standing[] = [];
      for (const subscription of subscriptions) {
        const number = letters.get(offset)?.get(subscription);
        const failed = hasFailed(subscription, queue, offset);
        if (subscription.queue(queue).isQueued(message.orderKey, offset)) standings.push("pending");
        else if (number !== undefined && subscription.group.deadLetters.has(number))
          standings.push({ ...(await this.letter(subscription, number)), blocking: failed });
        else standings.push(failed ? "pending" : "settled");
      }
      yield { message, standings };
    }
  }
}

function sequenceOf({ producer, number }: OutboxBatch): BatchSequence {
  return create(BatchSequenceSchema, { producer, number: BigInt(number) });
}

/** The message waits for a retry, or is a dead letter that blocks its sequence. */
function hasFailed(subscription: Subscription, queue: number, offset: number): boolean {
  const { failures, spilled } = subscription.queue(queue);
  return failures.has(offset) || spilled.has(offset);
}
