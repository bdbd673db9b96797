// Drives transactions of several messages, timers by key and requests on a real shard with random steps, beside a model
// of what each topic must hold. For a longer run: GANTRY_MODEL_SEEDS=1000 npx vitest run test/engine/shard/producer-model
import { create, type DescMessage, type DescMethodUnary, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { TopicCalls } from "../../../gen/gantry/peer/v1/topic_calls_pb.js";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { MessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import type { Receipt } from "../../../src/common/model/encoding/send-results.js";
import { bodyOf, incoming, type MessageInit, ShardHarness } from "../../support/shard-harness.js";
import { seededRandom } from "../../support/simulated-disk.js";
import { bodies, codeOf, fill, half, HOUR, range, SEGMENT, undecided } from "./helpers.js";

const SEEDS = Number(process.env.GANTRY_MODEL_SEEDS ?? 4);
const STEPS = 80;
const KEYS = ["order-1", "order-2"];
const { awaitReply, storeReply, cancelByKey } = TopicCalls.method;

interface Draft {
  readonly topic: TopicDefinition;
  readonly body: string;
  /** 0 for a message that is not delayed. */
  readonly dueMs: number;
  readonly lookupKey: string;
}

interface Transaction {
  readonly id: Receipt;
  readonly drafts: Draft[];
  outcome?: Outcome;
}

interface Request {
  readonly id: Receipt;
  reply?: string;
}

class Model {
  readonly steps: string[] = [];
  private readonly random: () => number;
  private readonly topics: TopicDefinition[] = [];
  /** What was sent or committed, and not cancelled, in order. */
  private accepted: Draft[] = [];
  private readonly transactions: Transaction[] = [];
  private readonly requests: Request[] = [];
  private bodyCount = 0;

  constructor(
    private readonly h: ShardHarness,
    seed: number,
  ) {
    this.random = seededRandom(seed);
  }

  async run(): Promise<void> {
    for (const name of ["orders", "timeouts", "mails"]) this.topics.push(await this.h.topic({ name }));
    const common = ["send", "prepareAll", "end", "cancel", "request", "reply", "wait"] as const;
    const bag = [...common, ...common, "restart", "commitUnsynced", "replyUnsynced", "compact"] as const;
    for (let count = 0; count < STEPS; count++) {
      const step = this.pick(bag);
      this.steps.push(step);
      await this[step]();
      await this.compare();
    }
  }

  private draft(topic = this.pick(this.topics)): Draft {
    const delayMs = this.pick([0, 0, 500, 4000, HOUR]);
    const dueMs = delayMs && this.h.clock.wallMs() + delayMs;
    return { topic, body: `m${this.bodyCount++}`, dueMs, lookupKey: this.pick(KEYS) };
  }

  private async send(): Promise<void> {
    const draft = this.draft();
    await this.h.send(draft.topic, [messageOf(draft)]);
    this.accepted.push(draft);
  }

  private async prepareAll(): Promise<void> {
    const [first, ...rest] = range(this.pick([2, 3, 6])).map(() => this.draft()) as [Draft, ...Draft[]];
    // A message with an idempotency key goes by way of the outbox.
    const encode = (draft: Draft) =>
      incoming(draft.topic, { ...messageOf(draft), idempotencyKey: this.random() < 0.2 ? draft.body : "" });
    const others = [...new Set(rest.map(({ topic }) => topic))].map((topic) => ({
      topic,
      messages: rest.filter((draft) => draft.topic === topic).map(encode),
    }));
    const [id] = await this.h.shard.send({ topic: first.topic, messages: [encode(first)], others, ...half() });
    this.transactions.push({ id: id as Receipt, drafts: [first, ...rest] });
  }

  /** The transaction may have an outcome already, which then stands. */
  private async end(): Promise<void> {
    if (this.transactions.length === 0) return;
    const transaction = this.pick(this.transactions.slice(-4));
    const outcome = this.pick([Outcome.COMMIT, Outcome.COMMIT, Outcome.ROLLBACK]);
    this.decide(transaction, outcome);
    const code = await codeOf(this.h.shard.endTransaction(transaction.id, outcome));
    expect(code).toBe(outcome === transaction.outcome ? "OK" : "TRANSACTION_CONFLICT");
  }

  private decide(transaction: Transaction, outcome: Outcome): void {
    if (transaction.outcome === undefined && outcome === Outcome.COMMIT) this.accepted.push(...transaction.drafts);
    transaction.outcome ??= outcome;
  }

  /** The timers of an undecided transaction are not pending yet. */
  private async cancel(): Promise<void> {
    const [topic, lookupKey, nowMs] = [this.pick(this.topics), this.pick(KEYS), this.h.clock.wallMs()];
    const pending = this.accepted.filter(
      (draft) => draft.topic === topic && draft.lookupKey === lookupKey && draft.dueMs > nowMs,
    );
    this.accepted = this.accepted.filter((draft) => !pending.includes(draft));
    expect((await this.call(topic, cancelByKey, { lookupKey })).count).toBe(pending.length);
  }

  private async request(): Promise<void> {
    const draft = { ...this.draft(this.topics[0]), dueMs: 0 };
    const replyByMs = BigInt(this.h.clock.wallMs() + HOUR);
    const [id] = await this.h.send(draft.topic, [{ ...messageOf(draft), replyByMs }]);
    this.accepted.push(draft);
    this.requests.push({ id: id! });
  }

  /** Two responders race, while the requester waits. The first reply stands. */
  private async reply(): Promise<void> {
    if (this.requests.length === 0) return;
    const request = this.pick(this.requests.slice(-3));
    const [one, two] = [`r${this.bodyCount++}`, `r${this.bodyCount++}`];
    const waiting = this.awaitReply(request, HOUR);
    if (this.random() < 0.5) await this.h.clock.idle();
    const answers = await Promise.all([this.storeReply(request, one), this.storeReply(request, two)]);
    expect(answers.map(({ duplicate }) => duplicate)).toEqual([request.reply !== undefined, true]);
    request.reply ??= one;
    expect(await waiting).toBe(request.reply);
  }

  private wait(): Promise<void> {
    return this.h.clock.advance(this.pick([100, 1000]));
  }

  private restart(): Promise<void> {
    return this.random() < 0.5 ? this.h.restart() : this.h.powerCut();
  }

  /** Leaves the oldest segments almost dead, so that what they hold is copied forward. */
  private async compact(): Promise<void> {
    const filler = await this.h.topic({ name: "filler" });
    await fill(this.h, filler, 2);
    await this.h.shard.dropTopic(filler.id);
    await this.h.clock.advance(3000);
  }

  /** The call gets no answer. What it wrote may survive or not, but only as a whole. */
  private async cutPowerDuring(call: () => Promise<unknown>): Promise<void> {
    const { h } = this;
    h.simulated.holdSyncs(/\.log$/);
    const code = codeOf(call());
    await h.clock.idle();
    await h.powerCut();
    expect(await code).not.toBe("OK");
    h.failures.length = 0;
  }

  private async commitUnsynced(): Promise<void> {
    const open = this.transactions.filter(({ outcome }) => outcome === undefined);
    if (open.length === 0) return;
    const transaction = this.pick(open);
    await this.cutPowerDuring(() => this.h.shard.endTransaction(transaction.id, Outcome.COMMIT));
    if ((await undecided(this.h)).length < open.length) this.decide(transaction, Outcome.COMMIT);
  }

  private async replyUnsynced(): Promise<void> {
    const request = this.requests.find(({ reply }) => reply === undefined);
    if (!request) return;
    await this.cutPowerDuring(() => this.storeReply(request, "unsynced"));
    if (await this.awaitReply(request, 0)) request.reply = "unsynced";
  }

  private async compare(): Promise<void> {
    const { h } = this;
    await h.clock.idle();
    expect(h.failures).toEqual([]);
    const nowMs = h.clock.wallMs();
    for (const topic of this.topics) {
      const own = this.accepted.filter((draft) => draft.topic === topic);
      const due = own.filter(({ dueMs }) => dueMs <= nowMs).map(({ body }) => body);
      const undelayed = own.filter(({ dueMs }) => dueMs === 0).map(({ body }) => body);
      const stored = bodies(await h.read(topic));
      expect(stored.toSorted(), "what is stored").toEqual(due.toSorted());
      expect(stored.filter((body) => undelayed.includes(body))).toEqual(undelayed);
      expect(Number((await h.shard.describeTopic(topic)).delayed), "timers").toBe(own.length - due.length);
    }
    expect(await undecided(h)).toHaveLength(this.transactions.filter(({ outcome }) => outcome === undefined).length);
    if (this.requests.length === 0) return;
    const request = this.pick(this.requests);
    expect(await this.awaitReply(request, 0), "the reply").toBe(request.reply);
  }

  private storeReply({ id: { epoch, serial } }: Request, body: string) {
    const message = toBinary(MessageSchema, create(MessageSchema, { body: Buffer.from(body) }));
    return this.call(this.topics[0]!, storeReply, { id: { epoch, serial }, message });
  }

  private async awaitReply({ id: { epoch, serial } }: Request, waitMs: number): Promise<string | undefined> {
    const { reply } = await this.call(this.topics[0]!, awaitReply, { id: { epoch, serial }, waitMs });
    return reply && bodyOf(reply);
  }

  private call<Input extends DescMessage, Output extends DescMessage>(
    topic: TopicDefinition,
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
  ) {
    return this.h.shard.administer(method, { topic }, create(method.input, request));
  }

  private pick<Choice>(choices: readonly Choice[]): Choice {
    return choices[Math.floor(this.random() * choices.length)]!;
  }
}

function messageOf({ body, dueMs, lookupKey }: Draft): MessageInit {
  return { body, deliverAtMs: BigInt(dueMs), lookupKeys: [lookupKey] };
}

test.each(range(SEEDS))(
  "transactions of several, timers by key and replies follow the model, seed %i",
  async (seed) => {
    const h = await ShardHarness.open({ seed, segmentBytes: SEGMENT });
    const model = new Model(h, seed);
    try {
      await model.run();
    } catch (cause) {
      throw new Error(`${String(cause)}\nLast steps: ${model.steps.slice(-8).join(", ")}`, { cause });
    } finally {
      await h.close().catch(() => undefined);
    }
  },
);
