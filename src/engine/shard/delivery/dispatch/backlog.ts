/**
 * The messages of one queue that the scan has gone past and that are not settled: which wait for what.
 *
 * A message is ready or withheld exactly when it waits, is intact, its backoff is over, and nothing is ahead of it
 * in its sequence. A failure outside any sequence is here only from when it is due; until then only stored progress has it.
 */
import { type Failure, FailureState } from "../../../../../gen/gantry/store/v1/records_pb.js";
import { invariant } from "../../../../common/model/errors.js";
import { RangeSet } from "../../../../common/util/range-set.js";
import { dueTimeOf } from "../../../state/groups/retry-policy.js";
import type { StoredMessage } from "../../../state/records/run.js";
import type { Agenda } from "./agenda.js";
import type { LeaseTerms } from "./members/lease-table.js";
import { awaitsKey } from "./moved-keys.js";
import { QueueScan } from "./queue-scan.js";
import { copyMessage, type LoadedRun, loadMessage } from "./run-layout.js";
import type { Scope } from "./scope.js";
import { Boost, type Parking, Sequence, Waiting } from "./sequence.js";

/** Past either count, a key's further messages are parked in the log, or the scan waits for a moment. */
const SEQUENCE_WAITING_MAX = 1024;
const WAITING_MAX = 16_384;
/** A sequence that moves faster than this is waited for. A slower one is parked, so that the scan gets past it. */
export const PATIENCE_MS = 250;
/** The fewer messages a key has waiting, the more of the log a refill reads for each, and the longer it is waited for. */
const PATIENCE_MS_MAX = 4000;

/** One shared empty map stands in for each of a backlog's maps until that gets an entry. Most queues never need one. */
const NONE: Map<never, never> = new Map<never, never>();

function own<Key, Value>(map: Map<Key, Value>): Map<Key, Value> {
  return map === NONE ? new Map() : map;
}

/** What stored progress says of a message that starts to wait, and its priority. */
type Standing = Partial<Pick<LeaseTerms, "failure" | "isParked" | "priority">>;

export class Backlog {
  readonly scan: QueueScan;
  /** "paused": the scan's next message cannot go out until something in this queue changes. */
  state: "idle" | "scheduled" | "paused" | "closed" = "idle";
  /** Without key tracking this is empty. */
  sequences: Map<string, Sequence> = NONE;
  /** By offset. */
  waiting: Map<number, Waiting> = NONE;
  /** By priority, with holes. */
  private readonly ready: (RangeSet | undefined)[] = [];
  /** Ready suspects that no member could take within their limit. */
  readonly withheld: RangeSet = new RangeSet();
  /** The retries that are leased, by offset. */
  retrying: Map<number, Sequence | undefined> = NONE;

  constructor(
    private readonly scope: Scope,
    private readonly agenda: Agenda<Backlog>,
    readonly queue: number,
  ) {
    this.scan = new QueueScan(scope, queue, agenda.pausedRuns);
  }

  get isCrowded(): boolean {
    return this.agenda.waitingCount >= WAITING_MAX || this.agenda.copyBytes >= this.scope.budgetBytes / 2;
  }

  readyAt(priority: number): RangeSet {
    return (this.ready[priority] ??= new RangeSet());
  }

  isListed({ offset, priority }: Waiting): boolean {
    return this.ready[priority]?.has(offset) === true || this.withheld.has(offset);
  }

  /** Puts the queue back on the agenda for all that it has ready. */
  relist(): void {
    this.ready.forEach((list, priority) => !list!.isEmpty && this.agenda.level(priority).ready.add(this));
    if (!this.withheld.isEmpty) this.agenda.withheld.add(this);
  }

  /** Rebuilds the sequences that stored progress says are held up. */
  restore(): void {
    const { parked, failures } = this.scan.progress;
    for (const { key, from, through } of parked.values())
      this.sequenceOf(key).parking = { next: from, through, loadedCount: 0, isRefilling: false };
    const blocking = [...failures.values()].filter(({ orderKey }) => this.scope.sequenceKey(orderKey) !== undefined);
    for (const failure of blocking.sort((a, b) => a.offset - b.offset))
      this.append(failure.offset, this.sequenceOf(this.scope.sequenceKey(failure.orderKey)!), { failure });
    this.reviewAll();
  }

  /** Gives the scan a turn in the next round. */
  schedule(): void {
    if (this.state === "scheduled" || this.state === "closed") return;
    this.state = "scheduled";
    this.agenda.scans.push(this);
  }

  sequenceOf(key: string): Sequence {
    let sequence = this.sequences.get(key);
    if (!sequence) (this.sequences = own(this.sequences)).set(key, (sequence = new Sequence(key)));
    return sequence;
  }

  /** Retention has removed the message. A redriven one has a copy in its dead letter. */
  isTrimmed(offset: number, failure: Failure | undefined): boolean {
    return offset < this.scan.source.heldFrom && !failure?.deadLetter;
  }

  /** How many suspects a member may hold with this message, or 0 if it is no suspect. */
  suspectLimitAt(offset: number): number {
    const { suspects } = this.scan.progress;
    return !suspects.isEmpty && suspects.has(offset) ? this.scope.softState.suspectLimits.of(this.queue, offset) : 0;
  }

  /** Adds a waiting message at its place in its sequence, and offers it if it is first. */
  add(offset: number, sequence: Sequence | undefined, standing: Standing): Waiting {
    const [first, last] = [sequence?.waiting.at(0), sequence?.waiting.at(Math.max(0, sequence.waiting.size - 1))];
    const message = this.append(offset, sequence, standing);
    if (last && last.offset > offset) sequence!.sortWaiting();
    if (first && first.offset > offset) this.unlist(first);
    this.offer(message);
    return message;
  }

  /** A lease has ended without an outcome. If the message is in a sequence, sort and review that afterwards. */
  addReturned(offset: number, sequence: Sequence | undefined, terms: LeaseTerms): void {
    if (terms.failure) this.retrying.delete(offset);
    const message = this.append(offset, sequence, terms);
    if (!sequence) this.offer(message);
  }

  addFailure(failure: Failure): void {
    const key = this.scope.sequenceKey(failure.orderKey);
    if (key !== undefined) this.add(failure.offset, this.sequenceOf(key), { failure });
    else if (failure.state === FailureState.RETRYING) this.scheduleRetry(failure);
  }

  /** Follows a change that an operator, a trim or dead-lettering made to a stored failure. */
  reconcile(offset: number): void {
    if (this.retrying.has(offset)) return;
    const failure = this.scan.progress.failures.get(offset);
    const message = this.waiting.get(offset);
    if (!message) return failure && this.addFailure(failure);
    if (!failure) return message.failure && this.remove(message);
    message.failure = failure;
    this.offer(message);
  }

  /** The backoff of a stored failure is over. */
  addDue(failure: Failure): void {
    const { offset } = failure;
    if (this.waiting.has(offset)) this.reconcile(offset);
    else if (!this.retrying.has(offset)) this.add(offset, undefined, { failure });
  }

  /** Like `addDue`, for a dead letter that has just been read. */
  addRedriven(stored: StoredMessage): void {
    const failure = this.scan.progress.failures.get(stored.offset);
    if (!failure) return;
    this.addDue(failure);
    const message = this.waiting.get(stored.offset);
    if (message) this.keepCopy(message, loadMessage(stored));
  }

  /** Puts a scanned message behind its key. False if the scan should rather wait for that key to move. */
  holdBack(sequence: Sequence, loaded: LoadedRun, offset: number, isAwaited: boolean = false): boolean {
    const { parking, waiting } = sequence;
    let parks: boolean;
    if (parking) parks = offset > parking.through;
    else if (isAwaited || (sequence.isBlocked && !sequence.holder)) parks = true;
    else {
      parks = waiting.size > 0 && (this.isCrowded || waiting.size >= SEQUENCE_WAITING_MAX);
      const patienceMs = Math.min((PATIENCE_MS * SEQUENCE_WAITING_MAX) / waiting.size, PATIENCE_MS_MAX);
      if (parks && this.scope.now.monotonicMs - waiting.at(0)!.sinceMs < patienceMs) return false;
    }
    const priority = this.scope.priorityAt(loaded.layout, offset);
    if (!parks) {
      this.keepCopy(this.add(offset, sequence, { priority }), loaded);
      this.raise(sequence, priority);
      return true;
    }
    (sequence.parking ??= { next: offset, through: offset, loadedCount: 0, isRefilling: false }).through = offset;
    this.scope.output.change(this.queue).park(sequence.key, offset);
    this.scope.output.endAppendIfFull();
    if (priority > 0) this.boost(sequence, offset, priority);
    this.considerRefill(sequence);
    return true;
  }

  /** The key has an urgent message that is not in memory. All before it must go first, so they get its priority. */
  boost(sequence: Sequence, offset: number, priority: number): void {
    (sequence.boost ??= new Boost()).add(offset, priority);
    this.raise(sequence, priority);
    this.reviewBoost(sequence, sequence.boost);
  }

  /** Keeps a waiting message's bytes if there is room, or if it `isNeeded` now. */
  keepCopy(message: Waiting, loaded: LoadedRun, isNeeded: boolean = false): void {
    const { offset } = message;
    const bytes = loaded.layout.bytesBetween(offset, offset + 1);
    if (message.copy || (!isNeeded && this.agenda.copyBytes + bytes > this.scope.budgetBytes)) return;
    message.copy = copyMessage(loaded, offset);
    this.agenda.copyBytes += message.copy.run.record.length;
  }

  dropCopies(): void {
    for (const message of this.waiting.values()) {
      message.wasDropped ||= message.copy !== undefined && this.isListed(message);
      this.dropCopy(message);
    }
    if (this.scan.ownsRuns) this.scan.dropRuns();
  }

  /** A waiting message is being leased. */
  take(message: Waiting): void {
    const { offset, sequence, failure } = message;
    invariant(!sequence || sequence.waiting.shift() === message, "a message was leased out of order");
    this.forget(message);
    if (!failure) return;
    (this.retrying = own(this.retrying)).set(offset, sequence);
    if (sequence) sequence.isRetrying = true;
  }

  withhold(offset: number): void {
    this.unlist(this.waiting.get(offset)!);
    this.agenda.level(0).readyCount++;
    this.withheld.add(offset, offset + 1);
    this.agenda.withheld.add(this);
  }

  /** Records that a message is neither queued nor a failure any more. */
  recordSettled(offset: number, sequence: Sequence | undefined, was: Pick<LeaseTerms, "failure" | "isParked">): void {
    const { output } = this.scope;
    if (was.failure) {
      output.change(this.queue).resolved.push(offset);
      this.retrying.delete(offset);
    } else if (was.isParked) {
      output.change(this.queue).unpark(sequence!.key, offset + 1, 1, false);
      sequence!.parking!.loadedCount--;
    } else output.pass(this.queue, offset, offset + 1);
  }

  clearSuspects(start: number, end: number): void {
    this.scope.output.change(this.queue).trusted.add(start, end);
    this.scope.softState.suspectLimits.forget(this.queue, start, end);
  }

  /**
   * A ready message could not be read. A trim has counted its own as missed. A damaged one is counted here, or else it
   * holds its sequence up, and is offered again at the next review.
   */
  lose(message: Waiting): void {
    const { offset, sequence, failure } = message;
    if (this.isTrimmed(offset, failure)) return this.remove(message);
    const damage = { queue: this.queue, key: sequence?.key, start: offset, end: offset + 1 };
    if (!sequence) this.scope.output.emit({ kind: "damaged", damage, isHeld: false });
    else if (!this.scope.mayPass(damage)) return this.unlist(message);
    this.scope.output.change(this.queue).miss(offset, offset + 1);
    this.giveUp(message);
  }

  /** A ready message's time to live has passed. A dead letter stays one, and only stops blocking. */
  expire(message: Waiting): void {
    const { offset, failure } = message;
    if (failure?.state !== FailureState.DEAD) this.scope.output.change(this.queue).expire(offset, failure);
    this.giveUp(message);
    this.scope.output.endAppendIfFull();
  }

  /** Drops what a trim has removed, so that nothing waits behind it. No lease may be left on such a message. */
  dropTrimmed(): void {
    const { heldFrom } = this.scan.source;
    const gone = [...this.waiting.values()].filter(({ offset, failure }) => this.isTrimmed(offset, failure));
    for (const message of gone.sort((a, b) => a.offset - b.offset)) this.detach(message);
    for (const { parking } of this.sequences.values())
      if (parking && parking.through < heldFrom) parking.next = parking.through + 1;
    this.reviewAll();
    this.schedule();
  }

  reviewAll(): void {
    for (const sequence of [...this.sequences.values()]) this.review(sequence);
  }

  /** Does whatever a sequence needs after it has changed. */
  review(sequence: Sequence): void {
    const { holder, waiting } = sequence;
    if (!holder && waiting.size > 1 && sequence.isBlocked) this.parkBehindFailure(sequence);
    if (sequence.parking) this.reviewParking(sequence, sequence.parking);
    if (sequence.boost) this.reviewBoost(sequence, sequence.boost);
    const first = waiting.at(0);
    if (holder) {
      if (first && holder.options.keepsSequence) this.agenda.flowing.set(sequence, this);
    } else if (first) this.offer(first);
    else if (!sequence.parking && !sequence.boost) this.sequences.delete(sequence.key);
    if (this.state === "paused") this.schedule();
  }

  /** Forgets everything, for a seek. The caller ends the queue's leases. */
  close(): void {
    this.state = "closed";
    this.scan.dropRuns();
    for (const message of [...this.waiting.values()]) this.forget(message);
    for (const sequence of this.sequences.values()) {
      if (sequence.holder) sequence.removeLeasesFrom(sequence.leased.at(0)!);
      sequence.parking = undefined;
    }
  }

  private append(offset: number, sequence: Sequence | undefined, standing: Standing): Waiting {
    const { failure, isParked = false, priority = 0 } = standing;
    invariant(!this.waiting.has(offset), "a message waits twice");
    const message = new Waiting(offset, sequence, failure, isParked, this.scope.now.monotonicMs);
    // A stored failure may have its message's priority even if the group ignores priorities, and serves only level 0.
    if (this.scope.hasPriorities)
      message.priority = Math.max(priority, failure?.priority ?? 0, sequence?.boost?.priorityAt(offset) ?? 0);
    (this.waiting = own(this.waiting)).set(offset, message);
    this.agenda.waitingCount++;
    sequence?.addWaiting(message);
    return message;
  }

  /** Makes a waiting message ready, now or when its backoff ends, if nothing is ahead of it. */
  private offer(message: Waiting): void {
    const { offset, sequence, failure } = message;
    if (sequence && (sequence.holder || sequence.waiting.at(0) !== message)) return;
    if ((failure && dueTimeOf(failure) === Infinity) || this.isListed(message)) return;
    if (failure && failure.retryAtMs > this.scope.now.wallMs) return this.scheduleRetry(failure);
    const level = this.agenda.level(message.priority);
    this.readyAt(message.priority).add(offset, offset + 1);
    level.ready.add(this);
    level.readyCount++;
    this.agenda.offerCount++;
  }

  private unlist(message: Waiting): void {
    if (!this.isListed(message)) return;
    const { offset, priority } = message;
    const isWithheld = this.withheld.has(offset);
    (isWithheld ? this.withheld : this.readyAt(priority)).remove(offset, offset + 1);
    this.agenda.level(isWithheld ? 0 : priority).readyCount--;
  }

  /** Gives all of a sequence's waiting messages at least this priority. */
  private raise({ waiting }: Sequence, priority: number): void {
    for (let index = waiting.size - 1; priority > 0 && index >= 0; index--) {
      const message = waiting.at(index)!;
      if (message.priority >= priority) {
        // Any but the newest has raised those before it already.
        if (index < waiting.size - 1) return;
        continue;
      }
      const wasListed = index === 0 && this.isListed(message);
      if (wasListed) this.unlist(message);
      message.priority = priority;
      if (wasListed) this.offer(message);
    }
  }

  /** Settles a ready message that no member will get. */
  private giveUp(message: Waiting): void {
    const { offset, sequence } = message;
    this.recordSettled(offset, sequence, message);
    if (this.suspectLimitAt(offset) > 0) this.clearSuspects(offset, offset + 1);
    sequence?.removeWaiting(message);
    this.forget(message);
    if (sequence) this.review(sequence);
  }

  private scheduleRetry(failure: Failure): void {
    this.scope.output.emit({ kind: "scheduleRetry", queue: this.queue, failure });
  }

  private dropCopy(message: Waiting): void {
    this.agenda.copyBytes -= message.copy?.run.record.length ?? 0;
    message.copy = undefined;
  }

  /** Leaves the message's sequence to the caller. */
  private forget(message: Waiting): void {
    this.unlist(message);
    this.dropCopy(message);
    this.waiting.delete(message.offset);
    this.agenda.waitingCount--;
  }

  private detach(message: Waiting): void {
    if (message.isParked) message.sequence!.parking!.loadedCount--;
    message.sequence?.removeWaiting(message);
    this.forget(message);
  }

  /** Drops a message that stored progress no longer has. */
  private remove(message: Waiting): void {
    this.detach(message);
    this.scope.softState.suspectLimits.forget(this.queue, message.offset, message.offset + 1);
    if (message.sequence) this.review(message.sequence);
  }

  /** Parked messages come before any that the lookahead could fetch, and take their priority as they are read back. */
  private reviewBoost(sequence: Sequence, boost: Boost): void {
    if (sequence.parking || boost.isFetching) return;
    const next = Math.max(boost.next, this.scan.next);
    if (next > boost.through) sequence.boost = undefined;
    else if (this.wantsMore(sequence)) {
      boost.isFetching = true;
      this.agenda.level(boost.priorityAt(next)).boosts.push({ backlog: this, sequence, boost });
    }
  }

  /** The sequence can move, and is running short of messages. */
  private wantsMore({ key, isBlocked, waiting }: Sequence): boolean {
    if (isBlocked || waiting.size > (this.isCrowded ? 0 : SEQUENCE_WAITING_MAX / 2)) return false;
    return !awaitsKey(this.scope.awaitedIn(this.queue), key);
  }

  private reviewParking(sequence: Sequence, { loadedCount, next, through }: Parking): void {
    if (loadedCount > 0 || next <= through) return this.considerRefill(sequence);
    sequence.parking = undefined;
    this.scope.output.change(this.queue).unpark(sequence.key, next, 0, false);
    // One record cannot say that a key's parking ended and then began again.
    this.scope.output.endAppend();
  }

  private considerRefill(sequence: Sequence): void {
    const { parking } = sequence;
    if (!parking || parking.isRefilling || parking.next > parking.through || !this.scan.isCaughtUp) return;
    if (!this.wantsMore(sequence)) return;
    parking.isRefilling = true;
    this.agenda.refills.push({ backlog: this, sequence, parking });
  }

  /** Parks the messages behind a failed one. They may wait for hours, and others need the room. */
  private parkBehindFailure(sequence: Sequence): void {
    const { key, parking } = sequence;
    const [head, ...behind] = sequence.waiting.toArray();
    for (const message of behind) this.dropCopy(message);
    const next = behind[0]!.offset;
    // A parked range can hold only messages of one key that are all still to come, and still in the queue.
    if (key === "" || !this.scan.isCaughtUp || behind.some(({ failure }) => failure)) return;
    // Nor can it reach beyond the scan, where the lookahead has been.
    if (this.isTrimmed(next, undefined) || behind.at(-1)!.offset >= this.scan.next) return;
    for (const message of behind) {
      if (message.priority > 0) (sequence.boost ??= new Boost()).add(message.offset, message.priority);
      if (!message.isParked) this.scope.output.change(this.queue).park(key, message.offset);
      this.forget(message);
    }
    sequence.waiting.replace([head!]);
    const through = Math.max(parking?.through ?? 0, behind.at(-1)!.offset);
    sequence.parking = { next, through, loadedCount: 0, isRefilling: false };
  }
}
