/** What one subscription is owed, kept message by message with no thought for cost. It judges every delivery. */
import assert from "node:assert/strict";
import { type Group, OnDeadLetter, Order } from "../../../../gen/gantry/v1/group_pb.js";
import type { ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import type { Settlement } from "../../../../src/common/model/shard-api.js";

export interface Sent {
  readonly queue: number;
  readonly offset: number;
  readonly orderKey: string;
  readonly tag: string;
  readonly body: string;
  readonly priority?: number;
  readonly ttlMs?: number;
  readonly storedAtMs?: number;
}

export interface Holder {
  readonly keepsSequence: boolean;
  readonly leases: Map<string, Lease>;
}

export interface Lease {
  readonly handle: string;
  readonly item: Item;
  readonly holder: Holder;
  deadlineMs: number;
  /** Its shard has had the suspect lock ever since it began. */
  isLocked: boolean;
}

export class Item {
  state: "open" | "blocking" | "settled" = "settled";
  lease: Lease | undefined;
  attempts = 0;
  retryAtMs = 0;
  /** Its last delivery was deferred. */
  deferred = false;
  suspect = false;
  /** How many suspects a member may hold with this one. */
  suspectLimit = Infinity;
  delivered = false;
  /** Some filter that was in force while it was open passes it; some does not. */
  wanted = false;
  unwanted = false;
  behindItsKey = false;
  /** It is served from its dead letter. */
  redriven = false;
  /** It was redriven after its sequence had gone on, so it has no place in the order. */
  late = false;
  letters = 0;

  constructor(
    readonly sent: Sent,
    readonly sequence: { items: Item[]; leases: Lease[] },
  ) {}

  get hasFailed(): boolean {
    return this.state !== "settled" && (this.attempts > 0 || this.deferred || this.redriven);
  }

  get expiresAtMs(): number {
    const { ttlMs, storedAtMs = 0 } = this.sent;
    return ttlMs ? storedAtMs + ttlMs : Infinity;
  }

  /** It or a later message of its sequence has a priority. */
  get mayOvertake(): boolean {
    return this.sequence.items.some(({ sent }) => sent.offset >= this.sent.offset && sent.priority);
  }

  get isOwed(): boolean {
    return this.state !== "settled" && (!this.unwanted || this.hasFailed);
  }

  get ahead(): Item[] {
    const { items } = this.sequence;
    return items.slice(0, items.indexOf(this)).filter(({ state }) => state !== "settled");
  }

  toString(): string {
    return `${this.sent.body} (key "${this.sent.orderKey}", ${this.state}, ${this.attempts} attempts)`;
  }
}

export class SubscriptionModel {
  readonly queues: Item[][] = [];
  missed = 0;
  skipped = 0;
  expired = 0;
  /** A dead letter is on its way. */
  burying = false;
  /** Who has the suspect lock. The only shard of a topic always has it. */
  lock: "here" | "nobody" | "elsewhere" = "here";
  private readonly sequences = new Map<string, Item["sequence"]>();
  private readonly highestDelivered: Map<Holder | "all", number>[] = [];

  constructor(
    readonly member: string,
    private readonly world: { settings: Group; nowMs: number },
  ) {}

  get items(): Item[] {
    return this.queues.flat();
  }

  add(sent: Sent, open: boolean): void {
    const key = this.sequenceKey(sent);
    const sequence = (key && this.sequences.get(key)) || { items: [], leases: [] };
    if (key) this.sequences.set(key, sequence);
    const item = new Item(sent, sequence);
    sequence.items.push(item);
    (this.queues[sent.queue] ??= []).push(item);
    if (open) this.open(item);
  }

  applyFilter(items = this.items): void {
    const { tags } = this.world.settings.filter!;
    for (const item of items) item[tags.length === 0 || tags.includes(item.sent.tag) ? "wanted" : "unwanted"] = true;
  }

  deliver(holder: Holder, message: Pick<ReceivedMessage, "queue" | "offset" | "body" | "attempt" | "lease">): void {
    const { settings, nowMs } = this.world;
    const item = this.queues[message.queue]![Number(message.offset)]!;
    const { queue, offset, body } = item.sent;
    const check = (holds: boolean, what: string) => holds || assert.fail(`${what}: ${String(item)}`);
    check(Buffer.from(message.body).toString() === body, "another body");
    check(item.state === "open", "brought back");
    check(item.wanted, "filtered out");
    check(!item.lease, "leased twice");
    check(message.attempt === item.attempts + 1, `attempt ${message.attempt}`);
    check(nowMs < item.expiresAtMs, "after it had expired");
    check(nowMs >= item.retryAtMs, "before its backoff ended");
    const [held] = item.sequence.leases;
    check(!held || (held.holder === holder && holder.keepsSequence), "two live leases on a sequence");
    if (item.suspect) {
      const suspects = [item, ...suspectsOf(holder).map((lease) => lease.item)];
      check(!suspects.some(({ suspectLimit }) => suspectLimit < suspects.length), "too many suspects");
      check(this.admits(item), "a suspect against the lock");
    }
    if (!item.late) {
      check(!item.ahead.some((ahead) => ahead.isOwed && !ahead.late && !ahead.lease), "skipped ahead");
      check(!item.sequence.leases.some((lease) => !lease.item.late && lease.item.sent.offset > offset), "overtaken");
    }
    const marks = (this.highestDelivered[queue] ??= new Map());
    const highest = Math.max(marks.get("all") ?? -1, marks.get(holder) ?? -1);
    const mayOvertake = settings.order !== Order.QUEUE && item.mayOvertake;
    check(
      item.delivered || item.behindItsKey || mayOvertake || offset > highest,
      `a first delivery after offset ${highest}`,
    );
    if (!item.redriven && !mayOvertake) marks.set(holder, Math.max(highest, offset));
    item.delivered = true;
    const deadlineMs = nowMs + Number(settings.ackTimeoutMs);
    item.lease = { handle: message.lease, item, holder, deadlineMs, isLocked: this.lock === "here" };
    item.sequence.leases.push(item.lease);
    holder.leases.set(message.lease, item.lease);
  }

  /** Within one round, messages reach its members one member after another. No later round may go back behind them. */
  endRound(): void {
    this.highestDelivered.forEach((marks) => marks.set("all", Math.max(-1, ...marks.values())));
  }

  /** Acknowledging these again is not stale. */
  readonly acknowledged = new Set<string>();

  /** False if the broker must answer that the lease is stale. */
  settle(lease: Lease, settlement: Settlement): boolean {
    if (settlement.kind === "extend") lease.deadlineMs = this.world.nowMs + settlement.durationMs;
    else if (settlement.kind === "release" || !this.isFirst(lease)) {
      this.recall(lease);
      return settlement.kind === "release";
    } else if (settlement.kind === "ack") this.acknowledge(lease);
    else if (settlement.kind === "defer") this.defer(lease, settlement.delayMs);
    else this.fail(lease, settlement);
    return true;
  }

  isFirst(lease: Lease): boolean {
    return lease.item.sequence.leases[0] === lease;
  }

  acknowledge(lease: Lease): void {
    const { item } = lease;
    forget(item.sequence.leases.shift()!);
    this.acknowledged.add(lease.handle);
    item.state = "settled";
  }

  /** The broker has dropped the message, or has stopped its dead letter from blocking. */
  expire(queue: number, offset: number, state: "open" | "blocking"): void {
    const item = this.queues[queue]![offset]!;
    const isDue = item.state === state && !item.lease && item.expiresAtMs <= this.world.nowMs;
    assert(isDue, `expired wrongly: ${String(item)}`);
    if (state === "open") this.expired++;
    item.state = "settled";
  }

  /** Ends a lease, and those behind it. */
  recall(lease: Lease): void {
    const { leases } = lease.item.sequence;
    if (lease.item.lease === lease) leases.splice(leases.indexOf(lease)).forEach(forget);
  }

  defer(lease: Lease, delayMs: number): void {
    this.recall(lease);
    Object.assign(lease.item, { deferred: true, suspect: false, retryAtMs: this.world.nowMs + delayMs });
  }

  fail(lease: Lease, how: { delayMs?: number | undefined; giveUp?: boolean; lost?: boolean }): void {
    const { settings, nowMs } = this.world;
    const { item } = lease;
    this.recall(lease);
    item.attempts++;
    item.deferred = false;
    item.suspect = how.lost === true;
    item.retryAtMs = nowMs + (how.delayMs ?? Number(settings.backoffMs.slice(0, item.attempts).at(-1)));
    if (!how.giveUp && item.attempts < settings.maxAttempts!) return;
    this.burying = true;
    item.letters++;
    item.suspect = false;
    item.state = settings.onDeadLetter === OnDeadLetter.BLOCK && this.sequenceKey(item.sent) ? "blocking" : "settled";
  }

  abandon(holder: Holder, lost: boolean): void {
    const leases = [...holder.leases.values()];
    const suspects = suspectsOf(holder);
    for (const { item } of lost ? leases : []) {
      item.suspectLimit = item.suspect ? Math.ceil(suspects.length / 2) : Infinity;
      item.suspect = true;
    }
    const lone = lost && suspects.length === 1 ? suspects[0] : undefined;
    if (lone?.isLocked && this.isFirst(lone)) this.fail(lone, { lost });
    for (const lease of leases) this.recall(lease);
  }

  moveLock(to: SubscriptionModel["lock"]): void {
    this.lock = to;
    for (const { lease } of this.items) if (lease) lease.isLocked &&= to === "here";
  }

  admits({ suspect, suspectLimit }: Item): boolean {
    return !suspect || this.lock === "here" || (this.lock === "nobody" && suspectLimit > 1);
  }

  /** The limits of suspects are not stored. */
  restart(): void {
    for (const item of this.items) item.suspectLimit = Infinity;
  }

  redrive(item: Item): void {
    item.late ||= item.state !== "blocking";
    item.letters--;
    Object.assign(item, { state: "open", attempts: 0, retryAtMs: 0, suspect: false });
    item.redriven = item.delivered = item.wanted = true;
    for (const other of item.sequence.items) other.behindItsKey = true;
  }

  seek(queue: number, offset: number): void {
    this.highestDelivered[queue] = new Map();
    for (const item of this.queues[queue] ?? []) {
      if (item.lease) this.recall(item.lease);
      item.state = "settled";
    }
    for (const item of this.queues[queue]?.slice(offset) ?? []) this.open(item);
  }

  trim(queue: number, earliest: number): void {
    for (const item of this.queues[queue]?.slice(0, earliest) ?? []) {
      if (item.state !== "open" || item.redriven) continue;
      if (item.lease) this.recall(item.lease);
      item.state = "settled";
      this.missed++;
    }
  }

  /** A message that nothing keeps from going to an idle member. */
  deliverable(): Item | undefined {
    const first = (item: Item) => item.sequence.items.find(({ state }) => state !== "settled") === item;
    return this.items.find(
      (item) =>
        item.isOwed &&
        (item.expiresAtMs <= this.world.nowMs || (item.state === "open" && item.retryAtMs <= this.world.nowMs)) &&
        item.sequence.leases.length === 0 &&
        first(item) &&
        !item.late,
    );
  }

  counts(queue: number): Record<"ready" | "blocked" | "inFlight" | "retrying" | "deferred" | "dead", number> {
    const counts = { ready: 0, blocked: 0, inFlight: 0, retrying: 0, deferred: 0, dead: 0 };
    const failing = new Set<Item["sequence"]>();
    for (const { state, lease, attempts, deferred, letters, sequence } of this.queues[queue] ?? []) {
      const waiting = failing.has(sequence) ? "blocked" : "ready";
      if (state === "open") counts[lease ? "inFlight" : deferred ? "deferred" : attempts > 0 ? "retrying" : waiting]++;
      if (state !== "settled" && (attempts > 0 || deferred)) failing.add(sequence);
      counts.dead += letters;
    }
    return counts;
  }

  private open(item: Item): void {
    Object.assign(item, new Item(item.sent, item.sequence), { state: "open", letters: item.letters });
    item.behindItsKey =
      this.world.settings.order === Order.KEY &&
      item.sequence.items.some((one) => one !== item && one.state !== "settled");
    this.applyFilter([item]);
  }

  private sequenceKey({ queue, orderKey }: Sent): string {
    const { order } = this.world.settings;
    return order === Order.QUEUE ? `queue ${queue}` : order === Order.KEY ? orderKey : "";
  }
}

function suspectsOf(holder: Holder): Lease[] {
  return [...holder.leases.values()].filter(({ item }) => item.suspect);
}

function forget({ item, holder, handle }: Lease): void {
  item.lease = undefined;
  holder.leases.delete(handle);
}
