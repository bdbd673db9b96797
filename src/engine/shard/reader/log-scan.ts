/**
 * One pass along the log, for all the queues of all the topics that want that stretch. With many queues a run is often
 * one message, and reading queue by queue would cost a search of the Index and a read for each.
 *
 * A scan is only a shortcut, and never decides that a run is missing. A request that it cannot serve is looked up in
 * the Index instead.
 */
import type { Prefetched } from "../../log/log-store.js";
import type { RunPlace } from "../../state/records/run.js";
import { type Chain, type OpenQueue, ScanTickets, type Taker, type Ticket } from "./open-topic.js";
import type { Block } from "./run-cache.js";

const KIB = 1024;
/** Finding and reading one run by itself costs about as much as scanning this much of the log. */
export const RUN_WORTH_BYTES: number = 48 * KIB;
/** How much a scan may read in vain: at its start, and after it has proved useful. */
export const CREDIT_BYTES = { first: 512 * KIB, max: 16 * KIB * KIB } as const;
export const STEP_BYTES = { first: 128 * KIB, max: 1024 * KIB } as const;
/** A request whose run has not been located waits for a scan for this much of the log. */
const PATIENCE_BYTES_MIN = 64 * KIB * KIB;
/** How often the requests are checked against their deadlines. */
const SWEEP_BYTES = 4 * KIB * KIB;

/** A response and its acknowledgement cost as much as many messages, so a backlog is handed over in batches this large. */
const BATCH_BYTES = { perFeed: 96 * KIB, perQueue: 4 * KIB, scannedMax: 64 * KIB * KIB };

/** The served tickets that wait for the scan to bring more, so that their consumers get more than a message at a time. */
interface Batch {
  readonly tickets: Ticket[];
  readonly feeds: Set<Taker>;
  readonly blocks: Block[];
  keptBytes: number;
  scannedBytes: number;
}

function newBatch(): Batch {
  return { tickets: [], feeds: new Set(), blocks: [], keptBytes: 0, scannedBytes: 0 };
}

export class LogScan {
  stepBytes: number = STEP_BYTES.first;
  /** Where the step that is under way ends at the latest, or undefined. */
  stepEnd: number | undefined;
  creditBytes: number = CREDIT_BYTES.first;
  /** The bytes of its next step, if they are being read already. */
  prefetched: Prefetched | undefined;
  /** Its last step brought some run. */
  isUseful: boolean = false;
  /** The scan has saved more than it cost, or follows new messages. */
  hasPaid: boolean = false;
  private readonly tickets: ScanTickets = new ScanTickets();
  /** The feeds that have waited for it. */
  private readonly feeds: Set<Taker> = new Set();
  private readonly chains: Map<OpenQueue, Chain> = new Map();
  /** Tickets whose queues had a later run in this step. If the step does not serve one, its run lies behind the scan. */
  private readonly overtaken: Map<Ticket, number> = new Map();
  private batch: Batch = newBatch();
  private sweptAt: number;
  /** No ticket's deadline is before this. */
  private deadlineMin: number = Infinity;
  private stepNumber: number = 0;

  /** `position` is where the next step starts. `failed` hears of each ticket that the scan will not serve. */
  constructor(
    private readonly id: number,
    private readonly log: { readonly committedPosition: number },
    public position: number,
    private readonly failed: (ticket: Ticket) => void,
  ) {
    this.sweptAt = position;
  }

  get isAwaited(): boolean {
    return this.tickets.waitingCount > 0;
  }

  /** How much work it is for another scan to absorb it. */
  get weight(): number {
    return this.chains.size + this.tickets.members.size;
  }

  /** The fastest consumer sets the pace. The others follow in the cache, or fall behind and get a scan of their own. */
  get isDue(): boolean {
    if (this.batch.tickets.length > 0) return true;
    if (!this.isAwaited) this.feeds.clear();
    for (const feed of this.feeds) if (feed.isHungry) return true;
    return false;
  }

  /** Whether the ticket's run is the next of its queue that the scan will meet. */
  isAt({ queue, from }: Ticket): boolean {
    const chain = this.chainOf(queue);
    if (!chain || from > chain.next) return false;
    // The runs of the step that is under way are not in the cache yet.
    return from >= (chain.step === this.stepNumber ? chain.stepFrom : chain.next);
  }

  add(ticket: Ticket, deadline: number): void {
    ticket.waitForScan(this.tickets, deadline);
    this.deadlineMin = Math.min(this.deadlineMin, deadline);
    this.feeds.add(ticket.feed);
  }

  /** Whether to keep a run that the scan has come to. Without `mayReadAhead` it keeps only those that are waited for. */
  wants(queue: OpenQueue, place: RunPlace, mayReadAhead: boolean): boolean {
    const { firstOffset } = place;
    const end = firstOffset + place.count;
    const chain = this.chainOf(queue);
    const continues = chain?.next === firstOffset;
    let isAwaited = false;
    let takers = queue.topic.takerCount;
    for (let ticket = queue.firstWaiting; ticket; ticket = ticket.nextWaiting) {
      if (ticket.isReread) continue;
      if (ticket.from >= end) takers--;
      else if (ticket.from >= firstOffset) isAwaited = true;
      else if (ticket.waitsAmong(this.tickets)) this.overtaken.set(ticket, ticket.from);
    }
    if (!isAwaited && !(continues && takers > 0 && mayReadAhead && chain.overruns === queue.overruns)) {
      // A run below the chain is an old one that the cleaner has carried forward.
      if (chain && chain.next < end) this.dropChain(queue);
      return false;
    }
    const step = this.stepNumber;
    if (!chain)
      this.chains.set(queue, { scanId: this.id, next: end, step, stepFrom: firstOffset, overruns: queue.overruns });
    else {
      if (chain.step !== step || !continues) chain.stepFrom = firstOffset;
      chain.step = step;
      chain.next = end;
      chain.overruns = queue.overruns;
    }
    return true;
  }

  /** The ticket has taken its run, and waits for the next. */
  carryOn(ticket: Ticket): void {
    const { queue, from, feed } = ticket;
    ticket.shortcut = "any-scan";
    if (queue.has(from)) feed.makeReady(ticket);
    else if (!queue.isCommitted(from)) ticket.enter("idle");
    else this.add(ticket, this.deadline());
  }

  /** For a ticket whose run has not been located. The more queues share the log, the further apart their runs lie. */
  deadline(): number {
    const patienceBytes = Math.max(PATIENCE_BYTES_MIN, this.tickets.members.size * RUN_WORTH_BYTES);
    return Math.min(this.position + patienceBytes, this.log.committedPosition);
  }

  /** The ticket's run is in the cache. */
  gather(ticket: Ticket): void {
    ticket.enter("ready");
    this.batch.tickets.push(ticket);
    this.batch.feeds.add(ticket.feed);
  }

  /** Marks the batch's blocks as used. Nobody can take their runs yet, and the budget evicts blocks that look unused. */
  protect(block: Block): void {
    const { tickets, blocks } = this.batch;
    if (tickets.length === 0) return;
    for (const earlier of blocks) earlier.usedAtMs = block.usedAtMs;
    if (block.runs.length > 0) blocks.push(block);
  }

  /** Lets the consumers have what has been gathered. */
  handOver(): void {
    const { tickets } = this.batch;
    if (tickets.length === 0) return;
    this.batch = newBatch();
    for (const ticket of tickets) if (ticket.state === "ready") ticket.feed.makeReady(ticket);
  }

  /** A step has ended at `position`, and its runs are cached. Fails the tickets whose runs should have come by now. */
  advance(position: number, keptBytes: number = 0): void {
    const { batch } = this;
    const { committedPosition } = this.log;
    if (batch.tickets.length > 0) {
      batch.keptBytes += keptBytes;
      batch.scannedBytes += position - this.position;
      const goalBytes = batch.feeds.size * BATCH_BYTES.perFeed + batch.tickets.length * BATCH_BYTES.perQueue;
      const isFull = batch.keptBytes >= goalBytes || batch.scannedBytes >= BATCH_BYTES.scannedMax;
      if (isFull || position >= committedPosition) this.handOver();
    }
    this.creditBytes = Math.min(this.creditBytes - (position - this.position), CREDIT_BYTES.max);
    this.position = position;
    this.stepNumber++;
    for (const [ticket, from] of this.overtaken)
      if (ticket.waitsAmong(this.tickets) && ticket.from === from) this.failed(ticket);
    this.overtaken.clear();
    const isSweepDue = position >= committedPosition || position >= this.sweptAt + SWEEP_BYTES;
    if (isSweepDue && this.isAwaited && position >= this.deadlineMin) this.sweep();
  }

  /** Takes over the work of a scan that is at the same position. */
  absorb(other: LogScan): void {
    other.handOver();
    for (const [queue, chain] of other.chains) {
      chain.scanId = this.id;
      chain.step = -1;
      this.chains.set(queue, (queue.chain = chain));
    }
    for (const ticket of other.tickets.members) if (ticket.state === "scanning") this.add(ticket, ticket.deadline);
    this.creditBytes = Math.max(this.creditBytes, other.creditBytes);
    this.stepBytes = Math.max(this.stepBytes, other.stepBytes);
    this.isUseful ||= other.isUseful;
    this.hasPaid ||= other.hasPaid;
  }

  forget(feed: Taker): void {
    this.feeds.delete(feed);
    if (feed.topic.feeds.size === 0) for (const queue of feed.topic.allQueues()) this.dropChain(queue);
  }

  end(): void {
    this.handOver();
    for (const ticket of this.tickets.members) if (ticket.state === "scanning") this.failed(ticket);
  }

  private sweep(): void {
    this.sweptAt = this.position;
    this.deadlineMin = Infinity;
    for (const ticket of this.tickets.members) {
      if (ticket.state !== "scanning") continue;
      if (ticket.deadline <= this.position) this.failed(ticket);
      else this.deadlineMin = Math.min(this.deadlineMin, ticket.deadline);
    }
  }

  private chainOf(queue: OpenQueue): Chain | undefined {
    if (queue.chain?.scanId === this.id) return queue.chain;
    const chain = this.chains.get(queue);
    return chain && (queue.chain = chain);
  }

  private dropChain(queue: OpenQueue): void {
    this.chains.delete(queue);
    queue.chain = undefined;
  }
}
