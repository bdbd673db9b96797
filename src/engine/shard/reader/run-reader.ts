/**
 * Reads one shard's runs for all its consumers, within the broker's budget. A request is served in one of three ways:
 *
 * - from the cache, if another request has brought its run;
 * - by a scan along the log, if one is on the way to its run or is worth starting. New messages always come this way;
 * - by looking its queue up in the Index and reading just those records. Only this can say that offsets are missing.
 */
import type { IndexEntry, Onward } from "../../log/log-store.js";
import { isRunKind } from "../../state/records/records.js";
import { isSparse, readRunOf, readRunPlace, type Run, RUN_HEADER_BYTES, runEnd } from "../../state/records/run.js";
import type { TopicState } from "../../state/topics.js";
import type { Background } from "../background.js";
import type { Journal } from "../journal.js";
import type { RecordFinder } from "../record-finder.js";
import type { DeliveryBudget } from "./delivery-budget.js";
import { Feed, type FeedHost, type OpenQueue, OpenTopic, type Ticket } from "./feed.js";
import { CREDIT_BYTES, LogScan, RUN_WORTH_BYTES, STEP_BYTES } from "./log-scan.js";
import { Block, RUN_OVERHEAD_BYTES } from "./run-cache.js";
import type { RunConsumer, RunFeed } from "./run-feed.js";
import type { TurnTaker } from "./turn-queue.js";

const KIB = 1024;
const MIB = KIB * KIB;
const SCANS_MAX = 16;
const PREFETCHES_MAX = 3;
/** A request waits for a scan that has no further than this to go to its run. */
const REACH_BYTES = 16 * MIB;
/** A scan waits for another that is no further behind than this. */
const CHASE_BYTES = 64 * MIB;
/** A request whose run has not been located waits for a scan for this much of the log. */
const PATIENCE_BYTES = 64 * MIB;
/** A scan this near the end of the log serves new messages, so it never waits for slow consumers. */
const TAIL_BYTES = 4 * MIB;
/** A new message's request shares a scan only if that is no further behind than this. */
const TAIL_REACH_BYTES = 256 * KIB;
/** How many requests are looked up together: in all, and for one consumer in its turn. */
const LOOKUPS = { all: 64, perFeed: 16 };
const READS_AT_ONCE = 16;
/** The size of one queue's read. */
const READ_BYTES = { min: 8 * KIB, max: 256 * KIB };
const READ_RUNS_MAX = 128;
/** A scan is tried only after this many reads for each one that did not pay. */
const READS_PER_TRY = 32;
const TRIES_MAX = 4;

interface Deps {
  readonly budget: DeliveryBudget;
  readonly reader: RecordFinder;
  readonly journal: Journal;
  readonly background: Background;
}

interface Located {
  readonly ticket: Ticket;
  /** The queue's committed end, or the request's, when it was looked up. */
  readonly until: number;
  readonly entries: IndexEntry[];
}

export class RunReader implements FeedHost, TurnTaker {
  readonly budget: DeliveryBudget;
  readonly background: Background;
  isQueued: boolean = false;
  private readonly topics: Map<TopicState, OpenTopic> = new Map();
  /** By the first half of their ids, for scans. Of two topics that share it, one is read without scans. */
  private readonly topicsByHigh: Map<number, OpenTopic> = new Map();
  /** Least recently stepped first. */
  private readonly scans: Set<LogScan> = new Set();
  /** The feeds that may have tickets to look up, in the order of their turns. */
  private readonly missing: Set<Feed> = new Set();
  /** The queues that are being looked up or read. Other tickets of such a queue wait, as they may want the same runs. */
  private readonly busyQueues: Set<OpenQueue> = new Set();
  private isLookingUp: boolean = false;
  private tries: number = TRIES_MAX;

  constructor(private readonly deps: Deps) {
    this.budget = deps.budget;
    this.background = deps.background;
  }

  /** Throws if the shard has stopped. Once it stops, or the topic is dropped, the feed is closed. */
  open(state: TopicState, consumer: RunConsumer): RunFeed {
    const topic = this.topics.get(state) ?? this.openTopic(state);
    const feed = new Feed(this, topic, consumer);
    topic.feeds.add(feed);
    return feed;
  }

  fetch(ticket: Ticket): void {
    if (ticket.from >= ticket.queue.committedNext) return ticket.enter("idle");
    for (const scan of ticket.shortcut === "none" ? [] : this.scans) {
      if (!scan.isAt(ticket)) continue;
      scan.add(ticket, this.deadlineFor(scan));
      return this.wake();
    }
    this.miss(ticket);
  }

  hungry(feed: Feed): void {
    if (feed.missed.size > 0) this.missing.add(feed);
    if (feed.requestCount > 0) this.wake();
  }

  closed(feed: Feed): void {
    const { topic } = feed;
    topic.feeds.delete(feed);
    this.missing.delete(feed);
    for (const scan of this.scans) scan.forget(feed);
    if (topic.feeds.size > 0) return;
    topic.unwatch();
    this.topics.delete(topic.state);
    const { topicHigh } = topic.key;
    if (this.topicsByHigh.get(topicHigh) === topic) this.topicsByHigh.delete(topicHigh);
    if (this.topics.size > 0) return void this.evictOwnBlocks(topic);
    this.scans.clear();
    for (const { runs } of topic.queues.values()) while (runs.length > 0) this.budget.evict(runs.at(-1)!.block);
  }

  takeTurn(): void {
    this.background.run((): void => {
      this.startSteps();
      if (!this.isLookingUp && this.busyQueues.size < READS_AT_ONCE) this.startLookups();
    });
  }

  private readonly wake: () => void = (): void => this.budget.turns.addReader(this);

  private openTopic(state: TopicState): OpenTopic {
    const topic = new OpenTopic(state);
    topic.unwatch = this.deps.journal.watch(state.id, {
      grew: (queue: number, sincePosition: number): void => this.grew(topic.queues.get(queue), sincePosition),
      end: (): void => topic.feeds.forEach((feed) => feed.close()),
    });
    this.topics.set(state, topic);
    this.topicsByHigh.set(topic.key.topicHigh, topic);
    return topic;
  }

  /** Nobody will come for a closed topic's runs. Blocks that other topics share are left to them. */
  private evictOwnBlocks(topic: OpenTopic): void {
    const blocks = new Set<Block>();
    for (const { runs } of topic.queues.values()) for (const { block } of runs) blocks.add(block);
    for (const block of blocks)
      if (block.runs.every(({ home }) => (home as OpenQueue).topic.feeds.size === 0)) this.budget.evict(block);
  }

  /** The queue's new runs lie after `sincePosition`. */
  private grew(queue: OpenQueue | undefined, sincePosition: number): void {
    if (!queue || queue.waiting.length === 0) return;
    const { committedNext } = queue;
    let scan: LogScan | undefined;
    for (const ticket of queue.waiting) {
      if (ticket.state !== "idle" || ticket.from >= committedNext) continue;
      scan ??= this.scanTowards(sincePosition, TAIL_REACH_BYTES) ?? this.startScan(sincePosition, true);
      if (scan && !ticket.isReread) scan.add(ticket, this.deps.journal.committedPosition);
      else this.miss(ticket);
    }
    if (scan) this.wake();
  }

  private miss(ticket: Ticket): void {
    ticket.enter("missed");
    ticket.feed.missed.push(ticket);
    this.missing.add(ticket.feed);
    this.wake();
  }

  private deadlineFor({ position }: LogScan): number {
    return Math.min(position + PATIENCE_BYTES, this.deps.journal.committedPosition);
  }

  /** The nearest scan that will come to this position. */
  private scanTowards(position: number, reachBytes: number): LogScan | undefined {
    let nearest: LogScan | undefined;
    for (const scan of this.scans) {
      if (scan.position > position || position - scan.position > reachBytes) continue;
      if (!nearest || scan.position > nearest.position) nearest = scan;
    }
    return nearest;
  }

  /** One place is kept for new messages. */
  private startScan(position: number, isTail: boolean): LogScan | undefined {
    const limit = isTail ? SCANS_MAX : SCANS_MAX - 1;
    for (const scan of this.scans)
      if (this.scans.size >= limit && scan.tickets.size === 0 && scan.stepEnd === undefined) this.endScan(scan);
    if (this.scans.size >= limit) return undefined;
    const scan = new LogScan(position, (ticket: Ticket): void => {
      ticket.shortcut = ticket.shortcut === "any-scan" ? "located-scan" : "none";
      this.miss(ticket);
    });
    scan.hasPaid = isTail;
    this.scans.add(scan);
    return scan;
  }

  private endScan(scan: LogScan): void {
    this.scans.delete(scan);
    scan.end();
  }

  /** A scan that is a little behind another catches up, while the other waits, so that the rest is read once. */
  private startSteps(): void {
    const { committedPosition } = this.deps.journal;
    const scans = [...this.scans].sort((a, b) => a.position - b.position);
    let isAwaited = false;
    for (const [index, scan] of scans.entries()) {
      const front = scans[index + 1];
      if (front?.position === scan.position && front.stepEnd === undefined && scan.stepEnd === undefined) {
        front.absorb(scan);
        this.scans.delete(scan);
        continue;
      }
      const isChasing: boolean =
        front !== undefined &&
        front.position > scan.position &&
        front.position - scan.position <= CHASE_BYTES &&
        front.position < committedPosition - TAIL_BYTES &&
        (front.isUseful || front.tickets.size > 0) &&
        scan.isUseful &&
        this.budget.mayReadAhead;
      const isDue = isChasing || (!isAwaited && scan.isDue);
      if (scan.stepEnd === undefined) {
        if (isDue) this.startStep(scan);
        else scan.handOver();
      }
      isAwaited = isChasing;
    }
  }

  private startStep(scan: LogScan): void {
    const { committedPosition } = this.deps.journal;
    if (scan.position >= committedPosition) return scan.advance(scan.position, committedPosition);
    const isTail = committedPosition - scan.position <= TAIL_BYTES;
    if (!this.budget.findRoomAhead(this.wake) && !isTail) return scan.handOver();
    let end = Math.min(scan.position + scan.stepBytes, committedPosition);
    // It stops where another scan stands, so that the two become one.
    for (const { position } of this.scans) if (position > scan.position) end = Math.min(end, position);
    scan.stepEnd = end;
    this.read(end - scan.position, () => this.step(scan, end));
  }

  private async step(scan: LogScan, end: number): Promise<void> {
    const { reader, journal } = this.deps;
    const { position } = scan;
    const { mayReadAhead } = this.budget;
    const isAtEnd = end >= journal.committedPosition;
    const homes: OpenQueue[] = [];
    const select = (head: Buffer, at: number, byteLength: number): boolean => {
      if (byteLength < RUN_HEADER_BYTES || !isRunKind(head[at]!) || isSparse(head, at)) return false;
      const place = readRunPlace(head, at);
      const topic = this.topicsByHigh.get(place.topicHigh);
      const queue = topic?.key.topicLow === place.topicLow ? topic.queues.get(place.queue) : undefined;
      return queue !== undefined && scan.wants(queue, place, mayReadAhead) && homes.push(queue) > 0;
    };
    // If the error lasts, the tickets' own reads meet it and report it.
    const { records, next, prefetched } = await reader
      .onward(position, end, select, { prefetched: scan.prefetched, limit: this.prefetchLimit(scan) })
      .catch((): Onward => ({ records: [], next: position }));
    scan.prefetched = prefetched;
    scan.isUseful = records.length > 0;
    const runs = records.map((record, index) => readRunOf(record, homes[index]!.topic.state.id));
    const keptBytes = this.keep(runs, (index) => homes[index]!, scan);
    this.budget.readBytes += next - position;
    scan.stepEnd = undefined;
    if (!this.scans.delete(scan)) return scan.end();
    scan.creditBytes += keptBytes + records.length * RUN_WORTH_BYTES;
    scan.advance(next, journal.committedPosition, keptBytes);
    // New messages wait for no batch.
    if (isAtEnd) scan.handOver();
    if (!scan.hasPaid && scan.creditBytes > 2 * CREDIT_BYTES.first) {
      scan.hasPaid = true;
      this.tries = Math.min(this.tries + 1, TRIES_MAX);
    }
    // It is at damage, a removed segment or a record that is larger than any step.
    const isStuck = next === position && (scan.stepBytes === STEP_BYTES.max || end - position < scan.stepBytes);
    const isNearEnd = journal.committedPosition - next <= TAIL_BYTES && scan.hasPaid;
    if (isStuck || (scan.creditBytes <= 0 && !isNearEnd)) return this.endScan(scan);
    scan.creditBytes = Math.max(scan.creditBytes, 0);
    // Tiny runs take several times their size in memory.
    const growth = Math.min(2, (2 * STEP_BYTES.max) / keptBytes);
    scan.stepBytes = Math.max(STEP_BYTES.first, Math.min(Math.floor(scan.stepBytes * growth), STEP_BYTES.max));
    this.scans.add(scan);
  }

  /** A few scans that are in full flow have their next step read while this one is worked on. */
  private prefetchLimit(scan: LogScan): number {
    let others = 0;
    for (const other of this.scans) if (other !== scan && other.prefetched) others++;
    if (scan.stepBytes < STEP_BYTES.max) return 0;
    if (others >= PREFETCHES_MAX)
      for (const other of this.scans) if (other !== scan && !other.isDue) other.prefetched = undefined;
    return others < PREFETCHES_MAX ? this.deps.journal.committedPosition : 0;
  }

  /** Runs a read once its bytes fit. */
  private read(bytes: number, work: () => Promise<void>): void {
    const { budget, background } = this;
    budget.admit(bytes, (): void => {
      // The budget must not be entered again from here, and must be refunded even if the shard has stopped.
      const done = Promise.resolve()
        .then(() => (this.deps.journal.stopped ? undefined : work()))
        .finally((): void => {
          budget.refund(bytes);
          this.wake();
        });
      done.catch(() => undefined);
      background.run(() => done);
    });
  }

  /** Caches the runs of one read, and readies the tickets that wait for them. Returns the memory that they take. */
  private keep(runs: readonly Run[], homeOf: (index: number) => OpenQueue, scan?: LogScan): number {
    const block = new Block(this.budget.turns.nowMs);
    for (let index = 0; index < runs.length; index++) {
      const run = runs[index]!;
      const queue = homeOf(index);
      const { topic, waiting } = queue;
      block.bytes += run.record.length + RUN_OVERHEAD_BYTES;
      if (topic.feeds.size === 0) continue;
      queue.add(run, block, topic.feeds.size);
      const end = runEnd(run);
      for (let slot = waiting.length - 1; slot >= 0; slot--) {
        const ticket = waiting[slot]!;
        if (ticket.from < run.firstOffset || ticket.from >= end) continue;
        if (scan && !ticket.isReread) scan.gather(ticket);
        else ticket.feed.makeReady(ticket);
      }
    }
    if (block.runs.length > 0) this.budget.add(block);
    scan?.protect(block);
    return block.bytes;
  }

  private startLookups(): void {
    const tickets: Ticket[] = [];
    for (const feed of [...this.missing]) {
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
      if (tickets.length >= LOOKUPS.all) break;
    }
    if (tickets.length > 0) this.background.run(() => this.lookUp(tickets));
    else if (this.missing.size > 0 && this.busyQueues.size === 0) this.wake();
  }

  private async lookUp(tickets: readonly Ticket[]): Promise<void> {
    this.isLookingUp = true;
    const found = await Promise.all(tickets.map((ticket) => this.locate(ticket)));
    this.isLookingUp = false;
    const positionOf = ({ entries }: Located): number => entries[0]?.position ?? Number.MAX_SAFE_INTEGER;
    let waitingCount = tickets.length;
    for (const { missed } of this.missing) waitingCount += missed.size;
    for (const located of found.sort((a, b) => positionOf(a) - positionOf(b))) {
      const { ticket } = located;
      if (ticket.state === "reading" && !this.joinScan(located, waitingCount)) this.readAlone(located);
      else this.busyQueues.delete(ticket.queue);
    }
    this.wake();
  }

  private async locate(ticket: Ticket): Promise<Located> {
    const { queue, from, feed, request } = ticket;
    const until = Math.min(request.until ?? Infinity, queue.committedNext);
    const share = this.budget.shareBytes / feed.requestCount;
    const bytesMax = ticket.isReread ? READ_BYTES.max : Math.max(READ_BYTES.min, Math.min(share, READ_BYTES.max));
    const span = { from, until, bytesMax, limit: Math.min(Math.ceil(bytesMax / KIB), READ_RUNS_MAX) };
    const entries = await this.deps.reader
      .locateRuns(queue.topic.state, queue.number, span)
      .catch((caught: unknown) => this.fail(ticket, caught) ?? []);
    return { ticket, until, entries };
  }

  private joinScan({ ticket, entries }: Located, waitingCount: number): boolean {
    const [first] = entries;
    if (!first || ticket.shortcut === "none" || first.byteLength > STEP_BYTES.max / 4) return false;
    if (first.position >= this.deps.journal.committedPosition) return false;
    let scan = this.scanTowards(first.position, REACH_BYTES);
    // A scan that few wait for would take long to get there, or give up on the way.
    if (scan && first.position - scan.position > Math.max(scan.creditBytes, waitingCount * RUN_WORTH_BYTES))
      scan = undefined;
    if (!scan && this.tries >= 1 && isWorthScanning(entries, waitingCount)) {
      if (!(scan = this.startScan(first.position, false))) return false;
      this.tries--;
      if (waitingCount >= 2 * LOOKUPS.all) this.adoptMissed(scan);
    }
    if (!scan) return false;
    ticket.shortcut = "located-scan";
    scan.add(ticket, first.position + 1);
    for (const other of ticket.queue.waiting)
      if (other.state === "missed" && other.from === ticket.from && !other.isReread) scan.add(other, ticket.deadline);
    return true;
  }

  /** Looking thousands of queues up would cost more than the scan. Most of their runs lie after the earliest found. */
  private adoptMissed(scan: LogScan): void {
    for (const { missed } of this.missing)
      for (const ticket of missed.scanTickets())
        if (ticket.state === "missed" && ticket.shortcut === "any-scan") scan.add(ticket, this.deadlineFor(scan));
  }

  private readAlone({ ticket, until, entries }: Located): void {
    const { queue, from } = ticket;
    const bytes = entries.reduce((sum, { byteLength }) => sum + byteLength + RUN_OVERHEAD_BYTES, 0);
    this.tries = Math.min(this.tries + Math.max(1, entries.length / 8) / READS_PER_TRY, TRIES_MAX);
    this.read(bytes, async (): Promise<void> => {
      const isWanted = ticket.state === "reading";
      const reading = isWanted ? this.deps.reader.readRuns(queue.topic.state, queue.number, entries, until) : undefined;
      const read = await reading?.catch((caught: unknown) => this.fail(ticket, caught));
      this.busyQueues.delete(queue);
      this.budget.readBytes += this.keep(read?.runs ?? [], () => queue);
      if (ticket.state !== "reading") return;
      // The cleaner has moved the records since they were located.
      if (!read) return this.miss(ticket);
      // No run has the offset. The ticket moves on even if a wrong entry of the Index has led to another run.
      const following = read.runs.find((run) => run.firstOffset > from);
      ticket.gapEnd = Math.max(from + 1, following?.firstOffset ?? read.next);
      for (const other of queue.waiting.filter((one) => one.from === from && one.state === "missed"))
        other.feed.makeReady(Object.assign(other, { gapEnd: ticket.gapEnd }));
      ticket.feed.makeReady(ticket);
    });
  }

  private fail({ feed }: Ticket, caught: unknown): undefined {
    if (!feed.consumer.failed) throw caught;
    feed.close();
    feed.consumer.failed(caught);
  }
}

/** Guesses that each of the waiting queues lies as densely in the log as this one. */
function isWorthScanning(entries: readonly IndexEntry[], waitingCount: number): boolean {
  if (entries.length === 1) return waitingCount > 1;
  const spanBytes = Math.abs(entries.at(-1)!.position - entries[0]!.position);
  const worthBytes = entries.reduce((sum, { byteLength }) => sum + byteLength + RUN_WORTH_BYTES, 0);
  return worthBytes * waitingCount >= spanBytes;
}
