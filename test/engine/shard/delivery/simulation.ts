/** Drives one group on a real shard with random steps, beside the model. The seed decides everything. */
import assert from "node:assert/strict";
import { create } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { FindMessagesRequestSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import { DeliveryState, type Group, Mode, OnDeadLetter, Order } from "../../../../gen/gantry/v1/group_pb.js";
import type { ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import type { LeaseSpan } from "../../../../src/common/model/ids.js";
import { queueOfKey } from "../../../../src/common/model/messages/key-hash.js";
import type { GroupRef, Settlement } from "../../../../src/common/model/shard-api.js";
import {
  bodyOf,
  emittedBatches,
  type GroupInit,
  type RecordingMember,
  select,
  ShardHarness,
  spansOf,
} from "../../../support/shard-harness.js";
import { seededRandom } from "../../../support/simulated-disk.js";
import { type Holder, type Item, type Sent, SubscriptionModel } from "./model.js";

const STEPS = 200;
/** With fewer unsettled messages than this, the scan never waits for a busy key. */
const IMPATIENT_MESSAGES = 1000;

interface Player extends Holder {
  readonly stream: RecordingMember;
  readonly model: SubscriptionModel;
  reading: boolean;
}

export async function simulate(seed: number): Promise<void> {
  const harness = await ShardHarness.open({ seed, segmentBytes: 64 * 1024 });
  const simulation = new Simulation(harness, seed);
  try {
    await simulation.run();
  } catch (cause) {
    throw new Error(`Seed ${seed}: ${String(cause)}\nLast steps: ${simulation.steps.slice(-12).join(", ")}`, { cause });
  } finally {
    await harness.close().catch(() => undefined);
  }
}

class Simulation {
  readonly steps: string[] = [];
  settings!: Group;
  private ref!: GroupRef;
  private readonly random: () => number;
  private readonly sent: Sent[][];
  private readonly earliest: number[];
  /** Where a new named member starts. */
  private readonly starts: number[];
  private readonly models = new Map<string, SubscriptionModel>();
  private players: Player[] = [];
  private readonly pending: Promise<unknown>[] = [];
  private readonly problems: unknown[] = [];
  private readonly filters: boolean;
  /** Messages that a filter has yet to see make `ready` and `missed` estimates for a while. */
  private readonly exact: boolean;
  /** Where acknowledgements send their leases' handles, on the seeds that do so. */
  private outputs: TopicDefinition | undefined;
  /** The handles that must be there, in order, and those that a power cut has left open. */
  private readonly emitted = new Map<string, Item>();
  private readonly maybeEmitted = new Set<string>();
  private trimming = false;
  /** The group's limits come and go. */
  private readonly hasLimits: boolean;
  /** When each message was delivered, since the rate limit or the leader last changed. */
  private deliveredAtMs: number[] = [];
  private restartedAtMs = -Infinity;
  private onChange: (() => void) | undefined;

  constructor(
    private readonly harness: ShardHarness,
    private readonly seed: number,
  ) {
    this.random = seededRandom(seed);
    this.sent = Array.from({ length: this.pick([1, 1, 2, 3]) }, () => []);
    this.earliest = this.sent.map(() => 0);
    this.starts = this.sent.map(() => 0);
    this.filters = this.chance(0.25);
    this.exact = !this.filters;
    this.hasLimits = seed % 3 === 2;
  }

  get nowMs(): number {
    return this.harness.clock.monotonicMs();
  }

  async run(): Promise<void> {
    const { harness } = this;
    this.ref = await harness.group(await harness.topic({ queues: this.sent.length }), {
      order: this.pick([Order.KEY, Order.KEY, Order.KEY, Order.KEY, Order.QUEUE, Order.NONE]),
      mode: this.pick([Mode.SHARED, Mode.SHARED, Mode.BROADCAST]),
      onDeadLetter: this.pick([OnDeadLetter.BLOCK, OnDeadLetter.CONTINUE]),
      maxAttempts: this.pick([1, 2, 3, 16, 16]),
      backoffMs: this.pick([[0n], [100n, 500n], [3000n]]),
      ackTimeoutMs: this.pick([400n, 3000n]),
    });
    this.settings = this.ref.group.settings!;
    if (this.seed % 3 === 1) this.outputs = await harness.topic({ name: "outputs" });
    if (this.settings.mode === Mode.SHARED) this.modelOf("");
    if (this.hasLimits) await this.update();
    const weights = {
      ...{
        send: 14,
        ack: 30,
        nack: 20,
        defer: 6,
        release: 3,
        extend: 2,
        wait: 8,
        join: 6,
        leave: 4,
        choke: 1,
        compare: 6,
      },
      ...{ update: 2, seek: 1, purge: 0.3, expire: 0.6, retryOrSkip: 4, deadLetter: 3, restart: 1, cutUnsynced: 0.5 },
    };
    // Each seed has a mix of its own, so that some runs are calm in one way and stormy in another.
    const bag = Object.entries(weights).flatMap(([step, weight]) =>
      Array<keyof typeof weights>(Math.ceil(weight * this.pick([1, 3, 9]))).fill(step as keyof typeof weights),
    );
    for (let count = 0; count < STEPS; count++) {
      const isBusy = this.players.some(({ leases }) => leases.size > 0);
      let step = this.pick(bag);
      if (!isBusy && (step === "ack" || step === "nack"))
        step = this.pick(["send", "wait", "join", "retryOrSkip"] as const);
      this.steps.push(step);
      await this[step]();
      // Otherwise the next step lands in the middle of this one's reads and writes.
      if (this.chance(0.5) || this.all.some(({ burying }) => burying)) await this.rest();
      else for (let turns = this.below(40); turns > 0; turns--) await Promise.resolve();
    }
    await this.drain();
  }

  private get all(): SubscriptionModel[] {
    return [...this.models.values()];
  }

  private async rest(): Promise<void> {
    await Promise.all(this.pending.splice(0));
    await this.harness.clock.idle();
    for (const model of this.all) model.burying = false;
    for (const problem of [...this.problems, ...this.harness.failures]) throw problem;
  }

  private watch(promise: Promise<unknown>): void {
    this.pending.push(promise.catch((problem: unknown) => this.problems.push(problem)));
  }

  private send(): void {
    const keys = this.pick([["hot"], ["hot", "warm", ""], [""], Array.from({ length: 40 }, (_, index) => `k${index}`)]);
    const count = this.chance(0.002) ? 1300 : this.pick([1, 1, 3, 10, 30]);
    // Some seeds have none, so that the model holds all their first deliveries to offset order.
    const hasUrgent = this.sent.length !== 2 && this.chance(0.3);
    const messages = Array.from({ length: count }, () => {
      const orderKey = this.pick(keys);
      const queue = orderKey ? queueOfKey(orderKey, this.sent.length) : this.below(this.sent.length);
      const offset = this.sent[queue]!.length;
      const priority = hasUrgent && this.chance(0.2) ? this.pick([1, 9]) : 0;
      const sent = { queue, offset, orderKey, priority, tag: this.pick(["a", "b"]), body: `${queue}/${offset}` };
      this.sent[queue]!.push(sent);
      for (const model of this.all) model.add(sent, true);
      return { body: sent.body, tag: sent.tag, priority, ...(orderKey ? { orderKey } : { queue }) };
    });
    this.watch(this.harness.send(this.ref.topic, messages));
  }

  private modelOf(member: string): SubscriptionModel {
    if (!this.models.has(member)) {
      const model = new SubscriptionModel(member, this);
      const unnamed = member.startsWith("~");
      for (const sent of this.sent.flat()) model.add(sent, !unnamed && sent.offset >= this.starts[sent.queue]!);
      this.models.set(member, model);
    }
    return this.models.get(member)!;
  }

  private async join(name = this.pick(["ann", "bob", ""]), roomy = false): Promise<void> {
    if (this.players.length >= 5) return;
    await this.rest();
    const id = `m${this.steps.length}`;
    const keepsSequence = this.chance(0.6);
    const maxMessages = roomy ? 64 : this.pick([1, 2, 5, 20, 500]);
    const maxBytes = roomy ? 1e6 : this.pick([1, 100, 1e6, 1e6]);
    const options = { id, name, keepsSequence, maxMessages, maxBytes, concurrency: this.pick([0, 1, 4]) };
    const stream = await this.harness.join(this.ref, options);
    const model = this.modelOf(this.settings.mode === Mode.SHARED ? "" : name || `~${id}`);
    const player: Player = { stream, model, keepsSequence, leases: new Map(), reading: true };
    stream.changed = () => this.onChange?.();
    stream.onResponse = ({ messages, withdrawn }) => {
      try {
        for (const { first, count } of withdrawn) {
          const [{ member, first: number }] = spansOf([{ lease: first }]) as [{ member: string; first: number }];
          for (let index = 0; index < count; index++) this.withdraw(player, `${member}:${number + index}`);
        }
        for (const message of messages) model.deliver(player, message);
        if (messages.length === 0) return;
        queueMicrotask(() => model.endRound());
        assert(player.reading && !this.settings.paused, "a delivery to a full stream or in a paused group");
        this.checkLimits(messages.length);
        assert(player.leases.size <= maxMessages, "over the budget of messages");
        assert(player.leases.size === 1 || stream.chargedBytes < maxBytes + 32, "over the budget of bytes");
      } catch (problem) {
        this.problems.push(problem);
      }
    };
    this.players.push(player);
    stream.membership.wake();
  }

  private checkLimits(delivered: number): void {
    const { rateLimit, maxInFlight } = this.settings;
    const inFlight = this.players.reduce((sum, { leases }) => sum + leases.size, 0);
    assert(!maxInFlight || inFlight <= maxInFlight, `${inFlight} in flight, over the cap of ${maxInFlight}`);
    if (!rateLimit) return;
    this.deliveredAtMs = this.deliveredAtMs.filter((atMs) => atMs > this.nowMs - 1000);
    this.deliveredAtMs.push(...Array<number>(delivered).fill(this.nowMs));
    assert(this.deliveredAtMs.length <= 1.2 * rateLimit + 1, `over the rate limit of ${rateLimit}`);
  }

  /** Whether a limit may be why a member is idle. */
  private get isHeldBack(): boolean {
    const { rateLimit, maxInFlight } = this.settings;
    const inFlight = this.players.reduce((sum, { leases }) => sum + leases.size, 0);
    if (rateLimit) return true;
    return !!maxInFlight && (inFlight >= maxInFlight || this.nowMs < this.restartedAtMs + 1500);
  }

  /** The model has already ended every lease that a step ends, so this can only be by its deadline. */
  private withdraw({ model, leases }: Player, handle: string): void {
    const lease = leases.get(handle);
    if (!lease || this.trimming) return;
    assert(lease.deadlineMs <= this.nowMs, `withdrawn for no reason: ${String(lease.item)}`);
    if (model.isFirst(lease)) model.fail(lease, {});
    else model.recall(lease);
  }

  private async leave(): Promise<void> {
    const player = this.pick(this.players) as Player | undefined;
    if (!player) return;
    const lost = this.chance(0.6);
    this.dismiss(player, lost);
    player.stream.leave(lost ? "lost" : "stopped");
    await Promise.resolve();
  }

  private dismiss(player: Player, lost: boolean): void {
    player.model.abandon(player, lost);
    this.players = this.players.filter((other) => other !== player);
    if (player.model.member.startsWith("~")) this.models.delete(player.model.member);
  }

  private choke(
    player = this.pick(this.players) as Player | undefined,
    reading = !player?.reading || this.chance(0.3),
  ): void {
    player?.stream.setReading((player.reading = reading));
  }

  /** Settles some leases, or all of one player's, and now and then one that ended long ago. */
  private settle(settlement: Settlement, everyOf?: Player): void {
    const player = everyOf ?? (this.pick(this.players.filter(({ leases }) => leases.size > 0)) as Player | undefined);
    if (!player) return;
    const { model, stream, leases } = player;
    const from = everyOf || this.chance(0.8) ? 0 : this.below(leases.size);
    const count = everyOf || (settlement.kind === "ack" && this.chance(0.5)) ? Infinity : this.pick([1, 1, 3]);
    const chosen = [...leases.values()].slice(from, from + count);
    const old = stream.received.slice(0, 1).filter(({ lease }) => !leases.has(lease) && this.chance(0.2));
    const messages = [...old, ...chosen.map(({ handle }) => stream.held.get(handle)!)];
    const lost = old.filter(({ lease }) => settlement.kind !== "ack" || !model.acknowledged.has(lease));
    const settled = chosen.filter((lease) => model.settle(lease, settlement));
    const staleCount = lost.length + chosen.length - settled.length;
    const countOf = (spans: { count: number }[]) => spans.reduce((sum, span) => sum + span.count, 0);
    const emits = settlement.kind === "ack" && this.outputs !== undefined;
    if (emits) for (const { handle, item } of settled) this.emitted.set(handle, item);
    const answer = emits ? this.ackAndSend(stream, messages) : stream.settle(messages, settlement);
    this.watch(answer.then((stale) => assert.equal(countOf(stale), staleCount, "stale")));
  }

  /** A message with an idempotency key goes by way of the outbox. */
  private ackAndSend(stream: RecordingMember, messages: readonly ReceivedMessage[]): Promise<LeaseSpan[]> {
    const emitted = messages.map(({ lease, offset }) => {
      const message = { body: lease, idempotencyKey: offset % 5n === 0n ? `${lease} ${this.steps.length}` : "" };
      return { lease, topic: this.outputs!, message };
    });
    for (const { lease } of messages) stream.held.delete(lease);
    const answer = this.harness.shard.ackAndSend(spansOf(messages), emittedBatches(emitted));
    stream.membership.wake();
    return answer;
  }

  private ack(): void {
    this.settle({ kind: "ack" });
  }

  private nack(): void {
    this.settle({ kind: "nack", error: "no", delayMs: this.pick([undefined, 0, 250]), giveUp: this.chance(0.1) });
  }

  private defer(): void {
    this.settle({ kind: "defer", delayMs: this.pick([0, 250, 2000]) });
  }

  private release(): void {
    this.settle({ kind: "release", leavingMembers: [] });
  }

  private extend(): void {
    this.settle({ kind: "extend", durationMs: this.pick([50, 5000]) });
  }

  private async wait(): Promise<void> {
    if (this.chance(0.3)) this.harness.clock.tick(100);
    else await this.harness.clock.advance(this.pick([50, 300, 1000]));
  }

  /** A definition takes effect some time during its call. Members hear of it at that very moment. */
  private async define(call: () => Promise<GroupRef>, apply: () => void): Promise<void> {
    this.onChange = () => {
      this.onChange = undefined;
      apply();
    };
    this.ref = await call();
    this.onChange?.();
    this.settings = this.ref.group.settings!;
  }

  private update(given?: GroupInit): Promise<void> {
    const change: GroupInit = given ?? { paused: !this.settings.paused && this.chance(0.3) };
    if (!given && this.filters) change.filter = { tags: this.pick([[], ["a"], ["b"]]) };
    if (!given && this.hasLimits)
      Object.assign(change, { rateLimit: this.pick([0, 0, 5, 100]), maxInFlight: this.pick([0, 1, 3, 20]) });
    if (!given && this.chance(0.05)) change.onDeadLetter = OnDeadLetter.CONTINUE;
    return this.define(
      () => this.harness.updateGroup(this.ref, change),
      () => {
        this.settings = { ...this.settings, ...change } as Group;
        this.deliveredAtMs = [];
        for (const model of this.all) {
          model.applyFilter();
          if (this.settings.onDeadLetter !== OnDeadLetter.CONTINUE) continue;
          for (const item of model.items) if (item.state === "blocking") item.state = "settled";
        }
      },
    );
  }

  private seek(): Promise<void> {
    const queue = this.below(this.sent.length);
    const offset = this.earliest[queue]! + this.below(this.sent[queue]!.length - this.earliest[queue]! + 1);
    return this.define(
      () => this.harness.seek(this.ref, { place: { case: "offsets", value: { queues: { [queue]: BigInt(offset) } } } }),
      () => {
        this.starts[queue] = offset;
        for (const model of this.all) model.seek(queue, offset);
      },
    );
  }

  private trim(queue: number, earliest: number): void {
    this.earliest[queue] = earliest;
    this.starts[queue] = Math.max(this.starts[queue]!, earliest);
    for (const model of this.all) model.trim(queue, earliest);
  }

  private purge(): void {
    for (const [queue, { length }] of this.sent.entries()) this.trim(queue, length);
    this.watch(this.harness.shard.purgeTopic(this.ref.topic));
  }

  /** Lets a hard limit remove the older messages. Streams stand still until the model has learned which. */
  private async expire(): Promise<void> {
    const { harness } = this;
    const limit = async (maxAgeMs: bigint) => {
      this.ref = { ...this.ref, topic: await harness.updateTopic(this.ref.topic, { maxAgeMs }) };
    };
    for (const player of this.players) {
      this.choke(player, false);
      this.settle({ kind: "extend", durationMs: 5000 }, player);
    }
    this.trimming = true;
    await limit(this.pick([1000n, 2500n]));
    await harness.clock.advance(1000);
    await limit(0n);
    for (const { queue, earliestOffset } of (await harness.shard.describeTopic(this.ref.topic)).queues) {
      this.trim(queue, Number(earliestOffset));
    }
    this.trimming = false;
    for (const player of this.players) this.choke(player, true);
  }

  private async retryOrSkip(skips = this.chance(0.4), orderKey = this.pick(["", "hot"])): Promise<void> {
    await this.rest();
    let count = 0;
    for (const model of this.all) {
      for (const item of model.items) {
        if (!item.hasFailed || item.lease || (orderKey && item.sent.orderKey !== orderKey)) continue;
        count++;
        if (skips) {
          if (item.state === "blocking") item.letters--;
          item.state = "settled";
          model.skipped++;
        } else if (item.state === "blocking") model.redrive(item);
        else item.retryAtMs = 0;
      }
    }
    const selection = select(orderKey ? { orderKey } : { all: true });
    assert.equal(await this.harness.shard[skips ? "skip" : "retry"](this.ref, selection), count);
  }

  /** Redrives or purges the dead letters of one message. */
  private async deadLetter(): Promise<void> {
    const { shard } = this.harness;
    const model = this.pick(this.all) as SubscriptionModel | undefined;
    const item = this.pick(model?.items.filter(({ letters }) => letters > 0) ?? []) as Item | undefined;
    if (!model || !item || (item.state === "open" && !item.isOwed)) return;
    await this.rest();
    const selection = select({ member: model.member, queue: item.sent.queue, offset: BigInt(item.sent.offset) });
    if (this.chance(0.25)) {
      const letters = BigInt(item.letters);
      item.letters = 0;
      if (item.state === "blocking") item.state = "settled";
      return assert.equal((await shard.purgeDeadLetters(this.ref, selection, "")).purged, letters);
    }
    const redriven = item.state === "open" ? 0n : 1n;
    if (redriven) model.redrive(item);
    assert.equal((await shard.redriveDeadLetters(this.ref, selection, "")).redriven, redriven, String(item));
  }

  private async restart(): Promise<void> {
    await this.rest();
    for (const player of this.players) this.dismiss(player, false);
    for (const model of this.all) model.restart();
    await (this.chance(0.5) ? this.harness.restart() : this.harness.powerCut());
    this.noteRestart();
  }

  private noteRestart(): void {
    this.restartedAtMs = this.nowMs;
    this.deliveredAtMs = [];
  }

  /** Cuts the power while acknowledgements wait for their sync. Each may have counted, or not. */
  private async cutUnsynced(): Promise<void> {
    await this.rest();
    // What became of each is learned by looking it up, which neither a filter nor a trim may get in the way of.
    const isGone = ({ state, sent }: Item) => state === "open" && sent.offset < this.earliest[sent.queue]!;
    if (this.filters || this.all.some(({ items }) => items.some(isGone))) return;
    const { harness } = this;
    const open = this.all.flatMap((model) =>
      model.items.filter(({ state }) => state === "open").map((item) => ({ model, item })),
    );
    const emittedBefore = this.emitted.size;
    harness.simulated.holdSyncs();
    const problemCount = this.problems.length;
    for (let round = 0; round < 3; round++) {
      this.ack();
      await harness.clock.idle();
    }
    const problems = this.problems.splice(problemCount);
    for (const player of this.players) this.dismiss(player, false);
    for (const model of this.all) model.restart();
    await harness.powerCut();
    this.noteRestart();
    await Promise.all(this.pending.splice(0));
    this.problems.splice(problemCount, Infinity, ...problems);
    harness.failures.length = 0;
    const acknowledged = new Set<Item>();
    for (const { model, item } of open.filter(({ model, item }) => item.state !== "open" && this.all.includes(model))) {
      const at = { queue: item.sent.queue, offset: BigInt(item.sent.offset) };
      const request = create(FindMessagesRequestSchema, { by: { case: "at", value: at } });
      const { messages } = await harness.shard.find(this.ref.topic, request, { size: 1, token: "" });
      const { state } = messages[0]!.standings.find(({ member }) => member === model.member)!;
      if (state !== DeliveryState.ACKNOWLEDGED && state !== DeliveryState.DEAD) item.state = "open";
      if (state === DeliveryState.ACKNOWLEDGED) acknowledged.add(item);
    }
    for (const [handle, item] of [...this.emitted].slice(emittedBefore)) {
      if (item.state === "open") this.emitted.delete(handle);
      else if (!acknowledged.has(item)) this.maybeEmitted.add(handle);
    }
  }

  private async compare(atEnd = false): Promise<void> {
    await this.rest();
    const { queues } = await this.harness.shard.describeGroup(this.ref);
    // A broadcast group also has rows for its first member until that comes, and for what former members have left.
    const rows = queues.filter(({ member }) => member !== "" || this.ref.group.settings!.mode !== Mode.BROADCAST);
    assert.equal(rows.length, this.models.size * this.sent.length);
    for (const model of this.all) {
      const own = queues.filter(({ member }) => member === model.member);
      for (const backlog of own) {
        for (const [name, count] of Object.entries(model.counts(backlog.queue))) {
          const shown = Number(backlog[name as "ready"]);
          const waits = name === "ready" || name === "blocked";
          if (!waits || this.exact || atEnd)
            assert.equal(shown, waits && atEnd ? 0 : count, `${name}: ${shown}, not ${count}`);
        }
      }
      const total = (name: "missed" | "skipped") => own.reduce((sum, backlog) => sum + Number(backlog[name]), 0);
      assert.equal(total("skipped"), model.skipped, "skipped");
      if (this.exact) assert.equal(total("missed"), model.missed, "missed");
    }
    for (const { stream, leases, model, reading } of this.players) {
      assert.deepEqual([...stream.held.keys()], [...leases.keys()], "a member was not told of an ended lease");
      assert.equal(stream.chargedMessages, leases.size, "a lease was not refunded");
      for (const { deadlineMs } of leases.values())
        assert(deadlineMs + 10 >= this.nowMs, "a lease outlived its deadline");
      const open = model.items.filter(({ state }) => state !== "settled");
      if (leases.size > 0 || !reading || this.settings.paused || this.isHeldBack || open.length >= IMPATIENT_MESSAGES)
        continue;
      assert.equal(stream.chargedBytes, 0, "bytes were not refunded");
      const item = open.some(({ late }) => late) ? undefined : model.deliverable();
      assert(!item, `a member is idle beside ${String(item)}`);
    }
  }

  private async drain(): Promise<void> {
    this.steps.push("drain");
    await this.update({ paused: false, rateLimit: 0, maxInFlight: 0 });
    while (this.players.length > 3) await this.leave();
    for (const name of ["ann", "bob"]) await this.join(name, true);
    for (const player of this.players) this.choke(player, true);
    for (let quietRounds = 0; quietRounds < 3;) {
      await this.rest();
      if (this.players.some(({ leases }) => leases.size > 0)) {
        quietRounds = 0;
        for (const player of this.players) this.settle({ kind: "ack" }, player);
      } else if (quietRounds++ === 0) await this.retryOrSkip(false, "");
      else await this.harness.clock.advance(100);
    }
    await this.compare(true);
    const lost = this.all.flatMap(({ items }) => items).find(({ isOwed }) => isOwed);
    assert(!lost, `never delivered: ${String(lost)}`);
    const stored = this.outputs ? (await this.harness.read(this.outputs)).map(bodyOf) : [];
    const isSure = (handle: string) => !this.maybeEmitted.has(handle);
    assert.deepEqual(stored.filter(isSure), [...this.emitted.keys()].filter(isSure), "what was emitted");
  }

  private chance(probability: number): boolean {
    return this.random() < probability;
  }

  private below(end: number): number {
    return Math.floor(this.random() * end);
  }

  private pick<Choice>(choices: readonly Choice[]): Choice {
    return choices[this.below(choices.length)]!;
  }
}
