/**
 * The topics and queues that have consumers, and the requests that wait in them.
 *
 * With thousands of queues a run is often one message, and each of these objects is cold when its next run comes. So a
 * run touches as few of them as possible, and leaves nothing new behind that would outlive it.
 */
import { Fifo } from "../../../common/util/fifo.js";
import { type Run, type TopicKey, topicKey } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import { type Block, CachedRun, QueueCache, RUN_OVERHEAD_BYTES } from "./run-cache.js";
import type { RunRequest } from "./run-feed.js";
import type { Lane } from "./turn-queue.js";

/** Each feed of a wide topic is handed a whole step at once, so there must be few of them. */
const WIDE = { queuesMin: 256, feedsMax: 8 };

/** What the rest of the reader sees of a feed. */
export interface Taker {
  readonly topic: OpenTopic;
  readonly missed: TicketList;
  /** More should be read for it: it has room, and has taken all that was there. */
  readonly isHungry: boolean;
  readonly requestCount: number;
  /** The ticket can be answered. */
  makeReady(ticket: Ticket): void;
  /** Answers with this run and leaves the request open, if the request allows that and the feed has room. */
  takeAtOnce(ticket: Ticket, run: CachedRun): boolean;
  /** A read for it has failed. Throws if its consumer cannot take that. */
  fail(error: unknown): void;
  close(): void;
}

export class OpenTopic {
  readonly feeds: Set<Taker> = new Set();
  /** By number, with holes. */
  readonly queues: (OpenQueue | undefined)[] = [];
  readonly lane: Lane = new Fifo();
  unwatch: () => void = () => undefined;
  readonly key: TopicKey;
  private queueCount: number = 0;

  constructor(readonly state: TopicState) {
    this.key = topicKey(state.id);
  }

  /** No batch that fits in memory has many runs of one queue, so its runs are handed on in the order of the log. */
  get isWide(): boolean {
    return this.queueCount >= WIDE.queuesMin && this.feeds.size <= WIDE.feedsMax;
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
  /** The queue's count when the chain began. If it has risen, the queue's consumers are not keeping up. */
  overruns: number;
}

export class OpenQueue extends QueueCache {
  /** The list of the requests whose runs are not in the cache. */
  firstWaiting: Ticket | undefined;
  /** The chain that was used last, which saves its scan a search. */
  chain: Chain | undefined;
  /** How often it has been read by itself. */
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
    const takers = this.topic.feeds.size;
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

/** The tickets of one scan. One that has been served stays a member, since it mostly comes back for its next run. */
export class Riders {
  readonly members: Set<Ticket> = new Set();
  /** How many of them are `scanning`. */
  waitingCount: number = 0;
}

/** A request, for as long as it is open. */
export class Ticket {
  from: number;
  state: TicketState = "ready";
  readonly isReread: boolean;
  readonly mayStayOpen: boolean;
  /** What may still be tried. A scan is only a shortcut, so each one that fails the ticket narrows this. */
  shortcut: "any-scan" | "located-scan" | "none";
  nextWaiting: Ticket | undefined;
  private previousWaiting: Ticket | undefined;
  private riders: Riders | undefined;
  /** The scan has failed it if it gets to this position. */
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

  waitsAmong(riders: Riders): boolean {
    return this.state === "scanning" && this.riders === riders;
  }

  /** Waits for a scan. */
  ride(riders: Riders, deadline: number): void {
    this.setState("scanning");
    if (this.riders !== riders) {
      this.riders?.members.delete(this);
      this.riders = riders;
      riders.members.add(this);
    }
    riders.waitingCount++;
    this.deadline = deadline;
  }

  enter(state: Exclude<TicketState, "scanning">): void {
    this.setState(state);
    if (state === "ready") return;
    this.riders?.members.delete(this);
    this.riders = undefined;
  }

  /** Keeps its queue's list and its scan's count right. */
  private setState(state: TicketState): void {
    const { queue, previousWaiting, nextWaiting } = this;
    const wasListed = this.state !== "ready" && this.state !== "done";
    if (this.state === "scanning") this.riders!.waitingCount--;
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
