/**
 * Restores one topic into a running cluster, through the public API. Each queue's messages are sent in order to a new
 * topic, so the n-th gets offset n, and a run that was interrupted goes on where each queue ends.
 *
 * Until it is done the groups are paused, and a paused group whose name has the backup's fingerprint marks the topic as
 * this restore's. A second mark says that the queues are complete. Only then are the timers sent, because one that fires
 * would take an offset.
 */
import { randomBytes } from "node:crypto";
import { create, equals, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { Admin, type ImportedDeadLetterSchema } from "../../../gen/gantry/v1/admin_pb.js";
import { type Message, MessageSchema, type ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { NameServer } from "../../../gen/gantry/v1/name_server_pb.js";
import { Producer, type SendResult } from "../../../gen/gantry/v1/producer_pb.js";
import { Replication, type Topic, type TopicStatus } from "../../../gen/gantry/v1/topic_pb.js";
import { errorFromProto } from "../../common/model/encoding/error-proto.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";
import { checkName } from "../../common/model/names.js";
import type { ExportedMessage } from "../../engine/offline/topic-contents.js";
import type { Subscription } from "../../engine/state/groups/groups.js";
import {
  type BackedUpTopic,
  MARK_PREFIX,
  newestWith,
  queuesOf,
  timersOf,
  withBackedUpTopic,
} from "./backed-up-topic.js";
import { findBackup } from "./backup-folder.js";
import { isTransient, type RemoteCluster } from "./remote-cluster.js";

const { method } = Admin;
const BATCH_BYTES = 2 * 1024 * 1024;
/** How long after an interruption the timers that were already sent are still recognized. */
const TIMER_WINDOW_MS = 30n * 86_400_000n;

export interface TopicRestore {
  backup: string;
  topic: string;
  groups: number;
  messages: number;
  deadLetters: number;
  delayed: number;
  /** Half messages, which are not restored. */
  undecided: number;
}

/** A key picks the queue that it picked before, since the topic has the same key queues. */
function toSend(received: ReceivedMessage): Message {
  const { $typeName: _, delayMs, deliverAtMs, queue, id, offset, storedAtMs, lease, attempt, ...fields } = received;
  return create(MessageSchema, { ...fields, queue: fields.orderKey || fields.idempotencyKey ? undefined : queue });
}

/** The message gets a new stored time, so it keeps only what is left of its time to live. 0 would mean no limit. */
function toSendAgain(received: ReceivedMessage): Message {
  const leftMs = received.storedAtMs + received.ttlMs - BigInt(Date.now());
  return toSend({ ...received, ttlMs: received.ttlMs && (leftMs > 0n ? leftMs : 1n) });
}

/** An idempotency key that is repeated within a batch is always a duplicate, so a repeat starts the next batch. */
async function* inBatches<Item>(
  items: AsyncIterable<Item> | Iterable<Item>,
  messageOf: (item: Item) => Message,
): AsyncGenerator<[Item, Message][]> {
  let batch: [Item, Message][] = [];
  let bytes = 0;
  const keys = new Set<string>();
  for await (const item of items) {
    const message = messageOf(item);
    const size = toBinary(MessageSchema, message).length;
    const isFull = batch.length === LIMITS.pageSize || (batch.length > 0 && bytes + size > BATCH_BYTES);
    if (isFull || keys.has(message.idempotencyKey)) {
      yield batch;
      [batch, bytes] = [[], 0];
      keys.clear();
    }
    if (message.idempotencyKey !== "") keys.add(message.idempotencyKey);
    batch.push([item, message]);
    bytes += size;
  }
  if (batch.length > 0) yield batch;
}

function checked(results: SendResult[]): SendResult[] {
  const error = results.find((result) => result.error)?.error;
  if (error) throw errorFromProto(error);
  return results;
}

/** For `catch`: turns an error with this code into undefined. */
function unless(code: string): (caught: unknown) => undefined {
  return (caught) => {
    if (GantryError.from(caught).code !== code) throw caught;
    return undefined;
  };
}

class Restore {
  private readonly marks: readonly [begun: string, timers: string];

  constructor(
    private readonly remote: RemoteCluster,
    private readonly source: BackedUpTopic,
    private readonly result: TopicRestore,
  ) {
    this.marks = [MARK_PREFIX + source.fingerprint, `${MARK_PREFIX}${source.fingerprint}-timers`];
  }

  async run(): Promise<void> {
    if (!(await this.hasGroup(this.marks[0])) && !(await this.hasGroup(this.marks[1]))) await this.findUnusedTopic();
    await this.countContents();
    await this.restore().catch((caught: unknown): never => {
      const { code, reason, hint } = GantryError.from(caught);
      if (!isTransient(caught)) throw caught;
      const next = `Topic ${quote(this.result.topic)} may be half restored, with its groups paused. Run the same command again to go on.`;
      throw new GantryError(code, reason, { hint: [hint, next].filter(Boolean).join(" ") });
    });
  }

  /** Reads all that is to be restored, so that a damaged backup is refused before the cluster is changed. */
  private async countContents(): Promise<void> {
    const { result } = this;
    for (const part of this.source.parts) {
      for await (const [, messages] of queuesOf(part)) {
        for await (const { standings } of messages) {
          result.messages++;
          result.deadLetters += standings.filter((one) => typeof one === "object").length;
        }
      }
      for await (const page of timersOf(part)) result.delayed += page.length;
    }
  }

  private async restore(): Promise<void> {
    const { remote, source, marks } = this;
    const { topic } = this.result;
    const { queues, replication, retentionMs, maxAgeMs, maxBytes, idempotencyWindowMs } = source.definition.settings!;
    const update = (settings: Partial<Omit<Topic, "$typeName">>): Promise<unknown> =>
      remote.call(method.updateTopic, { topic: { name: topic, ...settings } });
    if (!(await this.hasGroup(marks[1]))) {
      await this.claimTopic();
      // Nothing may be trimmed, lost in a failover, or taken for a duplicate of an earlier message.
      await update({
        queues,
        replication: Replication.SYNC,
        retentionMs: 0n,
        maxAgeMs: 0n,
        maxBytes: 0n,
        idempotencyWindowMs: 0n,
      });
      await this.createGroups();
      await this.restoreQueues();
    }
    await this.mark(marks[1]);
    await update({ idempotencyWindowMs: TIMER_WINDOW_MS });
    await this.restoreTimers();
    await update({ replication, retentionMs, maxAgeMs, maxBytes, idempotencyWindowMs });
    for (const { settings } of source.groups)
      await remote.call(method.updateGroup, {
        group: { topic, name: settings!.name, paused: settings!.paused ?? false },
      });
    for (const group of marks) await remote.call(method.deleteGroup, { topic, group }).catch(unless("GROUP_NOT_FOUND"));
  }

  private async hasGroup(group: string): Promise<boolean> {
    const call = this.remote.call(method.describeGroup, { topic: this.result.topic, group });
    return (await call.catch(unless("GROUP_NOT_FOUND")).catch(unless("TOPIC_NOT_FOUND"))) !== undefined;
  }

  private async mark(name: string): Promise<void> {
    await this.remote.call(method.createGroup, { group: { topic: this.result.topic, name, paused: true } });
  }

  private async status(): Promise<TopicStatus> {
    return (await this.remote.call(method.describeTopic, { topic: this.result.topic })).status!;
  }

  /** A topic that has never had a message is taken over: a consumer, `gantry apply` or an earlier run may have made it. */
  private async findUnusedTopic(): Promise<boolean> {
    const { remote } = this;
    const { topic } = this.result;
    if (this.source.definition.keySteps.length > 0) {
      // Sending its messages again would put each key in one queue, and so change their offsets.
      throw new GantryError("INVALID_ARGUMENT", "A topic that has been rebalanced cannot be restored by itself.", {
        hint: "Restore the whole backup into new data directories, and read the topic there.",
      });
    }
    const { settings, keyQueues } = this.source.definition;
    const found = await remote.call(NameServer.method.getRoute, { topic }).catch(unless("TOPIC_NOT_FOUND"));
    if (!found) return false;
    const { queues, delayed, undecided } = await this.status();
    const { groups } = await remote.call(method.listGroups, { topic });
    const refusal = (hint: string): GantryError =>
      new GantryError("TOPIC_EXISTS", `Topic ${quote(topic)} exists, so nothing was restored.`, { hint });
    if (groups.some(({ name }) => name.startsWith(MARK_PREFIX)))
      throw refusal(
        "It is half restored from another backup. Give --from that backup's folder, or delete the topic first.",
      );
    if (delayed + undecided > 0n || queues.some(({ nextOffset }) => nextOffset > 0n))
      throw refusal("Restore beside it with --as NAME, or delete it first.");
    if (found.route!.keyQueues === keyQueues && queues.length <= settings!.queues!) return true;
    throw refusal(
      "It has had no message, but its queues differ from the backup's. A running consumer may have created it: " +
        "stop the consumers, delete the topic and restore again.",
    );
  }

  private async claimTopic(): Promise<void> {
    const { remote, marks } = this;
    const { settings, keyQueues } = this.source.definition;
    if (await this.hasGroup(marks[0])) return;
    if (!(await this.findUnusedTopic())) {
      const broker = settings!.broker && (await this.chooseBroker(settings!.broker));
      const topic = { ...settings!, name: this.result.topic, queues: keyQueues, broker };
      await remote.call(method.createTopic, { topic });
    }
    await this.mark(marks[0]);
  }

  /** A single topic goes back to its broker if that can take it, and otherwise to any that can. */
  private async chooseBroker(former: string): Promise<string> {
    const { brokers } = await this.remote.call(NameServer.method.describeCluster, {});
    const names = brokers.filter(({ live, drain }) => live && !drain).map(({ name }) => name);
    return names.includes(former) ? former : (names[0] ?? former);
  }

  private async createGroups(): Promise<void> {
    const { remote } = this;
    for (const { settings } of this.source.groups) {
      // The old offsets mean nothing here.
      const start = settings!.start?.place.case === "offsets" ? undefined : settings!.start;
      const group = { ...settings!, topic: this.result.topic, start, paused: true };
      // A running consumer may have just created it.
      if (!(await remote.call(method.createGroup, { group }).catch(unless("GROUP_EXISTS"))))
        await remote.call(method.updateGroup, { group: { ...group, start: undefined } });
    }
  }

  private async restoreQueues(): Promise<void> {
    const { remote, result } = this;
    const { route } = await remote.call(NameServer.method.getRoute, { topic: result.topic });
    const ends = new Map((await this.status()).queues.map(({ queue, nextOffset }) => [queue, Number(nextOffset)]));
    for (const part of this.source.parts) {
      const subscriptions = part.shard.subscriptions(part.topic);
      for (const { group, member } of subscriptions)
        await remote.call(method.importProgress, { topic: result.topic, group: group.settings.name, member });
      for await (const [queue, messages] of queuesOf(part)) {
        const end = ends.get(queue)!;
        const sequence = { producer: randomBytes(16), shard: route!.queueShards[queue]!, number: 0n };
        let offset = 0;
        for await (const batch of inBatches(messages, ({ message }) => toSendAgain(message))) {
          const exported = batch.map(([one]) => one);
          if (batch[end - 1 - offset]) await this.checkLast(queue, end - 1, batch[end - 1 - offset]![1]);
          const unsent = batch.slice(Math.max(0, end - offset)).map(([, message]) => message);
          if (unsent.length > 0)
            await this.send(unsent, { ...sequence, number: ++sequence.number }, queue, Math.max(end, offset));
          await Promise.all(subscriptions.map((one, at) => this.importProgress(one, at, queue, offset, exported)));
          offset += batch.length;
        }
        if (end > offset) throw this.disturbed();
      }
    }
  }

  private async send(
    messages: Message[],
    sequence: { producer: Buffer; shard: number; number: bigint },
    queue: number,
    firstOffset: number,
  ): Promise<void> {
    const { remote } = this;
    const results = await remote.retrying(async (failingMs): Promise<SendResult[]> => {
      const numbered = { ...sequence, firstPending: sequence.number, resendAgeMs: BigInt(failingMs) };
      const request = { topic: this.result.topic, messages, sequence: numbered };
      return (await remote.channel(remote.address).unary(Producer.method.send, request)).results;
    });
    if (checked(results).some((one, at) => one.queue !== queue || one.offset !== BigInt(firstOffset + at)))
      throw this.disturbed();
  }

  /** The last message that an earlier run left in a queue must be the backup's. */
  private async checkLast(queue: number, offset: number, expected: Message): Promise<void> {
    const by = { case: "at", value: { queue, offset: BigInt(offset) } } as const;
    const found = (await this.remote.call(method.findMessages, { topic: this.result.topic, by })).messages[0]?.message;
    if (!found || !equals(MessageSchema, toSend({ ...found, ttlMs: expected.ttlMs }), expected)) throw this.disturbed();
  }

  private async importProgress(
    { group, member }: Subscription,
    index: number,
    queue: number,
    firstOffset: number,
    batch: readonly ExportedMessage[],
  ): Promise<void> {
    const settled: bigint[] = [];
    const deadLetters: MessageInitShape<typeof ImportedDeadLetterSchema>[] = [];
    for (const [at, { standings }] of batch.entries()) {
      const [standing, offset] = [standings[index]!, BigInt(firstOffset + at)];
      if (typeof standing === "object") {
        const { attempts, error, blocking, diedAtMs } = standing;
        deadLetters.push({ offset, attempts, error, blocking, diedAtMs: BigInt(Math.floor(diedAtMs)) });
      } else if (standing === "settled") {
        if (settled.at(-1) === offset) settled.pop();
        else settled.push(offset);
        settled.push(offset + 1n);
      }
    }
    if (settled.length + deadLetters.length === 0) return;
    const named = { topic: this.result.topic, group: group.settings.name, member };
    await this.remote.call(method.importProgress, { ...named, queue, settled, deadLetters });
  }

  private async restoreTimers(): Promise<void> {
    const { remote, result, source } = this;
    for (const part of source.parts) {
      for await (const page of timersOf(part)) {
        const batches = inBatches(page, ({ message, dueAtMs }) => {
          const idempotencyKey = `restored-${source.fingerprint}-${message!.id}`;
          return { ...toSend({ ...message!, idempotencyKey }), deliverAtMs: dueAtMs };
        });
        for await (const batch of batches) {
          const messages = batch.map(([, message]) => message);
          await remote.retrying(async () =>
            checked((await remote.call(Producer.method.send, { topic: result.topic, messages })).results),
          );
        }
      }
    }
  }

  private disturbed(): GantryError {
    return new GantryError(
      "TOPIC_EXISTS",
      `Another producer has sent to topic ${quote(this.result.topic)} during the restore.`,
      {
        hint: "Its groups stay paused. Restore beside it with --as NAME, or stop the producers, delete the topic and restore again.",
      },
    );
  }
}

export async function restoreTopic(
  remote: RemoteCluster,
  from: string,
  name: string,
  as: string = name,
): Promise<TopicRestore> {
  checkName("topic", as);
  const backup = await findBackup(await newestWith(from, name));
  return withBackedUpTopic(backup, name, async (source: BackedUpTopic): Promise<TopicRestore> => {
    const result = {
      backup,
      topic: as,
      groups: source.groups.length,
      messages: 0,
      deadLetters: 0,
      delayed: 0,
      undecided: source.undecided,
    };
    await new Restore(remote, source, result).run();
    return result;
  });
}
