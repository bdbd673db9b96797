import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { create, fromBinary, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import {
  GroupDefinitionSchema,
  SeekSchema,
  type TopicDefinition,
  TopicDefinitionSchema,
} from "../../gen/gantry/store/v1/definitions_pb.js";
import {
  type PullResponse,
  PullResponseSchema,
  ReadRequestSchema,
  type ReadResponse,
  ReadResponseSchema,
} from "../../gen/gantry/v1/consumer_pb.js";
import { type Group, GroupSchema, SelectionSchema } from "../../gen/gantry/v1/group_pb.js";
import { MessageSchema, type PositionSchema, type ReceivedMessage } from "../../gen/gantry/v1/message_pb.js";
import { TopicSchema } from "../../gen/gantry/v1/topic_pb.js";
import { newGroup, updatedGroup } from "../../src/server/api/admin/group-settings.js";
import { newTopic, updatedTopic } from "../../src/server/api/admin/topic-settings.js";
import { GantryError } from "../../src/common/model/errors.js";
import { formatLease, type LeaseSpan, parseLease } from "../../src/common/model/ids.js";
import { queueOfKey } from "../../src/common/model/messages/key-hash.js";
import type { Logger } from "../../src/common/util/logger.js";
import { type IncomingMessage, scanMessage } from "../../src/common/model/encoding/message-scan.js";
import type { Receipt } from "../../src/common/model/encoding/send-results.js";
import { encodeDelivery } from "../../src/common/model/encoding/pull-responses.js";
import type {
  Delivery,
  EmittedBatch,
  GroupRef,
  JoinOptions,
  Membership,
  PullSink,
  SendBatch,
  Settlement,
  SendToShard,
} from "../../src/common/model/shard-api.js";
import { openShard, type Shard } from "./lone-shard.js";
import type { Disk } from "../../src/engine/log/disk/disk.js";
import { nodeDisk } from "../../src/engine/log/disk/node-disk.js";
import { DeliveryBudget } from "../../src/engine/shard/reader/delivery-budget.js";
import { ManualClock } from "./manual-clock.js";
import { SimulatedDisk } from "./simulated-disk.js";

export const SHARD_ID = 1;

export type TopicInit = Exclude<MessageInitShape<typeof TopicSchema>, { $typeName: string }>;
export type GroupInit = Exclude<MessageInitShape<typeof GroupSchema>, { $typeName: string }>;
export type MessageInit = Omit<Exclude<MessageInitShape<typeof MessageSchema>, { $typeName: string }>, "body"> & {
  body?: string | Uint8Array;
};
export type PullOptions = Partial<JoinOptions> & { maxMessages?: number; maxBytes?: number };

export const bodyOf = ({ body }: { body: Uint8Array }) => Buffer.from(body).toString();
export const select = (init: MessageInitShape<typeof SelectionSchema> = { all: true }) => create(SelectionSchema, init);

/** Encodes and checks a message, and routes it by its keys. */
export function incoming(topic: TopicDefinition, init: MessageInit | string): IncomingMessage {
  const { body = "", ...fields }: MessageInit = typeof init === "string" ? { body: init } : init;
  const plain = create(MessageSchema, { ...fields, body: typeof body === "string" ? Buffer.from(body) : body });
  const bytes = Buffer.from(toBinary(MessageSchema, plain));
  const message = scanMessage(bytes, 0, bytes.length);
  const key = plain.orderKey || plain.idempotencyKey;
  if (key) message.queue = queueOfKey(key, topic.keyQueues);
  return message;
}

export function spansOf(messages: readonly { lease: string }[]): LeaseSpan[] {
  return messages.map(({ lease }) => {
    const { member, number } = parseLease(lease)!;
    return { member, first: number, count: 1 };
  });
}

/** The messages that these leases emit, as a shard is given them. */
export function emittedBatches(all: { lease: string; topic: TopicDefinition; message: MessageInit }[]): EmittedBatch[] {
  const topics = new Map(all.map(({ topic }) => [topic.id, topic]));
  return [...topics.values()].map((topic) => {
    const own = all.filter((one) => one.topic.id === topic.id);
    const sources = spansOf(own).map(({ first }) => first);
    return { topic, messages: own.map(({ message }) => incoming(topic, message)), sources };
  });
}

/** A member that records what it is sent, and keeps to a budget as a pull does. */
export class RecordingMember implements PullSink {
  /** Every delivery, in order. */
  readonly received: ReceivedMessage[] = [];
  /** By lease: delivered, and neither settled through this object nor withdrawn. */
  readonly held = new Map<string, ReceivedMessage>();
  readonly withdrawn: string[] = [];
  readonly changes: Group[] = [];
  readonly maxMessages: number;
  readonly maxBytes: number;
  chargedMessages = 0;
  chargedBytes = 0;
  largestResponseBytes = 0;
  ended: GantryError | undefined;
  membership!: Membership;
  /** Hears of each response before it is recorded. */
  onResponse: ((response: PullResponse) => void) | undefined;
  private reading = true;
  private readonly shard: Shard;

  constructor(shard: Shard, { maxMessages = 1, maxBytes = 8 * 1024 * 1024 }: PullOptions) {
    this.shard = shard;
    this.maxMessages = maxMessages;
    this.maxBytes = maxBytes;
  }

  get holding(): ReceivedMessage[] {
    return [...this.held.values()];
  }

  roomMessages(): number {
    return this.reading ? this.maxMessages - this.chargedMessages : 0;
  }

  roomBytes(): number {
    return this.reading ? Math.min(this.maxBytes - this.chargedBytes, 4 * 1024 * 1024) : 0;
  }

  charge(messages: number, bytes: number): void {
    this.chargedMessages += messages;
    this.chargedBytes += bytes;
  }

  refund(messages: number, bytes: number): void {
    this.chargedMessages -= messages;
    this.chargedBytes -= bytes;
  }

  deliver(delivery: Delivery): void {
    for (const response of encodeDelivery(delivery)) this.receive(response);
  }

  private receive(encoded: Buffer): void {
    this.largestResponseBytes = Math.max(this.largestResponseBytes, encoded.length);
    const response = fromBinary(PullResponseSchema, encoded);
    this.onResponse?.(response);
    for (const { first, count } of response.withdrawn) {
      const { member, number } = parseLease(first)!;
      for (let index = 0; index < count; index++) {
        this.withdrawn.push(formatLease(member, number + index));
        this.held.delete(this.withdrawn.at(-1)!);
      }
    }
    for (const message of response.messages) {
      this.received.push(message);
      this.held.set(message.lease, message);
    }
  }

  changed(group: Group): void {
    this.changes.push(group);
  }

  end(error: GantryError): void {
    this.ended = error;
  }

  /** False stands for a stream whose buffer is full. */
  setReading(reading: boolean): void {
    this.reading = reading;
    this.membership.wake();
  }

  /** Resolves with the leases that were stale. */
  settle(messages: readonly ReceivedMessage[], settlement: Settlement): Promise<LeaseSpan[]> {
    if (settlement.kind !== "extend") for (const { lease } of messages) this.held.delete(lease);
    return this.shard.settle(spansOf(messages), settlement);
  }

  ack(messages = this.holding): Promise<LeaseSpan[]> {
    return this.settle(messages, { kind: "ack" });
  }

  nack(
    messages = this.holding,
    how: { error?: string; delayMs?: number; giveUp?: boolean } = {},
  ): Promise<LeaseSpan[]> {
    return this.settle(messages, { kind: "nack", error: "failed", delayMs: undefined, giveUp: false, ...how });
  }

  release(messages = this.holding): Promise<LeaseSpan[]> {
    return this.settle(messages, { kind: "release", leavingMembers: [] });
  }

  extend(messages = this.holding, durationMs = 0): Promise<LeaseSpan[]> {
    return this.settle(messages, { kind: "extend", durationMs });
  }

  leave(reason: "lost" | "stopped" = "stopped"): void {
    this.held.clear();
    this.membership.leave(reason);
  }
}

export interface HarnessOptions {
  /** Default: a SimulatedDisk, on which `clock.idle()` waits for everything. Real files go in a temporary directory. */
  disk?: "real" | SimulatedDisk;
  seed?: number;
  segmentBytes?: number;
  formatVersion?: number;
  /** The broker's memory for messages on their way to consumers. */
  budgetBytes?: number;
}

/** One real shard on a manual clock, with a stand-in for the name server. `shard` and `disk` change with restarts. */
export class ShardHarness {
  readonly clock = new ManualClock();
  readonly budget: DeliveryBudget;
  readonly directory: string;
  readonly logs: { level: keyof Logger; fields: Record<string, unknown>; text: string }[] = [];
  /** What the shard has stopped for. */
  readonly failures: GantryError[] = [];
  /** What the cluster allows the shard to write. */
  formatVersion: number;
  /** Takes what the outbox sends. */
  sendTo: SendToShard = (_, batch) => this.shard.send(batch);
  disk: Disk;
  shard!: Shard;
  private readonly segmentBytes: number;
  private epoch = 0;
  private ids = 0;

  static async open(options: HarnessOptions = {}): Promise<ShardHarness> {
    const harness = new ShardHarness(options);
    await harness.start();
    return harness;
  }

  private constructor({
    disk,
    seed = 1,
    segmentBytes = 1024 * 1024,
    formatVersion = Infinity,
    budgetBytes,
  }: HarnessOptions) {
    this.budget = new DeliveryBudget(this.clock, budgetBytes);
    this.formatVersion = formatVersion;
    this.disk = disk === "real" ? nodeDisk : (disk ?? new SimulatedDisk({ seed }));
    this.directory = disk === "real" ? mkdtempSync(join(tmpdir(), "gantry-shard-")) : "/shard";
    this.segmentBytes = segmentBytes;
  }

  get simulated(): SimulatedDisk {
    if (this.disk instanceof SimulatedDisk) return this.disk;
    throw new Error("This shard is on real files.");
  }

  /** Opens the shard, after `stop` or `cutPower`. */
  async start(forcedAtEpoch = 0, earlierForcedAtEpoch = 0): Promise<void> {
    const log = (level: keyof Logger) => (fields: Record<string, unknown>, text: string) =>
      void this.logs.push({ level, fields, text });
    const { directory, disk, clock, segmentBytes } = this;
    this.shard = await openShard({
      id: SHARD_ID,
      forcedAtEpoch,
      earlierForcedAtEpoch,
      directory,
      disk,
      clock,
      segmentBytes,
      budget: this.budget,
      logger: { debug: log("debug"), info: log("info"), warn: log("warn"), error: log("error") },
      nextEpoch: (lastInLog) => Promise.resolve((this.epoch = Math.max(this.epoch, lastInLog) + 1)),
      allowsFormat: (version) => version <= this.formatVersion,
      sendTo: (id, batch) => this.sendTo(id, batch),
      onFailure: (error) => void this.failures.push(error),
    });
  }

  stop(): Promise<void> {
    return this.shard.close();
  }

  async restart(): Promise<void> {
    await this.stop();
    await this.start();
  }

  /** Leaves the shard stopped, and `disk` as a reboot would find it. */
  async cutPower(): Promise<void> {
    this.disk = this.simulated.powerCut();
    await this.shard.close().catch(() => undefined);
  }

  async powerCut(): Promise<void> {
    await this.cutPower();
    await this.start();
  }

  async close(): Promise<void> {
    await this.stop();
    if (this.disk === nodeDisk) rmSync(this.directory, { recursive: true, force: true });
  }

  /** With one queue, unless it says otherwise. */
  async topic(init: TopicInit = {}): Promise<TopicDefinition> {
    const settings = newTopic(create(TopicSchema, { name: "orders", queues: 1, ...init }));
    const queueShards = Array.from({ length: settings.queues! }, () => SHARD_ID);
    const fields = { id: this.nextId(), version: 1, settings, queueShards, keyQueues: queueShards.length };
    const topic = create(TopicDefinitionSchema, fields);
    await this.shard.defineTopic(topic);
    return topic;
  }

  async updateTopic(before: TopicDefinition, init: TopicInit): Promise<TopicDefinition> {
    const settings = updatedTopic(before.settings!, create(TopicSchema, init));
    const queueShards = Array.from({ length: settings.queues! }, () => SHARD_ID);
    const topic = { ...before, version: before.version + 1, settings, queueShards };
    await this.shard.defineTopic(topic);
    return topic;
  }

  async group(topic: TopicDefinition, init: GroupInit = {}): Promise<GroupRef> {
    const settings = newGroup(create(GroupSchema, { name: "billing", topic: topic.settings!.name, ...init }));
    const group = create(GroupDefinitionSchema, { id: this.nextId(), version: 1, topicId: topic.id, settings });
    await this.shard.defineGroup({ topic, group });
    return { topic, group };
  }

  /** Use the returned ref from then on. */
  async updateGroup({ topic, group }: GroupRef, init: GroupInit): Promise<GroupRef> {
    const settings = updatedGroup(group.settings!, create(GroupSchema, init));
    const ref = { topic, group: { ...group, version: group.version + 1, settings } };
    await this.shard.defineGroup(ref);
    return ref;
  }

  /** Use the returned ref from then on. */
  async seek(
    { topic, group }: GroupRef,
    to: MessageInitShape<typeof PositionSchema>,
    queues: number[] = [],
  ): Promise<GroupRef> {
    const version = group.version + 1;
    const ref = { topic, group: { ...group, version, seek: create(SeekSchema, { version, to, queues }) } };
    await this.shard.defineGroup(ref);
    return ref;
  }

  /** Rejects if any message is refused. For refusals, call `shard.send` with `incoming` messages. */
  async send(
    topic: TopicDefinition,
    messages: readonly (MessageInit | string)[],
    options: Pick<SendBatch, "transaction" | "sequence"> = {},
  ): Promise<Receipt[]> {
    const outcomes = await this.shard.send({
      topic,
      messages: messages.map((one) => incoming(topic, one)),
      ...options,
    });
    return outcomes.map((outcome) => {
      if (outcome instanceof GantryError) throw outcome;
      return outcome;
    });
  }

  /** A member that has joined and is sent nothing until `membership.wake()`. */
  async join(ref: GroupRef, options: PullOptions = {}): Promise<RecordingMember> {
    const {
      id = this.nextId(),
      name = "",
      concurrency = 0,
      keepsSequence = false,
      retriesOnly = false,
      start,
    } = options;
    const member = new RecordingMember(this.shard, options);
    member.membership = await this.shard.join(
      ref,
      { id, name, concurrency, keepsSequence, retriesOnly, start },
      member,
    );
    return member;
  }

  /** Joins with room for one message, unless it says otherwise. On a simulated disk it then holds all it can get. */
  async pull(ref: GroupRef, options: PullOptions = {}): Promise<RecordingMember> {
    const member = await this.join(ref, options);
    member.membership.wake();
    await this.clock.idle();
    return member;
  }

  /** On a simulated disk: acknowledges until nothing more comes without time passing, and returns what it acknowledged. */
  async drain(member: RecordingMember): Promise<ReceivedMessage[]> {
    const batches: ReceivedMessage[][] = [];
    for (await this.clock.idle(); member.held.size > 0; await this.clock.idle()) {
      batches.push(member.holding);
      await member.ack();
    }
    return batches.flat();
  }

  async readResponses(
    topic: TopicDefinition,
    init: MessageInitShape<typeof ReadRequestSchema> = {},
  ): Promise<ReadResponse[]> {
    const responses: ReadResponse[] = [];
    for await (const encoded of this.shard.read(topic, create(ReadRequestSchema, init), new AbortController().signal)) {
      responses.push(fromBinary(ReadResponseSchema, encoded));
    }
    return responses;
  }

  async read(
    topic: TopicDefinition,
    init: MessageInitShape<typeof ReadRequestSchema> = {},
  ): Promise<ReceivedMessage[]> {
    return (await this.readResponses(topic, init)).flatMap(({ messages }) => messages);
  }

  private nextId(): string {
    const count = ++this.ids;
    return [0x9e3779b1, 0x85ebca6b].map((odd) => (Math.imul(count, odd) >>> 0).toString(16).padStart(8, "0")).join("");
  }
}
