/**
 * The topics and queues that have consumers, and the requests that wait in them.
 *
 * With thousands of queues a run is often one message, and a queue's objects have left the CPU's cache by the time its
 * next run comes. So handling a run touches as few objects as possible, and creates none that outlives the run.
 */
import { Fifo } from "../../../common/util/fifo.js";
import { type Run, type TopicKey, topicKey } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import { type Block, CachedRun, QueueCache, RUN_OVERHEAD_BYTES } from "./run-cache.js";
import type { RunRequest } from "./run-feed.js";
import type { Lane } from "./turn-queue.js";

/** Each feed of a wide topic is handed a scan's whole step at once, so a topic with many feeds is never wide. */
const WIDE = { queuesMin: 256, feedsMax: 8 };

/** What the rest of the reader sees of a feed. */
export interface Taker {
  readonly topic: OpenTopic;
  readonly missed: TicketList;
  /** The feed has room and has taken every run that was ready, so more should be read. */
  readonly isHungry: boolean;
  readonly requestCount: number;
  readonly shareBytes: number;
  /** The ticket can be answered. */
  makeReady(ticket: Ticket): void;
  /** Answers with this run and leaves the request open, if the request allows that and the feed has room. */
  takeAtOnce(ticket: Ticket, run: CachedRun): boolean;
  /** A read for the feed has failed. Throws the error if the feed's consumer has no `failed` method. */
  fail(error: unknown): void;
  close(): void;
}

export class OpenTopic {
  readonly feeds: Set<Taker> = new Set();
  /** Those that have asked for more than rereads. The dispatcher of a group that commits offsets never does. */
  readonly scanningFeeds: Set<Taker> = new Set();
  /** By number, with holes. */
  readonly queues: (OpenQueue | undefined)[] = [];
  readonly lane: Lane = new Fifo();
  unwatch: () => void = () => undefined;
  readonly key: TopicKey;
  private queueCount: number = 0;

  constructor(readonly state: TopicState) {
    this.key = topicKey(state.id);
  }

  /**
   * The topic has so many queues that no batch in memory would have many runs of any one. Its runs are therefore handed
   * to the feeds in the order of the log, and not queue by queue.
   */
  get isWide(): boolean {
    return this.queueCount >= WIDE.queuesMin && this.feeds.size <= WIDE.feedsMax;
  }

  /** How many feeds may come for a run. It stays in the cache for them. */
  get takerCount(): number {
    return this.scanningFeeds.size || this.feeds.size;
  }

  queue(number: number): OpenQueue {
    if (!this.queues[number]) this.queueCount++;
    return (this.queues[number] ??= new OpenQueue(this, number));
  }

  allQueues(): OpenQueue[] {
    return this.queues.filter((queue) => queue !== undefined);
  }
}

/** Where a scan stands in a queue whose runs it brings one after the other. */
export interface Chain {
  scanId: number;
  next: number;
  /** The last of the scan's steps that brought a run, and the first offset that it brought. */
  step: number;
  stepFrom: number;
  /** The queue's `overruns` at the chain's last run. If that has risen since, the consumers are not keeping up. */
  overruns: number;
}

export class OpenQueue extends QueueCache {
  /** The list of the requests whose runs are not in the cache. */
  firstWaiting: Ticket | undefined;
  /** The chain that was used last, which saves its scan a search. */
  chain: Chain | undefined;
  /** How often the queue has been read through the Index, without a scan. */
  readCount: number = 0;
  private knownNext: number = 0;

  constructor(
    readonly topic: OpenTopic,
    readonly number: number,
  ) {
    super();
  }

  get committedNext(): number {
    return this.topic.state.queues.get(this.number)?.committedNext ?? 0;
  }

  /** Adds one of this queue's runs to the block of its read. */
  enclose(run: Run, block: Block): void {
    const takers = this.topic.takerCount;
    block.bytes += run.record.length + RUN_OVERHEAD_BYTES;
    if (takers > 0) block.runs.push(new CachedRun(run, block, this, takers));
  }

  isCommitted(offset: number): boolean {
    return offset < this.knownNext || offset < (this.knownNext = this.committedNext);
  }

  /** A copy of the list, so that tickets can leave it on the way through. */
  waiting(): Ticket[] {
    const tickets: Ticket[] = [];
    for (let ticket = this.firstWaiting; ticket; ticket = ticket.nextWaiting) tickets.push(ticket);
    return tickets;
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

/** The tickets of one scan. A ticket that has been served stays a member, since it usually waits for its next run. */
export class ScanTickets {
  readonly members: Set<Ticket> = new Set();
  /** How many of them are `scanning`. */
  waitingCount: number = 0;
}

/** The reader's state for one open request. */
export class Ticket {
  from: number;
  state: TicketState = "ready";
  readonly isReread: boolean;
  readonly mayStayOpen: boolean;
  /** Which scans the ticket may still wait for. Each scan that fails to bring its run narrows the choice. */
  shortcut: "any-scan" | "located-scan" | "none";
  nextWaiting: Ticket | undefined;
  private previousWaiting: Ticket | undefined;
  private scanTickets: ScanTickets | undefined;
  /** A position in the log. If the scan gets there without the ticket's run, the ticket is looked up instead. */
  deadline: number = 0;
  /** If above `from`: the offsets up to here are removed or damaged. */
  gapEnd: number = 0;

  constructor(
    readonly request: RunRequest,
    readonly feed: Taker,
    readonly queue: OpenQueue,
  ) {
    this.from = request.from;
    this.isReread = request.until !== undefined;
    this.mayStayOpen = request.mayStayOpen === true;
    this.shortcut = this.isReread ? "none" : "any-scan";
  }

  waitsAmong(scanTickets: ScanTickets): boolean {
    return this.state === "scanning" && this.scanTickets === scanTickets;
  }

  waitForScan(scanTickets: ScanTickets, deadline: number): void {
    this.setState("scanning");
    if (this.scanTickets !== scanTickets) {
      this.scanTickets?.members.delete(this);
      this.scanTickets = scanTickets;
      scanTickets.members.add(this);
    }
    scanTickets.waitingCount++;
    this.deadline = deadline;
  }

  enter(state: Exclude<TicketState, "scanning">): void {
    this.setState(state);
    if (state === "ready") return;
    this.scanTickets?.members.delete(this);
    this.scanTickets = undefined;
  }

  /** Also updates the queue's list of waiting tickets, and the scan's count of them. */
  private setState(state: TicketState): void {
    const { queue, previousWaiting, nextWaiting } = this;
    const wasListed = this.state !== "ready" && this.state !== "done";
    if (this.state === "scanning") this.scanTickets!.waitingCount--;
    this.state = state;
    if (wasListed === (state !== "ready" && state !== "done")) return;
    if (wasListed) {
      if (previousWaiting) previousWaiting.nextWaiting = nextWaiting;
      else queue.firstWaiting = nextWaiting;
      if (nextWaiting) nextWaiting.previousWaiting = previousWaiting;
      this.previousWaiting = this.nextWaiting = undefined;
    } else {
      this.nextWaiting = queue.firstWaiting;
      if (queue.firstWaiting) queue.firstWaiting.previousWaiting = this;
      queue.firstWaiting = this;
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

  withoutRereads(): Ticket[] {
    return this.scans.toArray();
  }

  has(withScans: boolean): boolean {
    return this.rereads.size > 0 || (withScans && this.scans.size > 0);
  }

  shift(withScans: boolean): Ticket | undefined {
    return this.rereads.shift() ?? (withScans ? this.scans.shift() : undefined);
  }
}
