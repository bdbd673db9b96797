/** Random calls on one shard, and a simple model of what they must leave behind. */
import assert from "node:assert/strict";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { MessageState } from "../../../gen/gantry/v1/admin_pb.js";
import { Order } from "../../../gen/gantry/v1/group_pb.js";
import type { ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { formatMessageId } from "../../../src/common/model/ids.js";
import type { Receipt } from "../../../src/common/model/encoding/send-results.js";
import type { GroupRef } from "../../../src/common/model/shard-api.js";
import { bodyOf, type MessageInit, select, type ShardHarness } from "../../support/shard-harness.js";
import { codeOf, DAY, find, half, HOUR, numbered, range, undecided } from "./helpers.js";

const BUSY_RETENTION_MS = 1500;

/** A call that is made again after each power cut, until it has an answer. */
export type Call = (again: boolean) => Promise<void>;

interface Topic {
  definition: TopicDefinition;
  group?: GroupRef;
  readonly messages: Map<string, Message>;
  /** Of the last purge, on the model's own count of events. */
  purge?: { began: number; ended: number };
}

interface Message {
  readonly id: string;
  readonly receipt: Receipt;
  readonly init: MessageInit;
  readonly sentAtMs: number;
  /** Between these it took its offset. */
  began: number;
  ended: number;
  offset: number;
  state: "enqueued" | "delayed" | "cancelled" | "undecided" | "rolled back";
  /** Its outcome, cancellation or key is no longer promised to be remembered. */
  old: boolean;
  readonly isHalf: boolean;
  settled?: "acknowledged" | "dead" | "perhaps";
}

export class Workload {
  private readonly topics = {} as Record<"kept" | "busy" | "purged" | "doomed", Topic>;
  private readonly dropped: TopicDefinition[] = [];
  private readonly producers = range(3).map(() => ({ last: 0, pending: new Set<number>() }));
  private lastBatch: Call | undefined;
  private events = 0;
  private latestMs = 0;

  constructor(
    private readonly h: ShardHarness,
    private readonly random: () => number,
  ) {}

  async setUp(): Promise<void> {
    for (const name of ["kept", "busy", "purged", "doomed"] as const) {
      const retentionMs = name === "busy" ? BigInt(BUSY_RETENTION_MS) : 0n;
      const definition = await this.h.topic({ name, queues: 2, retentionMs });
      this.topics[name] = { definition, messages: new Map() };
      if (name === "kept" || name === "purged")
        this.topics[name].group = await this.h.group(definition, { order: Order.NONE });
    }
  }

  below(count: number): number {
    return Math.floor(this.random() * count);
  }

  /** Calls to make side by side. */
  nextCalls(): Call[] {
    this.latestMs = Math.max(this.latestMs, this.h.clock.wallMs());
    const { kept, busy, purged, doomed } = this.topics;
    const chance = this.below(100);
    if (chance < 1) return [this.passDay()];
    if (chance < 3) return [this.replace(doomed)];
    if (chance < 6) this.h.clock.stepWall(-this.below(4000));
    if (chance < 16) return [this.consume(this.pick([kept, purged])!)];
    if (chance < 20 && this.lastBatch) return [this.lastBatch];
    const makers = [
      () => this.send(busy, "bulk"),
      () => this.send(busy, "bulk"),
      () => this.send(this.pick([busy, doomed, purged])!, "bulk"),
      () => this.send(this.pick([kept, purged])!, "plain"),
      () => this.send(this.pick([kept, kept, doomed])!, "delayed"),
      () => this.send(this.pick([kept, purged, doomed])!, "half"),
      () => this.sendKeyed(kept),
      () => this.cancel(kept),
      () => this.decide(this.pick([kept, purged])!),
      () => (this.below(3) === 0 ? this.purge(purged) : undefined),
    ];
    return range(1 + this.below(4)).flatMap(() => this.pick(makers)!() ?? []);
  }

  /** With no call open and no time passing. */
  async check(): Promise<void> {
    await this.h.clock.idle();
    this.latestMs = Math.max(this.latestMs, this.h.clock.wallMs());
    for (const topic of Object.values(this.topics)) {
      const read = await this.checkQueues(topic);
      await this.checkLookups(topic, read);
      if (topic.group) await this.checkDeadLetters(topic, topic.group);
    }
    const open = Object.values(this.topics).flatMap((topic) => this.where(topic, (one) => one.state === "undecided"));
    assert.deepEqual(
      (await undecided(this.h)).map(({ id }) => id),
      open.map(({ id }) => id).sort(),
    );
    for (const topic of this.dropped) assert.equal(await codeOf(this.h.shard.describeTopic(topic)), "TOPIC_NOT_FOUND");
  }

  /** Lets every timer fire, and has the groups take what is left. */
  async finish(): Promise<void> {
    await this.h.clock.jump(2 * HOUR);
    await this.h.clock.advance(8000);
    await this.check();
    for (const topic of Object.values(this.topics)) {
      assert.deepEqual(
        this.where(topic, (one) => one.state === "delayed"),
        [],
        "a timer is lost",
      );
      if (!topic.group) continue;
      const delivered = await this.h.drain(await this.h.pull(topic.group, { maxMessages: 100 }));
      for (const message of delivered) this.delivered(topic, message).settled = "acknowledged";
      for (const { id } of await this.h.read(topic.definition))
        assert(topic.messages.get(id)!.settled, "never delivered");
    }
  }

  private pick<Item>(items: readonly Item[]): Item | undefined {
    return items[this.below(items.length)];
  }

  private where({ messages }: Topic, test: (message: Message) => boolean): Message[] {
    return [...messages.values()].filter(test);
  }

  private compose(bytesMax: number): MessageInit {
    const keys = { orderKey: this.pick(["", "a", "b"])!, lookupKeys: this.pick([[], ["x"], ["x", "y"]])! };
    return { body: `m${++this.events}`.padEnd(this.below(bytesMax)), ...keys };
  }

  private note(
    topic: Topic,
    init: MessageInit,
    receipt: Receipt,
    began: number,
    sentAtMs: number,
    isHalf = false,
  ): void {
    const id = formatMessageId(receipt);
    const known = topic.messages.get(id);
    if (known) {
      assert.equal(known.init, init, "one id names two messages");
      return assert.deepEqual({ ...receipt, duplicate: false }, { ...known.receipt, duplicate: false });
    }
    const { offset } = receipt;
    const state = offset >= 0 ? "enqueued" : isHalf ? "undecided" : "delayed";
    topic.messages.set(id, {
      id,
      receipt,
      init,
      sentAtMs,
      began,
      ended: ++this.events,
      offset,
      state,
      old: false,
      isHalf,
    });
  }

  private send(topic: Topic, kind: "bulk" | "plain" | "delayed" | "half"): Call {
    const [began, nowMs] = [++this.events, this.h.clock.wallMs()];
    const dueAtMs = nowMs + 1 + this.below(this.pick([2000, 8000, HOUR])!);
    const orderKey = this.below(2) === 0 ? { orderKey: "a" } : {};
    const inits = range(1 + this.below(4)).map((): MessageInit => {
      const init = this.compose(kind === "bulk" ? 2500 : 120);
      return kind === "delayed" && this.below(5) > 0 ? { ...init, ...orderKey, deliverAtMs: BigInt(dueAtMs) } : init;
    });
    const index = this.below(this.producers.length);
    const producer = this.producers[index]!;
    const number = ++producer.last;
    producer.pending.add(number);
    let first: Receipt[] | undefined;
    const call: Call = async (again) => {
      const sequence = numbered(index, number, Math.min(number, ...producer.pending), again || first ? 1 : 0);
      const receipts = await this.h.send(topic.definition, inits, { ...sequence, ...(kind === "half" && half()) });
      assert.deepEqual(receipts, (first ??= receipts), "a resend got another answer");
      producer.pending.delete(number);
      for (const [at, init] of inits.entries()) this.note(topic, init, receipts[at]!, began, nowMs, kind === "half");
    };
    return (this.lastBatch = call);
  }

  private sendKeyed(topic: Topic): Call {
    const [began, nowMs] = [++this.events, this.h.clock.wallMs()];
    const used =
      this.below(2) === 0 ? this.pick(this.where(topic, (one) => !!one.init.idempotencyKey && !one.old)) : undefined;
    const init = used?.init ?? { ...this.compose(120), idempotencyKey: `key${began}` };
    return async (again) => {
      const [receipt] = await this.h.send(topic.definition, [init]);
      if (used || !again) assert.equal(receipt!.duplicate, used !== undefined);
      this.note(topic, init, receipt!, began, nowMs);
    };
  }

  private cancel(topic: Topic): Call | undefined {
    const message = this.pick(
      this.where(topic, (one) => one.receipt.offset < 0 && !one.isHalf && !(one.old && one.state === "cancelled")),
    );
    if (!message) return undefined;
    return async () => {
      const state = (await this.h.shard.cancelDelayed(topic.definition, message.receipt)) ? "cancelled" : "enqueued";
      if (message.state === "delayed") message.old = false;
      else assert.equal(state, message.state);
      message.state = state;
    };
  }

  private decide(topic: Topic): Call | undefined {
    const message = this.pick(
      this.where(topic, (one) => one.isHalf && (one.state === "undecided" || !one.old)).slice(-6),
    );
    if (!message) return undefined;
    const commits = this.below(3) > 0;
    const began = ++this.events;
    return async () => {
      let committed = commits;
      try {
        const { offset } = await this.h.shard.endTransaction(
          message.receipt,
          commits ? Outcome.COMMIT : Outcome.ROLLBACK,
        );
        if (commits) this.placed(message, Number(offset));
      } catch (caught) {
        if (GantryError.from(caught).code !== "TRANSACTION_CONFLICT") throw caught;
        committed = !commits;
      }
      const state = committed ? "enqueued" : "rolled back";
      if (message.state !== "undecided") assert.equal(state, message.state, "a transaction has two outcomes");
      else Object.assign(message, { state, began, ended: ++this.events, old: false });
      message.began = Math.min(message.began, began);
    };
  }

  private purge(topic: Topic): Call {
    const began = ++this.events;
    return async () => {
      await this.h.shard.purgeTopic(topic.definition);
      topic.purge = { began, ended: ++this.events };
    };
  }

  private replace(topic: Topic): Call {
    const { definition } = topic;
    this.lastBatch = undefined;
    return async () => {
      await this.h.shard.dropTopic(definition.id);
      topic.definition = await this.h.topic({ name: "doomed", queues: 2, retentionMs: 0n });
      topic.messages.clear();
      this.dropped.push(definition);
    };
  }

  private passDay(): Call {
    this.lastBatch = undefined;
    for (const { messages } of Object.values(this.topics)) for (const message of messages.values()) message.old = true;
    return (again) => (again ? Promise.resolve() : this.h.clock.jump(DAY + HOUR));
  }

  private consume(topic: Topic): Call {
    return async (again) => {
      if (again) return;
      const member = await this.h.pull(topic.group!, { maxMessages: 1 + this.below(12) });
      member.setReading(false);
      const held = member.holding.map((message) => ({ message, known: this.delivered(topic, message) }));
      const settling = held.map(async ({ message, known }) => {
        const fate = this.pick(["acknowledged", "acknowledged", "dead", undefined] as const);
        if (!fate) return;
        known.settled = "perhaps";
        assert.deepEqual(
          await (fate === "dead" ? member.nack([message], { giveUp: true }) : member.ack([message])),
          [],
        );
        known.settled = fate;
      });
      await Promise.allSettled(settling);
      await Promise.all(settling);
      member.leave();
    };
  }

  private delivered(topic: Topic, message: ReceivedMessage): Message {
    const known = this.seen(topic, message);
    assert(known.settled !== "acknowledged" && known.settled !== "dead", `delivered though ${known.settled}`);
    return known;
  }

  private placed(message: Message, offset: number): void {
    if (message.offset >= 0) assert.equal(offset, message.offset, "a message has moved, or is there twice");
    message.offset = offset;
  }

  private seen(topic: Topic, message: ReceivedMessage): Message {
    const known = topic.messages.get(message.id);
    assert(known, `no receipt names ${bodyOf(message).trim()}`);
    assert.equal(bodyOf(message), known.init.body);
    assert.equal(message.queue, known.receipt.queue);
    this.latestMs = Math.max(this.latestMs, this.h.clock.wallMs());
    const dueAtMs = known.init.deliverAtMs ?? 0n;
    assert(message.storedAtMs >= dueAtMs && this.latestMs >= dueAtMs, "a timer fired early");
    if (known.state === "delayed") known.state = "enqueued";
    assert.equal(known.state, "enqueued");
    this.placed(known, Number(message.offset));
    return known;
  }

  private async checkQueues(topic: Topic): Promise<ReceivedMessage[]> {
    const responses = await this.h.readResponses(topic.definition);
    assert.deepEqual(
      responses.flatMap(({ gaps }) => gaps),
      [],
    );
    const read = responses.flatMap(({ messages }) => messages);
    const status = await this.h.shard.describeTopic(topic.definition);
    for (const { queue, earliestOffset, nextOffset } of status.queues) {
      const found = read.filter((one) => one.queue === queue).map(({ offset }) => Number(offset));
      assert.deepEqual(found, range(Number(nextOffset - earliestOffset), Number(earliestOffset)));
    }
    const present = new Set(read.map((message) => this.seen(topic, message)));
    const enqueued = this.where(topic, (one) => one.state === "enqueued");
    for (const message of enqueued) {
      const expired = topic === this.topics.busy && message.sentAtMs < this.latestMs - BUSY_RETENTION_MS;
      if (present.has(message)) assert(message.ended > (topic.purge?.began ?? 0), "a purged message is back");
      else assert(expired || message.began < (topic.purge?.ended ?? 0), `${message.id} is lost`);
    }
    assert.equal(
      status.queues.reduce((sum, { nextOffset }) => sum + Number(nextOffset), 0),
      enqueued.length,
    );
    assert.equal(Number(status.delayed), this.where(topic, (one) => one.state === "delayed").length);
    return read;
  }

  private async checkLookups(topic: Topic, read: ReceivedMessage[]): Promise<void> {
    const { h } = this;
    const idsBy = async (kind: "lookupKey" | "orderKey", value: string) =>
      (await find(h, topic.definition, { by: { case: kind, value } }, 1 + this.below(30))).map(
        ({ message }) => message!.id,
      );
    const idsOf = (test: (message: ReceivedMessage) => boolean) => read.filter(test).map(({ id }) => id);
    assert.deepEqual(
      await idsBy("orderKey", "a"),
      idsOf(({ orderKey }) => orderKey === "a"),
    );
    const pending = this.where(topic, ({ state, init }) => state === "delayed" && !!init.lookupKeys?.includes("y"));
    assert.deepEqual(
      (await idsBy("lookupKey", "y")).sort(),
      [...idsOf(({ lookupKeys }) => lookupKeys.includes("y")), ...pending.map(({ id }) => id)].sort(),
    );
    const all = [...topic.messages.values()];
    for (const { id, state, offset, receipt } of range(5).flatMap(() => this.pick(all) ?? [])) {
      const isThere = read.some((message) => message.id === id);
      const waiting = { delayed: [MessageState.DELAYED], undecided: [MessageState.UNDECIDED] }[state as string] ?? [];
      const found = await find(h, topic.definition, { by: { case: "id", value: id } });
      assert.deepEqual(
        found.map((one) => one.state),
        isThere ? [MessageState.ENQUEUED] : waiting,
        `${id}, ${state}`,
      );
      if (!isThere) continue;
      const at = { queue: receipt.queue, offset: BigInt(offset) };
      assert.deepEqual(await find(h, topic.definition, { by: { case: "at", value: at } }), found);
    }
  }

  private async checkDeadLetters(topic: Topic, group: GroupRef): Promise<void> {
    const { deadLetters } = await this.h.shard.listDeadLetters(group, select(), { size: 1000, token: "" });
    const dead = deadLetters.map(({ message }) => this.seen(topic, message!));
    for (const message of dead) if (message.settled === "perhaps") message.settled = "dead";
    const expected = this.where(topic, (one) => one.settled === "dead");
    assert.deepEqual(dead.map(({ id }) => id).sort(), expected.map(({ id }) => id).sort());
  }
}
