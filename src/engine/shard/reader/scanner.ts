/**
 * Manages a shard's scans along the log. It decides when a scan starts and ends, which scan a ticket waits for, and when
 * each scan reads its next stretch, called a step.
 */
import type { IndexEntry, Onward } from "../../log/log-store.js";
import { isRunKind } from "../../state/records/records.js";
import { isSparse, readRunOf, readRunPlace, RUN_HEADER_BYTES } from "../../state/records/run.js";
import { CREDIT_BYTES, LogScan, RUN_WORTH_BYTES, STEP_BYTES } from "./log-scan.js";
import type { OpenQueue, OpenTopic, Taker, Ticket } from "./open-topic.js";
import { admitRead, keepBlock, type ReaderContext } from "./reader-context.js";
import { Block } from "./run-cache.js";

const KIB = 1024;
const MIB = KIB * KIB;
const SCANS_MAX = 16;
const PREFETCHES_MAX = 3;
/** A request waits for a scan that has no further than this to go to its run. */
const REACH_BYTES = 16 * MIB;
/** A scan waits for another that is no further behind than this. */
const CHASE_BYTES = 64 * MIB;
/** A scan this near the end of the log serves new messages, so it never waits for slow consumers. */
const TAIL_BYTES = 4 * MIB;
/** A new message's request shares a scan only if that is no further behind than this. */
const TAIL_REACH_BYTES = 256 * KIB;
/** Starting a scan uses up a try. A scan that proves useful earns it back, and so do this many reads through the Index. */
const READS_PER_TRY = 32;
const TRIES_MAX = 4;
/** With this many missed tickets, a new scan takes them all without looking them up in the Index. */
const ADOPTED_MIN = 128;

/** The tickets that wait to be looked up. */
export interface Missed {
  readonly count: number;
  tickets(): Ticket[];
}

export class Scanner {
  /** By the first half of their ids. Of two topics that share it, one is read without scans. */
  private readonly topicsByHigh: Map<number, OpenTopic> = new Map();
  /** Least recently stepped first. */
  private readonly scans: Set<LogScan> = new Set();
  private tries: number = TRIES_MAX;
  private lastId: number = 0;

  /** `miss` is given each ticket that has to be looked up after all. */
  constructor(
    private readonly context: ReaderContext,
    private readonly miss: (ticket: Ticket) => void,
  ) {}

  addTopic(topic: OpenTopic): void {
    this.topicsByHigh.set(topic.key.topicHigh, topic);
  }

  /** The feed has closed. */
  forget(feed: Taker): void {
    const { topic } = feed;
    const { topicHigh } = topic.key;
    for (const scan of this.scans) scan.forget(feed);
    if (topic.feeds.size === 0 && this.topicsByHigh.get(topicHigh) === topic) this.topicsByHigh.delete(topicHigh);
  }

  /** No topic is open any more. */
  clear(): void {
    this.scans.clear();
  }

  /** Gives the ticket to a scan that has just brought the previous run of its queue. False if there is none. */
  takeNext(ticket: Ticket): boolean {
    if (ticket.shortcut === "none") return false;
    for (const scan of this.scans) {
      if (!scan.isAt(ticket)) continue;
      scan.add(ticket, scan.deadline());
      this.context.wake();
      return true;
    }
    return false;
  }

  /** The queue's new runs lie after `sincePosition`. */
  grew(queue: OpenQueue, sincePosition: number): void {
    let scan: LogScan | undefined;
    for (const ticket of queue.waiting()) {
      if (ticket.state !== "idle" || !queue.isCommitted(ticket.from)) continue;
      scan ??= this.scanTowards(sincePosition, TAIL_REACH_BYTES) ?? this.startScan(sincePosition, true);
      if (scan && !ticket.isReread) scan.add(ticket, this.context.journal.committedPosition);
      else this.miss(ticket);
    }
    if (scan) this.context.wake();
  }

  /** Gives the ticket to a scan, if one is worth it. `entries` says where the Index has the ticket's runs. */
  takeLocated(ticket: Ticket, entries: readonly IndexEntry[], missed: Missed): boolean {
    const [first] = entries;
    if (!first || ticket.shortcut === "none" || first.byteLength > STEP_BYTES.max / 4) return false;
    if (first.position >= this.context.journal.committedPosition) return false;
    let scan = this.scanTowards(first.position, REACH_BYTES);
    // A distant scan with few tickets would take long to reach the run, or would be given up on the way.
    if (scan && first.position - scan.position > Math.max(scan.creditBytes, missed.count * RUN_WORTH_BYTES))
      scan = undefined;
    if (!scan && this.tries >= 1 && isWorthScanning(entries, missed.count)) {
      if (!(scan = this.startScan(first.position, false))) return false;
      this.tries--;
      if (missed.count >= ADOPTED_MIN) this.adopt(scan, missed.tickets());
    }
    if (!scan) return false;
    ticket.shortcut = "located-scan";
    scan.add(ticket, first.position + 1);
    for (const other of ticket.queue.waiting())
      if (other.state === "missed" && other.from === ticket.from && !other.isReread) scan.add(other, ticket.deadline);
    return true;
  }

  /** Counts runs that were read through the Index. They earn a part of a try. */
  countRead(runCount: number): void {
    this.tries = Math.min(this.tries + Math.max(1, runCount / 8) / READS_PER_TRY, TRIES_MAX);
  }

  /** A scan that is a little behind another catches up, while the other waits, so that the rest is read once. */
  startSteps(): void {
    const { committedPosition } = this.context.journal;
    const scans = [...this.scans].sort((a, b) => a.position - b.position);
    let isAwaited = false;
    for (const [index, scan] of scans.entries()) {
      const front = scans[index + 1];
      if (front?.position === scan.position && front.stepEnd === undefined && scan.stepEnd === undefined) {
        const [heavier, lighter] = front.weight >= scan.weight ? [front, scan] : [scan, front];
        heavier.absorb(lighter);
        this.scans.delete(lighter);
        scans[index + 1] = heavier;
        continue;
      }
      const isChasing: boolean =
        front !== undefined &&
        front.position > scan.position &&
        front.position - scan.position <= CHASE_BYTES &&
        front.position < committedPosition - TAIL_BYTES &&
        (front.isUseful || front.isAwaited) &&
        scan.isUseful &&
        this.context.budget.mayReadAhead;
      const isDue = isChasing || (!isAwaited && scan.isDue);
      if (scan.stepEnd === undefined) {
        if (isDue) this.startStep(scan);
        else scan.handOver();
      }
      isAwaited = isChasing;
    }
  }

  /** Looking thousands of queues up would cost more than the scan. Most of their runs lie after the earliest found. */
  private adopt(scan: LogScan, tickets: readonly Ticket[]): void {
    for (const ticket of tickets)
      if (ticket.state === "missed" && ticket.shortcut === "any-scan") scan.add(ticket, scan.deadline());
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

  /** The last of the `SCANS_MAX` places is kept for a scan of new messages. */
  private startScan(position: number, isTail: boolean): LogScan | undefined {
    const limit = isTail ? SCANS_MAX : SCANS_MAX - 1;
    for (const scan of this.scans)
      if (this.scans.size >= limit && !scan.isAwaited && scan.stepEnd === undefined) this.endScan(scan);
    if (this.scans.size >= limit) return undefined;
    const scan = new LogScan(++this.lastId, this.context.journal, position, (ticket: Ticket): void => {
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

  private startStep(scan: LogScan): void {
    const { committedPosition } = this.context.journal;
    if (scan.position >= committedPosition) return scan.advance(scan.position);
    const isTail = committedPosition - scan.position <= TAIL_BYTES;
    if (!this.context.budget.findRoomAhead(this.context.wake) && !isTail) return scan.handOver();
    let end = Math.min(scan.position + scan.stepBytes, committedPosition);
    // The step ends where another scan stands, so that the two become one.
    for (const { position } of this.scans) if (position > scan.position) end = Math.min(end, position);
    scan.stepEnd = end;
    admitRead(this.context, end - scan.position, () => this.step(scan, end));
  }

  private async step(scan: LogScan, end: number): Promise<void> {
    const { reader, journal, budget } = this.context;
    const { position } = scan;
    const { mayReadAhead } = budget;
    const isAtEnd = end >= journal.committedPosition;
    const homes: OpenQueue[] = [];
    const select = (head: Buffer, at: number, byteLength: number): boolean => {
      if (byteLength < RUN_HEADER_BYTES || !isRunKind(head[at]!) || isSparse(head, at)) return false;
      const place = readRunPlace(head, at);
      const topic = this.topicsByHigh.get(place.topicHigh);
      const queue = topic?.key.topicLow === place.topicLow ? topic.queues[place.queue] : undefined;
      return queue !== undefined && scan.wants(queue, place, mayReadAhead) && homes.push(queue) > 0;
    };
    // If the error lasts, the tickets' own reads meet it and report it.
    const { records, buffer, next, prefetched } = await reader
      .onward(position, end, select, { prefetched: scan.prefetched, limit: this.prefetchLimit(scan) })
      .catch((): Onward => ({ records: [], next: position }));
    scan.prefetched = prefetched;
    scan.isUseful = records.length > 0;
    const block = new Block(budget.turns.nowMs);
    for (let index = 0; index < records.length; index++)
      homes[index]!.enclose(readRunOf(records[index]!, homes[index]!.topic.state.id), block);
    const keptBytes = block.bytes;
    block.buffer = buffer;
    if (buffer) block.bytes += records.reduce((unused, { length }) => unused - length, buffer.length);
    keepBlock(budget, block, scan);
    budget.readBytes += next - position;
    scan.stepEnd = undefined;
    if (!this.scans.delete(scan)) return scan.end();
    scan.creditBytes += keptBytes + records.length * RUN_WORTH_BYTES;
    scan.advance(next, keptBytes);
    // New messages wait for no batch.
    if (isAtEnd) scan.handOver();
    if (!scan.hasPaid && scan.creditBytes > 2 * CREDIT_BYTES.first) {
      scan.hasPaid = true;
      this.tries = Math.min(this.tries + 1, TRIES_MAX);
    }
    // The scan is at damage, a removed segment or a record that is larger than any step.
    const isStuck = next === position && (scan.stepBytes === STEP_BYTES.max || end - position < scan.stepBytes);
    const isNearEnd = journal.committedPosition - next <= TAIL_BYTES && scan.hasPaid;
    if (isStuck || (scan.creditBytes <= 0 && !isNearEnd)) return this.endScan(scan);
    scan.creditBytes = Math.max(scan.creditBytes, 0);
    // Tiny runs take several times their size in memory.
    const growth = Math.min(2, (2 * STEP_BYTES.max) / keptBytes);
    scan.stepBytes = Math.max(STEP_BYTES.first, Math.min(Math.floor(scan.stepBytes * growth), STEP_BYTES.max));
    this.scans.add(scan);
  }

  /** How far the scan may prefetch its next step, or 0. Only a few scans may, and only once their steps have full size. */
  private prefetchLimit(scan: LogScan): number {
    let others = 0;
    for (const other of this.scans) if (other !== scan && other.prefetched) others++;
    if (scan.stepBytes < STEP_BYTES.max) return 0;
    if (others >= PREFETCHES_MAX)
      for (const other of this.scans) if (other !== scan && !other.isDue) other.prefetched = undefined;
    return others < PREFETCHES_MAX ? this.context.journal.committedPosition : 0;
  }
}

/** Guesses that each of the waiting queues lies as densely in the log as this one. */
function isWorthScanning(entries: readonly IndexEntry[], waitingCount: number): boolean {
  if (entries.length === 1) return waitingCount > 1;
  const spanBytes = Math.abs(entries.at(-1)!.position - entries[0]!.position);
  const worthBytes = entries.reduce((sum, { byteLength }) => sum + byteLength + RUN_WORTH_BYTES, 0);
  return worthBytes * waitingCount >= spanBytes;
}
