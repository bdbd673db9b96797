/** One consumer's requests and held runs. It hands out cached runs in the consumer's turns, within the consumer's share. */
import { Fifo } from "../../../common/util/fifo.js";
import { type Run, runEnd, type TopicKey, topicKey } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import type { Background } from "../background.js";
import type { DeliveryBudget, Holder } from "./delivery-budget.js";
import { type Block, type CachedRun, QueueCache, RUN_OVERHEAD_BYTES } from "./run-cache.js";
import type { RunConsumer, RunFeed, RunRequest, RunSupply } from "./run-feed.js";
import type { Lane, TurnTaker } from "./turn-queue.js";

/** One answer is about this large at most, so that a consumer's queues advance together. */
const SUPPLY_BYTES = 256 * 1024;
/** More answers than this wait for the next turn. */
const TURN_SUPPLIES_MAX = 512;

/** A topic that has consumers. */
export class OpenTopic {
  readonly feeds: Set<Feed> = new Set();
  readonly queues: Map<number, OpenQueue> = new Map();
  readonly lane: Lane = new Fifo();
  unwatch: () => void = () => undefined;
  readonly key: TopicKey;

  constructor(readonly state: TopicState) {
    this.key = topicKey(state.id);
  }

  queue(number: number): OpenQueue {
    let queue = this.queues.get(number);
    if (!queue) this.queues.set(number, (queue = new OpenQueue(this, number)));
    return queue;
  }
}

export class OpenQueue extends QueueCache {
  /** The requests whose runs are not in the cache. Each knows its `slot` here. */
  readonly waiting: Ticket[] = [];

  constructor(
    readonly topic: OpenTopic,
    readonly number: number,
  ) {
    super();
  }

  get committedNext(): number {
    return this.topic.state.queues.get(this.number)?.committedNext ?? 0;
  }
}

/**
 * - `idle`: it waits for its queue to grow.
 * - `missed`: it waits to be looked up in the Index.
 * - `reading`: it is being looked up, or read by itself.
 * - `scanning`: a scan of the log is on the way to its run.
 * - `ready`: it waits for its consumer's turn.
 */
type TicketState = "idle" | "missed" | "reading" | "scanning" | "ready" | "done";

/** A request, from when it is made until it is answered. */
export class Ticket {
  readonly from: number;
  state: TicketState = "ready";
  /** What may still be tried. A scan is only a shortcut, so each one that fails the ticket narrows this. */
  shortcut: "any-scan" | "located-scan" | "none";
  slot: number = -1;
  scan: { readonly tickets: Set<Ticket> } | undefined;
  /** The scan has failed it if it gets to this position. */
  deadline: number = 0;
  /** If above `from`: the offsets up to here are removed or damaged. */
  gapEnd: number = 0;

  constructor(
    readonly request: RunRequest,
    readonly feed: Feed,
    readonly queue: OpenQueue,
  ) {
    this.from = request.from;
    this.shortcut = this.isReread ? "none" : "any-scan";
  }

  get isReread(): boolean {
    return this.request.until !== undefined;
  }

  /** Moves it to a state, and keeps its queue's and its scan's lists right. */
  enter(state: TicketState): void {
    this.state = state;
    this.scan?.tickets.delete(this);
    this.scan = undefined;
    const { waiting } = this.queue;
    if (state !== "ready" && state !== "done") {
      if (this.slot < 0) this.slot = waiting.push(this) - 1;
    } else if (this.slot >= 0) {
      const last = waiting.pop()!;
      if (last !== this) waiting[(last.slot = this.slot)] = last;
      this.slot = -1;
    }
  }
}

/** Tickets in order, but rereads first: a consumer may need them before it can release anything. */
export class TicketList {
  private readonly rereads: Fifo<Ticket> = new Fifo();
  private readonly scans: Fifo<Ticket> = new Fifo();

  /** Counts tickets that have moved on to another state too. */
  get size(): number {
    return this.rereads.size + this.scans.size;
  }

  push(ticket: Ticket): void {
    (ticket.isReread ? this.rereads : this.scans).push(ticket);
  }

  scanTickets(): Ticket[] {
    return this.scans.toArray();
  }

  has(withScans: boolean): boolean {
    return this.rereads.size > 0 || (withScans && this.scans.size > 0);
  }

  shift(withScans: boolean): Ticket | undefined {
    return this.rereads.shift() ?? (withScans ? this.scans.shift() : undefined);
  }
}

/** What a feed needs of its shard's reader. */
export interface FeedHost {
  readonly budget: DeliveryBudget;
  readonly background: Background;
  /** The ticket's run is not in the cache. */
  fetch(ticket: Ticket): void;
  /** The feed has room for more. */
  hungry(feed: Feed): void;
  closed(feed: Feed): void;
}

export class Feed implements RunFeed, TurnTaker, Holder {
  isQueued: boolean = false;
  isClosed: boolean = false;
  activeAtMs: number = 0;
  readonly missed: TicketList = new TicketList();
  private readonly tickets: Map<RunRequest, Ticket> = new Map();
  private readonly ready: TicketList = new TicketList();
  /** How many runs it holds of each block. */
  private readonly held: Map<Block, number> = new Map();
  private heldBytes: number = 0;
  private wantsTurn: boolean = false;
  private isInTurn: boolean = false;

  constructor(
    private readonly host: FeedHost,
    readonly topic: OpenTopic,
    readonly consumer: RunConsumer,
  ) {}

  get isTurnOver(): boolean {
    return this.host.budget.turns.isTurnOver;
  }

  /** More should be read for it: it has room, and has taken all that was there. */
  get isHungry(): boolean {
    return !this.isClosed && this.ready.size === 0 && this.hasRoom;
  }

  get requestCount(): number {
    return this.tickets.size;
  }

  private get hasRoom(): boolean {
    return this.heldBytes < this.host.budget.shareBytes;
  }

  request(request: RunRequest): void {
    if (this.isClosed) return;
    const ticket = new Ticket(request, this, this.topic.queue(request.queue));
    this.tickets.set(request, ticket);
    if (ticket.queue.indexOf(ticket.from) >= 0) this.makeReady(ticket);
    else this.host.fetch(ticket);
  }

  cancel(request: RunRequest): void {
    this.tickets.get(request)?.enter("done");
    this.tickets.delete(request);
  }

  release(run: Run): void {
    const { block } = run as CachedRun;
    const count = this.held.get(block);
    if (count === undefined) return;
    const { budget } = this.host;
    if (count > 1) this.held.set(block, count - 1);
    else this.held.delete(block);
    this.heldBytes -= run.record.length + RUN_OVERHEAD_BYTES;
    this.activeAtMs = budget.turns.nowMs;
    if (this.held.size === 0) budget.holders.delete(this);
    budget.unpin(block, 1);
    if (!this.isInTurn && this.tickets.size > 0 && this.hasRoom) this.queueTurn();
  }

  requestTurn(): void {
    this.wantsTurn = true;
    this.queueTurn();
  }

  close(): void {
    if (this.isClosed) return;
    this.isClosed = true;
    for (const request of this.tickets.keys()) this.cancel(request);
    const { budget } = this.host;
    for (const [block, count] of this.held) budget.unpin(block, count);
    this.held.clear();
    budget.holders.delete(this);
    this.host.closed(this);
  }

  makeReady(ticket: Ticket): void {
    ticket.enter("ready");
    this.ready.push(ticket);
    if (this.ready.has(this.hasRoom)) this.queueTurn();
  }

  reclaim(): void {
    this.host.background.run(() => this.consumer.reclaim());
  }

  takeTurn(): void {
    if (this.isClosed) return;
    this.host.background.run((): void => {
      const supplies = this.collect();
      if (supplies.length > 0 || this.wantsTurn) {
        this.wantsTurn = false;
        this.isInTurn = true;
        this.consumer.turn(supplies);
        this.isInTurn = false;
      }
      if (this.ready.has(this.hasRoom)) this.queueTurn();
      else if (this.isHungry) this.host.hungry(this);
    });
  }

  private queueTurn(): void {
    if (!this.isClosed) this.host.budget.turns.add(this, this.topic.lane);
  }

  private collect(): RunSupply[] {
    const supplies: RunSupply[] = [];
    const limitBytes = this.heldBytes + this.host.budget.shareBytes;
    while (supplies.length < TURN_SUPPLIES_MAX && this.heldBytes < limitBytes) {
      const ticket = this.ready.shift(this.hasRoom);
      if (!ticket) break;
      const supply = ticket.state === "ready" ? this.answer(ticket) : undefined;
      if (supply) supplies.push(supply);
    }
    if (this.held.size > 0) this.host.budget.holders.add(this);
    return supplies;
  }

  private answer(ticket: Ticket): RunSupply | undefined {
    const { request, queue, from, gapEnd } = ticket;
    const { until = Infinity } = request;
    const { budget } = this.host;
    const runs: Run[] = [];
    let next = gapEnd;
    if (gapEnd <= from) {
      let index = queue.indexOf(from);
      // It was evicted while it waited for this turn.
      if (index < 0) return void this.host.fetch(ticket);
      const limitBytes = this.heldBytes + Math.min(SUPPLY_BYTES, budget.shareBytes);
      let run = queue.runs[index];
      do {
        this.hold(run!, !ticket.isReread);
        runs.push(run!);
        next = runEnd(run!);
        run = ++index < queue.runs.length ? queue.runs[index] : undefined;
      } while (run?.firstOffset === next && next < until && this.heldBytes < limitBytes);
    }
    this.cancel(request);
    return { request, runs, next: Math.min(next, until) };
  }

  private hold(run: CachedRun, isPassing: boolean): void {
    const { budget } = this.host;
    budget.pin(run, isPassing);
    this.held.set(run.block, (this.held.get(run.block) ?? 0) + 1);
    this.heldBytes += run.record.length + RUN_OVERHEAD_BYTES;
    this.activeAtMs = budget.turns.nowMs;
  }
}
