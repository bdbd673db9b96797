/** Looks tickets up in the Index, and reads just their records unless a scan will pass there. Only this finds gaps. */
import type { IndexEntry } from "../../log/log-store.js";
import type { OpenQueue, Taker, Ticket } from "./open-topic.js";
import { admitRead, keepBlock, type ReaderContext } from "./reader-context.js";
import { Block, RUN_OVERHEAD_BYTES } from "./run-cache.js";
import type { Scanner } from "./scanner.js";

const KIB = 1024;
/** How many requests are looked up together: in all, and for one consumer in its turn. */
const LOOKUPS = { all: 64, perFeed: 16 };
const READS_AT_ONCE = 16;
/** The size of one queue's read. */
const READ_BYTES = { min: 8 * KIB, max: 256 * KIB };
/**
 * A queue's first reads are short, because each run may cost a read of the disk. By the time those runs are consumed,
 * enough other consumers may have joined to make a scan worthwhile.
 */
const READ_RUNS = { first: 8, max: 128 };

interface Located {
  readonly ticket: Ticket;
  /** The queue's committed end, or the request's, when it was looked up. */
  readonly until: number;
  readonly entries: IndexEntry[];
}

export class IndexReads {
  /** The feeds that may have tickets to look up, in the order of their turns. */
  private readonly missing: Set<Taker> = new Set();
  /**
   * The queues that are being looked up or read. Other tickets of such a queue wait, because they may want the same
   * runs. A ticket that a scan has served meanwhile waits too, so no ticket is `reading` for two reads at once.
   */
  private readonly busyQueues: Set<OpenQueue> = new Set();
  private isLookingUp: boolean = false;

  constructor(
    private readonly context: ReaderContext,
    private readonly scanner: Scanner,
  ) {}

  add(ticket: Ticket): void {
    ticket.enter("missed");
    ticket.feed.missed.push(ticket);
    this.missing.add(ticket.feed);
    this.context.wake();
  }

  /** The feed has room again. */
  resume(feed: Taker): void {
    if (feed.missed.size > 0) this.missing.add(feed);
  }

  forget(feed: Taker): void {
    this.missing.delete(feed);
  }

  start(): void {
    if (this.isLookingUp || this.busyQueues.size >= READS_AT_ONCE) return;
    const tickets: Ticket[] = [];
    for (let feedsLeft = this.missing.size; feedsLeft > 0 && tickets.length < LOOKUPS.all; feedsLeft--) {
      const feed = this.missing.values().next().value!;
      const { missed, isHungry } = feed;
      this.missing.delete(feed);
      let taken = 0;
      for (let left = Math.min(missed.size, 4 * LOOKUPS.all); left > 0 && taken < LOOKUPS.perFeed; left--) {
        const ticket = missed.shift(isHungry);
        if (ticket?.state !== "missed") continue;
        if (this.busyQueues.has(ticket.queue)) missed.push(ticket);
        else {
          ticket.enter("reading");
          this.busyQueues.add(ticket.queue);
          tickets.push(ticket);
          taken++;
        }
      }
      if (missed.has(isHungry)) this.missing.add(feed);
    }
    if (tickets.length > 0) this.context.background.run(() => this.lookUp(tickets));
    else if (this.missing.size > 0 && this.busyQueues.size === 0) this.context.wake();
  }

  private async lookUp(tickets: readonly Ticket[]): Promise<void> {
    this.isLookingUp = true;
    const found = await Promise.all(tickets.map((ticket) => this.locate(ticket)));
    this.isLookingUp = false;
    const positionOf = ({ entries }: Located): number => entries[0]?.position ?? Number.MAX_SAFE_INTEGER;
    const missed = {
      count: tickets.length,
      tickets: (): Ticket[] => [...this.missing].flatMap((feed) => feed.missed.withoutRereads()),
    };
    for (const feed of this.missing) missed.count += feed.missed.size;
    for (const located of found.sort((a, b) => positionOf(a) - positionOf(b))) {
      const { ticket, entries } = located;
      if (ticket.state === "reading" && !this.scanner.takeLocated(ticket, entries, missed)) this.readAlone(located);
      else this.busyQueues.delete(ticket.queue);
    }
    this.context.wake();
  }

  private async locate(ticket: Ticket): Promise<Located> {
    const { queue, from, feed, request } = ticket;
    const until = Math.min(request.until ?? Infinity, queue.committedNext);
    const share = feed.shareBytes / feed.requestCount;
    const bytesMax = ticket.isReread ? READ_BYTES.max : Math.max(READ_BYTES.min, Math.min(share, READ_BYTES.max));
    const runsMax = ticket.isReread ? READ_RUNS.max : Math.min(READ_RUNS.first * 2 ** queue.readCount, READ_RUNS.max);
    const span = { from, until, bytesMax, limit: Math.min(Math.ceil(bytesMax / KIB), runsMax) };
    const entries = await this.context.reader
      .locateRuns(queue.topic.state, queue.number, span)
      .catch((caught: unknown) => {
        feed.fail(caught);
        return [];
      });
    return { ticket, until, entries };
  }

  private readAlone({ ticket, until, entries }: Located): void {
    const { queue, from } = ticket;
    const bytes = entries.reduce((sum, { byteLength }) => sum + byteLength + RUN_OVERHEAD_BYTES, 0);
    queue.readCount++;
    this.scanner.countRead(entries.length);
    admitRead(this.context, bytes, async (): Promise<void> => {
      const isWanted = ticket.state === "reading";
      const reading = isWanted
        ? this.context.reader.readRuns(queue.topic.state, queue.number, entries, until)
        : undefined;
      const read = await reading?.catch((caught: unknown) => ticket.feed.fail(caught));
      this.busyQueues.delete(queue);
      const { budget } = this.context;
      const block = new Block(budget.turns.nowMs);
      block.isReread = ticket.isReread;
      for (const run of read?.runs ?? []) queue.enclose(run, block);
      budget.readBytes += block.bytes;
      keepBlock(budget, block);
      if (ticket.state !== "reading") return;
      // The cleaner has moved the records since they were located.
      if (!read) return this.add(ticket);
      // No run has the offset. The ticket moves on even if a wrong entry of the Index has led to another run.
      const following = read.runs.find((run) => run.firstOffset > from);
      ticket.gapEnd = Math.max(from + 1, following?.firstOffset ?? read.next);
      for (const other of queue.waiting().filter((one) => one.from === from && one.state === "missed"))
        other.feed.makeReady(Object.assign(other, { gapEnd: ticket.gapEnd }));
      ticket.feed.makeReady(ticket);
    });
  }
}
