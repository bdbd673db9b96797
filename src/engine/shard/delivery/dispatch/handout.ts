/**
 * Decides which messages go to which member: those that have waited first, then new ones in offset order, each queue in
 * turn. New messages are leased as whole ranges, unless a filter, a suspect or a tracked key calls for a look at each.
 * All of that is done for the highest priority first.
 */
import { FailureState } from "../../../../../gen/gantry/store/v1/records_pb.js";
import { Order } from "../../../../../gen/gantry/v1/group_pb.js";
import { LIMITS } from "../../../../common/model/limits.js";
import { FairShare } from "../../../../common/util/fair-share.js";
import type { RangeSet } from "../../../../common/util/range-set.js";
import { passAll } from "../../../state/filter/message-filter.js";
import { type Backlog, PATIENCE_MS } from "./backlog.js";
import type { Backlogs } from "./backlogs.js";
import { FIRST_DELIVERY, type LeaseTerms } from "./members/lease-table.js";
import type { Lookahead } from "./lookahead.js";
import type { Member } from "./members/member.js";
import { isLimited } from "./members/permit.js";
import { awaitsKey, awaitsSome } from "./moved-keys.js";
import type { Rereads } from "./rereads.js";
import type { Roster } from "./members/roster.js";
import { type LoadedRun, messageAt } from "./run-layout.js";
import type { Scope } from "./scope.js";
import type { Sequence, Waiting } from "./sequence.js";

/** A queue's turn ends with the run in which it reaches this many messages. */
const TURN_MESSAGES = 256;
/** A round ends when it has leased this many bytes, so that its responses go out and the members' room is read again. */
const ROUND_BYTES = 512 * 1024;
/** What looking at one message counts for in a round. */
const LOOK_BYTES = 64;

/** Why a queue's turn ended. "full": no member has room. */
type Stop = "turn" | "empty" | "paused" | "full";

/**
 * A message that is too large for the group's share of copies is dropped in the turn that reads it, so it cannot wait for
 * a permit. Once that has happened, the permit waits for it: nothing else goes out until it has been read again.
 */
interface Reservation {
  readonly backlog: Backlog;
  readonly list: RangeSet;
  readonly queues: Set<Backlog>;
  /** The priority by which the members had room for it. */
  readonly priority: number;
  readonly isFairShare: boolean;
}

export class Handout {
  /** The reader has taken its runs back, so nothing is read until a member has room. */
  awaitsRoom: boolean = false;
  /** Queues whose scan waits for a busy key or for failures to clear, and when they look again. */
  private readonly impatient: Set<Backlog> = new Set();
  private lookAgainAtMs: number = Infinity;
  private bytesLeft: number = 0;
  private timeoutMs: number = 0;
  private leaseMsMax: number = 0;
  /** The last terms that were made. Neighbours share a lease only if their terms are the same object. */
  private specialTerms: LeaseTerms = FIRST_DELIVERY;
  /** Messages below this priority wait, because more urgent ones are ready or on their way. */
  private priorityMin: number = 0;
  /** How many more messages may go out in this part of the round. */
  private messagesLeft: number = Infinity;
  /** How many messages have been leased in this round, and how many of those were urgent. */
  private readonly leased: { all: number; urgent: number } = { all: 0, urgent: 0 };
  private readonly fairShare: FairShare = new FairShare();
  /** The priority that was last given the fair share. */
  private fairPriority: number = 0;
  private reservation: Reservation | undefined;

  constructor(
    private readonly scope: Scope,
    private readonly roster: Roster,
    private readonly backlogs: Backlogs,
    private readonly rereads: Rereads,
    private readonly lookahead: Lookahead,
  ) {}

  get reservesPermit(): boolean {
    return this.reservation !== undefined && this.rereads.isPending(this.reservation.backlog);
  }

  /** Leases what it can. Returns when the next round is due if nothing happens, which is now if work is left. */
  round(): number {
    const { scope, roster, backlogs } = this;
    const { agenda } = backlogs;
    const nowMs = scope.now.monotonicMs;
    this.timeoutMs = Number(scope.subscription.group.settings.ackTimeoutMs);
    this.leaseMsMax = scope.leaseMsMax;
    this.bytesLeft = ROUND_BYTES;
    roster.survey(nowMs);
    backlogs.adjustTracking();
    if (this.lookAgainAtMs <= nowMs) this.lookAgain();
    if (this.reservation) this.serveReserved(this.reservation);
    if (this.reservation) {
      this.rereads.start();
      return Infinity;
    }
    for (const backlog of agenda.withheld) if (!this.serve(backlog, backlog.withheld, agenda.withheld)) break;
    const { offerCount } = agenda;
    if (scope.hasPriorities) this.serveByPriority();
    else this.serveLevel(0);
    this.rereads.start();
    if (this.bytesLeft <= 0 || agenda.offerCount > offerCount || backlogs.trackIfShortOfKeys()) return nowMs;
    return Math.min(this.lookAgainAtMs, roster.recallPrefetched(nowMs));
  }

  /** Leases the reserved message if it has been read, and otherwise keeps the permits coming. */
  private serveReserved({ backlog, list, queues, priority, isFairShare }: Reservation): void {
    const { roster, fairShare } = this;
    roster.setPriority(priority);
    if (this.reservesPermit) for (const member of roster.members) member.expectHead();
    else {
      this.reservation = undefined;
      this.messagesLeft = 1;
      if (backlog.waiting.get(list.nextPresent(0))?.copy) this.serve(backlog, list, queues);
      if (this.messagesLeft === 0 && isFairShare) fairShare.paid(1);
      else if (this.messagesLeft === 0 && priority > 0) fairShare.overtook(1, this.scope.now.monotonicMs);
      this.messagesLeft = Infinity;
    }
    roster.setPriority(0);
  }

  private serveByPriority(): void {
    const { roster, lookahead, leased } = this;
    const { monotonicMs: nowMs } = this.scope.now;
    if (this.fairShare.owed > 0) this.serveOvertaken();
    leased.all = leased.urgent = 0;
    this.priorityMin = this.startReads();
    for (let priority = LIMITS.priority; priority > 0 && priority >= this.priorityMin; priority--) {
      const level = this.backlogs.agenda.level(priority);
      if (level.readyCount === 0) continue;
      roster.setPriority(priority);
      this.serveLevel(priority);
      // Serving may have used up what was fetched of this priority.
      const awaited = this.startReads();
      this.priorityMin = level.readyCount > 0 ? priority : awaited;
    }
    roster.setPriority(0);
    this.serveLevel(0);
    lookahead.start();
    this.priorityMin = 0;
    if (leased.all > leased.urgent) this.fairShare.reset();
    else if (leased.urgent > 0) this.fairShare.overtook(leased.urgent, nowMs);
    // What holds a lane up may end without a step, as when failures are spilled.
    if (lookahead.hasDueLanes) this.lookAgainAtMs = Math.min(this.lookAgainAtMs, nowMs + PATIENCE_MS);
  }

  /** Returns the highest priority that is being read, for which the lower ones should wait. */
  private startReads(): number {
    const { lookahead, rereads } = this;
    lookahead.start();
    rereads.start();
    return Math.max(lookahead.awaitedPriority, rereads.awaitedPriority);
  }

  /**
   * Gives the overtaken priorities their fair share, each in its turn. The members' windows are full of urgent messages,
   * so these messages get the extra room of the highest priority.
   */
  private serveOvertaken(): void {
    const { owed } = this.fairShare;
    this.messagesLeft = owed;
    this.roster.setPriority(LIMITS.priority);
    const first = this.fairPriority + 1;
    for (let turn = first; turn < first + LIMITS.priority && this.messagesLeft === owed; turn++) {
      this.serveLevel(turn % LIMITS.priority);
      if (this.messagesLeft < owed) this.fairPriority = turn % LIMITS.priority;
    }
    this.fairShare.paid(owed - this.messagesLeft);
    this.messagesLeft = Infinity;
  }

  /** Leases the ready messages of one priority. Priority 0 also covers messages behind a lease, and new messages. */
  private serveLevel(priority: number): void {
    const { ready } = this.backlogs.agenda.level(priority);
    if (this.mayLease(priority))
      for (const backlog of ready) if (!this.serve(backlog, backlog.readyAt(priority), ready)) break;
    if (priority > 0) return;
    this.serveFollowers();
    if (!this.scope.softState.retriesOnly) this.scanQueues();
  }

  private mayLease(priority: number): boolean {
    return priority >= this.priorityMin && this.messagesLeft > 0;
  }

  private lookAgain(): void {
    for (const backlog of this.impatient) backlog.schedule();
    this.impatient.clear();
    this.lookAgainAtMs = Infinity;
  }

  private pauseBriefly(backlog: Backlog): Stop {
    this.impatient.add(backlog);
    this.lookAgainAtMs = Math.min(this.lookAgainAtMs, this.scope.now.monotonicMs + PATIENCE_MS / 2);
    return "paused";
  }

  /** Leases a queue's ready or withheld messages. False if no more can go out in this round. */
  private serve(backlog: Backlog, list: RangeSet, queues: Set<Backlog>): boolean {
    const { roster } = this;
    while (!list.isEmpty) {
      if (this.bytesLeft <= 0 || this.messagesLeft <= 0) return false;
      const message = backlog.waiting.get(list.nextPresent(0))!;
      const { offset, sequence, failure, copy } = message;
      this.bytesLeft -= LOOK_BYTES;
      if (backlog.isTrimmed(offset, failure)) {
        backlog.lose(message);
        continue;
      }
      // A dead letter is ready only once it has expired.
      if (failure?.state === FailureState.DEAD || (copy && this.scope.hasExpired(copy.layout, offset))) {
        backlog.expire(message);
        continue;
      }
      const suspectLimit = backlog.suspectLimitAt(offset);
      const member = suspectLimit > 0 ? roster.chooseForSuspect(suspectLimit) : roster.choose();
      if (!member) {
        if (!roster.hasRoom()) return false;
        if (list === backlog.withheld) return true;
        backlog.withhold(offset);
      } else if (copy) {
        this.leaseWaiting(member, backlog, message, suspectLimit);
        if (sequence) backlog.review(sequence);
      } else {
        this.rereads.want(backlog, list, message.wasDropped);
        if (message.wasDropped && isLimited(this.scope.subscription.group.settings)) {
          const isFairShare = this.messagesLeft < Infinity;
          this.reservation = { backlog, list, queues, priority: member.priority, isFairShare };
          this.bytesLeft = 0;
        }
        break;
      }
    }
    queues.delete(backlog);
    return true;
  }

  private serveFollowers(): void {
    const { flowing } = this.backlogs.agenda;
    for (const [sequence, backlog] of flowing) {
      const { holder, waiting } = sequence;
      for (let message = waiting.at(0); holder && message?.copy; message = waiting.at(0)) {
        if (this.bytesLeft <= 0) return;
        const suspectLimit = backlog.suspectLimitAt(message.offset);
        if (message.failure || backlog.isTrimmed(message.offset, undefined)) break;
        // An expired message is dropped when it is first in its sequence, so that a key is always settled in order.
        if (!this.mayLease(message.priority) || this.scope.hasExpired(message.copy.layout, message.offset)) break;
        if (!this.roster.mayFollow(holder, suspectLimit)) {
          // The sequence stays listed for the next permit.
          if (holder.awaitsPermit) return;
          break;
        }
        this.leaseWaiting(holder, backlog, message, suspectLimit);
      }
      if (holder) backlog.review(sequence);
      // The next acknowledgement in this sequence lists it again.
      flowing.delete(sequence);
    }
  }

  private leaseWaiting(member: Member, backlog: Backlog, message: Waiting, suspectLimit: number): void {
    const { offset, sequence, failure, isParked, copy } = message;
    const priority = sequence?.capPriority(message.priority) ?? message.priority;
    backlog.take(message);
    this.leaseOne(member, copy!, offset, sequence, { failure, isParked, suspectLimit, priority });
  }

  private leaseOne(
    member: Member,
    loaded: LoadedRun,
    offset: number,
    sequence?: Sequence,
    terms: LeaseTerms = FIRST_DELIVERY,
  ): void {
    sequence?.addLease(member, member.nextLease);
    this.lease(member, loaded, offset, offset + 1, terms);
  }

  private lease(member: Member, loaded: LoadedRun, start: number, until: number, terms: LeaseTerms): number {
    const timeoutMs = member.options.renewsLeases ? this.leaseMsMax : this.timeoutMs;
    const end = member.lease(loaded, start, until, terms, this.scope.now, timeoutMs);
    this.bytesLeft -= loaded.layout.bytesBetween(start, end);
    this.messagesLeft -= end - start;
    this.leased.all += end - start;
    if (terms.priority > 0 || loaded.layout.priorityAt(start) > 0) this.leased.urgent += end - start;
    return end;
  }

  private scanQueues(): void {
    const { scans } = this.backlogs.agenda;
    if (this.awaitsRoom && !this.roster.hasRoom()) return;
    this.awaitsRoom = false;
    while (scans.size > 0 && this.bytesLeft > 0) {
      const backlog = scans.at(0)!;
      const { scan } = backlog;
      const { next } = scan;
      // New messages do not overtake waiting ones that only need reading. The read schedules the queue again.
      const stop = backlog.state === "closed" || this.rereads.isPending(backlog) ? undefined : this.scan(backlog);
      // A queue that found no room at all keeps its turn, or rounds that come in pairs would starve it.
      if (stop === "full" && scan.next === next) return;
      scans.shift();
      if (backlog.state === "closed") continue;
      backlog.state = stop === "paused" ? "paused" : "idle";
      if (stop === "paused" || !stop) scan.pause();
      else scan.requestRuns();
      if (stop === "turn" || stop === "full") backlog.schedule();
      if (stop === "full") return;
    }
  }

  private scan(backlog: Backlog): Stop {
    const { scan } = backlog;
    const { stalled } = scan.progress;
    let { isCaughtUp } = scan;
    for (let count = 0; ;) {
      const loaded = scan.peek();
      if (!isCaughtUp && scan.isCaughtUp) backlog.reviewAll();
      isCaughtUp = scan.isCaughtUp;
      const isStalled = stalled !== "" && isCaughtUp;
      // A stalled queue reads nothing, since a run that is too large to keep would be read again at each look.
      if (!loaded) return isStalled && scan.next < scan.source.committedNext ? this.pauseBriefly(backlog) : "empty";
      if (loaded === "damaged") return "paused";
      if (count >= TURN_MESSAGES || this.bytesLeft <= 0) return "turn";
      // The stall may end through a change in another queue, which would not wake this one.
      if (isStalled) return this.pauseBriefly(backlog);
      const end = Math.min(loaded.run.firstOffset + loaded.run.count, scan.nextClosed(scan.next));
      count += end - scan.next;
      const stop = this.scanRun(backlog, loaded, end);
      if (stop) return stop;
    }
  }

  /** Moves the scan to `end`, unless something stops it. */
  private scanRun(backlog: Backlog, loaded: LoadedRun, end: number): Stop | undefined {
    const { scope, roster, backlogs } = this;
    const { scan, queue } = backlog;
    const { suspects } = scan.progress;
    const { passes } = scope.subscription.group;
    const { layout } = loaded;
    const hasSequences = scope.hasSequences(layout);
    const awaited = hasSequences ? scope.awaitedIn(queue) : undefined;
    if (awaited === "any") return "paused";
    const awaitsKeys = awaited !== undefined && awaitsSome(awaited);
    let nextSuspect = suspects.nextPresent(scan.next);
    while (scan.next < end) {
      const offset = scan.next;
      if (nextSuspect < offset) nextSuspect = suspects.nextPresent(offset);
      this.bytesLeft -= LOOK_BYTES;
      const priority = scope.priorityAt(layout, offset);
      if (passes !== passAll && !passes(messageAt(loaded, offset))) {
        scope.output.pass(queue, offset, ++scan.next);
      } else if (scope.hasExpired(layout, offset)) {
        const stop = this.scanExpired(backlog, loaded);
        if (stop) return stop;
        scan.next++;
      } else if (!this.mayLease(priority)) {
        return "full";
      } else if (offset === nextSuspect || awaitsKeys || (hasSequences && (backlogs.tracksKeys || priority > 0))) {
        const suspectLimit = offset === nextSuspect ? backlog.suspectLimitAt(offset) : 0;
        const stop = this.scanMessage(backlog, loaded, this.termsFor(suspectLimit, priority));
        if (stop) return stop;
        scan.next++;
      } else {
        const member = roster.choose();
        if (!member) return "full";
        const share = passes === passAll ? Math.min(roster.shareOf(member), this.messagesLeft) : 1;
        const until = layout.endOfAlike(offset, Math.min(end, nextSuspect, offset + share));
        scan.next = this.lease(member, loaded, offset, until, this.termsFor(0, priority));
      }
    }
    return undefined;
  }

  private termsFor(suspectLimit: number, priority: number): LeaseTerms {
    if (suspectLimit + priority === 0) return FIRST_DELIVERY;
    const last = this.specialTerms;
    if (last.suspectLimit === suspectLimit && last.priority === priority) return last;
    return (this.specialTerms = { ...FIRST_DELIVERY, suspectLimit, priority });
  }

  /** Drops the scan's next message. Behind others of its sequence it waits, so that a key is always settled in order. */
  private scanExpired(backlog: Backlog, loaded: LoadedRun): Stop | undefined {
    const { scope } = this;
    const { queue, scan } = backlog;
    const offset = scan.next;
    const key = scope.sequenceKeyAt(loaded.layout, offset);
    if (key !== undefined) this.backlogs.trackKeys();
    const sequence = key === undefined ? undefined : backlog.sequences.get(key);
    if (sequence && scope.order === Order.QUEUE) return "paused";
    if (sequence) return backlog.holdBack(sequence, loaded, offset) ? undefined : this.pauseBriefly(backlog);
    scope.output.pass(queue, offset, offset + 1);
    scope.output.change(queue).expire(offset);
    if (backlog.suspectLimitAt(offset) > 0) backlog.clearSuspects(offset, offset + 1);
    scope.output.endAppendIfFull();
    return undefined;
  }

  /** Leases the scan's next message, or makes it wait. */
  private scanMessage(backlog: Backlog, loaded: LoadedRun, terms: LeaseTerms): Stop | undefined {
    const { scope, roster } = this;
    const { suspectLimit, priority } = terms;
    const offset = backlog.scan.next;
    const key = scope.sequenceKeyAt(loaded.layout, offset);
    if (key !== undefined) this.backlogs.trackKeys();
    if (key && awaitsKey(scope.awaitedIn(backlog.queue), key))
      return backlog.holdBack(backlog.sequenceOf(key), loaded, offset, true) ? undefined : this.pauseBriefly(backlog);
    const sequence = key === undefined ? undefined : backlog.sequences.get(key);
    if (sequence) {
      const { holder, waiting, parking } = sequence;
      if (holder && waiting.size === 0 && !parking && roster.mayFollow(holder, suspectLimit))
        return void this.leaseOne(
          holder,
          loaded,
          offset,
          sequence,
          this.termsFor(suspectLimit, sequence.capPriority(priority)),
        );
      if (scope.order === Order.QUEUE) return "paused";
      if (!roster.hasRoom()) return "full";
      return backlog.holdBack(sequence, loaded, offset) ? undefined : this.pauseBriefly(backlog);
    }
    const member = suspectLimit > 0 ? roster.chooseForSuspect(suspectLimit) : roster.choose();
    if (!member && (suspectLimit === 0 || !roster.hasRoom())) return "full";
    const started = key === undefined ? undefined : backlog.sequenceOf(key);
    if (member) this.leaseOne(member, loaded, offset, started, terms);
    else backlog.keepCopy(backlog.add(offset, started, { priority }), loaded);
    return undefined;
  }
}
