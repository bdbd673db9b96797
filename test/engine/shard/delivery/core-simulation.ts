/**
 * Drives the pure dispatch core with random steps, beside the model. There is no disk and no clock, so a seed takes
 * milliseconds, and reads are answered in any order and after any delay.
 */
import assert from "node:assert/strict";
import { create } from "@bufbuild/protobuf";
import { FailureSchema, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { type Group, GroupSchema, OnDeadLetter, Order } from "../../../../gen/gantry/v1/group_pb.js";
import { WireReader } from "../../../../src/common/model/encoding/wire.js";
import type { PullSink, Settlement } from "../../../../src/common/model/shard-api.js";
import { type Frame, Member } from "../../../../src/engine/shard/delivery/dispatch/members/member.js";
import { ProgressDraft } from "../../../../src/engine/state/groups/progress-draft.js";
import { seededRandom } from "../../../support/simulated-disk.js";
import { CoreDriver } from "./core-driver.js";
import { checkInvariants } from "./core-invariants.js";
import { type Holder, type Item, SubscriptionModel } from "./model.js";

const STEPS = 150;
const ROOMY_BYTES = 1e6;
const KEY_SETS = [["hot"], ["hot", "warm", ""], [""], Array.from({ length: 12 }, (_, index) => `k${index}`)];
const WEIGHTS = {
  ...{ send: 14, ack: 30, nack: 12, release: 3, extend: 2, wait: 8, join: 5, leave: 4, choke: 1, compare: 4 },
  ...{ update: 2, seek: 1, trim: 1, intervene: 5, restart: 1, reclaim: 1, squeeze: 1, moveLock: 4 },
};

interface Player extends Holder {
  readonly member: Member;
  readonly maxMessages: number;
  bytes: number;
  reading: boolean;
}

export function simulateCore(seed: number): void {
  const simulation = new CoreSimulation(seed);
  try {
    simulation.run();
  } catch (cause) {
    throw new Error(`Seed ${seed}: ${String(cause)}\nLast steps: ${simulation.steps.slice(-12).join(", ")}`, { cause });
  }
}

class CoreSimulation {
  readonly steps: string[] = [];
  settings: Group;
  private readonly random: () => number;
  private readonly driver: CoreDriver;
  private readonly model = new SubscriptionModel("", this);
  private readonly queueCount: number;
  private readonly playersMax: number;
  private readonly filters: boolean;
  private readonly spansShards: boolean;
  /** The share of messages with a priority, and of those with a time to live. */
  private readonly shares: { urgent: number; expiring: number };
  private players: Player[] = [];

  constructor(seed: number) {
    this.random = seededRandom(seed);
    this.queueCount = this.pick([1, 1, 2, 3]);
    this.playersMax = this.pick([1, 1, 2, 4]);
    this.filters = this.chance(0.25);
    this.settings = create(GroupSchema, {
      order: this.pick([Order.KEY, Order.KEY, Order.KEY, Order.KEY, Order.QUEUE, Order.NONE]),
      onDeadLetter: this.pick([OnDeadLetter.BLOCK, OnDeadLetter.CONTINUE]),
      maxAttempts: this.pick([1, 2, 3, 16, 16]),
      backoffMs: this.pick([[0n], [100n, 500n], [3000n]]),
      ackTimeoutMs: this.pick([400n, 3000n, 60_000n]),
      maxLeaseMs: 1_000_000_000n,
      filter: {},
    });
    this.driver = new CoreDriver(this.settings, (frame) => this.receive(frame));
    this.driver.onExpired = (...what) => this.model.expire(...what);
    this.shares = { urgent: this.pick([0, 0, 0.1, 0.6]), expiring: this.pick([0, 0, 0.3]) };
    this.spansShards = this.chance(0.3);
    if (this.spansShards) this.driver.topic.definition.queueShards.push(2);
    this.moveLock("nobody");
  }

  get nowMs(): number {
    return this.driver.nowMs;
  }

  run(): void {
    // Each seed has a mix of its own, so that some runs are calm in one way and stormy in another.
    const bag = Object.entries(WEIGHTS).flatMap(([step, weight]) =>
      Array<keyof typeof WEIGHTS>(weight * this.pick(weight > 12 ? [3, 9] : [0, 1, 3, 9])).fill(step as "send"),
    );
    this.join();
    for (let count = 0; count < STEPS; count++) {
      const step = this.pick(bag);
      this.steps.push(step);
      this[step]();
      this.work(this.pick([0, 1, 2, Infinity]));
      checkInvariants(this.driver.core);
    }
    this.drain();
  }

  /** Hands out and answers reads, for some turns or until nothing is left to do. */
  private work(turns: number): void {
    const { driver } = this;
    for (let turn = 0; turn < turns; turn++) {
      assert(turn < 10_000, "the core never comes to rest");
      if (turns === Infinity || this.chance(0.3)) driver.writeDeadLetters();
      const wantsMore = driver.handOut();
      this.model.endRound();
      const { answerable } = driver;
      if (answerable.length > 0) driver.answer(this.pick(answerable), this.pick([1, 3, 1000]));
      else if (!wantsMore) return;
    }
  }

  private receive({ member, withdrawn, slices, refundBytes }: Frame): void {
    const { model } = this;
    const player = this.players.find((one) => one.member === member);
    if (!player) return;
    player.bytes -= refundBytes;
    for (const { start, end } of withdrawn.toRanges()) {
      for (let number = start; number < end; number++) {
        // The model has already ended every lease that a step ends, so this can only be by its deadline.
        const lease = player.leases.get(`${number}`);
        if (!lease) continue;
        assert(lease.deadlineMs <= this.nowMs, `withdrawn for no reason: ${String(lease.item)}`);
        if (model.isFirst(lease)) model.fail(lease, {});
        else model.recall(lease);
      }
    }
    for (const { bytes, start, end, count, queue, firstOffset, firstSerial, firstLease, attempt } of slices) {
      assert(player.reading && !this.settings.paused, "a delivery to a full stream or in a paused group");
      assert(firstSerial === firstOffset, "another id");
      const reader = new WireReader(bytes, start, end);
      for (let index = 0; index < count; index++) {
        const message = new WireReader(bytes, reader.delimited(), reader.at);
        message.varint();
        const body = bytes.subarray(message.delimited(), message.at);
        model.deliver(player, {
          queue,
          offset: BigInt(firstOffset + index),
          body,
          attempt,
          lease: `${firstLease + index}`,
        });
      }
      assert(reader.at === end, "a slice has more bytes than its messages");
      player.bytes += end - start;
    }
    assert(player.leases.size <= player.maxMessages, "over the budget of messages");
  }

  private send(): void {
    // The model takes a message for a dead letter at once, and would not expect new ones to wait behind it.
    this.driver.writeDeadLetters();
    const queue = this.below(this.queueCount);
    const keys = this.pick(KEY_SETS);
    const first = this.driver.sent[queue]?.length ?? 0;
    const messages = Array.from({ length: this.pick([1, 1, 3, 10, 20]) }, (_, index) => {
      const key = this.pick(keys);
      const offset = first + index;
      return {
        queue,
        offset,
        orderKey: key && `${key}@${queue}`,
        tag: this.pick(["a", "b"]),
        body: `${queue}/${offset}`,
        priority: this.chance(this.shares.urgent) ? this.pick([1, 5, 9]) : 0,
        ttlMs: this.chance(this.shares.expiring) ? this.pick([50, 700, 4000]) : 0,
        storedAtMs: this.nowMs,
      };
    });
    for (const sent of messages) this.model.add(sent, true);
    this.driver.append(messages);
  }

  private join(roomy = false): void {
    if (this.players.length >= this.playersMax && !roomy) return;
    const keepsSequence = this.chance(0.7);
    const maxMessages = roomy ? 64 : this.pick([1, 2, 5, 20, 500]);
    const maxBytes = roomy ? ROOMY_BYTES : this.pick([1, 100, ROOMY_BYTES, ROOMY_BYTES]);
    const sink = {
      roomMessages: () => (player.reading ? maxMessages - player.leases.size : 0),
      roomBytes: () => maxBytes - player.bytes,
    } as PullSink;
    const member = new Member("m", { id: "", name: "", keepsSequence, concurrency: this.pick([0, 1, 4]) }, sink, 0);
    member.state = "active";
    const player: Player = { member, keepsSequence, leases: new Map(), maxMessages, bytes: 0, reading: true };
    this.players.push(player);
    this.driver.step({ kind: "join", member });
  }

  private leave(): void {
    const player = this.pick(this.players);
    const isLost = this.chance(0.7);
    this.model.abandon(player, isLost);
    this.players = this.players.filter((other) => other !== player);
    this.driver.step({ kind: "leave", member: player.member, isLost });
    if (this.players.length > 0) return;
    this.driver.rebuild(this.driver.core["scope"].softState);
    this.join();
  }

  private restart(): void {
    for (const player of this.players.splice(0)) this.model.abandon(player, false);
    this.model.restart();
    this.driver.rebuild();
    this.moveLock("nobody");
    this.join();
  }

  private moveLock(to = this.pick(["here", "here", "nobody", "elsewhere"] as const)): void {
    if (!this.spansShards) return;
    const { suspectLock } = this.driver.core["scope"].softState;
    // The core tells by the time whether a lease is older than the lock.
    this.driver.nowMs += 0.001;
    this.model.moveLock(to);
    if (to === "here") suspectLock.hold(this.nowMs, Infinity);
    else suspectLock.drop();
    if (to === "elsewhere") suspectLock.promisedTo.add(2);
    else suspectLock.promisedTo.clear();
  }

  private choke(): void {
    const player = this.pick(this.players);
    player.reading = !player.reading || this.chance(0.3);
  }

  private reclaim(): void {
    this.driver.step({ kind: "reclaim" });
    assert(this.driver.held.size === 0, "a run was kept from the reader");
  }

  private squeeze(): void {
    this.driver.budgetBytes = this.pick([1, 200, ROOMY_BYTES]);
    if (this.driver.core.copyBytes <= this.driver.budgetBytes) return;
    this.driver.step({ kind: "dropCopies" });
    assert(this.driver.core.copyBytes === 0, "a copy was kept");
  }

  /** Settles some leases, or all of one player's, and now and then one that never was. */
  private settle(settlement: Settlement, everyOf?: Player): void {
    const { model } = this;
    const { member, leases } = everyOf ?? this.pick(this.players);
    const from = everyOf || this.chance(0.8) ? 0 : this.below(leases.size);
    const count = everyOf || this.chance(settlement.kind === "ack" ? 0.5 : 0.1) ? Infinity : this.pick([1, 1, 3]);
    const chosen = [...leases.values()].slice(from, from + count);
    const expected = this.chance(0.1) ? [0] : [];
    const spans = [...expected, ...chosen.map(({ handle }) => Number(handle))].map((first) => ({
      member: "m",
      first,
      count: 1,
    }));
    for (const lease of chosen) if (!model.settle(lease, settlement)) expected.push(Number(lease.handle));
    const { stale } = this.driver.step({ kind: "settle", member, spans, settlement });
    const found = stale.flatMap(({ first, count }) => Array.from({ length: count }, (_, index) => first + index));
    assert(found.join() === expected.join(), "other leases are stale");
  }

  private ack(): void {
    this.settle({ kind: "ack" });
  }

  private nack(): void {
    this.settle({ kind: "nack", error: "no", delayMs: this.pick([undefined, 0, 250]), giveUp: this.chance(0.1) });
  }

  private release(): void {
    this.settle({ kind: "release", leavingMembers: [] });
  }

  private extend(): void {
    this.settle({ kind: "extend", durationMs: this.pick([50, 5000]) });
  }

  private wait(durationMs = this.pick([50, 300, 1000])): void {
    this.driver.nowMs += durationMs;
    this.driver.step({ kind: "expire" });
    for (const { leases } of this.players)
      for (const { deadlineMs } of leases.values()) assert(deadlineMs > this.nowMs, "a lease outlived its deadline");
  }

  private update(paused = !this.settings.paused && this.chance(0.3)): void {
    const filter = { ...this.settings.filter!, tags: this.filters ? this.pick([[], ["a"], ["b"]]) : [] };
    this.settings = { ...this.settings, paused, filter };
    this.driver.define(this.settings);
    this.model.applyFilter();
    this.driver.step({ kind: "redefined", movedQueues: [] });
  }

  private someOffset(queue: number): number {
    const { earliest, next } = this.driver.topic.queue(queue);
    return earliest + this.below(next - earliest + 1);
  }

  private seek(): void {
    const queue = this.below(this.queueCount);
    const offset = this.someOffset(queue);
    this.driver.writeDeadLetters();
    this.driver.define(this.settings, { [queue]: offset });
    this.model.seek(queue, offset);
    this.driver.step({ kind: "redefined", movedQueues: [queue] });
  }

  private trim(): void {
    const queue = this.below(this.queueCount);
    const earliest = this.someOffset(queue);
    this.driver.writeDeadLetters();
    this.model.trim(queue, earliest);
    this.driver.trim(queue, earliest);
  }

  /** An operator retries, skips or redrives one message. */
  private intervene(given?: Item): void {
    const { driver, model } = this;
    driver.writeDeadLetters();
    const isWaiting = (item: Item) => item.hasFailed && !item.lease;
    const choices = given
      ? [given]
      : model.items.filter((item) => isWaiting(item) || (item.letters > 0 && item.state === "settled"));
    const item = this.pick(choices) as Item | undefined;
    if (!item) return;
    const { queue, offset, orderKey } = item.sent;
    const draft = new ProgressDraft("g", "");
    if (isWaiting(item) && !given && this.chance(0.4)) {
      draft.of(queue).resolved.push(offset);
      draft.of(queue).trusted.add(offset, offset + 1);
      item.state = "settled";
    } else if (item.state === "open") {
      draft.of(queue).setFailure({ ...driver.subscription.queue(queue).failures.get(offset)!, retryAtMs: 0 });
      item.retryAtMs = 0;
    } else if (item.state === "blocking" || !driver.subscription.queue(queue).isQueued(orderKey, offset)) {
      draft
        .of(queue)
        .setFailure(create(FailureSchema, { offset, orderKey, state: FailureState.RETRYING, deadLetter: 1 }));
      model.redrive(item);
    }
    driver.write(draft.take());
    driver.step({ kind: "failuresChanged", queue, offsets: [offset] });
  }

  /** At rest, stored progress says what the model says, and no member is idle beside a message that it could take. */
  private compare(): void {
    const { driver, model } = this;
    this.work(Infinity);
    const { items } = model;
    for (const item of items) {
      const { queue, offset, orderKey } = item.sent;
      const progress = driver.subscription.queue(queue);
      const failure = progress.failures.get(offset);
      const check = (holds: boolean, what: string) => holds || assert.fail(`${what}: ${String(item)}`);
      check(!!failure === item.hasFailed && (failure?.attempts ?? item.attempts) === item.attempts, "another failure");
      if (!failure && !item.unwanted)
        check(progress.isQueued(orderKey, offset) === (item.state === "open"), "stored wrongly");
    }
    for (const { member, leases, bytes } of this.players) {
      assert(member.leases.size === leases.size, "a member was not told of an ended lease");
      assert(leases.size > 0 || bytes === 0, "bytes were not refunded");
    }
    const expired = [...driver.subscription.queues.values()].reduce((sum, progress) => sum + progress.expired, 0);
    assert(expired === model.expired, "another count of expired messages");
    if (!this.settings.paused && this.settings.order !== Order.QUEUE) this.checkUrgentAreFetched();
    // When memory is short, the scan waits a little for busy keys.
    const isPatient = driver.budgetBytes < ROOMY_BYTES || driver.core["handout"]["impatient"].size > 0;
    if (isPatient || this.settings.paused || items.some(({ late, state }) => late && state !== "settled")) return;
    // A suspect that waits for the lock holds up those behind it.
    if (items.some((item) => item.state === "open" && !model.admits(item))) return;
    const item = this.players.some(({ leases, reading }) => leases.size === 0 && reading) && model.deliverable();
    assert(!item, `a member is idle beside ${String(item)}`);
  }

  /** However busy the members are, an urgent message that waits for no other is in memory, to go out next. */
  private checkUrgentAreFetched(): void {
    const backlogs = this.driver.core["backlogs"];
    for (const item of this.model.items) {
      const { queue, offset, priority = 0 } = item.sent;
      if (!priority || !item.isOwed || item.unwanted || item.hasFailed || item.lease || item.ahead.length > 0) continue;
      const isFetched = backlogs.find(queue)!.waiting.has(offset) || backlogs.agenda.level(priority).readyCount >= 256;
      assert(
        isFetched || this.driver.subscription.queue(queue).parked.has(item.sent.orderKey),
        `left in the log: ${String(item)}`,
      );
    }
  }

  private drain(): void {
    this.steps.push("drain");
    this.update(false);
    this.moveLock("here");
    this.join(true);
    for (const player of this.players) player.reading = true;
    for (let quietRounds = 0; quietRounds < 2;) {
      this.work(Infinity);
      if (this.players.some(({ leases }) => leases.size > 0)) {
        quietRounds = 0;
        for (const player of this.players) this.settle({ kind: "ack" }, player);
      } else {
        quietRounds++;
        for (const item of this.model.items) if (item.hasFailed) this.intervene(item);
        this.wait(5000);
      }
    }
    this.compare();
    const lost = this.model.items.find(({ isOwed }) => isOwed);
    assert(!lost, `never delivered: ${String(lost)}`);
    const { agenda } = this.driver.core["backlogs"];
    assert(this.driver.held.size + agenda.waitingCount + agenda.pausedRuns.bytes === 0, "memory was kept");
    for (const { parked } of this.driver.subscription.queues.values()) assert(parked.size === 0, "a key stays parked");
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
