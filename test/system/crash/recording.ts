// Joins the SDK to the checker's history.
import { setTimeout as sleep } from "node:timers/promises";
import { expect } from "vitest";
import {
  type Client,
  connect,
  type Delivery,
  GantryError,
  type GroupSettings,
  type Message,
  type PendingMessage,
  type TopicSettings,
} from "../../../src/client/index.js";
import {
  History,
  type Lease,
  type Operation,
  type OperationKind,
  type Place,
  type SeenMessage,
} from "../../support/checker.js";

export const TODAYS_SDK = { connect, GantryError };

/** Long enough to outlast any restart on a busy machine. It only catches hangs. */
export const PATIENCE_MS = 90_000;

/** A body that repeats its value, so that any damage to it shows. */
export function bodyOf(value: string, bytes = 64): string {
  return `${value} `.repeat(Math.ceil(bytes / (value.length + 1)));
}

export function valueOf(message: Message | PendingMessage): string {
  const text = message.text();
  const value = text.slice(0, text.indexOf(" "));
  return text === bodyOf(value, text.length) ? value : `a damaged body with the id ${message.id}`;
}

/** Values are written "name-number". */
export function numberOf(value: string): number {
  return Number(value.slice(value.lastIndexOf("-") + 1));
}

export function seenMessageOf(message: Message): SeenMessage {
  const { id, queue, offset, storedAt } = message;
  return { value: valueOf(message), id, queue, offset, storedAtMs: storedAt.getTime() };
}

/** A repeatable source of integers below a bound. */
export function seededRandom(seed: number): (below: number) => number {
  let state = seed;
  return (below) => {
    state = (Math.imul(state, 1_664_525) + 1_013_904_223) >>> 0;
    return Math.floor((state / 2 ** 32) * below);
  };
}

/** One client of one server, with the history of what it did. */
export class Recording {
  readonly history: History;
  readonly client: Client;
  /** Every request that ended in an error. */
  readonly errors: { kind: OperationKind; value: string; code: string; reason: string }[] = [];
  private readonly consumers: { close(): Promise<void>; closed: Promise<void> }[] = [];

  /** `nowMs` is the fastest of the servers' clocks. */
  constructor(
    address: string,
    nowMs = Date.now,
    private readonly sdk = TODAYS_SDK,
  ) {
    this.history = new History(nowMs);
    this.client = sdk.connect(address, { timeoutMs: PATIENCE_MS, connectTimeoutMs: PATIENCE_MS });
  }

  async createTopic(settings: TopicSettings): Promise<void> {
    await this.client.admin.createTopic(settings);
    this.history.topic(settings.name, { expires: settings.retentionMs !== undefined });
  }

  async createGroup(settings: GroupSettings, passes?: (value: string) => boolean): Promise<void> {
    const { name, topic, order, onDeadLetter } = await this.client.admin.createGroup(settings);
    this.history.group(name, { topic, order, onDeadLetter, passes });
  }

  /** Records how a request ended, taking its error's word for whether it may have had an effect. */
  async settle<T>(operation: Operation, request: Promise<T>): Promise<T | undefined> {
    try {
      const result = await request;
      operation.succeeded(typeof result === "object" ? (result as Place) : {});
      return result;
    } catch (error) {
      this.failure(operation, error);
      return undefined;
    }
  }

  failure(operation: Operation, error: unknown): void {
    if (!(error instanceof this.sdk.GantryError)) throw error;
    this.errors.push({ kind: operation.kind, value: operation.value, code: error.code, reason: error.reason });
    if (!error.outcomeUnknown) operation.failed();
  }

  /** Runs a member with a handler. `fails` says which deliveries throw. */
  consume(
    group: string,
    member: string,
    fails: (value: string, attempt: number, message: Delivery, lease: Lease) => boolean = () => false,
  ): void {
    const options = { topic: this.topicOf(group), group, concurrency: 8, onError: () => undefined };
    const consumer = this.client.consume(options, async (message) => {
      const lease = this.deliver(group, member, message);
      // Some handlers take a while, so that a second lease on their key would overlap with them.
      if (message.offset % 8 === 0) await sleep(1);
      if (!fails(lease.message.value, message.attempt, message, lease)) return lease.processed();
      lease.ended();
      throw new Error("The handler failed.");
    });
    this.consumers.push(consumer);
  }

  /** Runs a member that acknowledges by hand, and so learns which acknowledgements were stored. */
  consumeByHand(group: string, member: string): void {
    const stream = this.client.messages({
      topic: this.topicOf(group),
      group,
      concurrency: 64,
      onError: () => undefined,
    });
    const loop = async () => {
      for await (const message of stream) {
        const acknowledgement = this.deliver(group, member, message).ack();
        void this.settle(acknowledgement, message.ack());
      }
    };
    this.consumers.push({ close: () => stream.close(), closed: loop() });
  }

  /** Waits until nothing is pending and every group is done, then records dead letters and final reads. */
  async drain(): Promise<void> {
    const { admin } = this.client;
    for (const topic of this.history.topics.keys()) {
      await expect
        .poll(async () => (await admin.describeTopic(topic)).status, { timeout: PATIENCE_MS, message: topic })
        .toMatchObject({ delayed: 0, undecided: 0 });
    }
    for (const group of this.history.groups.keys()) await this.drainGroup(group);
    await Promise.all(this.consumers.splice(0).flatMap((consumer) => [consumer.close(), consumer.closed]));
    for (const [group, { topic }] of this.history.groups) {
      for await (const { message } of admin.listDeadLetters({ topic, group })) {
        this.history.deadLetter(group, valueOf(message));
      }
    }
    await this.readBack();
  }

  async drainGroup(group: string): Promise<void> {
    const unsettled = async () => {
      const { status } = await this.client.admin.describeGroup({ name: group, topic: this.topicOf(group) });
      return status.queues.filter(({ ready, inFlight, retrying }) => ready + inFlight + retrying > 0);
    };
    await expect.poll(unsettled, { timeout: PATIENCE_MS, message: group }).toEqual([]);
  }

  async readBack(): Promise<void> {
    for (const [topic, { expires }] of this.history.topics) {
      // So that nothing expires under the read.
      if (expires) await this.client.admin.updateTopic({ name: topic, retentionMs: 0 });
      const earliest = await this.client.admin.findOffsets({ topic, at: "earliest" });
      const messages: SeenMessage[] = [];
      for await (const message of this.client.read({ topic })) messages.push(seenMessageOf(message));
      this.history.finalRead(topic, messages, earliest);
    }
  }

  private deliver(group: string, member: string, message: Delivery): Lease {
    const lease = this.history.deliver(group, member, seenMessageOf(message));
    if (message.signal.aborted) throw new Error("The SDK started a withdrawn message.");
    message.signal.addEventListener("abort", () => lease.ended());
    return lease;
  }

  private topicOf(group: string): string {
    return this.history.groups.get(group)!.topic;
  }
}
