/**
 * Decides which messages go to which member: those that have waited first, then new ones in offset order, each queue in
 * turn. New messages are leased as whole ranges, unless a filter, a suspect or a tracked key calls for a look at each.
 */
import { Order } from "../../../../../gen/gantry/v1/group_pb.js";
import type { RangeSet } from "../../../../common/util/range-set.js";
import { passAll } from "../../../state/filter/message-filter.js";
import { type Backlog, PATIENCE_MS } from "./backlog.js";
import type { Backlogs } from "./backlogs.js";
import { FIRST_DELIVERY, type LeaseTerms } from "./lease-table.js";
import type { Member } from "./member.js";
import { awaitsKey, awaitsSome } from "./moved-keys.js";
import type { Rereads } from "./rereads.js";
import type { Roster } from "./roster.js";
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

export class Handout {
  /** The reader has taken its runs back, so nothing is read until a member has room. */
  awaitsRoom: boolean = false;
  /** Queues whose scan waits for a busy key or for failures to clear, and when they look again. */
  private readonly impatient: Set<Backlog> = new Set();
  private lookAgainAtMs: number = Infinity;
  private bytesLeft: number = 0;
  private timeoutMs: number = 0;
  private leaseMsMax: number = 0;
  /** Neighbours with the very same terms share a lease. */
  private suspectTerms: LeaseTerms = FIRST_DELIVERY;

  constructor(
    private readonly scope: Scope,
    private readonly roster: Roster,
    private readonly backlogs: Backlogs,
    private readonly rereads: Rereads,
  ) {}

  /** When the next round is due even if nothing happens. Now, if this one left work undone. */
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
    for (const backlog of agenda.deferred) if (!this.serve(backlog, backlog.deferred, agenda.deferred)) break;
    for (const backlog of agenda.ready) if (!this.serve(backlog, backlog.ready, agenda.ready)) break;
    this.serveFollowers();
    const { readyCount } = agenda;
    this.scanQueues();
    this.rereads.start();
    if (this.bytesLeft <= 0 || agenda.readyCount > readyCount) return nowMs;
    return Math.min(this.lookAgainAtMs, roster.recallPrefetched(nowMs));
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

  /** Leases a queue's ready or deferred messages. False if no more can go out in this round. */
  private serve(backlog: Backlog, list: RangeSet, queues: Set<Backlog>): boolean {
    const { roster } = this;
    while (!list.isEmpty) {
      if (this.bytesLeft <= 0) return false;
      const message = backlog.waiting.get(list.nextPresent(0))!;
      const { offset, sequence, failure, copy } = message;
      this.bytesLeft -= LOOK_BYTES;
      if (backlog.isTrimmed(offset, failure)) {
        backlog.lose(message);
        continue;
      }
      const suspectLimit = backlog.suspectLimitAt(offset);
      const member = suspectLimit > 0 ? roster.chooseForSuspect(suspectLimit) : roster.choose();
      if (!member) {
        if (!roster.hasRoom()) return false;
        if (list === backlog.deferred) return true;
        backlog.defer(offset);
      } else if (copy) {
        this.leaseWaiting(member, backlog, message, suspectLimit);
        if (sequence) backlog.review(sequence);
      } else {
        this.rereads.want(backlog, list);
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
        if (!this.roster.mayFollow(holder, suspectLimit)) break;
        this.leaseWaiting(holder, backlog, message, suspectLimit);
      }
      if (holder) backlog.review(sequence);
      // The next acknowledgement in this sequence lists it again.
      flowing.delete(sequence);
    }
  }

  private leaseWaiting(member: Member, backlog: Backlog, message: Waiting, suspectLimit: number): void {
    const { offset, sequence, failure, isParked, copy } = message;
    backlog.take(message);
    this.leaseOne(member, copy!, offset, sequence, { failure, isParked, suspectLimit });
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
    const { passed, stalled } = scan.progress;
    let { isCaughtUp } = scan;
    for (let count = 0; ;) {
      const loaded = scan.peek();
      if (!isCaughtUp && scan.isCaughtUp) backlog.reviewAll();
      isCaughtUp = scan.isCaughtUp;
      if (!loaded) return "empty";
      if (loaded === "damaged") return "paused";
      if (count >= TURN_MESSAGES || this.bytesLeft <= 0) return "turn";
      // What ends the stall may happen in another queue.
      if (stalled !== "" && isCaughtUp) return this.pauseBriefly(backlog);
      const end = Math.min(loaded.layout.end, passed.nextPresent(scan.next));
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
    const hasSequences = scope.hasSequences(loaded.layout);
    const awaited = hasSequences ? scope.awaitedIn(queue) : undefined;
    if (awaited === "any") return "paused";
    const awaitsKeys = awaited !== undefined && awaitsSome(awaited);
    let nextSuspect = suspects.nextPresent(scan.next);
    while (scan.next < end) {
      const offset = scan.next;
      if (nextSuspect < offset) nextSuspect = suspects.nextPresent(offset);
      this.bytesLeft -= LOOK_BYTES;
      if (passes !== passAll && !passes(messageAt(loaded, offset))) {
        scope.outbox.pass(queue, offset, ++scan.next);
      } else if (offset === nextSuspect || awaitsKeys || (hasSequences && backlogs.tracksKeys)) {
        const stop = this.scanMessage(
          backlog,
          loaded,
          offset === nextSuspect ? this.suspectAt(backlog) : FIRST_DELIVERY,
        );
        if (stop) return stop;
        scan.next++;
      } else {
        const member = roster.choose();
        if (!member) return "full";
        const until = passes === passAll ? Math.min(end, nextSuspect, offset + roster.shareOf(member)) : offset + 1;
        scan.next = this.lease(member, loaded, offset, until, FIRST_DELIVERY);
      }
    }
    return undefined;
  }

  private suspectAt(backlog: Backlog): LeaseTerms {
    const suspectLimit = backlog.suspectLimitAt(backlog.scan.next);
    if (this.suspectTerms.suspectLimit !== suspectLimit) this.suspectTerms = { ...FIRST_DELIVERY, suspectLimit };
    return this.suspectTerms;
  }

  /** Leases the scan's next message, or makes it wait. */
  private scanMessage(backlog: Backlog, loaded: LoadedRun, terms: LeaseTerms): Stop | undefined {
    const { scope, roster } = this;
    const { suspectLimit } = terms;
    const offset = backlog.scan.next;
    const key = scope.sequenceKeyAt(loaded.layout, offset);
    if (key !== undefined) this.backlogs.trackKeys();
    if (key && awaitsKey(scope.awaitedIn(backlog.queue), key))
      return backlog.holdBack(backlog.sequenceOf(key), loaded, offset, true) ? undefined : this.pauseBriefly(backlog);
    const sequence = key === undefined ? undefined : backlog.sequences.get(key);
    if (sequence) {
      const { holder, waiting, parking } = sequence;
      if (holder && waiting.size === 0 && !parking && roster.mayFollow(holder, suspectLimit))
        return void this.leaseOne(holder, loaded, offset, sequence, terms);
      if (scope.order === Order.QUEUE) return "paused";
      if (!roster.hasRoom()) return "full";
      return backlog.holdBack(sequence, loaded, offset) ? undefined : this.pauseBriefly(backlog);
    }
    const member = suspectLimit > 0 ? roster.chooseForSuspect(suspectLimit) : roster.choose();
    if (!member && (suspectLimit === 0 || !roster.hasRoom())) return "full";
    const started = key === undefined ? undefined : backlog.sequenceOf(key);
    if (member) this.leaseOne(member, loaded, offset, started, terms);
    else backlog.keepCopy(backlog.add(offset, started), loaded);
    return undefined;
  }
}
