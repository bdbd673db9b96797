/**
 * One pass along the log, for all the queues of all the topics that want that stretch. With many queues a run is often
 * one message, and reading queue by queue would cost a search of the Index and a read for each.
 *
 * A scan is only a shortcut. It never decides that a run is missing: a request that it fails is looked up instead.
 */
import type { Prefetched } from "../../log/log-store.js";
import type { RunPlace } from "../../state/records/run.js";
import type { Block } from "./run-cache.js";
import type { Feed, OpenQueue, Ticket } from "./feed.js";

const KIB = 1024;
/** Finding and reading one run by itself costs about as much as scanning this much of the log. */
export const RUN_WORTH_BYTES: number = 48 * KIB;
/** How much a scan may read in vain: at its start, and after it has proved useful. */
export const CREDIT_BYTES = { first: 512 * KIB, max: 16 * KIB * KIB } as const;
export const STEP_BYTES = { first: 128 * KIB, max: 1024 * KIB } as const;
/** How often the requests are checked against their deadlines. */
const SWEEP_BYTES = 4 * KIB * KIB;

/** A response and its acknowledgement cost as much as many messages, so a backlog is handed over in batches this large. */
const BATCH_BYTES = { perFeed: 96 * KIB, perQueue: 4 * KIB, scannedMax: 64 * KIB * KIB };

/** Where the scan stands in a queue whose runs it brings one after the other. */
interface Chain {
  next: number;
  /** The position of the last step that brought a run, and the first offset that it brought. */
  step: number;
  stepFrom: number;
  /** The queue's count when the chain began. If it has risen, the queue's consumers are not keeping up. */
  overruns: number;
}

/** The served tickets that wait for the scan to bring more, so that their consumers get more than a message at a time. */
interface Batch {
  readonly tickets: Ticket[];
  readonly feeds: Set<Feed>;
  readonly blocks: Block[];
  keptBytes: number;
  scannedBytes: number;
}

function newBatch(): Batch {
  return { tickets: [], feeds: new Set(), blocks: [], keptBytes: 0, scannedBytes: 0 };
}

export class LogScan {
  readonly tickets: Set<Ticket> = new Set();
  stepBytes: number = STEP_BYTES.first;
  /** Where the step that is under way ends at the latest, or undefined. */
  stepEnd: number | undefined;
  creditBytes: number = CREDIT_BYTES.first;
  /** The bytes of its next step, if they are being read already. */
  prefetched: Prefetched | undefined;
  /** Its last step brought some run. */
  isUseful: boolean = false;
  /** It has earned what it cost to try it. */
  hasPaid: boolean = false;
  /** The feeds that have waited for it. */
  private readonly feeds: Set<Feed> = new Set();
  private readonly chains: Map<OpenQueue, Chain> = new Map();
  /** Tickets whose queues had a later run in this step. Those that the step does not serve were passed earlier. */
  private readonly overtaken: Set<Ticket> = new Set();
  private batch: Batch = newBatch();
  private sweptAt: number;

  /** `position` is where the next step starts. `failed` hears of each ticket that the scan will not serve. */
  constructor(
    public position: number,
    private readonly failed: (ticket: Ticket) => void,
  ) {
    this.sweptAt = position;
  }

  /** The fastest consumer sets the pace. The others follow in the cache, or fall behind and get a scan of their own. */
  get isDue(): boolean {
    if (this.batch.tickets.length > 0) return true;
    if (this.tickets.size === 0) this.feeds.clear();
    for (const feed of this.feeds) if (feed.isHungry) return true;
    return false;
  }

  /** Whether the ticket's run is the next of its queue that the scan will meet. */
  isAt({ queue, from }: Ticket): boolean {
    const chain = this.chains.get(queue);
    if (!chain || from > chain.next) return false;
    // The runs of the step that is under way are not in the cache yet.
    return from >= (chain.step === this.position ? chain.stepFrom : chain.next);
  }

  add(ticket: Ticket, deadline: number): void {
    ticket.enter("scanning");
    ticket.scan = this;
    ticket.deadline = deadline;
    this.tickets.add(ticket);
    this.feeds.add(ticket.feed);
  }

  /** Whether to keep a run that the scan has come to. Without `mayReadAhead` it keeps only those that are waited for. */
  wants(queue: OpenQueue, place: RunPlace, mayReadAhead: boolean): boolean {
    const { firstOffset } = place;
    const end = firstOffset + place.count;
    const chain = this.chains.get(queue);
    const continues = chain?.next === firstOffset;
    let isAwaited = false;
    for (const ticket of queue.waiting) {
      if (ticket.from >= firstOffset) isAwaited ||= ticket.from < end && !ticket.isReread;
      else if (ticket.scan === this) this.overtaken.add(ticket);
    }
    if (!isAwaited && !(continues && mayReadAhead && chain.overruns === queue.overruns)) {
      // A run below the chain is an old one that the cleaner has carried forward.
      if (chain && chain.next < end) this.chains.delete(queue);
      return false;
    }
    const step = this.position;
    if (!chain) this.chains.set(queue, { next: end, step, stepFrom: firstOffset, overruns: queue.overruns });
    else {
      if (chain.step !== step || !continues) chain.stepFrom = firstOffset;
      chain.step = step;
      chain.next = end;
      chain.overruns = queue.overruns;
    }
    return true;
  }

  /** The ticket's run is in the cache. */
  gather(ticket: Ticket): void {
    ticket.enter("ready");
    this.batch.tickets.push(ticket);
    this.batch.feeds.add(ticket.feed);
  }

  /** Nobody can take a batch's runs yet, so its blocks must not look unused however long the gathering takes. */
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
  advance(position: number, committedPosition: number, keptBytes: number = 0): void {
    const { batch } = this;
    if (batch.tickets.length > 0) {
      batch.keptBytes += keptBytes;
      batch.scannedBytes += position - this.position;
      const goalBytes = batch.feeds.size * BATCH_BYTES.perFeed + batch.tickets.length * BATCH_BYTES.perQueue;
      const isFull = batch.keptBytes >= goalBytes || batch.scannedBytes >= BATCH_BYTES.scannedMax;
      if (isFull || position >= committedPosition) this.handOver();
    }
    this.creditBytes = Math.min(this.creditBytes - (position - this.position), CREDIT_BYTES.max);
    this.position = position;
    for (const ticket of this.overtaken) if (ticket.scan === this) this.failed(ticket);
    this.overtaken.clear();
    if (position < committedPosition && position < this.sweptAt + SWEEP_BYTES) return;
    this.sweptAt = position;
    for (const ticket of this.tickets) if (ticket.deadline <= position) this.failed(ticket);
  }

  /** Takes over the work of a scan that is at the same position. */
  absorb(other: LogScan): void {
    other.handOver();
    for (const [queue, chain] of other.chains) this.chains.set(queue, chain);
    for (const ticket of other.tickets) this.add(ticket, ticket.deadline);
    this.creditBytes = Math.max(this.creditBytes, other.creditBytes);
    this.stepBytes = Math.max(this.stepBytes, other.stepBytes);
    this.isUseful ||= other.isUseful;
  }

  forget(feed: Feed): void {
    this.feeds.delete(feed);
    if (feed.topic.feeds.size === 0) for (const queue of feed.topic.queues.values()) this.chains.delete(queue);
  }

  end(): void {
    this.handOver();
    for (const ticket of this.tickets) this.failed(ticket);
  }
}
