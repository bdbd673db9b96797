/** One consumer's requests and held runs. It hands out cached runs in the consumer's turns, within the consumer's share. */
import { type Run, runEnd } from "../../state/records/run.js";
import type { Background } from "../background.js";
import type { DeliveryBudget, Holder } from "./delivery-budget.js";
import { type OpenTopic, type Taker, Ticket, TicketList } from "./open-topic.js";
import { type Block, type CachedRun, RUN_OVERHEAD_BYTES } from "./run-cache.js";
import type { RunConsumer, RunFeed, RunRequest, RunSupply } from "./run-feed.js";
import type { TurnTaker } from "./turn-queue.js";

/** One answer is about this large at most, so that a consumer's queues advance together. */
const SUPPLY_BYTES = 256 * 1024;
/** More answers than this wait for the next turn. */
const TURN_SUPPLIES_MAX = 512;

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

export class Feed implements RunFeed, Taker, TurnTaker, Holder {
  isQueued: boolean = false;
  isClosed: boolean = false;
  activeAtMs: number = 0;
  readonly missed: TicketList = new TicketList();
  private readonly tickets: Map<RunRequest, Ticket> = new Map();
  private readonly ready: TicketList = new TicketList();
  /** How many runs it holds of each block. */
  private readonly held: Map<Block, number> = new Map();
  /** Answers that a scan has made, which wait for the next turn. Their runs are held. */
  private answered: RunSupply[] = [];
  private heldBytes: number = 0;
  private wantsTurn: boolean = false;
  private isInTurn: boolean = false;

  constructor(
    private readonly host: FeedHost,
    readonly topic: OpenTopic,
    private readonly consumer: RunConsumer,
  ) {}

  get isTurnOver(): boolean {
    return this.host.budget.turns.isTurnOver;
  }

  get isHungry(): boolean {
    return !this.isClosed && this.ready.size === 0 && this.hasRoom;
  }

  get requestCount(): number {
    return this.tickets.size;
  }

  get shareBytes(): number {
    return this.host.budget.shareBytes(this.scale);
  }

  private get scale(): number {
    return this.consumer.readsAhead ? 2 : 1;
  }

  private get hasRoom(): boolean {
    return this.heldBytes < this.shareBytes;
  }

  request(request: RunRequest): void {
    if (this.isClosed) return;
    const ticket = new Ticket(request, this, this.topic.queue(request.queue));
    this.tickets.set(request, ticket);
    if (!ticket.isReread) this.topic.scanningFeeds.add(this);
    if (ticket.queue.has(ticket.from)) this.makeReady(ticket);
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
    // Only a turn clears cancelled tickets out of `ready`, and nothing is read for the feed while any are there.
    if (!this.isInTurn && (this.tickets.size > 0 || this.ready.size > 0) && this.hasRoom) this.queueTurn();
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
    this.answered = [];
    budget.holders.delete(this);
    this.host.closed(this);
  }

  makeReady(ticket: Ticket): void {
    ticket.enter("ready");
    this.ready.push(ticket);
    if (this.ready.has(this.hasRoom)) this.queueTurn();
  }

  takeAtOnce(ticket: Ticket, run: CachedRun): boolean {
    // A feed that had room for a step's first run takes the whole step. Going through the cache costs much more per run.
    if (!ticket.mayStayOpen || !(this.hasRoom || this.held.has(run.block))) return false;
    this.hold(run, true);
    ticket.from = runEnd(run);
    if (this.answered.push({ request: ticket.request, runs: [run], next: ticket.from, staysOpen: true }) > 1)
      return true;
    this.host.budget.holders.add(this);
    this.queueTurn();
    return true;
  }

  fail(error: unknown): void {
    if (!this.consumer.failed) throw error;
    this.close();
    this.consumer.failed(error);
  }

  reclaim(): void {
    this.host.background.run(() => this.consumer.reclaim());
    for (const { runs } of this.answered.splice(0)) this.release(runs[0]!);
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
    const supplies = this.answered;
    this.answered = [];
    const limitBytes = this.heldBytes + this.shareBytes;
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
    const runs = gapEnd > from ? [] : queue.runsFrom(from, until, Math.min(this.scale * SUPPLY_BYTES, this.shareBytes));
    // The run was evicted while the ticket waited for this turn.
    if (!runs) return void this.host.fetch(ticket);
    for (const run of runs) this.hold(run, !ticket.isReread);
    const next = Math.min(runs.length > 0 ? runEnd(runs[runs.length - 1]!) : gapEnd, until);
    this.cancel(request);
    return { request, runs, next, staysOpen: false };
  }

  private hold(run: CachedRun, isPassing: boolean): void {
    const { budget } = this.host;
    budget.pin(run, isPassing);
    if (!this.consumer.retainsBuffers) run.block.buffer = undefined;
    this.held.set(run.block, (this.held.get(run.block) ?? 0) + 1);
    this.heldBytes += run.record.length + RUN_OVERHEAD_BYTES;
    this.activeAtMs = budget.turns.nowMs;
  }
}
